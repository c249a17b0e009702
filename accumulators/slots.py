"""A hash table that numbers (partition, feature, dimension) keys in order of arrival."""

import math
from typing import Any

import numpy as np

from ..core.cpu.intrinsics import pointer, prefetch
from ..core.cpu.jit import Indices, Ints, Ints2, Out, inline, kernel
from ..core.hashing import hash64

#: With this many, so few probes collide that the branch on a match is well predicted.
_BUCKETS_PER_KEY = 4
#: How far each prefetch runs ahead of the load that it is for.
_PREFETCH_ROWS = 12
#: A grid is worth making for a call of this many rows, if it has at most 16 cells per row.
_GRID_ROWS = 1 << 13


class SlotIndex:
    """Gives each distinct key a slot number.

    Keys are usually small, dense numbers. Those within the ranges of the first large call are also
    cached in a grid, where a lookup is one load, with no hash and no key to compare.
    """

    def __init__(self) -> None:
        self._box: Ints2 | None = None  # The grid's least key, and its size along each axis.
        self._grid = np.zeros(0, np.uint32)  # A slot plus 1, or 0 if it is not known.
        self.n_slots = 0
        self._keys = np.empty((64, 3), np.int64)
        self._buckets = np.zeros(64 * _BUCKETS_PER_KEY, np.uint32)  # A slot plus 1, or 0.

    @property
    def keys(self) -> Ints2:
        """The partition, feature and dimension of each slot."""
        return self._keys[: self.n_slots]

    def assign(self, partition_ids: Ints, feature_ids: Ints2) -> Indices:
        """Return the slot of each row, making new slots as needed."""
        partition_ids = np.ascontiguousarray(partition_ids, np.int64)
        feature_ids = np.ascontiguousarray(feature_ids, np.int64)
        if self._box is None and len(partition_ids) >= _GRID_ROWS:
            self._make_grid([partition_ids, *feature_ids.T])
        if self._box is None or not len(self._grid):
            return self._assign_by_hash(partition_ids, feature_ids)
        slots, cells = np.empty(len(partition_ids), np.uint32), np.empty_like(partition_ids)
        _look_up(partition_ids, feature_ids, self._box, self._grid, cells, slots)
        if len(unknown := np.flatnonzero(slots == 0)):
            slots[unknown] = 1 + self._assign_by_hash(partition_ids[unknown], feature_ids[unknown])
            self._grid[cells[unknown]] = slots[unknown]
            self._grid[-1] = 0  # The cell of every key outside the grid.
        slots -= 1
        return slots

    def _make_grid(self, axes: list[Ints]) -> None:
        """Make a grid over the ranges of these keys, or an empty one if they are too sparse."""
        lows = [int(axis.min()) for axis in axes]
        sizes = [int(axis.max()) - low + 1 for axis, low in zip(axes, lows, strict=True)]
        fits = math.prod(sizes) <= 16 * len(axes[0])
        self._box = np.array([lows, sizes if fits else [0, 0, 0]])
        self._grid = np.zeros(math.prod(sizes) + 1 if fits else 0, np.uint32)

    def _assign_by_hash(self, partition_ids: Ints, feature_ids: Ints2) -> Indices:
        slots = np.empty(len(partition_ids), np.uint32)
        n_done = 0
        while True:
            table = self.n_slots, self._keys, self._buckets
            n_done, self.n_slots = _assign(partition_ids, feature_ids, n_done, *table, slots)
            if n_done == len(slots):
                return slots
            self._grow()

    def _grow(self) -> None:
        keys, capacity = self.keys, 2 * len(self._keys)
        self.n_slots = 0
        self._keys = np.empty((capacity, 3), np.int64)
        self._buckets = np.zeros(capacity * _BUCKETS_PER_KEY, np.uint32)
        self._assign_by_hash(keys[:, 0].copy(), keys[:, 1:].copy())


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
def _look_up(
    partition_ids: Ints,
    feature_ids: Ints2,
    box: Ints2,
    grid: Indices,
    cells: Out[Ints],
    entries: Out[Indices],
) -> None:
    """Write each row's cell of the grid, and that cell's entry."""
    low_p, low_f, low_d = np.uint64(box[0, 0]), np.uint64(box[0, 1]), np.uint64(box[0, 2])
    size_p, size_f, size_d = np.uint64(box[1, 0]), np.uint64(box[1, 1]), np.uint64(box[1, 2])
    features, outside = pointer(feature_ids, 0), np.uint64(len(grid) - 1)
    for i in range(len(cells)):
        # Unsigned, so a key below the box wraps around to far above it.
        p = np.uint64(partition_ids[i]) - low_p
        f, d = np.uint64(features[2 * i]) - low_f, np.uint64(features[2 * i + 1]) - low_d
        is_inside = (p < size_p) & (f < size_f) & (d < size_d)
        cell = (p * size_f + f) * size_d + d if is_inside else outside
        cells[i], entries[i] = cell, grid[cell]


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
    """Assign slots from row `start` until `keys` is full. Return the next row and `n_slots`."""
    n_rows, mask = len(slots), len(buckets) - 1
    partitions, features = pointer(partition_ids, 0), pointer(feature_ids, 0)
    table, out = pointer(buckets, 0), pointer(slots, 0)
    # A row's bucket is prefetched, then its key, and only then is it looked up. Until then, its
    # entry in `slots` holds the bucket.
    for step in range(start, n_rows + 2 * _PREFETCH_ROWS):
        if step < n_rows:
            hashed = _hash_key(partitions[step], features[2 * step], features[2 * step + 1])
            out[step] = np.int64(hashed) & mask
            prefetch(table, out[step])
        if start <= step - _PREFETCH_ROWS < n_rows:
            key = pointer(keys, 3 * np.int64(table[out[step - _PREFETCH_ROWS]]) - 3)
            prefetch(key, 0)
            prefetch(key, 2)
        i = step - 2 * _PREFETCH_ROWS
        if i < start:
            continue
        partition, feature, dimension = partitions[i], features[2 * i], features[2 * i + 1]
        bucket = np.int64(out[i])
        while table[bucket]:
            key = pointer(keys, 3 * np.int64(table[bucket]) - 3)
            if not ((key[0] ^ partition) | (key[1] ^ feature) | (key[2] ^ dimension)):
                break
            bucket = (bucket + 1) & mask
        if not table[bucket]:
            if n_slots == len(keys):
                return i, n_slots
            keys[n_slots, 0], keys[n_slots, 1], keys[n_slots, 2] = partition, feature, dimension
            n_slots += 1
            table[bucket] = n_slots
        out[i] = table[bucket] - 1
    return n_rows, n_slots
