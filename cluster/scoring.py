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

from ..actors.job import Job
from ..actors.prediction_rows import PredictionRows, choose_kept_types
from ..actors.scoring import PackedModel
from ..core.events import EventLogger
from ..tables.index import Scanner
from ..tables.matching import index_for_scoring
from ..tables.schema.schema import Schema, describe_unseen
from ..tables.shards.spans import Span, cut_spans
from ..tables.table_spec import TableSpec
from ..tables.trained_model import TrainedModel
from .preflight import check_arithmetic, check_nodes
from .recovery import Recovery
from .worker_group import JobProxy, WorkerGroup

#: The most rows of a span, and the most values in its output.
SPAN_ROWS, SPAN_CELLS = 1 << 18, 1 << 20


@dataclass(frozen=True)
class ScoringJob:
    """What to predict, and in which form."""

    schema: Schema
    model: TrainedModel
    table: TableSpec
    keep: Sequence[str]
    is_raw: bool
    is_csv: bool


class Output(Protocol):
    """Where the rows of predictions go."""

    def begin(self, results: PredictionRows, n_rows: int) -> None:
        """Start the output, before any rows."""

    def append(self, rows: pa.Table, n_written: int) -> None:
        """Take what `PredictionRows.make_rows` gave. Each row comes once, and in order."""


@dataclass(frozen=True)
class _Plan:
    results: PredictionRows
    offsets: Sequence[str]
    spans: Sequence[Span]


class ScoringDriver:
    """Runs one job that predicts a table."""

    def __init__(
        self, workers: WorkerGroup, logger: EventLogger, request: ScoringJob, output: Output
    ) -> None:
        self._workers, self._logger, self._request, self._output = workers, logger, request, output
        self._recovery = Recovery(workers, logger)
        self._model = PackedModel(request.schema, request.model)
        self._plan: _Plan | None = None
        self._n_spans = self._n_rows = 0
        self._unseen: Counter[str] = Counter()

    def run(self) -> int:
        """Write every row, and return their number."""
        self._recovery.run_with_retries(self._attempt)
        if self._unseen:
            self._logger.warn(describe_unseen(self._unseen))
        return self._n_rows

    def _attempt(self, job: JobProxy) -> int | None:
        """Return None if more workers have come."""
        check_nodes(job, self._workers.addresses, [self._request.table.data])
        plan = self._plan = self._plan or self._make_plan(job)
        check_arithmetic(job, self._request.model.family, self._logger)
        job.call_all(Job.start_scoring, self._model, plan.offsets, plan.results)
        while self._n_spans < len(plan.spans):
            self._run_round(job, plan.spans)
            if self._n_spans < len(plan.spans) and self._workers.pool.has_replacement():
                return None
        return self._n_rows

    def _make_plan(self, job: JobProxy) -> _Plan:
        request, warn = self._request, self._logger.warn
        index, offsets = index_for_scoring(
            request.table, request.schema, Scanner(job.map), request.keep
        )
        kept = choose_kept_types(index, request.keep, request.is_csv, job.map, warn)
        results = PredictionRows(request.schema.target, request.is_raw, request.is_csv, kept)
        most_rows = max(1, min(SPAN_ROWS, SPAN_CELLS // len(results.schema)))
        self._output.begin(results, index.n_rows)
        return _Plan(results, offsets, list(cut_spans(index, most_rows)))

    def _run_round(self, job: JobProxy, spans: Sequence[Span]) -> None:
        threads = self._workers.threads
        starts = [self._n_spans + rank * threads for rank in range(len(job))]
        runs = {rank: (spans[start : start + threads],) for rank, start in enumerate(starts)}
        for results in job.call(Job.score, runs):
            for parcel, unseen in results:
                span = spans[self._n_spans]
                self._n_spans += 1
                self._n_rows += span.stop - span.start
                self._unseen += unseen
                # The output may hold it for longer than Ray's object store lasts.
                self._output.append(parcel.detach(), self._n_rows)
        self._recovery.note_progress()
        self._logger.event("written", rows=self._n_rows)
