"""The driver: a plain class that schedules a job in windows, and commits each one."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from ..core.errors import ClusterError, WorkerLostError
from ..core.schedule import Commit, Progress, Window
from ..tables.schema import Schema, describe_unseen
from ..trees.ensemble import Ensemble
from ..trees.nodes import NODE_SCHEMA
from ..trees.settings import BoostedTrees
from .crew import Crew, JobCalls
from .loading import Inputs, load_tables
from .report import Report

#: Long enough that a call to the workers costs nothing, short enough to show progress.
_WINDOW_S = 1.0
#: The first window's time says little, since kernels load in it. So windows grow by steps.
_WINDOW_GROWTH = 8


@dataclass(frozen=True)
class Outcome:
    schema: Schema
    ensemble: Ensemble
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

    def train(self, inputs: Inputs, settings: BoostedTrees) -> Outcome:
        try:
            with self._crew.job() as job:
                for rank, place in enumerate(self._crew.places):
                    self._report.event("worker_started", rank=rank, host=place.host, pid=place.pid)
                return self._train(job, inputs, settings)
        except WorkerLostError as error:
            self._report.event("worker_lost", rank=error.rank, reason=str(error))
            raise

    def _train(self, job: JobCalls, inputs: Inputs, settings: BoostedTrees) -> Outcome:
        schema, survey = load_tables(job, inputs, settings.objective, self._report)
        self._describe(schema, survey.n_rows, settings)
        starts = job.all("start", settings, schema)
        if unseen := sum((counts for _, counts in starts), Counter[str]()):
            self._report.warn(f"in the validation table, {describe_unseen(unseen)}")
        self._report.event("loaded", rows=survey.n_rows, steps=settings.rounds)

        learned, progress = [NODE_SCHEMA.empty_table()], Progress()
        window = Window(0, min(1, settings.rounds))
        while window.start < window.stop:
            began = self._clock()
            commit = _agree(job.all("run", window), window)
            assert commit.learned is not None
            learned.append(commit.learned.detach())
            progress = commit.progress
            self._report.event("committed", step=progress.step, **commit.loss)
            if commit.stopped:
                break
            window = next_window(window, self._clock() - began, settings.rounds)

        ensemble = Ensemble(starts[0][0].detach(), pa.concat_tables(learned))
        if settings.early_stopping is not None:
            ensemble = ensemble.keep_rounds(progress.best_step)
            self._report.say(
                f"The validation loss was least after round {progress.best_step} of "
                f"{progress.step}; the model ends there."
            )
        if ensemble.n_trees and len(ensemble.nodes) == ensemble.n_trees:
            self._report.warn(
                "no tree has a split, so the model is a constant; if the rows are few or their "
                "weights small, lower min_child_weight"
            )
        metrics = job.all("measure")[0]
        return Outcome(schema, ensemble, survey.n_rows, survey.n_unlabelled, metrics)

    def _describe(self, schema: Schema, n_rows: int, settings: BoostedTrees) -> None:
        target = schema.target
        choice = " (chosen from the label)" if settings.objective == "auto" else ""
        classes = f", {len(target.classes)} classes" if target.classes else ""
        sizes = {f.name: len(f.vocabulary) for f in schema.features if f.vocabulary is not None}
        self._report.say(
            f"Objective {target.objective}{choice}: {n_rows:,} rows, {len(schema.features):,} "
            f"features ({len(sizes):,} categorical){classes}; {len(self._crew.places)} worker(s) "
            f"of {self._crew.threads} thread(s)."
        )
        for name, size in sizes.items():
            if size > settings.max_bins:
                self._report.warn(
                    f"column {name!r} has {size:,} categories; the {settings.max_bins - 1} most "
                    "frequent are told apart, and the others are treated as one"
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
