"""Adding rows of sparse bins to histograms. The bin for 0 gets the rest of the total."""

from typing import Any

import numpy as np

from ..core.cpu.intrinsics import pointer, prefetch, shared_range
from ..core.cpu.jit import Bytes, Indices, Indices2, Ints, Ints2, Out, Shorts2, kernel
from ..core.cpu.threads import ThreadPool
from .histograms import (
    PREFETCH_ROWS,
    TURN_FEATURES,
    end_turn,
    find_plane,
    list_rows,
    spill,
    take_turn,
)
from .sparse_bins import SparseBins


class SparseAdder:
    def __init__(self, bins: SparseBins, pool: ThreadPool) -> None:
        self._entries = bins.row_starts, bins.cells, bins.offsets, bins.zero_bins
        self._pool = pool
        self._sums = np.zeros((pool.threads, bins.offsets[-1]), np.int64)

    def use(self, features: Ints) -> None:
        self._features = features

    def add(self, *arguments: Any) -> None:
        self._pool.run(_add, *self._entries, self._features, self._sums, *arguments)


@kernel
def _add(
    thread: int,
    tickets: Out[Ints],
    row_starts: Ints,
    cells: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    features: Ints,
    sum_scratch: Out[Ints2],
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
    states: Out[Ints2],
    out: Out[Ints],
) -> None:
    rows, sums = pointer(row_scratch[thread], 0), pointer(sum_scratch[thread], 0)
    starts, entries, n_sources = pointer(row_starts, 0), pointer(cells, 0), len(words) + counts_rows
    for ticket in shared_range(tickets, len(tasks), 1):
        index = tasks[ticket, 0]
        count = list_rows(order, begin, end, nodes[index], tasks[ticket], rows)
        for source in range(n_sources):
            plane, unpack = find_plane(planes, index, source, n_sources)
            own, total = pointer(words, source * words.shape[1]), 0
            for i in range(count):
                prefetch(starts, rows[i + PREFETCH_ROWS // 2])
                prefetch(own, rows[i + PREFETCH_ROWS // 4])
                prefetch(entries, starts[rows[i + PREFETCH_ROWS // 4]])
                word = 1 if source == len(words) else own[rows[i]]
                total += word
                for entry in range(starts[rows[i]], starts[rows[i] + 1]):
                    sums[entries[entry]] += word
            for turn in range(states.shape[1]):
                keep = take_turn(states, plane, turn)
                for j in range(turn * TURN_FEATURES, min((turn + 1) * TURN_FEATURES, len(places))):
                    bins, rest = pointer(sums, offsets[features[j]]), total
                    for b in range(places[j, 3]):
                        rest -= bins[b]
                    bins[zero_bins[features[j]]] = rest
                    spill(bins, places[j], plane, planes[-1], out, unpack, keep)
                end_turn(states, plane, turn)
            for b in range(offsets[-1] if len(features) < len(zero_bins) else 0):
                sums[b] = 0
