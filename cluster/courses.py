"""The driver's side of each model family: what it sets up before the steps, and keeps of them."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from ..core.steps import Commit, State
from ..core.tensors import Parcel, hash_table
from ..tables.schema.schema import Schema
from ..tables.trained_model import TrainedModel
from ..trees.model.ensemble import Ensemble
from ..trees.model.nodes import NODE_SCHEMA
from ..trees.plan import make_plan
from ..trees.settings import BoostedTrees, store_settings
from .events import EventLogger
from .worker_group import JobCalls

if TYPE_CHECKING:
    from ..nets.settings import Training

Settings: TypeAlias = "BoostedTrees | Training"


class TrainingStrategy(Protocol):
    n_steps: int
    #: What a step is called.
    unit: str
    #: The steps from one call of the callbacks to the next: a round, or an epoch.
    period: int
    #: What has been learned before the first step.
    nothing: pa.Table

    def identify(self) -> dict[str, Any]:
        """Return all the settings that decide the model, but for how long it trains."""

    def list_starts(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        """Return what each rank makes its `Learner` from, and its part of what was learned."""

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        """Return what has been learned once these commits follow `state`."""

    def finish(self, state: State, collected: Sequence[Parcel]) -> TrainedModel: ...


def name_objective(settings: Settings) -> tuple[str, Sequence[float]]:
    """Return the objective's name, and the quantiles that it would have."""
    if isinstance(settings, BoostedTrees):
        return settings.objective_name, np.ravel(settings.quantiles).tolist()
    return settings.objective, ()


def begin_course(
    settings: Settings,
    earlier: Ensemble | None,
    schema: Schema,
    n_rows: int,
    job: JobCalls,
    report: EventLogger,
) -> TrainingStrategy:
    if isinstance(settings, BoostedTrees):
        return TreeStrategy(settings, earlier, schema, report)
    from .network_course import NetworkStrategy  # Only now: trees do not need the graph library.

    return NetworkStrategy(settings, schema, n_rows, job, report)


class TreeStrategy:
    """With an `earlier` model, its steps and its state are those of the new rounds alone."""

    unit, period = "round", 1

    def __init__(
        self, settings: BoostedTrees, earlier: Ensemble | None, schema: Schema, report: EventLogger
    ) -> None:
        self._settings, self._earlier, self._report = settings, earlier, report
        self._plan = make_plan(settings, schema, earlier, report.warn)
        self.n_steps = settings.rounds
        self.nothing = NODE_SCHEMA.empty_table()
        for feature in schema.features if earlier is None else ():
            if (count := len(feature.vocabulary or ())) > settings.max_bins:
                report.say(
                    f"Column {feature.name!r} has {count:,} categories. The less frequent are "
                    "grouped by their effect on the label."
                )

    def identify(self) -> dict[str, Any]:
        stored = store_settings(self._settings)
        del stored["rounds"]
        if isinstance(loss := stored.pop("objective"), dict):
            stored["the loss"] = {"hash": hashlib.sha256(loss["graph"].encode()).hexdigest()}
        if self._earlier is not None:
            stored["init_model"] = {"hash": list(map(hash_table, self._earlier.list_learned()))}
        return stored

    def list_starts(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        return [(self._plan, Parcel(state.learned))] * n_workers

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        assert commits[0].learned is not None
        return pa.concat_tables([state.learned, commits[0].learned.detach()])

    def finish(self, state: State, collected: Sequence[Parcel]) -> TrainedModel:
        earlier, progress = self._earlier, state.progress
        nodes = pa.concat_tables([earlier.nodes if earlier else self.nothing, state.learned])
        ensemble = Ensemble(collected[0].detach(), nodes)
        if self._settings.early_stopping is not None:
            ensemble = ensemble.keep_rounds(
                progress.best_step + (earlier.n_rounds if earlier else 0)
            )
            self._report.say(
                f"The validation metric was best after round {progress.best_step} of "
                f"{progress.step}; the model ends there."
            )
        if ensemble.n_trees and len(ensemble.nodes) == ensemble.n_trees:
            self._report.warn(
                "no tree has a split, so the model is a constant; if the rows are few or their "
                "weights small, lower min_child_weight"
            )
        return ensemble
