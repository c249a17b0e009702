"""The indexing pass: a table's chunks, their row counts, and the stats of each column."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, list_choices
from ..core.tensors import Parcel
from .formats import csv
from .formats.arrays import to_arrow
from .formats.chunks import (
    BlankRows,
    Chunk,
    ChunkInfo,
    Mapper,
    Readable,
    Source,
    list_offsets,
    rows_per_batch,
)
from .formats.csv_edges import LAST_ROWS
from .formats.memory import MemoryChunk
from .formats.read_options import name_option
from .formats.sources import with_rows
from .formats.text import ENCODING_HINT
from .schema.column_format import ColumnFormat
from .schema.column_stats import profile_strings, shift_rows
from .schema.kinds import ColumnStats, profile_type
from .schema.type_inference import SourceFormats
from .shards.batch import Batch

#: An array's words are what they say, even beside the fields of a text file.
_OF_ARRAYS = ColumnFormat(missing=())


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows `start` to `stop` of a chunk, whose first row is row `offset` of its source."""

    source: str
    chunk: Readable
    offset: int
    start: int
    stop: int
    #: The chunk's own names for the columns that it calls otherwise.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: Columns that the chunk lacks, with the value of all their rows.
    constants: Mapping[str, str | None] = field(default_factory=dict)
    #: The chunk's position in the table, by which a `Spool` knows it.
    number: int = 0
    #: The chunk's columns that a `Spool` keeps. It is empty for a table in memory.
    spooled_names: Sequence[str] = ()
    #: These rows of the columns that were given as arrays.
    attached: Parcel | None = None
    #: The position of row `start` in the whole table.
    position: int = 0
    column_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)

    @property
    def is_sparse(self) -> bool:
        return getattr(self.chunk, "is_sparse", False) and not self.constants

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield these columns of the piece's rows. Row numbers count from the source's start."""
        attached = self.attached.table if self.attached else pa.table({})
        arrays = [name for name in attached.column_names if name in names]
        constants = self.constants.keys() & names
        given = {*arrays, *constants}
        stored = {name: self.aliases.get(name, name) for name in names if name not in given}
        renamed = {old: name for name, old in stored.items() if old != name}
        column_formats = {**self.column_formats, **dict.fromkeys(arrays, _OF_ARRAYS)}
        no_columns = [] if stored else [Batch(self.source, np.arange(self.stop))]
        for batch in filter(len, no_columns or self.chunk.read(list(stored.values()))):
            first = int(batch.rows[0])
            start, stop = max(first, self.start), min(first + len(batch), self.stop)
            if start >= stop:
                continue
            if stop - start < len(batch):
                batch = batch.select(slice(start - first, stop - first))
            columns = {renamed.get(name, name): array for name, array in batch.columns.items()}
            columns |= {n: pa.repeat(pa.scalar(self.constants[n]), len(batch)) for n in constants}
            own = slice(start - self.start, stop - self.start)
            columns |= {name: attached[name][own].combine_chunks() for name in arrays}
            if renamed:
                positions = {renamed.get(name, name): at for name, at in batch.positions.items()}
                batch = replace(batch, positions=positions)
            rows, formats = batch.rows + self.offset, column_formats or batch.column_formats
            yield replace(batch, rows=rows, columns=columns, column_formats=formats)
            if stop == self.stop:
                return
        raise DataError(f"{self.source} has changed since it was indexed: rows are gone")


@dataclass(frozen=True)
class TableIndex:
    """Where a table's rows are, and the stats of its columns. It holds no rows of files."""

    #: The whole table, in order: one piece for each chunk.
    pieces: Sequence[Piece]
    stats: Mapping[str, Sequence[ColumnStats]]
    attached: Mapping[str, pa.Array] = field(default_factory=dict)
    sources: Sequence[Source] = ()
    #: The files in which rows follow lines of bare delimiters, and no option says what those are.
    with_gaps: Sequence[str] = ()

    @property
    def n_rows(self) -> int:
        return sum(piece.stop for piece in self.pieces)

    def list_encoding_warnings(self) -> list[str]:
        """Return a warning if an encoding was guessed. Those of Unicode are certain."""
        return [
            f"{source.name} is not UTF-8, and is read as Windows-1252; "
            f"if that is wrong, {ENCODING_HINT}"
            for source in self.sources
            if source.encoding == "cp1252"
        ][:1]

    def attach(self, name: str, values: Any) -> "TableIndex":
        """Return the index with one more column, given as an array or as one number."""
        if isinstance(values, numbers.Real):
            values = np.full(self.n_rows, float(values))
        if tuple(getattr(values, "shape", ())[1:]) == (1,):
            values = np.asarray(values)[:, 0]
        array, n_rows = to_arrow(values, what := f"the {name} array"), self.n_rows
        if len(array) != n_rows:
            raise DataError(f"{what} has {len(array):,} values, but the table has {n_rows:,} rows")
        stats = {**self.stats, name: profile_type(what, array.type, len(array) - array.null_count)}
        return replace(self, stats=stats, attached={**self.attached, name: array})

    def with_formats(self, by_source: SourceFormats) -> "TableIndex":
        """Return the index whose pieces read their values in these ways."""
        pieces = [replace(piece, column_formats=by_source[piece.source]) for piece in self.pieces]
        return replace(self, pieces=pieces)

    def shard(self, rank: int, size: int) -> list[Piece]:
        """Return a rank's even share of the rows. Shards follow each other in rank order."""
        n_rows, attached = self.n_rows, pa.table(dict(self.attached))
        low, high = n_rows * rank // size, n_rows * (rank + 1) // size
        pieces, first = [], 0
        for whole in self.pieces:
            start, stop = max(low - first, 0), min(high - first, whole.stop)
            chunk = whole.chunk
            step, width = whole.stop, len(self.stats)
            if isinstance(chunk, MemoryChunk):
                step = rows_per_batch(min(width, chunk.row_cells) if whole.is_sparse else width)
            for a in range(start, stop, step):
                b, at = min(a + step, stop), first + a
                arrays = Parcel(attached[at : first + b]) if self.attached else None
                piece = replace(whole, start=a, stop=b, attached=arrays, position=at)
                if isinstance(chunk, MemoryChunk):  # Only its own rows are sent to a worker.
                    piece = replace(piece, chunk=chunk.cut(a, b), offset=a, start=0, stop=b - a)
                pieces.append(piece)
            first += whole.stop
        return pieces


