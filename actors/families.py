"""`ModelFamily`: all that the API, the driver and the workers know of a kind of model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Array
from ..core.events import EventLogger
from ..core.steps import Learner, Resume, TrainingStrategy
from ..tables.schema.schema import Schema
from ..tables.shards.shard import OnWorkers, ShardCache
from ..tables.trained_model import TrainedModel

if TYPE_CHECKING:
    from ..core.onnx_graph import OnnxGraph
    from ..nets.settings import NetworkSettings
    from ..tables.to_onnx import OnnxTable
    from ..trees.model.explainer import Explainer
    from ..trees.settings import BoostedTrees
    from .auto.settings import Auto

Settings: TypeAlias = "BoostedTrees | NetworkSettings | Auto"
_Settings = TypeVar("_Settings")
_Model = TypeVar("_Model", bound=TrainedModel)


class ModelFamily(Protocol[_Settings, _Model]):
    """A kind of model. Its settings and its trained models name it in their `family`.

    It has no state. What a family cannot do raises a `SettingError` that says so.
    """

    def check_job(self, settings: _Settings, initial_settings: _Settings | None) -> None:
        """Refuse what cannot be trained, before any data is read.

        `initial_settings` are those of the model to go on from, if there is one.
        """

    def make_strategy(
        self,
        settings: _Settings,
        initial_model: _Model | None,
        schema: Schema,
        n_rows: int,
        on_workers: OnWorkers,
        logger: EventLogger,
    ) -> TrainingStrategy:
        """Return the driver's side of a job, once the workers hold their shards."""

    def make_learner(
        self, plan: Any, schema: Schema, data: ShardCache, exchange: Exchange, resume: Resume, /
    ) -> Learner:
        """Return one rank's side of a job. `plan` is what the strategy made for that rank."""

    def describe_arithmetic(self) -> str:
        """Return what decides how this CPU rounds. Workers that agree on it give the same bits."""

    def list_custom_ops(self) -> Sequence[Any]:
        """Return the user's op classes that another process may need to restore a model."""

    def store_settings(self, settings: _Settings) -> dict[str, Any]:
        """Return the settings as JSON values."""

    def restore_settings(self, stored: Mapping[str, Any]) -> _Settings: ...

    def restore_model(
        self, schema: Schema, tables: Mapping[str, pa.Table], custom_ops: Sequence[Any] = ()
    ) -> _Model:
        """Undo `TrainedModel.store`. Raises `ValueError` unless the parts fit together."""

    def get_weights(self, model: _Model) -> dict[str, Array]: ...

    def make_explainer(self, model: _Model, schema: Schema, method: str) -> "Explainer":
        """`method` is the one of `Model` that needs it."""

    def add_to_onnx(
        self, model: _Model, schema: Schema, graph: "OnnxGraph", table: "OnnxTable"
    ) -> str:
        """Add the model to an ONNX graph, and return its float64 (rows, outputs) scores."""

    def to_xgboost(
        self,
        model: _Model,
        schema: Schema,
        settings: _Settings,
        attributes: Mapping[str, str],
        tolerance: float,
    ) -> Iterable[bytes]:
        """Return the parts of a JSON file that XGBoost loads."""


def find_family(name: str) -> ModelFamily[Any, Any]:
    """Return the family of this name. It is imported only now, as trees need no graph library."""
    if name == "trees":
        from ..trees.family import TreeFamily

        return TreeFamily()
    if name == "network":
        from ..nets.family import NetworkFamily

        return NetworkFamily()
    if name == "auto":
        from .auto.family import AutoFamily

        return AutoFamily()
    raise ValueError(f"this Stampflow has no model family {name!r}")
