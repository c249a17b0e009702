"""Training on batches that come from the driver: its encoding of one, and each rank's step."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats2
from ...core.steps import Commit, Progress, Resume, Window
from ...core.tensors import Parcel
from ...graph.runtime.lowered import LoweredGraph
from ...tables.shards.shard import Shard
from ..model.network import weights_to_table
from ..model.scaling import LABEL, OFFSET, WEIGHT
from ..planning.grid import split_evenly
from ..planning.plan import Plan
from ..planning.tracing import TracedNetwork
from .data_loader import ReplicaRows
from .snapshots import load_fragments, save_fragments
from .train_step import StepRunner


class BatchPlan(NamedTuple):
    """A rank's plan, for a `BatchLearner`."""

    plan: Plan


@dataclass(frozen=True)
class BatchWindow(Window):
    """One step, with this rank's part of its batch of `n_rows`."""

    n_rows: int = 0
    fields: Mapping[str, Array] = field(default_factory=dict)
    #: This rank's graphs for the sizes of micro-batch that are new to it.
    graphs: Mapping[int, LoweredGraph] = field(default_factory=dict)


def encode_batch(traced: TracedNetwork, shard: Shard) -> tuple[dict[str, Array], Counter[str]]:
    """Return copies of a batch's rows as the network's inputs, and the unseen categories."""
    scaling, types = traced.scaling, traced.inputs
    fields = {name: np.empty((shard.n_rows, *t.sizes), t.dtype) for name, t in types.items()}

    def store(start: int, values: Floats2) -> None:
        for name, block in scaling.encode(values).items():
            if name in fields:
                fields[name][start : start + len(block)] = block

    targets = shard.read_targets(scaling.schema.target)
    if LABEL in fields:
        labels = scaling.scale_labels(targets.labels)
        fields[LABEL][...] = labels.T if len(labels) > 1 else labels[0]
    if WEIGHT in fields:
        weights = np.ones(shard.n_rows) if targets.weights is None else targets.weights
        fields[WEIGHT][...] = weights / (math.fsum(weights) / shard.n_rows)
    if targets.offsets is not None:
        fields[OFFSET][...] = targets.offsets.T / scaling.label_scales
    return fields, shard.stream(scaling.schema.features, store, finite=True)


def deal_batch(
    plan: Plan,
    n_workers: int,
    step: int,
    fields: Mapping[str, Array],
    graphs: Mapping[int, Sequence[LoweredGraph]],
    saves: bool,
) -> list[BatchWindow]:
    """Return each rank's window. The micro-batches are even runs of the rows."""
    grid, n_rows = plan.grid, len(next(iter(fields.values())))
    windows = [BatchWindow(step, step + 1, saves, n_rows=n_rows)] * n_workers
    for rank in range(grid.size):
        replica, stage = divmod(rank, grid.n_stages)
        run = grid.find_micro_batches(replica)
        rows = slice(*(n_rows * i // grid.n_micro_batches for i in (run.start, run.stop)))
        own = {name: fields[name][rows] for name in plan.stage_inputs[stage]}
        parts = {size: stages[stage] for size, stages in graphs.items()}
        windows[rank] = replace(windows[rank], fields=own, graphs=parts)
    return windows


class BatchLearner:
    """One rank's side of a `Trainer`: it takes one step on each batch that the driver sends."""

    def __init__(self, plan: Plan, threads: int, exchange: Exchange, resume: Resume) -> None:
        self._grid, self._exchange, self.unseen = plan.grid, exchange, Counter[str]()
        is_busy = exchange.rank < plan.grid.size
        self._runner = StepRunner(plan, exchange.group, threads) if is_busy else None
        self._step = resume.progress.step
        if self._runner:
            load_fragments(resume.learned.table, self._runner.list_fragments(to_save=False))

    def run(self, window: BatchWindow) -> Commit:
        """The commit's `loss` has the summed loss of each of this rank's micro-batches."""
        grid, runner, stamp = self._grid, self._runner, self._exchange.next_stamp()
        progress, self._step = Progress(window.stop), window.stop
        if runner is None:
            return Commit(progress, False, {}, "", None)
        runner.stage.graphs |= window.graphs
        own = grid.find_micro_batches(self._exchange.rank // grid.n_stages)
        runs = {i: split_evenly(window.n_rows, i, grid.n_micro_batches) for i in own}
        indices = {i: np.array(run, np.int64) - runs[own[0]].start for i, run in runs.items()}
        rows = ReplicaRows(sum(map(len, runs.values())), window.fields, self.unseen)
        with np.errstate(all="ignore"):
            losses = runner.run(window.start, stamp, rows, indices, window.n_rows)
        saved = (
            Parcel(save_fragments(runner.list_fragments(to_save=True))) if window.saves else None
        )
        return Commit(progress, False, {str(i): x for i, x in enumerate(losses)}, "", saved)

    def collect(self) -> Parcel | None:
        if self._runner is None or self._exchange.rank >= self._grid.n_stages:
            return None
        self._runner.check_weights(self._step - 1)
        return Parcel(weights_to_table(self._runner.stage.parameters))
