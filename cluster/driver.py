"""The driver: a plain class that schedules a job in windows, and commits each one."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.errors import ClusterError, WorkerLostError
from ..core.schedule import Commit, Progress, Window
from ..tables.learned import Learned
from ..tables.schema import Schema, describe_unseen
from .courses import Settings, begin_course
from .crew import Crew, JobCalls
from .loading import Inputs, load_tables
from .report import Report

if TYPE_CHECKING:
    from ..nets.settings import Training

#: Long enough that a call to the workers costs nothing, short enough to show progress.
_WINDOW_S = 1.0
#: The first window's time says little, since kernels load in it. So windows grow by steps.
_WINDOW_GROWTH = 8


@dataclass(frozen=True)
class Outcome:
    schema: Schema
    learned: Learned
    n_steps: int
    n_rows: int
    n_unlabelled: int
    metrics: dict[str, float]


def next_window(last: Window, seconds: float, n_steps: int) -> Window:
    """Return the window that follows one which took `seconds`."""
    length = last.stop - last.start
    fitting = int(length * _WINDOW_S / max(seconds, 1e-9))
    return Window(
        last.stop, min(n_steps, last.stop + max(1, min(fitting, _WINDOW_GROWTH * length)))
    )


class Driver:
    def __init__(
        self, crew: Crew, report: Report, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._crew, self._report, self._clock = crew, report, clock

    def train(self, inputs: Inputs, settings: Settings) -> Outcome:
        try:
            with self._crew.job() as job:
                for rank, place in enumerate(self._crew.places):
                    self._report.event("worker_started", rank=rank, host=place.host, pid=place.pid)
                return self._train(job, inputs, settings)
        except WorkerLostError as error:
            self._report.event("worker_lost", rank=error.rank, reason=str(error))
            raise

    def _train(self, job: JobCalls, inputs: Inputs, settings: Settings) -> Outcome:
        schema, survey = load_tables(job, inputs, settings.objective, self._report)
        self._describe(schema, survey.n_rows, settings)
        course = begin_course(settings, schema, survey.n_rows, job, self._report)
        counts = job.each("start", [(recipe, schema) for recipe in course.list_recipes()])
        if unseen := sum(counts, Counter[str]()):
            self._report.warn(f"in the validation table, {describe_unseen(unseen)}")
        self._report.event("loaded", rows=survey.n_rows, steps=course.n_steps, unit=course.unit)

        progress, window = Progress(), Window(0, min(1, course.n_steps))
        while window.start < window.stop:
            began = self._clock()
            commit = _agree(job.all("run", window), window)
            course.absorb(commit)
            progress = commit.progress
            self._report.event("committed", step=progress.step, **commit.loss)
            if commit.stopped:
                break
            window = next_window(window, self._clock() - began, course.n_steps)

        metrics = job.all("measure")[0]
        learned = course.finish(progress, list(filter(None, job.all("collect"))))
        return Outcome(schema, learned, progress.step, survey.n_rows, survey.n_unlabelled, metrics)

    def plan(self, inputs: Inputs, settings: "Training", n_workers: int) -> dict[str, Any]:
        """Read the tables, and describe how a network would train on `n_workers`."""
        from .network_course import NetworkCourse

        with self._crew.job() as job:
            schema, survey = load_tables(job, inputs, settings.objective, self._report)
            course = NetworkCourse(settings, schema, survey.n_rows, job, n_workers, self._report)
        return course.describe()

    def _describe(self, schema: Schema, n_rows: int, settings: Settings) -> None:
        target = schema.target
        choice = " (chosen from the label)" if settings.objective == "auto" else ""
        classes = f", {len(target.classes)} classes" if target.classes else ""
        n_categorical = sum(feature.kind.is_categorical for feature in schema.features)
        self._report.say(
            f"Objective {target.objective}{choice}: {n_rows:,} rows, {len(schema.features):,} "
            f"features ({n_categorical:,} categorical){classes}; {len(self._crew.places)} "
            f"worker(s) of {self._crew.threads} thread(s)."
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
