"""Which rows are in which node.

Rows are cut into chunks of at most 32,768, and each chunk is partitioned by itself. So threads
need no merge step, a row's number takes 16 bits, and a chunk's bins and scores stay in the cache.

    order[chunk]    3 7 9 | 0 1 4 8 | 2 5 6       rows, counted from the chunk's first
                    ^     ^
      begin[node, chunk]  end[node, chunk]        a node's children divide its range
"""

import numpy as np

from ..core.hashing import uniform
from ..core.intrinsics import Pointer, pointer, shared_range
from ..core.jit import Array, Bytes2, Floats, Indices2, Ints, Out, Shorts2, inline, kernel
from ..core.threads import ThreadPool

MAX_CHUNK_ROWS = 1 << 15
_LEAST_CHUNK_ROWS = 1 << 12


def make_room(array: Array, n_rows: int) -> Array:
    """Return `array`, or a longer copy of it, with at least `n_rows` rows."""
    if n_rows <= len(array):
        return array
    grown = np.zeros((max(n_rows, 2 * len(array)), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


class RowPartition:
    """Some of a shard's rows, spread over the nodes of one tree. Node 0 is the root."""

    def __init__(self, columns: Bytes2, pool: ThreadPool) -> None:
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

    def reset(self, first_id: int = 0, key: int = 0, low: float = 0.0, high: float = 1.0) -> None:
        """Put into the root the rows whose draw, a hash of `key` and id, is in [low, high)."""
        n_rows = self._columns.shape[1]
        self._pool.run(_fill_root, n_rows, first_id, key, low, high, self.order, self.end)

    def split(self, nodes: Ints, features: Ints, goes_left: Bytes2, lefts: Ints) -> None:
        """Move the rows of each node to the children `lefts[i]` and `lefts[i] + 1`.

        `goes_left[i]` is 1 or 0 for each bin of `features[i]`. A node comes after its parent.
        """
        n_nodes = int(lefts.max(initial=0)) + 2
        self.begin, self.end = make_room(self.begin, n_nodes), make_room(self.end, n_nodes)
        splits = nodes, features, goes_left, lefts
        state = self.order, self.begin, self.end
        self._pool.run(_split_rows, self._columns, *splits, *state, self._scratch)

    def count(self, start: int, stop: int) -> Ints:
        """Return how many of this rank's rows are in each node of a range."""
        counts: Ints = (self.end[start:stop] - self.begin[start:stop]).sum(axis=1, dtype=np.int64)
        return counts

    def add_to_scores(self, leaves: Ints, values: Floats, scores: Floats) -> None:
        """Add `values[leaf]` to the score of each row in each of the `leaves`."""
        self._pool.run(_add_to_scores, self.order, self.begin, self.end, leaves, values, scores)


@kernel
def _fill_root(
    thread: int,
    tickets: Out[Ints],
    n_rows: int,
    first_id: int,
    key: int,
    low: float,
    high: float,
    order: Out[Shorts2],
    end: Out[Indices2],
) -> None:
    n_chunks, chunk_rows = order.shape
    for chunk in shared_range(tickets, n_chunks, 1):
        first = chunk * chunk_rows
        rows, size = pointer(order, first), min(chunk_rows, n_rows - first)
        if low <= 0.0 and high >= 1.0:
            for i in range(size):
                rows[i] = i
            end[0, chunk] = size
        else:
            count = 0
            for i in range(size):
                draw = uniform(key, first_id + first + i)
                rows[count] = i
                count += (draw >= low) & (draw < high)
            end[0, chunk] = count


@inline
def _move(
    row: int, is_left: int, n_moved: int, n_left: int, lefts: Pointer, rights: Pointer
) -> int:
    """Write a row to both sides, and let only its own move on: there is no branch to miss."""
    lefts[n_left] = row
    rights[n_moved - n_left] = row
    return n_left + is_left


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
            start, stop = np.int64(begin[nodes[split], chunk]), np.int64(end[nodes[split], chunk])
            rows = pointer(order, chunk * chunk_rows + start)
            bins = pointer(columns, features[split] * columns.shape[1] + chunk * chunk_rows)
            table = pointer(goes_left, split * goes_left.shape[1])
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
            left = lefts[split]
            begin[left, chunk], end[left, chunk] = start, start + n_left
            begin[left + 1, chunk], end[left + 1, chunk] = start + n_left, stop


@kernel
def _add_to_scores(
    thread: int,
    tickets: Out[Ints],
    order: Shorts2,
    begin: Indices2,
    end: Indices2,
    leaves: Ints,
    values: Floats,
    scores: Out[Floats],
) -> None:
    n_chunks, chunk_rows = order.shape
    for chunk in shared_range(tickets, n_chunks, 1):
        rows, own = pointer(order, chunk * chunk_rows), pointer(scores, chunk * chunk_rows)
        for leaf in leaves:
            value = values[leaf]
            for i in range(begin[leaf, chunk], end[leaf, chunk]):
                own[rows[i]] += value
