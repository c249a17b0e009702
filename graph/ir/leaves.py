"""The ops that have no inputs: variables, constants, placeholders and random keys."""

import functools
import hashlib
from typing import Any, ClassVar

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from .op import BaseOp, register_op
from .shapes import PartialShape, Shape, check_shape
from .types import DTYPES, TensorType, name_dtype


class LeafOp(BaseOp):
    """The base of ops without inputs. Their nodes do not run."""

    inputs: ClassVar[tuple[str, ...]] = ()
    differentiable = False


@register_op("variable")
class Variable(LeafOp):
    """An input that is bound by the node's name. With no dtype, it takes that of its data."""

    dims: tuple[int | None, ...] | None = None
    type: str | None = "float32"

    def check(self) -> None:
        if self.dims is not None:
            check_shape("a variable", self.dims)
        if self.type is not None:
            object.__setattr__(self, "type", name_dtype(self.type))

    def shape(self) -> PartialShape:
        return self.dims

    def kernel(self) -> Array:
        raise GraphError("it has no value")


@register_op("constant")
class Constant(LeafOp):
    """A fixed array. A weak one is a Python number, which takes the other operands' dtype."""

    value: Array
    weak: bool = False

    def check(self) -> None:
        value = np.array(self.value, DTYPES[name_dtype(self.value.dtype)], order="C")
        value.flags.writeable = False
        object.__setattr__(self, "value", value)
        if self.weak and (value.ndim or value.dtype.name not in ("bool", "int64", "float64")):
            raise GraphError("only a Python number can be weak")

    @functools.cached_property
    def type(self) -> TensorType:
        return TensorType.of(self.value)._replace(weak=self.weak)

    @functools.cached_property
    def _key(self) -> tuple[TensorType, bytes]:
        """Compares bits, so that 0.0 and -0.0 differ, and NaN equals itself."""
        is_text = self.type.dtype == "str"
        data = repr(self.value.tolist()).encode() if is_text else self.value.tobytes()
        return self.type, data if len(data) <= 32 else hashlib.sha256(data).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def shape(self) -> Shape:
        return self.value.shape

    def dtype(self) -> str:
        return self.type.dtype

    def kernel(self) -> Array:
        return self.value


@register_op("blank")
class Placeholder(LeafOp):
    """Stands in for an input whose type alone matters. It takes no memory, whatever its shape."""

    dims: tuple[int, ...]
    type: str

    def check(self) -> None:
        check_shape("a blank", self.dims)
        object.__setattr__(self, "type", name_dtype(self.type))

    def shape(self) -> Shape:
        return self.dims

    def dtype(self) -> str:
        return self.type

    def kernel(self) -> Array:
        return np.broadcast_to(np.zeros((), DTYPES[self.type]), self.dims)


@register_op("random_key")
class RandomKey(LeafOp):
    """An int64 that the executor derives from its seed, its step and the `stream`.

    Keys without a stream are numbered in the order of the graph, when it is bound.
    """

    stream: int | None = None

    def shape(self) -> Shape:
        return ()

    def dtype(self) -> str:
        return "int64"

    def kernel(self) -> Any:
        raise GraphError("only an executor has random keys")
