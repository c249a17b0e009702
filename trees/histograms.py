"""Building this rank's histograms for a set of nodes, laid out for their owners.

A *plane* is an int64 for each bin. A node's histogram has a plane for each row of the words, and
then one of row counts if those are needed. Packed words fill two, gradients then hessians, if the
node has too many rows for one. Each rank owns a run of the features, and its share of all the
planes is contiguous, ready to send:

    | rank 0: plane 0, plane 1, ... | rank 1: plane 0, plane 1, ... |
"""

from dataclasses import dataclass

import numpy as np

from ..core.intrinsics import Pointer, atomic_swap, pointer, prefetch, shared_range
from ..core.jit import (
    Bytes,
    Bytes2,
    Bytes3,
    Indices,
    Indices2,
    Ints,
    Ints2,
    Out,
    Shorts2,
    inline,
    kernel,
)
from ..core.threads import ThreadPool
from .binning import N_BINS
from .partition import MAX_CHUNK_ROWS, RowPartition
from .sparse_bins import SparseBins

#: Features whose bins lie side by side in a row. Their histograms fit the L1 cache together.
_BLOCK = 16
_PREFETCH_ROWS = 16
_UNTOUCHED, _BUSY, _WRITTEN = range(3)


@dataclass(frozen=True, eq=False)
class Layout:
    """Where the bins of one tree's features lie in a plane, and which rank owns them."""

    #: The table's feature at each position, ascending.
    features: Ints
    #: Position `j` has bins `offsets[j]` to `offsets[j + 1]` of a plane.
    offsets: Ints
    #: Rank `r` owns positions `bounds[r]` to `bounds[r + 1]`.
    bounds: Ints

    @classmethod
    def make(cls, features: Ints, widths: Ints, n_ranks: int) -> "Layout":
        offsets = np.concatenate([[0], np.cumsum(widths[features])])
        middles = (offsets[:-1] + offsets[1:]) / 2
        return cls(
            features, offsets, np.searchsorted(middles, np.linspace(0, offsets[-1], n_ranks + 1))
        )


