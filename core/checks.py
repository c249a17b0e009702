"""Checks of scalar arguments. Each returns the value as a plain Python number."""

import math
import sys
from numbers import Integral, Real

from .errors import SettingError


def check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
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
