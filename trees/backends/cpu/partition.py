"""Which rows are in which node.

Rows are cut into chunks of at most 32,768, and each chunk is partitioned by itself. So threads
need no merge step, a row's number takes 16 bits, and a chunk's bins and scores stay in the cache.

    order[chunk]    3 7 9 | 0 1 4 8 | 2 5 6       rows, counted from the chunk's first
                    ^     ^
                BEGIN     END                     in `ranges`; a node's children divide its range
"""

from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from ....core.cpu.intrinsics import Pointer, intrinsic, pointer, prefetch, shared_range
from ....core.cpu.jit import Bytes, Bytes2, Indices, Ints, Ints2, Out, Shorts2, inline, kernel
from ....core.cpu.simd import PARTITION_WIDTH, partition_vector
from ....core.cpu.threads import ThreadPool
from ...binning.bins import N_BINS
from ...binning.dataset import SparseBins
from ...binning.strips import STRIP, Strips, find_shift
from ...structure import FEATURE, MASK, TreeStructure, make_room, unpack_masks
from .sampling import ALL_ROWS, RowSample, fill_root

#: (nodes, `BEGIN` or `END`, chunks).
Ranges: TypeAlias = Annotated[NDArray[np.uint32], "uint32", 3]
BEGIN, END = range(2)
MAX_CHUNK_ROWS = 1 << 15
_LEAST_ROWS_PER_THREAD = 1 << 13
#: The rows whose sides are looked up before any of them is moved.
_RUN_ROWS = 1024
#: In a node with this many rows for each entry of a sparse feature, the entries' rows are sought.
_ROWS_PER_SEARCH = 64
_RUN_CHUNKS, _PREFETCH_ROWS = 8, 48


