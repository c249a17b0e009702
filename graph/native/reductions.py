"""Sums and maxima of floats over adjacent axes. Sums are kept in float64, in a fixed order."""

import math

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer, select
from ...core.cpu.jit import Array, inline
from .tasks import ParallelFor, Scratch, TaskKernel

#: Columns that are reduced together, and the lanes into which a long row is folded.
_BLOCK = 256
_LANES = 32


def plan_reduction(
    out: Array, x: Array, first: int, last: int, is_max: bool, halvings: int = 0
) -> list[ParallelFor] | None:
    """Plan a sum or a maximum over the axes `first` to `last`, inclusive.

    Each result is halved `halvings` times before it is rounded to the dtype.
    """
    if x.dtype not in (np.float32, np.float64):
        return None
    length, width = math.prod(x.shape[first : last + 1]), math.prod(x.shape[last + 1 :])
    totals = Scratch(np.float64, _BLOCK)
    if width == 1:
        return [_reduce_rows.bind(out.size, x.size, out, x, totals, length, is_max, halvings)]
    count = out.size // width * -(-width // _BLOCK)
    return [_reduce_columns.bind(count, x.size, out, x, totals, length, width, is_max, halvings)]


@inline
def _combine(total: float, value: float, is_max: int) -> float:
    larger = select((value > total) | (value != value), value, total)
    result: float = larger if is_max else total + value
    return result


@inline
def _reduce_block(
    totals: Pointer, x: Pointer, length: int, width: int, stride: int, is_max: int
) -> None:
    for j in range(width):
        totals[j] = x[j]
    for i in range(1, length):
        row = pointer(x, i * stride)
        for j in range(width):
            totals[j] = _combine(totals[j], float(np.float64(row[j])), is_max)


@TaskKernel
def _reduce_columns(
    start: int, stop: int, out: Pointer, x: Pointer, totals: Pointer,
    length: int, width: int, is_max: int, halvings: int,
) -> int:  # fmt: skip
    factor = 1.0 / (1 << halvings)
    for block in range(start, stop):
        matrix, block_in_row = divmod(block, (width + _BLOCK - 1) // _BLOCK)
        first = block_in_row * _BLOCK
        count = min(_BLOCK, width - first)
        corner = pointer(x, matrix * length * width + first)
        _reduce_block(totals, corner, length, count, width, is_max)
        for j in range(count):
            out[matrix * width + first + j] = totals[j] * factor
    return 0


@TaskKernel
def _reduce_rows(
    start: int, stop: int, out: Pointer, x: Pointer, totals: Pointer,
    length: int, is_max: int, halvings: int,
) -> int:  # fmt: skip
    factor = 1.0 / (1 << halvings)
    folds = length // _LANES if length >= 2 * _LANES else 0
    for i in range(start, stop):
        row, total = pointer(x, i * length), -math.inf if is_max else 0.0
        if folds:
            _reduce_block(totals, row, folds, _LANES, _LANES, is_max)
            for j in range(_LANES):
                total = _combine(total, totals[j], is_max)
        for j in range(folds * _LANES, length):
            total = _combine(total, float(np.float64(row[j])), is_max)
        out[i] = total * factor
    return 0
