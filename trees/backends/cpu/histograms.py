"""Building this rank's histograms for a set of nodes: most of the work of training.

Each rank owns a run of the features, and its share of all the slots is contiguous, ready to send:

    | rank 0: slot 0, slot 1, ... | rank 1: slot 0, slot 1, ... |

A *strip* holds the dense bins of up to 64 features row by row, so a row is one cache line. The sums
of 16 of them, a *block*, fit the L1 cache. So a batch of rows is gone through once for each block
of the strip, and only the first pass waits for memory. A thread sums into its scratch, and then
flushes that into the slot, under a lock for each strip. A bundle of features with few bins takes
the place of one feature in all this.
"""

import itertools

import numpy as np

from ....core.cpu.intrinsics import Pointer, atomic_swap, pointer, prefetch, shared_range
from ....core.cpu.jit import (
    Array,
    Bytes,
    Bytes2,
    Indices,
    Ints,
    Ints2,
    Out,
    Shorts2,
    inline,
    kernel,
)
from ....core.cpu.spill import current_limit, read_ahead
from ....core.cpu.threads import ThreadPool
from ....core.group import Group
from ....core.tensors import allocate
from ...binning.bins import N_BINS
from ...binning.dataset import SparseBins
from ..base import HistogramLayout
from .bundles import BYTE, FEATURE, LOWEST, PLACE, Bundler, take_digit
from .partition import BEGIN, MAX_CHUNK_ROWS, Ranges, RowPartition, count_rows

_STRIP, _BLOCK = 64, 16
#: Their lines of one strip stay in the L2 cache.
_BATCH_ROWS = 4096
#: How far ahead a row's data is asked for: from memory, and from the L2 cache.
_PREFETCH_ROWS, _NEAR_ROWS = 48, 8
#: Under a limit of memory, the rows are gone through in pages of this part of it.
_PAGES_IN_LIMIT = 20
#: The states of a lock.
_UNTOUCHED, _BUSY, _WRITTEN = range(3)


