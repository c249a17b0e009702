"""Finding each node's best split for scalar leaves, among the features that this rank owns."""

import numpy as np

from ..core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits, pointer, shared_range
from ..core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from .binning import N_BINS
from .finder import (
    DIRECTION,
    IS_CATEGORICAL,
    L1,
    L2,
    LEAST_GAIN,
    LEAST_HESSIAN,
    LEAST_ROWS,
    OFFSET,
    POSITION,
    WIDTH,
    Finder,
)
from .limits import NodeLimits
from .records import (
    MIDDLE,
    PRIOR_ROWS,
    best_of,
    insert_category,
    note_categories,
    note_cut,
    note_gain,
)
from .store import BUILT, KEPT, PARENT, SIBLING

_TASK_FEATURES = 16
#: A search's sums are runs of this many: gradients, hessians and rows.
_HESSIANS, _ROWS, _SUMS = N_BINS, 2 * N_BINS, 3 * N_BINS

#: Gradient and hessian.
_Pair = tuple[float, float]
#: The least step, the greatest, and the feature's direction.
_Bounds = tuple[float, float, float]


class ScalarFinder(Finder):
    def search(
        self, built: Ints2, store: Ints2, places: Ints3, n_rows: Ints2, limits: NodeLimits
    ) -> Ints2:
        records, threads = self._make_records(len(places), _TASK_FEATURES), self._pool.threads
        self._pool.run(
            _search,
            *(
                built,
                places,
                n_rows,
                limits.allowed,
                limits.bounds,
                self._owned,
                self._rules,
                store,
            ),
            *(np.empty((threads, 2 * _SUMS + N_BINS)), np.empty((threads, 2 * N_BINS), np.int64)),
            records,
        )
        return best_of(records)


@inline
def _subtract(built: Ints2, store: Ints2, family: Ints2, offset: int, width: int) -> None:
    """Turn a parent's histogram of one feature into the sibling's."""
    if family[PARENT, 2] >= 0:
        counts = pointer(store[family[PARENT, 2]], offset)
        child_counts = pointer(built[family[BUILT, 2]], offset)
        for b in range(width):
            counts[b] -= child_counts[b]
    child = pointer(built[family[BUILT, 0]], offset)
    parent = pointer(store[family[PARENT, 0]], offset)
    if family[PARENT, 1] < 0:
        for b in range(width):
            parent[b] -= child[b]
        return
    hessians = pointer(store[family[PARENT, 1]], offset)
    is_packed = family[BUILT, 1] < 0
    child_hessians = child if is_packed else pointer(built[family[BUILT, 1]], offset)
    for b in range(width):
        parent[b] -= child[b] >> 32 if is_packed else child[b]
        hessians[b] -= child[b] & 0xFFFFFFFF if is_packed else child_hessians[b]
        if family[SIBLING, 1] < 0:
            parent[b] = (parent[b] << 32) + hessians[b]


@inline
def _accumulate(planes: Ints2, own: Ints, feature: Ints, work: Pointer, sums: Pointer) -> None:
    """Write the running sums of one feature."""
    offset, width = feature[OFFSET], feature[WIDTH]
    first, running, running_hessian = pointer(planes[own[0]], offset), 0, 0
    if own[1] < 0:
        for b in range(width):
            running += first[b]
            work[b] = running
        for b in range(width):
            sums[b], sums[_HESSIANS + b] = np.int32(work[b] >> 32), np.int32(work[b])
    else:
        second = pointer(planes[own[1]], offset)
        for b in range(width):
            running, running_hessian = running + first[b], running_hessian + second[b]
            sums[b], sums[_HESSIANS + b] = running, running_hessian
    if own[2] >= 0:
        counts, running = pointer(planes[own[2]], offset), 0
        for b in range(width):
            running += counts[b]
            sums[_ROWS + b] = running


@inline
def _shrink(gradient: float, l1: float) -> float:
    size = abs(gradient) - l1
    return size if size > 0.0 else 0.0


@inline
def _step(gradient: float, hessian: float, rules: _Pair, bounds: _Bounds) -> _Pair:
    """Return the best step within the bounds, and its score."""
    pull = _shrink(gradient, rules[0]) * (-1.0 if gradient > 0.0 else 1.0)
    weight = hessian + rules[1]
    step = min(max(pull / weight, bounds[0]), bounds[1])
    return step, -2.0 * (gradient * step + rules[0] * abs(step)) - weight * step * step


