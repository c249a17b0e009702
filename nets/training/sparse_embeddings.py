"""The gradients of embedding tables, which travel as rows. Only a batch's rows are updated.

Every replica gets the rows of all the micro-batches, sums them in that order, and makes one update.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ...accumulators.exact import sum_to_limbs
from ...core.cpu.intrinsics import pointer
from ...core.cpu.jit import Array, Floats32, Ints, Out, kernel
from ...core.group import Group
from ...core.tensors import allocate
from ..parameter_groups import ParameterOptions
from ..planning.plan import GRADIENT, IDS
from .optimizer_step import OptimizerStep, Update, sum_squares
from .snapshots import Fragment
from .stage import Stage

#: The ids that a lookup read, and their gradients, row after row.
_Rows = tuple[Array, Array]


class _Table:
    """One embedding table, with the gradients of the step in progress."""

    def __init__(self, weights: Array, lookups: Sequence[str], n_states: int) -> None:
        self.lookups, self.width = lookups, weights.shape[1]
        self.arrays = [weights, *(np.zeros_like(weights) for _ in range(n_states))]
        #: Each row's place among those of the batch, or -1. It is all -1 between steps.
        self.places = np.full(len(weights), -1)
        self.gradients: list[_Rows] = []
        #: The batch's distinct ids, and where their rows lie in the compact buffers.
        self.touched, self.span = np.empty(0, np.int64), slice(0)

    def count_ids(self) -> int:
        return sum(len(ids) for ids, _ in self.gradients)


class SparseTables:
    """Reduces and applies embeddings' gradients: an `add` per micro-batch, `reduce`, `apply`."""

    def __init__(
        self,
        stage: Stage,
        ranks: range,
        group: Group,
        optimizer: OptimizerStep,
        options: ParameterOptions,
        tag: int,
    ) -> None:
        """Take the stage's tables that have these options. Messages use `tag` and `tag + 1`."""
        parameters, self._options, self._tag = stage.parameters, options, tag
        names = [table.name for table in stage.plan.layout.tables if table.options == options]
        lookups = {name: stage.plan.lookups[name] for name in names}
        self._tables = [_Table(parameters[n], lookups[n], optimizer.n_states) for n in lookups]
        #: The optimizer's states of all the tables.
        self.states = [
            Fragment(name, slot, 0, state.reshape(-1))
            for name, table in zip(lookups, self._tables, strict=True)
            for slot, state in enumerate(table.arrays[1:], 1)
        ]
        self._ranks, self._group, self._optimizer = ranks, group, optimizer
        # The batch's rows of all the tables, end to end: gradients, weights, then states.
        self._compact = [np.empty(0, np.float32)]
        self._update: Update = lambda: None

    def add(self, arrays: Mapping[str, Array]) -> None:
        """Take the rows that a micro-batch's backward pass has written."""
        for table in self._tables:
            for key in table.lookups:
                rows = arrays[IDS + key].flatten(), arrays[GRADIENT + key].flatten()
                table.gradients.append(rows)

    def reduce(self, stamp: int) -> None:
        """Sum all the replicas' gradients by id, into the compact buffer."""
        self._all_gather(stamp)
        limits = [min(len(table.places), table.count_ids()) for table in self._tables]
        self._reserve(sum(n * table.width for n, table in zip(limits, self._tables, strict=True)))
        start = 0
        for table, limit in zip(self._tables, limits, strict=True):
            touched, count, sums = np.empty(limit, np.int64), 0, self._compact[0][start:]
            for ids, rows in table.gradients:
                count = _merge_rows(ids, rows, table.width, table.places, touched, count, sums)
            table.touched, table.span = touched[:count], slice(start, start + count * table.width)
            table.places[table.touched], table.gradients, start = -1, [], table.span.stop

    def _all_gather(self, stamp: int) -> None:
        """Replace each table's gradients by those of all the replicas, in their order."""
        group, tables = self._group, self._tables
        pairs = [pair for table in tables for pair in table.gradients]
        local = [
            np.concatenate([[table.count_ids() for table in tables], *(ids for ids, _ in pairs)]),
            np.concatenate([np.empty(0, np.float32), *(rows for _, rows in pairs)]),
        ]
        for rank in self._ranks:
            for i, array in enumerate(local if rank != group.rank else ()):
                group.send(rank, stamp, array, self._tag + i)
        for table in tables:
            table.gradients = []
        for rank in self._ranks:
            ids, rows = local
            if rank != group.rank:
                ids, rows = (group.receive(rank, stamp, self._tag + i) for i in (0, 1))
            counts, ids = ids[: len(tables)].tolist(), ids[len(tables) :]
            for table, count in zip(tables, counts, strict=True):
                table.gradients.append((ids[:count], rows[: count * table.width]))
                ids, rows = ids[count:], rows[count * table.width :]

    def measure(self) -> Ints:
        """Return the gradients' sum of squares, at one replica only."""
        tables = self._tables if self._group.rank == self._ranks[0] else []
        limbs = [sum_squares(self._compact[0][t.span], t.width) for t in tables if t.width]
        total: Ints = np.sum([sum_to_limbs(np.empty(0)), *limbs], axis=0)
        return total

    def apply(self) -> None:
        """Copy the batch's rows out of the tables, update them, and write them back."""
        pairs = [
            (array, table.touched, compact[table.span].reshape(len(table.touched), table.width))
            for table in self._tables
            for array, compact in zip(table.arrays, self._compact[1:], strict=True)
        ]
        for array, touched, rows in pairs:
            array.take(touched, 0, rows, "clip")
        self._update()
        for array, touched, rows in pairs:
            array[touched] = rows

    def _reserve(self, size: int) -> None:
        """Enlarge the compact buffers to this many elements, if they are smaller."""
        if size > len(self._compact[0]) or len(self._compact) == 1:
            n_buffers = 2 + self._optimizer.n_states
            self._compact = [allocate((max(size, 1),), "float32") for _ in range(n_buffers)]
            gradients, weights, *states = self._compact
            self._update = self._optimizer.bind(weights, gradients, states, self._options)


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
