"""The work on the rows of a tree's leaves: summing their gradients, and adding to their scores.

A leaf's rows lie all over a chunk. So each kernel notes the leaf of each of the chunk's rows, and
then goes through the rows in order.
"""

import numpy as np

from ....core.cpu.intrinsics import pointer, shared_range
from ....core.cpu.jit import (
    Floats,
    Floats2,
    Indices,
    Indices2,
    Ints,
    Ints2,
    Ints3,
    Out,
    Shorts2,
    inline,
    kernel,
)
from ....core.cpu.portable import round_to_int
from ....objectives.base import Derivatives
from ..base import Scale
from .partition import BEGIN, Ranges, RowPartition, count_rows


def sum_leaves(
    rows: RowPartition, leaves: Ints, derivatives: Derivatives, quantized: Ints2, scale: Scale
) -> Ints2:
    """Return each leaf's sums at this scale. If `quantized` is not packed, it has that scale."""
    sums = np.zeros((rows.threads, len(leaves) + 1, max(2, len(quantized))), np.int64)
    if len(quantized) == 1:
        terms = derivatives.gradients[0], derivatives.hessians[0], *scale
        rows.run(round_and_sum, rows.order, rows.ranges, leaves, rows.leaf_ids, *terms, sums)
    else:
        rows.run(_sum_channels, rows.order, rows.ranges, leaves, rows.leaf_ids, quantized, sums)
    return np.asarray(sums[0] if len(sums) == 1 else sums.sum(axis=0))[:-1]


def add_leaves(rows: RowPartition, leaves: Ints, values: Floats2, scores: Floats2) -> None:
    """Add (leaves, outputs) values to the (outputs, rows) scores of the partition's rows."""
    padded = np.zeros((len(scores), len(leaves) + 1))  # Any other row gains 0.
    padded[:, :-1] = values.T
    rows.run(add_values, rows.order, rows.ranges, leaves, rows.leaf_ids, padded, scores)


def find_leaf_ids(rows: RowPartition, leaves: Ints) -> Ints:
    """Return the position among `leaves` of each row's leaf, or -1 for a row that is in none."""
    ids = np.full((1, rows.columns.shape[1]), -1.0)
    add_leaves(rows, leaves, np.arange(1.0, len(leaves) + 1, dtype=np.float64)[:, None], ids)
    return ids.reshape(-1).astype(np.int64)


@inline
def _write_ids(order: Shorts2, ranges: Ranges, leaves: Ints, chunk: int, ids: Indices) -> None:
    """Write the position of each row's leaf. A row that is in none gets `len(leaves)`."""
    if count_rows(ranges, 0, chunk) < len(ids):
        ids[:] = len(leaves)
    for index, leaf in enumerate(leaves):
        rows = pointer(order[chunk], ranges[leaf, BEGIN, chunk])
        for i in range(count_rows(ranges, leaf, chunk)):
            ids[rows[i]] = index


@kernel
def round_and_sum(
    thread: int,
    tickets: Out[Ints],
    order: Shorts2,
    ranges: Ranges,
    leaves: Ints,
    scratch: Out[Indices2],
    gradients: Floats,
    hessians: Floats,
    gradient_scale: float,
    hessian_scale: float,
    sums: Out[Ints3],
) -> None:
    """Add each row's gradient and hessian, scaled and rounded, to `sums`: (threads, leaves, 2)."""
    out = pointer(sums[thread], 0)
    for chunk in shared_range(tickets, len(order), 1):
        first = chunk * order.shape[1]
        ids = scratch[thread, : len(gradients) - first]
        _write_ids(order, ranges, leaves, chunk, ids)
        g, h = pointer(gradients, first), pointer(hessians, first)
        for i, leaf in enumerate(ids):
            pair = round_to_int(g[i] * gradient_scale), round_to_int(h[i] * hessian_scale)
            out[2 * leaf], out[2 * leaf + 1] = out[2 * leaf] + pair[0], out[2 * leaf + 1] + pair[1]


@kernel
def _sum_channels(
    thread: int,
    tickets: Out[Ints],
    order: Shorts2,
    ranges: Ranges,
    leaves: Ints,
    scratch: Out[Indices2],
    quantized: Ints2,
    sums: Out[Ints3],
) -> None:
    """Add each row's quantized values to `sums`, which is (threads, leaves, channels)."""
    for chunk in shared_range(tickets, len(order), 1):
        first = chunk * order.shape[1]
        ids = scratch[thread, : quantized.shape[1] - first]
        _write_ids(order, ranges, leaves, chunk, ids)
        for k in range(len(quantized)):
            out, source = pointer(sums[thread], k), pointer(quantized[k], first)
            for i, leaf in enumerate(ids):
                out[leaf * len(quantized)] += source[i]


@kernel
def add_values(
    thread: int,
    tickets: Out[Ints],
    order: Shorts2,
    ranges: Ranges,
    leaves: Ints,
    scratch: Out[Indices2],
    values: Floats2,
    scores: Out[Floats2],
) -> None:
    """Add to each row's scores the values of its leaf. `values` is (outputs, leaves)."""
    for chunk in shared_range(tickets, len(order), 1):
        first = chunk * order.shape[1]
        ids = scratch[thread, : scores.shape[1] - first]
        _write_ids(order, ranges, leaves, chunk, ids)
        for k in range(len(scores)):
            leaf_values, out = pointer(values[k], 0), pointer(scores[k], first)
            for i in range(len(ids)):
                out[i] += leaf_values[ids[i]]