class InspectTask(NamedTuple):
    """A chunk to inspect. Its number and `spooled_names` are those that its `Piece` will have."""

    chunk: Chunk
    #: The columns whose stats are needed.
    names: Sequence[str]
    number: int
    spooled_names: Sequence[str]

    def run(self) -> ChunkInfo:
        return self.chunk.inspect(self.names)


@dataclass(frozen=True)
class Scanner:
    """Where the passes that index a table run: on this process's threads, or on workers."""

    map: Mapper

    def inspect(self, tasks: Sequence[InspectTask]) -> list[ChunkInfo]:
        return self.map(InspectTask.run, tasks)


def index_table(
    sources: Sequence[Source],
    names: Sequence[str],
    scanner: Scanner,
    profiled: Callable[[Source], Sequence[str]] | None = None,
) -> TableIndex:
    """Index a table whose sources must all have the columns `names`.

    `profiled` gives the columns of a source whose stats are needed; by default, all `names`.
    """
    sources = csv.align_chunks(_fill_columns(sources, names), scanner.map)
    asked = [names if profiled is None else profiled(source) for source in sources]
    serials, tasks, remote_tasks = itertools.count(), [], []
    for source, listed in zip(sources, asked, strict=True):
        inspected, spooled = _as_stored(source, listed), _choose_spooled(source, names)
        tasks.append([InspectTask(c, inspected, next(serials), spooled) for c in source.chunks])
        remote_tasks += tasks[-1] if source.needs_scan else []
    remote_infos = iter(scanner.inspect(remote_tasks))
    pieces: list[Piece] = []
    stats: dict[str, list[ColumnStats]] = {name: [] for name in names}
    annotated, with_gaps = [], []
    for source, source_tasks, listed in zip(sources, tasks, asked, strict=True):
        infos = [next(remote_infos) if source.needs_scan else task.run() for task in source_tasks]
        offsets = list_offsets(source.name, infos)
        constants = {name: source.constants[name] for name in source.constants.keys() & names}
        for task, offset, info in zip(source_tasks, offsets, infos, strict=True):
            if info.n_rows:
                chunk = info.chunk or task.chunk
                piece = Piece(source.name, chunk, offset, 0, info.n_rows, source.aliases, constants)
                pieces.append(replace(piece, number=task.number, spooled_names=task.spooled_names))
        for name, more in _gather_stats(source, infos, offsets, listed):
            stats[name] += more
        annotated.append(_add_edge_rows(_add_notes(source, infos), infos, offsets))
        blank = functools.reduce(lambda b, i: b.extend(i.blank, i.n_rows), infos, BlankRows())
        with_gaps += [source.name] * (blank.inner > 0 and source.options.keep_blank_rows is None)
    return TableIndex(pieces, stats, sources=annotated, with_gaps=with_gaps)


