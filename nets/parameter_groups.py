"""Choosing parameters by name: those that are frozen, and groups with their own rate and decay."""

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.checks import number
from ..core.errors import SettingError, list_choices


class ParameterOptions(NamedTuple):
    """A parameter's multiple of the learning rate, and its weight decay or None for the usual."""

    rate_factor: float = 1.0
    weight_decay: float | None = None


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with a learning rate or a weight decay of their own.

    Args:
        names: A parameter's name, a layer's, or a pattern such as "*.bias"; or a list of those.
        learning_rate: Takes the place of the optimizer's. A schedule keeps its shape.
        weight_decay: Takes the place of the optimizer's.
    """

    names: Sequence[str] | str
    learning_rate: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", check_names("names", self.names))
        for name in "learning_rate", "weight_decay":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, number(zero=True)(name, value))

    def find_options(self, usual_rate: float) -> ParameterOptions:
        factor = 1.0 if self.learning_rate is None else self.learning_rate / usual_rate
        return ParameterOptions(factor, self.weight_decay)


def check_names(keyword: str, value: Any) -> tuple[str, ...]:
    """Return a name, or a list of names, as a tuple."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise SettingError(f"{keyword} must be a name or a list of names, not {value!r:.80}")
    return tuple(names)


def select_names(keyword: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Return the names that match. Each pattern must match some."""
    selected = set()
    for pattern in patterns:
        forms = pattern, f"{pattern}.*", *(f"{pattern}_{end}" for end in _LAYER_PARAMETERS)
        matches = {n for n in names if any(fnmatch.fnmatchcase(n, form) for form in forms)}
        if not matches:
            hint = list_choices(pattern, names)
            raise SettingError(f"{keyword} has {pattern!r}, which matches no parameter; {hint}")
        selected |= matches
    return selected


#: A layer names its parameters after itself.
_LAYER_PARAMETERS = "weight", "bias", "gamma", "beta", "moving_mean", "moving_var"
