"""Adding rows of dense bins to histograms: most of the work of training.

A *strip* holds the bins of up to 64 features row by row, so a row is one cache line. The sums of 16
of them, a *block*, fit the L1 cache. So a batch of rows is gone through once for each block of the
strip, and only the first pass waits for memory.
"""

from typing import Any

import numpy as np

from ..core.cpu.intrinsics import Pointer, pointer, prefetch, shared_range
from ..core.cpu.jit import Bytes, Bytes2, Indices2, Ints, Ints2, Out, Shorts2, inline, kernel
from ..core.cpu.threads import ThreadPool
from ..core.tensors import allocate
from .binning import N_BINS
from .histograms import (
    PREFETCH_ROWS,
    TURN_FEATURES,
    end_turn,
    find_plane,
    list_rows,
    spill,
    take_turn,
)
from .partition import MAX_CHUNK_ROWS

_STRIP, _BLOCK = TURN_FEATURES, 16
#: Their lines of one strip stay in the L2 cache.
_BATCH_ROWS = 4096
_NEAR_ROWS = 8


class DenseAdder:
    def __init__(self, columns: Bytes2, pool: ThreadPool) -> None:
        self._columns, self._pool = columns, pool
        self._features, self._strips = np.empty(0, np.int64), np.empty(0, np.uint8)
        self._words = np.empty((pool.threads, MAX_CHUNK_ROWS), np.int64)
        self._sums = allocate((pool.threads, _STRIP * N_BINS), "int64")

    def use(self, features: Ints) -> None:
        """Copy a tree's features into strips, unless they are there."""
        if np.array_equal(features, self._features):
            return
        if len(features) != len(self._features):
            n_whole, rest = divmod(len(features) - 1, _STRIP)
            row_bytes = n_whole * _STRIP + max(4, 1 << rest.bit_length())
            self._strips = allocate((row_bytes * self._columns.shape[1],), "uint8")
        self._features = features
        self._pool.run(_fill_strips, self._columns, features, self._strips)

    def add(self, *arguments: Any) -> None:
        self._pool.run(_add, self._strips, self._words, self._sums, *arguments)


@inline
def _measure_strip(n_features: int, strip: int) -> tuple[int, int]:
    """Return its number of features, and the logarithm of its bytes per row."""
    size, shift = min(_STRIP, n_features - strip * _STRIP), 2
    while 1 << shift < size:
        shift += 1
    return size, shift


@kernel
def _fill_strips(
    thread: int, tickets: Out[Ints], columns: Bytes2, features: Ints, strips: Out[Bytes]
) -> None:
    n_rows = columns.shape[1]
    for start in shared_range(tickets, n_rows, 256):
        for strip in range(-(-len(features) // _STRIP)):
            size, shift = _measure_strip(len(features), strip)
            for j in range((size + 3) & ~3):
                # Padding repeats the last feature: equal bins would make each addition wait.
                source = pointer(columns[features[strip * _STRIP + min(j, size - 1)]], start)
                out = pointer(strips, strip * _STRIP * n_rows + (start << shift) + j)
                for i in range(min(256, n_rows - start)):
                    out[i << shift] = source[i]


@inline
def _add_four(sums: Pointer, first: int, bins: Pointer, word: int) -> None:
    for position in range(first, first + 4):
        sums[position * N_BINS + bins[position]] += word


@inline
def _add_row(sums: Pointer, n_features: int, bins: Pointer, word: int) -> None:
    _add_four(sums, 0, bins, word)
    if n_features > 4:
        _add_four(sums, 4, bins, word)
    if n_features > 8:
        _add_four(sums, 8, bins, word)
    if n_features > 12:
        _add_four(sums, 12, bins, word)


@kernel
def _add(
    thread: int,
    tickets: Out[Ints],
    strips: Bytes,
    word_scratch: Out[Ints2],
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
    n_sources, n_rows = len(words) + counts_rows, words.shape[1]
    rows, gathered = pointer(row_scratch[thread], 0), pointer(word_scratch[thread], 0)
    sums = pointer(sum_scratch[thread], 0)
    for ticket in shared_range(tickets, len(tasks), 1):
        index = tasks[ticket, 0]
        count = list_rows(order, begin, end, nodes[index], tasks[ticket], rows)
        for source in range(n_sources):
            plane, unpack = find_plane(planes, index, source, n_sources)
            own, is_count = pointer(words, source * n_rows), source == len(words)
            for i in range(count if is_count else 0):
                gathered[i] = 1
            for strip in range(states.shape[1]):
                size, shift = _measure_strip(len(places), strip)
                for start in range(0, count, _BATCH_ROWS):
                    stop = min(start + _BATCH_ROWS, count)
                    for first in range(0, size, _BLOCK):
                        bins = pointer(strips, strip * _STRIP * n_rows + first)
                        block, width = pointer(sums, first * N_BINS), size - first
                        if strip or first or is_count:
                            ahead = _NEAR_ROWS if first else PREFETCH_ROWS
                            for i in range(start, stop):
                                prefetch(bins, rows[i + ahead] << shift)
                                _add_row(block, width, pointer(bins, rows[i] << shift), gathered[i])
                            continue
                        for i in range(start, stop):
                            prefetch(bins, rows[i + PREFETCH_ROWS] << shift)
                            prefetch(own, rows[i + PREFETCH_ROWS])
                            word = gathered[i] = own[rows[i]]
                            _add_row(block, width, pointer(bins, rows[i] << shift), word)
                keep = take_turn(states, plane, strip)
                for j in range(size):
                    place = places[strip * _STRIP + j]
                    spill(pointer(sums, j * N_BINS), place, plane, planes[-1], out, unpack, keep)
                end_turn(states, plane, strip)
                for b in range(size * N_BINS, ((size + 3) & ~3) * N_BINS):
                    sums[b] = 0
