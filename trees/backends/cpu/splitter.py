"""Finding each node's best split, among the features that this rank owns."""

import numpy as np

from ....core.cpu.intrinsics import bits_to_float, pointer, shared_range
from ....core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ....core.cpu.threads import ThreadPool
from ...binning.bins import N_BINS, BinMapper
from ...plan import TreePlan
from ...structure import FEATURE, GAIN, SPLIT_SIZE, best_splits
from ..base import BUILT, CACHED, PARENT, SIBLING, HistogramLayout, NodeConstraints, Scale
from .cuts import (
    BIN_COUNT,
    DIRECTION,
    FEATURE_ID,
    IS_CATEGORICAL,
    KEY,
    L1,
    L2,
    MIN_GAIN,
    MIN_HESSIAN,
    MIN_ROWS,
    N_CUTS,
    OFFSET,
    ROWS,
    SCREENS,
    SUMS,
    accumulate,
    search_feature,
)
from .screening import LARGEST_L2, bound_gain

#: In a thread's scratch, the bounds on the gains of a pair's features follow the search's floats.
_GAIN_BOUNDS = 2 * SUMS + N_BINS
_TASKS_PER_THREAD = 8


def list_features(layout: HistogramLayout, rank: int, bins: BinMapper, directions: Ints) -> Ints2:
    """Return a search's `features`, for all that a rank owns."""
    owned = slice(layout.rank_bounds[rank], layout.rank_bounds[rank + 1])
    ids, spans = layout.features[owned], layout.spans[owned]
    columns = ids, spans[:, 2], spans[:, 3], bins.is_categorical[ids], directions[bins.sources[ids]]
    return np.array(columns).T.copy()


