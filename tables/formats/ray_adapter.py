"""Ray Datasets. Their blocks stay in Ray's object store, and each worker fetches its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.exceptions import RayError

from ...core.cpu.threads import STEP_DEADLINE_S
from ...core.errors import DataError
from ..shards.batch import Batch, to_one_array
from .chunks import Chunk, Mapper, Source, rows_per_batch, split_columns


@dataclass(frozen=True, eq=False)
class BlockChunk(Chunk):
    """One block of a Ray Dataset."""

    name: str
    block: Any

    def fetch(self) -> pa.Table:
        try:
            return ray.get(self.block, timeout=STEP_DEADLINE_S)
        except RayError as error:
            raise DataError(f"cannot fetch a block of {self.name}: {error}") from None

    def describe(self) -> tuple[int, tuple[str, ...], dict[str, str]]:
        table = self.fetch()
        return len(table), *split_columns(table.schema)

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        table, size = self.fetch(), rows_per_batch(len(names))
        for start in range(0, len(table), size):
            part = table[start : start + size]
            columns = {name: _to_standard(to_one_array(part[name])) for name in names}
            yield Batch(self.name, np.arange(start, start + len(part)), columns)


def _to_standard(column: pa.Array) -> pa.Array:
    """Convert Ray's own types for tensors to Arrow's."""
    if getattr(column.type, "extension_name", "").startswith("ray.data.arrow_tensor"):
        values = np.array(column.to_numpy(zero_copy_only=False), order="C")
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values) if values.ndim > 1 else column
    return column


def open_dataset(dataset: Any, name: str, mapper: Mapper) -> Source:
    """Run the dataset once, in order, since a table is read several times."""
    if not ray.is_initialized():
        raise DataError(f"{name} is a Ray Dataset, so use it while its Ray or Cluster is open")
    options = dataset.context.execution_options
    was_ordered, options.preserve_order = options.preserve_order, True
    try:
        chunks = [BlockChunk(name, block) for block in dataset.materialize().to_arrow_refs()]
    except Exception as error:  # It runs the user's functions.
        raise DataError(f"cannot compute {name}: {error}") from error
    finally:
        options.preserve_order = was_ordered
    described = zip(chunks, mapper(BlockChunk.describe, chunks), strict=True)
    filled = {chunk: header for chunk, (n_rows, *header) in described if n_rows}
    columns, non_features = next(iter(filled.values()), ((), {}))
    if odd := next((names for names, _ in filled.values() if set(names) != set(columns)), None):
        differing = ", ".join(map(repr, sorted(set(odd) ^ set(columns))[:10]))
        raise DataError(f"only some blocks of {name} have the column {differing}")
    blocks = tuple(filled)
    return Source(name, columns, blocks, "memory", non_features, needs_scan=True, is_plain=False)
