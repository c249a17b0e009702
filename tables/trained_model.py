"""`TrainedModel`, the interface of what any family has learned, and scoring a shard with it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ..core.cpu.jit import Floats2
from ..core.cpu.memory import check_memory
from .schema.schema import Schema
from .shards.shard import Shard
from .shards.sparse import SparseRows


class TrainedModel(Protocol):
    """What was learned: an `Ensemble` of trees, or a `TrainedNetwork`."""

    @property
    def family(self) -> str: ...

    @property
    def needs_finite(self) -> bool:
        """Whether an infinite value of a feature must be refused."""

    def score(self, values: Floats2) -> Floats2:
        """Return (outputs, rows) scores for a block that `Shard.stream` gave."""

    def store(self) -> dict[str, pa.Table]:
        """Return the tables that an archive holds."""

    def list_learned(self) -> list[pa.Table]:
        """Return what the fingerprint covers."""

    def describe(self) -> str:
        """Return its size in a few words."""

    def summarize(self) -> dict[str, Any]:
        """Return JSON values about the whole."""

    def describe_features(self) -> list[dict[str, Any]]:
        """Return JSON values about each feature."""


def score_shard(
    learned: TrainedModel, schema: Schema, shard: Shard, offsets: Sequence[str] = ()
) -> tuple[Floats2, Counter[str]]:
    """Return (outputs, rows) scores with these columns added, and the unseen categories' counts."""
    n_bytes = 8 * schema.target.n_outputs * shard.n_rows
    check_memory(n_bytes, f"the scores of {shard.n_rows:,} rows", "pass the table in parts")
    scores, unseen = np.empty((schema.target.n_outputs, shard.n_rows)), Counter[str]()
    score_sparse: Any = getattr(learned, "score_sparse", None)

    def score_block(start: int, values: Floats2) -> None:
        scores[:, start : start + values.shape[1]] = learned.score(values)

    def score_entries(start: int, rows: SparseRows) -> None:
        scores[:, start : start + len(rows)] = score_sparse(rows)

    if score_sparse and shard.is_sparse(schema.features):
        shard.stream_sparse(schema.features, score_entries)
    else:
        unseen = shard.stream(schema.features, score_block, finite=learned.needs_finite)
    if offsets:
        scores += shard.read_offsets(offsets)
    return scores, unseen
