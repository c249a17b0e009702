"""Ops for those of MXNet's rules that depend on shapes, which a file does not give."""

import math
from collections.abc import Iterator
from typing import Any

from ....core.cpu.jit import Array
from ....core.errors import GraphError, ShapeError
from ...ir.op import register_op
from ...ir.shapes import PartialShape, Shape, check_rank, merge_sizes, multiply_sizes
from ...ops.base import Op
from ...ops.pooling import PoolArgmax
from ...ops.reduction import Max
from ...ops.shaping import View
from ...symbol import Symbol, apply

#: The codes in a shape. 0 copies one axis.
_INFER, _KEEP_REST, _MERGE, _SPLIT = -1, -2, -3, -4


@register_op("mxnet.reshape")
class CodedReshape(View):
    """MXNet's `Reshape`, whose shape has codes that copy, merge or split axes.

    Each code takes axes from the input's front, or with `reverse` from its back.
    """

    codes: tuple[int, ...]
    reverse: bool = False

    def check(self) -> None:
        steps = list(self._steps())
        splits = [step[1:] for step in steps if step[0] == _SPLIT]
        is_bad = any(len(p) < 2 or 0 in p or min(p) < -1 or max(p) < 1 for p in splits)
        if is_bad or steps.count((_INFER,)) > 1 or min(self.codes, default=0) < _SPLIT:
            raise GraphError(f"the shape {self.codes} is not valid")

    def shape(self, x: Shape) -> Shape:
        rest, sizes = list(x[::-1] if self.reverse else x), list[int | None]()
        open_axis = None
        for code, *parts in self._steps():
            count = {_KEEP_REST: len(rest), _MERGE: 2}.get(code, 1)
            taken, rest = rest[:count], rest[count:]
            if code > 0 or code == _INFER:
                open_axis = len(sizes) if code == _INFER else open_axis
                sizes.append(abs(code))
            elif len(taken) < count:
                raise ShapeError(f"the shape {x} has too few axes for {self.codes}")
            elif code == _SPLIT:
                other = None if taken[0] is None else taken[0] // max(parts)
                halves = [other if n == _INFER else n for n in parts]
                merge_sizes(taken[0], multiply_sizes(halves), "sizes before and after a split")
                sizes += halves
            else:
                sizes += [multiply_sizes(taken)] if code == _MERGE else taken
        total, product = multiply_sizes(x), multiply_sizes(sizes)
        if open_axis is not None:
            sizes[open_axis] = total // product if total is not None and product else None
        if None not in (total, product) and multiply_sizes(sizes) != total:
            raise ShapeError(f"the shape {x} cannot be made {self.codes}")
        return tuple(sizes[::-1] if self.reverse else sizes)

    def _steps(self) -> Iterator[tuple[int, ...]]:
        """Yield each code, with the two sizes that follow it if it splits an axis."""
        codes, start = self.codes[::-1] if self.reverse else self.codes, 0
        while start < len(codes):
            stop = start + (3 if codes[start] == _SPLIT else 1)
            yield codes[start:stop]
            start = stop


@register_op("mxnet.squeeze")
class SqueezeAll(View):
    """`x` without any axis of size 1, but with at least one axis."""

    def shape(self, x: Shape) -> PartialShape:
        return None if None in x else tuple(n for n in x if n != 1) or (1,)


@register_op("mxnet.pad_rank")
class PadRank(View):
    """Appends axes of size 1, until the rank is at least that of `like`."""

    inputs = ("x", "like")

    def shape(self, x: Shape, like: Shape) -> Shape:
        return x + (1,) * (len(like) - len(x))


@register_op("mxnet.unfold_product")
class UnfoldProduct(View):
    """Gives the product of `a` and `b`, which were flattened to matrices, their other axes back."""

    transpose_a: bool = False
    transpose_b: bool = False
    inputs = ("x", "a", "b")

    def shape(self, x: Shape, a: Shape, b: Shape) -> Shape:
        sizes = (a[1:] if self.transpose_a else a[:-1]) + (b[:-1] if self.transpose_b else b[1:])
        merge_sizes(multiply_sizes(x), multiply_sizes(sizes), "numbers of elements")
        return sizes or (1,)


@register_op("mxnet.max")
class MaxOfAll(Max):
    """MXNet's `max`, in which each of several equal maxima gets the whole gradient."""

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return apply("where", x == self.restore_axes(y), self.restore_axes(g), 0)


@register_op("mxnet.plane_argmax")
class PlaneArgmax(Op):
    """`pool_argmax` with one window, as large as the image."""

    differentiable = False

    def shape(self, x: Shape) -> Shape:
        check_rank("x", x, 4)
        return *x[:2], 1, 1

    def dtype(self, x: str) -> str:
        return "int32"

    def kernel(self, x: Array) -> Any:
        return x.reshape(*x.shape[:2], 1, math.prod(x.shape[2:])).argmax(-1, keepdims=True)

    def expand(self, x: Symbol) -> Symbol:
        _, _, height, width = x.type.sizes
        return apply(PoolArgmax((height, width)), x)
