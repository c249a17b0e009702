"""One rank's side of training a network."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats2
from ...core.errors import ClusterError
from ...core.steps import Commit, Point, Progress, Resume, Scored, Window
from ...core.tensors import Parcel
from ...objectives import make_objective
from ...objectives.base import Objective
from ...objectives.monitor import Monitor, find_watched, name_losses
from ...objectives.weighted_rows import WeightedRows
from ...tables.schema.schema import Schema
from ...tables.shards.shard import ShardCache
from ...tables.shards.targets import Targets
from ..model.network import weights_to_table
from ..model.scaling import HELD_OUT
from ..planning.plan import Plan
from .data_loader import ReplicaRows, distribute_rows
from .snapshots import AVERAGE, BEST, Fragment, load_fragments, save_fragments
from .train_step import StepRunner

#: About this many points make the curve of the training loss.
_POINTS = 200
#: Weights are added to their average this many times an epoch.
_AVERAGED_PER_EPOCH = 4
#: In the average, the weights of a step count by this power of its number.
_AVERAGE_POWER = 10


class NetworkLearner:
    """Trains one rank's part of a network, and measures it. An idle rank only counts the steps."""

    def __init__(
        self, plan: Plan, schema: Schema, data: ShardCache, exchange: Exchange, resume: Resume
    ) -> None:
        self._plan, self._exchange, self._has_valid = plan, exchange, "valid" in data.shards
        self._data, state = data, data.job_state
        for part, shard in data.shards.items():
            shuffle = part == "train"
            state[part] = distribute_rows(plan, shard, exchange, state.get(part), shuffle=shuffle)
        rows: ReplicaRows = state["train"]
        self._scored_rows: ReplicaRows = state.get("valid", rows)
        self.unseen = sum((state[part].unseen for part in data.shards), Counter[str]())
        self._objective = self._bind_objective(self._scored_rows.read_targets(schema.target))
        targets = {k: state[k].read_targets(schema.target) for k in data.shards if k != "train"}
        #: The losses of the rows that were scored last, if the network has a loss of its own.
        self._row_losses, own_loss = np.empty(0), None
        if plan.scores_loss and self._has_valid:
            valid = targets["valid"]
            weighted = WeightedRows(valid.n_rows, valid.weights, exchange, data.pool)
            own_loss = "network_loss", lambda _: weighted.mean(self._row_losses.__getitem__)
        self._monitor = Monitor(
            {part: self._bind_objective(rows) for part, rows in targets.items()},
            stops_early=plan.settings.early_stopping is not None,
            own_loss=own_loss,
        )
        #: The held-out rows and their objective, if those decide which epoch is the best.
        self._watched: tuple[ReplicaRows, Objective] | None = None
        if plan.holdout and plan.settings.early_stopping is None:
            watched = rows.select_watched()
            self._watched = watched, self._bind_objective(watched.read_targets(schema.target))
        self._is_first_replica = exchange.rank < plan.grid.n_stages
        is_busy = exchange.rank < plan.grid.size
        self._runner = StepRunner(plan, exchange.group, data.pool.threads) if is_busy else None
        self._parameters = self._runner.stage.parameters if self._runner else {}
        self._progress, self._valid_loss = resume.progress, dict[str, float]()
        has_best = resume.progress.best_step > 0
        self._best = {name: np.empty_like(a) for name, a in self._parameters.items() if has_best}
        self._averages = bool(plan.holdout and plan.holdout.averages)
        self._mean = {name: a.copy() for name, a in self._parameters.items() if self._averages}
        if self._runner:
            copies = _list_fragments(self._best, BEST) + _list_fragments(self._mean, AVERAGE)
            load_fragments(
                resume.learned.table, self._runner.list_fragments(to_save=False) + copies
            )

    def run(self, window: Window) -> Commit:
        assert window.start == self._progress.step
        batching, losses, sizes = self._plan.batching, [], []
        rows = self._data.job_state["train"]
        curve, spacing = [], max(1, self._plan.n_steps // _POINTS)
        with np.errstate(all="ignore"):  # What is not finite is reported by step.
            for step in range(window.start + 1, window.stop + 1):
                stamp = self._exchange.next_stamp()
                losses.append(self._runner.step(step - 1, stamp, rows) if self._runner else [])
                sizes.append(batching.count_batch_rows((step - 1) % batching.steps_per_epoch))
                self._progress = replace(self._progress, step=step)
                if window.traces and step % spacing == 0:
                    mean = self._average(losses[-spacing:], sizes[-spacing:])
                    curve.append(Point(step, "train", "batch_loss", mean))
                self._update_average(step)
                if step % batching.steps_per_epoch == 0:
                    curve += self._end_epoch()
                    if self._is_exhausted():
                        break
        loss = {"batch_loss": self._average(losses, sizes), **self._valid_loss}
        digest, learned = self._compare_replicas(), self._save(window)
        return Commit(self._progress, self._is_exhausted(), loss, digest, learned, curve)

    def measure(self) -> dict[str, float]:
        """Go back to the best epoch's weights, if training could stop early, and measure those."""
        for name, array in self._best.items():
            np.copyto(self._parameters[name], array)
        self._measured = self._score(self._scored_rows)
        return self._objective.measure(self._measured)

    def measure_constant(self) -> float:
        target = self._plan.scaling.schema.target
        constant = self._bind_objective(
            self._data.shards["train"].read_targets(target)
        ).base_score()
        return self._objective.loss(constant[:, None].repeat(self._measured.shape[1], 1))

    def list_scored(self) -> Scored:
        return self._objective.list_scored(self._measured)

    def collect(self) -> Parcel | None:
        return Parcel(weights_to_table(self._parameters)) if self._is_first_replica else None

    def _bind_objective(self, rows: Targets) -> Objective:
        plan, pool = self._plan, self._data.pool
        return make_objective(
            plan.scaling.schema.target, plan.objective, rows, self._exchange, pool
        )

    def _average(self, losses: Sequence[Sequence[float]], sizes: Sequence[int]) -> float:
        """Return the mean loss per row over some steps, of these sizes, on all the ranks."""
        terms = np.array([x for step_losses in losses for x in step_losses])
        return float(self._exchange.sum_floats([terms])[0]) / sum(sizes)

    def _save(self, window: Window) -> Parcel | None:
        """Return this rank's part of the training state, if the window asks for it."""
        if not window.saves or self._runner is None:
            return None
        fragments = self._runner.list_fragments(to_save=True)
        if self._is_first_replica:
            fragments += _list_fragments(self._mean, AVERAGE)
            if self._progress.best_step > window.start:
                fragments += _list_fragments(self._best, BEST)
        return Parcel(save_fragments(fragments))

    def _update_average(self, step: int) -> None:
        n, rest = divmod(step, -(-self._plan.batching.steps_per_epoch // _AVERAGED_PER_EPOCH))
        for name, mean in () if rest else self._mean.items():
            mean += (self._parameters[name] - mean) * ((_AVERAGE_POWER + 1) / (n + _AVERAGE_POWER))

    @contextlib.contextmanager
    def _using_average(self) -> Iterator[None]:
        """Put the average in the place of the weights, if the network keeps one."""
        if self._averages:
            self._exchange.sum(np.zeros(1, np.int64))  # A peer may still be reading the weights.
        trained = {name: self._parameters[name].copy() for name in self._mean}
        for name, array in self._mean.items():
            np.copyto(self._parameters[name], array)
        yield
        for name, array in trained.items():
            np.copyto(self._parameters[name], array)

    def _end_epoch(self) -> list[Point]:
        """Check the weights, measure the losses on unseen rows, and keep the weights if best."""
        step, loss = self._progress.step, None
        if self._runner and (self._has_valid or self._watched or step == self._plan.n_steps):
            self._runner.check_weights(step - 1)
        with self._using_average():
            state = self._data.job_state
            points = self._monitor.measure(step, lambda part: self._score(state[part]))
            self._valid_loss = name_losses(points)
            if self._plan.settings.early_stopping is not None:
                loss = find_watched(points)
            if self._watched:
                loss = self._estimate_loss(*self._watched)
            if loss is not None and loss < self._progress.best_loss:
                self._progress = Progress(step, step, loss)
                self._best = {name: array.copy() for name, array in self._parameters.items()}
        return points

    def _is_exhausted(self) -> bool:
        plan = self._plan
        epochs = plan.settings.early_stopping or (plan.holdout.patience if plan.holdout else None)
        return self._progress.is_exhausted(epochs and epochs * plan.batching.steps_per_epoch)

    def _estimate_loss(self, rows: ReplicaRows, objective: Objective) -> float:
        """Return the loss that the network would have on rows that none of its members saw."""
        assert self._plan.holdout is not None
        scores = self._score_members(rows)
        is_held = rows.fields[HELD_OUT] if scores.size else np.empty((0, 1), bool)
        return self._plan.holdout.estimate_loss(scores, is_held, objective.loss)

    def _score(self, rows: ReplicaRows) -> Floats2:
        scores: Floats2 = self._score_members(rows)[0]
        return scores

    def _score_members(self, rows: ReplicaRows) -> Array:
        stamp = self._exchange.next_stamp()
        if self._runner is None:
            return np.empty((1, self._plan.scaling.schema.target.n_outputs, 0))
        scores, self._row_losses = self._runner.stage.score(rows, stamp)
        return scores

    def _compare_replicas(self) -> str:
        """Return a digest of the whole model, once each stage's replicas are seen to agree."""
        checksum, grid = 0, self._plan.grid
        if self._runner and grid.n_replicas > 1:
            checksum = zlib.crc32(self._runner.stage.flat.data)
        checksums = np.concatenate(self._exchange.all_gather(np.array([checksum]))).tolist()
        for rank in range(grid.size):
            if checksums[rank] != checksums[rank % grid.n_stages]:
                raise ClusterError(
                    f"workers {rank % grid.n_stages} and {rank} have different weights after step "
                    f"{self._progress.step}; check that they run the same Stampflow on "
                    "sound hardware"
                )
        return str(checksums[: grid.n_stages])


def _list_fragments(arrays: Mapping[str, Array], slot: int) -> list[Fragment]:
    return [Fragment(name, slot, 0, array.reshape(-1)) for name, array in arrays.items()]
