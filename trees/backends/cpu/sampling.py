"""Choosing the rows that train a round."""

import math
from typing import NamedTuple

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import pointer, shared_range
from ....core.cpu.jit import Floats, Indices, Ints, Out, Shorts2, kernel
from ....core.hashing import uniform, uniforms
from ....objectives.base import Derivatives
from ...settings import BoostedTrees

#: Gradients' magnitudes are counted in buckets, 16 to a power of two, down from the largest.
_BUCKETS = 1024
_DROPPED_BITS = 48
#: No row's chance is below this share of `subsample`, so that no weight is huge.
_MIN_SHARE = 0.2


class RowSample(NamedTuple):
    """The rows whose draw, a hash of `key` and their id, is below their chance."""

    first_id: int
    key: int
    chance: float
    #: A chance for each row, or else empty.
    chances: Floats


ALL_ROWS = RowSample(0, 0, 1.0, np.empty(0))


class RowSampler:
    """Draws each round's rows, uniformly or by gradient.

    By gradient, a row's chance is in proportion to its gradients' magnitude, up to 1. Its
    derivatives are divided by that chance, so that sums over the sample have no bias.
    """

    def __init__(self, settings: BoostedTrees, first_id: int, exchange: Exchange) -> None:
        self._settings, self._first_id, self._exchange = settings, first_id, exchange
        #: What the last draw multiplies each row's weight by, if it was by gradient.
        self.weight_factors: Floats | None = None

    def draw(self, key: int, derivatives: Derivatives) -> RowSample:
        settings, chances = self._settings, np.empty(0)
        if settings.sampling == "gradient":
            chances = self._find_chances(derivatives)
            self.weight_factors = (uniforms(key, self._first_id, len(chances)) < chances) / chances
        return RowSample(self._first_id, key, settings.subsample, chances)

    def reweight(self, derivatives: Derivatives) -> Derivatives:
        """Multiply the derivatives by `weight_factors`, in place. Return them with new peaks."""
        if self.weight_factors is None:
            return derivatives
        gradients, hessians = derivatives.gradients, derivatives.hessians
        gradients *= self.weight_factors
        hessians *= self.weight_factors
        parts = gradients, hessians[: len(gradients)]
        peaks = [np.abs(part).max(1, initial=0.0) for part in parts]
        return Derivatives(gradients, hessians, self._exchange.max(np.stack(peaks, axis=1)))

    def _find_chances(self, derivatives: Derivatives) -> Floats:
        """Return each row's chance, such that a share `subsample` of all rows is expected."""
        share, gradients, peaks = self._settings.subsample, derivatives.gradients, derivatives.peaks
        row_magnitudes = sum(map(np.abs, gradients[1:]), np.abs(gradients[0]))
        top = int(np.float64(2 * math.fsum(peaks[:, 0])).view(np.int64)) >> _DROPPED_BITS
        buckets = np.minimum(top - (row_magnitudes.view(np.int64) >> _DROPPED_BITS), _BUCKETS - 1)
        counts = self._exchange.sum(np.bincount(buckets, minlength=_BUCKETS))
        bits = np.maximum(2 * (top - np.arange(_BUCKETS)) + 1, 1) << (_DROPPED_BITS - 1)
        counts, middles = counts[counts > 0], bits[counts > 0].view(np.float64)
        if not peaks[:, 0].any():
            return np.full(len(row_magnitudes), share)

        def chances_at(magnitudes: Floats, threshold: float) -> Floats:
            return np.clip(magnitudes / threshold, _MIN_SHARE * share, 1.0)

        low, high = middles[-1], middles[0] / share  # Bisect for the magnitude always taken.
        for _ in range(20):
            middle = math.sqrt(low) * math.sqrt(high)
            is_too_many = math.fsum(counts * chances_at(middles, middle)) > share * counts.sum()
            low, high = (middle, high) if is_too_many else (low, middle)
        return chances_at(row_magnitudes, high)


@kernel
def fill_root(
    thread: int,
    tickets: Out[Ints],
    n_rows: int,
    first_id: int,
    key: int,
    chance: float,
    chances: Floats,
    inside: bool,
    order: Out[Shorts2],
    ends: Out[Indices],
) -> None:
    """List each chunk's rows that are inside the `RowSample`, or those that are outside it."""
    n_chunks, chunk_rows = order.shape
    for chunk in shared_range(tickets, n_chunks, 1):
        first = chunk * chunk_rows
        rows, size = pointer(order, first), min(chunk_rows, n_rows - first)
        if chance >= 1.0:
            for i in range(size):
                rows[i] = i
            ends[chunk] = size
        else:
            count = 0
            for i in range(size):
                draw = uniform(key, first_id + first + i)
                rows[count] = i
                count += (draw < (chances[first + i] if len(chances) else chance)) == inside
            ends[chunk] = count
