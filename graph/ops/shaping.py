"""Ops that give the same elements another shape or order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import as_sizes, as_tuple, register_op
from ..ir.shapes import Shape, Shapes, check_axes, check_rank, merge_sizes, multiply_sizes
from ..native.loops import plan_move
from ..native.tasks import Plan, plan_copy
from ..symbol import Operand, Symbol, apply
from .base import Op, SameShapeOp


class View(Op):
    """The base of ops that only give their first input another shape. They need just `shape`."""

    is_view = True

    def count_read(self, count: int) -> int:
        return 1

    def kernel(self, *arrays: Array) -> Array:
        return arrays[0].reshape(self.shape(*(array.shape for array in arrays)))

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, *_: Symbol) -> Symbol:
        return reshape_like(g, x)

    def expand(self, x: Symbol, *others: Symbol) -> Symbol | None:
        """Every view becomes one `reshape`, or nothing, so that equal ones are seen to be."""
        shape, source = self.shape(x.shape, *(other.shape for other in others)), x.operation
        if shape == x.shape:
            return x
        if isinstance(source.op, Reshape):
            return reshape(source.input(0), shape)
        return None if self == Reshape(shape) else reshape(x, shape)


class Rearrangement(Op):
    """The base of ops whose kernels return views, which a compiled pass makes once and copies."""

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return list(map(plan_move, outputs, as_tuple(self.kernel(*inputs))))


@register_op("identity")
class Identity(SameShapeOp, View):
    def gradient(self, g: Symbol, y: Symbol, x: Symbol, *_: Symbol) -> Symbol:
        return g


@register_op("stop_gradient")
class StopGradient(Identity):
    differentiable = False


@register_op("copy")
class Copy(Identity):
    """Keeps a variable's value from before an update. No pass removes it."""

    is_view = False

    def kernel(self, *arrays: Array) -> Array:
        return arrays[0].copy()

    def expand(self, x: Symbol, *others: Symbol) -> None:
        return None

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return [plan_copy(outputs[0], inputs[0])]


@register_op("reshape")
class Reshape(View):
    dims: tuple[int | None, ...]

    def check(self) -> None:
        if self.dims.count(-1) > 1 or any(n is not None and n < -1 for n in self.dims):
            raise GraphError(f"a shape has sizes, None, and at most one -1, unlike {self.dims}")

    def shape(self, x: Shape) -> Shape:
        copied_axes = [i for i, n in enumerate(self.dims) if n is None]
        min_rank = max(copied_axes, default=-1) + 1
        check_rank(f"for the None in {self.dims}, x", x, min_rank, or_more=True)
        # The axes that are kept cancel out, so their sizes need not be known.
        total = multiply_sizes(n for i, n in enumerate(x) if i not in copied_axes)
        product = multiply_sizes(n for n in self.dims if n not in (None, -1)) or 0
        is_open = -1 in self.dims
        fits = total is None or (product and total % product == 0 if is_open else total == product)
        if not fits:
            raise ShapeError(f"the shape {x} cannot be made {self.dims}")
        rest = total // product if total is not None and is_open else None
        return tuple(x[i] if n is None else rest if n == -1 else n for i, n in enumerate(self.dims))


@register_op("reshape_like")
class ReshapeLike(View):
    """`x` in the shape of `like`."""

    inputs = ("x", "like")

    def shape(self, x: Shape, like: Shape) -> Shape:
        merge_sizes(multiply_sizes(x), multiply_sizes(like), "numbers of elements")
        return like


@register_op("flatten")
class Flatten(View):
    axis: int = 1

    def shape(self, x: Shape) -> Shape:
        check_rank("x", x, abs(self.axis), or_more=True)
        return multiply_sizes(x[: self.axis]), multiply_sizes(x[self.axis :])


@register_op("expand_dims")
class ExpandDims(View):
    axis: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        rank, sizes = len(x) + len(self.axis), iter(x)
        added = check_axes(self.axis, rank)
        return tuple(1 if i in added else next(sizes) for i in range(rank))


@register_op("squeeze")
class Squeeze(View):
    axis: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        dropped = check_axes(self.axis, len(x))
        if any(x[i] not in (1, None) for i in dropped):
            raise ShapeError(f"only axes of size 1 can be dropped, unlike {self.axis}")
        return tuple(n for i, n in enumerate(x) if i not in dropped)


@register_op("transpose")
class Transpose(Rearrangement):
    axes: tuple[int, ...] | None = None

    def order(self, rank: int) -> tuple[int, ...]:
        if self.axes is not None and len(self.axes) != rank:
            raise ShapeError(f"the order {self.axes} is for rank {len(self.axes)}, not {rank}")
        return tuple(reversed(range(rank))) if self.axes is None else check_axes(self.axes, rank)

    def shape(self, x: Shape) -> Shape:
        return tuple(x[i] for i in self.order(len(x)))

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> dict[str, Shape]:
        return {} if outputs[0] is None else {"x": self._inverse().shape(outputs[0])}

    def kernel(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return apply(self._inverse(), g)

    def expand(self, x: Symbol) -> Symbol | None:
        """Two in a row are one, and one that moves only axes of size 1 is a view."""
        sizes, source = x.type.sizes, x.operation
        order = self.order(len(sizes))
        if isinstance(source.op, Transpose):
            return transpose(source.input(0), [source.op.order(len(sizes))[i] for i in order])
        moved = [i for i in order if sizes[i] != 1]
        is_view = moved == sorted(moved) and order[-2:] != (len(sizes) - 1, len(sizes) - 2)
        return reshape(x, self.shape(sizes)) if is_view else None

    def _inverse(self) -> "Transpose":
        if self.axes is None:
            return self
        return Transpose(tuple(np.argsort(self.order(len(self.axes))).tolist()))


def as_axes(axis: int | Sequence[int | None]) -> tuple[Any, ...]:
    axes = as_sizes(axis)
    return axes if isinstance(axes, tuple) else (axes,)


def identity(x: Operand, *, name: str | None = None) -> Symbol:
    """The same value in a node of its own, which can take a name or control inputs."""
    return apply(Identity(), x, name=name)


def stop_gradient(x: Operand, *, name: str | None = None) -> Symbol:
    """`x` itself, through which no gradient flows."""
    return apply(StopGradient(), x, name=name)


def reshape(x: Operand, shape: int | Sequence[int | None], *, name: str | None = None) -> Symbol:
    """Change the shape. One size may be -1, for what is left. None keeps that axis's size."""
    return apply(Reshape(as_axes(shape)), x, name=name)


def reshape_like(x: Operand, like: Operand) -> Symbol:
    return apply(ReshapeLike(), x, like)


def flatten(x: Operand, axis: int = 1, *, name: str | None = None) -> Symbol:
    """Return a matrix: the axes before `axis` become its rows, and the rest its columns."""
    return apply(Flatten(axis), x, name=name)


def expand_dims(x: Operand, axis: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """`x` with new axes of size 1."""
    return apply(ExpandDims(as_axes(axis)), x, name=name)


def squeeze(x: Operand, axis: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """`x` without some axes of size 1."""
    return apply(Squeeze(as_axes(axis)), x, name=name)


def transpose(x: Operand, axes: Sequence[int] | None = None, *, name: str | None = None) -> Symbol:
    """`x` with its axes in another order, by default reversed."""
    return apply(Transpose(None if axes is None else as_axes(axes)), x, name=name)
