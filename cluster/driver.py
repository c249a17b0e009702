"""The driver: a plain class that schedules a job in windows, commits each, and recovers."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..actors.families import Settings, find_family
from ..actors.job import Job
from ..actors.scoring import PackedModel
from ..core.cpu.spill import MemoryLimit
from ..core.errors import ClusterError, SettingError, TrainingError
from ..core.events import EventLogger
from ..core.settings import list_settings
from ..core.steps import VALID, Commit, Resume, Scored, State, TrainingStrategy, Window
from ..objectives import find_objective
from ..objectives.registry import check_target
from ..tables.schema.schema import Schema, describe_unseen
from ..tables.trained_model import TrainedModel
from .checkpoints import CheckpointFolderError, Checkpoints
from .history import find_best_step, tabulate_history
from .loading import LoadedData, TableLoader, TrainingData
from .preflight import check_arithmetic, open_devices
from .recovery import Recovery
from .stragglers import StragglerWatch
from .worker_group import JobProxy, WorkerGroup

#: Long enough that a call to the workers costs nothing, short enough to show progress.
_WINDOW_S = 1.0
#: The first window's time says little, since kernels load in it. So windows grow by steps.
_WINDOW_GROWTH = 8
#: A window lasts a second for each this many bytes that its commit moves, which keeps that cheap.
_COMMIT_BYTES_PER_S = 8 << 20
_CHECKPOINT_S = 60.0
#: A loss that ends this many times as high as it began is warned of.
_DIVERGED = 3.0
#: Losses that differ by less than this share count as equal.
_ROUNDING = 1e-4
#: About this many scores are kept of a job that is traced.
_SCORED_CELLS = 200_000

Metrics = dict[str, float]
#: Takes the steps so far and the latest losses. If it returns True, the job ends there.
Callback = Callable[[int, dict[str, float]], bool | None]


@dataclass(frozen=True)
class JobSpec:
    """What a job is to do."""

    data: TrainingData
    settings: Settings
    #: A model to go on from.
    initial: PackedModel | None = None
    callbacks: Sequence[Callback] = ()
    #: Whether to report learning curves and the workers' times, and to keep some scored rows.
    traces: bool = False
    memory: MemoryLimit | None = None

    @property
    def measured_on(self) -> str:
        return "train" if self.data.valid is None and not self.settings.holds_out else "valid"


class TrainResult(NamedTuple):
    """The model that a job trained, and the record of its training."""

    schema: Schema
    model: TrainedModel
    #: What the model records of its training, as JSON values.
    run: dict[str, Any]
    recoveries: int
    #: If the job was traced: from each worker, a random share of the rows that were measured.
    scored: Sequence[Scored]


def choose_window_s(commit_bytes: int) -> float:
    """Return how long to train between two commits of this size."""
    return max(_WINDOW_S, commit_bytes / _COMMIT_BYTES_PER_S)


def next_window(last: Window, seconds: float, n_steps: int, commit_bytes: int = 0) -> Window:
    """Return the window that follows one which took `seconds`."""
    length, wanted_s = last.stop - last.start, choose_window_s(commit_bytes)
    fitting = max(1, min(int(length * wanted_s / max(seconds, 1e-9)), _WINDOW_GROWTH * length))
    return replace(last, start=last.stop, stop=min(n_steps, last.stop + fitting))


class Driver:
    """Runs one job as a series of attempts, each a generation that starts from the last commit."""

    def __init__(
        self,
        spec: JobSpec,
        workers: WorkerGroup,
        logger: EventLogger,
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        self._workers, self._logger, self._spec = workers, logger, spec
        self._checkpoints, self._checkpoint_every = checkpoints, checkpoint_every
        self._recovery = Recovery(workers, logger)
        self._loader = TableLoader(spec.data, spec.settings, logger, spec.initial)
        self._strategy: TrainingStrategy | None = None
        #: The last commit. It is replaced whole, so an interrupt never finds half of one.
        self._state: State | None = None
        self._first_losses: dict[str, float] = {}
        self._saved_at = time.monotonic()
        self._has_started = False

    def train(self) -> TrainResult:
        try:
            return self._recovery.run_with_retries(
                self._attempt, lambda: self._state.generation if self._state else 0
            )
        except TrainingError:  # Its settings must change, so nothing will resume it.
            raise
        except BaseException:
            self._save()
            if self._checkpoints and self._checkpoints.saved_step:
                self._logger.say(
                    f"The checkpoint is at step {self._checkpoints.saved_step}. The same command "
                    "goes on from there."
                )
            raise

    def _attempt(self, job: JobProxy) -> TrainResult | None:
        """Go on from the last commit. Return None to ask for another attempt, with no failure."""
        family = self._spec.settings.family
        open_devices(job, family, self._logger, is_under_way=self._strategy is not None)
        if self._spec.memory:
            job.call_all(Job.limit_memory, self._spec.memory)
        data, strategy = self._loader.load_for(
            job, lambda data: self._strategy or self._make_strategy(job, data)
        )
        self._strategy = strategy
        state = self._state = self._state or self._find_first_state(job, data, strategy)
        if job.generation < state.generation:  # A checkpoint's stamps were greater than ours.
            return None
        self._start(job, data, strategy, state)
        if not self._run_windows(job, strategy, state):
            return None
        self._save()
        metrics, state = job.call_all(Job.measure)[0], self._state
        has_diverged = self._warn_if_diverged(metrics, data.schema)
        if self._spec.measured_on == "valid" and state.progress.step and not has_diverged:
            self._warn_if_useless(metrics, job.call_all(Job.measure_constant)[0], data.schema)
        model = strategy.finish(state, list(filter(None, job.call_all(Job.collect))))
        train = data.label_stats["train"]
        n_scores = data.schema.target.n_outputs * data.label_stats.get("valid", train).n_rows
        traces = self._spec.traces
        scored = job.call_all(Job.sample_scored, _SCORED_CELLS / n_scores) if traces else ()
        run = {
            "rows": train.n_rows,
            "steps": state.progress.step,
            "rows_without_label": train.n_unlabelled,
            "metrics": metrics,
            "measured_on": self._spec.measured_on,
        }
        run |= self._record_validation(job, PackedModel(data.schema, model), metrics, strategy)
        return TrainResult(data.schema, model, run, self._recovery.count, scored)

    def _record_validation(
        self, job: JobProxy, packed: PackedModel, metrics: Metrics, strategy: TrainingStrategy
    ) -> dict[str, Any]:
        """Return the history, the best round, and the metrics of each of several tables."""
        state, data, initial = self._state, self._spec.data, self._spec.initial
        assert state is not None
        record: dict[str, Any] = {}
        if state.history:
            record["history"] = tabulate_history(state.history, strategy.period, data.name_part)
        if best_step := find_best_step(state):
            earlier = initial.model.summarize().get("rounds", 0) if initial else 0
            record["best_round"] = earlier + best_step // strategy.period
        if data.others:
            arguments = packed, self._spec.settings.extract_objective()
            record["metrics_by_table"] = {
                name: job.call_all(Job.evaluate, *arguments, f"{VALID}:{name}")[0][0]
                for name in data.others
            } | {data.valid_name: metrics}
        return record

    def _make_strategy(self, job: JobProxy, data: LoadedData) -> TrainingStrategy:
        """Tell the user what will be trained, and have its family plan the job."""
        settings, initial = self._spec.settings, self._loader.initial
        schema, n_rows = data.schema, data.label_stats["train"].n_rows
        target, features = schema.target, schema.features
        choice = " (chosen from the label)" if settings.objective == "auto" else ""
        classes = f", {len(target.classes)} classes" if target.classes else ""
        n_categorical = sum(feature.kind.is_categorical for feature in features)
        self._logger.say(
            f"Objective {target.objective}{choice}: {n_rows:,} rows, "
            f"{len(features):,} features ({n_categorical:,} categorical){classes}; "
            f"{len(job)} worker(s) of {self._workers.threads} thread(s)."
        )
        if target.objective == "binary" and settings.positive is None and not target.is_soft:
            self._logger.say(
                f"The positive class is {target.classes[1]!r}; positive (--positive) chooses it."
            )
        check_target(settings, target)
        check_arithmetic(job, settings.rounds_like, self._logger)
        return find_family(settings.family).make_strategy(
            settings, initial and initial.model, schema, n_rows, job.on_workers, self._logger
        )

    def _find_first_state(
        self, job: JobProxy, data: LoadedData, strategy: TrainingStrategy
    ) -> State:
        """Return the newest checkpoint's state, or else an empty one."""
        fresh = State(strategy.empty, horizon=strategy.n_steps)
        if self._checkpoints is None:
            return fresh
        defaults = {field.name: field.default for field in list_settings(self._spec.settings)}
        state = self._checkpoints.open(data.identify(job) | strategy.identify(), defaults)
        if state is None:
            self._checkpoints.save(fresh)  # This claims the folder, and shows that it is writable.
            return fresh
        step = state.progress.step
        if step > strategy.n_steps:
            raise SettingError(
                f"the checkpoint has {step} {strategy.unit}s, and this job has only "
                f"{strategy.n_steps}; ask for as many or more, or use another checkpoint_dir"
            )
        self._logger.event("resumed", step=step)
        self._logger.say(f"Resuming from the checkpoint after {strategy.unit} {step}.")
        if state.stopped and step < strategy.n_steps:
            self._logger.say("Early stopping or a callback ended the job there, so it is complete.")
        return state if step else fresh

    def _start(
        self, job: JobProxy, data: LoadedData, strategy: TrainingStrategy, state: State
    ) -> None:
        """Have each rank prepare its shards and go to this state."""
        family = self._spec.settings.family
        arguments = {
            rank: (family, plan, data.schema, Resume(state.progress, learned))
            for rank, (plan, learned) in enumerate(strategy.plan_ranks(len(job), state))
        }
        counts = job.call(Job.start, arguments)
        for notices in job.call_all(Job.list_notices) if self._workers.pool.has_gpus else ():
            for notice in notices:
                self._logger.say(notice)
        if not self._has_started:
            self._has_started = True
            if unseen := sum(counts, Counter[str]()):
                where = "for init_model" if self._spec.initial else "in the validation table"
                self._logger.warn(f"{where}, {describe_unseen(unseen)}")
            n_rows = data.label_stats["train"].n_rows
            self._logger.event("loaded", rows=n_rows, steps=strategy.n_steps, unit=strategy.unit)
        self._recovery.note_start(state.progress.step)

    def _run_windows(self, job: JobProxy, strategy: TrainingStrategy, state: State) -> bool:
        """Run and commit the remaining steps. Return False at once if workers come or go."""
        step, callbacks = state.progress.step, self._spec.callbacks
        periods = [n for n in (self._checkpoint_every, strategy.period * bool(callbacks)) if n]
        saves = self._checkpoints is not None or self._workers.can_fail
        window = Window(step, min(step + 1, strategy.n_steps), saves, self._spec.traces)
        pool, stragglers = self._workers.pool, StragglerWatch(self._workers.addresses, self._logger)
        while window.start < window.stop and not state.stopped:
            began = time.monotonic()
            commits = job.call_all(Job.run, window)
            commit, seconds = _agree(commits, window), time.monotonic() - began
            learned = strategy.merge(state, commits)
            history = *state.history, *(point for point in commit.curve if point.table != "train")
            self._state = state = State(
                learned, commit.progress, commit.stopped, state.horizon, job.generation, history
            )
            step = state.progress.step
            self._recovery.note_progress()
            pool.record(commits, window.start, strategy.n_steps)
            stragglers.note(commits)
            self._first_losses = self._first_losses or dict(commit.loss)
            if window.traces:
                self._trace(commits)
            self._logger.event("committed", step=step, **commit.loss)
            if callbacks and step % strategy.period == 0:
                answers = [call(step, dict(commit.loss)) for call in callbacks]
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                    self._logger.say(f"A callback ended training after {strategy.unit} {step}.")
                    self._state = state = replace(state, stopped=True)
            if self._is_checkpoint_due(window.stop):
                self._save()
            due = min(((window.stop // n + 1) * n for n in periods), default=strategy.n_steps)
            moved = sum(c.learned.table.nbytes for c in commits if c.learned)
            window = next_window(window, seconds, min(due, strategy.n_steps), moved)
            goes_on = window.start < window.stop and not state.stopped
            if goes_on and (pool.has_replacement() or pool.is_draining()):
                self._save()  # The driver's node may be about to go too.
                return False
        return True

    def _warn_if_diverged(self, metrics: dict[str, float], schema: Schema) -> bool:
        objective = find_objective(schema.target.objective)
        name, is_loss = objective.loss_name, objective.loss_sign > 0 and objective.knows_loss
        first = self._first_losses.get(name, 0.0)
        if has_diverged := is_loss and 0 < _DIVERGED * first < metrics[name]:
            self._logger.warn(
                f"{name} rose from {first:.4g} to {metrics[name]:.4g} in training, so the model "
                "has diverged or overfitted; lower learning_rate, or use early_stopping"
            )
        return has_diverged

    def _warn_if_useless(self, metrics: dict[str, float], constant: float, schema: Schema) -> None:
        objective = find_objective(schema.target.objective)
        name, settings = objective.loss_name, self._spec.settings
        # Class weights, or stopping by another metric, give up some of this loss on purpose.
        is_aim = objective.knows_loss and getattr(settings, "class_weight", None) is None
        is_aim &= settings.early_stopping is None or next(iter(settings.metrics), name) == name
        if is_aim and objective.loss_sign * (metrics[name] - constant) > _ROUNDING * abs(constant):
            self._logger.warn(
                f"the model is worse than a constant on the validation rows: its {name} is "
                f"{metrics[name]:.5g}, and a constant's is {constant:.5g}. It has overfitted or "
                "learned too little, or those rows are unlike the training rows; try "
                "early_stopping, or leave out columns of ids"
            )

    def _trace(self, commits: Sequence[Commit]) -> None:
        for point in commits[0].curve:
            table = self._spec.data.name_part(point.table)
            fields = {"table": table, "metric": point.metric, "value": point.value}
            self._logger.event("measured", step=point.step, **fields)
        running, waiting = zip(*(commit.seconds for commit in commits), strict=True)
        self._logger.event("timed", running_s=running, waiting_s=waiting)

    def _is_checkpoint_due(self, step: int) -> bool:
        if self._checkpoint_every:
            return step % self._checkpoint_every == 0
        return time.monotonic() - self._saved_at >= _CHECKPOINT_S

    def _save(self) -> None:
        """Write a checkpoint. The model matters more, so a failure is only a warning."""
        state, strategy, checkpoints = self._state, self._strategy, self._checkpoints
        if state and strategy and checkpoints and checkpoints.saved_step != state.progress.step:
            self._saved_at = time.monotonic()
            try:
                checkpoints.save(state, only_appends=strategy.only_appends)
            except CheckpointFolderError as error:
                self._logger.warn(
                    f"{error}; the last checkpoint is still that of step {checkpoints.saved_step}"
                )


def _agree(commits: list[Commit], window: Window) -> Commit:
    """Return rank 0's commit, once every rank has shown that it learned the same."""
    for rank, commit in enumerate(commits):
        if (commit.digest, commit.progress) != (commits[0].digest, commits[0].progress):
            raise ClusterError(
                f"workers 0 and {rank} learned different things in steps {window.start + 1} to "
                f"{window.stop}; check that they run the same Stampflow on sound hardware"
            )
    return commits[0]
