"""An op's parameters, checked against its annotations. They may come from a caller or a file."""

import contextlib
import math
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

import numpy as np

from ...core.errors import GraphError

_HINTS: dict[type, Mapping[str, Any]] = {}
_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    type(None): "None",
}


def list_params(op_class: Any) -> Mapping[str, Any]:
    """Return the annotation of each parameter."""
    if op_class not in _HINTS:
        hints = typing.get_type_hints(op_class)
        _HINTS[op_class] = {field.name: hints[field.name] for field in fields(op_class)}
    return _HINTS[op_class]


def check_param(name: str, value: Any, hint: Any) -> Any:
    """Return the value in its hashable form: lists as tuples, NumPy's scalars as Python's."""
    try:
        return _coerce(value, hint)
    except TypeError:
        raise GraphError(f"{name} must be {describe_hint(hint)}, not {value!r:.80}") from None


def check_instance(name: str, value: object, expected: Any, description: str) -> None:
    """Raise `GraphError` unless an argument is an instance of `expected`."""
    if not isinstance(value, expected):
        raise GraphError(f"{name} must be {description}, not {value!r:.80}")


def check_at_least(minimum: int, **params: float | tuple[int, ...] | None) -> None:
    """Raise `GraphError` for a parameter that is below `minimum`, or has an item that is."""
    for name, value in params.items():
        if value is not None and (min(value) if isinstance(value, tuple) else value) < minimum:
            raise GraphError(f"{name} must be {minimum} or more, not {value}")


def as_sizes(value: Any) -> Any:
    """Return a sequence or an array of numbers as a tuple, and anything else as it is."""
    is_many = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return tuple(value) if is_many else value


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (types.UnionType, typing.Union)


def _coerce(value: Any, hint: Any) -> Any:
    """Raises `TypeError` if the value does not fit the annotation."""
    parts = get_args(hint)
    is_flag = isinstance(value, bool | np.bool_)
    if _is_union(hint):
        for part in parts:
            try:
                return _coerce(value, part)
            except TypeError:
                continue
    elif get_origin(hint) is Literal:
        if isinstance(value, str) and value in parts:
            return value
    elif get_origin(hint) is tuple:
        if isinstance(value, list | tuple):
            parts = parts[:1] * len(value) if parts[-1] is ... else parts
            if len(parts) == len(value):
                return tuple(map(_coerce, value, parts))
    elif hint is bool:
        if is_flag:
            return bool(value)
    elif hint is int:
        if isinstance(value, Integral) and not is_flag and abs(int(value)) < 2**63:
            return int(value)
    elif hint is float:
        if isinstance(value, Real) and not is_flag:
            with contextlib.suppress(OverflowError):
                if math.isfinite(value):
                    return float(value)
    elif isinstance(value, get_origin(hint) or hint):
        return value
    raise TypeError


def describe_hint(hint: Any) -> str:
    """Return an annotation in plain words, for a message."""
    parts = get_args(hint)
    if _is_union(hint):
        return " or ".join(map(describe_hint, parts))
    if get_origin(hint) is Literal:
        return " or ".join(map(repr, parts))
    if get_origin(hint) is tuple:
        count = "" if parts[-1] is ... else f" of {len(parts)} items"
        return f"a tuple{count} (each {describe_hint(parts[0])})"
    return _DESCRIPTIONS.get(hint) or f"a {getattr(hint, '__name__', hint)}"


def is_savable(hint: Any, op_base: type) -> bool:
    """Whether every value of this annotation can be written to a graph's file."""
    if _is_union(hint) or get_origin(hint) is tuple:
        return all(part is ... or is_savable(part, op_base) for part in get_args(hint))
    if get_origin(hint) is Literal:
        return all(isinstance(part, str) for part in get_args(hint))
    is_op = isinstance(hint, type) and issubclass(hint, op_base)
    return is_op or hint in _DESCRIPTIONS or (get_origin(hint) or hint) is np.ndarray
