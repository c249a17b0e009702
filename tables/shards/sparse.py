"""Rows that list only their values other than 0, as SciPy's sparse matrices do."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...core.errors import DataError


def is_scipy_sparse(data: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(data))


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Row `i` has the entries `starts[i]` to `starts[i + 1]`, no two of them in one column."""

    starts: Ints
    #: int32.
    columns: Array
    values: Array

    @classmethod
    def from_scipy(cls, matrix: Any, name: str) -> "SparseRows":
        """Convert a matrix, which is left as it is. Repeated entries are summed, as in SciPy."""
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise DataError(f"{name} must have two axes and real numbers, unlike {matrix!r}")
        try:
            rows = matrix.tocsr()
            rows = type(rows)((rows.data, rows.indices, rows.indptr), rows.shape)
            rows.check_format()  # Kernels trust the positions.
            if np.any(np.diff(rows.indptr) < 0):
                raise ValueError("its rows overlap")
        except ValueError as error:
            raise DataError(f"{name} is not a sound sparse matrix: {error}") from error
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        if rows.dtype.kind in "iu" and rows.nnz and np.abs(rows.data * 1.0).max() >= 2.0**53:
            raise DataError(f"{name} has integers that float64 cannot tell from their neighbours")
        return cls(rows.indptr.astype(np.int64), np.asarray(rows.indices, np.int32), rows.data)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def select(self, rows: slice | Array) -> "SparseRows":
        """Return a range of the rows, or the rows at some positions."""
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(len(self))
            starts = self.starts[first : stop + 1]
            entries = slice(starts[0], starts[-1])
            return SparseRows(starts - starts[0], self.columns[entries], self.values[entries])
        sizes = np.diff(self.starts)[rows]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        picked = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], sizes)
        return SparseRows(starts, self.columns[picked], self.values[picked])

    def keep_columns(self, positions: Sequence[int], width: int) -> "SparseRows":
        """Return float64 rows in which column `positions[j]` of `width` has become column `j`."""
        numbers = np.full(width, -1, np.int32)
        numbers[positions] = np.arange(len(positions))
        columns, values = numbers[self.columns], np.asarray(self.values, np.float64)
        if len(positions) == width:
            return SparseRows(self.starts, columns, values)
        is_kept = columns >= 0
        starts = np.concatenate([[0], np.cumsum(is_kept)])[self.starts]
        return SparseRows(starts, columns[is_kept], values[is_kept])

    def list_rows(self) -> Ints:
        """Return each entry's row."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def take_column(self, position: int) -> Array:
        column, entries = np.zeros(len(self), self.values.dtype), self.columns == position
        column[self.list_rows()[entries]] = self.values[entries]
        return column

    def to_block(self, width: int) -> Floats2:
        """Return the values as (columns, rows)."""
        block = np.zeros((width, len(self)))
        block[self.columns, self.list_rows()] = self.values
        return block
