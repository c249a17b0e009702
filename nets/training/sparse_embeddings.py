"""Embedding tables. Their gradients travel as rows, and only the rows of the batch are updated.

Every replica gets all the lanes' rows, sums them in the order of the lanes, and makes one update.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...accumulators.exact import sum_to_limbs
from ...core.cpu.intrinsics import pointer
from ...core.cpu.jit import Array, Floats32, Ints, Out, kernel
from ...core.group import Group
from ...core.tensors import allocate
from ..planning.plan import GRADIENT, IDS
from .optimizer_step import Updater, sum_squares
from .tags import ROWS


class _Table:
    def __init__(self, weights: Array, lookups: Sequence[str], n_states: int) -> None:
        self.lookups, self.width = lookups, weights.shape[1]
        self.arrays = [weights, *(np.zeros_like(weights) for _ in range(n_states))]
        #: Each row's place among those of the batch, or -1. It is all -1 between steps.
        self.places = np.full(len(weights), -1)
        self.found: list[tuple[Array, Array]] = []
        self.touched, self.span = np.empty(0, np.int64), slice(0)


class SparseTables:
    """A step is an `add` per lane, `send`, `collect`, and `apply`."""

    def __init__(
        self,
        tables: Sequence[Array],
        lookups: Sequence[Sequence[str]],
        copies: range,
        group: Group,
        updater: Updater,
    ) -> None:
        pairs = zip(tables, lookups, strict=True)
        self._tables = [_Table(weights, own, updater.n_states) for weights, own in pairs]
        self._copies, self._group, self._updater = copies, group, updater
        self._own: list[Array] = []
        # The batch's rows of all the tables, end to end: gradients, weights, then states.
        self._compact = [np.empty(0, np.float32)]
        self._update: Callable[[], object] = lambda: None

    def list_states(self) -> list[list[Array]]:
        """Return the optimizer's states of each table."""
        return [table.arrays[1:] for table in self._tables]

    def add(self, arrays: Mapping[str, Array]) -> None:
        """Take the rows that a lane's backward pass has written."""
        for table in self._tables:
            for key in table.lookups:
                table.found.append((arrays[IDS + key].flatten(), arrays[GRADIENT + key].flatten()))

    def send(self, stamp: int) -> None:
        counts = np.array([sum(len(ids) for ids, _ in table.found) for table in self._tables])
        found = [pair for table in self._tables for pair in table.found]
        ids = np.concatenate([counts, *(ids for ids, _ in found)])
        self._own = [ids, np.concatenate([np.empty(0, np.float32), *(rows for _, rows in found)])]
        for table in self._tables:
            table.found = []
        for rank, (i, array) in itertools.product(self._copies, enumerate(self._own)):
            if rank != self._group.rank:
                self._group.send(rank, stamp, array, ROWS + i)

    def collect(self, stamp: int) -> None:
        group, n_tables = self._group, len(self._tables)
        parts: list[list[tuple[Array, Array]]] = [[] for _ in self._tables]
        for rank in self._copies:
            is_own = rank == group.rank
            ids, rows = (
                self._own if is_own else [group.receive(rank, stamp, ROWS + i) for i in (0, 1)]
            )
            counts, ids = ids[:n_tables].tolist(), ids[n_tables:]
            for table, own, count in zip(self._tables, parts, counts, strict=True):
                own.append((ids[:count], rows[: count * table.width]))
                ids, rows = ids[count:], rows[count * table.width :]
        most = [
            min(len(t.places), sum(len(i) for i, _ in own))
            for t, own in zip(self._tables, parts, strict=True)
        ]
        self._reserve(
            sum(count * table.width for count, table in zip(most, self._tables, strict=True))
        )
        start = 0
        for table, own, room in zip(self._tables, parts, most, strict=True):
            touched, count = np.empty(room, np.int64), 0
            for ids, rows in own:
                count = _merge_rows(
                    ids, rows, table.width, table.places, touched, count, self._compact[0][start:]
                )
            table.touched, table.span = touched[:count], slice(start, start + count * table.width)
            table.places[table.touched], start = -1, table.span.stop

    def measure(self) -> Ints:
        """Return the gradients' sum of squares, at one replica only."""
        tables = self._tables if self._group.rank == self._copies[0] else []
        limbs = [sum_squares(self._compact[0][t.span], t.width) for t in tables if t.width]
        total: Ints = np.sum([sum_to_limbs(np.empty(0)), *limbs], axis=0)
        return total

    def apply(self) -> None:
        pairs = [
            (whole, table.touched, compact[table.span].reshape(len(table.touched), table.width))
            for table in self._tables
            for whole, compact in zip(table.arrays, self._compact[1:], strict=True)
        ]
        for whole, touched, rows in pairs:
            whole.take(touched, 0, rows, "clip")
        self._update()
        for whole, touched, rows in pairs:
            whole[touched] = rows

    def _reserve(self, size: int) -> None:
        if size > len(self._compact[0]) or len(self._compact) == 1:
            self._compact = [
                allocate((max(size, 1),), "float32") for _ in range(2 + self._updater.n_states)
            ]
            gradients, weights, *states = self._compact
            self._update = self._updater.bind(weights, gradients, states)


@kernel
def _merge_rows(
    ids: Ints,
    rows: Floats32,
    width: int,
    places: Out[Ints],
    touched: Out[Ints],
    count: int,
    sums: Out[Floats32],
) -> int:
    """Add each row to the sum of its id, which the lookup has checked. Return the ids so far."""
    for i in range(len(ids)):
        is_new = places[ids[i]] < 0
        if is_new:
            places[ids[i]], touched[count] = count, ids[i]
            count += 1
        total, row = pointer(sums, places[ids[i]] * width), pointer(rows, i * width)
        for j in range(width):
            total[j] = row[j] if is_new else total[j] + row[j]
    return count
