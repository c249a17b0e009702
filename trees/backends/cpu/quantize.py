"""Gradients and hessians as integers, whose sums are the same in any order.

Packed: both are rounded stochastically to at most 2**15 in size, and share an int64:

    packed = gradient * 2**32 + hessian

One addition then sums both, and neither half can overflow in `MAX_PACKED_ROWS` rows.

Wide: each is rounded to as many bits as a sum over the whole table leaves room for, and has an
int64 to itself. Leaf values always come from wide sums. Histograms use them when packing would
round the signal away.
"""

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import pointer, shared_range, use_widest_vectors
from ....core.cpu.jit import Floats, Floats2, Indices, Ints, Ints2, Ints3, Out, kernel
from ....core.cpu.portable import round_to_int
from ....core.cpu.threads import ThreadPool
from ....core.hashing import hash32
from ....objectives.base import Derivatives
from ..base import Scale
from ..precision import Precision

TASK_ROWS = 8192


class Quantizer:
    """Rounds one tree's gradients at a time, on scales that all ranks share."""

    def __init__(
        self,
        row_ids: range,
        n_rows: int,
        weights: Floats | None,
        has_outliers: bool,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        """`has_outliers` says that the loss does not bound the gradients."""
        self._first_id, self._has_outliers, self._pool = row_ids.start, has_outliers, pool
        self._precision = Precision(n_rows, weights, exchange)
        self._values = np.empty((1, len(row_ids)), np.int64)

    def quantize(self, derivatives: Derivatives, key: int) -> tuple[Ints2, Scale]:
        """Round the derivatives of one tree's outputs. The result is valid until the next call.

        It is (channels, rows): one channel if packed, and else each gradient and then each hessian.
        """
        gradients, hessians = derivatives.gradients, derivatives.hessians
        self._derivatives, (n_outputs, n_rows) = derivatives, gradients.shape
        if self._precision.may_pack and n_outputs == 1:
            scale = self._precision.fit_scale(derivatives.peaks, is_packed=True)
            packed = self._values[0]
            self._pool.run(_pack, gradients[0], hessians[0], *scale, key, self._first_id, packed)
            if not self._is_too_coarse(packed):
                return self._values[:1], scale
        scale = self._precision.fit_scale(derivatives.peaks, is_packed=False)
        if len(self._values) == 1:
            self._values = np.empty((n_outputs + len(hessians), n_rows), np.int64)
        self._pool.run(_widen, gradients, scale.gradient, self._values[:n_outputs])
        self._pool.run(_widen, hessians, scale.hessian, self._values[n_outputs:])
        return self._values, scale

    def sum_leaves(self, quantized: Ints2, leaf_ids: Indices, n_leaves: int) -> tuple[Ints2, Scale]:
        """`Backend.sum_leaves`. A row that is in no leaf has the id `n_leaves`."""
        n_channels, derivatives = len(quantized), self._derivatives
        scale = self._precision.fit_scale(derivatives.peaks, is_packed=False)
        sums = np.zeros((self._pool.threads, n_leaves + 1, max(2, n_channels)), np.int64)
        if n_channels == 1:
            gradients, hessians = derivatives.gradients[0], derivatives.hessians[0]
            self._pool.run(_round_and_sum, gradients, hessians, *scale, leaf_ids, sums)
        else:
            self._pool.run(_sum_wide, quantized, leaf_ids, sums)
        return (sums[0] if len(sums) == 1 else sums.sum(axis=0))[:-1], scale

    def _is_too_coarse(self, packed: Ints) -> bool:
        if not self._has_outliers:
            return False
        counts = np.zeros((self._pool.threads, 256), np.int64)
        self._pool.run(_count_gradients, packed, counts)
        return self._precision.is_too_coarse(counts.sum(axis=0))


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
    packed: Out[Ints],
) -> None:
    """Round stochastically, by a hash of `key` and each row's id, and pack into one int64."""
    use_widest_vectors()
    for start in shared_range(tickets, len(packed), TASK_ROWS):
        g, h, out = gradients[start:], hessians[start:], packed[start : start + TASK_ROWS]
        for i in range(len(out)):
            # Each half of the hash is noise in (-1/2, 1/2), so rounding has no bias.
            noise = hash32(key, first_id + start + i)
            low = (float(np.int32(noise & 0xFFFF)) - 32767.5) * 2.0**-16
            high = (float(np.int32(noise >> 16)) - 32767.5) * 2.0**-16
            gradient = round_to_int(g[i] * gradient_scale + low)
            out[i] = (gradient << 32) + round_to_int(h[i] * hessian_scale + high)


@kernel
def _widen(
    thread: int, tickets: Out[Ints], values: Floats2, scale: float, wide: Out[Ints2]
) -> None:
    """Scale (channels, rows) values, and round each to the nearest int64."""
    for start in shared_range(tickets, values.shape[1], TASK_ROWS):
        for k in range(len(values)):
            source, out = values[k, start : start + TASK_ROWS], wide[k, start:]
            for i in range(len(source)):
                out[i] = round_to_int(source[i] * scale)


@kernel
def _count_gradients(thread: int, tickets: Out[Ints], packed: Ints, counts: Out[Ints2]) -> None:
    """Count packed gradients in buckets of 4 steps. They wrap around: only a crowd stands out."""
    buckets = pointer(counts, thread * 256)
    for start in shared_range(tickets, len(packed), TASK_ROWS):
        for value in packed[start : start + TASK_ROWS]:
            buckets[(value >> 34) & 255] += 1


@kernel
def _round_and_sum(
    thread: int,
    tickets: Out[Ints],
    gradients: Floats,
    hessians: Floats,
    gradient_scale: float,
    hessian_scale: float,
    leaf_ids: Indices,
    sums: Out[Ints3],
) -> None:
    """Add each row's gradient and hessian, rounded wide, to `sums`: (threads, leaves, 2)."""
    out = pointer(sums[thread], 0)
    for start in shared_range(tickets, len(leaf_ids), TASK_ROWS):
        g, h = pointer(gradients, start), pointer(hessians, start)
        for i, leaf in enumerate(leaf_ids[start : start + TASK_ROWS]):
            pair = round_to_int(g[i] * gradient_scale), round_to_int(h[i] * hessian_scale)
            out[2 * leaf], out[2 * leaf + 1] = out[2 * leaf] + pair[0], out[2 * leaf + 1] + pair[1]


@kernel
def _sum_wide(
    thread: int, tickets: Out[Ints], wide: Ints2, leaf_ids: Indices, sums: Out[Ints3]
) -> None:
    """Add each row's wide values to `sums`, which is (threads, leaves, channels)."""
    for start in shared_range(tickets, len(leaf_ids), TASK_ROWS):
        for k in range(len(wide)):
            out, source = pointer(sums[thread], k), pointer(wide[k], start)
            for i, leaf in enumerate(leaf_ids[start : start + TASK_ROWS]):
                out[leaf * len(wide)] += source[i]
