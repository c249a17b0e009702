"""Writing tables: as CSV that a spreadsheet opens safely, or as Parquet, which is exact."""

import os
from collections.abc import Collection, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .formats.arrays import decode
from .schema.kinds import is_text

_TEXT = pa.large_string()
#: A spreadsheet runs a field that begins so, quoted or not.
_FORMULA = r"^[=+\-@\t\r]"
_SIGNED_NUMBER = r"^[+-][.,]?\d[\d.,]*([eE][+-]?\d+)? *$"
#: Some spreadsheets also cut at semicolons and tabs.
_NEEDS_QUOTES = r'[",;\t\r\n]|^ | $|^$'
_ROW_GROUP_CELLS = 1 << 19


def is_parquet_path(path: os.PathLike[str]) -> bool:
    """Whether a file of predictions is to be Parquet. Any other is CSV."""
    return os.fspath(path).lower().endswith((".parquet", ".pq"))


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type of a column's values, however Arrow holds them."""
    values = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return pa.string() if is_text(values) else values


def has_text_form(arrow_type: pa.DataType) -> bool:
    values, types = plain_type(arrow_type), pa.types
    tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    more = is_text, types.is_temporal, types.is_null
    return values == pa.uuid() or any(test(values) for test in (*tests, *more))


def convert(column: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """Cast without loss. Arrow itself would take a UUID's 16 bytes for its text."""
    is_uuid_to_text = column.type == pa.uuid() and is_text(arrow_type)
    return (decode(column) if is_uuid_to_text else column).cast(arrow_type)


def encode_csv_header(names: Sequence[str]) -> pa.Buffer:
    return encode_csv([pa.array([name]) for name in names])


def encode_csv(columns: Sequence[pa.Array], is_raw_text: Collection[int] = ()) -> pa.Buffer:
    """Return one or more rows as lines. Text that a spreadsheet would run gets a ' before it.

    `is_raw_text` has the positions of the columns that are raw CSV fields, in which -5 is a number.
    """
    fields = [_to_fields(column, i in is_raw_text) for i, column in enumerate(columns)]
    lines = _join(_join(*fields, between=","), "\n")
    whole = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(whole, pa.scalar("", _TEXT))[0].as_buffer()


def _to_fields(column: pa.Array, is_raw_text: bool) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    text = convert(column, _TEXT)
    if is_text(column.type):
        would_run = pc.match_substring_regex(text, _FORMULA)
        if pc.any(would_run).as_py():
            if is_raw_text:
                would_run = pc.and_not(would_run, pc.match_substring_regex(text, _SIGNED_NUMBER))
            text = pc.if_else(would_run, _join("'", text), text)
        needs_quotes = pc.match_substring_regex(text, _NEEDS_QUOTES)
        if pc.any(needs_quotes).as_py():
            quoted = _join('"', pc.replace_substring(text, '"', '""'), '"')
            text = pc.if_else(needs_quotes, quoted, text)
    return text.fill_null("")


def _join(*parts: pa.Array | str, between: str = "") -> pa.Array:
    operands = (pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, between))
    return pc.binary_join_element_wise(*operands)


class ParquetAppender:
    """Gathers small tables into row groups. The same tables in turn give the same bytes."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=repeating)
        self._waiting: list[pa.Table] = []
        self._n_cells = 0

    def append(self, table: pa.Table) -> None:
        self._waiting.append(table)
        self._n_cells += max(table.num_rows * table.num_columns, table.nbytes // 32)
        if self._n_cells >= _ROW_GROUP_CELLS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._n_cells = [], 0

    def close(self) -> None:
        with self._writer:
            self._flush()
