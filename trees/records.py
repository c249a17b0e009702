"""A candidate split as a record of int64, and how the searches fill one.

It has the bits of its gain (0 for none), its feature, its last bin on the left, the bits of the
mean of its children's steps, and a mask of 256 bits with the bins that go left. Ties go to the
lowest feature, then to missing values on the right, then to the lowest cut.
"""

import numpy as np

from ..core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits
from ..core.cpu.jit import Bytes2, Ints, Ints2, Ints3, Out, inline, kernel
from .binning import N_BINS

GAIN, FEATURE, LAST_BIN, MIDDLE, MASK = range(5)
RECORD_WORDS = MASK + N_BINS // 64

#: A gain below this share of the node's own score is rounding error.
_NOISE = 2.0**-40
#: A category is ordered as if it had this many more rows with a gradient of 0. That keeps
#: rare ones away from the ends of the order, where they would be cut off and overfitted.
PRIOR_ROWS = 50.0


def best_of(candidates: Ints3) -> Ints2:
    """Return the best of (rivals, nodes, record) for each node. The first rival wins a tie."""
    if len(candidates) == 1:
        return np.asarray(candidates[0])
    best = np.empty(candidates.shape[1:], np.int64)
    _pick_best(candidates, best)
    return best


@kernel
def _pick_best(candidates: Ints3, best: Out[Ints2]) -> None:
    for node in range(len(best)):
        winner = 0
        for rival in range(len(candidates)):
            if candidates[rival, node, GAIN] > candidates[winner, node, GAIN]:
                winner = rival
        for word in range(RECORD_WORDS):
            best[node, word] = candidates[winner, node, word]


def unpack_masks(records: Ints2, nodes: Ints) -> Bytes2:
    """Return 1 or 0 for each of the nodes and each bin: whether the bin goes left."""
    masks = np.asarray(records[nodes, MASK:], "<i8", order="C").view(np.uint8)
    return np.unpackbits(masks, axis=1, bitorder="little")


@inline
def note_gain(gain: float, own_score: float, least_gain: float, record: Ints) -> bool:
    """If this makes a better split than the record's, note it and return True."""
    if gain > max(least_gain, abs(own_score) * _NOISE, bits_to_float(record[GAIN])):
        record[GAIN] = float_to_bits(gain)
        return True
    return False


@inline
def note_cut(feature: int, last: int, missing_left: bool, record: Ints) -> None:
    record[FEATURE], record[LAST_BIN] = feature, last
    for word in range(N_BINS // 64):
        n_bits = min(max(last + 1 - 64 * word, 0), 64)
        record[MASK + word] = -1 if n_bits == 64 else ~(-1 << n_bits)
    if not missing_left:
        record[MASK] &= ~1


@inline
def note_categories(
    feature: int, bins: Pointer, n_present: int, last: int, is_left_heavier: bool, record: Ints
) -> None:
    """`bins` up to `last` go left. Categories with no rows here follow the heavier child."""
    record[FEATURE], record[LAST_BIN] = feature, 0
    for word in range(N_BINS // 64):
        record[MASK + word] = -1 if is_left_heavier else 0
    for i in range(n_present):
        if (i <= last) != is_left_heavier:
            record[MASK + (bins[i] >> 6)] ^= 1 << (bins[i] & 63)


@inline
def insert_category(
    key: float, category: int, n_present: int, keys: Pointer, bins: Pointer
) -> None:
    place = n_present
    while place and keys[place - 1] > key:
        keys[place], bins[place] = keys[place - 1], bins[place - 1]
        place -= 1
    keys[place], bins[place] = key, category
