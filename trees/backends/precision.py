"""How finely gradients are rounded. Every backend decides that here, so unlike ranks agree."""

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.intrinsics import bits_to_float, float_to_bits
from ...core.cpu.jit import Floats, Floats2, Ints, inline, kernel
from ...core.hashing import derive_key
from .base import Scale

PACKED_BITS = 15
#: The lightest rows would be left with fewer than five bits by weights that span more than this.
_WIDEST_PACKED_WEIGHTS = 1000.0
#: Packing is too coarse if this share of the rows have gradients within 8 steps of each other.
_CROWDED_SHARE = 0.1


class Precision:
    """Chooses between packed and precise sums, and their scales. `n_rows` is that of all ranks."""

    def __init__(self, n_rows: int, weights: Floats | None, exchange: Exchange) -> None:
        self._n_rows, self._exchange = n_rows, exchange
        self.may_pack, self.precise_bits = True, min(50, 62 - n_rows.bit_length())
        if weights is not None:
            extremes = np.array([weights.max(initial=0.0), -weights.min(initial=np.inf)])
            heaviest, negated_lightest = exchange.max(extremes)
            self.may_pack = heaviest <= _WIDEST_PACKED_WEIGHTS * -negated_lightest

    def fit_scale(self, peaks: Floats2, *, is_packed: bool) -> Scale:
        """Return the scale for outputs with these `Derivatives.peaks`."""
        return Scale(*find_scale(peaks, PACKED_BITS if is_packed else self.precise_bits))

    def is_too_coarse(self, counts: Ints) -> bool:
        """`is_crowded`, by each rank's counts."""
        return is_crowded(self._exchange.sum(counts), self._n_rows)


def derive_rounding_key(seed: int, round_index: int, output: int, *depth: int) -> int:
    """Return the key of the noise with which a tree's gradients are rounded."""
    return derive_key(seed, "rounding", round_index, output, *depth)


@inline
def _find_factor(peak: float, bits: int) -> float:
    exponent = (float_to_bits(peak) >> 52) - 1022 if peak else 0
    return float(bits_to_float(min(bits - exponent, 500) + 1023 << 52))


@kernel
def find_scale(peaks: Floats2, bits: int) -> tuple[float, float]:
    """Return the powers of two that take the largest gradient and hessian to just below 2**bits."""
    gradient, hessian = 0.0, 0.0
    for k in range(len(peaks)):
        gradient, hessian = max(gradient, peaks[k, 0]), max(hessian, peaks[k, 1])
    return _find_factor(gradient, bits), _find_factor(hessian, bits)


@kernel
def is_crowded(counts: Ints, n_rows: int) -> bool:
    """Whether many gradients were packed to nearly one value, by their counts in buckets.

    That value need not be 0: an outlier also drags the starting score away from all other rows.
    """
    most = 0
    for bucket in range(len(counts)):  # The last is next to the first.
        most = max(most, counts[bucket - 1] + counts[bucket])
    return most > _CROWDED_SHARE * n_rows
