"""Exact sums of float64 values, which are therefore the same in any order and any grouping.

Every finite float64 is a whole multiple of 2**-1074. A sum is kept as that whole number, in limbs
of 32 bits, each stored in an int64 so that carries can wait:

    sum = 2**-1074 * (limb[0] + limb[1] * 2**32 + limb[2] * 2**64 + ...)

A value touches three neighbouring limbs. Only the window of limbs that the values have reached is
stored, usually four or five. Reading a sum rounds it once, to the nearest float64.
"""

import math
from typing import Self

import numpy as np

from ..core.cpu.intrinsics import float_to_bits, pointer, prefetch
from ..core.cpu.jit import Floats, Floats2, Indices, Ints, Ints2, Ints3, Out, inline, kernel
from ..core.tensors import allocate

_N_LIMBS = 66
_LIMB_MASK = (1 << 32) - 1
_MAGNITUDE_MASK = (1 << 63) - 1
#: A limb gains less than 2**32 from a value, so it is far from overflow after this many.
_VALUES_BETWEEN_CARRIES = 1 << 29


class ExactSums:
    """A matrix of exact sums, with `width` columns and a row per slot. It grows as needed."""

    def __init__(self, width: int) -> None:
        self._limbs = np.zeros((0, width, 0), np.int64)
        self._first_limb = 0
        self._uncarried = 0

    def add(self, n_slots: int, slots: Indices, values: Floats2) -> None:
        """Add `values[i]` to row `slots[i]`, which is below `n_slots`. Values must be finite."""
        self._reserve(n_slots, *_limb_window(values.reshape(-1)))
        if self._limbs.size:
            self._make_headroom(len(slots))
            _add_values(slots, values, self._first_limb, self._limbs)

    def merge(self, n_slots: int, slots: Indices, other: Self) -> None:
        """Add row `i` of `other` to row `slots[i]`."""
        n_limbs = other._limbs.shape[2]
        self._reserve(n_slots, other._first_limb, other._first_limb + n_limbs)
        self._make_headroom(other._uncarried)
        start = other._first_limb - self._first_limb
        _add_limbs(slots, other._limbs, start, self._limbs)

    def pack(self, slots: Ints) -> list[Ints]:
        """Return some rows as words, which `unpack` takes joined."""
        header = np.array([self._first_limb, self._uncarried, *self._limbs.shape[1:]])
        return [header, self._limbs.take(slots, axis=0).reshape(-1)]

    @classmethod
    def unpack(cls, words: Ints, n_slots: int) -> Self:
        """Return sums that can only be read or merged from."""
        sums = cls(0)
        sums._first_limb, sums._uncarried, *shape = words[:4].tolist()
        sums._limbs = words[4:].reshape(n_slots, *shape)
        return sums

    def round(self, n_slots: int) -> Floats2:
        """Return the first `n_slots` rows, each sum rounded to the nearest float64."""
        _, width, n_limbs = self._limbs.shape
        limbs = self._limbs[:n_slots].reshape(n_slots * width, n_limbs)
        return round_limbs(limbs, self._first_limb).reshape(n_slots, width)

    def may_overflow(self) -> bool:
        """Whether a sum could be beyond float64. A limb has 63 bits, of which 32 are its own."""
        return 32 * (self._first_limb + self._limbs.shape[2] + 1) - 1074 >= 1024

    def expand(self, n_slots: int) -> list[Floats2]:
        """Return terms whose exact total is the sums: the rounded sums, then what they left out."""
        slots = np.arange(n_slots, dtype=np.uint32)
        rest = type(self)(self._limbs.shape[1])
        rest.merge(n_slots, slots, self)
        terms = [rest.round(n_slots)]
        while np.isfinite(terms[-1]).all():
            rest.add(n_slots, slots, -terms[-1])
            term = rest.round(n_slots)
            if not term.any():
                break
            terms.append(term)
        return terms

    def _reserve(self, n_slots: int, first_limb: int, stop_limb: int) -> None:
        """Grow the matrix to hold this many rows and this range of limbs."""
        capacity, width, n_limbs = self._limbs.shape
        first, stop = self._first_limb, self._first_limb + n_limbs
        if first_limb < stop_limb:
            first = min(first, first_limb) if n_limbs else first_limb
            stop = max(stop, stop_limb) if n_limbs else stop_limb
        if n_slots <= capacity and stop - first == n_limbs:
            return
        rows = capacity if n_slots <= capacity else max(n_slots, 2 * capacity)
        # It starts on a cache line, which two scalar sums of four limbs fill.
        grown = allocate((rows, width, stop - first), "int64")
        if n_limbs:
            start = self._first_limb - first
            grown[:capacity, :, start : start + n_limbs] = self._limbs
        self._limbs, self._first_limb = grown, first

    def _make_headroom(self, n_values: int) -> None:
        """Propagate the carries if this many more values could overflow a limb."""
        if self._uncarried + n_values > _VALUES_BETWEEN_CARRIES:
            capacity, _, n_limbs = self._limbs.shape
            if n_limbs:  # The top limb's carry needs somewhere to go.
                self._reserve(capacity, self._first_limb, self._first_limb + n_limbs + 1)
            _carry(self._limbs)
            self._uncarried = 1
        self._uncarried += n_values


