"""Checks of scalar arguments. Each returns the value as a plain Python number."""

import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from .errors import SettingError


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """Accept a whole number from `low` to `high`, inclusive."""
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    allowed = f"of {low} or more" if high is None else f"from {low} to {high}"
    raise SettingError(f"{name} must be a whole number {allowed}, not {value!r}")


def check_number(name: str, value: object, *, zero: bool, high: float = math.inf) -> float:
    """Accept a finite number above 0, or also 0 itself if `zero`, that is at most `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if abs(value) <= sys.float_info.max else math.nan  # type: ignore[operator]
        if math.isfinite(number) and (number > 0 or (zero and number == 0)) and number <= high:
            return number
    allowed = "of 0 or more" if zero else "above 0"
    limit = f" and at most {high:g}" if math.isfinite(high) else ""
    raise SettingError(f"{name} must be a finite number {allowed}{limit}, not {value!r}")


def check_flag(name: str, value: object) -> bool:
    """Accept True or False."""
    if value not in (True, False):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_fields(
    settings: object, check: Callable[..., Any], *names: str, or_none: bool = False, **limits: Any
) -> None:
    """Replace fields of a frozen dataclass by their checked values. `or_none` allows None."""
    for name in names:
        if (value := getattr(settings, name)) is not None or not or_none:
            object.__setattr__(settings, name, check(name, value, **limits))
