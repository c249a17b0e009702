"""One rank's side of training a network."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Floats2
from ...core.errors import ClusterError
from ...core.steps import Commit, Point, Progress, Resume, Scored, Window
from ...core.tensors import Parcel
from ...objectives import make_objective
from ...objectives.base import Objective
from ...tables.schema.schema import Schema
from ...tables.shards.shard import ShardCache
from ...tables.shards.targets import Targets
from ..model.network import weights_to_table
from ..planning.plan import Plan
from .data_loader import RAW_LABELS, RAW_WEIGHTS, ReplicaRows, distribute_rows
from .snapshots import BEST, Fragment, load_fragments, save_fragments
from .train_step import StepRunner

#: About this many points make the curve of the training loss.
_POINTS = 200


class NetworkLearner:
    """The `Learner` of networks. A rank beyond the grid only counts the steps."""

    def __init__(
        self, plan: Plan, schema: Schema, data: ShardCache, exchange: Exchange, resume: Resume
    ) -> None:
        self._plan, self._exchange, self._has_valid = plan, exchange, "valid" in data.shards
        self._data, pool, state = data, data.pool, data.job_state
        for part in ("train", "valid") if self._has_valid else ("train",):
            shard, shuffle = data.shards[part], part == "train"
            state[part] = distribute_rows(plan, shard, exchange, state.get(part), shuffle=shuffle)
        rows: ReplicaRows = state["train"]
        self._scored_rows: ReplicaRows = state.get("valid", rows)
        self.unseen: Counter[str] = self._scored_rows.unseen
        target, fields = schema.target, self._scored_rows.fields
        labels = fields.get(RAW_LABELS, np.empty((0, len(target.labels))))
        targets = Targets(np.ascontiguousarray(labels.T), fields.get(RAW_WEIGHTS))
        self._objective = self._bind_objective(targets)
        self._is_first_replica = exchange.rank < plan.grid.n_stages
        is_busy = exchange.rank < plan.grid.size
        self._runner = StepRunner(plan, rows, exchange.group, pool.threads) if is_busy else None
        self._parameters = self._runner.stage.parameters if self._runner else {}
        self._progress, self._valid_loss = resume.progress, dict[str, float]()
        has_best = resume.progress.best_step > 0
        self._best = {name: np.empty_like(a) for name, a in self._parameters.items() if has_best}
        if self._runner:
            fragments = self._runner.list_fragments(to_save=False) + self._list_best()
            load_fragments(resume.learned.table, fragments)

    def run(self, window: Window) -> Commit:
        assert window.start == self._progress.step
        batching, losses, sizes = self._plan.batching, [], []
        curve, spacing = [], max(1, self._plan.n_steps // _POINTS)
        with np.errstate(all="ignore"):  # What is not finite is reported by step.
            for step in range(window.start + 1, window.stop + 1):
                stamp = self._exchange.next_stamp()
                losses.append(self._runner.step(step - 1, stamp) if self._runner else [])
                sizes.append(batching.count_batch_rows((step - 1) % batching.steps_per_epoch))
                self._progress = replace(self._progress, step=step)
                if window.traces and step % spacing == 0:
                    mean = self._average(losses[-spacing:], sizes[-spacing:])
                    curve.append(Point(step, "train", "batch_loss", mean))
                if step % batching.steps_per_epoch == 0:
                    self._end_epoch()
                    curve += [Point(step, "valid", name, x) for name, x in self._valid_loss.items()]
                    if self._is_exhausted():
                        break
        loss = {"batch_loss": self._average(losses, sizes), **self._valid_loss}
        digest, learned = self._compare_replicas(), self._save(window)
        return Commit(self._progress, self._is_exhausted(), loss, digest, learned, curve)

    def measure(self) -> dict[str, float]:
        """Go back to the best epoch's weights, if training could stop early, and measure those."""
        for name, array in self._best.items():
            np.copyto(self._parameters[name], array)
        self._measured = self._score()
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
        if self._is_first_replica and self._progress.best_step > window.start:
            fragments += self._list_best()
        return Parcel(save_fragments(fragments))

    def _list_best(self) -> list[Fragment]:
        return [Fragment(name, BEST, 0, array.reshape(-1)) for name, array in self._best.items()]

    def _end_epoch(self) -> None:
        """Check the weights, measure the validation loss, and keep the weights if it is best."""
        step = self._progress.step
        if self._runner and (self._has_valid or step == self._plan.n_steps):
            self._runner.check_weights(step - 1)
        if self._has_valid:
            loss = self._objective.loss(self._score())
            self._valid_loss = {self._objective.loss_name: loss}
            if self._plan.settings.early_stopping is not None and loss < self._progress.best_loss:
                self._progress = Progress(step, step, loss)
                self._best = {name: array.copy() for name, array in self._parameters.items()}

    def _is_exhausted(self) -> bool:
        epochs = self._plan.settings.early_stopping
        return self._progress.is_exhausted(epochs and epochs * self._plan.batching.steps_per_epoch)

    def _score(self) -> Floats2:
        stamp = self._exchange.next_stamp()
        if self._runner is None:
            return np.empty((self._plan.scaling.schema.target.n_outputs, 0))
        return self._runner.stage.score(self._scored_rows, stamp)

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
