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
from ...tables.shards.shard import ShardCache
from ...tables.shards.targets import Targets
from ..model.network import to_table
from ..planning.plan import Plan
from .data_loader import MASS, TRUTH, Rows, deal_in_order, deal_into_lanes
from .snapshots import BEST, Fragment, load_fragments, save_fragments
from .train_step import Stepper

#: About this many points make the curve of the training loss.
_POINTS = 200


class Trainer:
    """A `Learner` whose steps are optimizer steps. A rank beyond the grid only keeps count."""

    def __init__(self, plan: Plan, held: ShardCache, exchange: Exchange, resume: Resume) -> None:
        self._plan, self._exchange, self._has_valid = plan, exchange, "valid" in held.shards
        pool = held.pool
        for part, deal in (("train", deal_into_lanes), ("valid", deal_in_order)):
            if part in held.shards:
                held.job_state[part] = deal(
                    plan, held.shards[part], exchange, held.job_state.get(part)
                )
        rows: Rows = held.job_state["train"]
        self._watched: Rows = held.job_state.get("valid", rows)
        self.unseen: Counter[str] = self._watched.unseen
        target, fields = plan.scaling.schema.target, self._watched.fields
        labels = fields.get(TRUTH, np.empty((0, len(target.labels))))
        targets = Targets(np.ascontiguousarray(labels.T), fields.get(MASS))
        self._objective = make_objective(target, plan.objective, targets, exchange, pool)
        is_busy = exchange.rank < plan.grid.size
        self._stepper = Stepper(plan, rows, exchange.group, pool.threads) if is_busy else None
        self._parameters = self._stepper.parameters if self._stepper else {}
        self._progress, self._valid_loss = resume.progress, dict[str, float]()
        has_best = resume.progress.best_step > 0
        self._best = {name: np.empty_like(a) for name, a in self._parameters.items() if has_best}
        if self._stepper:
            load_fragments(
                resume.learned.table,
                self._stepper.list_fragments(to_save=False) + self._list_best(),
            )

    def run(self, window: Window) -> Commit:
        assert window.start == self._progress.step
        batching, losses, sizes = self._plan.batching, [], []
        curve, spacing = [], max(1, self._plan.n_steps // _POINTS)
        with np.errstate(all="ignore"):  # What is not finite is reported by step.
            for step in range(window.start + 1, window.stop + 1):
                stamp = self._exchange.take_stamp()
                losses.append(self._stepper.step(step - 1, stamp) if self._stepper else [])
                sizes.append(batching.count_batch((step - 1) % batching.steps_per_epoch))
                self._progress = replace(self._progress, step=step)
                if window.traces and step % spacing == 0:
                    mean = self._average(losses[-spacing:], sizes[-spacing:])
                    curve.append(Point(step, "train", "batch_loss", mean))
                if step % batching.steps_per_epoch == 0:
                    is_over = self._end_epoch()
                    curve += [Point(step, "valid", *pair) for pair in self._valid_loss.items()]
                    if is_over:
                        break
        loss = {"batch_loss": self._average(losses, sizes), **self._valid_loss}
        outcome = self._progress, self._is_exhausted(), loss
        return Commit(*outcome, self._compare_replicas(), self._save(window), curve)

    def measure(self) -> dict[str, float]:
        """Go back to the best epoch's weights, if training could stop early, and measure those."""
        for name, array in self._best.items():
            np.copyto(self._parameters[name], array)
        self._measured = self._score()
        return self._objective.measure(self._measured)

    def list_scored(self) -> Scored:
        return self._objective.list_scored(self._measured)

    def collect(self) -> Parcel | None:
        is_first_replica = self._exchange.rank < self._plan.grid.n_stages
        return Parcel(to_table(self._parameters)) if is_first_replica else None

    def _average(self, losses: Sequence[Sequence[float]], sizes: Sequence[int]) -> float:
        (total,) = self._exchange.sum_floats([np.array([x for own in losses for x in own])])
        return float(total) / sum(sizes)

    def _save(self, window: Window) -> Parcel | None:
        if not window.saves or self._stepper is None:
            return None
        is_new = (
            self._progress.best_step > window.start
            and self._exchange.rank < self._plan.grid.n_stages
        )
        return Parcel(
            save_fragments(self._stepper.list_fragments(to_save=True) + self._list_best() * is_new)
        )

    def _list_best(self) -> list[Fragment]:
        return [Fragment(name, BEST, 0, array.reshape(-1)) for name, array in self._best.items()]

    def _end_epoch(self) -> bool:
        """Validate, and return whether to stop."""
        step = self._progress.step
        if self._stepper and (self._has_valid or step == self._plan.n_steps):
            self._stepper.check_weights(step - 1)
        if self._has_valid:
            loss = self._objective.loss(self._score())
            self._valid_loss = {self._objective.loss_name: loss}
            if self._plan.early_stopping is not None and loss < self._progress.best_loss:
                self._progress = Progress(step, step, loss)
                self._best = {name: array.copy() for name, array in self._parameters.items()}
        return self._is_exhausted()

    def _is_exhausted(self) -> bool:
        patience = self._plan.early_stopping
        return self._progress.is_exhausted(
            patience and patience * self._plan.batching.steps_per_epoch
        )

    def _score(self) -> Floats2:
        stamp = self._exchange.take_stamp()
        if self._stepper is None:
            return np.empty((self._plan.scaling.schema.target.n_outputs, 0))
        return self._stepper.score(self._watched, stamp)

    def _compare_replicas(self) -> str:
        """Return a digest of the whole model, once each stage's replicas are seen to agree."""
        checksum, grid = 0, self._plan.grid
        if self._stepper and grid.n_replicas > 1:
            checksum = zlib.crc32(self._stepper.flat.data)
        found = np.concatenate(self._exchange.gather(np.array([checksum]))).tolist()
        for rank in range(grid.size):
            if found[rank] != found[rank % grid.n_stages]:
                raise ClusterError(
                    f"workers {rank % grid.n_stages} and {rank} have different weights after step "
                    f"{self._progress.step}; check that they run the same Stampflow on "
                    "sound hardware"
                )
        return str(found[: grid.n_stages])