@inline
def _score_cuts(
    sums: Pointer, span: tuple[int, int], moved: _Pair, totals: _Pair, rules: Floats, out: Pointer
) -> int:
    """Score the cuts after each bin of `span`, with the sums `moved` taken from the left side.

    Returns the bits of the best score, or 0. Comparing bits lets the maximum vectorise.
    """
    l1, l2, least_hessian = rules[L1], rules[L2], rules[LEAST_HESSIAN]
    best = 0
    for b in range(*span):
        left_gradient, left_hessian = sums[b] - moved[0], sums[_HESSIANS + b] - moved[1]
        right_hessian = totals[1] - left_hessian
        left, right = _shrink(left_gradient, l1), _shrink(totals[0] - left_gradient, l1)
        left_weight, right_weight = left_hessian + l2, right_hessian + l2
        score = left * left * right_weight + right * right * left_weight
        bits = float_to_bits(score / (left_weight * right_weight))
        bits = bits if (left_hessian >= least_hessian) & (right_hessian >= least_hessian) else 0
        out[b] = bits
        best = max(best, bits)
    return best


@inline
def _score_bounded_cuts(
    sums: Pointer,
    span: tuple[int, int],
    moved: _Pair,
    totals: _Pair,
    rules: Floats,
    bounds: _Bounds,
    own: float,
    out: Pointer,
) -> int:
    """The same under monotone constraints. A score may be negative here, so these are gains."""
    penalties, least_hessian = (rules[L1], rules[L2]), rules[LEAST_HESSIAN]
    best = 0
    for b in range(*span):
        gradient, hessian = sums[b] - moved[0], sums[_HESSIANS + b] - moved[1]
        left = _step(gradient, hessian, penalties, bounds)
        right = _step(totals[0] - gradient, totals[1] - hessian, penalties, bounds)
        is_heavy = (hessian >= least_hessian) & (totals[1] - hessian >= least_hessian)
        is_allowed = is_heavy & ((right[0] - left[0]) * bounds[2] >= 0.0)
        out[b] = float_to_bits(left[1] + right[1] - own) if is_allowed else 0
        best = max(best, out[b])
    return best


@inline
def _find_cut(
    sums: Pointer,
    span: tuple[int, int],
    moved: tuple[float, float, float],
    totals: tuple[float, float, float],
    rules: Floats,
    bounds: _Bounds,
    scores: Pointer,
    record: Ints,
) -> tuple[int, int]:
    """Return the first and the last of a run of equal cuts that beat the record's, or else -1."""
    start, stop = span
    if rules[LEAST_ROWS] > 1.0:
        while start < stop and sums[_ROWS + start] - moved[2] < rules[LEAST_ROWS]:
            start += 1
        while start < stop and totals[2] - sums[_ROWS + stop - 1] + moved[2] < rules[LEAST_ROWS]:
            stop -= 1
    taken, whole, penalties = moved[:2], totals[:2], (rules[L1], rules[L2])
    if bounds[2] != 0.0 or bounds[0] > -np.inf or bounds[1] < np.inf:
        own = _step(whole[0], whole[1], penalties, bounds)[1]
        best = _score_bounded_cuts(sums, (start, stop), taken, whole, rules, bounds, own, scores)
        gain = bits_to_float(best)
    else:
        own = _shrink(whole[0], rules[L1]) ** 2 / (whole[1] + rules[L2])
        best = _score_cuts(sums, (start, stop), taken, whole, rules, scores)
        gain = bits_to_float(best) - own
    if not note_gain(gain, own, rules[LEAST_GAIN], record):
        return -1, -1
    while scores[start] != best:
        start += 1
    last = start
    while last + 1 < stop and sums[last + 1] == sums[start] and scores[last + 1] == best:
        last += 1
    gradient, hessian = sums[start] - moved[0], sums[_HESSIANS + start] - moved[1]
    left = _step(gradient, hessian, penalties, bounds)[0]
    right = _step(whole[0] - gradient, whole[1] - hessian, penalties, bounds)[0]
    record[MIDDLE] = float_to_bits(0.5 * left + 0.5 * right)
    return start, last


