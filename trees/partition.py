"""Which rows are in which node.

Rows are cut into chunks of at most 32,768, and each chunk is partitioned by itself. So threads
need no merge step, a row's number takes 16 bits, and a chunk's bins and scores stay in the cache.

    order[chunk]    3 7 9 | 0 1 4 8 | 2 5 6       rows, counted from the chunk's first
                    ^     ^
      begin[node, chunk]  end[node, chunk]        a node's children divide its range
"""

from dataclasses import dataclass

import numpy as np

from ..core.hashing import uniform
from ..core.intrinsics import Pointer, pointer, select, shared_range
from ..core.jit import (
    Array,
    Bytes,
    Bytes2,
    Floats,
    Indices,
    Indices2,
    Ints,
    Out,
    Shorts2,
    inline,
    kernel,
)
from ..core.threads import ThreadPool
from .sparse_bins import SparseBins

MAX_CHUNK_ROWS = 1 << 15
_LEAST_CHUNK_ROWS = 1 << 12


def make_room(array: Array, n_rows: int) -> Array:
    """Return `array`, or a longer copy of it, with at least `n_rows` rows."""
    if n_rows <= len(array):
        return array
    grown = np.zeros((max(n_rows, 2 * len(array)), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows whose draw, a hash of `key` and their id, is below their chance."""

    first_id: int
    key: int
    chance: float
    #: Each row's own, or else empty.
    chances: Floats


_ALL_ROWS = Sample(0, 0, 1.0, np.empty(0))


class RowPartition:
    """Some of a shard's rows, spread over the nodes of one tree. Node 0 is the root."""

    def __init__(self, columns: Bytes2 | SparseBins, pool: ThreadPool) -> None:
        self._columns = columns
        self._pool = pool
        n_rows = columns.shape[1]
        # Threads get equal numbers of equal chunks.
        n_chunks = -(-n_rows // (MAX_CHUNK_ROWS * pool.threads)) * pool.threads
        self.chunk_rows = max(_LEAST_CHUNK_ROWS, -(-n_rows // max(n_chunks, 1)))
        n_chunks = -(-n_rows // self.chunk_rows)
        self.order = np.empty((n_chunks, self.chunk_rows), np.uint16)
        self.begin = np.zeros((1, n_chunks), np.uint32)
        self.end = np.zeros((1, n_chunks), np.uint32)
        self._scratch = np.empty((pool.threads, self.chunk_rows), np.uint16)
        self._spread = np.zeros((pool.threads, self.chunk_rows), np.uint8)

    def reset(self, sample: Sample = _ALL_ROWS, *, inside: bool = True) -> None:
        """Put into the root the rows of the sample, or all the others."""
        draws = sample.first_id, sample.key, sample.chance, sample.chances, inside
        self._pool.run(_fill_root, self._columns.shape[1], *draws, self.order, self.end)

    def split(self, nodes: Ints, features: Ints, goes_left: Bytes2, lefts: Ints) -> None:
        """Move the rows of each node to the children `lefts[i]` and `lefts[i] + 1`.

        `goes_left[i]` is 1 or 0 for each bin of `features[i]`. A node comes after its parent.
        """
        n_nodes = int(lefts.max(initial=0)) + 2
        self.begin, self.end = make_room(self.begin, n_nodes), make_room(self.end, n_nodes)
        splits = nodes, features, goes_left, lefts
        state, columns = (self.order, self.begin, self.end, self._scratch), self._columns
        if isinstance(columns, SparseBins):
            flips = np.arange(goes_left.shape[1]) ^ columns.zero_bins[features, None]
            splits = nodes, features, np.take_along_axis(goes_left, flips, axis=1), lefts
            entries = columns.column_starts, columns.rows, columns.flipped_bins
            self._pool.run(_split_sparse_rows, *entries, *splits, *state, self._spread)
        else:
            self._pool.run(_split_rows, columns, *splits, *state)

    def count(self, nodes: Array) -> Array:
        """Return how many of this rank's rows are in each node."""
        return np.asarray((self.end[nodes] - self.begin[nodes]).sum(axis=-1, dtype=np.int64))

    def locate(self, leaves: Ints, places: Indices) -> None:
        """Write for each row in one of the leaves the position of that among them."""
        self._pool.run(_locate, self.order, self.begin, self.end, leaves, places)


@kernel
def _fill_root(
    thread: int,
    tickets: Out[Ints],
    n_rows: int,
    first_id: int,
    key: int,
    chance: float,
    chances: Floats,
    inside: bool,
    order: Out[Shorts2],
    end: Out[Indices2],
) -> None:
    n_chunks, chunk_rows = order.shape
    for chunk in shared_range(tickets, n_chunks, 1):
        first = chunk * chunk_rows
        rows, size = pointer(order, first), min(chunk_rows, n_rows - first)
        if chance >= 1.0:
            for i in range(size):
                rows[i] = i
            end[0, chunk] = size
        else:
            count = 0
            for i in range(size):
                draw = uniform(key, first_id + first + i)
                rows[count] = i
                count += (draw < (chances[first + i] if len(chances) else chance)) == inside
            end[0, chunk] = count


@inline
def _move(
    row: int, is_left: int, n_moved: int, n_left: int, lefts: Pointer, rights: Pointer
) -> int:
    """Write a row to its side. There is no branch to miss."""
    select(is_left != 0, pointer(lefts, n_left), pointer(rights, n_moved - n_left))[0] = row
    return n_left + is_left


@inline
def _divide(
    bins: Pointer,
    table: Pointer,
    place: tuple[int, int, int],
    order: Shorts2,
    begin: Indices2,
    end: Indices2,
    rights: Pointer,
) -> None:
    """Divide one chunk's rows of one node, by the entry of `table` for the bin of each."""
    node, left, chunk = place
    start, stop = np.int64(begin[node, chunk]), np.int64(end[node, chunk])
    rows = pointer(order, chunk * order.shape[1] + start)
    # Four rows are looked up before any is moved, so that their cache misses overlap.
    n_left, n_unrolled = 0, (stop - start) & ~3
    for i in range(0, n_unrolled, 4):
        a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        sides = table[bins[a]], table[bins[b]], table[bins[c]], table[bins[d]]
        n_left = _move(a, sides[0], i, n_left, rows, rights)
        n_left = _move(b, sides[1], i + 1, n_left, rows, rights)
        n_left = _move(c, sides[2], i + 2, n_left, rows, rights)
        n_left = _move(d, sides[3], i + 3, n_left, rows, rights)
    for i in range(n_unrolled, stop - start):
        n_left = _move(rows[i], table[bins[rows[i]]], i, n_left, rows, rights)
    for i in range(stop - start - n_left):
        rows[n_left + i] = rights[i]
    begin[left, chunk], end[left, chunk] = start, start + n_left
    begin[left + 1, chunk], end[left + 1, chunk] = start + n_left, stop


@kernel
def _split_rows(
    thread: int,
    tickets: Out[Ints],
    columns: Bytes2,
    nodes: Ints,
    features: Ints,
    goes_left: Bytes2,
    lefts: Ints,
    order: Out[Shorts2],
    begin: Out[Indices2],
    end: Out[Indices2],
    scratch: Out[Shorts2],
) -> None:
    n_chunks, chunk_rows = order.shape
    rights = pointer(scratch, thread * chunk_rows)
    for chunk in shared_range(tickets, n_chunks, 1):
        for split in range(len(nodes)):
            bins = pointer(columns, features[split] * columns.shape[1] + chunk * chunk_rows)
            table = pointer(goes_left, split * goes_left.shape[1])
            _divide(bins, table, (nodes[split], lefts[split], chunk), order, begin, end, rights)


@inline
def _find_first(rows: Indices, low: int, high: int, row: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@kernel
def _split_sparse_rows(
    thread: int,
    tickets: Out[Ints],
    column_starts: Ints,
    entry_rows: Indices,
    entry_bins: Bytes,
    nodes: Ints,
    features: Ints,
    goes_left: Bytes2,
    lefts: Ints,
    order: Out[Shorts2],
    begin: Out[Indices2],
    end: Out[Indices2],
    scratch: Out[Shorts2],
    spread: Out[Bytes2],
) -> None:
    """A chunk of the split's feature is spread over zeros, used, and wiped away again."""
    n_chunks, chunk_rows = order.shape
    rights, bins = pointer(scratch, thread * chunk_rows), pointer(spread, thread * chunk_rows)
    for chunk in shared_range(tickets, n_chunks, 1):
        first = chunk * chunk_rows
        for split in range(len(nodes)):
            last = column_starts[features[split] + 1]
            start = _find_first(entry_rows, column_starts[features[split]], last, first)
            stop = _find_first(entry_rows, start, last, first + chunk_rows)
            for i in range(start, stop):
                bins[entry_rows[i] - first] = entry_bins[i]
            table = pointer(goes_left, split * goes_left.shape[1])
            _divide(bins, table, (nodes[split], lefts[split], chunk), order, begin, end, rights)
            for i in range(start, stop):
                bins[entry_rows[i] - first] = 0


@kernel
def _locate(
    thread: int,
    tickets: Out[Ints],
    order: Shorts2,
    begin: Indices2,
    end: Indices2,
    leaves: Ints,
    places: Out[Indices],
) -> None:
    n_chunks, chunk_rows = order.shape
    for chunk in shared_range(tickets, n_chunks, 1):
        rows, own = pointer(order, chunk * chunk_rows), pointer(places, chunk * chunk_rows)
        for place, leaf in enumerate(leaves):
            for i in range(np.int64(begin[leaf, chunk]), np.int64(end[leaf, chunk])):
                own[rows[i]] = place