def _as_stored(source: Source, names: Sequence[str]) -> list[str]:
    """Return the names that the source's chunks have for these columns."""
    return [source.aliases.get(name, name) for name in names if name not in source.constants]


def _choose_spooled(source: Source, names: Sequence[str]) -> Sequence[str]:
    if source.format == "libsvm":  # It parses all of its many columns, whichever are named.
        return source.columns[:1]
    return () if source.format == "memory" else _as_stored(source, names)


def _gather_stats(
    source: Source, infos: Sequence[ChunkInfo], offsets: Sequence[int], names: Sequence[str]
) -> Iterator[tuple[str, Sequence[ColumnStats]]]:
    """Yield each column's stats, with rows counted from the source's start."""
    for offset, chunk in zip(offsets, infos, strict=True):
        for name in names if chunk.stats else ():
            stats = chunk.stats.get(source.aliases.get(name, name), ())
            yield name, shift_rows(stats, offset) if offset else stats
    if n_rows := sum(chunk.n_rows for chunk in infos):
        for name in source.constants.keys() & names:
            value = pa.array([source.constants[name]], pa.string())
            stats = profile_strings(source.name, value, source.options.missing)
            yield name, [replace(seen, count=n_rows) for seen in stats]


def _add_notes(source: Source, infos: Sequence[ChunkInfo]) -> Source:
    """Add what the pass found to what the user will be told."""
    notes, encodings = list(source.notes), {name for chunk in infos for name in chunk.encodings}
    if len(encodings) > 1:
        listed = " and ".join(sorted(encodings))
        raise DataError(
            f"parts of {source.name} seem to be {listed}; correct that, or {ENCODING_HINT}"
        )
    encoding = None if source.options.encoding else next(iter(encodings), source.encoding)
    if encoding not in (None, "utf-8"):
        notes.append(f"it is read as {encoding}")
    if n_blank := sum(chunk.blank.total for chunk in infos):
        notes.append(csv.describe_blank_rows(n_blank))
    warnings = dict.fromkeys(text for chunk in infos for text in chunk.warnings)
    return replace(source, notes=tuple(notes), warnings=tuple(warnings), encoding=encoding)


def _add_edge_rows(source: Source, infos: Sequence[ChunkInfo], offsets: Sequence[int]) -> Source:
    """Keep the source's first and last rows, of those of its chunks."""
    n_rows = sum(info.n_rows for info in infos)
    rows = [
        edge._replace(row=row)
        for info, offset in zip(infos, offsets, strict=True)
        for edge in info.edge_rows
        if (row := offset + edge.row) == 0 or row >= n_rows - LAST_ROWS
    ]
    return replace(source, edge_rows=sorted(rows, key=lambda edge: edge.row)) if rows else source


def _fill_columns(sources: Sequence[Source], names: Sequence[str]) -> list[Source]:
    """Return the sources with every one of these columns, or say which one lacks which."""
    filled = {}
    for source in with_rows(sources):
        if name := next((name for name in source.unreadable if name in names), None):
            raise DataError(f"{source.unreadable[name]}; correct it, or use ignore=[{name!r}]")
        present = set(source.columns)
        if absent := [name for name in names if name not in present]:
            _check_absent(source, absent, sources, names)
            constants = {**source.constants, **dict.fromkeys(absent)}
            filled[source.name] = replace(source, constants=constants)
    return [filled.get(source.name, source) for source in sources]


def _check_absent(
    source: Source, absent: Sequence[str], sources: Sequence[Source], names: Sequence[str]
) -> None:
    """Refuse a source that lacks these columns, unless they may be read as missing."""
    if not source.columns and not source.chunks:
        raise DataError(f"{source.name} is empty")
    elsewhere = {name for other in sources for name in other.columns}
    # Writers of JSON leave out the keys of nulls.
    if source.options.fill_absent or (source.format == "jsonl" and elsewhere.issuperset(absent)):
        return
    problem = f"{source.name} has no column {', '.join(map(repr, absent[:10]))}"
    if other := next((other for other in sources if absent[0] in other.columns), None):
        raise DataError(
            f"{problem}, unlike {other.name}; {name_option('fill_absent', True)} reads it as "
            f"missing there, and in training ignore=[{absent[0]!r}] (--ignore) leaves it out"
        )
    used = set(names)
    unused = [name for name in source.columns if name not in used] or source.columns
    hint = list_choices(absent[0], unused[:10_000])
    if source.format == "csv" and not source.is_positional and not hint.endswith("?"):
        hint += (
            f". If those are not its names, see {name_option('header', False)}, "
            f"{name_option('skip_rows', 1)} and {name_option('delimiter', ';')}"
        )
    raise DataError(f"{problem}; {hint}")
