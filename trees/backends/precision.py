"""How finely gradients are rounded. Every backend decides that here, so unlike ranks agree."""

import math

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Floats, Floats2, Ints
from .base import Scale

_PACKED_BITS = 15
#: The lightest rows would be left with fewer than five bits by weights that span more than this.
_WIDEST_PACKED_WEIGHTS = 1000.0
#: Packing is too coarse if this share of the rows have gradients within 8 steps of each other.
_CROWDED_SHARE = 0.1


class Precision:
    """Chooses between packed and wide sums, and their scales. `n_rows` is that of all ranks."""

    def __init__(self, n_rows: int, weights: Floats | None, exchange: Exchange) -> None:
        self._n_rows, self._exchange = n_rows, exchange
        self.may_pack = True
        if weights is not None:
            extremes = np.array([weights.max(initial=0.0), -weights.min(initial=np.inf)])
            heaviest, negated_lightest = exchange.max(extremes)
            self.may_pack = heaviest <= _WIDEST_PACKED_WEIGHTS * -negated_lightest

    def fit_scale(self, peaks: Floats2, *, is_packed: bool) -> Scale:
        """Return the scale that takes the largest gradient and hessian to just below 2**bits."""
        bits = _PACKED_BITS if is_packed else min(50, 62 - self._n_rows.bit_length())
        gradient, hessian = (peaks[0] if len(peaks) == 1 else peaks.max(axis=0)).tolist()
        exponents = bits - math.frexp(gradient)[1], bits - math.frexp(hessian)[1]
        return Scale(2.0 ** min(exponents[0], 500), 2.0 ** min(exponents[1], 500))

    def is_too_coarse(self, counts: Ints) -> bool:
        """Whether many gradients were packed to nearly one value, by each rank's counts of them.

        That value need not be 0: an outlier also drags the starting score away from all other rows.
        """
        total = self._exchange.sum(counts)
        most = max((total[1:] + total[:-1]).max(), total[0] + total[-1])
        return bool(most > _CROWDED_SHARE * self._n_rows)
