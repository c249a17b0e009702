"""Gradients and hessians as integers, whose sums are the same in any order.

Packed: both are rounded stochastically to at most 2**15 in size, and share an int64:

    word = gradient * 2**32 + hessian

One addition then sums both, and neither half can overflow in `PACKED_ROWS` rows.

Wide: each is rounded to as many bits as a sum over the whole table leaves room for, and has an
int64 to itself. Leaf values always come from wide sums. Histograms use them when packing would
round the signal away.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import pointer, shared_range, use_widest_vectors
from ..core.cpu.jit import Floats, Floats2, Indices, Ints, Ints2, Ints3, Out, kernel
from ..core.cpu.portable import round_to_int
from ..core.cpu.threads import ThreadPool
from ..core.hashing import hash32
from ..objectives.base import Derivatives

PACKED_ROWS = (1 << 16) - 1
_PACKED_BITS = 15
#: The lightest rows would be left with fewer than five bits by weights that span more than this.
_WIDEST_PACKED_WEIGHTS = 1000.0
#: Packing is too coarse if this share of the rows have gradients within 8 steps of each other.
_CROWDED_SHARE = 0.1
_TASK_ROWS = 8192


@dataclass(frozen=True)
class Scale:
    """What gradients and hessians are multiplied by. Powers of two, so 1.0 stays exact."""

    gradient: float
    hessian: float

    @classmethod
    def fitting(cls, peaks: Floats, bits: int) -> "Scale":
        """Return the scale that takes the largest gradient and hessian to just below 2**bits."""
        return cls(*(math.ldexp(1.0, min(bits - math.frexp(peak)[1], 500)) for peak in peaks))


@dataclass(frozen=True, eq=False)
class Words:
    #: (1, rows) if packed. Otherwise a row for each gradient and then for each hessian.
    values: Ints2
    scale: Scale

    @property
    def is_packed(self) -> bool:
        return len(self.values) == 1


class Quantizer:
    """Rounds one tree's gradients at a time, on scales that all ranks share."""

    def __init__(
        self,
        rows: range,
        n_rows: int,
        weights: Floats | None,
        has_outliers: bool,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        """`has_outliers` says that the loss does not bound the gradients."""
        self._first_id, self._n_rows = rows.start, n_rows
        self._wide_bits = min(50, 62 - n_rows.bit_length())
        self._has_outliers = has_outliers
        self._exchange, self._pool = exchange, pool
        self._words = np.empty((1, len(rows)), np.int64)
        self._always_wide = False
        if weights is not None:
            own = np.array([weights.max(initial=0.0), -weights.min(initial=np.inf)])
            heaviest, negated_lightest = exchange.max(own)
            self._always_wide = heaviest > _WIDEST_PACKED_WEIGHTS * -negated_lightest

    def quantize(self, found: Derivatives, key: int) -> Words:
        """Round the derivatives of one tree's outputs. The words are valid until the next call."""
        peaks, first = found.peaks.max(axis=0), (found.gradients[0], found.hessians[0])
        if not self._always_wide and len(found.gradients) == 1:
            scale, words = Scale.fitting(peaks, _PACKED_BITS), self._words[:1]
            factors = scale.gradient, scale.hessian
            self._pool.run(_pack, *first, *factors, key, self._first_id, words[0])
            if not self._is_too_coarse(words[0]):
                return Words(words, scale)
        n_outputs, scale = len(found.gradients), Scale.fitting(peaks, self._wide_bits)
        if len(self._words) == 1:
            self._words = np.empty((n_outputs + len(found.hessians), len(first[0])), np.int64)
        self._pool.run(_widen, found.gradients, scale.gradient, self._words[:n_outputs])
        self._pool.run(_widen, found.hessians, scale.hessian, self._words[n_outputs:])
        return Words(self._words, scale)

    def sum_leaves(
        self, found: Derivatives, words: Words, places: Indices, n_leaves: int
    ) -> tuple[Ints2, Scale]:
        """Return the wide global sums of each leaf, gradients first, and their scale.

        A row that is in no leaf has the place `n_leaves`.
        """
        scale = Scale.fitting(found.peaks.max(axis=0), self._wide_bits)
        sums = np.zeros((self._pool.threads, n_leaves + 1, max(2, len(words.values))), np.int64)
        if words.is_packed:
            values = found.gradients[0], found.hessians[0], scale.gradient, scale.hessian
            self._pool.run(_sum_leaves, *values, places, sums)
        else:
            self._pool.run(_sum_words, words.values, places, sums)
        return self._exchange.sum(sums.sum(axis=0)[:-1]), scale

    def _is_too_coarse(self, words: Ints) -> bool:
        """Whether many gradients were rounded to nearly one value.

        That value need not be 0: an outlier also drags the starting score away from all other rows.
        """
        if not self._has_outliers:
            return False
        counts = np.zeros((self._pool.threads, 256), np.int64)
        self._pool.run(_count_gradients, words, counts)
        total = self._exchange.sum(counts.sum(axis=0))
        return bool((total + np.roll(total, 1)).max() > _CROWDED_SHARE * self._n_rows)


@kernel
def _pack(
    thread: int,
    tickets: Out[Ints],
    gradients: Floats,
    hessians: Floats,
    gradient_scale: float,
    hessian_scale: float,
    key: int,
    first_id: int,
    words: Out[Ints],
) -> None:
    use_widest_vectors()
    for start in shared_range(tickets, len(words), _TASK_ROWS):
        g, h, out = gradients[start:], hessians[start:], words[start : start + _TASK_ROWS]
        for i in range(len(out)):
            # Each half of the hash is noise in (-1/2, 1/2), so rounding has no bias.
            noise = hash32(key, first_id + start + i)
            low = (float(np.int32(noise & 0xFFFF)) - 32767.5) * 2.0**-16
            high = (float(np.int32(noise >> 16)) - 32767.5) * 2.0**-16
            gradient = round_to_int(g[i] * gradient_scale + low)
            out[i] = (gradient << 32) + round_to_int(h[i] * hessian_scale + high)


@kernel
def _widen(
    thread: int, tickets: Out[Ints], values: Floats2, scale: float, words: Out[Ints2]
) -> None:
    for start in shared_range(tickets, values.shape[1], _TASK_ROWS):
        for k in range(len(values)):
            source, out = values[k, start : start + _TASK_ROWS], words[k, start:]
            for i in range(len(source)):
                out[i] = round_to_int(source[i] * scale)


@kernel
def _count_gradients(thread: int, tickets: Out[Ints], words: Ints, counts: Out[Ints2]) -> None:
    """Count packed gradients in buckets of 4 steps. They wrap around: only a crowd stands out."""
    own = pointer(counts, thread * 256)
    for start in shared_range(tickets, len(words), _TASK_ROWS):
        for word in words[start : start + _TASK_ROWS]:
            own[(word >> 34) & 255] += 1


@kernel
def _sum_leaves(
    thread: int,
    tickets: Out[Ints],
    gradients: Floats,
    hessians: Floats,
    gradient_scale: float,
    hessian_scale: float,
    places: Indices,
    sums: Out[Ints3],
) -> None:
    own = pointer(sums[thread], 0)
    for start in shared_range(tickets, len(places), _TASK_ROWS):
        g, h = pointer(gradients, start), pointer(hessians, start)
        for i, place in enumerate(places[start : start + _TASK_ROWS]):
            pair = round_to_int(g[i] * gradient_scale), round_to_int(h[i] * hessian_scale)
            own[2 * place], own[2 * place + 1] = (
                own[2 * place] + pair[0],
                own[2 * place + 1] + pair[1],
            )


@kernel
def _sum_words(
    thread: int, tickets: Out[Ints], words: Ints2, places: Indices, sums: Out[Ints3]
) -> None:
    for start in shared_range(tickets, len(places), _TASK_ROWS):
        for k in range(len(words)):
            own, source = pointer(sums[thread], k), pointer(words[k], start)
            for i, place in enumerate(places[start : start + _TASK_ROWS]):
                own[place * len(words)] += source[i]
