"""How a setting is declared, and the settings that trees and networks share.

A setting is one dataclass field, made by `setting`. Its check, its entry in the class's docstring,
its flag, its `--config` key and its estimator parameter all come from that field. `--help` reads
the fields, so a module that declares some imports NumPy, Numba and Arrow only inside functions.
"""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Union, get_args, get_origin

from .checks import Check, between, integer, number, to_python
from .errors import SettingError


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


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(SettingsBase):
    """What a model is trained to minimise. Each family checks `objective` against the registry."""

    objective: str | Callable[[Any, Any], Any] = setting(
        "auto",
        None,
        "A loss, such as binary, multiclass, squared_error, absolute_error, huber, quantile, "
        "poisson, gamma, tweedie or, for trees, lambdarank; or a function of (label, score) in "
        "stampflow.graph ops. auto classifies text, boolean and two-valued labels, and regresses "
        "on other numbers.",
    )
    quantiles: Sequence[float] | float = setting(
        (0.5,), _check_quantiles, "For quantile: ascending, between 0 and 1."
    )
    huber_delta: float = setting(1.0, number(), "For huber: the error at which it turns linear.")
    tweedie_power: float = setting(1.5, between(1, 2), "For tweedie: the power of the variance.")

    # Objectives read these two as well, but only trees make them settings.
    multiclass = "tree_per_class"
    ndcg_at = 10

    def extract_objective(self) -> "ObjectiveSettings":
        """Return these settings without those of the subclass, which may hold the user's code."""
        names = [declared.name for declared in fields(ObjectiveSettings)]
        return ObjectiveSettings(**{name: getattr(self, name) for name in names})

    @property
    def objective_name(self) -> str:
        return self.objective if isinstance(self.objective, str) else "custom"

    @property
    def output_quantiles(self) -> tuple[float, ...]:
        """The quantile that each output predicts. It is empty for other objectives."""
        return _check_quantiles("quantiles", self.quantiles) if self.objective == "quantile" else ()


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ObjectiveSettings):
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


def to_keywords(settings: ModelSettings) -> dict[str, Any]:
    """Return a model's settings in the order in which they are shown: the shared ones last."""
    names, n_shared = [declared.name for declared in fields(settings)], len(fields(ModelSettings))
    ordered = "objective", *names[n_shared:], *names[:n_shared]
    return {name: getattr(settings, name) for name in ordered}
