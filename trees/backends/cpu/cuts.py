"""The exact search for the best cut of one feature of one node, from its histogram."""

import numpy as np

from ....core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits, pointer
from ....core.cpu.jit import Floats, Ints, Ints2, inline
from ....core.hashing import hash64, uniform
from ...binning.bins import N_BINS
from ...structure import FEATURE, GAIN, LAST_BIN, MASK, MID_STEP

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
HESSIANS, ROWS, SUMS = N_BINS, 2 * N_BINS, 3 * N_BINS

#: Gradient and hessian.
_Pair = tuple[float, float]
#: The least step, the greatest, and the feature's direction.
_Bounds = tuple[float, float, float]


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
def accumulate(histograms: Ints2, slots: Ints, feature: Ints, work: Pointer, sums: Pointer) -> None:
    """Write one feature's running sums, from the histogram whose channels are in `slots`."""
    offset, n_bins = feature[OFFSET], feature[BIN_COUNT]
    first, running, running_hessian = pointer(histograms[slots[0]], offset), 0, 0
    if slots[1] < 0:
        for b in range(n_bins):
            running += first[b]
            work[b] = running
        for b in range(n_bins):
            sums[b], sums[HESSIANS + b] = np.int32(work[b] >> 32), np.int32(work[b])
    else:
        second = pointer(histograms[slots[1]], offset)
        for b in range(n_bins):
            running, running_hessian = running + first[b], running_hessian + second[b]
            sums[b], sums[HESSIANS + b] = running, running_hessian
    if slots[2] >= 0:
        counts, running = pointer(histograms[slots[2]], offset), 0
        for b in range(n_bins):
            running += counts[b]
            sums[ROWS + b] = running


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
        left_gradient, left_hessian = sums[b] - moved[0], sums[HESSIANS + b] - moved[1]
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
        gradient, hessian = sums[b] - moved[0], sums[HESSIANS + b] - moved[1]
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
        while start < stop and sums[ROWS + start] - moved[2] < params[MIN_ROWS]:
            start += 1
        while start < stop and totals[2] - sums[ROWS + stop - 1] + moved[2] < params[MIN_ROWS]:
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
    gradient, hessian = sums[start] - moved[0], sums[HESSIANS + start] - moved[1]
    left = _bounded_step(gradient, hessian, penalties, bounds)[0]
    right = _bounded_step(whole[0] - gradient, whole[1] - hessian, penalties, bounds)[0]
    split[MID_STEP] = float_to_bits(0.5 * left + 0.5 * right)
    return start, last


@inline
def _read_sums(sums: Pointer, b: int) -> tuple[float, float, float]:
    return sums[b], sums[HESSIANS + b], sums[ROWS + b]


@inline
def _order_categories(n_bins: int, n_rows: int, sums: Pointer, bins: Pointer) -> int:
    """Sort the categories with rows into `bins`, by leaf value, and return their number.

    Their running sums in that order are written from `sums[SUMS]` on.
    """
    prior = PRIOR_ROWS * sums[HESSIANS + n_bins - 1] / n_rows
    ordered, keys, n_present = pointer(sums, SUMS), pointer(sums, 2 * SUMS), 0
    for run in range(0, SUMS, N_BINS):
        for b in range(n_bins - 1, 0, -1):
            sums[run + b] -= sums[run + b - 1]
    for b in range(n_bins):
        if sums[HESSIANS + b] > 0.0 or sums[ROWS + b] > 0.0:
            insert_category(sums[b] / (sums[HESSIANS + b] + prior), b, n_present, keys, bins)
            n_present += 1
    for run in range(0, SUMS, N_BINS):
        running = 0.0
        for i in range(n_present):
            running += sums[run + bins[i]]
            ordered[run + i] = running
    return n_present


@inline
def _find_filled_span(sums: Pointer, n_bins: int, has_missing: bool) -> tuple[int, int]:
    """Return the range of the cuts that have rows on both sides."""
    hessians, n_before, n_after = pointer(sums, HESSIANS), 0, 0
    for b in range(1, n_bins):
        n_before += hessians[b] == hessians[0]
        n_after += hessians[b] == hessians[n_bins - 1]
    return 1 + n_before, n_bins - n_after + has_missing


@inline
def search_feature(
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
        sums = pointer(sums, SUMS)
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
        is_left_heavier = 2.0 * sums[HESSIANS + first] >= totals[1]
        if is_categorical:
            write_categories(feature[FEATURE_ID], bins, span[1] + 1, first, is_left_heavier, split)
        else:
            # Bins with no rows here give equal cuts. The middle one leaves the widest margin.
            last = last if last + 1 == n_bins else (first + last) // 2
            # If no row here lacks the value, one that lacks it later follows the heavier child.
            goes_left = missing_left > 0 if has_missing else is_left_heavier
            write_threshold(feature[FEATURE_ID], last, goes_left, split)
