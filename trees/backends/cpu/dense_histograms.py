"""The kernels that build histograms from dense bins.

The sums of 16 of a strip's features, a *block*, fit the L1 cache. So a batch of rows is gone
through once for each block. The first pass waits for the rows' bins, and the last asks for the next
batch's gradients, which keeps the memory busy throughout. A bundle of features with few bins takes
the place of one feature in all this.
"""

import numpy as np

from ....core.cpu.intrinsics import Pointer, address_of, address_to, pointer, prefetch, shared_range
from ....core.cpu.jit import Bytes, Bytes2, Ints, Ints2, Out, Shorts2, inline, kernel
from ...binning.bins import N_BINS
from ...binning.strips import STRIP, find_shift
from .bundles import BYTE, FEATURE, LOWEST, PLACE, take_digit
from .histogram_tasks import PREFETCH_ROWS, find_slot, flush, list_rows, lock, unlock
from .partition import BEGIN, Ranges, count_rows

_BLOCK = 16
BATCH_ROWS = 256
#: How far ahead a row's bins are asked for from the L2 cache.
_NEAR_ROWS = 8


@kernel
def fill_strips(
    thread: int, tickets: Out[Ints], columns: Bytes2, spans: Ints2, width: int, strips: Out[Bytes]
) -> None:
    """Copy the features of `spans` into row-major strips, which have `width` bytes of a row."""
    n_rows = columns.shape[1]
    n_blocks = -(-n_rows // 256)
    for task in shared_range(tickets, n_blocks * -(-width // STRIP), 1):
        strip, start = task // n_blocks, task % n_blocks * 256
        size, shift = min(STRIP, width - strip * STRIP), find_shift(strips, n_rows, strip)
        count = min(256, n_rows - start)
        block, j = pointer(strips, strip * STRIP * n_rows + (start << shift)), strip * STRIP
        while spans[j, BYTE] < strip * STRIP:
            j += 1
        for byte in range(size):
            out, first = pointer(block, byte), j
            while j < len(spans) and spans[j, BYTE] == strip * STRIP + byte:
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
    """One load fetches all four bins, since loads are what limits this loop."""
    four = address_to(address_of(pointer(bins, first)), np.uint32)[0]
    for k in range(4):
        sums[(first + k) * N_BINS + ((four >> 8 * k) & 255)] += value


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


@inline
def _clear(sums: Pointer, first: int, stop: int) -> None:
    """Empty the sums of these bytes, which are padding, or features that the tree leaves out."""
    for b in range(first * N_BINS, stop * N_BINS):
        sums[b] = 0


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
        count = list_rows(order, ranges, nodes[index], tasks[ticket], rows)
        for channel in range(n_channels):
            slot, unpack = find_slot(first_slots, index, channel, n_channels)
            values, is_count = pointer(gradients, channel * n_rows), channel == len(gradients)
            for i in range(count if is_count else 0):
                gathered[i] = 1
            j = 0
            for strip in range(locks.shape[1]):
                size = min(STRIP, spans[-1, BYTE] + 1 - strip * STRIP)
                shift = find_shift(strips, n_rows, strip)
                for start in range(0, count, BATCH_ROWS):
                    stop = min(start + BATCH_ROWS, count)
                    for i in range(start, start if strip or is_count else stop):
                        gathered[i] = values[rows[i]]
                    for first in range(0, size, _BLOCK):
                        bins = pointer(strips, strip * STRIP * n_rows + first)
                        block, width = pointer(sums, first * N_BINS), size - first
                        ahead = _NEAR_ROWS if first else PREFETCH_ROWS
                        if strip or width > _BLOCK:
                            for i in range(start, stop):
                                prefetch(bins, rows[i + ahead] << shift)
                                _add_row(block, width, pointer(bins, rows[i] << shift), gathered[i])
                            continue
                        for i in range(start, stop):
                            prefetch(bins, rows[i + ahead] << shift)
                            prefetch(values, rows[i + BATCH_ROWS])
                            _add_row(block, width, pointer(bins, rows[i] << shift), gathered[i])
                keep, n_flushed = lock(locks, slot, strip), 0
                while j < len(spans) and spans[j, BYTE] < (strip + 1) * STRIP:
                    span, j = spans[j], j + 1
                    _clear(sums, n_flushed, span[BYTE] % STRIP)
                    n_flushed = span[BYTE] % STRIP + 1
                    feature_sums = byte_sums = pointer(sums, span[BYTE] % STRIP * N_BINS)
                    if span[PLACE]:
                        feature_sums = pointer(sums, STRIP * N_BINS)
                        take_digit(byte_sums, span, feature_sums)
                        if j == len(spans) or spans[j, BYTE] > span[BYTE]:
                            byte_sums[0] = 0  # The node's total is all that the last one leaves.
                    flush(feature_sums, span, slot, first_slots[-1], out, unpack, keep)
                unlock(locks, slot, strip)
                _clear(sums, n_flushed, (size + 3) & ~3)


@kernel
def add_two_byte_rows(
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
    """`add_dense_rows` for two-byte features. A task is one node's histogram of one."""
    n_channels = len(gradients) + counts_rows
    for task in shared_range(tickets, len(nodes) * len(features), 1):
        index, j = task // len(features), task % len(features)
        node, (share, stride, offset, n_bins) = nodes[index], spans[j]
        for channel in range(n_channels):
            slot, unpack = find_slot(first_slots, index, channel, n_channels)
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
                    row, later = rows[i], rows[min(i + PREFETCH_ROWS, count - 1)]
                    prefetch(lows, later)
                    prefetch(highs, later)
                    prefetch(values, later)
                    b = np.int64(highs[row]) << 8 | lows[row]
                    value = 1 if channel == len(gradients) else values[row]
                    sums[b] += value >> 32 if unpack else value
                    if unpack:
                        hessians[b] += value & 0xFFFFFFFF
