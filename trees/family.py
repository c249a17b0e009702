"""Boosted trees as a `ModelFamily`, and the driver's side of training them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ..core.cpu.jit import Array
from ..core.errors import SettingError
from ..core.events import EventLogger
from ..core.steps import Commit, State
from ..core.tensors import Parcel, hash_table
from ..objectives.registry import identify_objective
from ..tables.schema.schema import Schema
from ..tables.shards.shard import OnWorkers
from .booster import Booster
from .interop.to_xgboost import XGBoostModel
from .model.ensemble import NODE_SCHEMA, START_SCHEMA, Ensemble
from .model.explainer import Explainer
from .plan import make_plan
from .settings import BoostedTrees, restore_settings, store_settings

if TYPE_CHECKING:
    from ..core.onnx_graph import OnnxGraph
    from ..tables.to_onnx import OnnxTable


class TreeStrategy:
    """The `TrainingStrategy` of trees. With an initial model, its steps are the new rounds."""

    unit, period, only_appends = "round", 1, True

    def __init__(
        self,
        settings: BoostedTrees,
        initial_model: Ensemble | None,
        schema: Schema,
        n_rows: int,
        on_workers: OnWorkers,
        logger: EventLogger,
    ) -> None:
        self._settings, self._initial_model, self._logger = settings, initial_model, logger
        self._plan = make_plan(settings, schema, initial_model)
        self.n_steps = settings.rounds
        self.empty = NODE_SCHEMA.empty_table()
        for feature in schema.features if initial_model is None else ():
            if (count := len(feature.vocabulary or ())) > settings.category_bins:
                logger.say(
                    f"Column {feature.name!r} has {count:,} categories. Any that are too rare to "
                    "judge alone are grouped by their effect on the label."
                )

    def identify(self) -> dict[str, Any]:
        stored = store_settings(self._settings)
        del stored["rounds"], stored["objective"]
        stored |= identify_objective(self._settings.objective)
        if self._initial_model is not None:
            tables = self._initial_model.list_learned()
            stored["init_model"] = {"hash": list(map(hash_table, tables))}
        return stored

    def plan_ranks(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        return [(self._plan, Parcel(state.learned))] * n_workers

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        assert commits[0].learned is not None
        return pa.concat_tables([state.learned, commits[0].learned.detach()])

    def finish(self, state: State, collected: Sequence[Parcel]) -> Ensemble:
        initial, progress = self._initial_model, state.progress
        nodes = pa.concat_tables([initial.nodes if initial else self.empty, state.learned])
        row = collected[0].detach()
        ensemble = Ensemble(row.select(START_SCHEMA.names), nodes).add_training(row)
        if initial is not None:  # Its trees were counted on its own rows, if at all.
            old, new = initial.rerouted, ensemble.rerouted
            shares = None if old is None or new is None else np.maximum(old, new)
            ensemble = replace(ensemble, rerouted=shares)
        if self._settings.early_stopping is not None:
            first_round = initial.n_rounds if initial else 0
            ensemble = ensemble.keep_rounds(first_round + progress.best_step)
            self._logger.say(
                f"The validation metric was best after round {progress.best_step} of "
                f"{progress.step}; the model ends there."
            )
        if ensemble.n_trees and len(ensemble.nodes) == ensemble.n_trees:
            self._logger.warn(
                "no tree has a split, so the model is a constant; if the rows are few or their "
                "weights small, lower min_child_weight"
            )
        return ensemble


class TreeFamily:
    """Implements `ModelFamily`, which documents these methods."""

    make_strategy, make_learner = TreeStrategy, Booster
    store_settings = staticmethod(store_settings)
    restore_settings = staticmethod(restore_settings)

    def check_job(self, settings: BoostedTrees, initial_settings: BoostedTrees | None) -> None:
        pass  # What trees refuse depends on the table, so `make_plan` does it.

    def describe_arithmetic(self) -> str:
        return "exact"

    def list_custom_ops(self) -> Sequence[Any]:
        return ()

    def restore_model(
        self, schema: Schema, tables: Mapping[str, pa.Table], custom_ops: Sequence[Any] = ()
    ) -> Ensemble:
        return Ensemble.restore(schema, tables)

    def get_weights(self, model: Ensemble) -> dict[str, Array]:
        raise SettingError("only a network has weights")

    def make_explainer(self, model: Ensemble, schema: Schema, method: str) -> Explainer:
        return Explainer(model, schema)

    def add_to_onnx(
        self, model: Ensemble, schema: Schema, graph: "OnnxGraph", table: "OnnxTable"
    ) -> str:
        from .interop.to_onnx import add_trees  # Only now: it needs the `onnx` extra.

        return add_trees(graph, table, schema, model)

    def to_xgboost(
        self,
        model: Ensemble,
        schema: Schema,
        settings: BoostedTrees,
        attributes: Mapping[str, str],
        tolerance: float,
    ) -> Iterable[bytes]:
        return XGBoostModel(model, schema, settings, tolerance).encode(attributes)
