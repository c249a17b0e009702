"""Grouping rows by slot and summing them exactly."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ..core.cpu.jit import Array
from ..core.cpu.threads import ThreadPool, available_cpus
from ..core.errors import DataError
from .exact import ExactSums
from .slots import SlotIndex
from .stats import Rows, Shapes, Stats, check_rows

#: Values that are converted, checked and summed together, while they are in the cache.
_BLOCK_VALUES = 1 << 17
_BLOCKS_PER_THREAD = 4


def make_summary(
    partition_ids: ArrayLike, feature_ids: ArrayLike, gradients: ArrayLike, hessians: ArrayLike
) -> Stats:
    """Group rows by (partition, feature, dimension) and sum each group exactly.

    The result is what a new accumulator with stamp 0 would flush after this one add.
    """
    return summarize(check_rows(partition_ids, feature_ids, gradients, hessians)).to_stats(0, 1)


class Summary:
    """Exact sums by slot. A slot's gradient and hessian are flattened into one row of sums."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._split = math.prod(shapes[0])
        self._width = self._split + math.prod(shapes[1])
        self._index = SlotIndex()
        self._sums = ExactSums(self._width)

    def add(self, rows: Rows, start: int, stop: int) -> None:
        """Add a range of rows. If a value is not finite this raises, with some of them added."""
        step = max(1, _BLOCK_VALUES // self._width)
        for first in range(start, stop, step):
            block = slice(first, min(first + step, stop))
            values = np.empty((block.stop - first, self._width))
            values[:, : self._split] = rows.gradients[block].reshape(len(values), -1)
            values[:, self._split :] = rows.hessians[block].reshape(len(values), -1)
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                name = "gradients" if column < self._split else "hessians"
                raise DataError(f"{name}[{first + row}] holds {values[row, column]}")
            slots = self._index.assign(rows.partition_ids[block], rows.feature_ids[block])
            self._sums.add(self._index.n_slots, slots, values)

    def merge(self, other: "Summary") -> None:
        keys = other._index.keys
        slots = self._index.assign(keys[:, 0], keys[:, 1:])
        self._sums.merge(self._index.n_slots, slots, other._sums)

    def to_stats(self, stamp: int, num_updates: int, *, exact: bool = False) -> Stats:
        """Return the sorted slots; if `exact`, with the remainders of their rounding."""
        keys, n_slots = self._index.keys, self._index.n_slots
        terms = self._sums.expand(n_slots) if exact else [self._sums.round(n_slots)]
        remainders = np.stack(terms[1:], axis=1) if len(terms) > 1 else None
        gradients, hessians = self._unflatten(terms[0])
        stats = Stats(stamp, num_updates, keys[:, 0], keys[:, 1:], gradients, hessians, remainders)
        return stats.select(slot_order(stats))

    @classmethod
    def from_stats(cls, stats: Stats, shapes: Shapes) -> "Summary":
        if not isinstance(stats, Stats):
            raise DataError(f"expected a Stats, not a {type(stats).__name__}")
        keys = stats.partition_ids, stats.feature_ids
        rows = check_rows(*keys, stats.gradients, stats.hessians, shapes)
        summary, n_rows = summarize(rows), len(rows.partition_ids)
        if stats.remainders is not None:
            remainders = np.asarray(stats.remainders)
            if remainders.ndim != 3 or remainders.shape[::2] != (n_rows, summary._width):
                raise DataError(
                    f"remainders has shape {remainders.shape}, but these slots need "
                    f"({n_rows}, terms, {summary._width})"
                )
            for term in remainders.swapaxes(0, 1):
                summary.add(check_rows(*keys, *summary._unflatten(term), shapes), 0, n_rows)
        return summary

    def _unflatten(self, values: Array) -> tuple[Array, Array]:
        return (
            values[:, : self._split].reshape(len(values), *self.shapes[0]),
            values[:, self._split :].reshape(len(values), *self.shapes[1]),
        )


def slot_order(stats: Stats) -> Array:
    """Return the permutation that sorts slots by partition, then dimension, then feature."""
    return np.lexsort((stats.feature_ids[:, 0], stats.feature_ids[:, 1], stats.partition_ids))


def summarize(rows: Rows) -> Summary:
    """Sum the rows, on several threads if there are many."""
    n_rows = len(rows.partition_ids)
    threads = (rows.gradients.size + rows.hessians.size) // (_BLOCK_VALUES * _BLOCKS_PER_THREAD)
    threads = min(threads, available_cpus()) if threads > 1 else 1

    def summarize_share(share: int) -> Summary:
        summary = Summary(rows.shapes)
        summary.add(rows, n_rows * share // threads, n_rows * (share + 1) // threads)
        return summary

    with ThreadPool(threads) as pool:
        total, *others = pool.map(summarize_share, range(threads))
    for other in others:
        total.merge(other)
    return total
