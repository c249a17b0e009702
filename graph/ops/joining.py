"""Ops that join tensors along an axis, and those that cut one apart."""

import builtins
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import as_sizes, numbered, register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, check_axes, check_axis, merge_shapes
from ..ir.types import INTEGERS
from ..native.loops import plan_move
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply, list_tensors
from .base import Op
from .elementwise import share_shape
from .shaping import Rearrangement, expand_dims, squeeze

_Bound: TypeAlias = int | None


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    axis = check_axis(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def _cut_like(whole: Array, parts: Sequence[Array], axis: int) -> list[Array]:
    ends = itertools.accumulate(part.shape[axis] for part in parts[:-1])
    return np.split(whole, list(ends), axis)


def _one_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else items


@register_op("concat")
class Concat(Op):
    """Joins tensors along an axis.

    With `axis=None` the axis is the last input, and no size is known until it runs.
    """

    axis: int | None = 0
    operands, unconverted = "alike", ("axis",)

    def input_names(self, count: int) -> tuple[str, ...]:
        return (*numbered("x", count - 1), "axis") if self.axis is None else numbered("x", count)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        if self.axis is None:
            return {}
        known = [_with_size(s, self.axis, None) for s in (*inputs, *outputs) if s is not None]
        return share_shape(numbered("x", len(inputs)), known)

    def shape(self, *shapes: Shape) -> Shape:
        if self.axis is not None:
            sizes = [shape[self.axis] for shape in shapes]
            return _with_size(shapes[0], self.axis, None if None in sizes else sum(sizes))  # type: ignore[arg-type]
        if shapes[-1] not in ((), (1,), (None,)):
            raise ShapeError("the axis must be one number")
        unknown = [(None,) * len(shape) for shape in shapes[:-1]]
        return share_shape(["x"], unknown)["x"] or ()

    def dtype(self, *dtypes: str) -> str:
        if self.axis is None and dtypes[-1] not in INTEGERS:
            raise GraphError("the axis must be an integer")
        return dtypes[0]

    def kernel(self, *arrays: Array) -> Array:
        if self.axis is not None:
            return np.concatenate(arrays, self.axis)
        decided = Concat(arrays[-1].item())
        decided.input_shapes([array.shape for array in arrays[:-1]], [None])
        return decided.kernel(*arrays[:-1])

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        if self.axis is not None:
            return list(apply(SplitLike(self.axis), g, *inputs))
        return [*apply(SplitLike(None), g, inputs[-1], *inputs[:-1]), None]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        if self.axis is None:
            return None
        return list(map(plan_move, _cut_like(outputs[0], inputs, self.axis), inputs))


@register_op("split_like")
class SplitLike(Op):
    """Undoes a concat of the `like` inputs. With `axis=None` the axis is the second input."""

    axis: int | None = 0

    def count_read(self, count: int) -> int:
        return 2 if self.axis is None else 1

    def input_names(self, count: int) -> tuple[str, ...]:
        read = self.count_read(count)
        return ("x", "axis")[:read] + numbered("like", count - read)

    def output_names(self, count: int) -> tuple[str, ...]:
        return numbered("output", count - self.count_read(count))

    def shape(self, *shapes: Shape) -> Any:
        parts = shapes[self.count_read(len(shapes)) :]
        if self.axis is not None:
            Concat(self.axis).input_shapes(parts, [shapes[0]])
            merge_shapes((shapes[0][self.axis],), (Concat(self.axis).shape(*parts)[self.axis],))
        return _one_or_all(parts)

    def kernel(self, x: Array, *rest: Array) -> list[Array]:
        axis, parts = (rest[0].item(), rest[1:]) if self.axis is None else (self.axis, rest)
        return _cut_like(x, parts, axis)

    def gradient(self, g: Any, y: object, x: Symbol, *rest: Symbol) -> list[Symbol | None]:
        return [concat(g, rest[0]), None] if self.axis is None else [concat(g, self.axis)]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return None if self.axis is None else list(map(plan_move, outputs, self.kernel(*inputs)))


@register_op("split")
class Split(Rearrangement):
    sections: int | tuple[int, ...]
    axis: int = 0

    def check(self) -> None:
        if isinstance(self.sections, int):
            if not 1 <= self.sections <= 1 << 16:
                raise GraphError(f"it makes from 1 to 65536 parts, not {self.sections}")
        elif any(a > b for a, b in itertools.pairwise((0, *self.sections))):
            raise GraphError(f"the cuts must rise from 0, unlike {self.sections}")

    def output_names(self, count: int) -> tuple[str, ...]:
        is_count = isinstance(self.sections, int)
        return numbered("output", self.sections if is_count else len(self.sections) + 1)  # type: ignore[arg-type]

    def shape(self, x: Shape) -> Any:
        length = x[check_axis(self.axis, len(x))]
        sizes: list[int | None]
        if isinstance(self.sections, int):
            if length is not None and length % self.sections:
                raise ShapeError(f"the size {length} is not {self.sections} equal parts")
            sizes = [None if length is None else length // self.sections] * self.sections
        else:
            cuts = (0, *self.sections)
            if length is not None and cuts[-1] > length:
                raise ShapeError(f"the cut at {cuts[-1]} lies beyond the size {length}")
            sizes = [b - a for a, b in itertools.pairwise(cuts)]
            sizes.append(None if length is None else length - cuts[-1])
        return _one_or_all([_with_size(x, self.axis, size) for size in sizes])

    def kernel(self, x: Array) -> list[Array]:
        return np.split(x, self.sections, self.axis)

    def gradient(self, g: Any, y: object, x: Symbol) -> Symbol:
        return concat(g, self.axis)


@register_op("stack")
class Stack(Op):
    axis: int = 0
    operands = "alike"

    def input_names(self, count: int) -> tuple[str, ...]:
        return numbered("x", count)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return share_shape(numbered("x", len(inputs)), inputs)

    def shape(self, *shapes: Shape) -> Shape:
        axis = check_axis(self.axis, len(shapes[0]) + 1)
        return (*shapes[0][:axis], len(shapes), *shapes[0][axis:])

    def kernel(self, *arrays: Array) -> Array:
        return np.stack(arrays, self.axis)

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol]:
        return [squeeze(part, self.axis) for part in split(g, len(inputs), self.axis)]

    def expand(self, *inputs: Symbol) -> Symbol:
        return concat([expand_dims(x, self.axis) for x in inputs], self.axis)


@register_op("slice")
class Slice(Rearrangement):
    """A strided slice. Each range is (axis, start, stop, step), read as Python reads a slice."""

    ranges: tuple[tuple[int, _Bound, _Bound, _Bound], ...]

    def check(self) -> None:
        if any(step == 0 for *_, step in self.ranges):
            raise GraphError("a step cannot be 0")

    def locate(self, rank: int) -> tuple[Any, ...]:
        """Return the NumPy index that takes the slice from an array of this rank."""
        axes = check_axes([axis for axis, *_ in self.ranges], rank)
        cuts = {axis: builtins.slice(*r[1:]) for axis, r in zip(axes, self.ranges, strict=True)}
        return (*(cuts.get(i, builtins.slice(None)) for i in range(rank)), ...)

    def shape(self, x: Shape) -> Shape:
        pairs = zip(x, self.locate(len(x)), strict=False)
        return tuple(None if n is None else len(range(n)[cut]) for n, cut in pairs)

    def kernel(self, x: Array) -> Any:
        return x[self.locate(x.ndim)]

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return apply(Unslice(self.ranges), g, x)


@register_op("unslice")
class Unslice(Op):
    """The gradient of `slice`: zeros in the shape of `like`, with `x` in the slice."""

    ranges: tuple[tuple[int, _Bound, _Bound, _Bound], ...]
    inputs, unread = ("x", "like"), ("like",)

    def shape(self, x: Shape, like: Shape) -> Shape:
        merge_shapes(x, Slice(self.ranges).shape(like))
        return like

    def kernel(self, x: Array, like: Array) -> Array:
        out = np.zeros(like.shape, x.dtype)
        Slice(self.ranges).kernel(out)[...] = x
        return out

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, like: Symbol) -> Symbol:
        return apply(Slice(self.ranges), g)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (out,), x = outputs, inputs[0]
        return [plan_move(out, np.zeros((), x.dtype)), plan_move(Slice(self.ranges).kernel(out), x)]


