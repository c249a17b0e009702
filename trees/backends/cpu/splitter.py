"""Finding each node's best split, among the features that this rank owns."""

import numpy as np

from ....core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits, pointer, shared_range
from ....core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ....core.cpu.threads import ThreadPool
from ....core.hashing import hash64, uniform
from ...binning.bins import N_BINS, BinMapper
from ...plan import TreePlan
from ...structure import FEATURE, GAIN, LAST_BIN, MASK, MID_STEP, SPLIT_SIZE, best_splits
from ..base import BUILT, CACHED, PARENT, SIBLING, HistogramLayout, NodeConstraints, Scale
from .screening import LARGEST_L2, MARGIN, estimate_score

#: The entries of a search's `params`: settings in quantized units, the key of random cuts, and
#: whether features may be screened by a bound on their gain.
L1, L2, MIN_HESSIAN, MIN_GAIN, MIN_ROWS, N_CUTS, KEY, SCREENS = range(8)
#: The columns of a search's `features`, which has a row for each that this rank owns.
FEATURE_ID, OFFSET, BIN_COUNT, IS_CATEGORICAL, DIRECTION = range(5)
#: A gain below this share of the node's score is rounding error.
NOISE = 2.0**-40
#: A category is ordered as if it had this many more rows with a gradient of 0. That keeps
#: rare ones away from the ends of the order, where they would be cut off and overfitted.
PRIOR_ROWS = 50.0
#: `sums` has a run of `N_BINS` running sums for gradients, one for hessians, and one for rows.
_HESSIANS, _ROWS, _SUMS = N_BINS, 2 * N_BINS, 3 * N_BINS
#: In a thread's scratch, the bounds on the gains of a pair's features follow the search's floats.
_GAIN_BOUNDS = 2 * _SUMS + N_BINS
_TASKS_PER_THREAD = 8

#: Gradient and hessian.
_Pair = tuple[float, float]
#: The least step, the greatest, and the feature's direction.
_Bounds = tuple[float, float, float]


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
        self._is_plain = not plan.settings.l1 and not plan.directions.any()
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
        self.n_sums, settings = n_sums, self._plan.settings
        params = (
            settings.l1 * scale.gradient,
            settings.l2 * scale.hessian,
            max(settings.min_child_weight * scale.hessian, 1.0),
            settings.min_split_gain * scale.gradient / scale.hessian * scale.gradient,
            settings.min_leaf_rows,
            settings.random_cuts or 0,
            key >> 11,
            self._is_plain and n_sums == 1 and settings.l2 * scale.hessian < LARGEST_L2,
        )
        self.params = np.minimum(np.array(params, float), 1e100)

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


@inline
def update_gain(gain: float, node_score: float, min_gain: float, split: Ints) -> bool:
    """If `gain` is large enough and beats that of `split`, write it there and return True."""
    if gain > max(min_gain, abs(node_score) * NOISE, bits_to_float(split[GAIN])):
        split[GAIN] = float_to_bits(gain)
        return True
    return False


