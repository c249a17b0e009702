"""Finding the best splits for leaves that hold a value for each output.

A histogram has a wide plane for each gradient, each entry of the hessian, and perhaps the rows. A
node's score is `G . w`, where `w` solves `(H + l2) w = G`.
"""

import math

import numpy as np

from ..core.cpu.intrinsics import Pointer, pointer, shared_range
from ..core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from .binning import N_BINS
from .finder import (
    IS_CATEGORICAL,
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
from .records import PRIOR_ROWS, best_of, insert_category, note_categories, note_cut, note_gain
from .store import KEPT, SIBLING

_TASK_FEATURES = 4
#: A pivot below this share of its diagonal entry is rounding error: softmax's hessian is singular.
_LEAST_PIVOT = 1e-9


class VectorFinder(Finder):
    def search(
        self, built: Ints2, store: Ints2, places: Ints3, n_rows: Ints2, limits: NodeLimits
    ) -> Ints2:
        n_planes, n_outputs = len(built) // len(places), self._plan.tree_width
        records, threads = self._make_records(len(places), _TASK_FEATURES), self._pool.threads
        floats = np.empty((threads, (N_BINS + 4) * n_planes + N_BINS))
        self._pool.run(
            _search,
            *(built, places, n_rows, limits.allowed, self._owned, self._rules),
            *(n_outputs, len(self._words.values), n_planes),
            *(store, floats, np.empty((threads, N_BINS), np.int64), records),
        )
        return best_of(records)


def solve_steps(sums: Floats2, n_outputs: int, l2: float) -> Floats2:
    """Return `w` for each row of gradients and hessians."""
    steps = np.empty((len(sums), n_outputs))
    _solve(np.ascontiguousarray(sums), l2, np.empty(sums.shape[1]), steps)
    return steps


@inline
def _factor(sums: Pointer, n_outputs: int, n_sums: int, l2: float, work: Pointer) -> float:
    """Return the score. `work` gets `H + l2 = L D L'` as `inv(L) G`, `inv(D)` and `L`."""
    inverses, lower = pointer(work, n_outputs), pointer(work, 2 * n_outputs)
    score, is_full = 0.0, n_sums > 2 * n_outputs
    for k in range(n_outputs):
        rest, pivot = sums[k], sums[n_outputs + k] + l2
        if is_full:
            row, given = pointer(lower, k * (k - 1) // 2), pointer(sums, 2 * n_outputs)
            for j in range(k):
                entry, other = given[k * (k - 1) // 2 + j], pointer(lower, j * (j - 1) // 2)
                for m in range(j):
                    entry -= row[m] * other[m]
                row[j] = entry
            for j in range(k):
                ratio = row[j] * inverses[j]
                rest, pivot, row[j] = rest - ratio * work[j], pivot - ratio * row[j], ratio
        is_sound = pivot > _LEAST_PIVOT * (sums[n_outputs + k] + l2)
        work[k], inverses[k] = rest, 1.0 / pivot if is_sound else 0.0
        score += rest * rest * inverses[k]
    return score


@kernel
def _solve(sums: Floats2, l2: float, work: Out[Floats], steps: Out[Floats2]) -> None:
    n_outputs, n_sums = steps.shape[1], sums.shape[1]
    for node in range(len(sums)):
        _factor(pointer(sums[node], 0), n_outputs, n_sums, l2, pointer(work, 0))
        for k in range(n_outputs - 1, -1, -1):
            step = work[k] * work[n_outputs + k]
            for j in range(k + 1, n_outputs if n_sums > 2 * n_outputs else 0):
                step -= work[2 * n_outputs + j * (j - 1) // 2 + k] * steps[node, j]
            steps[node, k] = step


@inline
def _trace(sums: Pointer, n_outputs: int) -> float:
    total = 0.0
    for k in range(n_outputs):
        total += sums[n_outputs + k]
    return total


@inline
def _is_heavy_enough(sums: Pointer, sizes: tuple[int, int, int], rules: Floats) -> bool:
    n_outputs, n_sums, n_planes = sizes
    square = 0.0
    for c in range(n_outputs, n_sums):  # An entry off the diagonal stands for two.
        square += sums[c] * sums[c] * (1.0 if c < 2 * n_outputs else 2.0)
    has_rows = n_planes == n_sums or sums[n_sums] >= rules[LEAST_ROWS]
    return bool(has_rows and math.sqrt(square) >= rules[LEAST_HESSIAN])


@inline
def _is_empty(sums: Pointer, n_planes: int) -> bool:
    size = 0.0
    for c in range(n_planes):
        size += abs(sums[c])
    return size == 0.0


@inline
def _scan(
    bins: Pointer,
    n_bins: int,
    skips_first: bool,
    sizes: tuple[int, int, int],
    rules: Floats,
    cells: Pointer,
) -> tuple[float, int, bool]:
    """Move the bins to the left in turn. Return the best score, its place, and the heavier side."""
    n_outputs, n_sums, n_planes = sizes
    totals, left = pointer(cells, N_BINS * n_planes), pointer(cells, (N_BINS + 1) * n_planes)
    right, work = pointer(left, n_planes), pointer(left, 2 * n_planes)
    best, best_place, is_left_heavier = 0.0, 0, False
    for c in range(n_planes):
        left[c] = 0.0
    for place in range(n_bins):
        for c in range(n_planes):
            left[c] += cells[bins[place] * n_planes + c]
            right[c] = totals[c] - left[c]
        if place == 0 and skips_first:
            continue
        if _is_heavy_enough(left, sizes, rules) and _is_heavy_enough(right, sizes, rules):
            score = 0.0
            for side in range(2):
                score += _factor(pointer(left, side * n_planes), n_outputs, n_sums, rules[L2], work)
            if score > best:
                best, best_place = score, place
                is_left_heavier = _trace(left, n_outputs) >= _trace(right, n_outputs)
    return best, best_place, is_left_heavier


@inline
def _search_feature(
    feature: Ints,
    n_rows: int,
    sizes: tuple[int, int, int],
    rules: Floats,
    cells: Pointer,
    bins: Pointer,
    record: Ints,
) -> None:
    """Try each order of the bins: missing values last and first, or categories by each output."""
    n_outputs, n_sums, n_planes = sizes
    totals, keys = pointer(cells, N_BINS * n_planes), pointer(cells, (N_BINS + 4) * n_planes)
    own = _factor(totals, n_outputs, n_sums, rules[L2], pointer(totals, n_planes))
    is_categorical, has_missing = feature[IS_CATEGORICAL], not _is_empty(cells, n_planes)
    for order in range(n_outputs if is_categorical else 1 + has_missing):
        n_bins, prior = 0, PRIOR_ROWS * totals[n_outputs + order] / n_rows + 1.0
        for b in range(0 if is_categorical or order else 1, feature[WIDTH]):
            cell = pointer(cells, b * n_planes)
            if not _is_empty(cell, n_planes):
                key = cell[order] / (cell[n_outputs + order] + prior) if is_categorical else 0.0
                insert_category(key, b, n_bins, keys, bins)
                n_bins += 1
        # Missing values alone on the left mirror a split of the first order.
        skips_first = order > 0 and not is_categorical
        best, place, is_left_heavier = _scan(bins, n_bins, skips_first, sizes, rules, cells)
        if not note_gain(best - own, own, rules[LEAST_GAIN], record):
            continue
        if is_categorical:
            note_categories(feature[POSITION], bins, n_bins, place, is_left_heavier, record)
        elif place + 1 == n_bins:  # All the values go left, and the missing ones right.
            note_cut(feature[POSITION], feature[WIDTH] - 1, False, record)
        else:  # Of the cuts between two bins with rows, the middle one leaves the widest margin.
            last = (bins[place] + bins[place + 1] - 1) // 2
            note_cut(feature[POSITION], last, order > 0 if has_missing else is_left_heavier, record)


@kernel
def _search(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    places: Ints3,
    n_rows: Ints2,
    allowed: Bytes2,
    owned: Ints2,
    rules: Floats,
    n_outputs: int,
    n_sums: int,
    n_planes: int,
    store: Out[Ints2],
    float_scratch: Out[Floats2],
    int_scratch: Out[Ints2],
    records: Out[Ints3],
) -> None:
    cells, bins = pointer(float_scratch[thread], 0), pointer(int_scratch[thread], 0)
    n_groups, sizes = len(records), (n_outputs, n_sums, n_planes)
    for task in shared_range(tickets, len(places) * n_groups, 1):
        index, group = task // n_groups, task % n_groups
        for j in range(len(owned) * group // n_groups, len(owned) * (group + 1) // n_groups):
            offset, width = owned[j, OFFSET], owned[j, WIDTH]
            for side in range(2 if places[index, SIBLING, 0] >= 0 else 1):
                for c in range(n_planes):
                    source = pointer(built[index * n_planes + c], offset)
                    plane, total = places[index, SIBLING if side else KEPT, c], 0
                    for b in range(width):
                        value = store[plane, offset + b] - source[b] if side else source[b]
                        if plane >= 0:
                            store[plane, offset + b] = value
                        cells[b * n_planes + c], total = value, total + value
                    cells[N_BINS * n_planes + c] = total
                node, count = 2 * index + side, n_rows[index, side]
                if count > 1 and (len(allowed) == 0 or allowed[node, owned[j, POSITION]]):
                    _search_feature(
                        owned[j], count, sizes, rules, cells, bins, records[group, node]
                    )
