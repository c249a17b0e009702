"""A hash table that numbers (partition, feature, dimension) keys in order of arrival."""

from typing import Any

import numpy as np

from ..core.hashing import hash64
from ..core.intrinsics import prefetch
from ..core.jit import Indices, Ints, Ints2, Out, inline, kernel

#: Buckets per key. So few probes collide that the branch on a match is well predicted.
_SPARSENESS = 4
#: Rows that are hashed and prefetched together, so that their cache misses overlap.
_TILE_ROWS = 64


class SlotIndex:
    def __init__(self) -> None:
        self.n_slots = 0
        self._keys = np.empty((64, 3), np.int64)
        self._buckets = np.zeros(64 * _SPARSENESS, np.uint32)  # A slot plus 1, or 0 if empty.

    @property
    def keys(self) -> Ints2:
        """The partition, feature and dimension of each slot."""
        return self._keys[: self.n_slots]

    def assign(self, partition_ids: Ints, feature_ids: Ints2) -> Indices:
        """Return the slot of each row, making new slots as needed."""
        partition_ids = np.ascontiguousarray(partition_ids, np.int64)
        feature_ids = np.ascontiguousarray(feature_ids, np.int64)
        slots = np.empty(len(partition_ids), np.uint32)
        done = 0
        while True:
            done, self.n_slots = _assign(
                partition_ids, feature_ids, done, self.n_slots, self._keys, self._buckets, slots
            )
            if done == len(slots):
                return slots
            self._grow()

    def _grow(self) -> None:
        keys, capacity = self.keys, 2 * len(self._keys)
        self.n_slots = 0
        self._keys = np.empty((capacity, 3), np.int64)
        self._buckets = np.zeros(capacity * _SPARSENESS, np.uint32)
        self.assign(keys[:, 0], keys[:, 1:])


def assign_owners(partition_ids: Ints, feature_ids: Ints2, n_owners: int) -> Ints:
    """Return the owner of each key, from 0 to `n_owners`, by a hash of the key."""
    owners = np.empty(len(partition_ids), np.int64)
    _fill_owners(partition_ids, feature_ids, n_owners, owners)
    return owners


@inline
def _hash_key(partition: int, feature: int, dimension: int) -> Any:
    return hash64(partition * 0x2545F4914F6CDD1D + dimension * 0x5851F42D4C957F2D, feature)


@kernel
def _fill_owners(partition_ids: Ints, feature_ids: Ints2, n_owners: int, owners: Out[Ints]) -> None:
    for i in range(len(owners)):
        hashed = _hash_key(partition_ids[i], feature_ids[i, 0], feature_ids[i, 1])
        owners[i] = np.int64(hashed >> np.uint64(40)) % n_owners  # Bits that no bucket uses.


@kernel
def _assign(
    partition_ids: Ints,
    feature_ids: Ints2,
    start: int,
    n_slots: int,
    keys: Out[Ints2],
    buckets: Out[Indices],
    slots: Out[Indices],
) -> tuple[int, int]:
    """Go on from row `start` until `keys` is full. Return the next row and the slots in use."""
    n_rows = len(slots)
    mask = np.uint64(len(buckets) - 1)
    for first in range(start, n_rows, _TILE_ROWS):
        count = min(_TILE_ROWS, n_rows - first)
        partitions, features = partition_ids[first:], feature_ids[first:]
        out = slots[first:]
        for i in range(count):
            out[i] = _hash_key(partitions[i], features[i, 0], features[i, 1]) & mask
            prefetch(buckets, out[i])
        for i in range(count):
            prefetch(keys, 3 * np.int64(buckets[out[i]]) - 2)
        for i in range(count):
            partition, feature, dimension = partitions[i], features[i, 0], features[i, 1]
            bucket = np.uint64(out[i])
            while buckets[bucket]:
                key = keys[np.uint64(buckets[bucket] - 1)]
                if not ((key[0] ^ partition) | (key[1] ^ feature) | (key[2] ^ dimension)):
                    break
                bucket = (bucket + np.uint64(1)) & mask
            if not buckets[bucket]:
                if n_slots == len(keys):
                    return first + i, n_slots
                keys[n_slots, 0], keys[n_slots, 1], keys[n_slots, 2] = partition, feature, dimension
                n_slots += 1
                buckets[bucket] = n_slots
            out[i] = buckets[bucket] - 1
    return n_rows, n_slots
