"""Choosing the rows of a split that depends on a column: stratified, by groups or by time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.cpu.jit import Array
from ..core.errors import DataError, SettingError
from ..tables.formats.arrays import to_arrow
from ..tables.schema.kinds import is_text
from ..tables.shards.row_split import RowSplit
from .datasets import DatasetHandle
from .worker_group import JobProxy


def settle_split(rows: RowSplit, dataset: DatasetHandle, job: JobProxy) -> RowSplit:
    """Return the split with its mask, unless it is random."""
    if rows.kind == "random" or rows.mask is not None:
        return rows
    keys = _read_keys(rows.by, dataset, job, allows_missing=rows.kind == "stratified")
    if rows.kind == "time" and keys.dtype.kind != "f":
        raise SettingError('split="time" needs a by that holds dates, times or numbers, not text')
    settled, positions = rows.with_mask(keys), np.arange(len(keys))
    is_kept = settled.keeps(positions)
    if is_kept.all() or not is_kept.any():
        raise DataError(
            f'split="{rows.kind}" leaves no row on one side, as the column has only '
            f"{len(np.unique(keys)):,} value(s) or one of them has most of the rows; use fewer "
            "folds, or another share"
        )
    if dataset.table.query is not None:
        queries = _read_keys(dataset.table.query, dataset, job, allows_missing=False)
        if np.isin(queries[is_kept], queries[~is_kept]).any():
            raise SettingError(
                f'split="{rows.kind}" would cut a query in two; give a by that is the same '
                'throughout each query, or use split="random", which keeps queries whole'
            )
    return settled


def _read_keys(by: Any, dataset: DatasetHandle, job: JobProxy, *, allows_missing: bool) -> Array:
    """Return float64 for numbers and times, and an int64 for each category of other values."""
    if isinstance(by, str | None):
        return dataset.read_keys(job, by, allows_missing=allows_missing)
    values, n_rows = to_arrow(by, "the by array"), dataset.open(job)[1].index.n_rows
    if len(values) != n_rows:
        raise DataError(f"by has {len(values):,} values, but the table has {n_rows:,} rows")
    is_missing = values.is_null(nan_is_null=True)
    if not allows_missing and (row := pc.index(is_missing, True).as_py()) >= 0:
        raise DataError(f"by is missing in row {row + 1:,}")
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    ranks = pc.rank(values, tiebreaker="dense").to_numpy()
    return np.asarray(ranks, np.int64 if is_text(values.type) else np.float64)
