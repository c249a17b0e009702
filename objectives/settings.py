"""The settings that choose and tune an objective. Both model families inherit them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..core.checks import check_fields, check_number
from ..core.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    """What a model is trained to minimise.

    Attributes:
        objective: The name of a loss, or a function of `(label, score)` that gives each row's
            loss in `stampflow.graph` ops. "auto" classifies text, boolean and two-valued labels,
            and regresses on other numbers.
        quantiles: For "quantile": one or several, ascending, between 0 and 1.
        huber_delta: For "huber": the error beyond which the loss is linear.
        tweedie_power: For "tweedie": the power of the variance, between 1 and 2.
    """

    objective: str | Callable[[Any, Any], Any] = "auto"
    quantiles: Sequence[float] | float = (0.5,)
    huber_delta: float = 1.0
    tweedie_power: float = 1.5

    # Objectives read these two as well, but only trees make them settings.
    multiclass = "tree_per_class"
    ndcg_at = 10

    def __post_init__(self) -> None:
        check_fields(self, _check_quantiles, "quantiles")
        check_fields(self, check_number, "huber_delta", zero=False)
        check_fields(self, _check_between, "tweedie_power", low=1)

    def extract_objective(self) -> "ObjectiveSettings":
        """Return these settings without those of the subclass, which may hold the user's code."""
        return ObjectiveSettings(
            **{f.name: getattr(self, f.name) for f in fields(ObjectiveSettings)}
        )

    @property
    def objective_name(self) -> str:
        return self.objective if isinstance(self.objective, str) else "custom"

    @property
    def output_quantiles(self) -> tuple[float, ...]:
        """The quantile that each output predicts. It is empty for other objectives."""
        return tuple(np.ravel(self.quantiles).tolist()) if self.objective == "quantile" else ()


def _check_between(name: str, value: Any, low: int) -> float:
    if not low < (number := check_number(name, value, zero=True)) < low + 1:
        raise SettingError(f"{name} must be between {low} and {low + 1}, not {value!r}")
    return number


def _check_quantiles(name: str, value: Any) -> tuple[float, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    listed = value if isinstance(value, list | tuple) else [value]
    quantiles = tuple(_check_between(name, quantile, 0) for quantile in listed)
    if not quantiles or list(quantiles) != sorted(set(quantiles)):
        raise SettingError(f"{name} must ascend, with none twice, unlike {value!r}")
    return quantiles
