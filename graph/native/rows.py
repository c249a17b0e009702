"""Softmax, its cross-entropy and layer norm on float32, one cached row at a time."""

import math
from typing import Any

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer, select
from ...core.cpu.jit import inline
from ..ir.types import TensorType
from .scalars import decay32, log
from .tasks import TaskKernel
from .vectors import fold_max, fold_products, fold_sum

#: Shorter rows are faster as loops over many of them.
_LEAST_WIDTH = 32


def suits_rows(x: TensorType, axis: int = -1) -> bool:
    """Whether these kernels compute along this axis. The number of rows has no say in that."""
    is_last = axis in (-1, len(x.sizes) - 1)
    return is_last and x.dtype == "float32" and x.sizes[-1] >= _LEAST_WIDTH


@inline
def exponentiate(out: Pointer, x: Pointer, width: int) -> tuple[Any, Any]:
    """Write `exp(x - shift)`, and return the shift and the sum. `out` may be `x`."""
    top = fold_max(x, x, width)
    shift = select(top == -math.inf, np.float32(0), top)
    for j in range(width):
        out[j] = decay32(x[j] - shift)
    return shift, fold_sum(out, out, width)


@inline
def multiply_row(row: Pointer, factor: Any, width: int) -> None:
    for j in range(width):
        row[j] *= factor


@TaskKernel
def softmax_rows(start: int, stop: int, out: Pointer, x: Pointer, width: int) -> int:
    for i in range(start, stop):
        row = pointer(out, i * width)
        total = exponentiate(row, pointer(x, i * width), width)[1]
        multiply_row(row, np.float32(1) / total, width)
    return 0


@TaskKernel
def cross_entropy_rows(
    start: int, stop: int, out: Pointer, x: Pointer, labels: Pointer, powers: Pointer, width: int
) -> int:
    for i in range(start, stop):
        row, label = pointer(x, i * width), np.float64(labels[i])
        if not 0 <= label < width or label != np.floor(label):
            return 1
        shift, total = exponentiate(powers, row, width)
        out[i] = log(float(np.float64(total))) - (np.float64(row[int(label)]) - shift)
    return 0


@TaskKernel
def cross_entropy_gradient_rows(
    start: int, stop: int, out: Pointer, g: Pointer, x: Pointer, labels: Pointer, width: int
) -> int:
    for i in range(start, stop):
        row, label = pointer(out, i * width), np.float64(labels[i])
        if not 0 <= label < width or label != np.floor(label):
            return 1
        total = exponentiate(row, pointer(x, i * width), width)[1]
        multiply_row(row, g[i] / total, width)
        row[int(label)] -= g[i]
    return 0


@inline
def _centre(out: Pointer, x: Pointer, width: int, epsilon: float) -> Any:
    """Write a row less its mean, and return 1 over its deviation."""
    rough = fold_sum(x, x, width) / np.float32(width)
    for j in range(width):
        out[j] = x[j] - rough
    rest = fold_sum(out, out, width) / np.float32(width)  # What rounding took from a large mean.
    for j in range(width):
        out[j] -= rest
    return np.float32(1 / np.sqrt(np.float64(fold_products(out, out, width)) / width + epsilon))


@TaskKernel
def layer_norm_rows(
    start: int, stop: int, out: Pointer, x: Pointer, gamma: Pointer, beta: Pointer,
    epsilon: Pointer, width: int,
) -> int:  # fmt: skip
    for i in range(start, stop):
        row = pointer(out, i * width)
        scale = _centre(row, pointer(x, i * width), width, epsilon[0])
        for j in range(width):
            row[j] = row[j] * scale * gamma[j] + beta[j]
    return 0


@TaskKernel
def layer_norm_gradient_rows(
    start: int, stop: int, by_x: Pointer, by_gamma: Pointer, g: Pointer, x: Pointer,
    gamma: Pointer, epsilon: Pointer, width: int,
) -> int:  # fmt: skip
    for i in range(start, stop):
        out, normal = pointer(by_x, i * width), pointer(by_gamma, i * width)
        incoming, scale = (
            pointer(g, i * width),
            _centre(normal, pointer(x, i * width), width, epsilon[0]),
        )
        multiply_row(normal, scale, width)
        for j in range(width):
            out[j] = incoming[j] * gamma[j]
        level = fold_sum(out, out, width) / np.float32(width)
        slope = fold_products(out, normal, width) / np.float32(width)
        for j in range(width):
            out[j] = (out[j] - level - normal[j] * slope) * scale
        for j in range(width):
            normal[j] *= incoming[j]
    return 0