def sum_to_limbs(values: Floats) -> Ints:
    """Return the exact sum as limbs of a fixed window, which ranks can add up as integers.

    An infinite or NaN value counts as 2**1024 or more, so the sum rounds to infinity.
    """
    limbs = np.zeros((1, 1, _N_LIMBS + 1), np.int64)
    slots = np.zeros(min(len(values), 1 << 20), np.uint32)
    for start in range(0, len(values), 1 << 20):
        block = values[start : start + (1 << 20)]
        _add_values(slots[: len(block)], block.reshape(-1, 1), 0, limbs)
        _carry(limbs)
    return limbs.reshape(-1)


def round_limbs(limbs: Ints2, first_limb: int = 0) -> Floats:
    """Round each row of limbs to the nearest float64, ties to even."""
    out = np.empty(len(limbs))
    _round_rows(limbs, first_limb, np.empty(limbs.shape[1] + 2, np.int64), out)
    return out


@kernel
def _carry(limbs: Out[Ints3]) -> None:
    """Move the bits above each limb's lowest 32 into the next limb."""
    for slot in range(limbs.shape[0]):
        for column in range(limbs.shape[1]):
            cell = limbs[slot, column]
            for index in range(len(cell) - 1):
                cell[index + 1] += cell[index] >> 32
                cell[index] &= _LIMB_MASK


@inline
def _lowest_bit(bits: int) -> int:
    """The position, above 2**-1074, of the last bit of the significand of the float `bits`."""
    return max((bits >> 52) & 0x7FF, 1) - 1


@kernel
def _limb_window(values: Floats) -> tuple[int, int]:
    """Return the range of limbs that the values touch, which is empty if all are zero."""
    smallest, largest = _MAGNITUDE_MASK, 0
    for i in range(len(values)):
        magnitude = float_to_bits(values[i]) & _MAGNITUDE_MASK
        largest = max(largest, magnitude)
        smallest = min(smallest, magnitude if magnitude else _MAGNITUDE_MASK)
    if largest == 0:
        return 0, 0
    return _lowest_bit(smallest) >> 5, (_lowest_bit(largest) >> 5) + 3


@kernel
def _add_values(slots: Indices, values: Floats2, first_limb: int, limbs: Out[Ints3]) -> None:
    """Add each row of `values` to the limbs of its slot."""
    n_rows, width = values.shape
    n_limbs = limbs.shape[2]
    for i in range(n_rows):
        upcoming = np.int64(slots[min(i + 16, n_rows - 1)]) * width * n_limbs
        prefetch(limbs, upcoming)
        prefetch(limbs, upcoming + width * n_limbs - 1)
        row = pointer(limbs, np.int64(slots[i]) * width * n_limbs)
        for column in range(width):
            bits = float_to_bits(values[i, column])
            position = _lowest_bit(bits)
            sign = bits >> 63
            significand = (((bits & _MAGNITUDE_MASK) - (position << 52)) ^ sign) - sign
            shift = position & 31
            upper = significand >> (32 - shift)
            # A zero lies below the window. It adds nothing, wherever it is put.
            limb = pointer(row, column * n_limbs + max((position >> 5) - first_limb, 0))
            limb[0] += (significand << shift) & _LIMB_MASK
            limb[1] += upper & _LIMB_MASK
            limb[2] += upper >> 32


@kernel
def _add_limbs(slots: Indices, source: Ints3, start: int, limbs: Out[Ints3]) -> None:
    for i in range(len(slots)):
        for column in range(source.shape[1]):
            for index in range(source.shape[2]):
                limbs[slots[i], column, start + index] += source[i, column, index]


@inline
def _normalise(limbs: Ints, sign: int, digits: Ints) -> int:
    """Write `sign * limbs` as digits below 2**32, and return a negative carry if it is below 0."""
    carry = 0
    for index in range(len(digits)):
        if index < len(limbs):
            carry += sign * limbs[index]
        digits[index] = carry & _LIMB_MASK
        carry >>= 32
    return carry


@kernel
def _round_rows(limbs: Ints2, first_limb: int, digits: Out[Ints], out: Out[Floats]) -> None:
    """Write the nearest float64 to each row of limbs. `digits` is scratch space."""
    for row in range(len(limbs)):
        sign = 1
        if _normalise(limbs[row], 1, digits) < 0:
            sign = -1
            _normalise(limbs[row], -1, digits)
        # Gather the leading 62 bits, and set the last of them if any bit after it is set. The
        # conversion to 53 bits then rounds as the whole number would.
        leading, n_bits, exponent = 0, 0, 0
        for index in range(len(digits) - 1, -1, -1):
            taken = min(32, 62 - n_bits)
            dropped = 32 - taken
            leading = (leading << taken) | (digits[index] >> dropped)
            if digits[index] & ((1 << dropped) - 1):
                leading |= 1
            if taken:
                exponent = 32 * (first_limb + index) + dropped - 1074
            n_bits = n_bits + taken if n_bits else math.frexp(float(leading))[1]
        out[row] = sign * math.ldexp(float(leading), exponent)
