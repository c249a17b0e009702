"""Ops on the positions along an axis: counting, searching, summing up, picking and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.leaves import Constant
from ..ir.op import register_op
from ..ir.shapes import Shape, broadcast_shapes, check_axis, check_rank, merge_shapes
from ..ir.types import name_dtype
from ..native.loops import plan_move
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .base import Op, SameShapeOp
from .indexing import check_indices
from .joining import Slice
from .reduction import Max, Sum


@register_op("sf.arange_like")
class ArangeLike(Op):
    """The positions along one axis of `x`."""

    axis: int = 0
    unread = ("x",)
    differentiable = False

    def shape(self, x: Shape) -> Shape:
        return (x[check_axis(self.axis, len(x))],)

    def dtype(self, x: str) -> str:
        return "int64"

    def kernel(self, x: Array) -> Array:
        return np.arange(x.shape[self.axis])

    def expand(self, x: Symbol) -> Symbol:
        return arange(x.type.sizes[self.axis])


@register_op("sf.argmax")
class Argmax(Op):
    axis: int = -1
    keepdims: bool = False
    operands = "numbers"
    differentiable = False

    def shape(self, x: Shape) -> Shape:
        return Max(self.axis, self.keepdims).shape(x)

    def dtype(self, x: str) -> str:
        return "int64"

    def kernel(self, x: Array) -> Any:
        return x.argmax(self.axis, keepdims=self.keepdims)


@register_op("sf.cumsum")
class Cumsum(SameShapeOp):
    axis: int = -1
    operands = "numbers"

    def shape(self, x: Shape, *_: Shape) -> Shape:
        check_axis(self.axis, len(x))
        return x

    def dtype(self, x: str) -> str:
        return Sum().dtype(x)

    def kernel(self, x: Array) -> Array:
        return x.cumsum(self.axis, np.float64 if x.dtype.kind == "f" else None)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        flip = Slice(((self.axis, None, None, -1),))
        return apply(flip, apply(self, apply(flip, g)))


@register_op("sf.take_along_axis")
class TakeAlongAxis(Op):
    axis: int = -1
    inputs = ("x", "indices")
    operands, unconverted = "alike", ("indices",)

    def shape(self, x: Shape, indices: Shape) -> Shape:
        check_rank("indices", indices, len(x))
        axis = check_axis(self.axis, len(x))
        return broadcast_shapes((*x[:axis], 1, *x[axis + 1 :]), indices)

    def locate(self, x: Array, indices: Array) -> tuple[Array, ...]:
        places: list[Array] = list(np.indices(x.shape, sparse=True))
        places[self.axis] = check_indices(indices, x.shape[self.axis], wrap=True)
        return tuple(places)

    def kernel(self, x: Array, indices: Array) -> Array:
        return x[self.locate(x, indices)]

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, indices: Symbol) -> list[Symbol | None]:
        return [apply(AddAlongAxis(self.axis), g, indices, x), None]


@register_op("sf.add_along_axis")
class AddAlongAxis(Op):
    """The gradient of `take_along_axis`: zeros shaped as `like`, plus `x` at the indices."""

    axis: int = -1
    inputs, unread = ("x", "indices", "like"), ("like",)
    operands, unconverted = "numbers", ("indices",)

    def shape(self, x: Shape, indices: Shape, like: Shape) -> Shape:
        merge_shapes(x, TakeAlongAxis(self.axis).shape(like, indices))
        return like

    def kernel(self, x: Array, indices: Array, like: Array) -> Array:
        out = np.zeros(like.shape, x.dtype)
        np.add.at(out, TakeAlongAxis(self.axis).locate(like, indices), x)
        return out

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        return [take_along_axis(g, inputs[1], self.axis), None]


@register_op("sf.pad")
class Pad(Op):
    widths: tuple[tuple[int, int], ...]
    inputs = ("x", "value")
    operands = "alike"

    def check(self) -> None:
        if any(min(pair) < 0 for pair in self.widths):
            raise GraphError(f"the widths must be 0 or more, unlike {self.widths}")

    @property
    def inside(self) -> Slice:
        pairs = enumerate(self.widths, -len(self.widths))
        return Slice(tuple((axis, before, -after or None, 1) for axis, (before, after) in pairs))

    def shape(self, x: Shape, value: Shape) -> Shape:
        check_rank("x", x, len(self.widths), or_more=True)
        check_rank("value", value, 0)
        added = [0] * (len(x) - len(self.widths)) + list(map(sum, self.widths))
        return tuple(None if n is None else n + more for n, more in zip(x, added, strict=True))

    def kernel(self, x: Array, value: Array) -> Array:
        out = np.full(self.shape(x.shape, ()), value)  # type: ignore[type-var]
        self.inside.kernel(out)[...] = x
        return out

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, value: Symbol) -> list[Symbol]:
        by_x = apply(self.inside, g)
        return [by_x, apply(Sum(), g) - apply(Sum(), by_x)]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (out,), (x, value) = outputs, inputs
        return [plan_move(out, value), plan_move(self.inside.kernel(out), x)]


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    name: str | None = None,
) -> Symbol:
    """NumPy's `arange`, as a constant: int64, or float32 if any of the numbers is a float."""
    try:
        values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    except (ArithmeticError, MemoryError, TypeError, ValueError) as error:
        raise GraphError(f"arange cannot go from {start!r} to {stop!r} by {step!r}") from error
    natural = "float32" if values.dtype.kind == "f" else "int64"
    return apply(Constant(values.astype(name_dtype(dtype or natural))), name=name)


def arange_like(x: Operand, axis: int = 0, *, name: str | None = None) -> Symbol:
    """The int64 positions along an axis of `x`, whose size need not be known yet."""
    return apply(ArangeLike(axis), x, name=name)


def argmax(
    x: Operand, axis: int = -1, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """The position of the first maximum along an axis."""
    return apply(Argmax(axis, keepdims), x, name=name)


def cumsum(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """The running sum along an axis. Floats are added in float64."""
    return apply(Cumsum(axis), x, name=name)


def take_along_axis(
    x: Operand, indices: Operand, axis: int = -1, *, name: str | None = None
) -> Symbol:
    """NumPy's `take_along_axis`: an element for each index. The other axes broadcast."""
    return apply(TakeAlongAxis(axis), x, indices, name=name)


def pad(
    x: Operand, widths: Sequence[tuple[int, int]], value: Operand = 0, *, name: str | None = None
) -> Symbol:
    """Put `value` before and after the last axes, with a pair of widths for each of those."""
    return apply(Pad(widths), x, value, name=name)  # type: ignore[arg-type]
