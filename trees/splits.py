"""Finding each node's best split among the features that this rank owns.

A candidate is a record of int64: the bits of its gain (0 for none), its feature, its last bin on
the left, and a mask of 256 bits with the bins that go left. Ties go to the lowest feature, then to
missing values on the right, then to the lowest cut.
"""

import numpy as np

from ..core.intrinsics import Pointer, bits_to_float, float_to_bits, pointer, shared_range
from ..core.jit import Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ..core.threads import ThreadPool
from .binning import N_BINS, Bins
from .histograms import Layout
from .partition import make_room
from .quantize import Scale
from .settings import BoostedTrees

GAIN, FEATURE, LAST_BIN, MASK = range(4)
RECORD_WORDS = MASK + N_BINS // 64

# The columns of a family: a parent, the child whose histogram was built, and its sibling. Each
# entry is a plane, or -1. A second plane holds hessians; a histogram without one is packed.
#   BUILT: in the flushed sums.  KEPT: where to store a copy of it.
#   PARENT: in the store.        SIBLING: in the store, overwriting the parent.
BUILT, KEPT, PARENT, SIBLING = 0, 2, 4, 6
FAMILY_WORDS = 8

_L1, _L2, _LEAST_HESSIAN, _LEAST_GAIN = range(4)
#: A gain below this share of the node's own score is rounding error.
_NOISE = 2.0**-40
#: A category is ordered as if it had this many more rows with a gradient of 0. That keeps
#: rare ones away from the ends of the order, where they would be cut off and overfitted.
_PRIOR_ROWS = 50.0
_TASK_FEATURES = 16


def best_of(candidates: Ints3) -> Ints2:
    """Return the best of (rivals, nodes, record) for each node. The first rival wins a tie."""
    if len(candidates) == 1:
        return np.asarray(candidates[0])
    winners = candidates[:, :, GAIN].argmax(axis=0)
    best: Ints2 = candidates[winners, np.arange(candidates.shape[1])]
    return best


