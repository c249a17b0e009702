"""The settings of a network. It imports little, since `--help` reads it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.checks import check_below_one, check_flag, check_integer, integer, number, one_of
from ..core.errors import SettingError
from ..core.settings import (
    ModelSettings,
    NotSaved,
    name_function,
    restore_function,
    setting,
    to_keywords,
)
from .activations import ACTIVATIONS
from .lr_schedules import Cosine
from .optimizers import OPTIMIZERS, Adam, AdamW, Optimizer, restore_optimizer, store_optimizer
from .parameter_groups import ParameterGroup, check_names
from .torch_module import TorchModule

if TYPE_CHECKING:
    from ..graph import Symbol
    from .inputs import Inputs


def _check_optimizer(name: str, value: Any) -> Any:
    if type(value) not in OPTIMIZERS.values():
        raise SettingError(f"{name} must be one such as sf.nets.Adam(), not {value!r}")
    return value


def _check_widths(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        raise SettingError(f"{name} must list widths, as in (256, 128), not {value!r}")
    return tuple(check_integer(f"each width in {name}", width, 1) for width in value)


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(ModelSettings):
    """The settings that all networks share."""

    family: ClassVar[str] = "network"

    epochs: int = setting(10, integer(0), "The number of passes over the rows.")
    batch_size: int | None = setting(
        None, integer(1), "Rows per optimizer step. By default it follows the table's size."
    )
    optimizer: Optimizer = setting(
        Adam(), _check_optimizer, "SGD, Adam, AdamW, Adamax or Adadelta."
    )
    micro_batches: int | None = setting(
        None,
        integer(1, 4096),
        "The number of parts in a batch, which is also the most replicas. "
        "By default it follows the batch's size.",
    )
    stages: int = setting(1, integer(1), "The workers to cut the graph over. It changes no result.")
    schedule: str = setting(
        "1f1b",
        one_of("1f1b", "gpipe"),
        "The order of a stage's passes: gpipe, or 1f1b, which needs less memory.",
    )
    clip_norm: float | None = setting(
        None, number(), "Scale each step's gradients down to this norm, taken over them all."
    )

    def __post_init__(self) -> None:
        from ..objectives.registry import check_objective, find_objective

        super().__post_init__()
        check_objective(self)
        if self.objective != "auto" and not find_objective(self.objective_name).suits_networks:
            raise SettingError(f"only trees have the objective {self.objective!r}")
        if self.micro_batches and self.batch_size:
            check_integer("micro_batches", self.micro_batches, 1, self.batch_size)

    def __getstate__(self) -> dict[str, Any]:
        """Return its keywords, as values that name no inner class."""
        return _store_functions(vars(self), lambda value: isinstance(value, NotSaved))

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **_restore_functions(state))

    def build(self, inputs: "Inputs") -> "Symbol | Mapping[str, Symbol]":
        """Return the scores of the rows."""
        raise SettingError(f"a {type(self).__name__} cannot be a part of another network")


@dataclass(frozen=True, kw_only=True)
class MLP(NetworkSettings):
    """A multi-layer perceptron: dense layers on all of a table's features."""

    hidden: Sequence[int] = setting((256, 128), _check_widths, "The widths of the hidden layers.")
    activation: str = setting(
        "relu", one_of(*ACTIVATIONS), "relu, gelu, tanh, sigmoid or softplus."
    )
    dropout: float = setting(0.0, check_below_one, "The rate of dropout after each activation.")
    batch_norm: bool = setting(
        False, check_flag, "Normalise before each activation, within each micro-batch."
    )
    embedding_width: int | None = setting(
        None,
        integer(1),
        "The width of each categorical column's embedding. By default it follows the number of "
        "categories.",
    )
    holdout: float | None = setting(
        None,
        check_below_one,
        "The share of its rows that an MLP holds out to choose the best epoch, unless it has "
        "early_stopping. By default, 0.1 for a table with ids, and else 0.",
    )

    def build(self, inputs: "Inputs") -> "Symbol":
        from .. import graph

        x = inputs.joined(self.embedding_width)
        for i, width in enumerate(self.hidden):
            x = graph.dense(x, width, use_bias=not self.batch_norm, name=f"hidden{i}")
            x = graph.batch_norm(x, name=f"norm{i}") if self.batch_norm else x
            x = graph.create(self.activation, x)
            x = graph.dropout(x, self.dropout) if self.dropout else x
        return graph.dense(x, inputs.n_outputs, name="output")


@dataclass(frozen=True, kw_only=True)
class TabularNet(NetworkSettings):
    """An ensemble of small networks for tables, trained as one graph. It needs no tuning.

    Each member holds out a share of the rows, and the loss on those decides when training ends.
    """

    epochs: int = setting(32, integer(0), "The most passes over the rows.")
    optimizer: Optimizer = setting(
        AdamW(Cosine(0.01, 50, floor=0.02), beta2=0.99, weight_decay=0.1),
        _check_optimizer,
        "SGD, Adam, AdamW, Adamax or Adadelta.",
    )
    members: int = setting(8, integer(3, 256), "The networks whose scores a TabularNet averages.")
    hidden: Sequence[int] = setting((64, 64, 64), _check_widths, "The widths of the hidden layers.")
    dropout: float = setting(0.0, check_below_one, "The rate of dropout after each activation.")