@inline
def _read(sums: Pointer, b: int) -> tuple[float, float, float]:
    return sums[b], sums[_HESSIANS + b], sums[_ROWS + b]


@inline
def _order_categories(width: int, n_rows: int, sums: Pointer, bins: Pointer) -> int:
    """Order those with rows by their leaf values. Write their running sums after the others."""
    prior = PRIOR_ROWS * sums[_HESSIANS + width - 1] / n_rows
    ordered, keys, n_present = pointer(sums, _SUMS), pointer(sums, 2 * _SUMS), 0
    for run in range(0, _SUMS, N_BINS):
        for b in range(width - 1, 0, -1):
            sums[run + b] -= sums[run + b - 1]
    for b in range(width):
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
def _search_feature(
    feature: Ints,
    n_rows: int,
    sums: Pointer,
    work: Pointer,
    rules: Floats,
    bounds: _Bounds,
    record: Ints,
) -> None:
    """Categories are put in order, and missing is one of them. Numbers try it on both sides."""
    width, is_categorical, bins = feature[WIDTH], feature[IS_CATEGORICAL], pointer(work, N_BINS)
    totals, missing = _read(sums, width - 1), _read(sums, 0)
    has_missing = not is_categorical and (missing[0] != 0.0 or missing[1] + missing[2] != 0.0)
    span = (1, width)
    if is_categorical:
        span = (0, _order_categories(width, n_rows, sums, bins) - 1)
        sums = pointer(sums, _SUMS)
    for missing_left in range(2 if has_missing else 1):
        moved = missing if has_missing and not missing_left else (0.0, 0.0, 0.0)
        first, last = _find_cut(sums, span, moved, totals, rules, bounds, work, record)
        if first < 0:
            continue
        is_left_heavier = 2.0 * sums[_HESSIANS + first] >= totals[1]
        if is_categorical:
            note_categories(feature[POSITION], bins, span[1] + 1, first, is_left_heavier, record)
        else:
            # Bins with no rows here give equal cuts. The middle one leaves the widest margin.
            last = last if last + 1 == width else (first + last) // 2
            # If no row here lacks the value, one that lacks it later follows the heavier child.
            goes_left = missing_left > 0 if has_missing else is_left_heavier
            note_cut(feature[POSITION], last, goes_left, record)


@kernel
def _search(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    families: Ints3,
    n_rows: Ints2,
    allowed: Bytes2,
    bounds: Floats2,
    owned: Ints2,
    rules: Floats,
    store: Out[Ints2],
    float_scratch: Out[Floats2],
    int_scratch: Out[Ints2],
    records: Out[Ints3],
) -> None:
    sums, work = pointer(float_scratch[thread], 0), pointer(int_scratch[thread], 0)
    for b in range(N_BINS):  # Without row counts, these stay 0.
        sums[_ROWS + b] = 0.0
    n_groups = len(records)
    for task in shared_range(tickets, len(families) * n_groups, 1):
        index, group = task // n_groups, task % n_groups
        family = families[index]
        for j in range(len(owned) * group // n_groups, len(owned) * (group + 1) // n_groups):
            feature, offset, width = owned[j], owned[j, OFFSET], owned[j, WIDTH]
            for part in range(3):
                if family[KEPT, part] >= 0:
                    source = pointer(built[family[BUILT, part]], offset)
                    target = pointer(store[family[KEPT, part]], offset)
                    for b in range(width):
                        target[b] = source[b]
            has_parent = family[PARENT, 0] >= 0
            if has_parent:
                _subtract(built, store, family, offset, width)
            for side in range(2 if has_parent else 1):
                node, count = 2 * index + side, n_rows[index, side]
                if count < 2 * rules[LEAST_ROWS] or (
                    len(allowed) and not allowed[node, feature[POSITION]]
                ):
                    continue
                planes, row = (store, SIBLING) if side else (built, BUILT)
                _accumulate(planes, family[row], feature, work, sums)
                low, high = (bounds[node, 0], bounds[node, 1]) if len(bounds) else (-np.inf, np.inf)
                own = low, high, float(feature[DIRECTION])
                _search_feature(feature, count, sums, work, rules, own, records[group, node])
