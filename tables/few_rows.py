"""The fast path that reads a few rows in memory as a model's features, for serving.

Indexing them as a table would take far longer than scoring them. Only what needs no parsing is read
here. All else, and whatever must be refused, is left to the index.
"""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.cpu.jit import Array, Floats, Floats2
from .formats.arrays import ARROW_ERRORS
from .schema.column_format import MISSING_WORDS, PLAIN, ColumnFormat
from .schema.identity import compose_accents, spell_float
from .schema.kinds import Kind
from .schema.schema import Feature, Schema, are_plain_numbers

#: With more than these, threads gain more than indexing costs. Dicts have no faster way.
_MOST_ROWS, _MOST_CELLS, _MOST_DICTS = 2048, 1 << 18, 1 << 14
_INTEGERS = {int, np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8}
_FLOATS = {float, np.float64, np.float32}
_NUMBERS = {*_INTEGERS, *_FLOATS, bool, np.bool_, type(None)}
_SCALARS = {*_NUMBERS, str, datetime, date}
#: From here on, float64 merges integers, which is refused.
_EXACT = 2.0**53
#: Stands for a category that training did not see.
_UNSEEN = -1.0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _UnusualError(Exception):
    """The rows need more than this path can do, and must be indexed."""


class FewRowsReader:
    """Reads a dict, a list of dicts, a small frame or a small array, as the index would."""

    def __init__(self, schema: Schema) -> None:
        features = schema.features
        self._names = [feature.name for feature in features]
        formats = [schema.column_formats.get(name, PLAIN) for name in self._names]
        #: By position, for the features that are not plain numbers: from a Python value to ours.
        self._converters = {
            i: convert
            for i, (feature, used) in enumerate(zip(features, formats, strict=True))
            if (convert := _choose_converter(feature, used))
        }
        self._categorical = [i for i, f in enumerate(features) if f.kind.is_categorical]
        self._suits_schema = not schema.offsets and not any(f.shape or f.dtype for f in features)
        is_whole = schema.matrix_width in (None, len(features))
        self._takes_arrays = is_whole and are_plain_numbers(features, schema.column_formats)

    def read(self, data: Any) -> tuple[Floats2, Counter[str] | None] | None:
        """Return (features, rows) values and any counts of unseen categories, or else None."""
        if not self._suits_schema:
            return None
        try:
            values = self._read_values(data)
        except (_UnusualError, *ARROW_ERRORS):
            return None
        if not values.size or np.fmax.reduce(np.abs(values), axis=None) >= _EXACT:
            return None
        if not self._categorical or not np.count_nonzero(values[self._categorical] == _UNSEEN):
            return values, None
        unseen: Counter[str] = Counter()
        for i in self._categorical:
            is_unseen = values[i] == _UNSEEN
            values[i, is_unseen], unseen[self._names[i]] = np.nan, int(is_unseen.sum())
        return values, +unseen

    def _read_values(self, data: Any) -> Floats2:
        if type(data) is dict:
            return self._read_dicts([data])
        if type(data) is list and len(data) <= _MOST_DICTS:
            return self._read_dicts(data)
        shape = getattr(data, "shape", None)
        if not isinstance(shape, tuple) or len(shape) != 2:
            raise _UnusualError
        if shape[0] > _MOST_ROWS or shape[0] * len(self._names) > _MOST_CELLS:
            raise _UnusualError
        if type(data) is np.ndarray:
            if not self._takes_arrays or data.dtype.kind != "f" or shape[1] != len(self._names):
                raise _UnusualError
            return np.array(data.T, np.float64, order="C")
        values = np.empty((len(self._names), shape[0]))
        for i, column in enumerate(self._list_columns(data)):
            values[i] = self._read_column(i, column)
        return values

    def _read_dicts(self, rows: Sequence[Any]) -> Floats2:
        cells: list[Any] = []
        for row in rows:
            if type(row) is not dict:
                raise _UnusualError
            if len(row) > len(self._names) and not _SCALARS.issuperset(map(type, row.values())):
                raise _UnusualError  # It may be a dict of columns.
            own = [row[name] for name in self._names]
            for i, convert in self._converters.items():
                own[i] = convert(own[i])
            cells += own
        if not _NUMBERS.issuperset(map(type, cells)):
            raise _UnusualError
        return np.ascontiguousarray(np.array(cells, np.float64).reshape(len(rows), -1).T)

    def _list_columns(self, frame: Any) -> list[Any]:
        """Return each feature's column as Arrow's, or as NumPy's if pandas has it so."""
        if type(frame) is getattr(sys.modules.get("pandas"), "DataFrame", None):
            if not frame.columns.is_unique:
                raise _UnusualError
            columns = (frame[name].values for name in self._names)
            return [x if _is_numeric(x) else pa.array(x, from_pandas=True) for x in columns]
        if not hasattr(frame, "__arrow_c_stream__"):
            raise _UnusualError
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
        if len(set(table.column_names)) < table.num_columns:
            raise _UnusualError
        return [table[name] for name in self._names]

    def _read_column(self, position: int, column: Any) -> Array:
        if (convert := self._converters.get(position)) is not None:
            return _convert_distinct(convert, pa.array(column) if _is_numeric(column) else column)
        if isinstance(column, np.ndarray):
            return column
        kind = column.type
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_()):
            raise _UnusualError
        values: Array = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return values