@dataclass(frozen=True)
class Network(NetworkSettings):
    """A network whose graph a function of yours builds.

    Args:
        fn: Given an `Inputs`, returns the scores: (rows, `inputs.n_outputs`) logits or values. It
            is called once, in this process. Each variable that it makes is learned. In a dict of
            named outputs, the scores come first.
        loss: `loss(scores, labels)` returns a loss per row. By default it is the objective's own,
            which can also be named here.
        weights: Arrays that variables start from, by name, such as a trained model's `weights`.
        raw: Columns that are given as they are, neither standardised nor renumbered. They may be
            lists of any length. With a label among them, the scores can have any shape.
        max_length: The length to which lists are padded; by default, the longest in training.
        shared: Lists of categorical columns that have one vocabulary, and one embedding.
        frozen: Parameters that keep their values: names, layers, or patterns such as "*.bias".
            A batch norm among them keeps its running statistics, and normalises by those.
        groups: `ParameterGroup`s with their own rate or decay. The first that matches counts.
    """

    fn: Callable[["Inputs"], "Symbol | Mapping[str, Symbol]"]
    loss: Callable[..., "Symbol"] | str | None = None
    weights: Mapping[str, Any] | None = field(default=None, kw_only=True, compare=False, repr=False)
    raw: Sequence[str] = field(default=(), kw_only=True)
    max_length: int | None = field(default=None, kw_only=True)
    shared: Sequence[Sequence[str]] = field(default=(), kw_only=True)
    frozen: Sequence[str] = field(default=(), kw_only=True)
    groups: Sequence[ParameterGroup] = field(default=(), kw_only=True)

    @classmethod
    def from_torch(
        cls, module: Any, inputs: Any, loss: Callable[..., Any] | str | None = None, **settings: Any
    ) -> "Network":
        """Return a network that starts from a PyTorch module's weights, as they are now.

        Args:
            module: It is traced by `torch.export` in this process, and is not changed.
            inputs: The columns that `forward` is given, with their values as they are: a list, or
                a dict by keyword. A list of columns among them is one float32 matrix. For a column
                of lists, "NAME:mask" is true where it has values, and "NAME:length" counts them.
                An `EmbeddingBag` takes "NAME:flat" and "NAME:offsets".
            loss: A PyTorch function of (output, label) that gives each row's loss. By default,
                cross-entropy for classes, and otherwise the squared error.
            settings: As for any `Network`.
        """
        fn = TorchModule(module, inputs, loss if callable(loss) else None)
        raw = dict.fromkeys((*fn.columns, *check_names("raw", settings.pop("raw", ()))))
        return cls(fn, None if callable(loss) else loss, raw=tuple(raw), **settings)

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
        if self.max_length is not None:
            object.__setattr__(self, "max_length", check_integer("max_length", self.max_length, 1))
        groups = [self.groups] if isinstance(self.groups, ParameterGroup) else self.groups
        if not isinstance(groups, Sequence) or any(type(g) is not ParameterGroup for g in groups):
            raise SettingError(f"groups must list sf.nets.ParameterGroup, not {self.groups!r:.80}")
        if not isinstance(self.shared, Sequence) or any(isinstance(x, str) for x in self.shared):
            raise SettingError(
                f"shared must be a list of lists of columns, not {self.shared!r:.80}"
            )
        object.__setattr__(self, "groups", tuple(groups))
        object.__setattr__(self, "shared", tuple(check_names("shared", x) for x in self.shared))
        for name in "raw", "frozen":
            object.__setattr__(self, name, check_names(name, getattr(self, name)))
        super().__post_init__()

    def build(self, inputs: "Inputs") -> "Symbol | Mapping[str, Symbol]":
        return self.fn(inputs)


_NotSaved = NotSaved  # Pickles of 0.1.0 name it so.


def store_settings(settings: NetworkSettings) -> dict[str, Any]:
    """Return the settings as JSON values. Of `fn` and `loss`, only the name is kept."""
    keywords = {name: value for name, value in to_keywords(settings).items() if name != "weights"}
    stored = _store_functions(keywords, callable)
    stored["groups"] = list(map(asdict, stored.get("groups", ())))
    for name in "raw", "max_length", "shared", "frozen", "groups":
        if not stored.get(name):  # A checkpoint knows its job by the settings that it has.
            stored.pop(name, None)
    return stored | {"optimizer": store_optimizer(settings.optimizer)}


def restore_settings(stored: Mapping[str, Any]) -> NetworkSettings:
    """Undo `store_settings`. A `Network` gets stand-ins for its functions."""
    keywords = _restore_functions({**stored, "optimizer": restore_optimizer(stored["optimizer"])})
    if "groups" in keywords:
        keywords["groups"] = [ParameterGroup(**group) for group in keywords["groups"]]
    kind = Network if "fn" in keywords else TabularNet if "members" in keywords else MLP
    return kind(**keywords)


def _store_functions(keywords: dict[str, Any], is_dropped: Callable[[Any], bool]) -> dict[str, Any]:
    """Replace a traced objective by its graph, and the functions to be dropped by their names."""
    from ..objectives.registry import store_objective

    stored = keywords | {"objective": store_objective(keywords["objective"])}
    for key, value in stored.items():
        if is_dropped(value):
            stored[key] = {"function": name_function(value)}
    return stored


def _restore_functions(stored: dict[str, Any]) -> dict[str, Any]:
    from ..objectives.registry import restore_objective

    functions = {key: restore_function(stored[key]) for key in stored.keys() & {"fn", "loss"}}
    return stored | functions | {"objective": restore_objective(stored["objective"])}
