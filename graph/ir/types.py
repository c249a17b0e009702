"""`TensorType`, dtypes and their promotion. Inside the library a dtype is its name."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, list_choices
from .shapes import PartialShape

FLOATS = ("float16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = {name: np.dtype(name) for name in (*FLOATS, *INTEGERS, "bool")}
DTYPES["str"] = np.dtypes.StringDType()
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorType(NamedTuple):
    """A value's shape and dtype. A weak value is a Python number, which adopts another's dtype."""

    shape: PartialShape
    dtype: str
    weak: bool = False

    @classmethod
    def of(cls, array: Array) -> "TensorType":
        return cls(array.shape, name_dtype(array.dtype))

    @property
    def is_static(self) -> bool:
        """Whether the rank and all the sizes are known."""
        return self.shape is not None and None not in self.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, which must be static."""
        assert self.is_static
        return self.shape  # type: ignore[return-value]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{','.join('?' if n is None else str(n) for n in self.shape)}]"


def name_dtype(dtype: Any) -> str:
    """Return the name of anything that NumPy takes for a dtype."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    try:
        parsed = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is not None:
        if name := _NAMES.get(parsed) or ("str" if parsed.kind in "UT" else None):
            return name
        if parsed.name in DTYPES:  # In the other byte order.
            return str(parsed.name)
    raise GraphError(f"{dtype!r} is not a supported dtype; {list_choices(str(dtype), DTYPES, 13)}")


def promote(types: Sequence[TensorType]) -> str:
    """Return the dtype in which these values are combined.

    This is NumPy's rule, except that integers do not widen a float, so a mask keeps float32.
    """
    strong = {t.dtype for t in types if not t.weak}
    weak = {t.dtype for t in types if t.weak}
    if "str" in strong | weak:
        if len(strong | weak) > 1:
            raise GraphError("strings and numbers cannot be combined")
        return "str"
    if floats := strong.intersection(FLOATS):
        return max(floats)
    common = functools.reduce(np.promote_types, strong, np.dtype(bool)).name
    if "float64" in weak:
        return float_for(common)
    return "int64" if common == "bool" and "int64" in weak else common


def float_for(dtype: str) -> str:
    """Return the float dtype that holds values of `dtype`."""
    return dtype if dtype in FLOATS else "float64" if DTYPES[dtype].itemsize >= 4 else "float32"
