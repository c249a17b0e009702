"""`Auto` as a `ModelFamily`, and the driver's side of its job."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

from ...core.errors import SettingError
from ...core.events import EventLogger
from ...core.steps import Commit, State
from ...core.tensors import Parcel
from ...objectives.registry import identify_objective
from ...tables.schema.schema import Schema
from ...tables.shards.shard import OnWorkers
from ...trees.plan import make_plan
from . import large_fit
from .explainer import AutoExplainer
from .fitting import Recipe
from .learner import AutoLearner
from .model import AutoModel
from .portfolio import PORTFOLIOS
from .results import RESULT_SCHEMA, decode_result
from .search import N_STAGES
from .settings import Auto, restore_settings, store_settings

if TYPE_CHECKING:
    from ...core.onnx_graph import OnnxGraph
    from ...tables.to_onnx import OnnxTable


class AutoStrategy:
    """The driver's side of an `Auto` job. It keeps the results, and the ranks decide the rest."""

    unit, period, only_appends = "step", 1, True
    empty = RESULT_SCHEMA.empty_table()

    def __init__(
        self,
        settings: Auto,
        initial_model: AutoModel | None,
        schema: Schema,
        n_rows: int,
        on_workers: OnWorkers,
        logger: EventLogger,
    ) -> None:
        self._settings, self._schema, self._logger = settings, schema, logger
        make_plan(Recipe("", (), {}).make_settings(settings), schema, None)  # For its refusals.
        most_rows = PORTFOLIOS[settings.effort].count_sample_rows(schema.features)
        self.n_steps = N_STAGES + (large_fit.N_STEPS if n_rows > most_rows else 1)
        if n_rows > most_rows:
            logger.say(f"Choosing on a sample of about {most_rows:,} rows, then training on all.")

    def identify(self) -> dict[str, Any]:
        stored = store_settings(self._settings)
        del stored["objective"]
        return stored | identify_objective(self._settings.objective)

    def plan_ranks(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        return [(self._settings, Parcel(state.learned))] * n_workers

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        assert commits[0].learned is not None
        return pa.concat_tables([state.learned, commits[0].learned.detach()])

    def finish(self, state: State, collected: Sequence[Parcel]) -> AutoModel:
        model = decode_result(collected[0].table["result"][0].as_py(), self._schema)
        assert isinstance(model, AutoModel)
        kept = [trial["name"] for trial in model.search["trials"][1:] if trial["kept"]]
        self._logger.say(
            f"Of {len(model.search['trials'])} trials, Auto kept {', '.join(kept) or 'the first'}. "
            f"The metrics are of {model.search['validation']}."
        )
        return model


class AutoFamily:
    """Implements `ModelFamily`, which documents these methods."""

    make_strategy, make_learner = AutoStrategy, AutoLearner
    store_settings = staticmethod(store_settings)
    restore_settings = staticmethod(restore_settings)

    def check_job(self, settings: Auto, initial_settings: object) -> None:
        if initial_settings is not None:
            raise SettingError("init_model and model must both be trees; Auto cannot go on")

    def describe_arithmetic(self) -> str:
        return "exact"

    def list_custom_ops(self) -> Sequence[Any]:
        return ()

    def restore_model(
        self, schema: Schema, tables: Mapping[str, pa.Table], custom_ops: Sequence[Any] = ()
    ) -> AutoModel:
        return AutoModel.restore(schema, tables)

    def get_weights(self, model: AutoModel) -> NoReturn:
        raise SettingError("only a network has weights")

    def make_explainer(self, model: AutoModel, schema: Schema, method: str) -> AutoExplainer:
        if any(member.model.family != "trees" for member in model.members):
            raise SettingError(
                f'{method} is for trees, and this blend has a network; use effort="default"'
            )
        return AutoExplainer(model)

    def add_to_onnx(
        self, model: AutoModel, schema: Schema, graph: "OnnxGraph", table: "OnnxTable"
    ) -> str:
        from .to_onnx import add_blend  # Only now: it needs the `onnx` extra.

        return add_blend(graph, table, model)

    def to_xgboost(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError("XGBoost's format cannot hold Auto's features; the format 'onnx' can")
