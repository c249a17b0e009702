"""The driver's side of predicting a table that no process holds.

The table is cut into spans. In a round, each thread of each worker scores one, and the driver
hands their rows to the output in order. That is the commit: after a failure, the workers that there
are go on from the first span that is not written. So memory follows the number of threads alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from ..actors.scoring import PackedModel
from ..tables.labelled import Labelled, index_for_scoring
from ..tables.results import Results, choose_kept_types
from ..tables.schema.schema import Schema, describe_unseen
from ..tables.shards.spans import Span, cut_spans
from ..tables.trained_model import TrainedModel
from .events import EventLogger
from .preflight import check_nodes
from .recovery import Recovery
from .worker_group import JobCalls, WorkerGroup

#: The most rows of a span, and the most values in its output.
SPAN_ROWS, SPAN_CELLS = 1 << 18, 1 << 20


@dataclass(frozen=True)
class Request:
    schema: Schema
    learned: TrainedModel
    table: Labelled
    keep: Sequence[str]
    is_raw: bool
    is_csv: bool


class Output(Protocol):
    def begin(self, results: Results, n_rows: int) -> None:
        """Called once, before any rows."""

    def append(self, rows: pa.Table, n_written: int) -> None:
        """Take what `Results.make_rows` gave. Each row comes once, and in order."""


@dataclass(frozen=True)
class _Plan:
    results: Results
    offsets: Sequence[str]
    spans: Sequence[Span]


class ScoringDriver:
    def __init__(
        self, crew: WorkerGroup, report: EventLogger, request: Request, output: Output
    ) -> None:
        self._crew, self._report, self._request, self._output = crew, report, request, output
        self._recovery = Recovery(crew, report)
        self._model = PackedModel.pack(request.schema, request.learned)
        self._plan: _Plan | None = None
        self._n_spans = self._n_rows = 0
        self._unseen: Counter[str] = Counter()

    def run(self) -> int:
        """Write every row, and return their number."""
        self._recovery.run_with_retries(self._attempt)
        if self._unseen:
            self._report.warn(describe_unseen(self._unseen))
        return self._n_rows

    def _attempt(self, job: JobCalls) -> int | None:
        """Return None if more workers have come."""
        check_nodes(job, self._crew.places, [self._request.table])
        plan = self._plan = self._plan or self._make_plan(job)
        self._check_arithmetic(job)
        job.all("start_scoring", self._model, plan.offsets, plan.results)
        while self._n_spans < len(plan.spans):
            self._run_round(job, plan.spans)
            if self._n_spans < len(plan.spans) and self._crew.seats.has_newcomers():
                return None
        return self._n_rows

    def _make_plan(self, job: JobCalls) -> _Plan:
        request, warn = self._request, self._report.warn
        index, offsets = index_for_scoring(request.table, request.schema, job.map, request.keep)
        kept = choose_kept_types(index, request.keep, request.is_csv, job.map, warn)
        results = Results(request.schema.target, request.is_raw, request.is_csv, kept)
        most_rows = max(1, min(SPAN_ROWS, SPAN_CELLS // len(results.schema)))
        self._output.begin(results, index.n_rows)
        return _Plan(results, offsets, list(cut_spans(index, most_rows)))

    def _check_arithmetic(self, job: JobCalls) -> None:
        if self._request.learned.family != "trees" and len(set(job.all("describe_arithmetic"))) > 1:
            self._report.warn(
                "the workers have different kinds of CPU, so the last bits of a network's "
                "predictions depend on which worker gets a row"
            )

    def _run_round(self, job: JobCalls, spans: Sequence[Span]) -> None:
        threads = self._crew.threads
        starts = (self._n_spans + rank * threads for rank in range(job.size))
        for share in job.each("score", [(spans[start : start + threads],) for start in starts]):
            for parcel, unseen in share:
                span = spans[self._n_spans]
                self._n_spans += 1
                self._n_rows += span.stop - span.start
                self._unseen += unseen
                # The output may hold it for longer than Ray's object store lasts.
                self._output.append(parcel.detach(), self._n_rows)
        self._recovery.note_progress()
        self._report.event("written", rows=self._n_rows)
