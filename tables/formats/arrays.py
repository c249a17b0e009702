"""Other libraries' columns as Arrow arrays of plain types."""

import contextlib
import decimal
import importlib
import numbers
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.errors import DataError
from ..schema.kinds import is_binary

ARROW_ERRORS = pa.ArrowException, LookupError, TypeError, ValueError, OverflowError


def to_arrow(values: Any, what: str) -> pa.Array:
    """Return a one-dimensional sequence as an Arrow array. A NaN becomes a null."""
    if isinstance(values, Set | Mapping):
        raise DataError(f"{what} is a {type(values).__name__}, not a sequence of values")
    if type(getattr(values, "dtype", None)).__name__ == "SparseDtype":
        values = np.asarray(values)
    try:
        array = _convert(values)
    except ARROW_ERRORS as error:
        raise DataError(f"{what} is not one column of one type: {error}") from error
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return convert_pandas_type(array)


def to_column(values: Any, what: str) -> pa.Array:
    """Like `to_arrow`, but an array of numbers with more axes becomes a column of tensors."""
    if isinstance(values, list | tuple) and values and _count_axes(values[0]) > 1:
        with contextlib.suppress(ValueError):
            values = np.asarray(values)
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray | pa.Array):
        values = np.asarray(values.detach() if hasattr(values, "detach") else values)
    is_tensor = type(values) is np.ndarray or isinstance(values, np.memmap)
    if not is_tensor or values.ndim < 2 or values.dtype.kind not in "biuf" or 0 in values.shape[1:]:
        return to_arrow(values, what)
    column = pa.array(np.ravel(values.astype(values.dtype.newbyteorder("="), copy=False)))
    for size in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _count_axes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_count_axes(value[0]) if value else 0)
    return int(getattr(value, "ndim", 0))


def _convert(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    with contextlib.suppress(*ARROW_ERRORS):
        return pa.array(values, from_pandas=True)
    items = list(values)
    with contextlib.suppress(*ARROW_ERRORS):
        return pa.array(items, from_pandas=True)
    if all(isinstance(item, int | None) for item in items):  # They are wider than 64 bits.
        return pa.array([None if item is None else decimal.Decimal(item) for item in items])
    # A spreadsheet's column has numbers beside words or spaces. It is read as their text.
    texts = [str(x) if isinstance(x, numbers.Real) and x == x else x for x in items]
    return pa.array(texts, from_pandas=True)


def convert_pandas_type(column: pa.Array) -> pa.Array:
    """Return pandas' periods as the times at which they start, and its intervals as text."""
    if pa.types.is_dictionary(column.type) and _is_from_pandas(column.type.value_type):
        return convert_pandas_type(column.dictionary).take(column.indices)
    if not _is_from_pandas(column.type):
        return column
    values = column.type.to_pandas_dtype().__from_arrow__(column)
    if column.type.extension_name == "pandas.period":
        return pa.array(values.to_timestamp(), from_pandas=True)
    return pa.array(map(str, values), pa.string(), mask=values.isna())


def convert_pandas_types(table: pa.Table) -> pa.Table:
    for position, field in enumerate(table.schema):
        if _is_from_pandas(getattr(field.type, "value_type", field.type)):
            converted = convert_pandas_type(table[position].combine_chunks())
            table = table.set_column(position, field.name, converted)
    return table


def import_pandas_types(schema: pa.Schema) -> bool:
    """If a file's schema names types of pandas that Arrow did not know, teach it them.

    Return whether the file should therefore be opened again.
    """
    names = ((field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema)
    if any(name in (b"pandas.period", b"pandas.interval") for name in names):
        with contextlib.suppress(ImportError):
            pa.array(importlib.import_module("pandas").array([], "period[M]"))
            return True
    return False


def _is_from_pandas(arrow_type: pa.DataType) -> bool:
    return getattr(arrow_type, "extension_name", None) in ("pandas.period", "pandas.interval")


def decode(column: pa.Array) -> pa.Array:
    """Return a column with no dictionary, and its text as strings that Arrow's kernels take.

    Impala and Hive store text as bytes. Those that are not UTF-8 raise `ArrowInvalid`.
    """
    if pa.types.is_dictionary(column.type):
        return decode(column.dictionary).take(column.indices)
    if column.type == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if is_binary(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    return column