class Splitter:
    """Searches for splits into leaves of one value, and caches histograms for subtraction."""

    #: The features that one thread searches at a time, unless there are very many.
    _task_features = 16

    def __init__(self, bins: BinMapper, plan: TreePlan, rank: int, pool: ThreadPool) -> None:
        self._bins, self._plan, self._rank, self._pool = bins, plan, rank, pool
        settings, is_plain = plan.settings, not plan.settings.l1 and not plan.directions.any()
        unscaled = settings.l1, settings.l2, settings.min_child_weight, settings.min_split_gain
        counts = settings.min_leaf_rows, settings.random_cuts or 0
        #: The `params` before and after `set_scale`.
        self.unscaled, self.params = np.array([*unscaled, *counts, 0, is_plain], float), np.zeros(8)
        #: (slots, this rank's bins).
        self.cache = np.empty((0, 0), np.int64)
        self.scratch = (
            np.empty((pool.threads, _GAIN_BOUNDS + 2 * len(bins.n_bins))),
            np.empty((pool.threads, 2 * N_BINS), np.int64),
        )

    def set_layout(self, layout: HistogramLayout) -> None:
        owned = list_features(layout, self._rank, self._bins, self._plan.directions)
        self.features = owned[owned[:, BIN_COUNT] <= N_BINS]
        if (n_bins := owned[:, BIN_COUNT].sum()) > self.cache.shape[1]:
            self.cache = np.empty((len(self.cache), n_bins), np.int64)

    def set_scale(self, scale: Scale, n_sums: int, key: int) -> None:
        """Scale the settings to the units of the quantized gradients, in which the search works."""
        self.n_sums = n_sums
        scale_params(self.unscaled, *scale, n_sums, key, self.params)

    def find_splits(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> Ints2:
        """`Backend.find_splits`."""
        n_groups = max(1, -(-len(self.features) // self._task_features))
        n_groups = min(n_groups, _TASKS_PER_THREAD * self._pool.threads)
        splits = np.zeros((n_groups, 2 * len(slots), SPLIT_SIZE), np.int64)
        self._run_kernel(built, slots, n_rows, constraints, splits)
        return best_splits(splits)

    def _run_kernel(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints, splits: Ints3
    ) -> None:
        """Update the cache, and write each node's best split within each group of features."""
        state = self.features, self.params, self.cache, *self.scratch
        self._pool.run(search_pairs, built, slots, n_rows, *constraints, *state, splits)


@kernel
def scale_params(
    unscaled: Floats,
    gradient_scale: float,
    hessian_scale: float,
    n_sums: int,
    key: int,
    params: Out[Floats],
) -> None:
    """Write a search's `params`, for gradients that were quantized with these scales and key."""
    params[L1], params[L2] = unscaled[L1] * gradient_scale, unscaled[L2] * hessian_scale
    params[MIN_HESSIAN] = max(unscaled[MIN_HESSIAN] * hessian_scale, 1.0)
    params[MIN_GAIN] = unscaled[MIN_GAIN] * gradient_scale / hessian_scale * gradient_scale
    params[MIN_ROWS], params[N_CUTS], params[KEY] = unscaled[MIN_ROWS], unscaled[N_CUTS], key >> 11
    params[SCREENS] = unscaled[SCREENS] > 0 and n_sums == 1 and params[L2] < LARGEST_L2
    for i in range(len(params)):
        params[i] = min(params[i], 1e100)


@inline
def subtract(built: Ints2, cache: Ints2, slots: Ints2, offset: int, n_bins: int) -> None:
    """Turn one feature of a parent's cached histogram into the sibling's, by `slots` of a pair."""
    if slots[PARENT, 2] >= 0:
        counts = pointer(cache[slots[PARENT, 2]], offset)
        child_counts = pointer(built[slots[BUILT, 2]], offset)
        for b in range(n_bins):
            counts[b] -= child_counts[b]
    child = pointer(built[slots[BUILT, 0]], offset)
    parent = pointer(cache[slots[PARENT, 0]], offset)
    if slots[PARENT, 1] < 0:
        for b in range(n_bins):
            parent[b] -= child[b]
        return
    hessians = pointer(cache[slots[PARENT, 1]], offset)
    is_packed = slots[BUILT, 1] < 0
    child_hessians = child if is_packed else pointer(built[slots[BUILT, 1]], offset)
    shift, mask = (32, 0xFFFFFFFF) if is_packed else (0, -1)
    for b in range(n_bins):
        parent[b] -= child[b] >> shift
        hessians[b] -= child_hessians[b] & mask
    for b in range(n_bins if slots[SIBLING, 1] < 0 else 0):
        parent[b] = (parent[b] << 32) + hessians[b]


@inline
def _sum_node(histograms: Ints2, slots: Ints, feature: Ints) -> tuple[int, int]:
    """Return a node's gradient and hessian: the sums of any one feature's bins."""
    first = pointer(histograms[slots[0]], feature[OFFSET])
    last = pointer(histograms[slots[0] if slots[1] < 0 else slots[1]], feature[OFFSET])
    total, hessian = 0, 0
    for b in range(feature[BIN_COUNT]):
        total, hessian = total + first[b], hessian + last[b]
    return (total >> 32, total & 0xFFFFFFFF) if slots[1] < 0 else (total, hessian)


@inline
def _bound_gain(
    histograms: Ints2, slots: Ints, feature: Ints, totals: tuple[int, int], params: Floats
) -> float:
    first = pointer(histograms[slots[0]], feature[OFFSET])
    second = first if slots[1] < 0 else pointer(histograms[slots[1]], feature[OFFSET])
    n_bins, l2, min_hessian = feature[BIN_COUNT], params[L2], params[MIN_HESSIAN]
    return bound_gain(first, second, slots[1] < 0, n_bins, totals, l2, min_hessian)


@kernel
def search_pairs(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    slots: Ints3,
    n_rows: Ints2,
    allowed: Bytes2,
    bounds: Floats2,
    features: Ints2,
    params: Floats,
    cache: Out[Ints2],
    float_scratch: Out[Floats2],
    int_scratch: Out[Ints2],
    splits: Out[Ints3],
) -> None:
    """For each pair and group of features: cache, subtract, and search the node and its sibling.

    A node's feature with the highest bound on its gain is searched first. That rules most out.
    """
    sums, work = pointer(float_scratch[thread], 0), pointer(int_scratch[thread], 0)
    for b in range(N_BINS):  # Without row counts, these stay 0.
        sums[ROWS + b] = 0.0
    n_groups, gain_bounds = len(splits), pointer(sums, _GAIN_BOUNDS)
    for task in shared_range(tickets, len(slots) * n_groups, 1):
        index, group = task // n_groups, task % n_groups
        pair_slots, has_parent = slots[index], slots[index, PARENT, 0] >= 0
        first, stop = len(features) * group // n_groups, len(features) * (group + 1) // n_groups
        for j in range(first, stop):
            feature, offset, n_bins = features[j], features[j, OFFSET], features[j, BIN_COUNT]
            for channel in range(3):
                if pair_slots[CACHED, channel] >= 0:
                    source = pointer(built[pair_slots[BUILT, channel]], offset)
                    target = pointer(cache[pair_slots[CACHED, channel]], offset)
                    for b in range(n_bins):
                        target[b] = source[b]
            if has_parent:
                subtract(built, cache, pair_slots, offset, n_bins)
            for side in range(1 + has_parent):
                node, totals = 2 * index + side, pointer(work, 2 * side)
                histograms, row = (cache, SIBLING) if side else (built, BUILT)
                if j == first:
                    totals[0], totals[1] = _sum_node(histograms, pair_slots[row], feature)
                is_barred = len(allowed) > 0 and not allowed[node, feature[FEATURE_ID]]
                if n_rows[index, side] < 2 * params[MIN_ROWS] or is_barred:
                    bound = 0.0
                elif feature[IS_CATEGORICAL] or not params[SCREENS]:
                    bound = np.inf
                else:
                    whole = totals[0], totals[1]
                    bound = _bound_gain(histograms, pair_slots[row], feature, whole, params)
                gain_bounds[2 * j + side] = bound
        for side in range(1 + has_parent if first < stop else 0):
            node, count = 2 * index + side, n_rows[index, side]
            split = splits[group, node]
            histograms, row = (cache, SIBLING) if side else (built, BUILT)
            low, high = (bounds[node, 0], bounds[node, 1]) if len(bounds) else (-np.inf, np.inf)
            top, highest = first, 0.0
            for j in range(first, stop):
                if highest < gain_bounds[2 * j + side] < np.inf:
                    top, highest = j, gain_bounds[2 * j + side]
            for turn in range(first, stop):
                j = top if turn == first else turn - (turn <= top)
                feature, gain = features[j], split[GAIN]
                if gain_bounds[2 * j + side] <= bits_to_float(gain):
                    continue
                # An earlier feature wins a tie, so it must only beat the float below the best gain.
                split[GAIN] -= gain > 0 and feature[FEATURE_ID] < split[FEATURE]
                accumulate(histograms, pair_slots[row], feature, work, sums)
                node_bounds = low, high, float(feature[DIRECTION])
                search_feature(feature, count, sums, work, params, node_bounds, split)
                split[GAIN] = max(split[GAIN], gain)
