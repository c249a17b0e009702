"""How the API, the driver and the workers train, restore and export a network."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Array
from ..core.errors import SettingError
from ..core.steps import Resume
from ..graph.ir.op import find_op, list_ops, register_op
from ..graph.native import vectors
from ..tables.schema.schema import Schema
from ..tables.shards.shard import ShardCache
from .model.network import TrainedNetwork
from .planning.strategy import NetworkStrategy
from .planning.warm_start import remember_origin
from .settings import TabularNet, restore_settings, store_settings
from .training.batch_learner import BatchLearner, BatchPlan
from .training.learner import NetworkLearner

if TYPE_CHECKING:
    from ..core.onnx_graph import OnnxGraph
    from ..tables.to_onnx import OnnxTable


class NetworkFamily:
    """Implements `ModelFamily`, which documents these methods."""

    make_strategy = NetworkStrategy
    store_settings = staticmethod(store_settings)
    restore_settings = staticmethod(restore_settings)

    def check_job(self, settings: object, initial_settings: object) -> None:
        if initial_settings is None or TabularNet not in (type(settings), type(initial_settings)):
            return
        if type(settings) is not type(initial_settings):
            raise SettingError("a TabularNet goes on only from a TabularNet, and only as one")
        for name in "members", "hidden", "dropout":
            if getattr(settings, name) != (value := getattr(initial_settings, name)):
                raise SettingError(f"init_model has {name}={value}, which cannot change")

    def make_learner(
        self, plan: Any, schema: Schema, data: ShardCache, exchange: Exchange, resume: Resume, /
    ) -> Any:
        if isinstance(plan, BatchPlan):
            return BatchLearner(plan.plan, data.pool.threads, exchange, resume)
        return NetworkLearner(plan, schema, data, exchange, resume)

    def describe_arithmetic(self) -> str:
        return vectors.ARITHMETIC

    def list_custom_ops(self) -> Sequence[Any]:
        return [op for op in map(find_op, list_ops()) if op.__module__.split(".")[0] != "stampflow"]

    def restore_model(
        self, schema: Schema, tables: Mapping[str, pa.Table], custom_ops: Sequence[Any] = ()
    ) -> TrainedNetwork:
        for op in custom_ops:
            register_op(op.name)(op)
        return TrainedNetwork.restore(schema, tables)

    def get_weights(self, model: TrainedNetwork) -> dict[str, Array]:
        remember_origin(model)
        return dict(model.weights)

    def make_explainer(self, model: TrainedNetwork, schema: Schema, method: str) -> NoReturn:
        raise SettingError(f"{method} is for trees, and this model is a network")

    def add_to_onnx(
        self, model: TrainedNetwork, schema: Schema, graph: "OnnxGraph", table: "OnnxTable"
    ) -> str:
        from .model.to_onnx import add_network  # Only now: it needs the `onnx` extra.

        return add_network(graph, table, model)

    def to_xgboost(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError("XGBoost's format cannot hold a network; the format 'onnx' can")
