"""Compiled `one_hot`, `gather` and `scatter_add`. They check every index."""

import math
from typing import Any

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer
from ...core.cpu.jit import Array, inline
from .tasks import Plan, TaskKernel, is_native


def plan_one_hot(out: Array, indices: Array) -> Plan:
    if not is_native(out, indices):
        return None
    return [_one_hot.bind(indices.size, out.size, out, indices, out.shape[-1])]


def plan_gather(out: Array, x: Array, indices: Array, axis: int, wrap: bool) -> Plan:
    if not is_native(out, indices):
        return None
    width = math.prod(x.shape[axis + 1 :])
    count, length = indices.size, x.shape[axis]
    return [
        _gather.bind(out.size // width, 2 * out.size, out, x, indices, count, length, width, wrap)
    ]


def plan_scatter(out: Array, x: Array, indices: Array, axis: int, wrap: bool) -> Plan:
    """Plan `scatter_add`. A task owns some rows and reads all indices, so sums keep their order."""
    if not is_native(out, indices):
        return None
    outer, width = math.prod(out.shape[:axis]), math.prod(out.shape[axis + 1 :])
    count, length = indices.size, out.shape[axis]
    return [
        _scatter.bind(length, out.size // 2, out, x, indices, outer, count, length, width, wrap)
    ]


@inline
def _locate(index: Any, length: int, wrap: int) -> int:
    """Return the position that an index of any dtype names, or -1 if it names none."""
    value = np.float64(index)
    if not (-length if wrap else 0) <= value < length or value != np.floor(value):
        return -1
    return int(value + length if value < 0 else value)


@TaskKernel
def _one_hot(start: int, stop: int, out: Pointer, indices: Pointer, depth: int) -> int:
    for j in range(start * depth, stop * depth):
        out[j] = 0
    for i in range(start, stop):
        position = _locate(indices[i], depth, 0)
        if position < 0:
            return 1
        out[i * depth + position] = 1
    return 0


@TaskKernel
def _gather(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    indices: Pointer,
    count: int,
    length: int,
    width: int,
    wrap: int,
) -> int:
    for row in range(start, stop):
        matrix, i = divmod(row, count)
        position = _locate(indices[i], length, wrap)
        if position < 0:
            return 1
        source, target = pointer(x, (matrix * length + position) * width), pointer(out, row * width)
        for j in range(width):
            target[j] = source[j]
    return 0


@TaskKernel
def _scatter(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    indices: Pointer,
    outer: int,
    count: int,
    length: int,
    width: int,
    wrap: int,
) -> int:
    for matrix in range(outer):
        rows = pointer(out, matrix * length * width)
        for j in range(start * width, stop * width):
            rows[j] = 0
        for i in range(count):
            position = _locate(indices[i], length, wrap)
            if position < 0:
                return 1
            if start <= position < stop:
                source = pointer(x, (matrix * count + i) * width)
                target = pointer(rows, position * width)
                for j in range(width):
                    target[j] += source[j]
    return 0