def choose_chunk_rows(n_rows: int, threads: int) -> int:
    """Return a size that gives equal numbers of equal chunks to the threads that are worth it."""
    threads = max(1, min(threads, n_rows // _LEAST_ROWS_PER_THREAD))
    n_chunks = -(-n_rows // (MAX_CHUNK_ROWS * threads)) * threads
    return -(-n_rows // n_chunks) if n_rows else 1


class RowPartition:
    """Some of a shard's rows, spread over the nodes of one tree. Node 0 is the root."""

    def __init__(
        self,
        columns: Bytes2 | Strips | SparseBins,
        high_rows: Ints,
        pool: ThreadPool,
        chunk_rows: int = 0,
    ) -> None:
        """`high_rows` is that of the `BinMapper`."""
        self.columns, self.high_rows = columns, high_rows
        self.chunk_rows = chunk_rows or choose_chunk_rows(columns.shape[1], pool.threads)
        n_chunks = -(-columns.shape[1] // self.chunk_rows)
        self.threads = max(1, min(pool.threads, n_chunks))
        #: Runs a kernel whose tasks are chunks.
        self.run = partial(pool.run, limit=self.threads)
        self.order = np.empty((n_chunks, self.chunk_rows), np.uint16)
        self.ranges = np.zeros((1, 2, n_chunks), np.uint32)
        #: For each thread: the leaves of a chunk's rows.
        self.leaf_ids = np.empty((pool.threads, self.chunk_rows), np.uint32)
        #: For each thread: rows that go right, the sides of a run of rows, and a chunk's bins.
        self.scratch = (
            np.empty((pool.threads, self.chunk_rows + PARTITION_WIDTH), np.uint16),
            np.empty((pool.threads, _RUN_ROWS + N_BINS), np.uint8),
            np.zeros((pool.threads, self.chunk_rows), np.uint8),
        )

    def reset(self, sample: RowSample = ALL_ROWS, *, inside: bool = True) -> None:
        """Put into the root the rows of the sample, or all the others."""
        n_rows, ends = self.columns.shape[1], self.ranges[0, END]
        self.run(fill_root, n_rows, *sample, inside, self.order, ends)

    def split(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        """`Backend.partition_rows`. In `nodes`, a node comes after its parent."""
        self.ranges = make_room(self.ranges, len(lefts))
        columns, buffers = self.columns, (self.order, self.ranges, *self.scratch)
        if isinstance(columns, SparseBins):
            features, goes_left = splits[nodes, FEATURE], unpack_masks(splits, nodes)
            flips = np.arange(goes_left.shape[1]) ^ columns.zero_bins[features, None]
            goes_left = np.take_along_axis(goes_left, flips, axis=1)
            entries = columns.column_starts, columns.rows, columns.flipped_bins
            tests = nodes, lefts, features, goes_left
            self.run(_split_sparse_rows, *entries, *tests, *buffers)
        elif isinstance(columns, Strips):
            tests = nodes, lefts, splits[nodes, FEATURE], unpack_masks(splits, nodes)
            self.run(_split_strip_rows, columns.data, columns.shape[1], *tests, *buffers)
        else:
            self.run(split_rows, columns, self.high_rows, nodes, lefts, splits, *buffers)

    def route(self, structure: TreeStructure) -> None:
        """Move the rows from the root down a finished tree, into its leaves."""
        self.split(structure.parents, structure.lefts, structure.splits)

    def count(self, nodes: Ints2) -> Ints2:
        """`Backend.count_rows`. The node -1 has 0."""
        counts = np.empty((len(nodes), 2), np.int64)
        count_pairs(self.ranges, nodes, counts)
        return counts


@inline
def count_rows(ranges: Ranges, node: int, chunk: int) -> int:
    return int(np.int64(ranges[node, END, chunk] - ranges[node, BEGIN, chunk]))


@kernel
def count_pairs(ranges: Ranges, nodes: Ints2, counts: Out[Ints2]) -> None:
    for i in range(len(nodes)):
        for side in range(2):
            counts[i, side] = 0
            for chunk in range(ranges.shape[2] if nodes[i, side] >= 0 else 0):
                counts[i, side] += count_rows(ranges, nodes[i, side], chunk)


@inline
def _move(
    row: int, is_left: int, n_moved: int, n_left: int, lefts: Pointer, rights: Pointer
) -> int:
    """Write a row to both sides, and let it stay on one. There is no branch to miss."""
    lefts[n_left], rights[n_moved - n_left] = row, row
    return n_left + is_left


@inline
def _divide_range(task: tuple[int, int, int], n_left: int, ranges: Ranges) -> None:
    """Give the children their rows in a chunk. `task` is (node, its left child, chunk)."""
    node, left, chunk = task
    middle = ranges[node, BEGIN, chunk] + n_left
    ranges[left, BEGIN, chunk], ranges[left, END, chunk] = ranges[node, BEGIN, chunk], middle
    ranges[left + 1, BEGIN, chunk], ranges[left + 1, END, chunk] = middle, ranges[node, END, chunk]


@inline
def _split_chunk(
    bins: Pointer,
    table: Pointer,
    task: tuple[int, int, int],
    order: Shorts2,
    ranges: Ranges,
    scratch: tuple[Pointer, Pointer],
) -> None:
    """Partition one chunk's rows of one node, stably. `table` has 1 for a bin that goes left."""
    node, _, chunk = task
    start, stop = np.int64(ranges[node, BEGIN, chunk]), np.int64(ranges[node, END, chunk])
    rows = pointer(order, chunk * order.shape[1] + start)
    rights, sides = scratch
    n_left, n_dealt = 0, int(stop - start) & -PARTITION_WIDTH
    for first in range(0, n_dealt, _RUN_ROWS):
        run, size = pointer(rows, first), min(_RUN_ROWS, n_dealt - first)
        for i in range(size):
            sides[i] = table[bins[run[i]]]
        for i in range(0, size, max(PARTITION_WIDTH, 1)):
            targets = pointer(rows, n_left), pointer(rights, first + i - n_left)
            n_left += partition_vector(pointer(run, i), pointer(sides, i), targets[0], targets[1])
    # Four rows are looked up before any is moved, so that their cache misses overlap.
    n_unrolled = (stop - start) & ~3
    for i in range(n_dealt, n_unrolled, 4):
        a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        is_left = table[bins[a]], table[bins[b]], table[bins[c]], table[bins[d]]
        n_left = _move(a, is_left[0], i, n_left, rows, rights)
        n_left = _move(b, is_left[1], i + 1, n_left, rows, rights)
        n_left = _move(c, is_left[2], i + 2, n_left, rows, rights)
        n_left = _move(d, is_left[3], i + 3, n_left, rows, rights)
    for i in range(n_unrolled, stop - start):
        n_left = _move(rows[i], table[bins[rows[i]]], i, n_left, rows, rights)
    for i in range(stop - start - n_left):
        rows[n_left + i] = rights[i]
    _divide_range(task, n_left, ranges)


@kernel
def split_rows(
    thread: int,
    tickets: Out[Ints],
    columns: Bytes2,
    high_rows: Ints,
    nodes: Ints,
    lefts: Ints,
    splits: Ints2,
    order: Out[Shorts2],
    ranges: Out[Ranges],
    rights: Out[Shorts2],
    sides: Out[Bytes2],
    spread: Out[Bytes2],
) -> None:
    """Partition each of `nodes` by its split."""
    n_chunks, chunk_rows = order.shape
    scratch = pointer(rights[thread], 0), pointer(sides[thread], 0)
    table = pointer(sides[thread], _RUN_ROWS)
    for chunk in shared_range(tickets, n_chunks, 1):
        for node in nodes:
            feature, mask = splits[node, FEATURE], pointer(splits[node], MASK)
            bins = pointer(columns[feature], chunk * chunk_rows)
            if high_rows[feature]:  # Each row's side then stands in for its bin.
                highs = pointer(columns[high_rows[feature]], chunk * chunk_rows)
                for row in order[chunk, ranges[node, BEGIN, chunk] : ranges[node, END, chunk]]:
                    b = np.int64(highs[row]) << 8 | bins[row]
                    spread[thread, row] = (mask[b >> 6] >> (b & 63)) & 1
                bins, table[0], table[1] = pointer(spread[thread], 0), 0, 1
            for word in range(0 if high_rows[feature] else N_BINS // 64):
                bits = mask[word]
                for b in range(64):
                    table[64 * word + b] = (bits >> b) & 1
            _split_chunk(bins, table, (node, lefts[node], chunk), order, ranges, scratch)


@kernel
def _split_strip_rows(
    thread: int,
    tickets: Out[Ints],
    strips: Bytes,
    n_rows: int,
    nodes: Ints,
    lefts: Ints,
    features: Ints,
    goes_left: Bytes2,
    order: Out[Shorts2],
    ranges: Out[Ranges],
    rights: Out[Shorts2],
    sides: Out[Bytes2],
    spread: Out[Bytes2],
) -> None:
    """`split_rows` for bins that are held by row. Those of a node are first copied to `spread`.

    If there is one strip, the nodes read most of its lines. So the next chunk is fetched in order.
    """
    n_chunks, chunk_rows = order.shape
    scratch = pointer(rights[thread], 0), pointer(sides[thread], 0)
    bins, is_streamed = pointer(spread[thread], 0), len(strips) <= STRIP * n_rows
    for run in shared_range(tickets, n_chunks, _RUN_CHUNKS):
        for chunk in range(run, min(run + _RUN_CHUNKS, n_chunks)):
            first, n_done = chunk * chunk_rows, 0
            for split, node in enumerate(nodes):
                strip, byte = divmod(features[split], STRIP)
                shift, count = find_shift(strips, n_rows, strip), count_rows(ranges, node, chunk)
                column = pointer(strips, strip * STRIP * n_rows + (first << shift) + byte)
                rows = pointer(order[chunk], ranges[node, BEGIN, chunk])
                following = pointer(column, chunk_rows + n_done << shift)
                for i in range(count):
                    prefetch(column, np.int64(rows[min(i + _PREFETCH_ROWS, count - 1)]) << shift)
                    prefetch(following, i * is_streamed << shift)
                    bins[rows[i]] = column[np.int64(rows[i]) << shift]
                task, n_done = (node, lefts[node], chunk), n_done + count
                _split_chunk(bins, pointer(goes_left[split], 0), task, order, ranges, scratch)


@inline
def _lower_bound(rows: Pointer, low: int, high: int, row: int) -> int:
    """Return the first position in a range whose row is not below `row`. No branch is missed."""
    size = high - low
    while size > 1:
        half = size >> 1
        low, size = low + (half & -int(rows[low + half - 1] < row)), size - half
    return low + int(size > 0 and rows[low] < row)


@intrinsic
def _copy(_typing: Any, target: Any, source: Any, _count: Any) -> Any:
    """`_copy(target, source, count)`: C's `memmove`, for row numbers of two bytes."""
    signature = types.void(target, source, types.int64)
    return signature, lambda _c, builder, _s, args: cgutils.raw_memmove(builder, *args, 2)


@inline
def _pull_out(rows: Pointer, size: int, movers: Pointer, n_movers: int, to_front: bool) -> int:
    """Move those of `movers` that are among `rows` to one end, stably. Return their number.

    Both ascend. The rows between two movers are copied as one run.
    """
    n_found, done = 0, 0
    for i in range(n_movers):
        gap = int(np.int64(movers[i]) - rows[done])  # It cannot lie further on than that.
        at = _lower_bound(rows, done, min(size, done + max(gap, 0)), movers[i])
        if at < size and rows[at] == movers[i]:
            _copy(pointer(rows, done - n_found), pointer(rows, done), at - done)
            movers[n_found], n_found, done = movers[i], n_found + 1, at + 1
            if done == size:
                break
    _copy(pointer(rows, done - n_found), pointer(rows, done), size - done)
    if to_front:
        _copy(pointer(rows, n_found), rows, size - n_found)
    _copy(pointer(rows, 0 if to_front else size - n_found), movers, n_found)
    return n_found


@kernel
def _split_sparse_rows(
    thread: int,
    tickets: Out[Ints],
    column_starts: Ints,
    entry_rows: Indices,
    entry_bins: Bytes,
    nodes: Ints,
    lefts: Ints,
    features: Ints,
    goes_left: Bytes2,
    order: Out[Shorts2],
    ranges: Out[Ranges],
    rights: Out[Shorts2],
    sides: Out[Bytes2],
    spread: Out[Bytes2],
) -> None:
    """`split_rows` for sparse bins. A chunk of a feature is made dense in `spread`, then wiped."""
    n_chunks, chunk_rows = order.shape
    scratch = pointer(rights[thread], 0), pointer(sides[thread], 0)
    bins, listed = pointer(spread[thread], 0), pointer(entry_rows, 0)
    for chunk in shared_range(tickets, n_chunks, 1):
        first = chunk * chunk_rows
        for split, node in enumerate(nodes):
            last = column_starts[features[split] + 1]
            start = _lower_bound(listed, column_starts[features[split]], last, first)
            stop = _lower_bound(listed, start, last, first + chunk_rows)
            table, task = pointer(goes_left[split], 0), (node, lefts[node], chunk)
            size = count_rows(ranges, node, chunk)
            if size > _ROWS_PER_SEARCH * (stop - start):
                movers, n_movers = scratch[0], 0  # The rows that part from those with a 0.
                for i in range(start, stop):
                    movers[n_movers] = entry_rows[i] - first
                    n_movers += table[entry_bins[i]] != table[0]
                rows = pointer(order[chunk], ranges[node, BEGIN, chunk])
                n_moved = _pull_out(rows, size, movers, n_movers, not table[0])
                _divide_range(task, size - n_moved if table[0] else n_moved, ranges)
                continue
            for i in range(start, stop):
                bins[entry_rows[i] - first] = entry_bins[i]
            _split_chunk(bins, table, task, order, ranges, scratch)
            for i in range(start, stop):
                bins[entry_rows[i] - first] = 0
