"""JSON Lines: an object for each row. Its strings are read as the fields of a CSV file are."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ...core.errors import DataError
from ..limits import MAX_COLUMNS
from ..schema.column_stats import profile_strings, profile_typed, shift_rows
from ..schema.kinds import ColumnStats
from .chunks import ChunkInfo, Columns, Source
from .text import BadRowError, LineChunk, TextFile

#: Arrow's reader recurses, and would exhaust the stack on a line with very many more brackets.
_MOST_BRACKETS = 500
#: Stands for nested values that have no one type.
_RAGGED = pa.list_(pa.null())


@dataclass(frozen=True)
class JsonChunk(LineChunk):
    is_text = True

    #: Of each key. They are those of the chunk once it is discovered, and in the end of its file.
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def _add_block(self, block: bytes) -> Self:
        n_rows, columns = _parse_inferring(block)
        stats, types = dict(self.info.stats), dict(self.types)
        for name, column in columns.items():
            found = _profile(self.file.name, column, self.file.options.missing)
            stats[name] = [*stats.get(name, ()), *shift_rows(found, self.info.n_rows)]
            types[name] = _widen(types.get(name), column.type)
        return replace(self, types=types, info=ChunkInfo(self.info.n_rows + n_rows, stats))

    def _parse_block(self, block: bytes, names: Sequence[str]) -> Columns:
        schema = pa.schema([(name, self.types[name]) for name in names])
        if (table := _parse_quickly(block, schema, "ignore")) is not None:
            return {name: table[name].combine_chunks() for name in names}
        n_rows, texts = _parse_slowly(block)
        return {name: texts.get(name, pa.nulls(n_rows)).cast(self.types[name]) for name in names}


def _profile(source: str, column: pa.Array, missing: Sequence[str] | None) -> list[ColumnStats]:
    if column.type == pa.string():
        return profile_strings(source, column, missing)
    stats = profile_typed(source, column)
    if not stats or pa.types.is_nested(column.type):
        return stats
    row = pc.index(column.is_valid(), True).as_py()
    return [replace(stats[0], row=row, value=json.dumps(column[row].as_py()), floats=False)]


def _widen(one: pa.DataType | None, other: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of both."""
    both = {one or other, other} - {pa.null()}
    if len(both) < 2:
        return both.pop() if both else pa.null()
    if any(map(pa.types.is_nested, both)):
        return _RAGGED
    return pa.float64() if both == {pa.int64(), pa.float64()} else pa.string()


def _parse_quickly(block: bytes, schema: pa.Schema, others: str) -> pa.Table | None:
    """Parse with Arrow. Return None if a line is faulty, or a key has values of several types."""
    if b"[" in block or block.count(b"{") > block.count(b"\n") + _MOST_BRACKETS // 2:
        lines = (line for line in block.split(b"\n") if len(line) > _MOST_BRACKETS)
        if any(line.count(b"[") + line.count(b"{") > _MOST_BRACKETS for line in lines):
            return None
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 16),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
    except (pa.ArrowException, UnicodeError):
        return None


def _parse_inferring(block: bytes) -> tuple[int, dict[str, pa.Array]]:
    """Return the number of rows of some lines, and a column for each of their keys."""
    table = _parse_quickly(block, pa.schema([]), "infer")
    try:
        if table is not None:
            table.validate(full=True)  # An escape can spell half of a character.
            names = table.column_names
    except (pa.ArrowException, UnicodeError):
        table = None
    if table is None or any(map(_has_lost_digits, table.columns)):
        return _parse_slowly(block)
    columns = {name: table[name].combine_chunks() for name in names}
    if dated := [(name, pa.string()) for name in names if pa.types.is_temporal(table[name].type)]:
        if (again := _parse_quickly(block, pa.schema(dated), "ignore")) is None:
            return _parse_slowly(block)
        columns |= {name: again[name].combine_chunks() for name, _ in dated}
    return len(table), columns


def _has_lost_digits(column: pa.ChunkedArray) -> bool:
    """Whether Arrow has rounded a large integer to a float, or would in another chunk."""
    if column.type not in (pa.int64(), pa.float64()):
        return False
    return any(abs(end or 0) >= 2**53 for end in pc.min_max(column).as_py().values())


def _parse_slowly(block: bytes) -> tuple[int, dict[str, pa.Array]]:
    """Return every value as its text, or else a column of the type `_RAGGED`."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_refuse_repeats, parse_float=str, parse_int=str, parse_constant=str
    )
    rows: list[dict[str, Any]] = []
    for line in filter(None, map(bytes.strip, block.split(b"\n"))):
        try:
            if not isinstance(row := decoder.decode(line.decode()), dict):
                raise ValueError("it is not an object")
            if b"\\u" in line:
                json.dumps(row, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            problem, shown = getattr(error, "msg", error), line[:60].decode(errors="replace")
            reason = f"it is not a line of JSON ({problem}): {shown!r}"
            raise BadRowError(len(rows), reason) from None
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) > MAX_COLUMNS:
        raise BadRowError(0, f"the rows from here have more than {MAX_COLUMNS:,} keys, the limit")
    return len(rows), {name: _to_text([row.get(name) for row in rows]) for name in names}


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return row


def _to_text(values: list[Any]) -> pa.Array:
    if any(isinstance(value, list | dict) for value in values):
        return pa.array([None if value is None else [] for value in values], _RAGGED)
    return pa.array([json.dumps(v) if isinstance(v, bool) else v for v in values], pa.string())


def open_jsonl(text: TextFile, chunk_bytes: int) -> Source:
    """Return a source with no columns yet. `finish_jsonl` adds them once it is discovered."""
    if text.head().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
        raise DataError(
            f"{text.file.name} is one JSON array; write it as JSON Lines, with an object on each "
            'line, as pandas does with to_json(orient="records", lines=True)'
        )
    return Source(text.file.name, (), JsonChunk.cut(text, chunk_bytes), "jsonl")


def finish_jsonl(source: Source) -> Source:
    """Give a discovered file its columns, each with a type that fits all its chunks."""
    chunks = [chunk for chunk in source.chunks if isinstance(chunk, JsonChunk)]
    types: dict[str, pa.DataType] = {}
    for chunk in chunks:
        types |= {name: _widen(types.get(name), more) for name, more in chunk.types.items()}
    typed = tuple(replace(chunk, types=types) for chunk in chunks)
    return replace(source, columns=tuple(types), chunks=typed, is_plain=False)
