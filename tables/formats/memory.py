"""Tables that are already in memory: anything with the Arrow stream interface, and matrices."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array
from ...core.errors import DataError
from ...core.tensors import Parcel
from ..limits import check_width
from ..schema.column_stats import profile_typed
from ..schema.kinds import ColumnStats, profile_type
from ..shards.batch import Batch, matrix_column_name, to_one_array
from ..shards.sparse import SparseRows, is_scipy_sparse
from .arrays import convert_pandas_types, to_column
from .chunks import ChunkInfo, Source, split_columns


@dataclass(frozen=True, eq=False)
class MemoryChunk:
    """A table, or a numeric matrix. Unlike a file's chunk, it can be cut anywhere at no cost."""

    name: str
    columns: tuple[str, ...]
    values: Parcel | Array | SparseRows

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.values, SparseRows)

    @property
    def row_cells(self) -> int:
        """The size of a row, in dense cells. Working on a sparse entry takes the room of four."""
        if isinstance(self.values, SparseRows):
            return 1 + 4 * len(self.values.values) // max(len(self.values), 1)
        return len(self.columns)

    def cut(self, start: int, stop: int) -> "MemoryChunk":
        if isinstance(self.values, SparseRows):
            return MemoryChunk(self.name, self.columns, self.values.select(slice(start, stop)))
        if isinstance(self.values, Parcel):
            return MemoryChunk(self.name, self.columns, Parcel(self.values.table[start:stop]))
        return MemoryChunk(self.name, self.columns, self.values[start:stop])

    def inspect(self, names: Sequence[str]) -> ChunkInfo:
        if not isinstance(self.values, Parcel):
            n_rows = len(self.values)
            dtype = np.float64 if isinstance(self.values, SparseRows) else self.values.dtype
            stats = profile_type(self.name, pa.from_numpy_dtype(dtype), n_rows)
            by_name = dict.fromkeys(names, stats)
            if isinstance(self.values, np.ndarray) and n_rows and names:
                by_name |= self._profile_constants(self.values, stats[0])
            return ChunkInfo(n_rows, by_name)
        table = self.values.table
        by_name = {name: profile_typed(self.name, table[name]) for name in names}
        return ChunkInfo(len(table), by_name)

    def _profile_constants(self, matrix: Array, like: ColumnStats) -> dict[str, list[ColumnStats]]:
        same, start = np.arange(matrix.shape[1]), 0
        while len(same) and start < len(matrix):  # Most columns are ruled out at once.
            rows = matrix[start : start + min(start + 16, 4096), same]
            same, start = same[(rows == matrix[0, same]).all(axis=0)], start + len(rows)
        firsts = zip(same.tolist(), matrix[0, same].tolist(), strict=True)
        return {self.columns[i]: [like.with_range(x, x, is_whole=False)] for i, x in firsts}

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        if isinstance(self.values, Parcel):
            table = self.values.table
            columns = {name: to_one_array(table[name]) for name in names}
            yield Batch(self.name, np.arange(len(table)), columns)
        else:
            positions = {name: position for position, name in enumerate(self.columns)}
            rows = np.arange(len(self.values))
            yield Batch(self.name, rows, matrix=self.values, positions=positions)


def is_matrix(data: Any) -> bool:
    """Whether its columns have positions, and no names."""
    return (isinstance(data, np.ndarray) or is_scipy_sparse(data)) and data.ndim == 2


