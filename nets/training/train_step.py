"""One optimizer step, as a worker in the grid takes it."""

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
from .data_loader import Rows
from .grad_reducer import Reducer
from .optimizer_step import Updater
from .shuffling import permute
from .snapshots import WEIGHTS, Fragment
from .sparse_embeddings import SparseTables
from .stage import Bound, Stage
from .tags import NORM


class Stepper:
    def __init__(self, plan: Plan, rows: Rows, group: Group, threads: int) -> None:
        self._plan, self._rows, self._group = plan, rows, group
        grid = plan.grid
        replica, stage = divmod(group.rank, grid.n_stages)
        own = plan.stages[stage]
        self._lanes, self._actions = grid.find_lanes(replica), plan.schedules[group.rank]
        self._n_slots = count_in_flight(self._actions)
        self._buckets = range(len(own.layout.buckets))
        self._port = GroupTransport(group, first_rank=group.rank - stage)
        flat = (
            group.allocate(own.layout.size, "float32")
            if grid.n_replicas > 1
            else allocate((own.layout.size,), "float32")
        )
        self.flat = flat
        self._stage = Stage(plan, own, flat, self._port, threads)
        self.parameters = self._stage.parameters
        self._updater = updater = Updater(plan, threads)
        self._reducer = Reducer(own.layout, flat, grid, group, updater)
        tables = [self.parameters[table.name] for table in own.layout.tables]
        copies = grid.list_copies(stage)
        self._sparse = SparseTables(tables, own.lookups, copies, group, updater) if tables else None
        self._own, self._is_first_replica = own, replica == 0
        self._epoch, self._orders = -1, dict[int, Ints]()

    def step(self, step: int, stamp: int) -> list[float]:
        """Return the summed loss of each lane that this worker has the loss of."""
        batching, reducer = self._plan.batching, self._reducer
        epoch, turn = divmod(step, batching.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        share, losses, flying = 1 / batching.count_batch(turn), [], dict[int, Bound]()
        self._port.stamp = stamp
        reducer.begin(stamp)
        for is_backward, lane in self._actions:
            chosen = self._orders[lane][batching.find_rows(lane, turn)]
            if not len(chosen):
                if is_backward:
                    reducer.skip(lane)
            elif is_backward:
                on_bucket = functools.partial(reducer.add, lane, len(chosen) * share)
                self._stage.backward(flying[lane], lane, share, on_bucket)
                if self._sparse:
                    self._sparse.add(flying[lane].arrays)
            else:
                slot = lane % self._n_slots
                flying[lane] = self._stage.find(len(chosen), slot, reducer.targets[lane])
                losses.append(self._stage.forward(flying[lane], self._rows, chosen, step, lane))
                if not math.isfinite(losses[-1]):
                    raise self._diverged(f"the loss is {losses[-1]}", step)
        self._update(step, stamp)
        return losses

    def score(self, rows: Rows, stamp: int) -> Floats2:
        self._port.stamp = stamp
        return self._stage.score(rows)

    def list_fragments(self, *, to_save: bool) -> list[Fragment]:
        """Return all the state that this worker holds, or that part which no other one saves."""
        copied = [Fragment(name, WEIGHTS, 0, a.reshape(-1)) for name, a in self.parameters.items()]
        states = self._sparse.list_states() if self._sparse else []
        for table, own in zip(self._own.layout.tables, states, strict=True):
            copied += [
                Fragment(table.name, slot, 0, a.reshape(-1)) for slot, a in enumerate(own, 1)
            ]
        return self._reducer.states + (copied if self._is_first_replica or not to_save else [])

    def check_weights(self, step: int) -> None:
        """A loss shows bad weights only in the step after the one that made them."""
        for name, array in self.parameters.items():
            if not np.isfinite(array).all():
                raise self._diverged(f"{name!r} is no longer finite", step)

    def _update(self, step: int, stamp: int) -> None:
        reducer, sparse, clips = self._reducer, self._sparse, self._plan.clip_norm is not None
        self._updater.begin_step(step)
        if sparse:
            sparse.send(stamp)
            sparse.collect(stamp)
        if clips:
            for number in self._buckets:
                reducer.collect(number)
            self._updater.clip(self._find_norm(step, stamp))
        for number in self._buckets:
            if not clips:
                reducer.collect(number)
            reducer.apply(number)
        if sparse:
            sparse.apply()
        reducer.gather()

    def _find_norm(self, step: int, stamp: int) -> float:
        parts = [sum_to_limbs(np.empty(0)), *map(self._reducer.measure, self._buckets)]
        own = np.sum(parts + ([self._sparse.measure()] if self._sparse else []), axis=0)
        peers = [rank for rank in range(self._plan.grid.size) if rank != self._group.rank]
        for rank in peers:
            self._group.send(rank, stamp, own, NORM)
        total = own + sum(self._group.receive(rank, stamp, NORM) for rank in peers)
        norm = math.sqrt(round_limbs(total[None])[0])
        if not math.isfinite(norm):
            raise self._diverged("the gradients are not finite", step)
        return norm

    def _shuffle(self, epoch: int) -> None:
        batching, start = self._plan.batching, 0
        for lane in self._lanes:
            size = batching.count_before(lane, batching.n_rows)
            key = derive_key(self._plan.seed, "order", epoch, lane)
            self._orders[lane], start = start + permute(key, size, range(size)), start + size
        self._epoch = epoch

    def _diverged(self, what: str, step: int) -> TrainingError:
        epoch = step // self._plan.batching.steps_per_epoch
        return TrainingError(
            f"training diverged: {what} at step {step + 1}, in epoch {epoch + 1}; lower the "
            "learning rate, or set clip_norm"
        )
