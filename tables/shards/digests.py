"""Hashes of a table's columns, by which a checkpoint knows its data.

Each is a sum over the rows, so it does not depend on how they are cut into files or shards. A value
of 0 adds nothing, so a sparse matrix has the hashes of its dense twin.
"""

import threading

import numpy as np

from ...core.cpu.intrinsics import float_to_bits
from ...core.cpu.jit import Floats, Floats2, Ints, Out, inline, kernel
from ...core.hashing import hash64
from ..schema.schema import Schema
from .shard import Shard
from .sparse import SparseRows

#: What follows the features in a digest.
TARGET_NAMES = "the label", "the weight", "the offset", "the query"


def digest_shard(shard: Shard, schema: Schema, first_id: int) -> Ints:
    """Return a hash of each feature and of `TARGET_NAMES`. Those of all shards are added."""
    sizes = [feature.size for feature in schema.features]
    cells, lock = np.zeros(sum(sizes), np.int64), threading.Lock()

    def add(sums: Ints) -> None:
        with lock:
            cells[:] += sums

    def add_entries(start: int, rows: SparseRows) -> None:
        sums, ids = np.zeros(len(cells), np.int64), rows.list_rows() + first_id + start
        _add_entry_hashes(rows.values, rows.columns.astype(np.int64), ids, sums)
        add(sums)

    if shard.is_sparse(schema.features):
        shard.stream_sparse(schema.features, add_entries)
    else:
        shard.stream(schema.features, lambda start, block: add(_hash(block, first_id + start)))
    groups, targets = np.split(cells, np.cumsum(sizes[:-1])), shard.read_targets(schema.target)
    for values in (targets.labels, targets.weights, targets.offsets, targets.queries):
        block = np.empty((0, 0)) if values is None else np.atleast_2d(values).astype(np.float64)
        groups.append(_hash(block, first_id))
    return np.array([(sums * (2 * np.arange(len(sums)) + 1)).sum() for sums in groups])


def _hash(values: Floats2, first_id: int) -> Ints:
    sums = np.zeros(len(values), np.int64)
    _add_hashes(values, first_id, sums)
    return sums


@inline
def _hash_value(value: float, row: int) -> int:
    bits = float_to_bits(value) if value == value else -1
    return 0 if value == 0.0 else int(np.int64(hash64(hash64(bits, 0), row)))


@kernel
def _add_hashes(values: Floats2, first_id: int, sums: Out[Ints]) -> None:
    for column in range(len(values)):
        total = np.uint64(0)
        for i in range(values.shape[1]):
            total += np.uint64(_hash_value(values[column, i], first_id + i))
        sums[column] = np.int64(total)


@kernel
def _add_entry_hashes(values: Floats, columns: Ints, ids: Ints, sums: Out[Ints]) -> None:
    for i in range(len(values)):
        total = np.uint64(sums[columns[i]]) + np.uint64(_hash_value(values[i], ids[i]))
        sums[columns[i]] = np.int64(total)
