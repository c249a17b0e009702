"""Grouping rows by slot and summing them exactly."""

import functools
import math

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ..core.cpu.jit import Array, Ints, Ints2
from ..core.cpu.threads import ThreadPool, available_cpus, check_cancelled
from ..core.errors import DataError
from ..core.tensors import Parcel
from .exact import ExactSums
from .slots import SlotIndex, assign_owners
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
    return sum_rows(check_rows(partition_ids, feature_ids, gradients, hessians)).to_stats(0, 1)


class SlotSums:
    """Exact sums by slot. A slot's gradient and hessian are flattened into one row of sums."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._gradient_width = math.prod(shapes[0])
        self._width = self._gradient_width + math.prod(shapes[1])
        self._index = SlotIndex()
        self._exact = ExactSums(self._width)

    def add(self, rows: Rows, start: int, stop: int) -> None:
        """Add a range of rows. If a value is not finite this raises, with some of them added."""
        step = max(1, _BLOCK_VALUES // self._width)
        for first in range(start, stop, step):
            check_cancelled()
            block = slice(first, min(first + step, stop))
            values = np.empty((block.stop - first, self._width))
            values[:, : self._gradient_width] = rows.gradients[block].reshape(len(values), -1)
            values[:, self._gradient_width :] = rows.hessians[block].reshape(len(values), -1)
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                name = "gradients" if column < self._gradient_width else "hessians"
                raise DataError(f"{name}[{first + row}] holds {values[row, column]}")
            slots = self._index.assign(rows.partition_ids[block], rows.feature_ids[block])
            self._exact.add(self._index.n_slots, slots, values)

    def merge(self, other: "SlotSums") -> None:
        self._merge(other._index.keys, other._exact)

    def split(self, n_owners: int) -> list[Parcel]:
        """Return each owner's slots, unrounded, for `merge_part`. With none, a part is empty."""
        keys = self._index.keys
        owners = assign_owners(keys[:, 0].copy(), keys[:, 1:].copy(), n_owners)

        def pack(slots: Ints) -> Parcel:
            words = [np.array([len(slots)]), keys.take(slots, 0).ravel(), *self._exact.pack(slots)]
            return Parcel(pa.table({"words": np.concatenate(words) if len(slots) else slots}))

        return [pack(np.flatnonzero(owners == owner)) for owner in range(n_owners)]

    def merge_part(self, part: Parcel) -> None:
        if len(words := part.table["words"].to_numpy()):
            keys, sums = np.split(words[1:], [3 * words[0]])
            self._merge(keys.reshape(-1, 3), ExactSums.unpack(sums, words[0]))

    def _merge(self, keys: Ints2, sums: ExactSums) -> None:
        slots = self._index.assign(keys[:, 0], keys[:, 1:])
        self._exact.merge(self._index.n_slots, slots, sums)

    def check_range(self) -> None:
        """Raise `DataError` for a sum that no float64 can hold."""
        if self._exact.may_overflow():
            is_beyond = np.isinf(self._exact.round(self._index.n_slots)).any(axis=1)
            if is_beyond.any():
                partition, feature, dimension = self._index.keys[is_beyond].tolist()[0]
                raise DataError(
                    f"the sum for partition {partition}, feature {feature}, dimension {dimension} "
                    "is beyond the range of float64; scale the values down"
                )

    def to_stats(self, stamp: int, num_updates: int, *, exact: bool = False) -> Stats:
        """Return the sorted slots; if `exact`, with the remainders of their rounding."""
        self.check_range()
        keys, n_slots = self._index.keys, self._index.n_slots
        terms = self._exact.expand(n_slots) if exact else [self._exact.round(n_slots)]
        remainders = np.stack(terms[1:], axis=1) if len(terms) > 1 else None
        gradients, hessians = self._unflatten(terms[0])
        stats = Stats(stamp, num_updates, keys[:, 0], keys[:, 1:], gradients, hessians, remainders)
        return sort_slots(stats)

    @classmethod
    def from_stats(cls, stats: Stats, shapes: Shapes) -> "SlotSums":
        """Return the exact sums that `stats` and its remainders stand for."""
        if not isinstance(stats, Stats):
            raise DataError(f"expected a Stats, not a {type(stats).__name__}")
        check = functools.partial(check_rows, stats.partition_ids, stats.feature_ids, shapes=shapes)
        rows = check(stats.gradients, stats.hessians)
        sums, n_rows = sum_rows(rows), len(rows.partition_ids)
        if stats.remainders is not None:
            remainders = np.asarray(stats.remainders)
            if remainders.ndim != 3 or remainders.shape[::2] != (n_rows, sums._width):
                raise DataError(
                    f"remainders has shape {remainders.shape}, but these slots need "
                    f"({n_rows}, terms, {sums._width})"
                )
            for term in remainders.swapaxes(0, 1):
                sums.add(check(*sums._unflatten(term)), 0, n_rows)
        return sums

    def _unflatten(self, values: Array) -> tuple[Array, Array]:
        gradients = values[:, : self._gradient_width].reshape(len(values), *self.shapes[0])
        hessians = values[:, self._gradient_width :].reshape(len(values), *self.shapes[1])
        return gradients, hessians


def sort_slots(stats: Stats) -> Stats:
    """Return the slots sorted by partition, then dimension, then feature."""
    features, dimensions = stats.feature_ids.T
    return stats.select(np.lexsort((features, dimensions, stats.partition_ids)))


def sum_rows(rows: Rows) -> SlotSums:
    """Sum the rows, on several threads if there are many."""
    n_rows = len(rows.partition_ids)
    threads = (rows.gradients.size + rows.hessians.size) // (_BLOCK_VALUES * _BLOCKS_PER_THREAD)
    threads = min(threads, available_cpus()) if threads > 1 else 1

    def sum_share(share: int) -> SlotSums:
        sums = SlotSums(rows.shapes)
        sums.add(rows, n_rows * share // threads, n_rows * (share + 1) // threads)
        return sums

    with ThreadPool(threads) as pool:
        total, *others = pool.map(sum_share, range(threads))
    for other in others:
        total.merge(other)
    return total
