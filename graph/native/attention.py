"""Compiled attention on float32. It holds the scores of one block of queries at a time.

The backward pass computes a block's weights again, so the forward pass keeps none.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer, select
from ...core.cpu.jit import Array, inline
from ...core.hashing import hash64
from .products import PRODUCTS_PER_WORK, call_product, find_product
from .rows import multiply_row
from .scalars import decay32
from .tasks import Plan, Scratch, TaskKernel
from .vectors import fold_max, fold_products, fold_sum

#: Queries in a block. Changing this changes the last bits of the gradients.
_BLOCK = 48


def plan_attention(
    outputs: Sequence[Array], inputs: Sequence[Array], causal: bool, scale: float, rate: float
) -> Plan:
    """Plan the output from (q, k, v, mask, key), or three gradients from those and `g`."""
    q, k, v, mask, key, *g = inputs
    *stack, n_queries, depth = q.shape
    n_keys, width, count = k.shape[-2], v.shape[-1], math.prod(stack)
    steps = np.array(np.broadcast_to(mask, (*stack, n_queries, n_keys)).strides) // mask.itemsize
    starts = np.ascontiguousarray(steps[:-2] @ np.indices(stack).reshape(len(stack), count))
    threshold = math.ceil(rate * 2**53)  # As `KeepMask` draws.
    sizes = np.array([n_queries, n_keys, depth, width, *steps[-2:], causal, threshold])
    factors = np.array([scale, 1 / (1 - rate)], np.float32)
    product, panels = find_product(q.dtype)
    work = count * n_queries * n_keys * ((depth + width) // PRODUCTS_PER_WORK + 8) * (3 if g else 1)
    blocks = Scratch(np.float32, 3 * _BLOCK * n_keys)
    shared = q, k, v, mask, key, starts, sizes, factors, product, panels, blocks
    loop = (_differentiate if g else _attend).bind(count, work, *outputs, *g, *shared)
    return [replace(loop, flushes_subnormals=True)]


@inline
def _normalize(
    scores: Pointer, mask: Pointer, sizes: Pointer, factors: Pointer,
    first: int, n_rows: int, n: int,
) -> None:  # fmt: skip
    """Turn the products of `n_rows` queries with the first `n` keys into their weights."""
    scale = factors[0]
    for i in range(n_rows):
        row, bias = pointer(scores, i * n), pointer(mask, (first + i) * sizes[4])
        level = bias[0]
        if sizes[5]:
            for j in range(n):
                row[j] = row[j] * scale + bias[j]
        else:
            for j in range(n):
                row[j] = row[j] * scale + level
        for j in range(first + i + 1 if sizes[6] else n, n):
            row[j] = -math.inf
        top = fold_max(row, row, n)
        shift = select(top == -math.inf, np.float32(0), top)
        for j in range(n):
            row[j] -= shift
    for j in range(n_rows * n):  # Rows are short, and one loop has no remainder for each.
        scores[j] = decay32(scores[j])
    for i in range(n_rows):
        row = pointer(scores, i * n)
        total = fold_sum(row, row, n)
        multiply_row(row, select(total == 0, np.float32(0), np.float32(1) / total), n)


@inline
def _draw_gains(
    gains: Pointer, key: int, sizes: Pointer, factors: Pointer, first: int, n_rows: int, n: int
) -> None:
    """Write what dropout multiplies each weight by. `first` counts the rows of all matrices."""
    threshold, gain = sizes[7], factors[1]
    for i in range(n_rows):
        row, position = pointer(gains, i * n), (first + i) * sizes[1]
        for j in range(n):
            draw = np.int64(hash64(key, position + j) >> np.uint64(11))
            row[j] = select(draw >= threshold, gain, np.float32(0))


@inline
def _multiply(target: Pointer, by: Pointer, count: int) -> None:
    for j in range(count):
        target[j] *= by[j]


@TaskKernel
def _attend(
    start: int, stop: int, out: Pointer, q: Pointer, k: Pointer, v: Pointer, mask: Pointer,
    key: Pointer, starts: Pointer, sizes: Pointer, factors: Pointer, product: int, panels: Pointer,
    weights: Pointer,
) -> int:  # fmt: skip
    n_queries, n_keys, depth, width = sizes[0], sizes[1], sizes[2], sizes[3]
    gains = pointer(weights, _BLOCK * n_keys)
    for matrix in range(start, stop):
        keys, values = pointer(k, matrix * n_keys * depth), pointer(v, matrix * n_keys * width)
        for first in range(0, n_queries, _BLOCK):
            m, row = min(_BLOCK, n_queries - first), matrix * n_queries + first
            n = min(n_keys, first + m) if sizes[6] else n_keys
            queries, results = pointer(q, row * depth), pointer(out, row * width)
            call_product(product, panels, weights, queries, keys, (0, 1, m, n, depth, 0))
            _normalize(weights, pointer(mask, starts[matrix]), sizes, factors, first, m, n)
            if sizes[7]:
                _draw_gains(gains, key[0], sizes, factors, row, m, n)
                _multiply(weights, gains, m * n)
            call_product(product, panels, results, weights, values, (0, 0, m, width, n, 0))
    return 0


@TaskKernel
def _differentiate(
    start: int, stop: int, by_q: Pointer, by_k: Pointer, by_v: Pointer, g: Pointer, q: Pointer,
    k: Pointer, v: Pointer, mask: Pointer, key: Pointer, starts: Pointer, sizes: Pointer,
    factors: Pointer, product: int, panels: Pointer, weights: Pointer,
) -> int:  # fmt: skip
    n_queries, n_keys, depth, width = sizes[0], sizes[1], sizes[2], sizes[3]
    gains, slopes = pointer(weights, _BLOCK * n_keys), pointer(weights, 2 * _BLOCK * n_keys)
    scale = factors[0]
    for matrix in range(start, stop):
        keys, values = pointer(k, matrix * n_keys * depth), pointer(v, matrix * n_keys * width)
        by_keys = pointer(by_k, matrix * n_keys * depth)
        by_values = pointer(by_v, matrix * n_keys * width)
        for j in range(n_keys * depth):
            by_keys[j] = 0
        for j in range(n_keys * width):
            by_values[j] = 0
        for first in range(0, n_queries, _BLOCK):
            m, row = min(_BLOCK, n_queries - first), matrix * n_queries + first
            n = min(n_keys, first + m) if sizes[6] else n_keys
            queries, incoming = pointer(q, row * depth), pointer(g, row * width)
            call_product(product, panels, weights, queries, keys, (0, 1, m, n, depth, 0))
            _normalize(weights, pointer(mask, starts[matrix]), sizes, factors, first, m, n)
            call_product(product, panels, slopes, incoming, values, (0, 1, m, n, width, 0))
            if sizes[7]:
                _draw_gains(gains, key[0], sizes, factors, row, m, n)
                _multiply(slopes, gains, m * n)
            for i in range(m):
                shares, slope = pointer(weights, i * n), pointer(slopes, i * n)
                level = fold_products(shares, slope, n)
                for j in range(n):
                    slope[j] = shares[j] * (slope[j] - level) * scale
            if sizes[7]:
                _multiply(weights, gains, m * n)
            by_queries = pointer(by_q, row * depth)
            call_product(product, panels, by_values, weights, incoming, (1, 0, n, width, m, 1))
            call_product(product, panels, by_queries, slopes, keys, (0, 0, m, depth, n, 0))
            call_product(product, panels, by_keys, slopes, queries, (1, 0, n, depth, m, 1))
    return 0
