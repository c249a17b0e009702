"""The driver's side of predicting a table that no process holds, into a file.

The table is cut into spans. In a round, each thread of each worker scores one, and the driver
writes their rows in order. That is the commit: after a failure, the workers that there are go on
from the first span that is not written. So memory follows the number of threads alone.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..actors.job import Job
from ..actors.scoring import PackedModel, PredictionRows, TensorOutput, choose_kept_types
from ..core.events import EventLogger
from ..core.files import as_archive_error, write_atomically
from ..tables.index import Scanner
from ..tables.matching import index_for_scoring
from ..tables.schema.schema import OWN_LOSS, describe_unseen
from ..tables.shards.spans import Span, cut_spans
from ..tables.table_spec import TableSpec
from ..tables.writing import ParquetAppender, encode_csv_header, is_parquet_path
from .preflight import check_arithmetic, check_nodes, open_devices
from .recovery import Recovery
from .worker_group import JobProxy, WorkerGroup

#: The most rows of a span, and the most values in its output.
SPAN_ROWS, SPAN_CELLS = 1 << 18, 1 << 20
_NOTICE_INTERVAL_S = 5.0


class ScoringDriver:
    """Runs one job that predicts a table. `keep` lists input columns to copy to the output.

    `output` names an output or an inner layer of a network, to be written as the prediction.
    """

    def __init__(
        self,
        packed: PackedModel,
        table: TableSpec,
        workers: WorkerGroup,
        logger: EventLogger,
        *,
        keep: Sequence[str] = (),
        raw: bool = False,
        output: str | None = None,
    ) -> None:
        self._packed, self._table, self._workers, self._logger = packed, table, workers, logger
        self._keep, self._is_raw = list(dict.fromkeys(keep)), raw
        if output is None and packed.schema.target.objective == OWN_LOSS:
            output = "" if raw else ".prediction"
        self._schema, self._tensor = packed.schema, None
        if output is not None:
            network, self._schema = packed.select_output(output, table.offset)
            self._tensor = TensorOutput.find(network, output)
        self._recovery = Recovery(workers, logger)
        #: Those that are not written yet, or None until the table is indexed.
        self._spans: list[Span] | None = None
        self._n_written = 0
        self._unseen: Counter[str] = Counter()

    def write(self, out: Path) -> int:
        """Write a row for each of the table's, and return their number.

        Whatever was at `out` stays until the new file is complete.
        """
        self._is_csv = not is_parquet_path(out)
        began = self._said_at = time.monotonic()
        with (
            as_archive_error(f"write {out}"),
            write_atomically(out) as file,
            contextlib.ExitStack() as stack,
        ):
            self._recovery.run_with_retries(lambda job: self._attempt(job, file, stack))
        if self._unseen:
            self._logger.warn(describe_unseen(self._unseen))
        self._logger.event("finished", rows=self._n_written, seconds=time.monotonic() - began)
        return self._n_written

    def _attempt(self, job: JobProxy, file: BinaryIO, stack: contextlib.ExitStack) -> int | None:
        """Write the remaining spans. Return None at once if more workers have come."""
        check_nodes(job, self._table.data)
        family = self._packed.model.family
        open_devices(job, family, self._logger, is_under_way=self._spans is not None)
        if self._spans is None:
            self._spans = self._begin(job, file, stack)
        check_arithmetic(job, family, self._logger)
        job.call_all(Job.start_scoring, self._packed, self._offsets, self._rows)
        while self._spans:
            self._run_round(job, self._spans, file)
            if self._spans and self._workers.pool.has_replacement():
                return None
        return self._n_written

    def _begin(self, job: JobProxy, file: BinaryIO, stack: contextlib.ExitStack) -> list[Span]:
        """Index the table, start the file, and return the spans."""
        schema, keep, tensor = self._schema, self._keep, self._tensor
        index, self._offsets = index_for_scoring(self._table, schema, Scanner(job.map), keep)
        kept = choose_kept_types(index, keep, self._is_csv, job.map, self._logger.warn)
        self._rows = rows = PredictionRows(schema.target, self._is_raw, self._is_csv, kept, tensor)
        self._n_rows = index.n_rows
        if self._is_csv:
            file.write(encode_csv_header(rows.schema.names))
        else:
            self._parquet = ParquetAppender(file, rows.schema)
            stack.callback(self._parquet.close)
        width = max(len(rows.schema), math.prod(tensor.shape) if tensor else 0)
        return list(cut_spans(index, max(1, min(SPAN_ROWS, SPAN_CELLS // width))))

    def _run_round(self, job: JobProxy, spans: list[Span], file: BinaryIO) -> None:
        """Score and write the first spans, and take them off the list."""
        n = self._workers.threads
        runs = {rank: (spans[rank * n : (rank + 1) * n],) for rank in range(len(job))}
        for results in job.call(Job.score, runs):
            for parcel, unseen in results:
                if self._is_csv:
                    file.writelines(lines.as_buffer() for lines in parcel.table["lines"])
                else:  # It may hold the rows for longer than Ray's object store lasts.
                    self._parquet.append(parcel.detach())
                span = spans.pop(0)
                self._n_written += span.stop - span.start
                self._unseen += unseen
        self._recovery.note_progress()
        self._logger.event("written", rows=self._n_written)
        if time.monotonic() - self._said_at >= _NOTICE_INTERVAL_S:
            self._said_at = time.monotonic()
            self._logger.say(f"row {self._n_written:,} of {self._n_rows:,}")
