"""The settings of a network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from .. import graph
from ..core.checks import check_fields, check_flag, check_integer, check_number
from ..core.errors import SettingError, list_choices
from ..graph import Symbol
from ..objectives.registry import (
    check_objective,
    find_objective,
    restore_objective,
    store_objective,
)
from ..objectives.settings import ObjectiveSettings
from .inputs import Inputs
from .layers import activate, check_activation
from .optimizers import OPTIMIZERS, Adam, Optimizer, restore_optimizer, store_optimizer
from .planning.pipeline import SCHEDULES

MAX_MICRO_BATCHES = 4096


@dataclass(frozen=True, kw_only=True)
class Training(ObjectiveSettings):
    """What `MLP` and `Network` share. Only `stages` and `schedule` leave the result as it is.

    Attributes:
        batch_size: Rows per optimizer step. By default it follows the table's size.
        micro_batches: The lanes into which the table is dealt, each of which gives a part of every
            batch. There can be at most this many replicas. By default it follows `batch_size`.
        stages: The parts into which the graph is cut, each on a worker of its own.
        schedule: The order of a stage's passes: "1f1b", which needs less memory, or "gpipe".
        clip_norm: Scale each step's gradients down to this norm, taken over them all.
        seed: Seeds the weights, the order of the rows, and dropout.
        early_stopping: Stop once the validation loss has not fallen for this many epochs, and keep
            the weights of the best one.
    """

    family: ClassVar[str] = "network"

    epochs: int = 10
    batch_size: int | None = None
    optimizer: Optimizer = field(default_factory=Adam)
    micro_batches: int | None = None
    stages: int = 1
    schedule: str = "1f1b"
    clip_norm: float | None = None
    seed: int = 0
    early_stopping: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_objective(self)
        if self.objective != "auto" and find_objective(self.objective_name).ranks_queries:
            raise SettingError(f"only trees have the objective {self.objective!r}")
        if self.schedule not in tuple(SCHEDULES):
            hint = list_choices(str(self.schedule), SCHEDULES)
            raise SettingError(f"there is no schedule {self.schedule!r}; {hint}")
        if type(self.optimizer) not in OPTIMIZERS.values():
            raise SettingError(
                f"optimizer must be one such as sf.nets.Adam(), not {self.optimizer!r}"
            )
        check_fields(self, check_integer, "epochs", "seed", low=0)
        check_fields(self, check_integer, "stages", low=1)
        check_fields(self, check_integer, "batch_size", "early_stopping", or_none=True, low=1)
        most = min(MAX_MICRO_BATCHES, self.batch_size or MAX_MICRO_BATCHES)
        check_fields(self, check_integer, "micro_batches", or_none=True, low=1, high=most)
        check_fields(self, check_number, "clip_norm", or_none=True, zero=False)

    def __getstate__(self) -> dict[str, Any]:
        """Return its keywords, as values that name no inner class."""
        lost = {k: {"function": v.name} for k, v in vars(self).items() if isinstance(v, _NotSaved)}
        return vars(self) | lost | {"objective": store_objective(self.objective)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **_restore_functions(state))

    def build(self, inputs: Inputs) -> Symbol:
        """Return the scores of the rows."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MLP(Training):
    """Dense layers on all of a table's features. It also takes the keywords of `Network`.

    Attributes:
        hidden: The widths of the hidden layers.
        activation: "relu", "gelu", "tanh", "sigmoid" or "softplus".
        dropout: The rate of dropout after each activation.
        batch_norm: Whether to normalise before each activation, within each micro-batch.
        embedding_width: Of each categorical column. By default it follows the number of categories.
    """

    hidden: Sequence[int] = (256, 128)
    activation: str = "relu"
    dropout: float = 0.0
    batch_norm: bool = False
    embedding_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.hidden, str) or not hasattr(self.hidden, "__len__"):
            raise SettingError(f"hidden must list widths, as in (256, 128), not {self.hidden!r}")
        widths = tuple(check_integer("each width in hidden", width, 1) for width in self.hidden)
        object.__setattr__(self, "hidden", widths)
        check_activation(self.activation)
        check_fields(self, check_flag, "batch_norm")
        check_fields(self, check_integer, "embedding_width", or_none=True, low=1)
        check_fields(self, check_number, "dropout", zero=True)
        if self.dropout >= 1:
            raise SettingError(f"dropout must be below 1, not {self.dropout}")

    def build(self, inputs: Inputs) -> Symbol:
        x = inputs.joined(self.embedding_width)
        for i, width in enumerate(self.hidden):
            x = graph.dense(x, width, use_bias=not self.batch_norm, name=f"hidden{i}")
            x = activate(
                graph.batch_norm(x, name=f"norm{i}") if self.batch_norm else x, self.activation
            )
            x = graph.dropout(x, self.dropout) if self.dropout else x
        return graph.dense(x, inputs.n_outputs, name="output")


