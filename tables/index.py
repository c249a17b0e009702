"""The indexing pass: record-aligned chunks, their row counts, and evidence on each column."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, list_choices
from ..core.tensors import Parcel
from .formats import csv
from .formats.chunks import Chunk, Facts, Mapper, Source, rows_per_batch, run_in_order
from .formats.memory import MemoryChunk
from .formats.read_options import name_option
from .formats.sources import with_rows
from .formats.text import NAME_IT, WESTERN
from .schema.column_format import ColumnFormat
from .schema.column_stats import move, sight_strings
from .schema.kinds import ColumnStats, sight_type
from .schema.type_inference import Spellings
from .shards.batch import Batch, to_arrow

#: An array's words are what they say, even beside the fields of a text file.
_OF_ARRAYS = ColumnFormat(missing=())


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
    spellings: Mapping[str, ColumnFormat] = field(default_factory=dict)

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        attached = self.attached.table if self.attached else pa.table({})
        extra = [name for name in attached.column_names if name in names]
        stored = [name for name in names if name not in extra]
        rows = np.arange(self.stop if not stored else 0)
        done, spellings = 0, {**self.spellings, **dict.fromkeys(extra, _OF_ARRAYS)}
        for batch in self.chunk.read(stored) if stored else [Batch(self.source, rows)]:
            first, done = done, done + len(batch)
            start, stop = max(first, self.start), min(done, self.stop)
            if start < stop:
                if stop - start < len(batch):
                    batch = batch.select(slice(start - first, stop - first))
                given = attached[start - self.start : stop - self.start]
                columns = {**batch.columns, **{n: given[n].combine_chunks() for n in extra}}
                rows, own = batch.rows + self.offset, spellings or batch.spellings
                yield replace(batch, rows=rows, columns=columns, spellings=own)
            if done >= self.stop:
                return
        raise DataError(f"{self.source} has changed since it was indexed: rows are gone")


@dataclass(frozen=True)
class TableIndex:
    """What is known of a table without holding it."""

    #: The whole table, in order: one piece for each chunk.
    pieces: Sequence[Piece]
    sightings: Mapping[str, Sequence[ColumnStats]]
    attached: Mapping[str, pa.Array] = field(default_factory=dict)
    sources: Sequence[Source] = ()
    #: Lines of bare delimiters, which are not among the rows.
    n_blank: int = 0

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

    def spell(self, spellings: Spellings) -> "TableIndex":
        """Return the index whose pieces read their values in these ways."""
        pieces = [replace(piece, spellings=spellings[piece.source]) for piece in self.pieces]
        return replace(self, pieces=pieces)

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
                    cut = chunk.cut(a, b)
                    pieces.append(Piece(whole.source, cut, a, 0, b - a, given, at, whole.spellings))
                else:
                    pieces.append(replace(whole, start=a, stop=b, attached=given, position=at))
            first += whole.stop
        return pieces


@dataclass(frozen=True)
class _View:
    """A chunk whose source calls some columns otherwise, or has some that the chunk lacks."""

    chunk: Chunk
    source: str
    aliases: Mapping[str, str]
    constants: Mapping[str, str | None]
    n_rows: int

    @property
    def is_sparse(self) -> bool:
        return getattr(self.chunk, "is_sparse", False) and not self.constants

    def inspect(self, names: Sequence[str]) -> Facts:
        return Facts(self.n_rows, {})

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        stored = {
            name: self.aliases.get(name, name) for name in names if name not in self.constants
        }
        bare = [] if stored else [Batch(self.source, np.arange(self.n_rows))]
        for batch in bare or self.chunk.read(list(stored.values())):
            columns = {n: batch.columns[own] for n, own in stored.items() if own in batch.columns}
            for name in self.constants.keys() & names:
                value = self.constants[name]
                columns[name] = pa.repeat(pa.scalar(value), len(batch))
            positions = batch.positions
            if renamed := {own: name for name, own in stored.items() if own != name}:
                positions = {renamed.get(own, own): at for own, at in positions.items()}
            yield replace(batch, columns=columns, positions=positions)


def index_table(
    sources: Sequence[Source],
    names: Sequence[str],
    mapper: Mapper,
    sighted: Callable[[Source], Sequence[str]] | None = None,
) -> TableIndex:
    """Index a table whose sources must all have the columns `names`.

    `sighted` gives the columns of a source on which evidence is needed; by default, all `names`.
    """
    sources = csv.align_chunks(_fill_columns(sources, names), mapper)
    asked = [names if sighted is None else sighted(source) for source in sources]
    tasks = [
        [(chunk, own) for own in [_as_stored(source, listed)] for chunk in source.chunks]
        for source, listed in zip(sources, asked, strict=True)
    ]
    pairs = list(zip(sources, tasks, strict=True))
    read = iter(
        mapper(_inspect, [t for source, own in pairs if not source.is_at_hand for t in own])
    )
    pieces: list[Piece] = []
    sightings: dict[str, list[ColumnStats]] = {name: [] for name in names}
    remarked, n_blank = [], 0
    for (source, own), listed in zip(pairs, asked, strict=True):
        facts = [_inspect(task) if source.is_at_hand else next(read) for task in own]
        pieces += _list_pieces(source, facts, names)
        for name, seen in _gather(source, facts, listed):
            sightings[name] += seen
        remarked.append(_remark(source, facts))
        n_blank += sum(found.n_blank for found in facts)
    return TableIndex(pieces, sightings, sources=remarked, n_blank=n_blank)


def _as_stored(source: Source, names: Sequence[str]) -> list[str]:
    return [source.aliases.get(name, name) for name in names if name not in source.constants]


def _inspect(task: tuple[Chunk, Sequence[str]]) -> Facts:
    chunk, names = task
    return chunk.inspect(names)


def _list_pieces(source: Source, facts: Sequence[Facts], names: Sequence[str]) -> Iterator[Piece]:
    constants = {name: source.constants[name] for name in source.constants.keys() & names}
    for first, (offset, own) in zip(source.chunks, run_in_order(source.name, facts), strict=True):
        chunk = own.chunk or first
        if constants or source.aliases:
            chunk = _View(chunk, source.name, source.aliases, constants, own.n_rows)
        if own.n_rows:
            yield Piece(source.name, chunk, offset, 0, own.n_rows)


def _gather(
    source: Source, facts: Sequence[Facts], names: Sequence[str]
) -> Iterator[tuple[str, Sequence[ColumnStats]]]:
    """Yield each column's evidence, with rows counted from the source's start."""
    for offset, own in run_in_order(source.name, facts):
        for name in names if own.sightings else ():
            seen = own.sightings.get(source.aliases.get(name, name), ())
            yield name, move(seen, offset) if offset else seen
    if n_rows := sum(own.n_rows for own in facts):
        for name in source.constants.keys() & names:
            value = pa.array([source.constants[name]], pa.string())
            seen = sight_strings(source.name, value, source.reading.missing)
            yield name, [replace(own, count=n_rows) for own in seen]


def _remark(source: Source, facts: Sequence[Facts]) -> Source:
    """Add what the pass found to what the user will be told."""
    notes, encodings = list(source.notes), {name for own in facts for name in own.encodings}
    if len(encodings) > 1:
        raise DataError(f"only a part of {source.name} is UTF-8 text; correct that, or {NAME_IT}")
    if WESTERN in encodings:
        notes.append(f"it is not UTF-8, and is read as Windows-1252; if that is wrong, {NAME_IT}")
    if n_blank := sum(own.n_blank for own in facts):
        notes.append(csv.describe_blank_rows(n_blank))
    warnings = dict.fromkeys([*source.warnings, *(text for own in facts for text in own.warnings)])
    return replace(source, notes=tuple(notes), warnings=tuple(warnings))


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
    if not source.columns and not source.chunks:
        raise DataError(f"{source.name} is empty")
    elsewhere = {name for other in sources for name in other.columns}
    # Writers of JSON leave out the keys of nulls.
    if source.reading.fill_absent or (source.format == "jsonl" and elsewhere.issuperset(absent)):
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