def join_rows(data: Any) -> Any:
    """Return a list of rows as one table: dicts as columns, and lists or arrays as a matrix."""
    if not isinstance(data, list | tuple) or not data:
        return data
    if all(isinstance(row, Mapping) and any(map(_is_scalar, row.values())) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return {name: [row.get(name) for row in data] for name in names}
    if not all(isinstance(row, list | tuple | np.ndarray) for row in data):
        return data
    blocks = [row if isinstance(row, np.ndarray) else np.array(row, object) for row in data]
    try:
        return np.vstack(blocks)
    except (TypeError, ValueError) as error:
        raise DataError(f"the rows of a list must have one length: {error}") from None


def _is_scalar(value: Any) -> bool:
    is_column = isinstance(value, Iterable) or hasattr(value, "__arrow_c_array__")
    return isinstance(value, str | bytes) or not is_column or getattr(value, "ndim", None) == 0


def open_memory(data: Any, name: str, matrix_columns: Sequence[str] | None = None) -> Source:
    """Wrap an object. An array's columns are `matrix_columns`, or else f0, f1 and so on."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # Its Arrow stream would turn the row index into a feature.
        return _open_columns(name, [(str(label), column) for label, column in data.items()])
    if isinstance(data, Mapping):
        return _open_dict(name, data)
    if is_scipy_sparse(data):
        rows = SparseRows.from_scipy(data, name)
        check_width(name, data.shape[1], is_sparse=True)
        columns = tuple(matrix_columns or map(matrix_column_name, range(data.shape[1])))
        return Source(name, columns, (MemoryChunk(name, columns, rows),))
    if not isinstance(data, np.ndarray):
        try:
            table = convert_pandas_types(_to_table(data, name))
        except DataError:
            if not hasattr(data, "get_columns"):
                raise
            # Polars has types that Arrow lacks.
            return _open_columns(name, [(column.name, column) for column in data.get_columns()])
        columns, non_features = split_columns(table.schema)
        chunk = MemoryChunk(name, columns, Parcel(table))
        return Source(name, columns, (chunk,), non_features=non_features, is_plain=False)
    if data.ndim != 2:
        raise DataError(f"an array of data needs two axes, but its shape is {data.shape}")
    check_width(name, data.shape[1])
    columns = tuple(matrix_columns or map(matrix_column_name, range(data.shape[1])))
    if data.dtype.kind not in "biuf" or np.ma.is_masked(data):
        return _open_columns(name, list(zip(columns, data.T, strict=True)))
    matrix = np.asarray(data, np.float64 if data.itemsize > 8 else data.dtype.newbyteorder("="))
    return Source(name, columns, (MemoryChunk(name, columns, matrix),))


def _open_dict(name: str, data: Mapping[Any, Any]) -> Source:
    """Wrap a dict of columns. A single value stands in every row, and only such make one row."""
    columns = {k: list(v) if isinstance(v, Iterator) else v for k, v in data.items()}
    lengths = {len(values): key for key, values in columns.items() if not _is_scalar(values)}
    if len(lengths) > 1:
        shown = " and ".join(f"{key!r} has {n:,}" for n, key in list(lengths.items())[:2])
        raise DataError(f"the columns of {name} must have as many values, but {shown}")
    n_rows = next(iter(lengths), 1)
    filled = [(str(key), [v] * n_rows if _is_scalar(v) else v) for key, v in columns.items()]
    return _open_columns(name, filled)


def _open_columns(name: str, columns: Sequence[tuple[str, Any]]) -> Source:
    check_width(name, len(columns))
    arrays, unreadable = {}, {}
    for label, values in columns:
        try:
            arrays[label] = to_column(values, f"column {label!r} of {name}")
        except DataError as error:
            arrays[label], unreadable[label] = pa.nulls(len(values)), str(error)
    names = tuple(label for label, _ in columns)
    chunk = MemoryChunk(name, names, Parcel(pa.table(arrays)))
    return Source(name, names, (chunk,), unreadable=unreadable, is_plain=False)


def _to_table(data: Any, name: str) -> pa.Table:
    if not hasattr(data, "__arrow_c_stream__"):
        raise DataError(
            "data must be a path, a folder, a glob, a URI, a list of those, a 2-D NumPy array, a "
            "SciPy sparse matrix, a dict of columns or a table with the Arrow stream interface, "
            f"not a {type(data).__name__}"
        )
    try:
        return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {name}: {error}") from error
