"""The indexing pass: record-aligned chunks, their row counts, and evidence on each column."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, list_choices
from ..core.tensors import Parcel
from . import csv
from .batch import Batch, to_arrow
from .chunks import Chunk, Facts, Mapper, Source, rows_per_batch
from .files import File, find_files, natural_key
from .kinds import Sighting, sight_type
from .memory import MemoryChunk, open_memory
from .parquet import open_parquet


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows `start` to `stop` of a chunk, whose first row is row `offset` of its source."""

    source: str
    chunk: Chunk
    offset: int
    start: int
    stop: int
    #: These rows of the columns that were given as arrays.
    attached: Parcel | None = None
    #: The position of row `start` in the whole table.
    position: int = 0

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        attached = self.attached.table if self.attached else pa.table({})
        extra = [name for name in attached.column_names if name in names]
        stored = [name for name in names if name not in extra]
        rows = np.arange(self.stop if not stored else 0)
        done = 0
        for batch in self.chunk.read(stored) if stored else [Batch(self.source, rows)]:
            first, done = done, done + len(batch)
            start, stop = max(first, self.start), min(done, self.stop)
            if start < stop:
                if stop - start < len(batch):
                    batch = batch.select(slice(start - first, stop - first))
                given = attached[start - self.start : stop - self.start]
                columns = {**batch.columns, **{n: given[n].combine_chunks() for n in extra}}
                yield replace(batch, rows=batch.rows + self.offset, columns=columns)
            if done >= self.stop:
                return
        raise DataError(f"{self.source} has changed since it was indexed: rows are gone")


@dataclass(frozen=True)
class TableIndex:
    """What is known of a table without holding it."""

    #: The whole table, in order: one piece for each chunk.
    pieces: Sequence[Piece]
    sightings: Mapping[str, Sequence[Sighting]]
    attached: Mapping[str, pa.Array] = field(default_factory=dict)

    @property
    def n_rows(self) -> int:
        return sum(piece.stop for piece in self.pieces)

    def attach(self, name: str, values: Any) -> "TableIndex":
        """Return the index with one more column, given as an array with a value for each row."""
        if tuple(getattr(values, "shape", ())[1:]) == (1,):
            values = np.asarray(values)[:, 0]
        array = to_arrow(values, f"the {name} array")
        if len(array) != self.n_rows:
            raise DataError(
                f"the {name} array has {len(array):,} values, but the table has "
                f"{self.n_rows:,} rows"
            )
        seen = sight_type(f"the {name} array", array.type, len(array) - array.null_count)
        return replace(
            self, sightings={**self.sightings, name: seen}, attached={**self.attached, name: array}
        )

    def shard(self, rank: int, size: int) -> list[Piece]:
        """Return a rank's even share of the rows. Shards follow each other in rank order."""
        n_rows, attached = self.n_rows, pa.table(dict(self.attached))
        low, high = n_rows * rank // size, n_rows * (rank + 1) // size
        pieces, first = [], 0
        for whole in self.pieces:
            start, stop = max(low - first, 0), min(high - first, whole.stop)
            chunk = whole.chunk
            in_memory = isinstance(chunk, MemoryChunk)
            step = rows_per_batch(len(self.sightings)) if in_memory else whole.stop
            for a in range(start, stop, step):
                b, at = min(a + step, stop), first + a
                given = Parcel(attached[at : first + b]) if self.attached else None
                if isinstance(chunk, MemoryChunk):
                    pieces.append(Piece(whole.source, chunk.cut(a, b), a, 0, b - a, given, at))
                else:
                    pieces.append(replace(whole, start=a, stop=b, attached=given, position=at))
            first += whole.stop
        return pieces


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def list_locations(data: Any) -> list[Any]:
    """Return the paths, globs and URIs that `data` is made of, or none if it is in memory."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    return items if all(map(is_location, items)) else []


def open_sources(
    data: Any,
    mapper: Mapper,
    *,
    name: str = "the table",
    keep_order: bool = True,
    matrix_columns: Sequence[str] | None = None,
) -> list[Source]:
    """Find the table's files and read their headers, or wrap an object in memory.

    The files of a folder or a glob are in natural order. So are those of a list, unless
    `keep_order`, which is needed wherever rows are paired with an array.
    """
    if isinstance(data, list | tuple) and not data:
        raise DataError("the list of data files is empty")
    if not (locations := list_locations(data)):
        return [open_memory(data, name, matrix_columns)]
    files = [file for location in locations for file in find_files(location)]
    path, count = Counter(file.path for file in files).most_common(1)[0]
    if count > 1:
        raise DataError(f"{path} is listed {count} times, so its rows would count {count} times")
    if not keep_order:
        files.sort(key=natural_key)
    sources: list[Source] = mapper(functools.partial(_open, chunk_bytes=csv.CHUNK_BYTES), files)
    return sources


def _open(file: File, chunk_bytes: int) -> Source:
    with file.open() as stream:
        is_parquet = stream.read(4) == b"PAR1" or file.path.lower().endswith((".parquet", ".pq"))
    source = open_parquet(file) if is_parquet else csv.open_csv(file, chunk_bytes)
    keys = [key for key in re.findall(r"([^/=]+)=[^/]*/", file.name) if key not in source.columns]
    notes = [f"folder names such as {key}=... are not read as a column" for key in keys]
    return replace(source, notes=(*source.notes, *notes))


def list_columns(sources: Sequence[Source]) -> list[str]:
    """Return every column that a source with rows has, in the order of first appearance."""
    return list(dict.fromkeys(name for source in _with_rows(sources) for name in source.columns))


def _with_rows(sources: Sequence[Source]) -> Sequence[Source]:
    """An empty file's columns do not matter, unless all the files are empty."""
    return [source for source in sources if source.chunks] or sources


