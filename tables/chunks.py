"""A chunk is a run of whole rows of one source, which a worker can read by itself."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from ..core.errors import DataError
from .batch import Batch
from .kinds import Sighting

#: Applies a function to each item, on threads or on workers, and returns the results in order.
Mapper: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_BATCH_CELLS = 1 << 20


def rows_per_batch(n_columns: int) -> int:
    """Enough rows to hide the cost of a Python call per column, in a few megabytes."""
    return max(4096, min(65536, _BATCH_CELLS // max(n_columns, 1)))


@dataclass(frozen=True)
class Facts:
    """What inspecting a chunk found. Row numbers count from the chunk's start."""

    n_rows: int
    sightings: dict[str, list[Sighting]]
    #: What is wrong with the row after the first `n_rows`, if the chunk could not be read further.
    fault: str | None = None


class Chunk(Protocol):
    def inspect(self, names: Sequence[str]) -> Facts:
        """Count the rows, and gather evidence on the kinds of these columns."""

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield these columns. Row numbers count from the chunk's start."""


@dataclass(frozen=True)
class Source:
    """A file or an object in memory, with its columns and its chunks."""

    name: str
    columns: tuple[str, ...]
    chunks: tuple[Chunk, ...]
    #: What the user should be told about how it was read.
    notes: tuple[str, ...] = ()
    #: Why some columns cannot be read. That is an error only if they are needed.
    unreadable: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise DataError(f"{self.name} has more than one column named {repeated[0]!r}")


def data_columns(schema: pa.Schema) -> tuple[str, ...]:
    """Return a schema's columns, less the unnamed row index that pandas stores among them."""
    return tuple(name for name in schema.names if not name.startswith("__index_level_"))