@dataclass(frozen=True)
class Network(Training):
    """A graph of your own. It also takes the keywords that `MLP` has for training.

    Attributes:
        fn: Given an `Inputs`, returns the scores: (rows, `inputs.n_outputs`) logits or values. It
            is called once, in this process. Each variable that it makes is learned.
        loss: `loss(scores, labels)` returns a loss per row. By default it is the objective's own,
            which can also be named here.
        weights: Arrays that variables start from, by name, such as a trained model's `weights`.
    """

    fn: Callable[[Inputs], Symbol]
    loss: Callable[[Symbol, Symbol], Symbol] | str | None = None
    weights: Mapping[str, Any] | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise SettingError(f"fn must be a function from inputs to scores, not {self.fn!r:.80}")
        if isinstance(self.loss, str):
            if self.objective not in ("auto", self.loss):
                raise SettingError(f"loss is {self.loss!r}, but objective is {self.objective!r}")
            object.__setattr__(self, "objective", self.loss)
        elif self.loss is not None and not callable(self.loss):
            raise SettingError(f"loss must be a function or an objective, not {self.loss!r:.80}")
        if not isinstance(self.weights, Mapping | None):
            raise SettingError(f"weights must be a dict of arrays, not {self.weights!r:.80}")
        super().__post_init__()

    def build(self, inputs: Inputs) -> Symbol:
        return self.fn(inputs)


@dataclass(frozen=True)
class _NotSaved:
    """Stands in for a function in the settings of a model that was loaded."""

    name: str

    def __call__(self, *_: Any) -> Symbol:
        raise SettingError(f"a saved model holds no code; pass the function {self.name} again")


def store_settings(settings: Training) -> dict[str, Any]:
    """Return the settings as JSON values. Of `fn` and `loss`, only the name is kept."""
    stored = {f.name: getattr(settings, f.name) for f in fields(settings) if f.name != "weights"}
    stored["objective"] = store_objective(settings.objective)
    for key, value in stored.items():
        if callable(value):
            name = value.name if isinstance(value, _NotSaved) else getattr(value, "__name__", key)
            stored[key] = {"function": name}
    # Version 0.1.0 knew these only for trees: they are not in its networks' files or checkpoints.
    for name in "quantiles", "huber_delta", "tweedie_power":
        if stored[name] == getattr(ObjectiveSettings, name):
            del stored[name]
    return stored | {"optimizer": store_optimizer(settings.optimizer)}


def restore_settings(stored: Mapping[str, Any]) -> MLP | Network:
    keywords = _restore_functions({**stored, "optimizer": restore_optimizer(stored["optimizer"])})
    return Network(**keywords) if "fn" in keywords else MLP(**keywords)


def _restore_functions(stored: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key in ("fn", "loss") if isinstance(stored.get(key), dict)]
    functions = {key: _NotSaved(stored[key]["function"]) for key in keys}
    return stored | functions | {"objective": restore_objective(stored["objective"])}
