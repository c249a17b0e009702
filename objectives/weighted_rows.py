"""Exact weighted means over the rows of all ranks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..accumulators.exact import round_limbs, sum_to_limbs
from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats, Ints
from ..core.cpu.threads import ThreadPool

_BLOCK_ROWS = 1 << 15


class WeightedRows:
    """Means over the rows of all ranks, which do not depend on how the rows are spread."""

    def __init__(
        self, n_rows: int, weights: Floats | None, exchange: Exchange, pool: ThreadPool
    ) -> None:
        self._n_rows, self._weights, self._exchange, self._pool = n_rows, weights, exchange, pool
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
        (total,) = round_limbs(self._exchange.sum(np.sum(blocks, axis=0))[None])
        return float(total / self.total)

    def mean_by_group(self, values: Floats, groups: Ints, n_groups: int) -> Floats:
        """Return the weighted mean of each group's values. Rows of group -1 are left out.

        The terms are rounded to 2**-61 of the most that they could sum to.
        """
        peak = self._exchange.max(np.abs(values).max(initial=0.0, keepdims=True))[0]
        weights, sums = self.list_weights(), np.zeros((2, n_groups + 1), np.int64)
        exponents = 61 - np.frexp([peak * self.total, self.total])[1]
        for total, terms, exponent in zip(
            sums, (values * weights, weights), exponents, strict=True
        ):
            np.add.at(total, groups, np.rint(np.ldexp(terms, exponent)).astype(np.int64))
        totals = np.ldexp(self._exchange.sum(sums[:, :-1]), -exponents[:, None])
        return np.asarray(totals[0] / np.where(totals[1] > 0, totals[1], np.inf))