class SplitFinder:
    """Holds the summed histograms of the nodes that may yet be split, and searches them."""

    def __init__(self, bins: Bins, settings: BoostedTrees, rank: int, pool: ThreadPool) -> None:
        self._bins, self._settings, self._rank, self._pool = bins, settings, rank, pool
        self._store = np.empty((0, 0), np.int64)
        self._floats = np.empty((pool.threads, 5 * N_BINS))
        self._ints = np.empty((pool.threads, 2 * N_BINS), np.int64)

    def use(self, layout: Layout, scale: Scale) -> None:
        """Prepare for a tree. All planes become free."""
        first, stop = layout.bounds[self._rank : self._rank + 2]
        features, offsets = layout.features[first:stop], layout.offsets[first : stop + 1]
        columns = features, offsets[:-1] - offsets[0], np.diff(offsets)
        self._owned = np.stack([*columns, self._bins.is_categorical[features]], axis=1)
        if offsets[-1] - offsets[0] > self._store.shape[1]:
            self._store = np.empty((len(self._store), offsets[-1] - offsets[0]), np.int64)
        self._free = list(range(len(self._store)))[::-1]
        # The search works in the integers' own units, so the settings are scaled instead.
        settings = self._settings
        rules = (
            settings.l1 * scale.gradient,
            settings.l2 * scale.hessian,
            max(settings.min_child_weight * scale.hessian, 1.0),
            settings.min_split_gain * scale.gradient / scale.hessian * scale.gradient,
        )
        self._rules = np.minimum(rules, 1e100)

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            before = len(self._store)
            self._store = make_room(self._store, before + count - len(self._free))
            self._free[:0] = range(len(self._store) - 1, before - 1, -1)
        return [self._free.pop() for _ in range(count)]

    def release(self, planes: Ints) -> None:
        """Free planes. Entries of -1 are passed over."""
        self._free += planes[planes >= 0].tolist()

    def search(self, built: Ints2, families: Ints2, n_rows: Ints2) -> Ints2:
        """Derive each sibling, and return records for the built child and the sibling in turn.

        `n_rows` is (families, 2): the global row counts of those two.
        """
        n_groups = max(1, -(-len(self._owned) // _TASK_FEATURES))
        records = np.zeros((n_groups, 2 * len(families), RECORD_WORDS), np.int64)
        self._pool.run(
            _search,
            *(built, families, n_rows, self._owned, self._rules),
            *(self._store, self._floats, self._ints, records),
        )
        return best_of(records)


@inline
def _subtract(built: Ints2, store: Ints2, family: Ints, offset: int, width: int) -> None:
    """Turn a parent's histogram of one feature into the sibling's."""
    child = pointer(built[family[BUILT]], offset)
    parent = pointer(store[family[PARENT]], offset)
    if family[PARENT + 1] < 0:
        for b in range(width):
            parent[b] -= child[b]
        return
    hessians = pointer(store[family[PARENT + 1]], offset)
    is_packed = family[BUILT + 1] < 0
    child_hessians = child if is_packed else pointer(built[family[BUILT + 1]], offset)
    for b in range(width):
        parent[b] -= child[b] >> 32 if is_packed else child[b]
        hessians[b] -= child[b] & 0xFFFFFFFF if is_packed else child_hessians[b]
        if family[SIBLING + 1] < 0:
            parent[b] = (parent[b] << 32) + hessians[b]


@inline
def _accumulate(
    first: Pointer, second: Pointer, is_packed: bool, width: int, work: Pointer, sums: Pointer
) -> None:
    """Write the running sums of gradients to `sums`, and those of hessians 256 places on."""
    running, running_hessian = 0, 0
    if is_packed:
        for b in range(width):
            running += first[b]
            work[b] = running
        for b in range(width):
            sums[b], sums[N_BINS + b] = np.int32(work[b] >> 32), np.int32(work[b])
    else:
        for b in range(width):
            running, running_hessian = running + first[b], running_hessian + second[b]
            sums[b], sums[N_BINS + b] = running, running_hessian


@inline
def _shrink(gradient: float, l1: float) -> float:
    size = abs(gradient) - l1
    return size if size > 0.0 else 0.0


@inline
def _score_cuts(
    sums: Pointer,
    start: int,
    stop: int,
    moved: tuple[float, float],
    totals: tuple[float, float],
    penalties: tuple[float, float, float],
    scores: Pointer,
) -> int:
    """Score the cuts after `start` to `stop`, with the sums `moved` taken from the left side.

    Returns the bits of the best score, or 0. Comparing bits lets the maximum vectorise.
    """
    l1, l2, least_hessian = penalties
    best = 0
    for b in range(start, stop):
        left_gradient, left_hessian = sums[b] - moved[0], sums[N_BINS + b] - moved[1]
        right_hessian = totals[1] - left_hessian
        left, right = _shrink(left_gradient, l1), _shrink(totals[0] - left_gradient, l1)
        left_weight, right_weight = left_hessian + l2, right_hessian + l2
        score = left * left * right_weight + right * right * left_weight
        bits = float_to_bits(score / (left_weight * right_weight))
        bits = bits if (left_hessian >= least_hessian) & (right_hessian >= least_hessian) else 0
        scores[b] = bits
        best = max(best, bits)
    return best


@inline
def _improves(best: int, totals: tuple[float, float], rules: Floats, record: Ints) -> bool:
    """If the children's score `best` makes a better split than the record's, note its gain."""
    own = _shrink(totals[0], rules[_L1]) ** 2 / (totals[1] + rules[_L2])
    gain = bits_to_float(best) - own
    if gain > max(rules[_LEAST_GAIN], own * _NOISE, bits_to_float(record[GAIN])):
        record[GAIN] = float_to_bits(gain)
        return True
    return False


@inline
def _locate(scores: Pointer, start: int, best: int) -> int:
    while scores[start] != best:
        start += 1
    return start


@inline
def _search_numbers(
    feature: int, width: int, sums: Pointer, scores: Pointer, rules: Floats, record: Ints
) -> None:
    totals, missing = (sums[width - 1], sums[N_BINS + width - 1]), (sums[0], sums[N_BINS])
    penalties = rules[_L1], rules[_L2], rules[_LEAST_HESSIAN]
    has_missing = missing[0] != 0.0 or missing[1] != 0.0
    for missing_left in range(2 if has_missing else 1):
        moved = (0.0, 0.0) if missing_left else missing
        best = _score_cuts(sums, 1, width, moved, totals, penalties, scores)
        if _improves(best, totals, rules, record):
            # Bins with no rows here give equal cuts. The middle one leaves the widest margin.
            first = last = _locate(scores, 1, best)
            while last + 1 < width and sums[last + 1] == sums[first] and scores[last + 1] == best:
                last += 1
            last = last if last + 1 == width else (first + last) // 2
            record[FEATURE], record[LAST_BIN] = feature, last
            for word in range(N_BINS // 64):
                n_bits = min(max(last + 1 - 64 * word, 0), 64)
                record[MASK + word] = -1 if n_bits == 64 else ~(-1 << n_bits)
            # If no row here lacks the value, one that lacks it later follows the heavier child.
            if not (missing_left if has_missing else 2.0 * sums[N_BINS + last] >= totals[1]):
                record[MASK] &= ~1


@inline
def _search_categories(
    feature: int, width: int, n_rows: int, sums: Pointer, work: Pointer, rules: Floats, record: Ints
) -> None:
    """Order the categories by their leaf values, and cut that order. Missing is one of them."""
    totals = sums[width - 1], sums[N_BINS + width - 1]
    prior = _PRIOR_ROWS * totals[1] / n_rows
    ordered, keys, bins = (
        pointer(sums, 2 * N_BINS),
        pointer(sums, 4 * N_BINS),
        pointer(work, N_BINS),
    )
    for b in range(width - 1, 0, -1):
        sums[b], sums[N_BINS + b] = sums[b] - sums[b - 1], sums[N_BINS + b] - sums[N_BINS + b - 1]
    n_present = 0
    for b in range(width):
        if sums[N_BINS + b] > 0.0:
            key, place = sums[b] / (sums[N_BINS + b] + prior), n_present
            while place and keys[place - 1] > key:
                keys[place], bins[place] = keys[place - 1], bins[place - 1]
                place -= 1
            keys[place], bins[place] = key, b
            n_present += 1
    gradient, hessian = 0.0, 0.0
    for i in range(n_present):
        gradient, hessian = gradient + sums[bins[i]], hessian + sums[N_BINS + bins[i]]
        ordered[i], ordered[N_BINS + i] = gradient, hessian
    penalties = rules[_L1], rules[_L2], rules[_LEAST_HESSIAN]
    best = _score_cuts(ordered, 0, n_present - 1, (0.0, 0.0), totals, penalties, work)
    if _improves(best, totals, rules, record):
        last = _locate(work, 0, best)
        record[FEATURE], record[LAST_BIN] = feature, 0
        # Categories with no rows here follow the heavier child.
        is_left_heavier = 2.0 * ordered[N_BINS + last] >= totals[1]
        for word in range(N_BINS // 64):
            record[MASK + word] = -1 if is_left_heavier else 0
        for i in range(n_present):
            if (i <= last) != is_left_heavier:
                record[MASK + (bins[i] >> 6)] ^= 1 << (bins[i] & 63)


@kernel
def _search(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    families: Ints2,
    n_rows: Ints2,
    owned: Ints2,
    rules: Floats,
    store: Out[Ints2],
    float_scratch: Out[Floats2],
    int_scratch: Out[Ints2],
    records: Out[Ints3],
) -> None:
    sums, work = pointer(float_scratch[thread], 0), pointer(int_scratch[thread], 0)
    n_groups = len(records)
    for task in shared_range(tickets, len(families) * n_groups, 1):
        index, group = task // n_groups, task % n_groups
        family = families[index]
        for j in range(len(owned) * group // n_groups, len(owned) * (group + 1) // n_groups):
            feature, offset, width = owned[j, 0], owned[j, 1], owned[j, 2]
            for part in range(2):
                if family[KEPT + part] >= 0:
                    source = pointer(built[family[BUILT + part]], offset)
                    target = pointer(store[family[KEPT + part]], offset)
                    for b in range(width):
                        target[b] = source[b]
            has_parent = family[PARENT] >= 0
            if has_parent:
                _subtract(built, store, family, offset, width)
            for side in range(2 if has_parent else 1):
                if n_rows[index, side] < 2:
                    continue
                planes, column = (store, SIBLING) if side else (built, BUILT)
                first = pointer(planes[family[column]], offset)
                second = pointer(planes[max(family[column + 1], 0)], offset)
                _accumulate(first, second, family[column + 1] < 0, width, work, sums)
                record = records[group, 2 * index + side]
                if owned[j, 3]:
                    count = n_rows[index, side]
                    _search_categories(feature, width, count, sums, work, rules, record)
                else:
                    _search_numbers(feature, width, sums, work, rules, record)
