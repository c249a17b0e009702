"""Checks of arguments. Each takes a name and a value, and returns the value as plain Python."""

import contextlib
import math
import re
from collections.abc import Callable, Collection
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeAlias

from .errors import SettingError, list_choices

Check: TypeAlias = Callable[[str, Any], Any]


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
        number = math.nan
        with contextlib.suppress(OverflowError):
            number = float(value)
        if math.isfinite(number) and (number > 0 or (zero and number == 0)) and number <= high:
            return number
    allowed = "of 0 or more" if zero else "above 0"
    limit = f" and at most {high:g}" if math.isfinite(high) else ""
    raise SettingError(f"{name} must be a finite number {allowed}{limit}, not {value!r}")


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"there is no {name} {value!r}; {list_choices(str(value), choices)}")
    return value


def check_device(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", value):
        raise SettingError(f'device must be "cpu", "cuda" or such as "cuda:1", not {value!r}')
    return value


def check_below_one(name: str, value: object) -> float:
    """Accept a number from 0 up to, but not including, 1."""
    if (checked := check_number(name, value, zero=True)) >= 1:
        raise SettingError(f"{name} must be below 1, not {checked}")
    return checked


def integer(low: int, high: int | None = None) -> Check:
    return partial(check_integer, low=low, high=high)


def number(*, zero: bool = False, high: float = math.inf) -> Check:
    return partial(check_number, zero=zero, high=high)


def one_of(*choices: str) -> Check:
    return partial(check_choice, choices=choices)


def between(low: float, high: float) -> Check:
    """Return a check for a number strictly between two bounds, which are 0 or more."""

    def check(name: str, value: object) -> float:
        if not low < (checked := check_number(name, value, zero=True)) < high:
            raise SettingError(f"{name} must be between {low} and {high}, not {value!r}")
        return checked

    return check


def check_fields(frozen: object, **checks: Check) -> None:
    """Replace the named fields of a frozen dataclass by their checked values."""
    for name, check in checks.items():
        object.__setattr__(frozen, name, check(name, getattr(frozen, name)))


def to_python(value: Any) -> Any:
    """Return a NumPy scalar or array as a Python number or list, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value
