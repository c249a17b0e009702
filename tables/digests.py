"""Hashes of a table's columns, by which a checkpoint knows its data.

Each is a sum over the rows, so it does not depend on how they are cut into files or shards.
"""

import threading

import numpy as np

from ..core.hashing import hash64
from ..core.intrinsics import float_to_bits
from ..core.jit import Floats2, Ints, Out, kernel
from .schema import Schema
from .shard import Shard


def digest_shard(shard: Shard, schema: Schema, first_id: int) -> Ints:
    """Return a number for each feature, the label and the weight. Those of all shards are added."""
    sizes = [feature.size for feature in schema.features]
    cells, lock = np.zeros(sum(sizes) + 2, np.int64), threading.Lock()

    def add(start: int, values: Floats2, first_cell: int = 0) -> None:
        own = np.zeros(len(values), np.int64)
        _add_hashes(values, first_id + start, own)
        with lock:
            cells[first_cell : first_cell + len(own)] += own

    shard.stream(schema.features, add)
    for cell, values in enumerate(shard.read_targets(schema.target), sum(sizes)):
        if values is not None:
            add(0, values[None], cell)
    places = np.concatenate([np.arange(size) for size in (*sizes, 1, 1)])
    totals: Ints = np.add.reduceat(cells * (2 * places + 1), np.flatnonzero(places == 0))
    return totals


@kernel
def _add_hashes(values: Floats2, first_id: int, sums: Out[Ints]) -> None:
    for column in range(len(values)):
        total = np.uint64(0)
        for i in range(values.shape[1]):
            value = values[column, i]
            bits = float_to_bits(value + 0.0) if value == value else -1
            total += hash64(hash64(bits, 0), first_id + i)
        sums[column] = np.int64(total)
