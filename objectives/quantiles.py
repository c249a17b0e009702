"""Exact weighted quantiles of groups of rows that stay spread across the ranks.

A float's bits are found a byte at a time, from the top. Each round sums the weight under each value
of the next byte, and drops the rows that the quantile cannot be. Few outlast the second round.
"""

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import float_to_bits
from ..core.cpu.jit import Floats, Ints, Ints2, Out, inline, kernel

_SIGN = np.int64(-(2**63))


def global_quantiles(
    exchange: Exchange, values: Floats, weights: Ints, groups: Ints, n_groups: int, share: float
) -> Floats:
    """Return for each group the least value with `share` of its weight at or below it.

    A row of group -1 is left out. A group with no weight gets 0.
    """
    rows, index = np.flatnonzero(groups >= 0), np.arange(n_groups)
    keys, chosen = np.zeros(n_groups, np.int64), np.zeros(n_groups, np.int64)
    for shift in range(56, -8, -8):
        counts = np.zeros((n_groups, 256), np.int64)
        rows = rows[: _count_bytes(values, weights, groups, shift, chosen, rows, counts)]
        running = np.cumsum(exchange.sum(counts), axis=1)
        if shift == 56:
            totals = running[:, -1]
            wanted = np.clip(np.ceil(share * totals).astype(np.int64), 1, np.maximum(totals, 1))
        chosen = (running >= wanted[:, None]).argmax(axis=1)
        wanted = wanted - np.where(chosen > 0, running[index, chosen - 1], 0)
        keys |= chosen << shift
    quantile_values = np.where(keys < 0, keys ^ _SIGN, ~keys).view(np.float64)
    return np.where(totals > 0, quantile_values, 0.0)


@inline
def _to_key(value: float) -> int:
    """Return bits that sort, without sign, as the floats do."""
    bits: int = float_to_bits(value + 0.0)
    return bits ^ ((bits >> 63) | _SIGN)  # type: ignore[return-value]


@kernel
def _count_bytes(
    values: Floats,
    weights: Ints,
    groups: Ints,
    shift: int,
    chosen: Ints,
    rows: Out[Ints],
    counts: Out[Ints2],
) -> int:
    """Keep the rows whose byte before this one was chosen, and return their number."""
    n_kept = 0
    for i in range(len(rows)):
        row = rows[i]
        key, group = _to_key(values[row]), groups[row]
        is_kept = int(shift == 56 or (key >> (shift + 8)) & 255 == chosen[group])
        counts[group, (key >> shift) & 255] += weights[row] * is_kept
        rows[n_kept] = row
        n_kept += is_kept
    return n_kept
