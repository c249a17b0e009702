"""Building this rank's histograms for a set of nodes, laid out for their owners.

A *plane* is an int64 for each bin. A node's histogram has a plane for each row of the words, and
then one of row counts if those are needed. Packed words fill two, gradients then hessians, if the
node has too many rows for one. Each rank owns a run of the features, and its share of all the
planes is contiguous, ready to send:

    | rank 0: plane 0, plane 1, ... | rank 1: plane 0, plane 1, ... |
"""

import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..core.cpu.intrinsics import Pointer, atomic_swap, pointer
from ..core.cpu.jit import Indices2, Ints, Ints2, Out, Shorts2, inline, kernel
from ..core.cpu.threads import ThreadPool
from ..core.group import Group
from .partition import MAX_CHUNK_ROWS, RowPartition, count_rows

#: How far ahead a row's bins and word are asked for. The list of a task's rows is that much longer.
PREFETCH_ROWS = 48
#: Tasks of one node take turns at the planes for this many features at a time.
TURN_FEATURES = 64
_UNTOUCHED, _BUSY, _WRITTEN = range(3)


@dataclass(frozen=True, eq=False)
class BinLayout:
    """Where the bins of one tree's features lie in a plane, and which rank owns them."""

    #: The table's feature at each position, ascending.
    features: Ints
    #: Position `j` has bins `offsets[j]` to `offsets[j + 1]` of a plane.
    offsets: Ints
    #: Rank `r` owns positions `bounds[r]` to `bounds[r + 1]`.
    bounds: Ints

    @classmethod
    def make(cls, features: Ints, widths: Ints, n_ranks: int) -> "BinLayout":
        offsets = np.concatenate([[0], np.cumsum(widths[features])])
        middles = (offsets[:-1] + offsets[1:]) / 2
        return cls(
            features, offsets, np.searchsorted(middles, np.linspace(0, offsets[-1], n_ranks + 1))
        )


class Adder(Protocol):
    """Adds rows to histograms, from dense bins or from sparse ones."""

    def use(self, features: Ints) -> None: ...

    def add(self, *arguments: Any) -> None:
        """Run a kernel, whose last arguments these are."""


class HistogramBuilder:
    def __init__(self, adder: Adder, group: Group, pool: ThreadPool, counts_rows: bool) -> None:
        self._group = group
        self._adder, self._threads, self._counts_rows = adder, pool.threads, counts_rows
        self._out = np.empty(0, np.int64)
        self._rows = np.zeros((pool.threads, MAX_CHUNK_ROWS + PREFETCH_ROWS), np.int64)

    def use(self, layout: BinLayout) -> None:
        cuts, n_owned = layout.offsets[layout.bounds], np.diff(layout.bounds)
        segment_starts = np.repeat(cuts[:-1], n_owned)
        segment_widths = np.repeat(np.diff(cuts), n_owned)
        inner_offsets = layout.offsets[:-1] - segment_starts
        self._places = np.stack(
            [segment_starts, segment_widths, inner_offsets, np.diff(layout.offsets)], axis=1
        )
        self._cuts: list[int] = cuts.tolist()
        self._adder.use(layout.features)

    def build(self, rows: RowPartition, words: Ints2, nodes: Ints, planes: Ints) -> list[Ints2]:
        """Return, for each rank, its share of the histograms, as (planes, its bins).

        `nodes[i]` gets planes `planes[i]` to `planes[i + 1]`. The next call reuses the arrays.
        """
        n_planes, cuts = int(planes[-1]), self._cuts
        if len(self._out) < n_planes * cuts[-1]:
            self._out = self._group.allocate(2 * n_planes * cuts[-1], "int64")
        tasks = np.empty((len(nodes) * (len(rows.order) + 1), 4), np.int64)
        tasks = tasks[: _plan_tasks(rows.begin, rows.end, nodes, self._threads, tasks)]
        states = np.zeros((n_planes, -(-len(self._places) // TURN_FEATURES)), np.int64)
        self._adder.add(
            *(words, self._counts_rows, rows.order, rows.begin, rows.end),
            *(nodes, planes, tasks, self._places, self._rows, states, self._out),
        )
        return [
            self._out[start * n_planes : stop * n_planes].reshape(n_planes, stop - start)
            for start, stop in itertools.pairwise(cuts)
        ]


@kernel
def _plan_tasks(
    begin: Indices2, end: Indices2, nodes: Ints, threads: int, tasks: Out[Ints2]
) -> int:
    """Write tasks (index of the node, first chunk, stop chunk, rows), and return their number.

    A large node is shared among threads by rows. A small one is a single task. None has so many
    rows that packed sums could overflow.
    """
    n_chunks, total = begin.shape[1], 0
    for node in nodes:
        for chunk in range(n_chunks):
            total += count_rows(begin, end, node, chunk)
    limit = MAX_CHUNK_ROWS if threads == 1 else min(MAX_CHUNK_ROWS, total // (4 * threads))
    n_tasks = 0
    for index in range(len(nodes)):
        first, n_rows = 0, 0
        for chunk in range(n_chunks + 1):
            more = count_rows(begin, end, nodes[index], chunk) if chunk < n_chunks else 0
            if chunk == n_chunks or (n_rows and n_rows + more > limit):
                task = tasks[n_tasks]
                task[0], task[1], task[2], task[3] = index, first, chunk, n_rows
                n_tasks, first, n_rows = n_tasks + 1, chunk, 0
            n_rows += more
    n_large = 0  # These go first, so that the threads end together.
    for i in range(n_tasks):
        if 16 * threads * tasks[i, 3] > total:
            for k in range(4):
                tasks[i, k], tasks[n_large, k] = tasks[n_large, k], tasks[i, k]
            n_large += 1
    return n_tasks


@inline
def list_rows(
    order: Shorts2, begin: Indices2, end: Indices2, node: int, task: Ints, rows: Pointer
) -> int:
    count = 0
    for chunk in range(task[1], task[2]):
        first, size = chunk * order.shape[1], count_rows(begin, end, node, chunk)
        local, out = pointer(order, first + begin[node, chunk]), pointer(rows, count)
        for i in range(size):
            out[i] = first + local[i]
        count += size
    return count


@inline
def find_plane(planes: Ints, index: int, source: int, n_sources: int) -> tuple[int, bool]:
    """Return where a source's sums go, and whether they are unpacked into two planes."""
    is_unpacked = planes[index + 1] - planes[index] > n_sources
    return planes[index] + source + (is_unpacked and source > 0), is_unpacked and source == 0


@inline
def take_turn(states: Ints2, plane: int, turn: int) -> int:
    """Wait, for a few microseconds at most. Return `keep` for `spill`."""
    state = _BUSY
    while state == _BUSY:
        state = atomic_swap(states, plane * states.shape[1] + turn, _BUSY)
    return 0 if state == _UNTOUCHED else -1


@inline
def end_turn(states: Ints2, plane: int, turn: int) -> None:
    atomic_swap(states, plane * states.shape[1] + turn, _WRITTEN)


@inline
def spill(
    sums: Pointer, place: Ints, plane: int, n_planes: int, planes: Ints, unpack: bool, keep: int
) -> None:
    """Move one feature's sums to `planes`, and leave zeros. `keep` is -1 to add, 0 to overwrite."""
    stride, width = place[1], place[3]
    out = pointer(planes, place[0] * n_planes + plane * stride + place[2])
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
