"""Dropout. A mask is a hash of a key and of each element's position, so nothing has state."""

from collections.abc import Sequence

import numpy as np

from ...core.cpu.intrinsics import Pointer
from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ...core.hashing import uniform, uniforms
from ..ir.leaves import RandomKey
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shape, Shapes
from ..ir.types import TensorType
from ..native.tasks import Plan, TaskKernel
from ..symbol import Operand, Symbol, apply
from .base import Op, SameShapeOp
from .logic import where


class _Random(Op):
    """The base of ops that drop a share `rate` of the elements, chosen by a key."""

    rate: float

    def check(self) -> None:
        if not 0 <= self.rate < 1:
            raise GraphError(f"the rate must be at least 0 and below 1, not {self.rate}")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {"key": (), "x": outputs[0]}

    def check_key(self, dtype: str) -> None:
        if dtype != "int64":
            raise GraphError("the key must be an int64")

    def default_input(self, name: str) -> RandomKey | None:
        return RandomKey() if name == "key" else None


@register_op("keep_mask")
class KeepMask(_Random):
    """A mask in the shape of `x`, true where dropout keeps the element."""

    inputs, unread = ("key", "x"), ("x",)
    differentiable = False

    def shape(self, key: Shape, x: Shape) -> Shape:
        return x

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        return tuple(t.dtype for t in types)

    def dtype(self, key: str, x: str) -> str:
        self.check_key(key)
        return "bool"

    def kernel(self, key: Array, x: Array) -> Array:
        return uniforms(int(key), 0, x.size).reshape(x.shape) >= self.rate

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        mask, key = outputs[0], inputs[0]
        return [_draw_mask.bind(mask.size, 4 * mask.size, mask, key, np.array(self.rate))]


@TaskKernel
def _draw_mask(start: int, stop: int, out: Pointer, key: Pointer, rate: Pointer) -> int:
    stream, threshold = key[0], rate[0]
    for i in range(start, stop):
        out[i] = uniform(stream, i) >= threshold
    return 0


@register_op("sf.uniform_like")
class UniformLike(KeepMask):
    """Multiples of 2**-24 from 0 to below 1, in the shape of `x`. It has no use for a rate."""

    rate: float = 0.0

    def dtype(self, key: str, x: str) -> str:
        self.check_key(key)
        return "float32"

    def kernel(self, key: Array, x: Array) -> Array:
        draws = np.floor(uniforms(int(key), 0, x.size) * 2**24) / 2**24
        return np.asarray(draws.reshape(x.shape), np.float32)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return None


@register_op("dropout")
class Dropout(_Random, SameShapeOp):
    training: bool | None = None
    inputs = ("x", "key")
    operands, unconverted = "floats", ("key",)

    def dtype(self, x: str, key: str) -> str:
        self.check_key(key)
        return x

    def kernel(self, x: Array, key: Array) -> Array:
        if not self.training:
            return x
        return np.where(KeepMask(self.rate).kernel(key, x), x * (1 / (1 - self.rate)), 0)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, key: Symbol) -> list[Symbol | None]:
        return [apply(self, g, key), None]

    def expand(self, x: Symbol, key: Symbol) -> Symbol:
        if not self.training or not self.rate:
            return x
        return where(apply(KeepMask(self.rate), key, x), x * (1 / (1 - self.rate)), 0)


def dropout(
    x: Operand,
    rate: float = 0.5,
    *,
    key: Operand = None,
    training: bool | None = None,
    name: str | None = None,
) -> Symbol:
    """In training, zero each element with chance `rate` and scale the rest to keep the mean.

    The mask follows from `key`, an int64 scalar, which by default is new at each training pass.
    `training` overrides the pass's `is_train`.
    """
    return apply(Dropout(rate, training), x, key, name=name)
