"""How a setting is declared, and the settings that trees and networks share.

A setting is one dataclass field, made by `setting`. Its check, its entry in the class's docstring,
its flag, its `--config` key and its estimator parameter all come from that field. `--help` reads
the fields, so a module that declares some imports NumPy, Numba and Arrow only inside functions.
"""

import inspect
import json
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, Union, get_args, get_origin

from .checks import Check, between, integer, number, one_of, to_python
from .errors import SettingError
from .peer_keywords import check_keywords


def setting(default: Any, check: Check | None, help: str, *, commas: bool = False) -> Any:
    """Declare a field of `SettingsBase`. Its annotation decides what its flag takes.

    Args:
        check: Returns the value to keep, or raises. It is spared a None that the annotation allows.
        help: A sentence that suits both `help()` and `--help`.
        commas: Whether the flag of a list of words takes several, with commas between them.
    """
    metadata = {"check": check, "help": help, "commas": commas}
    # An optional setting may hold a dict, so it stays out of the hash.
    return field(default=default, hash=default is not None, metadata=metadata)


def list_settings(cls: Any) -> list[Field[Any]]:
    """Return the fields of a class, or of an instance, that `setting` declared."""
    return [declared for declared in fields(cls) if declared.metadata]


def list_types(declared: Field[Any]) -> dict[Any, tuple[Any, ...]]:
    """Return the types that a field allows, each with its arguments: `{Sequence: (int,)}`."""
    is_union = get_origin(declared.type) in (Union, UnionType)
    members = get_args(declared.type) if is_union else [declared.type]
    return {get_origin(member) or member: get_args(member) for member in members}