def index_table(
    sources: Sequence[Source], names: Sequence[str], mapper: Mapper, *, sight: bool = True
) -> TableIndex:
    """Index a table whose sources must all have the columns `names`.

    Without `sight`, rows are only counted: the kinds of the columns are already known.
    """
    _check_columns(sources, names)
    sources = csv.align_chunks(sources, mapper)
    inspect = functools.partial(_inspect, names=names if sight else ())
    chunks = [chunk for source in sources for chunk in source.chunks]
    # Only CSV needs to be read for this. Other chunks have the answer at hand.
    costly = iter(mapper(inspect, [chunk for chunk in chunks if isinstance(chunk, csv.CsvChunk)]))
    pieces = []
    sightings: dict[str, list[Sighting]] = {name: [] for name in names}
    for source in sources:
        offset = 0
        for chunk in source.chunks:
            facts = next(costly) if isinstance(chunk, csv.CsvChunk) else inspect(chunk)
            if facts.fault:
                raise DataError(f"{source.name}, row {offset + facts.n_rows + 1}: {facts.fault}")
            for name in names:
                for seen in facts.sightings.get(name, ()):
                    moved = seen if seen.row is None else replace(seen, row=offset + seen.row)
                    sightings[name].append(moved)
            if facts.n_rows:
                pieces.append(Piece(source.name, chunk, offset, 0, facts.n_rows))
            offset += facts.n_rows
    return TableIndex(pieces, sightings)


def _inspect(chunk: Chunk, names: Sequence[str]) -> Facts:
    return chunk.inspect(names)


def _check_columns(sources: Sequence[Source], names: Sequence[str]) -> None:
    for source in _with_rows(sources):
        if name := next((name for name in names if name in source.unreadable), None):
            raise DataError(f"{source.unreadable[name]}; correct it, or use ignore=[{name!r}]")
        present = set(source.columns)
        absent = [name for name in names if name not in present]
        if not absent:
            continue
        problem = f"{source.name} has no column {', '.join(map(repr, absent[:10]))}"
        if other := next((other for other in sources if absent[0] in other.columns), None):
            raise DataError(f"{problem}, unlike {other.name}")
        unused = [name for name in source.columns if name not in names] or source.columns
        raise DataError(f"{problem}; {list_choices(absent[0], unused)}")