def _is_numeric(column: Any) -> bool:
    return type(column) is np.ndarray and column.dtype.kind in "biuf"


def _convert_distinct(convert: Callable[[Any], float], column: Any) -> Floats:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
        column = column.dictionary_decode()
    encoded = column.dictionary_encode()
    values = np.array([*map(convert, encoded.dictionary.to_pylist()), math.nan])
    indices = encoded.indices
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(len(values) - 1)
    return np.asarray(values[indices.to_numpy()])


def _choose_converter(feature: Feature, used: ColumnFormat) -> Callable[[Any], float] | None:
    if feature.vocabulary is not None:
        return functools.partial(_find_code, feature, {"", *(used.missing or ())}, used.missing)
    if used.is_empty:
        return lambda _value: math.nan
    if feature.kind is Kind.TIME:
        return _count_seconds
    return functools.partial(_hide, used.missing_numbers) if used.missing_numbers else None


def _find_code(
    feature: Feature, blanks: set[str], missing_words: Sequence[str] | None, value: Any
) -> float:
    """Return what `Feature.encode` does for one value, but `_UNSEEN` for a new one."""
    if (kind := type(value)) is str:
        text = value if value.isascii() else compose_accents(value)
    elif kind in _INTEGERS:
        text = str(value)
    elif kind in _FLOATS or value is None:
        text = None if value is None else spell_float(float(value))
    else:
        raise _UnusualError
    if text is None or text in blanks:
        return math.nan
    code = feature.matcher.find(text, is_number=kind is not str or feature.kind is Kind.CODE)
    if code is not None:
        return code
    is_word = text.strip() in ("", *(MISSING_WORDS if missing_words is None else missing_words))
    return math.nan if is_word else _UNSEEN


def _count_seconds(value: Any) -> float:
    """Return the seconds since 1970, whole and then their fraction, as `Batch.numbers` does."""
    if value is None:
        return math.nan
    if type(value) is date:
        return (value - _EPOCH.date()).days * 86400.0
    if type(value) is not datetime:
        raise _UnusualError
    since = (value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH
    return since.days * 86400 + since.seconds + since.microseconds / 10**6


def _hide(numbers: Sequence[float], value: Any) -> float:
    """Return NaN for the numbers that mean it. Whether a fraction does depends on its type."""
    if type(value) not in _NUMBERS or not all(map(float.is_integer, numbers)):
        raise _UnusualError
    return math.nan if value is None or value in numbers else float(value)