@inline
def write_threshold(feature: int, last: int, missing_left: bool, split: Ints) -> None:
    """Make `split` send a numeric feature's bins up to `last` to the left."""
    split[FEATURE], split[LAST_BIN] = feature, last
    for word in range(N_BINS // 64):
        n_bits = min(max(last + 1 - 64 * word, 0), 64)
        split[MASK + word] = -1 if n_bits == 64 else ~(-1 << n_bits)
    if not missing_left:
        split[MASK] &= ~1


@inline
def write_categories(
    feature: int, bins: Pointer, n_present: int, last: int, is_left_heavier: bool, split: Ints
) -> None:
    """Make `split` send `bins[: last + 1]` left. Absent categories follow the heavier child."""
    split[FEATURE], split[LAST_BIN] = feature, 0
    for word in range(N_BINS // 64):
        split[MASK + word] = -1 if is_left_heavier else 0
    for i in range(n_present):
        if (i <= last) != is_left_heavier:
            split[MASK + (bins[i] >> 6)] ^= 1 << (bins[i] & 63)


@inline
def insert_category(
    key: float, category: int, n_present: int, keys: Pointer, bins: Pointer
) -> None:
    """Insert a category into the first `n_present` of `bins`, which are sorted by `keys`."""
    at = n_present
    while at and keys[at - 1] > key:
        keys[at], bins[at] = keys[at - 1], bins[at - 1]
        at -= 1
    keys[at], bins[at] = key, category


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
def _accumulate(
    histograms: Ints2, slots: Ints, feature: Ints, work: Pointer, sums: Pointer
) -> None:
    """Write one feature's running sums, from the histogram whose channels are in `slots`."""
    offset, n_bins = feature[OFFSET], feature[BIN_COUNT]
    first, running, running_hessian = pointer(histograms[slots[0]], offset), 0, 0
    if slots[1] < 0:
        for b in range(n_bins):
            running += first[b]
            work[b] = running
        for b in range(n_bins):
            sums[b], sums[_HESSIANS + b] = np.int32(work[b] >> 32), np.int32(work[b])
    else:
        second = pointer(histograms[slots[1]], offset)
        for b in range(n_bins):
            running, running_hessian = running + first[b], running_hessian + second[b]
            sums[b], sums[_HESSIANS + b] = running, running_hessian
    if slots[2] >= 0:
        counts, running = pointer(histograms[slots[2]], offset), 0
        for b in range(n_bins):
            running += counts[b]
            sums[_ROWS + b] = running


@inline
def _shrink(gradient: float, l1: float) -> float:
    size = abs(gradient) - l1
    return size if size > 0.0 else 0.0


@inline
def _bounded_step(gradient: float, hessian: float, penalties: _Pair, bounds: _Bounds) -> _Pair:
    """Return the best step within the bounds, and its score."""
    pull = _shrink(gradient, penalties[0]) * (-1.0 if gradient > 0.0 else 1.0)
    weight = hessian + penalties[1]
    step = min(max(pull / weight, bounds[0]), bounds[1])
    return step, -2.0 * (gradient * step + penalties[0] * abs(step)) - weight * step * step


@inline
def _score_cuts(
    sums: Pointer, span: tuple[int, int], moved: _Pair, totals: _Pair, params: Floats, out: Pointer
) -> int:
    """Score the cuts after each bin of `span`, with the sums `moved` taken from the left side.

    Returns the bits of the best score, or 0. Comparing bits lets the maximum vectorise.
    """
    l1, l2, min_hessian = params[L1], params[L2], params[MIN_HESSIAN]
    best = 0
    for b in range(span[0], span[1]):
        left_gradient, left_hessian = sums[b] - moved[0], sums[_HESSIANS + b] - moved[1]
        right_hessian = totals[1] - left_hessian
        left, right = _shrink(left_gradient, l1), _shrink(totals[0] - left_gradient, l1)
        left_weight, right_weight = left_hessian + l2, right_hessian + l2
        score = left * left * right_weight + right * right * left_weight
        bits = float_to_bits(score / (left_weight * right_weight))
        bits = bits if (left_hessian >= min_hessian) & (right_hessian >= min_hessian) else 0
        out[b] = bits
        best = max(best, bits)
    return best


@inline
def _score_bounded_cuts(
    sums: Pointer,
    span: tuple[int, int],
    moved: _Pair,
    totals: _Pair,
    params: Floats,
    bounds: _Bounds,
    node_score: float,
    out: Pointer,
) -> int:
    """`_score_cuts` under monotone constraints. Scores may be negative here, so it writes gains."""
    penalties, min_hessian = (params[L1], params[L2]), params[MIN_HESSIAN]
    best = 0
    for b in range(span[0], span[1]):
        gradient, hessian = sums[b] - moved[0], sums[_HESSIANS + b] - moved[1]
        left = _bounded_step(gradient, hessian, penalties, bounds)
        right = _bounded_step(totals[0] - gradient, totals[1] - hessian, penalties, bounds)
        is_heavy = (hessian >= min_hessian) & (totals[1] - hessian >= min_hessian)
        is_allowed = is_heavy & ((right[0] - left[0]) * bounds[2] >= 0.0)
        out[b] = float_to_bits(left[1] + right[1] - node_score) if is_allowed else 0
        best = max(best, out[b])
    return best


@inline
def _find_cut(
    sums: Pointer,
    span: tuple[int, int],
    moved: tuple[float, float, float],
    totals: tuple[float, float, float],
    params: Floats,
    bounds: _Bounds,
    scores: Pointer,
    split: Ints,
) -> tuple[int, int]:
    """Return the first and the last of a run of equal cuts that beat `split`, or else -1."""
    start, stop = span
    if params[MIN_ROWS] > 1.0:
        while start < stop and sums[_ROWS + start] - moved[2] < params[MIN_ROWS]:
            start += 1
        while start < stop and totals[2] - sums[_ROWS + stop - 1] + moved[2] < params[MIN_ROWS]:
            stop -= 1
    taken, whole, penalties = moved[:2], totals[:2], (params[L1], params[L2])
    if bounds[2] != 0.0 or bounds[0] > -np.inf or bounds[1] < np.inf:
        node_score = _bounded_step(whole[0], whole[1], penalties, bounds)[1]
        best = _score_bounded_cuts(
            sums, (start, stop), taken, whole, params, bounds, node_score, scores
        )
        gain = bits_to_float(best)
    else:
        node_score = _shrink(whole[0], params[L1]) ** 2 / (whole[1] + params[L2])
        best = _score_cuts(sums, (start, stop), taken, whole, params, scores)
        gain = bits_to_float(best) - node_score
    if not update_gain(gain, node_score, params[MIN_GAIN], split):
        return -1, -1
    while scores[start] != best:
        start += 1
    last = start
    while last + 1 < stop and sums[last + 1] == sums[start] and scores[last + 1] == best:
        last += 1
    gradient, hessian = sums[start] - moved[0], sums[_HESSIANS + start] - moved[1]
    left = _bounded_step(gradient, hessian, penalties, bounds)[0]
    right = _bounded_step(whole[0] - gradient, whole[1] - hessian, penalties, bounds)[0]
    split[MID_STEP] = float_to_bits(0.5 * left + 0.5 * right)
    return start, last


@inline
def _read_sums(sums: Pointer, b: int) -> tuple[float, float, float]:
    return sums[b], sums[_HESSIANS + b], sums[_ROWS + b]


@inline
def _order_categories(n_bins: int, n_rows: int, sums: Pointer, bins: Pointer) -> int:
    """Sort the categories with rows into `bins`, by leaf value, and return their number.

    Their running sums in that order are written from `sums[_SUMS]` on.
    """
    prior = PRIOR_ROWS * sums[_HESSIANS + n_bins - 1] / n_rows
    ordered, keys, n_present = pointer(sums, _SUMS), pointer(sums, 2 * _SUMS), 0
    for run in range(0, _SUMS, N_BINS):
        for b in range(n_bins - 1, 0, -1):
            sums[run + b] -= sums[run + b - 1]
    for b in range(n_bins):
        if sums[_HESSIANS + b] > 0.0 or sums[_ROWS + b] > 0.0:
            insert_category(sums[b] / (sums[_HESSIANS + b] + prior), b, n_present, keys, bins)
            n_present += 1
    for run in range(0, _SUMS, N_BINS):
        running = 0.0
        for i in range(n_present):
            running += sums[run + bins[i]]
            ordered[run + i] = running
    return n_present


@inline
def _find_filled_span(sums: Pointer, n_bins: int, has_missing: bool) -> tuple[int, int]:
    """Return the range of the cuts that have rows on both sides."""
    hessians, n_before, n_after = pointer(sums, _HESSIANS), 0, 0
    for b in range(1, n_bins):
        n_before += hessians[b] == hessians[0]
        n_after += hessians[b] == hessians[n_bins - 1]
    return 1 + n_before, n_bins - n_after + has_missing


@inline
def _search_feature(
    feature: Ints,
    n_rows: int,
    sums: Pointer,
    work: Pointer,
    params: Floats,
    bounds: _Bounds,
    split: Ints,
) -> None:
    """Replace `split` if this feature has a better one.

    Missing values are one of the categories, or for numbers are tried on both sides.
    """
    n_bins, is_categorical = feature[BIN_COUNT], feature[IS_CATEGORICAL]
    bins = pointer(work, N_BINS)
    totals, missing = _read_sums(sums, n_bins - 1), _read_sums(sums, 0)
    has_missing = not is_categorical and (missing[0] != 0.0 or missing[1] + missing[2] != 0.0)
    span = (1, n_bins)
    if is_categorical:
        span = (0, _order_categories(n_bins, n_rows, sums, bins) - 1)
        sums = pointer(sums, _SUMS)
    n_cuts = 0 if is_categorical else int(params[N_CUTS])
    if n_cuts:
        span = _find_filled_span(sums, n_bins, has_missing)
        n_cuts *= n_cuts < span[1] - span[0]
    # A node is known by its sums, which do not depend on the order in which nodes are made.
    key = hash64(hash64(int(params[KEY]) + feature[FEATURE_ID], n_rows), float_to_bits(totals[0]))
    for attempt in range(max(n_cuts, 1) << int(has_missing)):
        cut, missing_left, cuts = attempt >> int(has_missing), attempt & int(has_missing), span
        if n_cuts:  # One from each of that many equal parts.
            at = span[0] + int((cut + uniform(key, cut)) * (span[1] - span[0]) / n_cuts)
            cuts = at, min(at + 1, span[1])
        moved = missing if has_missing and not missing_left else (0.0, 0.0, 0.0)
        first, last = _find_cut(sums, cuts, moved, totals, params, bounds, work, split)
        if first < 0:
            continue
        is_left_heavier = 2.0 * sums[_HESSIANS + first] >= totals[1]
        if is_categorical:
            write_categories(feature[FEATURE_ID], bins, span[1] + 1, first, is_left_heavier, split)
        else:
            # Bins with no rows here give equal cuts. The middle one leaves the widest margin.
            last = last if last + 1 == n_bins else (first + last) // 2
            # If no row here lacks the value, one that lacks it later follows the heavier child.
            goes_left = missing_left > 0 if has_missing else is_left_heavier
            write_threshold(feature[FEATURE_ID], last, goes_left, split)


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
    """Return a number that no gain of a numeric feature exceeds, if its steps have no bounds."""
    l2, min_hessian, score, is_packed = params[L2], params[MIN_HESSIAN], 0.0, slots[1] < 0
    if totals[1] < 2.0 * min_hessian:
        return 0.0
    first = pointer(histograms[slots[0]], feature[OFFSET])
    second = first if is_packed else pointer(histograms[slots[1]], feature[OFFSET])
    # Missing values are in bin 0, so they go right if the running sums start after that.
    for start in range(2 if first[0] | second[0] else 1):
        bins, n_bins = (pointer(first, start), pointer(second, start)), feature[BIN_COUNT] - start
        if is_packed:
            packed = (totals[0] << 32) + totals[1]
            score = max(score, estimate_score(bins[:1], n_bins, (packed,), l2, min_hessian))
        else:
            score = max(score, estimate_score(bins, n_bins, totals, l2, min_hessian))
    return float(score * MARGIN - float(totals[0]) ** 2 / (totals[1] + l2))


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
        sums[_ROWS + b] = 0.0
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
                _accumulate(histograms, pair_slots[row], feature, work, sums)
                node_bounds = low, high, float(feature[DIRECTION])
                _search_feature(feature, count, sums, work, params, node_bounds, split)
                split[GAIN] = max(split[GAIN], gain)
