"""The task that draws a dropout mask."""

import numpy as np

from ...core.cpu.intrinsics import Pointer
from ...core.cpu.jit import Array
from ...core.hashing import uniform
from .tasks import ParallelFor, TaskKernel


def plan_mask(out: Array, key: Array, rate: float) -> ParallelFor:
    return _draw_mask.bind(out.size, 4 * out.size, out, key, np.array(rate))


@TaskKernel
def _draw_mask(start: int, stop: int, out: Pointer, key: Pointer, rate: Pointer) -> int:
    stream, least = key[0], rate[0]
    for i in range(start, stop):
        out[i] = uniform(stream, i) >= least
    return 0
