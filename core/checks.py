"""Checks of scalar arguments. Each returns the value as a plain Python number."""

import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from .errors import SettingError


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    wanted = f"of {low} or more" if high is None else f"from {low} to {high}"
    raise SettingError(f"{name} must be a whole number {wanted}, not {value!r}")


def check_number(name: str, value: object, *, zero: bool, high: float = math.inf) -> float:
    """Accept a finite number above 0, or also 0 itself if `zero`, that is at most `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if abs(value) <= sys.float_info.max else math.nan  # type: ignore[operator]
        if math.isfinite(number) and (number > 0 or (zero and number == 0)) and number <= high:
            return number
    wanted = "of 0 or more" if zero else "above 0"
    limit = f" and at most {high:g}" if math.isfinite(high) else ""
    raise SettingError(f"{name} must be a finite number {wanted}{limit}, not {value!r}")


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_fields(
    settings: object, check: Callable[..., Any], *names: str, or_none: bool = False, **limits: Any
) -> None:
    """Put fields of a frozen dataclass through one of the checks above."""
    for name in names:
        if (value := getattr(settings, name)) is not None or not or_none:
            object.__setattr__(settings, name, check(name, value, **limits))
