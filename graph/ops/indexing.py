"""Ops that select by index. Indices may be floats, if they are whole; one out of range raises."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer
from ...core.cpu.jit import Array, inline
from ...core.errors import GraphError, ShapeError
from ..ir.op import Uniform, check_at_least, register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, check_axis, check_rank, merge_shapes
from ..ir.types import DTYPES, name_dtype
from ..native.tasks import Plan, TaskKernel
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp, Op


def check_indices(indices: Array, length: int, *, wrap: bool, what: str = "index") -> Array:
    """Return the indices as integers. With `wrap`, negative ones count from the end."""
    if indices.dtype.kind not in "biuf":
        raise GraphError(f"each {what} must be a number")
    low = -length if wrap else 0
    is_valid = (indices >= low) & (indices < length) & (indices % 1 == 0)
    if not is_valid.all():
        position = np.argwhere(~is_valid)[0].tolist()
        raise GraphError(
            f"the {what} at {position} is {indices[tuple(position)]}, but must be a whole "
            f"number from {low} to {length - 1}"
        )
    return indices.astype(np.intp, copy=False)


@register_op("gather")
class Gather(Op):
    """The slices of `x` at `indices` along an axis. With `wrap`, an index may be negative."""

    axis: int = 0
    wrap: bool = True
    inputs = ("x", "indices")
    operands, unconverted = "alike", ("indices",)

    def shape(self, x: Shape, indices: Shape) -> Shape:
        axis = check_axis(self.axis, len(x))
        return x[:axis] + indices + x[axis + 1 :]

    def dtype(self, x: str, indices: str) -> str:
        if indices == "bool":
            raise GraphError("indices cannot be a mask; use `where`, or cast them")
        return x

    def kernel(self, x: Array, indices: Array) -> Array:
        return x.take(check_indices(indices, x.shape[self.axis], wrap=self.wrap), self.axis)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, indices: Symbol) -> list[Symbol | None]:
        return [apply(ScatterAdd(self.axis, self.wrap), g, indices, x), None]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (out,), (x, indices) = outputs, inputs
        length, width = x.shape[self.axis], math.prod(x.shape[self.axis % x.ndim + 1 :])
        n_rows, work = out.size // width, 2 * out.size
        return _gather.plan(n_rows, work, out, x, indices, indices.size, length, width, self.wrap)


@register_op("scatter_add")
class ScatterAdd(Op):
    """The gradient of `gather`: zeros shaped as `like`, plus each slice of `x` at its index."""

    axis: int = 0
    wrap: bool = True
    inputs, unread = ("x", "indices", "like"), ("like",)
    operands, unconverted = "numbers", ("indices",)

    def shape(self, x: Shape, indices: Shape, like: Shape) -> Shape:
        merge_shapes(x, Gather(self.axis).shape(like, indices))
        return like

    def kernel(self, x: Array, indices: Array, like: Array) -> Array:
        out = np.zeros(like.shape, x.dtype)
        positions = check_indices(indices, like.shape[self.axis], wrap=self.wrap)
        before: list[Any] = [slice(None)] * (self.axis % like.ndim)
        np.add.at(out, (*before, positions), x)
        return out

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        return [apply(Gather(self.axis, self.wrap), g, inputs[1]), None]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        """A task owns some rows and goes through all the indices, so sums keep their order."""
        (out,), (x, indices, _) = outputs, inputs
        axis, count, wrap = self.axis % out.ndim, indices.size, self.wrap
        outer, width = math.prod(out.shape[:axis]), math.prod(out.shape[axis + 1 :])
        length, work = out.shape[axis], out.size // 2
        return _scatter.plan(length, work, out, x, indices, outer, count, length, width, wrap)


@register_op("embedding")
class Embedding(CompositeOp):
    vocabulary: int | None = None
    width: int | None = None
    inputs = ("ids", "weight")

    def check(self) -> None:
        check_at_least(1, vocabulary=self.vocabulary, width=self.width)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {"weight": (self.vocabulary, self.width)}

    def shape(self, ids: Shape, weight: Shape) -> Shape:
        return (*ids, weight[1])

    def dtype(self, ids: str, weight: str) -> str:
        return weight

    def variable_dtype(self, name: str) -> str | None:
        return "int64" if name == "ids" else "float32"

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Uniform | float:
        return Uniform(math.sqrt(3 / max(shape[1], 1))) if name == "weight" else 0.0

    def kernel(self, ids: Array, weight: Array) -> Array:
        return weight[check_indices(ids, len(weight), wrap=False, what="id")]

    def compose(self, ids: Symbol, weight: Symbol) -> Symbol:
        return apply(Gather(0, wrap=False), weight, ids)


@register_op("one_hot")
class OneHot(Op):
    depth: int
    type: str = "float32"
    inputs = ("indices",)
    differentiable = False

    def check(self) -> None:
        check_at_least(1, depth=self.depth)
        object.__setattr__(self, "type", name_dtype(self.type))
        if self.type == "str":
            raise GraphError("the dtype must be one of numbers")

    def shape(self, indices: Shape) -> Shape:
        return (*indices, self.depth)

    def dtype(self, indices: str) -> str:
        return self.type

    def kernel(self, indices: Array) -> Any:
        positions = check_indices(indices, self.depth, wrap=False)
        return (positions[..., None] == np.arange(self.depth)).astype(DTYPES[self.type])

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (out,), (indices,) = outputs, inputs
        return _one_hot.plan(indices.size, out.size, out, indices, self.depth)


@register_op("one_hot_like")
class OneHotLike(Op):
    """A mask in the shape of `like`, true at each index along the last axis."""

    inputs, unread = ("indices", "like"), ("like",)
    differentiable = False

    def shape(self, indices: Shape, like: Shape) -> Shape:
        check_rank("like", like, 1, or_more=True)
        if like[-1] == 0:
            raise ShapeError("there are no classes")
        merge_shapes(indices, like[:-1])
        return like

    def dtype(self, indices: str, like: str) -> str:
        return "bool"

    def kernel(self, indices: Array, like: Array) -> Any:
        return OneHot(like.shape[-1], "bool").kernel(indices)

    def expand(self, indices: Symbol, like: Symbol) -> Symbol:
        return one_hot(indices, like.type.sizes[-1], "bool")


@inline
def _locate(index: Any, length: int, wrap: int) -> int:
    """Return the position that an index of any dtype names, or -1 if it names none."""
    value = np.float64(index)
    if not (-length if wrap else 0) <= value < length or value != np.floor(value):
        return -1
    return int(value + length if value < 0 else value)


@TaskKernel
def _one_hot(start: int, stop: int, out: Pointer, indices: Pointer, depth: int) -> int:
    for j in range(start * depth, stop * depth):
        out[j] = 0
    for i in range(start, stop):
        position = _locate(indices[i], depth, 0)
        if position < 0:
            return 1
        out[i * depth + position] = 1
    return 0


@TaskKernel
def _gather(
    start: int, stop: int, out: Pointer, x: Pointer, indices: Pointer,
    count: int, length: int, width: int, wrap: int,
) -> int:  # fmt: skip
    for row in range(start, stop):
        matrix, i = divmod(row, count)
        position = _locate(indices[i], length, wrap)
        if position < 0:
            return 1
        source, target = pointer(x, (matrix * length + position) * width), pointer(out, row * width)
        for j in range(width):
            target[j] = source[j]
    return 0


@TaskKernel
def _scatter(
    start: int, stop: int, out: Pointer, x: Pointer, indices: Pointer,
    outer: int, count: int, length: int, width: int, wrap: int,
) -> int:  # fmt: skip
    for matrix in range(outer):
        rows = pointer(out, matrix * length * width)
        for j in range(start * width, stop * width):
            rows[j] = 0
        for i in range(count):
            position = _locate(indices[i], length, wrap)
            if position < 0:
                return 1
            if start <= position < stop:
                source = pointer(x, (matrix * count + i) * width)
                target = pointer(rows, position * width)
                for j in range(width):
                    target[j] += source[j]
    return 0


def gather(x: Operand, indices: Operand, axis: int = 0, *, name: str | None = None) -> Symbol:
    """NumPy's `take`. Negative indices count from the end."""
    return apply(Gather(axis), x, indices, name=name)


def one_hot(
    indices: Operand, depth: int, dtype: object = "float32", *, name: str | None = None
) -> Symbol:
    """Add a last axis of `depth` zeros, with a one at each index."""
    return apply(OneHot(depth, name_dtype(dtype)), indices, name=name)


def embedding(
    ids: Operand,
    vocabulary: int | None = None,
    width: int | None = None,
    *,
    weight: Operand = None,
    name: str | None = None,
) -> Symbol:
    """Look up rows of `weight`, which is (vocabulary, width). A negative id is an error."""
    return apply(Embedding(vocabulary, width), ids, weight, name=name)
