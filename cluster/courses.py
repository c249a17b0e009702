"""The driver's side of each model family: what it sets up before the steps, and keeps of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import pyarrow as pa

from ..core.errors import DataError
from ..core.schedule import Commit, Progress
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

    def list_recipes(self) -> list[Any]:
        """Return what each rank makes its `Learner` from."""

    def absorb(self, commit: Commit) -> None: ...

    def finish(self, progress: Progress, collected: Sequence[Parcel]) -> Learned: ...


def begin_course(
    settings: Settings, schema: Schema, n_rows: int, job: JobCalls, report: Report
) -> Course:
    if isinstance(settings, BoostedTrees):
        return TreeCourse(settings, schema, job.size, report)
    from .network_course import NetworkCourse  # Only now: trees do not need the graph library.

    return NetworkCourse(settings, schema, n_rows, job, job.size, report)


class TreeCourse:
    unit = "round"

    def __init__(self, settings: BoostedTrees, schema: Schema, size: int, report: Report) -> None:
        self._settings, self._size, self._report = settings, size, report
        self.n_steps = settings.rounds
        self._nodes = [NODE_SCHEMA.empty_table()]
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

    def list_recipes(self) -> list[Any]:
        return [self._settings] * self._size

    def absorb(self, commit: Commit) -> None:
        assert commit.learned is not None
        self._nodes.append(commit.learned.detach())

    def finish(self, progress: Progress, collected: Sequence[Parcel]) -> Learned:
        ensemble = Ensemble(collected[0].detach(), pa.concat_tables(self._nodes))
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
