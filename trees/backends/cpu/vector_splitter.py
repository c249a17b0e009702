"""Finding each node's best split for leaves that hold a value for each output.

A histogram has a precise channel for each of a node's sums, and perhaps one for its rows. `cells`
is one feature's (bins, channels) histogram, followed by its totals and by scratch.
"""

import math

import numpy as np

from ....core.cpu.intrinsics import Pointer, pointer, shared_range
from ....core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ...binning.bins import N_BINS
from ...vector_leaves import factorize
from ..base import CACHED, SIBLING, NodeConstraints
from .cuts import (
    BIN_COUNT,
    FEATURE_ID,
    IS_CATEGORICAL,
    L2,
    MIN_GAIN,
    MIN_HESSIAN,
    MIN_ROWS,
    OFFSET,
    PRIOR_ROWS,
    insert_category,
    update_gain,
    write_categories,
    write_threshold,
)
from .splitter import Splitter

#: The numbers of outputs, of sums and of channels.
_Sizes = tuple[int, int, int]


class VectorSplitter(Splitter):
    _task_features = 4

    def _run_kernel(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints, splits: Ints3
    ) -> None:
        threads, n_channels = self._pool.threads, len(built) // len(slots)
        cells = np.empty((threads, (N_BINS + 4) * n_channels + N_BINS))
        sizes = self._plan.tree_width, self.n_sums, n_channels
        inputs = built, slots, n_rows, constraints.allowed, self.features, self.params, *sizes
        bins = np.empty((threads, N_BINS), np.int64)
        self._pool.run(_search, *inputs, self.cache, cells, bins, splits)


@inline
def _trace(sums: Pointer, n_outputs: int) -> float:
    total = 0.0
    for k in range(n_outputs):
        total += sums[n_outputs + k]
    return total


@inline
def _is_heavy_enough(sums: Pointer, sizes: _Sizes, params: Floats) -> bool:
    """Whether a child has enough rows, and a hessian whose Frobenius norm is large enough."""
    n_outputs, n_sums, n_channels = sizes
    square = 0.0
    for c in range(n_outputs, n_sums):  # An entry off the diagonal stands for two.
        square += sums[c] * sums[c] * (1.0 if c < 2 * n_outputs else 2.0)
    has_rows = n_channels == n_sums or sums[n_sums] >= params[MIN_ROWS]
    return bool(has_rows and math.sqrt(square) >= params[MIN_HESSIAN])


@inline
def _is_empty(sums: Pointer, n_channels: int) -> bool:
    size = 0.0
    for c in range(n_channels):
        size += abs(sums[c])
    return size == 0.0


@inline
def _scan(
    bins: Pointer, n_bins: int, skips_first: bool, sizes: _Sizes, params: Floats, cells: Pointer
) -> tuple[float, int, bool]:
    """Move `bins` to the left in turn. Return the best score, its cut, and the heavier side."""
    n_outputs, n_sums, n_channels = sizes
    totals, left = pointer(cells, N_BINS * n_channels), pointer(cells, (N_BINS + 1) * n_channels)
    right, work = pointer(left, n_channels), pointer(left, 2 * n_channels)
    best, best_cut, is_left_heavier = 0.0, 0, False
    for c in range(n_channels):
        left[c] = 0.0
    for cut in range(n_bins):
        for c in range(n_channels):
            left[c] += cells[bins[cut] * n_channels + c]
            right[c] = totals[c] - left[c]
        if cut == 0 and skips_first:
            continue
        if _is_heavy_enough(left, sizes, params) and _is_heavy_enough(right, sizes, params):
            score = 0.0
            for side in range(2):
                child = pointer(left, side * n_channels)
                score += factorize(child, n_outputs, n_sums, params[L2], work)
            if score > best:
                best, best_cut = score, cut
                is_left_heavier = _trace(left, n_outputs) >= _trace(right, n_outputs)
    return best, best_cut, is_left_heavier


