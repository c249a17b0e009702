"""The file that `stampflow predict` writes."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from ..actors.prediction_rows import PredictionRows
from ..cluster.scoring import ScoringDriver, ScoringJob
from ..cluster.worker_group import WorkerGroup
from ..core.errors import ArchiveError
from ..core.files import write_atomically
from ..model import Model
from ..progress import ProgressLogger
from ..tables.table_spec import TableSpec
from ..tables.writing import ParquetAppender, encode_csv_header

_NOTICE_INTERVAL_S = 5.0


def write_predictions(
    model: Model,
    table: TableSpec,
    out: Path,
    workers: WorkerGroup,
    logger: ProgressLogger,
    *,
    keep: Sequence[str] = (),
    raw: bool = False,
) -> int:
    """Write a row for each row of the table, and return their number.

    Whatever was at `out` stays until the new file is complete.
    """
    is_csv, began = out.suffix.lower() not in (".parquet", ".pq"), time.monotonic()
    keep = list(dict.fromkeys(keep))
    job = ScoringJob(model._schema, model._learned, table, keep, is_raw=raw, is_csv=is_csv)
    try:
        with (
            write_atomically(out) as file,
            contextlib.closing(_PredictionWriter(file, logger)) as output,
        ):
            n_rows = ScoringDriver(workers, logger, job, output).run()
    except OSError as error:
        raise ArchiveError(f"cannot write {out}: {error.strerror or error}") from error
    logger.event("finished", rows=n_rows, seconds=time.monotonic() - began)
    return n_rows


class _PredictionWriter:
    """Writes predictions as CSV or Parquet, and logs its progress. It is a scoring `Output`."""

    def __init__(self, file: BinaryIO, logger: ProgressLogger) -> None:
        self._file, self._logger = file, logger
        self._parquet: ParquetAppender | None = None

    def begin(self, results: PredictionRows, n_rows: int) -> None:
        self._n_rows, self._said_at = n_rows, time.monotonic()
        if results.is_csv:
            self._file.write(encode_csv_header(results.schema.names))
        else:
            self._parquet = ParquetAppender(self._file, results.schema)

    def append(self, rows: pa.Table, n_written: int) -> None:
        if self._parquet is None:
            self._file.writelines(lines.as_buffer() for lines in rows["lines"])
        else:
            self._parquet.append(rows)
        if time.monotonic() - self._said_at >= _NOTICE_INTERVAL_S:
            self._said_at = time.monotonic()
            self._logger.say(f"row {n_written:,} of {self._n_rows:,}")

    def close(self) -> None:
        if self._parquet is not None:
            self._parquet.close()
