"""One training step on one worker: its passes, the gradient all-reduce and the update."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...accumulators.exact import round_limbs, sum_to_limbs
from ...core.cpu.jit import Ints
from ...core.errors import TrainingError
from ...core.group import Group
from ...core.hashing import derive_key
from ..planning.grid import Grid
from ..planning.plan import LOSS, Plan
from .data_loader import ReplicaRows, permute
from .grad_reducer import GradientReducer
from .optimizer_step import OptimizerStep
from .parallel_passes import ParallelPasses, suits_parallel_passes
from .row_pages import RowPages
from .snapshots import WEIGHTS, Fragment
from .sparse_embeddings import SparseTables
from .stage import BoundGraph, Stage
from .tags import NORM_TAG, SPARSE_TAG


class StepRunner:
    """Runs a worker's schedule of passes for each step, and then updates its weights."""

    def __init__(self, plan: Plan, group: Group, threads: int) -> None:
        self._plan, self._group = plan, group
        grid = plan.grid
        replica, stage = divmod(group.rank, grid.n_stages)
        self._micro_batches = grid.find_micro_batches(replica)
        self.stage = Stage(plan, group, threads)
        layout, ranks = self.stage.plan.layout, grid.list_stage_ranks(stage)
        self._buckets = range(len(layout.buckets))
        self._optimizer = optimizer = OptimizerStep(plan, threads)
        self._parallel: ParallelPasses | None = None
        if suits_parallel_passes(plan, threads):  # They sum into the reducer's only buffer.
            self._reducer = GradientReducer(
                layout, self.stage.flat, Grid(1, 1, 1), group, optimizer
            )
            total = self._reducer.targets[0]
            self._parallel = ParallelPasses(self.stage, grid.n_micro_batches, total, threads)
        else:
            self._reducer = GradientReducer(layout, self.stage.flat, grid, group, optimizer)
        groups = dict.fromkeys(table.options for table in layout.tables)
        self._sparse = [
            SparseTables(self.stage, ranks, group, optimizer, options, SPARSE_TAG + 2 * i)
            for i, options in enumerate(groups)
        ]
        self._is_first_replica, self._input_names = replica == 0, plan.stage_inputs[stage]
        self._epoch, self._orders = -1, dict[int, Ints]()

    def step(self, step: int, stamp: int, rows: ReplicaRows) -> list[float]:
        """Take a step on the rows of a table that are its turn."""
        batching = self._plan.batching
        epoch, at = divmod(step, batching.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch, rows)
        picks = {i: order[batching.find_rows(i, at)] for i, order in self._orders.items()}
        return self.run(step, stamp, self._rows, picks, batching.count_batch_rows(at))

    def run(
        self, step: int, stamp: int, rows: ReplicaRows, picks: Mapping[int, Ints], batch_size: int
    ) -> list[float]:
        """Take a step, in which each micro-batch has the rows that it picks.

        Return each micro-batch's summed loss, which is 0 on all stages but one.
        """
        self.stage.transport.stamp, self.stage.loss_scale[...] = stamp, 1 / batch_size
        run_passes = self._run_in_parallel if self._parallel else self._run_schedule
        losses = run_passes(step, rows, picks, 1 / batch_size)
        self._update(step, stamp)
        return losses

    def _run_in_parallel(
        self, step: int, rows: ReplicaRows, picks: Mapping[int, Ints], loss_scale: float
    ) -> list[float]:
        assert self._parallel is not None
        graphs = self._parallel.forward(step, rows, picks).values()
        losses = [self._check_loss(float(bound.arrays[LOSS]), step) for bound in graphs]
        self._parallel.backward(loss_scale)
        for bound in graphs:
            for tables in self._sparse:
                tables.add(bound.arrays)
        return losses

    def _run_schedule(
        self, step: int, rows: ReplicaRows, picks: Mapping[int, Ints], loss_scale: float
    ) -> list[float]:
        stage, reducer, losses = self.stage, self._reducer, []
        in_flight: dict[int, BoundGraph] = {}
        reducer.begin(stage.transport.stamp)
        for is_backward, micro_batch in self._plan.schedules[self._group.rank]:
            indices = picks[micro_batch]
            if not len(indices):
                if is_backward:
                    reducer.skip(micro_batch)
            elif is_backward:
                on_bucket = functools.partial(reducer.add, micro_batch, len(indices) * loss_scale)
                stage.backward(in_flight[micro_batch], micro_batch, on_bucket)
                for tables in self._sparse:
                    tables.add(in_flight[micro_batch].arrays)
            else:
                gradients = reducer.targets[micro_batch]
                in_flight[micro_batch] = stage.load(micro_batch, rows, indices, gradients)
                loss = stage.forward(in_flight[micro_batch], micro_batch, step)
                losses.append(self._check_loss(loss, step))
        return losses

    def _check_loss(self, loss: float, step: int) -> float:
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}", step)
        return loss

    def list_fragments(self, *, to_save: bool) -> list[Fragment]:
        """Return all the state that this worker holds, or that part which no other one saves."""
        weights = self.stage.parameters.items()
        replicated = [Fragment(name, WEIGHTS, 0, array.reshape(-1)) for name, array in weights]
        replicated += [state for tables in self._sparse for state in tables.states]
        return self._reducer.states + (replicated if self._is_first_replica or not to_save else [])

    def check_weights(self, step: int) -> None:
        """Raise if a weight is not finite. The loss would show that only in the next step."""
        for name, array in self.stage.parameters.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{name!r} is no longer finite", step)

    def _update(self, step: int, stamp: int) -> None:
        """Reduce and apply the gradients. Clipping needs all the buckets before any is applied."""
        reducer, sparse, max_norm = self._reducer, self._sparse, self._plan.settings.clip_norm
        self._optimizer.begin_step(step)
        for tables in sparse:
            tables.reduce(stamp)
        collect = (lambda _: None) if self._parallel else reducer.collect
        if max_norm is not None:
            for bucket in self._buckets:
                collect(bucket)
            self._optimizer.clip(self._find_norm(step, stamp), max_norm)
        for bucket in self._buckets:
            if max_norm is None:
                collect(bucket)
            reducer.apply(bucket)
        for tables in sparse:
            tables.apply()
        reducer.gather()

    def _find_norm(self, step: int, stamp: int) -> float:
        """Return the norm of the whole model's gradients, over all the stages and replicas."""
        parts = [sum_to_limbs(np.empty(0)), *map(self._reducer.measure, self._buckets)]
        local = np.sum(parts + [tables.measure() for tables in self._sparse], axis=0)
        peers = [rank for rank in range(self._plan.grid.size) if rank != self._group.rank]
        for rank in peers:
            self._group.send(rank, stamp, local, NORM_TAG)
        total = local + sum(self._group.receive(rank, stamp, NORM_TAG) for rank in peers)
        norm = math.sqrt(round_limbs(total[None])[0])
        if not math.isfinite(norm):
            raise self._diverged("the gradients are not finite", step)
        return norm

    def _shuffle(self, epoch: int, rows: ReplicaRows) -> None:
        self._rows, pages = rows, RowPages.open(rows.fields)
        starts = self._plan.batching.list_subset_starts()
        for micro_batch in self._micro_batches:
            first = starts[micro_batch] - starts[self._micro_batches.start]
            size = starts[micro_batch + 1] - starts[micro_batch]
            key = derive_key(self._plan.settings.seed, "order", epoch, micro_batch)
            self._orders[micro_batch] = first + permute(key, size, range(size))
        if pages:
            self._orders = {i: pages.deal(order) for i, order in self._orders.items()}
            fields = {name: pages.copy_to_slots(rows.fields[name]) for name in self._input_names}
            self._rows = replace(rows, fields=fields)
        self._epoch = epoch

    def _diverged(self, what: str, step: int) -> TrainingError:
        epoch = f", in epoch {self._epoch + 1}" if self._epoch >= 0 else ""
        return TrainingError(
            f"training diverged: {what} at step {step + 1}{epoch}; lower the "
            "learning rate, or set clip_norm"
        )
