"""Exact weighted means and quantiles of rows that stay spread across the ranks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..accumulators.exact import round_limbs, sum_to_limbs
from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import float_to_bits
from ..core.cpu.jit import Floats, Floats2, Ints, Ints2, Out, inline, kernel
from ..core.cpu.threads import ThreadPool

_BLOCK_ROWS = 1 << 15
_SIGN = np.int64(-(2**63))


class WeightedRows:
    """Statistics of the rows of all ranks, which do not depend on how the rows are spread."""

    def __init__(
        self, n_rows: int, weights: Floats | None, exchange: Exchange, pool: ThreadPool
    ) -> None:
        self._n_rows, self._weights, self._exchange, self._pool = n_rows, weights, exchange, pool
        self.is_weighted = weights is not None
        counts = np.array([float(n_rows)])
        self.total = float(exchange.sum_floats([counts if weights is None else weights])[0])

    def list_weights(self) -> Floats:
        """Return each row's weight, which is 1 if the rows have none."""
        return np.ones(self._n_rows) if self._weights is None else self._weights

    @functools.cached_property
    def integer_weights(self) -> Ints:
        """The weights, on the finest scale on which their total fits an int64."""
        if self._weights is None:
            return np.ones(self._n_rows, np.int64)
        exponent = 61 - math.frexp(self.total)[1]
        return np.rint(np.ldexp(self._weights, exponent)).astype(np.int64)

    def mean(self, find_values: Callable[[slice], Floats]) -> float:
        """Return the weighted mean of a value per row, which is found a block of rows at a time."""

        def sum_block(start: int) -> Ints:
            rows = slice(start, min(start + _BLOCK_ROWS, self._n_rows))
            values = np.ascontiguousarray(find_values(rows))
            return sum_to_limbs(values if self._weights is None else values * self._weights[rows])

        blocks = self._pool.map(sum_block, range(0, max(self._n_rows, 1), _BLOCK_ROWS))
        (total,) = round_limbs(self._exchange.sum(functools.reduce(np.add, blocks))[None])
        return float(total / self.total)

    def mean_by_output(self, values: Floats2) -> Floats:
        """Return the weighted mean of each output of (outputs, rows) values."""
        return self._exchange.sum_floats(list(values * self.list_weights())) / self.total

    def mean_by_group(self, values: Floats, groups: Ints, n_groups: int) -> Floats:
        """Return the weighted mean of each group's values. Rows of group -1 are left out.

        The terms are rounded to 2**-61 of the most that they could sum to.
        """
        peak = self._exchange.max(np.abs(values).max(initial=0.0, keepdims=True))[0]
        weights, sums = self.list_weights(), np.zeros((2, n_groups + 1), np.int64)
        exponents = 61 - np.frexp([peak * self.total, self.total])[1]
        columns = values * weights, weights
        for total, terms, exponent in zip(sums, columns, exponents, strict=True):
            np.add.at(total, groups, np.rint(np.ldexp(terms, exponent)).astype(np.int64))
        totals = np.ldexp(self._exchange.sum(sums[:, :-1]), -exponents[:, None])
        return np.asarray(totals[0] / np.where(totals[1] > 0, totals[1], np.inf))

    def find_largest_tie(self, sizes: Floats) -> float:
        """Return the largest share of the weight whose sizes, 0 or more, agree to about 0.4%."""
        weights = np.zeros(4096, np.int64)
        np.add.at(weights, sizes.view(np.int64) >> 44 & 4095, self.integer_weights)
        weights = self._exchange.sum(weights)
        return float(weights.max() / weights.sum())

    def quantile_by_group(self, values: Floats, groups: Ints, count: int, share: float) -> Floats:
        """Return for each group the least value with `share` of its weight at or below it.

        A row of group -1 is left out. A group with no weight gets 0. A float's bits are found a
        byte at a time, from the top. Each round sums the weight under each value of the next byte,
        and drops the rows that the quantile cannot be. Few outlast the second round.
        """
        weights = self.integer_weights
        rows, index = np.flatnonzero(groups >= 0), np.arange(count)
        keys, chosen = np.zeros(count, np.int64), np.zeros(count, np.int64)
        for shift in range(56, -8, -8):
            counts = np.zeros((count, 256), np.int64)
            rows = rows[: _count_bytes(values, weights, groups, shift, chosen, rows, counts)]
            running = np.cumsum(self._exchange.sum(counts), axis=1)
            if shift == 56:
                totals = running[:, -1]
                wanted = np.clip(np.ceil(share * totals).astype(np.int64), 1, np.maximum(totals, 1))
            chosen = (running >= wanted[:, None]).argmax(axis=1)
            wanted = wanted - np.where(chosen > 0, running[index, chosen - 1], 0)
            keys |= chosen << shift
        quantiles = np.where(keys < 0, keys ^ _SIGN, ~keys).view(np.float64)
        return np.where(totals > 0, quantiles, 0.0)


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