@dataclass(frozen=True)
class SettingsBase:
    """The base of frozen dataclasses whose fields check and document themselves."""

    def __init_subclass__(cls) -> None:
        """List the settings in the docstring. This runs before `dataclass` has seen the class."""
        members = (cls.__dataclass_fields__ | vars(cls)).items()
        entries = [
            textwrap.fill(f"    {name}: {member.metadata['help']}", 92, subsequent_indent=" " * 8)
            for name, member in members
            if isinstance(member, Field) and member.metadata
        ]
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "\nKeyword Args:", *entries])

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        check_keywords(cls.__name__, keywords, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for declared in list_settings(self):
            value, check = getattr(self, declared.name), declared.metadata["check"]
            is_to_check = check and value is not declared.default
            if is_to_check and (value is not None or NoneType not in list_types(declared)):
                object.__setattr__(self, declared.name, check(declared.name, value))


def _check_quantiles(name: str, value: Any) -> tuple[float, ...]:
    value = to_python(value)
    values = value if isinstance(value, list | tuple) else [value]
    quantiles = tuple(between(0, 1)(name, quantile) for quantile in values)
    if not quantiles or list(quantiles) != sorted(set(quantiles)):
        raise SettingError(f"{name} must ascend, with none twice, unlike {value!r}")
    return quantiles


@dataclass(frozen=True)
class NotSaved:
    """Stands in for a function in the settings of a model that was loaded."""

    name: str

    def __call__(self, *_: Any) -> Any:
        raise SettingError(f"a saved model holds no code; pass the function {self.name} again")


def name_function(function: Any) -> str:
    if isinstance(function, NotSaved):
        return function.name
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return str(name).strip("<>")


def to_json_values(settings: Any) -> Any:
    """Return settings as JSON gives them back. Of a function, only the name is kept."""
    return json.loads(json.dumps(settings, default=lambda f: {"function": name_function(f)}))


def restore_function(stored: Any) -> Any:
    """Return a stand-in for what `to_json_values` made of a function, or else the value."""
    is_function = isinstance(stored, dict) and "function" in stored
    return NotSaved(stored["function"]) if is_function else stored


def _check_class(name: str, value: Any) -> str | float:
    if not isinstance(value := to_python(value), str | int | float):
        raise SettingError(f"{name} must be one of the label's values, not {value!r}")
    return value


def _check_metrics(name: str, value: Any) -> tuple[Any, ...] | None:
    listed = value if isinstance(value, list | tuple) else [value]
    metrics = list(map(restore_function, listed))
    if not all(isinstance(metric, str) or callable(metric) for metric in metrics):
        raise SettingError(f"{name} must be a name, a function or a list of those, not {value!r}")
    names = [metric if isinstance(metric, str) else name_function(metric) for metric in metrics]
    if twice := next((n for n in names if names.count(n) > 1), None):
        raise SettingError(f"{name} has two that are called {twice!r}; give each its own name")
    return tuple(metrics) or None


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(SettingsBase):
    """What a model is trained to minimise. Each family checks `objective` against the registry."""

    objective: str | Callable[[Any, Any], Any] = setting(
        "auto",
        None,
        "A loss, such as binary, multiclass, squared_error, absolute_error, huber, quantile, "
        "poisson, gamma, tweedie or, for trees, lambdarank, cox or aft; or a function of (label, "
        "score), in stampflow.graph ops or giving gradients and hessians. auto classifies text, "
        "boolean and two-valued labels, and regresses on other numbers.",
    )
    quantiles: Sequence[float] | float = setting(
        (0.5,), _check_quantiles, "For quantile: ascending, between 0 and 1."
    )
    huber_delta: float = setting(1.0, number(), "For huber: the error at which it turns linear.")
    tweedie_power: float = setting(1.5, between(1, 2), "For tweedie: the power of the variance.")

    ndcg_at: int = setting(
        10, integer(1, 2**62), "For lambdarank: how many of a query's top rows count."
    )
    aft_distribution: str = setting(
        "normal",
        one_of("normal", "logistic", "extreme"),
        "For aft: the distribution of the log of the time: normal, logistic or extreme.",
    )
    aft_scale: float = setting(1.0, number(), "For aft: the scale of that distribution.")
    positive: Any = setting(
        None, _check_class, "The positive one of two classes. By default, the last in sorted order."
    )
    metric: Sequence[Any] | str | Callable[..., float] | None = setting(
        None,
        _check_metrics,
        "What to measure beside the loss, such as auc, pr_auc, f1 or r2, or a function of (labels, "
        "predictions, weights). Early stopping watches the first.",
        commas=True,
    )

    # Objectives read this as well, but only trees make it a setting.
    multiclass = "tree_per_class"

    def extract_objective(self) -> "ObjectiveSettings":
        """Return these settings without those of the subclass, which may hold the user's code."""
        names = [declared.name for declared in fields(ObjectiveSettings)]
        return ObjectiveSettings(**{name: getattr(self, name) for name in names})

    @property
    def objective_name(self) -> str:
        """The objective's name. A function is "custom", or "gradients" if it returns those."""
        objective = self.objective
        return objective if isinstance(objective, str) else getattr(objective, "kind", "custom")

    @property
    def metrics(self) -> dict[str, Any]:
        """What `metric` lists, by name."""
        listed: Any = self.metric or ()
        return {m if isinstance(m, str) else name_function(m): m for m in listed}

    @property
    def output_quantiles(self) -> tuple[float, ...]:
        """The quantile that each output predicts. It is empty for other objectives."""
        return _check_quantiles("quantiles", self.quantiles) if self.objective == "quantile" else ()


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ObjectiveSettings):
    """The settings that every model family has."""

    #: The name of its `ModelFamily`.
    family: ClassVar[str]
    #: Whether it holds out rows to measure the model on, if it is given no validation table.
    holds_out: ClassVar[bool] = False

    seed: int = setting(0, integer(0), "Seeds every random choice.")
    early_stopping: int | None = setting(
        None,
        integer(1),
        "Stop after this many rounds or epochs with no better validation loss, and keep the best.",
    )

    @property
    def rounds_like(self) -> str:
        """The family whose arithmetic decides whether unlike CPUs give the same bits."""
        return self.family

    def count_row_bytes(self, n_features: int, *, spills: bool) -> int:
        """Return the least that a dense row takes in training, with a memory limit if `spills`."""
        return 16 + 2 * n_features


def to_keywords(settings: ModelSettings) -> dict[str, Any]:
    """Return a model's settings in the order in which they are shown: the shared ones last."""
    names, n_shared = [declared.name for declared in fields(settings)], len(fields(ModelSettings))
    ordered = "objective", *names[n_shared:], *names[:n_shared]
    return {name: getattr(settings, name) for name in ordered}
