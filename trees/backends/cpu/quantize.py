"""Gradients and hessians as integers, whose sums are the same in any order.

Packed: both are rounded stochastically to at most 2**15 in size, and share an int64:

    packed = gradient * 2**32 + hessian

One addition then sums both, and neither half can overflow in `MAX_PACKED_ROWS` rows.

Precise: each is rounded to as many bits as a sum over the whole table leaves room for, and has an
int64 to itself. Leaf values always come from precise sums. Histograms use them when packing would
round the signal away.
"""

from functools import partial

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import pointer, shared_range, use_widest_vectors
from ....core.cpu.jit import Floats, Floats2, Ints, Ints2, Out, kernel
from ....core.cpu.portable import round_to_int
from ....core.cpu.threads import ThreadPool
from ....core.hashing import hash32
from ....objectives.base import Derivatives
from ..base import Scale
from ..precision import Precision

TASK_ROWS, N_BUCKETS = 8192, 256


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
        self._first_id, self._has_outliers = row_ids.start, has_outliers
        self._threads = min(pool.threads, max(1, len(row_ids) // TASK_ROWS))
        self._run = partial(pool.run, limit=self._threads)
        self.precision = Precision(n_rows, weights, exchange)
        self._values = np.empty((1, len(row_ids)), np.int64)

    def quantize(self, derivatives: Derivatives, key: int) -> tuple[Ints2, Scale]:
        """Round the derivatives of one tree's outputs. The result is valid until the next call.

        It is (channels, rows): one channel if packed, and else each gradient and then each hessian.
        """
        gradients, hessians = derivatives.gradients, derivatives.hessians
        n_outputs, n_rows = gradients.shape
        if self.precision.may_pack and n_outputs == 1:
            scale = self.precision.fit_scale(derivatives.peaks, is_packed=True)
            packed = self._values[0]
            self._run(
                pack_gradients, gradients[0], hessians[0], *scale, key, self._first_id, packed
            )
            if not self._is_too_coarse(packed):
                return self._values[:1], scale
        scale = self.precision.fit_scale(derivatives.peaks, is_packed=False)
        if len(self._values) == 1:
            self._values = np.empty((n_outputs + len(hessians), n_rows), np.int64)
        self._run(_round_precisely, gradients, scale.gradient, self._values[:n_outputs])
        self._run(_round_precisely, hessians, scale.hessian, self._values[n_outputs:])
        return self._values, scale

    def _is_too_coarse(self, packed: Ints) -> bool:
        if not self._has_outliers:
            return False
        counts = np.zeros((self._threads, N_BUCKETS), np.int64)
        self._run(count_gradients, packed, counts)
        return self.precision.is_too_coarse(counts.sum(axis=0))


@kernel
def pack_gradients(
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
def _round_precisely(
    thread: int, tickets: Out[Ints], values: Floats2, scale: float, precise: Out[Ints2]
) -> None:
    """Scale (channels, rows) values, and round each to the nearest int64."""
    for start in shared_range(tickets, values.shape[1], TASK_ROWS):
        for k in range(len(values)):
            source, out = values[k, start : start + TASK_ROWS], precise[k, start:]
            for i in range(len(source)):
                out[i] = round_to_int(source[i] * scale)


@kernel
def count_gradients(thread: int, tickets: Out[Ints], packed: Ints, counts: Out[Ints2]) -> None:
    """Count packed gradients in buckets of 4 steps. They wrap around: only a crowd stands out."""
    buckets = pointer(counts, thread * N_BUCKETS)
    for start in shared_range(tickets, len(packed), TASK_ROWS):
        for value in packed[start : start + TASK_ROWS]:
            buckets[(value >> 34) & N_BUCKETS - 1] += 1
