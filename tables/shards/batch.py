"""A run of rows from one source, and the reading of its columns as numbers or as categories."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Floats, Floats2
from ...core.errors import DataError
from ..formats.arrays import decode, to_arrow
from ..formats.read_options import name_option
from ..schema.column_format import MISSING_WORDS, PLAIN, ColumnFormat, parse
from ..schema.identity import spell
from ..schema.kinds import Kind, advise_missing, find_shape, is_text, kind_of_type
from ..schema.numerals import GAPS
from ..schema.stacking import group_columns, stack_columns
from .sparse import SparseRows

_EXACT_INTEGERS = 2.0**53
_STACKED_TYPES = {pa.type_for_alias(x).id for x in ("string", "double", "float", "int64", "int32")}
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def matrix_column_name(position: int) -> str:
    return f"f{position}"


def _take(column: pa.Array, rows: Array) -> pa.Array:
    """Return some rows of a column. Older Arrows cannot take from the views of Polars."""
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    elif pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    elif len(find_shape(column.type)) > 1:  # Arrow takes the wrong rows from a slice of these.
        column = pa.concat_arrays([column])
    return column.take(rows)


def to_one_array(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_dictionary(column.type):  # Their union may not fit the chunks' index type.
        column = column.cast(pa.dictionary(pa.int64(), column.type.value_type))
    return column.combine_chunks()


def find_first_invalid(values: pa.Array, convert: Callable[[pa.Array], Any]) -> int:
    """Return the position of the first value for which `convert` raises `ArrowInvalid`."""
    good, bad = 0, len(values)  # It lies in this range.
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(values[good:middle])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows held as Arrow `columns`, or as a `matrix` whose columns `positions` names."""

    source: str
    #: Each row's position in its source, counted from 0. Errors count from 1, after any header.
    rows: Array
    columns: Mapping[str, pa.Array] = field(default_factory=dict)
    matrix: Array | SparseRows | None = None
    positions: Mapping[str, int] = field(default_factory=dict)
    #: Whether the columns are raw CSV fields, in which words such as NA mean a missing value.
    is_raw_text: bool = False
    #: A column that is not listed is `PLAIN`.
    column_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: slice | Array) -> "Batch":
        """Return a range of the rows, or the rows at some positions."""
        columns = {
            name: column[rows] if isinstance(rows, slice) else _take(column, rows)
            for name, column in self.columns.items()
        }
        matrix = self.matrix
        if matrix is not None:
            matrix = matrix.select(rows) if isinstance(matrix, SparseRows) else matrix[rows]
        return replace(self, rows=self.rows[rows], columns=columns, matrix=matrix)

    def filter(self, keep: Array) -> "Batch":
        return self if keep.all() else self.select(np.flatnonzero(keep))

    def refuse(self, name: str, index: int, reason: str) -> NoReturn:
        raise DataError(f"{self.source}, column {name!r}, row {self.rows[index] + 1}: {reason}")

    def numbers(self, name: str, kind: Kind) -> Floats:
        """Return a column as float64, with NaN where a value is missing."""
        column, column_format = self.column(name), self.column_formats.get(name, PLAIN)
        if column.null_count == len(column) or column_format.is_empty:
            return np.full(len(column), np.nan)
        typed = self._parse(name, column, kind) if is_text(column.type) else column
        stored_kind = kind_of_type(typed.type)
        is_time = stored_kind is Kind.TIME
        if stored_kind in (Kind.OTHER, Kind.TENSOR) or is_time != (kind is Kind.TIME):
            raise DataError(f"{self.source}, column {name!r}: it holds {typed.type}, not a {kind}")
        if is_time:
            return _to_seconds(typed)
        if pa.types.is_decimal(typed.type):  # Its text is rounded correctly; its own cast is not.
            column = typed = typed.cast(pa.string())
        values: Floats = typed.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not pa.types.is_floating(column.type):
            self._refuse_merged_integers(name, column, values)
        if column_format.missing_numbers:
            narrow = np.float32 if typed.type == pa.float32() else np.float64
            is_missing = np.isin(values, np.array(column_format.missing_numbers, narrow))
            return np.where(is_missing, np.nan, values)
        return values

    def stack_numbers(self, names: Mapping[int, str]) -> Iterator[tuple[Sequence[int], Floats2]]:
        """Read short columns of one type and format together. Yield their keys and their numbers.

        The rest are left to `numbers`, and so is any stack with a value that it must refuse.
        """
        alike: dict[tuple[int, ColumnFormat], list[int]] = defaultdict(list)
        for key, name in names.items():
            if name in self.columns and (type_id := self.columns[name].type.id) in _STACKED_TYPES:
                alike[type_id, self.column_formats.get(name, PLAIN)].append(key)
        for (_, column_format), keys in alike.items():
            for group in group_columns(keys, len(self)):
                if len(group) == 1:
                    continue
                columns = {"": stack_columns([self.columns[names[key]] for key in group])}
                rows = np.tile(self.rows, len(group))
                stack = Batch(self.source, rows, columns, column_formats={"": column_format})
                with contextlib.suppress(DataError):
                    yield group, stack.numbers("", Kind.NUMBER).reshape(len(group), len(self))

    def tensors(self, name: str, shape: tuple[int, ...]) -> Array:
        """Return a tensor column as float64 of shape (rows, elements), with NaN for missing."""
        column, out = self.column(name), np.full((len(self), math.prod(shape)), np.nan)
        if column.null_count == len(column):
            return out
        if find_shape(column.type) != shape:
            problem = f"it holds {column.type}, not tensors of {shape}"
            raise DataError(f"{self.source}, column {name!r}: {problem}")
        values, is_present = getattr(column, "storage", column), np.ones(len(self), bool)
        while pa.types.is_fixed_size_list(values.type):
            is_present[is_present] = values.is_valid().to_numpy(zero_copy_only=False)
            is_present, values = np.repeat(is_present, values.type.list_size), values.flatten()
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        out.reshape(-1)[is_present] = numbers
        return out

    def lists(self, name: str, length: int) -> Array:
        """Return lists of numbers as float64 of shape (rows, length), padded with NaN."""
        column, out = self.column(name), np.full((len(self), length), np.nan)
        column = getattr(column, "storage", column)
        if column.null_count == len(column):
            return out
        try:
            sizes = pc.list_value_length(column).fill_null(0).to_numpy()
            items = column.flatten().cast(pa.float64(), safe=False)
        except pa.ArrowException:
            problem = f"it holds {column.type}, not lists of numbers"
            raise DataError(f"{self.source}, column {name!r}: {problem}") from None
        if sizes.max() > length:
            problem = f"it has {sizes.max():,} values, and the network takes {length:,} at most"
            self.refuse(name, int(sizes.argmax()), f"{problem}; cut it, or train with max_length")
        if items.null_count:
            index = int(
                sizes.cumsum().searchsorted(pc.index(items.is_null(), True).as_py(), "right")
            )
            self.refuse(name, index, "a value inside the list is missing")
        out[np.arange(length) < sizes[:, None]] = items.to_numpy()
        return out

    def categories(self, name: str) -> tuple[pa.Array, Array]:
        """Return a column's distinct spellings, and each row's index into them.

        A missing value has the index `len(distinct)`. What `is_missing_word` finds is kept.
        """
        column = self.column(name)
        if column.null_count == len(column):
            return pa.array([], pa.string()), np.zeros(len(column), np.int32)
        if kind_of_type(column.type) in (Kind.OTHER, Kind.TENSOR):
            raise DataError(f"{self.source}, column {name!r}: {column.type} is not a category")
        if pa.types.is_decimal(column.type):  # Arrow cannot encode those of every width.
            column = column.cast(pa.decimal256(76, column.type.scale))
        encoded = column.dictionary_encode()
        text = spell(encoded.dictionary)
        # Encode again: two spellings may have become one, and some values nulls.
        blanks = pa.array(["", *(self.column_formats.get(name, PLAIN).missing or ())])
        is_blank = pc.is_in(pc.utf8_trim_whitespace(text) if self.is_raw_text else text, blanks)
        again = pc.if_else(is_blank, None, text).dictionary_encode()
        indices = again.indices.take(encoded.indices).fill_null(len(again.dictionary))
        return again.dictionary, indices.to_numpy()

    def is_missing_word(self, name: str, distinct: pa.Array, typed: Sequence[str] = ()) -> Array:
        """Return which of these spellings are only spaces, or words for a missing value.

        Unless the user gave words, they are `MISSING_WORDS` in a text file, and else `typed`.
        """
        if (words := self.column_formats.get(name, PLAIN).missing) is None:
            words = MISSING_WORDS if self.is_raw_text else tuple(typed)
        return np.asarray(pc.is_in(pc.utf8_trim_whitespace(distinct), pa.array(["", *words])))

    def holds_numbers(self, name: str) -> bool:
        """Whether a column's type is one of numbers."""
        stored = self.columns.get(name)
        return stored is None or kind_of_type(stored.type) in (Kind.NUMBER, Kind.CODE)

    def sparse(self, names: Sequence[str]) -> SparseRows:
        """Return these columns of a sparse matrix, numbered from 0."""
        assert isinstance(self.matrix, SparseRows)
        try:
            positions = [self.positions[name] for name in names]
        except KeyError as error:
            raise DataError(f"{self.source}: its column {error} cannot be a feature") from None
        return self.matrix.keep_columns(positions, len(self.positions))

    def column(self, name: str) -> pa.Array:
        if name not in self.columns and isinstance(self.matrix, SparseRows):
            return to_arrow(self.matrix.take_column(self.positions[name]), f"column {name!r}")
        if name not in self.columns and isinstance(self.matrix, np.ndarray):
            return to_arrow(self.matrix[:, self.positions[name]], f"column {name!r}")
        column = self.columns[name]
        try:
            return decode(column)
        except pa.ArrowInvalid:
            index = find_first_invalid(column, decode)
        self.refuse(name, index, f"its bytes are not UTF-8 text; ignore=[{name!r}] leaves it out")

    def _parse(self, name: str, strings: pa.Array, kind: Kind) -> pa.Array:
        column_format = self.column_formats.get(name, PLAIN)
        try:
            return parse(strings, kind, column_format)
        except pa.ArrowInvalid:
            index = find_first_invalid(strings, lambda part: parse(part, kind, column_format))
        value = (strings[index].as_py() or "").strip()[:60]
        self.refuse(name, index, f"{value!r} is not a {kind}{_advise(value, kind, column_format)}")

    def _refuse_merged_integers(self, name: str, column: pa.Array, values: Floats) -> None:
        marks = f"[{GAPS}{'.' if self.column_formats.get(name, PLAIN).decimal == ',' else ','}]"
        for index in np.flatnonzero(np.abs(values) >= _EXACT_INTEGERS).tolist():
            text = re.sub(marks, "", str(column[index].as_py()).strip())
            if text.lstrip("+-").isdecimal() and (len(text) > 310 or int(text) != float(text)):
                problem = f"float64 cannot tell {text[:60]} from its neighbours"
                remedy = f"categorical=[{name!r}] or ignore=[{name!r}] (--categorical, --ignore)"
                self.refuse(name, index, f"{problem}; if it is an id, use {remedy}")


def _advise(value: str, kind: Kind, column_format: ColumnFormat) -> str:
    """Return the end of a message on a value that cannot be read."""
    if kind is Kind.NUMBER and re.fullmatch(r"[-+]?[\d.,]*[.,]\d+", value):
        mark = column_format.decimal or "."
        return (
            f" with the decimal mark {mark!r}; pass {name_option('decimal', '.')} or "
            f"{name_option('decimal', ',')} to say which this file has"
        )
    if kind is Kind.TIME and re.match(r"\d\d?[-/.]\d\d?[-/.]\d", value):
        order = f" in the order {column_format.date_order}" * bool(column_format.date_order)
        return f"{order}; say this file's order, as in {name_option('date_order', 'mdy')}"
    return advise_missing(value)


def _to_seconds(column: pa.Array) -> Floats:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    ticks = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    # Whole seconds and their fraction apart, so that one instant is one float in every unit.
    per_second = _PER_SECOND[column.type.unit]
    whole, part = np.divmod(ticks.fill_null(0).to_numpy(), per_second)
    missing = column.is_null().to_numpy(zero_copy_only=False)
    return np.where(missing, np.nan, whole + part / per_second)