class HistogramBuilder:
    def __init__(
        self, columns: Bytes2 | SparseBins, pool: ThreadPool, counts_rows: bool = False
    ) -> None:
        self._columns, self._pool, self._counts_rows = columns, pool, counts_rows
        self._features = np.empty(0, np.int64)
        self._blocks = np.empty((0, columns.shape[1], _BLOCK), np.uint8)
        self._out = np.empty(0, np.int64)
        capacity = MAX_CHUNK_ROWS + _PREFETCH_ROWS
        self._rows = np.zeros((pool.threads, capacity), np.int64)
        self._words = np.empty((pool.threads, capacity), np.int64)
        n_sums = columns.offsets[-1] if isinstance(columns, SparseBins) else _BLOCK * N_BINS
        self._sums = np.zeros((pool.threads, n_sums), np.int64)

    def use(self, layout: Layout) -> None:
        """Prepare for a tree: copy its features into row-major blocks, unless they are there."""
        self._cuts = layout.offsets[layout.bounds]
        n_owned = np.diff(layout.bounds)
        segment_starts = np.repeat(self._cuts[:-1], n_owned)
        segment_widths = np.repeat(np.diff(self._cuts), n_owned)
        inner_offsets = layout.offsets[:-1] - segment_starts
        self._places = np.stack(
            [segment_starts, segment_widths, inner_offsets, np.diff(layout.offsets)], axis=1
        )
        if isinstance(self._columns, SparseBins):
            self._features = layout.features
        elif not np.array_equal(layout.features, self._features):
            self._features = layout.features
            n_blocks = -(-len(layout.features) // _BLOCK)
            if n_blocks != len(self._blocks):
                self._blocks = np.empty((n_blocks, *self._blocks.shape[1:]), np.uint8)
            self._pool.run(_fill_blocks, self._columns, self._features, self._blocks)

    def build(self, rows: RowPartition, words: Ints2, nodes: Ints, planes: Ints) -> list[Ints2]:
        """Return, for each rank, its share of the histograms, as (planes, its bins).

        `nodes[i]` gets planes `planes[i]` to `planes[i + 1]`. The next call reuses the arrays.
        """
        n_planes = int(planes[-1])
        if len(self._out) < n_planes * self._cuts[-1]:
            self._out = np.empty(2 * n_planes * self._cuts[-1], np.int64)
        tasks = np.empty((len(nodes) * (len(rows.order) + 1), 4), np.int64)
        tasks = tasks[: _plan_tasks(rows.begin, rows.end, nodes, self._pool.threads, tasks)]
        tasks = tasks[np.argsort(-tasks[:, 3])]  # The largest first, so that threads end together.
        states = np.zeros((n_planes, -(-len(self._features) // _BLOCK)), np.int64)
        shared = (
            *(words, self._counts_rows, rows.order, rows.begin, rows.end),
            *(nodes, planes, tasks, self._places),
            *(self._rows, self._words, self._sums, states, self._out),
        )
        if isinstance(sparse := self._columns, SparseBins):
            entries = sparse.row_starts, sparse.cells, sparse.offsets, sparse.zero_bins
            self._pool.run(_build_sparse, *entries, self._features, *shared)
        else:
            self._pool.run(_build, self._blocks, *shared)
        return [
            self._out[start * n_planes : stop * n_planes].reshape(n_planes, stop - start)
            for start, stop in zip(self._cuts[:-1], self._cuts[1:], strict=True)
        ]


@kernel
def _fill_blocks(
    thread: int, tickets: Out[Ints], columns: Bytes2, features: Ints, blocks: Out[Bytes3]
) -> None:
    n_blocks, n_rows, _ = blocks.shape
    for start in shared_range(tickets, n_rows, 1024):
        for position in range(n_blocks * _BLOCK):
            # Padding repeats the last feature: equal bins would make each addition wait its turn.
            source = pointer(columns, features[min(position, len(features) - 1)] * n_rows + start)
            out = pointer(
                blocks, (position // _BLOCK * n_rows + start) * _BLOCK + position % _BLOCK
            )
            for i in range(min(1024, n_rows - start)):
                out[i * _BLOCK] = source[i]


@inline
def _count_rows(begin: Indices2, end: Indices2, node: int, chunk: int) -> int:
    return int(np.int64(end[node, chunk] - begin[node, chunk]))


@kernel
def _plan_tasks(
    begin: Indices2, end: Indices2, nodes: Ints, threads: int, tasks: Out[Ints2]
) -> int:
    """Write tasks (index of the node, first chunk, stop chunk, rows), and return their number.

    A large node is shared among threads by rows. A small one is a single task.
    """
    n_chunks, total = begin.shape[1], 0
    for node in nodes:
        for chunk in range(n_chunks):
            total += _count_rows(begin, end, node, chunk)
    limit = MAX_CHUNK_ROWS if threads == 1 else min(MAX_CHUNK_ROWS, total // (4 * threads))
    n_tasks = 0
    for index in range(len(nodes)):
        first, n_rows = 0, 0
        for chunk in range(n_chunks + 1):
            more = _count_rows(begin, end, nodes[index], chunk) if chunk < n_chunks else 0
            if chunk == n_chunks or (n_rows and n_rows + more > limit):
                task = tasks[n_tasks]
                task[0], task[1], task[2], task[3] = index, first, chunk, n_rows
                n_tasks, first, n_rows = n_tasks + 1, chunk, 0
            n_rows += more
    return n_tasks


@inline
def _add_four(sums: Pointer, first: int, bins: Pointer, word: int) -> None:
    for position in range(first, first + 4):
        sums[position * N_BINS + bins[position]] += word


@inline
def _add_rows(
    block: Pointer, n_features: int, rows: Pointer, words: Pointer, n_rows: int, sums: Pointer
) -> None:
    for i in range(n_rows):
        prefetch(block, rows[i + _PREFETCH_ROWS])
        bins, word = pointer(block, rows[i]), words[i]
        _add_four(sums, 0, bins, word)
        if n_features > 4:
            _add_four(sums, 4, bins, word)
        if n_features > 8:
            _add_four(sums, 8, bins, word)
        if n_features > 12:
            _add_four(sums, 12, bins, word)


@inline
def _spill(sums: Pointer, width: int, out: Pointer, stride: int, unpack: bool, keep: int) -> None:
    """Move one feature's sums to `out`, and leave zeros. `keep` is -1 to add, or 0 to overwrite."""
    if unpack:
        for b in range(width):
            out[b] = (out[b] & keep) + (sums[b] >> 32)
        for b in range(width):
            out[stride + b] = (out[stride + b] & keep) + (sums[b] & 0xFFFFFFFF)
    elif keep:
        for b in range(width):
            out[b] += sums[b]
    else:
        for b in range(width):
            out[b] = sums[b]
    for b in range(width):
        sums[b] = 0


@inline
def _gather(
    words: Ints2,
    source: int,
    partition: tuple[Shorts2, Indices2, Indices2],
    node: int,
    task: Ints,
    stride: int,
    rows: Pointer,
    gathered: Pointer,
) -> int:
    """List a task's rows, times `stride`, and their words. After the last source come ones."""
    order, begin, end = partition
    count, last = 0, len(words) - 1
    for chunk in range(task[1], task[2]):
        first = chunk * order.shape[1]
        local, own = pointer(order, first), pointer(words[min(source, last)], first)
        for i in range(begin[node, chunk], end[node, chunk]):
            rows[count], gathered[count] = (first + local[i]) * stride, own[local[i]]
            count += 1
    for i in range(count if source > last else 0):
        gathered[i] = 1
    return count


@inline
def _find_plane(planes: Ints, index: int, source: int, n_sources: int) -> tuple[int, bool]:
    """Return where a source's sums go, and whether they are unpacked into two planes."""
    is_unpacked = planes[index + 1] - planes[index] > n_sources
    return planes[index] + source + (is_unpacked and source > 0), is_unpacked and source == 0


@inline
def _take_turn(states: Ints2, place: int) -> int:
    """Tasks of one node take turns to spill, for a few microseconds. Return `keep` for `_spill`."""
    state = _BUSY
    while state == _BUSY:
        state = atomic_swap(states, place, _BUSY)
    return 0 if state == _UNTOUCHED else -1


@kernel
def _build(
    thread: int,
    tickets: Out[Ints],
    blocks: Bytes3,
    words: Ints2,
    counts_rows: bool,
    order: Shorts2,
    begin: Indices2,
    end: Indices2,
    nodes: Ints,
    planes: Ints,
    tasks: Ints2,
    places: Ints2,
    row_scratch: Out[Ints2],
    word_scratch: Out[Ints2],
    sum_scratch: Out[Ints2],
    states: Out[Ints2],
    out: Out[Ints],
) -> None:
    """A task has too few rows for packed sums to overflow. It spills them when a block is done."""
    n_blocks, n_rows, _ = blocks.shape
    n_planes, n_sources = planes[-1], len(words) + counts_rows
    rows, gathered = pointer(row_scratch[thread], 0), pointer(word_scratch[thread], 0)
    sums, partition = pointer(sum_scratch[thread], 0), (order, begin, end)
    for ticket in shared_range(tickets, len(tasks), 1):
        task = tasks[ticket]
        for source in range(n_sources):
            count = _gather(words, source, partition, nodes[task[0]], task, _BLOCK, rows, gathered)
            plane, unpack = _find_plane(planes, task[0], source, n_sources)
            for block in range(n_blocks):
                n_features = min(_BLOCK, len(places) - block * _BLOCK)
                bins = pointer(blocks, block * n_rows * _BLOCK)
                _add_rows(bins, n_features, rows, gathered, count, sums)
                keep = _take_turn(states, plane * n_blocks + block)
                for j in range(n_features):
                    place = places[block * _BLOCK + j]
                    target = pointer(out, place[0] * n_planes + plane * place[1] + place[2])
                    _spill(pointer(sums, j * N_BINS), place[3], target, place[1], unpack, keep)
                atomic_swap(states, plane * n_blocks + block, _WRITTEN)
                for b in range(n_features * N_BINS, ((n_features + 3) & ~3) * N_BINS):
                    sums[b] = 0


@kernel
def _build_sparse(
    thread: int,
    tickets: Out[Ints],
    row_starts: Ints,
    cells: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    features: Ints,
    words: Ints2,
    counts_rows: bool,
    order: Shorts2,
    begin: Indices2,
    end: Indices2,
    nodes: Ints,
    planes: Ints,
    tasks: Ints2,
    places: Ints2,
    row_scratch: Out[Ints2],
    word_scratch: Out[Ints2],
    sum_scratch: Out[Ints2],
    states: Out[Ints2],
    out: Out[Ints],
) -> None:
    """A feature's bin for 0 gets what its other bins leave of the total."""
    n_blocks, n_planes, n_sources = states.shape[1], planes[-1], len(words) + counts_rows
    rows, gathered = pointer(row_scratch[thread], 0), pointer(word_scratch[thread], 0)
    sums, partition = pointer(sum_scratch[thread], 0), (order, begin, end)
    starts, entries = pointer(row_starts, 0), pointer(cells, 0)
    for ticket in shared_range(tickets, len(tasks), 1):
        task = tasks[ticket]
        for source in range(n_sources):
            count = _gather(words, source, partition, nodes[task[0]], task, 1, rows, gathered)
            plane, unpack = _find_plane(planes, task[0], source, n_sources)
            total = 0
            for i in range(count):
                prefetch(starts, rows[i + _PREFETCH_ROWS])
                prefetch(entries, starts[rows[i + _PREFETCH_ROWS // 2]])
                word = gathered[i]
                total += word
                for entry in range(starts[rows[i]], starts[rows[i] + 1]):
                    sums[entries[entry]] += word
            for block in range(n_blocks):
                keep = _take_turn(states, plane * n_blocks + block)
                for j in range(block * _BLOCK, min((block + 1) * _BLOCK, len(places))):
                    place, own, rest = places[j], pointer(sums, offsets[features[j]]), total
                    for b in range(place[3]):
                        rest -= own[b]
                    own[zero_bins[features[j]]] = rest
                    target = pointer(out, place[0] * n_planes + plane * place[1] + place[2])
                    _spill(own, place[3], target, place[1], unpack, keep)
                atomic_swap(states, plane * n_blocks + block, _WRITTEN)
            for b in range(offsets[-1] if len(features) < len(zero_bins) else 0):
                sums[b] = 0