def concat(
    tensors: Sequence[Operand] | Symbol, axis: Operand = 0, *, name: str | None = None
) -> Symbol:
    """Join along an axis that they have. The axis may be a symbol: an integer known at run time."""
    if hasattr(axis, "__index__"):
        return apply(Concat(operator.index(axis)), *list_tensors(tensors), name=name)
    return apply(Concat(None), *list_tensors([*list_tensors(tensors), axis]), name=name)


def stack(tensors: Sequence[Operand] | Symbol, axis: int = 0, *, name: str | None = None) -> Symbol:
    """Joins tensors of one shape along a new axis."""
    return apply(Stack(axis), *list_tensors(tensors), name=name)


def split(
    x: Operand, sections: int | Sequence[int], axis: int = 0, *, name: str | None = None
) -> Symbol:
    """Return an output per part: that many equal ones, or those between cuts at these indices."""
    return apply(Split(as_sizes(sections), axis), x, name=name)


def slice(
    x: Operand,
    start: _Bound | Sequence[_Bound] = None,
    stop: _Bound | Sequence[_Bound] = None,
    step: _Bound | Sequence[_Bound] = None,
    axis: int | Sequence[int] | None = None,
    *,
    name: str | None = None,
) -> Symbol:
    """Take `start:stop:step` on one axis, or given lists, on several. Axes default to the first."""
    arguments = [axis, start, stop, step]
    counts = {len(part) for part in arguments if isinstance(part, Sequence)} or {1}
    if len(counts) > 1:
        raise GraphError(
            f"slice: axis, start, stop and step must be equally long, unlike {arguments}"
        )
    count = counts.pop()
    arguments[0] = range(count) if axis is None else axis
    columns = [part if isinstance(part, Sequence) else [part] * count for part in arguments]
    return apply(Slice(tuple(zip(*columns, strict=True))), x, name=name)
