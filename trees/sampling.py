"""Choosing the rows that train a round."""

import math

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats
from ..core.hashing import derive_key, uniforms
from ..objectives.base import Derivatives
from .partition import Sample
from .settings import BoostedTrees

#: Sizes are counted in buckets, 16 to a power of two, down from the largest.
_BUCKETS = 1024
_DROPPED_BITS = 48
#: No row's chance is below this share of `subsample`, so that no weight is huge.
_LEAST_SHARE = 0.2


class Sampler:
    """By gradient, a row's chance is in proportion to its gradients' size, up to 1.

    Its derivatives are divided by that chance, so that sums over the sample have no bias.
    """

    def __init__(self, settings: BoostedTrees, first_id: int, exchange: Exchange) -> None:
        self._settings, self._first_id, self._exchange = settings, first_id, exchange
        #: What the last draw multiplies each row's weight by, if it was by gradient.
        self.factors: Floats | None = None

    def draw(self, round_index: int, found: Derivatives) -> Sample:
        settings, chances = self._settings, np.empty(0)
        key = derive_key(settings.seed, "subsample", round_index)
        if settings.sampling == "gradient":
            chances = self._find_chances(found)
            self.factors = (uniforms(key, self._first_id, len(chances)) < chances) / chances
        return Sample(self._first_id, key, settings.subsample, chances)

    def reweigh(self, found: Derivatives) -> Derivatives:
        """Make up for the chances of the last draw, in place."""
        if self.factors is None:
            return found
        gradients, hessians = found.gradients, found.hessians
        gradients *= self.factors
        hessians *= self.factors
        peaks = [np.abs(own[: len(gradients)]).max(1, initial=0.0) for own in (gradients, hessians)]
        return Derivatives(gradients, hessians, self._exchange.max(np.stack(peaks, axis=1)))

    def _find_chances(self, found: Derivatives) -> Floats:
        share = self._settings.subsample
        sizes = sum(map(np.abs, found.gradients[1:]), np.abs(found.gradients[0]))
        top = int(np.float64(2 * math.fsum(found.peaks[:, 0])).view(np.int64)) >> _DROPPED_BITS
        buckets = np.minimum(top - (sizes.view(np.int64) >> _DROPPED_BITS), _BUCKETS - 1)
        counts = self._exchange.sum(np.bincount(buckets, minlength=_BUCKETS))
        bits = np.maximum(2 * (top - np.arange(_BUCKETS)) + 1, 1) << (_DROPPED_BITS - 1)
        counts, middles = counts[counts > 0], bits[counts > 0].view(np.float64)
        if not found.peaks[:, 0].any():
            return np.full(len(sizes), share)

        def find(of: Floats, threshold: float) -> Floats:
            return np.clip(of / threshold, _LEAST_SHARE * share, 1.0)

        low, high = middles[-1], middles[0] / share  # Bisect for the size that is always taken.
        for _ in range(20):
            middle = math.sqrt(low) * math.sqrt(high)
            is_too_many = math.fsum(counts * find(middles, middle)) > share * counts.sum()
            low, high = (middle, high) if is_too_many else (low, middle)
        return find(sizes, high)
