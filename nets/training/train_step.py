"""One training step on one worker: its passes, the gradient all-reduce and the update."""

import functools
import math

import numpy as np

from ...accumulators.exact import round_limbs, sum_to_limbs
from ...core.cpu.jit import Floats2, Ints
from ...core.errors import TrainingError
from ...core.group import Group
from ...core.hashing import derive_key
from ...core.tensors import allocate
from ...graph.runtime.communication import GroupTransport
from ..planning.pipeline import count_in_flight
from ..planning.plan import Plan
from .data_loader import ReplicaRows
from .grad_reducer import Reducer
from .optimizer_step import OptimizerStep
from .shuffling import permute
from .snapshots import WEIGHTS, Fragment
from .sparse_embeddings import SparseTables
from .stage import BoundProgram, Stage
from .tags import NORM_TAG


class StepRunner:
    """Runs a worker's schedule of passes for each step, and then updates its weights."""

    def __init__(self, plan: Plan, rows: ReplicaRows, group: Group, threads: int) -> None:
        self._plan, self._rows, self._group = plan, rows, group
        grid = plan.grid
        replica, stage = divmod(group.rank, grid.n_stages)
        stage_plan = plan.stages[stage]
        self._micro_batches, self._actions = (
            grid.find_micro_batches(replica),
            plan.schedules[group.rank],
        )
        self._n_workspaces = count_in_flight(self._actions)
        self._buckets = range(len(stage_plan.layout.buckets))
        self._transport = GroupTransport(group, first_rank=group.rank - stage)
        size, has_peers = stage_plan.layout.size, grid.n_replicas > 1
        flat = group.allocate(size, "float32") if has_peers else allocate((size,), "float32")
        #: All the stage's dense parameters, in memory that other replicas can read.
        self.flat = flat
        self._stage = Stage(plan, stage_plan, flat, self._transport, threads)
        self.parameters = self._stage.parameters
        self._optimizer = optimizer = OptimizerStep(plan, threads)
        self._reducer = Reducer(stage_plan.layout, flat, grid, group, optimizer)
        ranks = grid.list_stage_ranks(stage)
        self._sparse = (
            SparseTables(self.parameters, stage_plan.lookups, ranks, group, optimizer)
            if stage_plan.lookups
            else None
        )
        self._is_first_replica = replica == 0
        self._epoch, self._orders = -1, dict[int, Ints]()

    def step(self, step: int, stamp: int) -> list[float]:
        """Take a step. Return each micro-batch's summed loss, which is 0 on all stages but one."""
        batching, reducer = self._plan.batching, self._reducer
        epoch, step_in_epoch = divmod(step, batching.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        loss_scale, losses, in_flight = (
            1 / batching.count_batch_rows(step_in_epoch),
            [],
            dict[int, BoundProgram](),
        )
        self._transport.stamp = stamp
        reducer.begin(stamp)
        for is_backward, micro_batch in self._actions:
            indices = self._orders[micro_batch][batching.find_rows(micro_batch, step_in_epoch)]
            if not len(indices):
                if is_backward:
                    reducer.skip(micro_batch)
            elif is_backward:
                on_bucket = functools.partial(reducer.add, micro_batch, len(indices) * loss_scale)
                self._stage.backward(in_flight[micro_batch], micro_batch, loss_scale, on_bucket)
                if self._sparse:
                    self._sparse.add(in_flight[micro_batch].arrays)
            else:
                workspace_index = micro_batch % self._n_workspaces
                in_flight[micro_batch] = self._stage.find_program(
                    len(indices), workspace_index, reducer.targets[micro_batch]
                )
                losses.append(
                    self._stage.forward(
                        in_flight[micro_batch], self._rows, indices, step, micro_batch
                    )
                )
                if not math.isfinite(losses[-1]):
                    raise self._diverged(f"the loss is {losses[-1]}", step)
        self._update(step, stamp)
        return losses

    def score(self, rows: ReplicaRows, stamp: int) -> Floats2:
        self._transport.stamp = stamp
        return self._stage.score(rows)

    def list_fragments(self, *, to_save: bool) -> list[Fragment]:
        """Return all the state that this worker holds, or that part which no other one saves."""
        replicated = [
            Fragment(name, WEIGHTS, 0, a.reshape(-1)) for name, a in self.parameters.items()
        ]
        replicated += self._sparse.states if self._sparse else []
        return self._reducer.states + (replicated if self._is_first_replica or not to_save else [])

    def check_weights(self, step: int) -> None:
        """Raise if a weight is not finite. The loss would show that only in the next step."""
        for name, array in self.parameters.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{name!r} is no longer finite", step)

    def _update(self, step: int, stamp: int) -> None:
        """Reduce and apply the gradients. Clipping needs all the buckets before any is applied."""
        reducer, sparse, max_norm = self._reducer, self._sparse, self._plan.settings.clip_norm
        self._optimizer.begin_step(step)
        if sparse:
            sparse.reduce(stamp)
        if max_norm is not None:
            for number in self._buckets:
                reducer.collect(number)
            self._optimizer.clip(self._find_norm(step, stamp), max_norm)
        for number in self._buckets:
            if max_norm is None:
                reducer.collect(number)
            reducer.apply(number)
        if sparse:
            sparse.apply()
        reducer.gather()

    def _find_norm(self, step: int, stamp: int) -> float:
        """Return the norm of the whole model's gradients, over all the stages and replicas."""
        parts = [sum_to_limbs(np.empty(0)), *map(self._reducer.measure, self._buckets)]
        local = np.sum(parts + ([self._sparse.measure()] if self._sparse else []), axis=0)
        peers = [rank for rank in range(self._plan.grid.size) if rank != self._group.rank]
        for rank in peers:
            self._group.send(rank, stamp, local, NORM_TAG)
        total = local + sum(self._group.receive(rank, stamp, NORM_TAG) for rank in peers)
        norm = math.sqrt(round_limbs(total[None])[0])
        if not math.isfinite(norm):
            raise self._diverged("the gradients are not finite", step)
        return norm

    def _shuffle(self, epoch: int) -> None:
        """Draw this epoch's order of the rows of each micro-batch's subset."""
        starts = self._plan.batching.list_subset_starts()
        for micro_batch in self._micro_batches:
            first, size = (
                starts[micro_batch] - starts[self._micro_batches.start],
                starts[micro_batch + 1] - starts[micro_batch],
            )
            key = derive_key(self._plan.settings.seed, "order", epoch, micro_batch)
            self._orders[micro_batch] = first + permute(key, size, range(size))
        self._epoch = epoch

    def _diverged(self, what: str, step: int) -> TrainingError:
        epoch = step // self._plan.batching.steps_per_epoch
        return TrainingError(
            f"training diverged: {what} at step {step + 1}, in epoch {epoch + 1}; lower the "
            "learning rate, or set clip_norm"
        )