class HistogramBuilder:
    """Sums the quantized gradients of a partition's rows, by node, feature and bin."""

    def __init__(self, rows: RowPartition, group: Group | None, pool: ThreadPool) -> None:
        """`group` is that to which the histograms are sent, if they are."""
        self._rows, self._pool = rows, pool
        self._allocate = group.allocate if group else lambda size, dtype: allocate((size,), dtype)
        self._out, self._strips = np.empty(0, np.int64), np.empty(0, np.uint8)
        self._row_lists = np.zeros((pool.threads, MAX_CHUNK_ROWS + _PREFETCH_ROWS), np.int64)
        #: A task ends with a pass over all the bins, which would outweigh fewer rows than these.
        self._least_rows = 0
        if isinstance(rows.columns, SparseBins):
            self._least_rows = rows.columns.rows_per_histogram
            self._sums = np.zeros((pool.threads, rows.columns.offsets[-1]), np.int64)
        else:
            self._bundler = Bundler(rows.columns)
            # The last run is for one feature of a bundle.
            self._sums = allocate((pool.threads, (_STRIP + 1) * N_BINS), "int64")
            self._gathered = np.empty((pool.threads, MAX_CHUNK_ROWS), np.int64)
        #: Runs of chunks. All the nodes go through one before the next, so each is read only once.
        self._pages, self._spare = [range(len(rows.order))], 2
        if (limit := current_limit()) and len(rows.order):
            bins, self._spare = rows.columns, 1
            n_bytes = (
                bins.cells if isinstance(bins, SparseBins) else bins
            ).nbytes + 8 * bins.shape[1]
            step = max(1, limit.n_bytes // _PAGES_IN_LIMIT * len(rows.order) // n_bytes)
            self._pages = [self._pages[0][at : at + step] for at in self._pages[0][::step]]

    def set_layout(self, layout: HistogramLayout) -> None:
        spans, is_wide = layout.spans, layout.spans[:, 3] > N_BINS
        self._spans, self._wide_spans = spans[~is_wide], spans[is_wide]
        narrow, self._wide = layout.features[~is_wide], layout.features[is_wide]
        self._layout, self._cuts = layout, layout.offsets[layout.rank_bounds].tolist()
        width = len(narrow)
        if not isinstance(columns := self._rows.columns, SparseBins):
            self._spans = self._bundler.arrange(narrow, self._spans)
            width = int(self._spans[-1, BYTE]) + 1 if width else 0
            n_whole, rest = divmod(max(width - 1, 0), _STRIP)
            n_bytes = (n_whole * _STRIP + max(4, 1 << rest.bit_length())) * columns.shape[1]
            if len(self._strips) != n_bytes:
                self._strips = allocate((n_bytes,), "uint8")
            self._pool.run(_fill_strips, columns, self._spans, width, self._strips)
        self.n_strips = -(-width // _STRIP)

    def list_buffers(self) -> tuple[Bytes, Ints2, Ints2, Ints2, Ints2]:
        """Return the strips, the spans, and the scratch that `add_dense_rows` takes."""
        return self._strips, self._spans, self._gathered, self._row_lists, self._sums

    def build(self, gradients: Ints2, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        """`Backend.build_histograms`, for (channels, rows) quantized gradients."""
        n_slots, cuts, rows, layout = int(first_slots[-1]), self._cuts, self._rows, self._layout
        pool = self._pool
        if len(self._out) < n_slots * cuts[-1]:
            self._out = np.empty(0, np.int64)  # Free it first.
            self._out = self._allocate(self._spare * n_slots * cuts[-1], "int64")
        locks = np.zeros((n_slots, self.n_strips), np.int64)
        work = gradients, layout.counts_rows, rows.order, rows.ranges, nodes, first_slots
        buffers = self._spans, self._row_lists, self._sums, locks, self._out
        self._pages.reverse()  # The last ones may still be in memory.
        for page in read_ahead(self._pages, self._list_page):
            tasks = np.empty((len(nodes) * (len(page) + 1), 4), np.int64)
            limits = page.start, page.stop, pool.threads, self._least_rows
            n_tasks = plan_tasks(rows.ranges, nodes, *limits, tasks)
            planned = *work, tasks[:n_tasks], *buffers
            if isinstance(bins := rows.columns, SparseBins):
                entries = bins.row_starts, bins.cells, bins.offsets, bins.zero_bins
                pool.run(_add_sparse_rows, *entries, layout.features, *planned)
            else:
                pool.run(add_dense_rows, self._strips, self._gathered, *planned)
        if len(self._wide):
            columns = rows.columns, rows.high_rows, self._wide, self._wide_spans
            pool.run(_add_wide_rows, *columns, *work, self._out)
        return [
            self._out[start * n_slots : stop * n_slots].reshape(n_slots, stop - start)
            for start, stop in itertools.pairwise(cuts)
        ]

    def _list_page(self, page: range) -> list[Array]:
        """Return the bins of a page's rows."""
        bins, n_rows = self._rows.columns, self._rows.columns.shape[1]
        start, stop = (min(at * self._rows.chunk_rows, n_rows) for at in (page.start, page.stop))
        if isinstance(bins, SparseBins):
            return [bins.cells[bins.row_starts[start] : bins.row_starts[stop]]]
        strips = np.split(self._strips, range(0, len(self._strips), _STRIP * n_rows)[1:])
        return [strip.reshape(n_rows, -1)[start:stop] for strip in strips]


@kernel
def plan_tasks(
    ranges: Ranges, nodes: Ints, start: int, stop: int, threads: int, least: int, tasks: Out[Ints2]
) -> int:
    """Write tasks (index of the node, first chunk, stop chunk, rows), and return their number.

    They cover the chunks `start` to `stop`. A large node is shared among threads by rows, and one
    of up to `least` rows is a single task. None has so many rows that packed sums could overflow.
    """
    total = 0
    for node in nodes:
        for chunk in range(start, stop):
            total += count_rows(ranges, node, chunk)
    limit = min(MAX_CHUNK_ROWS, total if threads == 1 else max(least, total // (4 * threads)))
    n_tasks = 0
    for index in range(len(nodes)):
        first, n_rows = start, 0
        for chunk in range(start, stop + 1):
            more = count_rows(ranges, nodes[index], chunk) if chunk < stop else 0
            if chunk == stop or (n_rows and n_rows + more > limit):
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
def _list_rows(order: Shorts2, ranges: Ranges, node: int, task: Ints, rows: Pointer) -> int:
    """Write the shard's numbers of a node's rows in a task's chunks, and return their count."""
    count = 0
    for chunk in range(task[1], task[2]):
        first, size = chunk * order.shape[1], count_rows(ranges, node, chunk)
        local, out = pointer(order, first + ranges[node, BEGIN, chunk]), pointer(rows, count)
        for i in range(size):
            out[i] = first + local[i]
        count += size
    return count


@inline
def _find_slot(first_slots: Ints, index: int, channel: int, n_channels: int) -> tuple[int, bool]:
    """Return the slot for a channel of the gradients, and whether it is unpacked into two."""
    is_unpacked = first_slots[index + 1] - first_slots[index] > n_channels
    slot = first_slots[index] + channel + (is_unpacked and channel > 0)
    return slot, is_unpacked and channel == 0


@inline
def _lock(locks: Ints2, slot: int, strip: int) -> int:
    """Take a strip's lock, in a few microseconds at most. Return `keep` for `_flush`."""
    state = _BUSY
    while state == _BUSY:
        state = atomic_swap(locks, slot * locks.shape[1] + strip, _BUSY)
    return 0 if state == _UNTOUCHED else -1


@inline
def _unlock(locks: Ints2, slot: int, strip: int) -> None:
    atomic_swap(locks, slot * locks.shape[1] + strip, _WRITTEN)


@inline
def _flush(
    sums: Pointer, span: Ints, slot: int, n_slots: int, histograms: Ints, unpack: bool, keep: int
) -> None:
    """Move one feature's sums to a slot, and leave zeros. `keep` is -1 to add, 0 to overwrite."""
    stride, n_bins = span[1], span[3]
    out = pointer(histograms, span[0] * n_slots + slot * stride + span[2])
    if unpack:
        for b in range(n_bins):
            out[b] = (out[b] & keep) + (sums[b] >> 32)
        for b in range(n_bins):
            out[stride + b] = (out[stride + b] & keep) + (sums[b] & 0xFFFFFFFF)
    elif keep:
        for b in range(n_bins):
            out[b] += sums[b]
    else:
        for b in range(n_bins):
            out[b] = sums[b]
    for b in range(n_bins):
        sums[b] = 0


@inline
def _measure_strip(n_features: int, strip: int) -> tuple[int, int]:
    """Return a strip's number of features, and the logarithm of its bytes per row."""
    size, shift = min(_STRIP, n_features - strip * _STRIP), 2
    while 1 << shift < size:
        shift += 1
    return size, shift


@kernel
def _fill_strips(
    thread: int, tickets: Out[Ints], columns: Bytes2, spans: Ints2, width: int, strips: Out[Bytes]
) -> None:
    """Copy the features of `spans` into row-major strips, which have `width` bytes of a row."""
    n_rows = columns.shape[1]
    n_blocks = -(-n_rows // 256)
    for task in shared_range(tickets, n_blocks * -(-width // _STRIP), 1):
        strip, start = task // n_blocks, task % n_blocks * 256
        (size, shift), count = _measure_strip(width, strip), min(256, n_rows - start)
        block, j = pointer(strips, strip * _STRIP * n_rows + (start << shift)), strip * _STRIP
        while spans[j, BYTE] < strip * _STRIP:
            j += 1
        for byte in range(size):
            out, first = pointer(block, byte), j
            while j < len(spans) and spans[j, BYTE] == strip * _STRIP + byte:
                source = pointer(columns[spans[j, FEATURE]], start)
                place, lowest, keep = spans[j, PLACE], spans[j, LOWEST], -int(j > first)
                for i in range(0 if place else count):
                    out[i << shift] = source[i]
                for i in range(count if place else 0):
                    out[i << shift] = (out[i << shift] & keep) + (source[i] - lowest) * place
                j += 1
        # Padding repeats the last byte: equal bins would make each addition wait.
        for byte in range(size, (size + 3) & ~3):
            for i in range(count):
                block[(i << shift) + byte] = block[(i << shift) + size - 1]


@inline
def _add_four(sums: Pointer, first: int, bins: Pointer, value: int) -> None:
    for position in range(first, first + 4):
        sums[position * N_BINS + bins[position]] += value


@inline
def _add_row(sums: Pointer, n_features: int, bins: Pointer, value: int) -> None:
    """Add `value` to one row's bin in each of a block's features, in unrolled fours."""
    _add_four(sums, 0, bins, value)
    if n_features > 4:
        _add_four(sums, 4, bins, value)
    if n_features > 8:
        _add_four(sums, 8, bins, value)
    if n_features > 12:
        _add_four(sums, 12, bins, value)


@kernel
def add_dense_rows(
    thread: int,
    tickets: Out[Ints],
    strips: Bytes,
    gather_scratch: Out[Ints2],
    gradients: Ints2,
    counts_rows: bool,
    order: Shorts2,
    ranges: Ranges,
    nodes: Ints,
    first_slots: Ints,
    tasks: Ints2,
    spans: Ints2,
    row_scratch: Out[Ints2],
    sum_scratch: Out[Ints2],
    locks: Out[Ints2],
    out: Out[Ints],
) -> None:
    """Sum each task's rows of the strips into its node's slots of `out`."""
    n_channels, n_rows = len(gradients) + counts_rows, gradients.shape[1]
    rows, gathered = pointer(row_scratch[thread], 0), pointer(gather_scratch[thread], 0)
    sums = pointer(sum_scratch[thread], 0)
    for ticket in shared_range(tickets, len(tasks), 1):
        index = tasks[ticket, 0]
        count = _list_rows(order, ranges, nodes[index], tasks[ticket], rows)
        for channel in range(n_channels):
            slot, unpack = _find_slot(first_slots, index, channel, n_channels)
            values, is_count = pointer(gradients, channel * n_rows), channel == len(gradients)
            for i in range(count if is_count else 0):
                gathered[i] = 1
            j = 0
            for strip in range(locks.shape[1]):
                size, shift = _measure_strip(spans[-1, BYTE] + 1, strip)
                for start in range(0, count, _BATCH_ROWS):
                    stop = min(start + _BATCH_ROWS, count)
                    for first in range(0, size, _BLOCK):
                        bins = pointer(strips, strip * _STRIP * n_rows + first)
                        block, width = pointer(sums, first * N_BINS), size - first
                        if strip or first or is_count:
                            ahead = _NEAR_ROWS if first else _PREFETCH_ROWS
                            for i in range(start, stop):
                                prefetch(bins, rows[i + ahead] << shift)
                                _add_row(block, width, pointer(bins, rows[i] << shift), gathered[i])
                            continue
                        for i in range(start, stop):
                            prefetch(bins, rows[i + _PREFETCH_ROWS] << shift)
                            prefetch(values, rows[i + _PREFETCH_ROWS])
                            value = gathered[i] = values[rows[i]]
                            _add_row(block, width, pointer(bins, rows[i] << shift), value)
                keep = _lock(locks, slot, strip)
                while j < len(spans) and spans[j, BYTE] < (strip + 1) * _STRIP:
                    span, j = spans[j], j + 1
                    feature_sums = byte_sums = pointer(sums, span[BYTE] % _STRIP * N_BINS)
                    if span[PLACE]:
                        feature_sums = pointer(sums, _STRIP * N_BINS)
                        take_digit(byte_sums, span, feature_sums)
                        if j == len(spans) or spans[j, BYTE] > span[BYTE]:
                            byte_sums[0] = 0  # The node's total is all that the last one leaves.
                    _flush(feature_sums, span, slot, first_slots[-1], out, unpack, keep)
                _unlock(locks, slot, strip)
                for b in range(size * N_BINS, ((size + 3) & ~3) * N_BINS):
                    sums[b] = 0


@kernel
def _add_wide_rows(
    thread: int,
    tickets: Out[Ints],
    columns: Bytes2,
    high_rows: Ints,
    features: Ints,
    spans: Ints2,
    gradients: Ints2,
    counts_rows: bool,
    order: Shorts2,
    ranges: Ranges,
    nodes: Ints,
    first_slots: Ints,
    out: Out[Ints],
) -> None:
    """`add_dense_rows` for wide features. A task is one node's histogram of one, in its slots."""
    n_channels = len(gradients) + counts_rows
    for task in shared_range(tickets, len(nodes) * len(features), 1):
        index, j = task // len(features), task % len(features)
        node, (share, stride, offset, n_bins) = nodes[index], spans[j]
        for channel in range(n_channels):
            slot, unpack = _find_slot(first_slots, index, channel, n_channels)
            sums = pointer(out, share * first_slots[-1] + slot * stride + offset)
            hessians = pointer(sums, unpack * stride)
            for b in range(n_bins):
                sums[b] = hessians[b] = 0
            for chunk in range(len(order)):
                first, count = chunk * order.shape[1], count_rows(ranges, node, chunk)
                lows = pointer(columns[features[j]], first)
                highs = pointer(columns[high_rows[features[j]]], first)
                values = pointer(gradients, channel * gradients.shape[1] + first)
                rows = pointer(order[chunk], ranges[node, BEGIN, chunk])
                for i in range(count):
                    row, later = rows[i], rows[min(i + _PREFETCH_ROWS, count - 1)]
                    prefetch(lows, later)
                    prefetch(highs, later)
                    prefetch(values, later)
                    b = np.int64(highs[row]) << 8 | lows[row]
                    value = 1 if channel == len(gradients) else values[row]
                    sums[b] += value >> 32 if unpack else value
                    if unpack:
                        hessians[b] += value & 0xFFFFFFFF


@kernel
def _add_sparse_rows(
    thread: int,
    tickets: Out[Ints],
    row_starts: Ints,
    cells: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    features: Ints,
    gradients: Ints2,
    counts_rows: bool,
    order: Shorts2,
    ranges: Ranges,
    nodes: Ints,
    first_slots: Ints,
    tasks: Ints2,
    spans: Ints2,
    row_scratch: Out[Ints2],
    sum_scratch: Out[Ints2],
    locks: Out[Ints2],
    out: Out[Ints],
) -> None:
    """`add_dense_rows` for sparse bins. The bin for 0 gets what the others leave of the total.

    A task that has all of a node's rows sums them right in the slot, if that is laid out as the
    cells are. That saves a flush of all the bins, most of which a small node does not touch.
    """
    rows, starts = pointer(row_scratch[thread], 0), pointer(row_starts, 0)
    n_channels, n_cells, entries = len(gradients) + counts_rows, offsets[-1], pointer(cells, 0)
    for ticket in shared_range(tickets, len(tasks), 1):
        index, task = tasks[ticket, 0], tasks[ticket]
        count = _list_rows(order, ranges, nodes[index], task, rows)
        for channel in range(n_channels):
            slot, unpack = _find_slot(first_slots, index, channel, n_channels)
            in_place = task[2] - task[1] == len(order) and spans[0, 1] == n_cells and not unpack
            sums = pointer(out, slot * n_cells) if in_place else pointer(sum_scratch[thread], 0)
            for b in range(n_cells if in_place else 0):
                sums[b] = 0
            values, total = pointer(gradients, channel * gradients.shape[1]), 0
            for i in range(count):
                near = rows[i + _PREFETCH_ROWS // 4]
                prefetch(starts, rows[i + _PREFETCH_ROWS // 2])
                prefetch(values, near)
                prefetch(entries, starts[near])
                prefetch(entries, starts[near] + 16)
                value = 1 if channel == len(gradients) else values[rows[i]]
                total += value
                for entry in range(starts[rows[i]], starts[rows[i] + 1]):
                    sums[entries[entry]] += value
            for strip in range(locks.shape[1]):
                keep = _lock(locks, slot, strip)
                for j in range(strip * _STRIP, min((strip + 1) * _STRIP, len(spans))):
                    bins, rest = pointer(sums, offsets[features[j]]), total
                    for b in range(spans[j, 3]):
                        rest -= bins[b]
                    bins[zero_bins[features[j]]] = rest
                    if not in_place:
                        _flush(bins, spans[j], slot, first_slots[-1], out, unpack, keep)
                _unlock(locks, slot, strip)
            for b in range(n_cells if len(features) < len(zero_bins) else 0):
                sums[b] = 0
