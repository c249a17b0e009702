"""A chunk is a run of whole rows of one source, which a worker can read by itself."""

import abc
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array
from ...core.errors import DataError
from ..limits import check_width
from ..schema.column_stats import profile_typed, shift_rows
from ..schema.kinds import ColumnStats
from ..shards.batch import Batch
from .files import File
from .read_options import ReadOptions

#: Applies a function to each item, on threads or on workers, and returns the results in order.
Mapper: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_BATCH_CELLS = 1 << 20


def rows_per_batch(n_columns: int) -> int:
    """Return enough rows to hide the cost of a Python call per column: a few megabytes."""
    return max(4096, min(65536, _BATCH_CELLS // max(n_columns, 1)))


class EdgeRow(NamedTuple):
    """One of the first or last rows of a text file."""

    row: int
    fields: Mapping[str, str]
    #: Whether it has a word such as Total that the rows near it lack.
    has_sole_word: bool


class BlankRows(NamedTuple):
    """Counts of the lines of bare delimiters, which are not among the rows."""

    total: int = 0
    #: Those that a row follows.
    inner: int = 0

    def extend(self, later: "BlankRows", n_rows: int) -> "BlankRows":
        """Add those of the next part of the file, which has that many rows."""
        inner = self.total + later.inner if n_rows else self.inner
        return BlankRows(self.total + later.total, inner)


@dataclass(frozen=True)
class ChunkInfo:
    """What inspecting a chunk showed. Row numbers count from the chunk's start."""

    n_rows: int
    stats: Mapping[str, Sequence[ColumnStats]]
    #: What is wrong with the row after the first `n_rows`, if the chunk could not be read further.
    fault: str | None = None
    #: A chunk that knows what was found, and so reads the same rows with less work.
    chunk: "Chunk | None" = None
    #: The encodings that its text was found to have.
    encodings: frozenset[str] = frozenset()
    blank: BlankRows = BlankRows()
    warnings: tuple[str, ...] = ()
    edge_rows: Sequence[EdgeRow] = ()


class Readable(Protocol):
    """Rows that can be read as batches: a chunk, or a copy of it in a spool."""

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield these columns. Row numbers count from the chunk's start."""


class Chunk(Readable, Protocol):
    """A run of whole rows of one source."""

    def inspect(self, names: Sequence[str]) -> ChunkInfo:
        """Count the rows, and profile these columns. This default reads them as typed columns."""
        n_rows = 0
        stats: dict[str, list[ColumnStats]] = {name: [] for name in names}
        for batch in self.read(names):
            for name in names:
                stats[name] += shift_rows(profile_typed(batch.source, batch.columns[name]), n_rows)
            n_rows += len(batch)
        return ChunkInfo(n_rows, stats)


#: A run of rows as a file's reader parses them: an array for each column.
Columns: TypeAlias = Mapping[str, pa.Array]


@dataclass(frozen=True)
class FileChunk(Chunk):
    """A `Chunk` of a file. What it parses can be kept in a `Spool`, so that it is read once."""

    #: Whether its strings are raw fields of text, in which words such as NA mean a missing value.
    is_text: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = False

    file: File

    @abc.abstractmethod
    def parse(self, names: Sequence[str]) -> Iterator[Columns]:
        """Yield these columns, a few megabytes at a time."""

    def make_batch(self, rows: Array, columns: Columns) -> Batch:
        return Batch(self.file.name, rows, columns, is_raw_text=self.is_text)

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        start = 0
        for columns in self.parse(names):
            stop = start + len(next(iter(columns.values())))
            yield self.make_batch(np.arange(start, stop), columns)
            start = stop


@dataclass(frozen=True)
class Source:
    """A file or an object in memory, with its columns and its chunks."""

    name: str
    columns: tuple[str, ...]
    chunks: tuple[Chunk, ...]
    #: "memory", or one of `FORMATS`.
    format: str = "memory"
    #: Columns that are not features unless they are asked for, each with what it is.
    non_features: Mapping[str, str] = field(default_factory=dict)
    options: ReadOptions = field(default_factory=ReadOptions)
    #: What the summary of columns says of it, and what that warns of.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    #: Why some columns cannot be read. That is an error only if they are needed.
    unreadable: Mapping[str, str] = field(default_factory=dict)
    #: Columns that its folders' names give, with their values.
    constants: Mapping[str, str | None] = field(default_factory=dict)
    #: The chunks' own names for those of `columns` that they call otherwise.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: Whether inspecting a chunk reads its rows. If not, the driver can do it.
    needs_scan: bool = False
    #: False if its first rows have numbers or dates whose format must be inferred.
    is_plain: bool = True
    #: Whether its columns have no names of their own, as an array's have none.
    is_positional: bool = False
    delimiter: str | None = None
    #: The encoding of its text, if that was detected.
    encoding: str | None = None
    edge_rows: Sequence[EdgeRow] = ()

    def __post_init__(self) -> None:
        is_sparse = any(getattr(chunk, "is_sparse", False) for chunk in self.chunks)
        check_width(self.name, len(self.columns), is_sparse=is_sparse or self.format == "libsvm")
        if len(set(self.columns)) < len(self.columns):
            self._set_repeats_aside()

    def _set_repeats_aside(self) -> None:
        """Make a name that several columns have unreadable. The later ones keep their positions."""
        remedy = " (Files(names=[...], header=True) gives other names)" * (self.format == "csv")
        columns, counts = [], Counter[str]()
        unreadable, non_features = dict(self.unreadable), dict(self.non_features)
        for name in self.columns:
            counts[name] += 1
            columns.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
            if counts[name] > 1:
                problem = f"{self.name} has more than one column named {name!r}{remedy}"
                unreadable |= dict.fromkeys([name, columns[-1]], problem)
                non_features[columns[-1]] = "a repeated name"
        vars(self).update(columns=tuple(columns), unreadable=unreadable, non_features=non_features)


def split_columns(schema: pa.Schema) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return a schema's columns, and which of them are a row index that pandas stored."""
    columns = tuple(name for name in schema.names if not name.startswith("__index_level_"))
    try:
        stored = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        index = {name for name in stored if isinstance(name, str)}
    except (LookupError, TypeError, ValueError):
        index = set()
    return columns, {name: "a pandas index" for name in columns if name in index}


def list_offsets(source: str, infos: Sequence[ChunkInfo]) -> list[int]:
    """Return the number of a source's rows before each of its chunks. Raise the first fault."""
    offsets = list(itertools.accumulate((info.n_rows for info in infos), initial=0))
    for info, n_good_rows in zip(infos, offsets[1:], strict=True):
        if info.fault:
            raise DataError(f"{source}, row {n_good_rows + 1}: {info.fault}")
    return offsets[:-1]
