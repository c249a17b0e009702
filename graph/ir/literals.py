"""Turning Python values into arrays, and arrays into other dtypes, without losing anything."""

from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from .types import DTYPES, FLOATS, name_dtype

_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float32", str: "str"}
_MAX_RANK = 64


def to_array(value: Any, dtype: str | None = None) -> Array:
    """Return a scalar, nested lists or an array as an array, which may be `value` itself.

    Python's floats are float32 and its integers int64. Siblings in a list must agree in shape, and
    in type too unless `dtype` says what they should all become.
    """
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array__"):
        if np.ma.is_masked(value):
            raise GraphError("the array has masked entries; fill them first")
        array = np.asarray(value)
        if array.dtype == object:
            return to_array(array.tolist(), dtype)
        return convert(array, dtype or name_dtype(array.dtype))
    _, natural_dtype = _describe(value, (), mixed=dtype is not None)
    array = np.array(value, DTYPES["str"] if natural_dtype == "str" else None)
    is_rounded = natural_dtype == "int64" and dtype is None and array.dtype.kind == "f"
    if array.dtype == object or is_rounded:
        raise GraphError("an integer is too large for int64")
    return convert(array, dtype or natural_dtype)


def _describe(value: Any, path: tuple[int, ...], mixed: bool) -> tuple[tuple[int, ...], str]:
    """Return the shape and the dtype of the literal that lies at `path` in the whole."""
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, name_dtype(value.dtype)
    if not isinstance(value, list | tuple | range):
        for python_type, dtype in _PYTHON_DTYPES.items():
            if isinstance(value, python_type):
                return (), dtype
        where = f" at {list(path)}" if path else ""
        raise GraphError(f"expected a number, a string or a list{where}, not {value!r:.80}")
    if not value:
        return (0,), "float32"
    if len(path) == _MAX_RANK:
        raise ShapeError(f"lists are nested more than {_MAX_RANK} deep")
    shape, dtype = _describe(value[0], (*path, 0), mixed)
    is_uniform = type(value[0]) in _PYTHON_DTYPES and len(set(map(type, value))) == 1
    for i in range(1, 1 if is_uniform else len(value)):
        other_shape, other = _describe(value[i], (*path, i), mixed)
        pair = f"items {[*path, 0]} and {[*path, i]} of a list"
        if other_shape != shape:
            raise ShapeError(f"{pair} must have one shape, not {shape} and {other_shape}")
        if other != dtype and (not mixed or "str" in (other, dtype)):
            raise GraphError(f"{pair} must have one type, not {dtype} and {other}")
    return (len(value), *shape), dtype


def convert(array: Array, dtype: str) -> Array:
    """Return the array in `dtype`. Floats may be rounded; any other change of a value raises."""
    source = name_dtype(array.dtype)
    if source == dtype or not array.size:
        return np.asarray(array, DTYPES[dtype])
    if "str" in (source, dtype):
        raise GraphError(f"{source} values cannot be used as {dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if source in FLOATS and dtype in FLOATS:
            changed = np.isinf(result) & np.isfinite(array)
        else:
            changed = (result != array) | (result.astype(source) != array)
    if changed.any():
        raise GraphError(f"{dtype} cannot hold the value {array[changed].flat[0]}")
    return result


def read_value(name: str, value: Any, dtype: str | None) -> Array:
    """`to_array` for the value of a variable, which its errors name."""
    try:
        return to_array(value, dtype)
    except GraphError as error:
        raise type(error)(f"the value of {name!r}: {error}") from None