@inline
def _search_feature(
    feature: Ints,
    n_rows: int,
    sizes: _Sizes,
    params: Floats,
    cells: Pointer,
    bins: Pointer,
    split: Ints,
) -> None:
    """Replace `split` if this feature has a better one.

    It tries each order of the bins: missing values last and first, or categories by each output.
    """
    n_outputs, n_sums, n_channels = sizes
    totals, keys = pointer(cells, N_BINS * n_channels), pointer(cells, (N_BINS + 4) * n_channels)
    node_score = factorize(totals, n_outputs, n_sums, params[L2], pointer(totals, n_channels))
    is_categorical, has_missing = feature[IS_CATEGORICAL], not _is_empty(cells, n_channels)
    for order in range(n_outputs if is_categorical else 1 + has_missing):
        n_bins, prior = 0, PRIOR_ROWS * totals[n_outputs + order] / n_rows + 1.0
        for b in range(0 if is_categorical or order else 1, feature[BIN_COUNT]):
            cell = pointer(cells, b * n_channels)
            if not _is_empty(cell, n_channels):
                key = cell[order] / (cell[n_outputs + order] + prior) if is_categorical else 0.0
                insert_category(key, b, n_bins, keys, bins)
                n_bins += 1
        # Missing values alone on the left mirror a split of the first order.
        skips_first = order > 0 and not is_categorical
        best, cut, is_left_heavier = _scan(bins, n_bins, skips_first, sizes, params, cells)
        if not update_gain(best - node_score, node_score, params[MIN_GAIN], split):
            continue
        if is_categorical:
            write_categories(feature[FEATURE_ID], bins, n_bins, cut, is_left_heavier, split)
        elif cut + 1 == n_bins:  # All the values go left, and the missing ones right.
            write_threshold(feature[FEATURE_ID], feature[BIN_COUNT] - 1, False, split)
        else:  # Of the cuts between two bins with rows, the middle one leaves the widest margin.
            last = (bins[cut] + bins[cut + 1] - 1) // 2
            missing_left = order > 0 if has_missing else is_left_heavier
            write_threshold(feature[FEATURE_ID], last, missing_left, split)


@kernel
def _search(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    slots: Ints3,
    n_rows: Ints2,
    allowed: Bytes2,
    features: Ints2,
    params: Floats,
    n_outputs: int,
    n_sums: int,
    n_channels: int,
    cache: Out[Ints2],
    float_scratch: Out[Floats2],
    int_scratch: Out[Ints2],
    splits: Out[Ints3],
) -> None:
    """For each pair and group of features: cache, subtract, and search the node and its sibling."""
    cells, bins = pointer(float_scratch[thread], 0), pointer(int_scratch[thread], 0)
    n_groups, sizes = len(splits), (n_outputs, n_sums, n_channels)
    for task in shared_range(tickets, len(slots) * n_groups, 1):
        index, group = task // n_groups, task % n_groups
        for j in range(len(features) * group // n_groups, len(features) * (group + 1) // n_groups):
            offset, n_bins = features[j, OFFSET], features[j, BIN_COUNT]
            for side in range(2 if slots[index, SIBLING, 0] >= 0 else 1):
                for c in range(n_channels):
                    source = pointer(built[index * n_channels + c], offset)
                    slot, total = slots[index, SIBLING if side else CACHED, c], 0
                    for b in range(n_bins):
                        value = cache[slot, offset + b] - source[b] if side else source[b]
                        if slot >= 0:
                            cache[slot, offset + b] = value
                        cells[b * n_channels + c], total = value, total + value
                    cells[N_BINS * n_channels + c] = total
                node, count = 2 * index + side, n_rows[index, side]
                if count > 1 and (len(allowed) == 0 or allowed[node, features[j, FEATURE_ID]]):
                    split = splits[group, node]
                    _search_feature(features[j], count, sizes, params, cells, bins, split)
