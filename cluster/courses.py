"""The driver's side of each model family: what it sets up before the steps, and keeps of them."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import pyarrow as pa

from ..core.errors import DataError
from ..core.schedule import Commit, State
from ..core.tensors import Parcel
from ..tables.learned import Learned
from ..tables.schema import Schema
from ..trees.ensemble import Ensemble
from ..trees.nodes import NODE_SCHEMA
from ..trees.settings import BoostedTrees
from .crew import JobCalls
from .report import Report

if TYPE_CHECKING:
    from ..nets.settings import Training

Settings: TypeAlias = "BoostedTrees | Training"


class Course(Protocol):
    n_steps: int
    #: What a step is called.
    unit: str
    #: What has been learned before the first step.
    nothing: pa.Table

    def identify(self) -> dict[str, Any]:
        """Return all the settings that decide the model, but for how long it trains."""

    def list_starts(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        """Return what each rank makes its `Learner` from, and its part of what was learned."""

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        """Return what has been learned once these commits follow `state`."""

    def finish(self, state: State, collected: Sequence[Parcel]) -> Learned: ...


def begin_course(
    settings: Settings, schema: Schema, n_rows: int, job: JobCalls, report: Report
) -> Course:
    if isinstance(settings, BoostedTrees):
        return TreeCourse(settings, schema, report)
    from .network_course import NetworkCourse  # Only now: trees do not need the graph library.

    return NetworkCourse(settings, schema, n_rows, job, report)


class TreeCourse:
    unit = "round"

    def __init__(self, settings: BoostedTrees, schema: Schema, report: Report) -> None:
        self._settings, self._report = settings, report
        self.n_steps = settings.rounds
        self.nothing = NODE_SCHEMA.empty_table()
        for feature in schema.features:
            name, count = feature.name, len(feature.vocabulary or ())
            if feature.shape:
                raise DataError(
                    f"column {name!r} holds tensors, which only a network can read; leave it out "
                    f"with ignore=[{name!r}] (--ignore)"
                )
            if count > settings.max_bins:
                report.warn(
                    f"column {name!r} has {count:,} categories; the {settings.max_bins - 1} most "
                    "frequent are told apart, and the others are treated as one"
                )

    def identify(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self._settings).items() if k not in ("rounds", "objective")}

    def list_starts(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        return [(self._settings, Parcel(state.learned))] * n_workers

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        assert commits[0].learned is not None
        return pa.concat_tables([state.learned, commits[0].learned.detach()])

    def finish(self, state: State, collected: Sequence[Parcel]) -> Learned:
        ensemble, progress = Ensemble(collected[0].detach(), state.learned), state.progress
        if self._settings.early_stopping is not None:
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
        return ensemble
