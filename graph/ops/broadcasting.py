"""Broadcasting as an op of its own, and the sum that undoes it."""

from collections.abc import Sequence

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.op import make_op, numbered, register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, broadcast_shapes, check_shape
from ..ir.types import FLOATS, TensorType, promote
from ..symbol import Operand, Symbol, apply, list_tensors
from .base import Op
from .elementwise import ElementwiseOp
from .logic import cast
from .shaping import as_axes, reshape


def _check_fits(small: Shape, large: Shape) -> None:
    pairs = zip(reversed(small), reversed(large), strict=False)
    if len(small) > len(large) or any(None not in (a, b) and a not in (1, b) for a, b in pairs):
        raise ShapeError(f"the shape {small} cannot be broadcast to {large}")


@register_op("broadcast_to")
class BroadcastTo(ElementwiseOp):
    dims: tuple[int, ...]
    operands = "alike"
    source = "{0}"

    def check(self) -> None:
        check_shape("the output", self.dims)

    def shape(self, x: Shape) -> Shape:
        _check_fits(x, self.dims)
        return self.dims

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {}

    def kernel(self, x: Array) -> Array:
        return np.broadcast_to(x, self.dims)

    def partials(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return sum_like(g, x)

    def expand(self, x: Symbol) -> Symbol | None:
        return x if x.shape == self.dims else None


class _Like(Op):
    """The base of ops whose output has the shape and dtype of the input `like`."""

    inputs, unread = ("x", "like"), ("like",)

    def dtype(self, x: str, like: str) -> str:
        return like


@register_op("broadcast_like")
class BroadcastLike(_Like):
    """`x`, broadcast and cast to match `like`."""

    def shape(self, x: Shape, like: Shape) -> Shape:
        _check_fits(x, like)
        return like

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        x, like = types
        return (promote([x, like]) if x.weak and like.dtype in FLOATS else x.dtype), like.dtype

    def kernel(self, x: Array, like: Array) -> Array:
        return np.broadcast_to(x.astype(like.dtype), like.shape)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, like: Symbol) -> Symbol:
        return sum_like(g, x)

    def expand(self, x: Symbol, like: Symbol) -> Symbol:
        return broadcast_to(cast(x, like.dtype), like.type.sizes)


@register_op("sum_like")
class SumLike(_Like):
    """Makes `x` a gradient for `like`: summed over what was broadcast, and 0 for integers."""

    def shape(self, x: Shape, like: Shape) -> Shape:
        _check_fits(like, x)
        return like

    def kernel(self, x: Array, like: Array) -> Array:
        if like.dtype.kind != "f":
            return np.zeros(like.shape, like.dtype)
        if axes := _find_broadcast_axes(x.shape, like.shape):
            x = x.sum(axes, np.float64).reshape(like.shape)
        return x.astype(like.dtype, copy=False)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, like: Symbol) -> Symbol:
        return broadcast_like(g, x)

    def expand(self, x: Symbol, like: Symbol) -> Symbol:
        sizes = like.type.sizes
        if like.type.dtype not in FLOATS:
            return broadcast_to(np.zeros((), like.dtype), sizes)
        axes = _find_broadcast_axes(x.type.sizes, sizes)
        total = apply(make_op("sum", {"axis": axes, "keepdims": True}), x) if axes else x
        return cast(reshape(total, sizes), like.dtype)


def _find_broadcast_axes(large: Sequence[int], small: Sequence[int]) -> tuple[int, ...]:
    padded = (None,) * (len(large) - len(small)) + tuple(small)
    return tuple(i for i, (a, b) in enumerate(zip(large, padded, strict=True)) if a != b)


@register_op("broadcast_tensors")
class BroadcastTensors(Op):
    def input_names(self, count: int) -> tuple[str, ...]:
        return numbered("x", count)

    def output_names(self, count: int) -> tuple[str, ...]:
        return numbered("output", count)

    def shape(self, *shapes: Shape) -> Shape | list[Shape]:
        if not any(shapes):
            raise ShapeError("some input needs rank 1 or more")
        common = broadcast_shapes(*shapes)
        return common if len(shapes) == 1 else [common] * len(shapes)

    def dtype(self, *dtypes: str) -> tuple[str, ...]:
        return dtypes

    def kernel(self, *arrays: Array) -> tuple[Array, ...]:
        return np.broadcast_arrays(*arrays)

    def gradient(self, g: Symbol | list[Symbol], y: object, *inputs: Symbol) -> list[Symbol]:
        return [sum_like(out_grad, x) for out_grad, x in zip(g, inputs, strict=True)]

    def expand(self, *inputs: Symbol) -> list[Symbol]:
        sizes = np.broadcast_shapes(*(x.type.sizes for x in inputs))
        return [broadcast_to(x, sizes) for x in inputs]


def broadcast_to(x: Operand, shape: Sequence[int], *, name: str | None = None) -> Symbol:
    """`x`, broadcast to a fixed shape."""
    return apply(BroadcastTo(as_axes(shape)), x, name=name)


def broadcast_like(x: Operand, like: Operand) -> Symbol:
    return apply(BroadcastLike(), x, like)


def sum_like(x: Operand, like: Operand, *, name: str | None = None) -> Symbol:
    """Sum a gradient over the axes along which `like` was broadcast, and give it that dtype."""
    return apply(SumLike(), x, like, name=name)


def broadcast_tensors(*tensors: Operand, name: str | None = None) -> Symbol:
    """Return the tensors, which may be one list, in their common shape. Each keeps its dtype."""
    is_list = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    return apply(BroadcastTensors(), *list_tensors(tensors[0] if is_list else tensors), name=name)
