"""The driver: a plain class that schedules a job in windows, commits each, and recovers."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.errors import ClusterError, SettingError
from ..core.steps import Commit, Resume, Scored, State, Window
from ..tables.schema.schema import Schema, describe_unseen
from ..tables.trained_model import TrainedModel
from ..trees.model.ensemble import Ensemble
from .checkpoints import CheckpointFolderError, Checkpoints
from .courses import Settings, TrainingStrategy, begin_course, name_objective
from .events import EventLogger
from .loading import Tables, load_tables
from .preflight import check_nodes
from .recovery import Recovery
from .training_data import TrainingData
from .worker_group import JobCalls, WorkerGroup

#: Long enough that a call to the workers costs nothing, short enough to show progress.
_WINDOW_S = 1.0
#: The first window's time says little, since kernels load in it. So windows grow by steps.
_WINDOW_GROWTH = 8
#: A window lasts a second for each this many bytes that its commit moves, which keeps that cheap.
_COMMIT_BYTES_PER_S = 8 << 20
_CHECKPOINT_S = 60.0
#: A loss that ends this many times as high as it began is warned of.
_DIVERGED = 3.0
#: About this many scores are kept of a job that is traced.
_SCORED_CELLS = 200_000


#: Takes the steps so far and the latest losses. If it returns True, the job ends there.
Callback = Callable[[int, dict[str, float]], bool | None]


@dataclass(frozen=True)
class JobSpec:
    """What a job is to do."""

    inputs: TrainingData
    settings: Settings
    #: Trees to go on from.
    earlier: Ensemble | None = None
    callbacks: Sequence[Callback] = ()
    #: Whether to report learning curves and the workers' times, and to keep some scored rows.
    traces: bool = False


@dataclass(frozen=True)
class TrainResult:
    schema: Schema
    learned: TrainedModel
    n_steps: int
    n_rows: int
    n_unlabelled: int
    metrics: dict[str, float]
    recoveries: int
    #: If the job was traced: from each worker, a random share of the rows that were measured.
    scored: Sequence[Scored] = ()


def next_window(last: Window, seconds: float, n_steps: int, commit_bytes: int = 0) -> Window:
    """Return the window that follows one which took `seconds`."""
    length, wanted_s = last.stop - last.start, max(_WINDOW_S, commit_bytes / _COMMIT_BYTES_PER_S)
    fitting = max(1, min(int(length * wanted_s / max(seconds, 1e-9)), _WINDOW_GROWTH * length))
    return replace(last, start=last.stop, stop=min(n_steps, last.stop + fitting))


class Driver:
    """Runs one job as a series of attempts, each a generation that starts from the last commit."""

    def __init__(
        self,
        crew: WorkerGroup,
        report: EventLogger,
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._crew, self._report, self._clock = crew, report, clock
        self._checkpoints, self._checkpoint_every = checkpoints, checkpoint_every
        self._recovery = Recovery(crew, report, clock)
        self._tables: Tables | None = None
        self._course: TrainingStrategy | None = None
        #: The last commit. It is replaced whole, so an interrupt never finds half of one.
        self._state: State | None = None
        self._first_losses: dict[str, float] = {}
        self._saved_at = clock()
        self._has_started = False

    def train(self, order: JobSpec) -> TrainResult:
        self._order = order
        try:
            return self._recovery.run_with_retries(
                self._attempt, lambda: self._state.generation if self._state else 0
            )
        except (KeyboardInterrupt, SystemExit, ClusterError):
            self._save()
            if self._checkpoints and self._checkpoints.saved_step:
                self._report.say(
                    f"The checkpoint is at step {self._checkpoints.saved_step}. The same command "
                    "goes on from there."
                )
            raise

    def _attempt(self, job: JobCalls) -> TrainResult | None:
        inputs, settings = self._order.inputs, self._order.settings
        check_nodes(job, self._crew.places, list(filter(None, [inputs.train, inputs.valid])))
        if self._tables is None:
            self._tables = load_tables(job, inputs, *name_objective(settings), self._report)
            self._describe(self._tables, settings)
        else:
            self._tables.hand_out(job)
        tables, n_rows = self._tables, self._tables.survey.n_rows
        course = self._course = self._course or begin_course(
            settings, self._order.earlier, tables.schema, n_rows, job, self._report
        )
        state = self._state = self._state or self._find_first_state(job, tables, course)
        if job.generation < state.generation:  # A checkpoint's stamps were greater than ours.
            return None
        self._start(job, tables, course, state)
        if not self._run_windows(job, course, state):
            return None
        self._save()
        metrics, state = job.all("measure")[0], self._state
        self._warn_if_diverged(metrics)
        learned = course.finish(state, list(filter(None, job.all("collect"))))
        counts = state.progress.step, n_rows, tables.survey.n_unlabelled
        n_cells = (
            tables.schema.target.n_outputs * tables.parts.get("valid", tables.parts["train"])[2]
        )
        scored = job.all("sample_scored", _SCORED_CELLS / n_cells) if self._order.traces else ()
        return TrainResult(tables.schema, learned, *counts, metrics, self._recovery.count, scored)

    def _find_first_state(self, job: JobCalls, tables: Tables, course: TrainingStrategy) -> State:
        fresh = State(course.nothing, horizon=course.n_steps)
        if self._checkpoints is None:
            return fresh
        state = self._checkpoints.open(tables.identify(job) | course.identify())
        if state is None:
            self._checkpoints.save(fresh)  # This claims the folder, and shows that it is writable.
            return fresh
        step = state.progress.step
        if step > course.n_steps:
            raise SettingError(
                f"the checkpoint has {step} {course.unit}s, and this job has only "
                f"{course.n_steps}; ask for as many or more, or use another checkpoint_dir"
            )
        self._report.event("resumed", step=step)
        self._report.say(f"Resuming from the checkpoint after {course.unit} {step}.")
        if state.stopped and step < course.n_steps:
            self._report.say("Early stopping or a callback ended the job there, so it is complete.")
        return state if step else fresh

    def _start(self, job: JobCalls, tables: Tables, course: TrainingStrategy, state: State) -> None:
        starts = course.list_starts(job.size, state)
        counts = job.each(
            "start", [(r, tables.schema, Resume(state.progress, own)) for r, own in starts]
        )
        if not self._has_started:
            self._has_started = True
            if unseen := sum(counts, Counter[str]()):
                where = "for init_model" if self._order.earlier else "in the validation table"
                self._report.warn(f"{where}, {describe_unseen(unseen)}")
            self._report.event(
                "loaded", rows=tables.survey.n_rows, steps=course.n_steps, unit=course.unit
            )
        self._recovery.note_start(state.progress.step)

    def _run_windows(self, job: JobCalls, course: TrainingStrategy, state: State) -> bool:
        """Return False if more workers have come."""
        step, callbacks = state.progress.step, self._order.callbacks
        periods = [n for n in (self._checkpoint_every, course.period * bool(callbacks)) if n]
        saves = self._checkpoints is not None or self._crew.can_fail
        window = Window(step, min(step + 1, course.n_steps), saves, self._order.traces)
        while window.start < window.stop and not state.stopped:
            began = self._clock()
            commits = job.all("run", window)
            commit, seconds = _agree(commits, window), self._clock() - began
            learned = course.merge(state, commits)
            self._state = state = State(
                learned, commit.progress, commit.stopped, state.horizon, job.generation
            )
            self._recovery.note_progress()
            self._first_losses = self._first_losses or dict(commit.loss)
            if window.traces:
                self._trace(commits)
            self._report.event("committed", step=state.progress.step, **commit.loss)
            if callbacks and state.progress.step % course.period == 0:
                answers = [call(state.progress.step, dict(commit.loss)) for call in callbacks]
                if any(isinstance(answer, bool | np.bool_) and answer for answer in answers):
                    self._report.say(
                        f"A callback ended training after {course.unit} {state.progress.step}."
                    )
                    self._state = state = replace(state, stopped=True)
            if self._is_checkpoint_due(window.stop):
                self._save()
            due = min(((window.stop // n + 1) * n for n in periods), default=course.n_steps)
            moved = sum(own.learned.table.nbytes for own in commits if own.learned)
            window = next_window(window, seconds, min(due, course.n_steps), moved)
            goes_on = window.start < window.stop and not state.stopped
            if goes_on and self._crew.seats.has_newcomers():
                return False
        return True

    def _warn_if_diverged(self, metrics: dict[str, float]) -> None:
        for name, first in self._first_losses.items():
            if name != "ndcg" and 0 < _DIVERGED * first < metrics.get(name, 0):
                self._report.warn(
                    f"{name} rose from {first:.4g} to {metrics[name]:.4g} in training, so the "
                    "model has diverged or overfitted; lower learning_rate, or use early_stopping"
                )

    def _trace(self, commits: Sequence[Commit]) -> None:
        for point in commits[0].curve:
            self._report.event("measured", **point._asdict())
        running, waiting = zip(*(commit.seconds for commit in commits), strict=True)
        self._report.event("timed", running_s=running, waiting_s=waiting)

    def _is_checkpoint_due(self, step: int) -> bool:
        if self._checkpoint_every:
            return step % self._checkpoint_every == 0
        return self._clock() - self._saved_at >= _CHECKPOINT_S

    def _save(self) -> None:
        """The model matters more than its checkpoints, so a failure here is only a warning."""
        state, checkpoints = self._state, self._checkpoints
        if state and checkpoints and checkpoints.saved_step != state.progress.step:
            self._saved_at = self._clock()
            try:
                checkpoints.save(state)
            except CheckpointFolderError as error:
                self._report.warn(
                    f"{error}; the last checkpoint is still that of step {checkpoints.saved_step}"
                )

    def _describe(self, tables: Tables, settings: Settings) -> None:
        target, features = tables.schema.target, tables.schema.features
        choice = " (chosen from the label)" if settings.objective == "auto" else ""
        classes = f", {len(target.classes)} classes" if target.classes else ""
        n_categorical = sum(feature.kind.is_categorical for feature in features)
        self._report.say(
            f"Objective {target.objective}{choice}: {tables.survey.n_rows:,} rows, "
            f"{len(features):,} features ({n_categorical:,} categorical){classes}; "
            f"{len(self._crew.places)} worker(s) of {self._crew.threads} thread(s)."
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
