"""Reductions over axes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import check_at_least, register_op
from ..ir.shapes import Shape, check_axes
from ..ir.types import FLOATS, float_for
from ..native.reductions import plan_reduction
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .base import Op
from .broadcasting import broadcast_like
from .logic import where
from .shaping import expand_dims, reshape, stop_gradient
from .unary import abs, exp, log

Axes: TypeAlias = int | tuple[int, ...] | None


class _Reduction(Op):
    axis: Axes = None
    keepdims: bool = False
    operands = "floats"

    def shape(self, x: Shape) -> Shape:
        axes = check_axes(self.axis, len(x))
        if self.keepdims:
            return tuple(1 if i in axes else n for i, n in enumerate(x))
        return tuple(n for i, n in enumerate(x) if i not in axes)

    def restore_axes(self, y: Symbol) -> Symbol:
        """Return a value shaped like the output so that it broadcasts against the input."""
        return y if self.keepdims or self.axis is None else expand_dims(y, self.axis)

    def list_axis_runs(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return the runs of adjacent axes that have something to reduce."""
        return _find_runs([i for i in sorted(check_axes(self.axis, len(sizes))) if sizes[i] != 1])


class _CompiledReduction(_Reduction):
    """A reduction that is compiled as one loop for each run of adjacent axes."""

    def expand(self, x: Symbol) -> Symbol | None:
        sizes = x.type.sizes
        if x.type.dtype not in FLOATS:
            return None
        runs = self.list_axis_runs(sizes)
        if self.keepdims and runs == [self.axis]:
            return None
        for axes in reversed(runs):
            x = apply(replace(self, axis=axes, keepdims=True), x)
        return reshape(x, self.shape(sizes))

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        runs = _find_runs(check_axes(self.axis, inputs[0].ndim))
        if len(runs) != 1:
            return None
        first, last = runs[0][0], runs[0][-1]
        return plan_reduction(outputs[0], inputs[0], first, last, is_max=isinstance(self, Max))


def _find_runs(axes: Sequence[int]) -> list[tuple[int, ...]]:
    runs = itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])
    return [tuple(axis for _, axis in run) for _, run in runs]


@register_op("sum")
class Sum(_CompiledReduction):
    operands = "numbers"

    def dtype(self, x: str) -> str:
        return x if x in FLOATS or x == "uint64" else "int64"

    def kernel(self, x: Array) -> Any:
        wide = np.float64 if x.dtype.kind == "f" else self.dtype(x.dtype.name)
        return x.sum(self.axis, wide, keepdims=self.keepdims)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return broadcast_like(self.restore_axes(g), x)


@register_op("max")
class Max(_CompiledReduction):
    operands = "numbers"

    def shape(self, x: Shape) -> Shape:
        if any(x[i] == 0 for i in check_axes(self.axis, len(x))):
            raise ShapeError("an empty axis has no maximum")
        return super().shape(x)

    def kernel(self, x: Array) -> Any:
        return x.max(self.axis, keepdims=self.keepdims)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        is_top = apply("cast_like", x == self.restore_axes(y), g)
        return is_top * (self.restore_axes(g) / sum(is_top, self.axis, keepdims=True))


@register_op("mean")
class Mean(_Reduction):
    def kernel(self, x: Array) -> Any:
        count = Count(self.axis).kernel(x)
        return x.sum(self.axis, np.float64, keepdims=self.keepdims) / count

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return broadcast_like(self.restore_axes(g) / count(x, self.axis), x)

    def expand(self, x: Symbol) -> Symbol | None:
        if x.type.dtype == "float16":  # Its sum could overflow.
            return None
        # A power of 2 changes no other bit, and keeps the sum within the range of the terms.
        divisor = count(x, self.axis)
        if runs := self.list_axis_runs(x.type.sizes):
            halvings = math.prod(x.type.sizes[i] for axes in runs for i in axes).bit_length()
            x = apply(HalvedSum(runs[-1][0], runs[-1][-1], halvings), x)
            divisor = divisor * 0.5**halvings
        return sum(x, self.axis, self.keepdims) / divisor


@register_op("halved_sum")
class HalvedSum(Op):
    """The sum over the axes `first` to `last`, which stay, divided by `2**halvings`."""

    first: int
    last: int
    halvings: int
    operands = "floats"

    def check(self) -> None:
        check_at_least(0, first=self.first, halvings=self.halvings)
        if self.last < self.first or self.halvings > 62:
            raise GraphError("last cannot be below first, nor halvings above 62")

    def shape(self, x: Shape) -> Shape:
        return Sum(tuple(range(self.first, self.last + 1)), True).shape(x)

    def kernel(self, x: Array) -> Any:
        axes = tuple(range(self.first, self.last + 1))
        return x.sum(axes, np.float64, keepdims=True) * 0.5**self.halvings

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return broadcast_like(g * 0.5**self.halvings, x)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return plan_reduction(outputs[0], inputs[0], self.first, self.last, False, self.halvings)


@register_op("count")
class Count(Op):
    """How many elements of `x` go into each of a reduction's, as a float."""

    axis: Axes = None
    unread = ("x",)
    differentiable = False

    def shape(self, x: Shape) -> Shape:
        check_axes(self.axis, len(x))
        return ()

    def dtype(self, x: str) -> str:
        return "float32" if x == "float16" else float_for(x)

    def kernel(self, x: Array) -> float:
        return float(math.prod(x.shape[i] for i in check_axes(self.axis, x.ndim)))


@register_op("logsumexp")
class LogSumExp(_Reduction):
    operands = "wide floats"

    def shape(self, x: Shape) -> Shape:
        return Max(self.axis, self.keepdims).shape(x)

    def kernel(self, x: Array) -> Any:
        top = x.max(self.axis, keepdims=True)
        top = np.where(np.isfinite(top), top, 0)
        total = np.log(np.exp(x - top).sum(self.axis, keepdims=True)) + top
        return total.reshape(self.shape(x.shape))

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        x = apply("cast_like", x, y)
        powers = exp(x - find_shift(x, self.axis))
        return self.restore_axes(g) * (powers / sum(powers, self.axis, keepdims=True))

    def expand(self, x: Symbol) -> Symbol:
        top = find_shift(x, self.axis)
        total = log(sum(exp(x - top), self.axis, keepdims=True)) + top
        return reshape(total, self.shape(x.type.sizes))


def find_shift(x: Symbol, axis: Axes) -> Symbol:
    """Return what to subtract so that `exp` cannot overflow. The result does not depend on it."""
    top = stop_gradient(max(x, axis, keepdims=True))
    return where(abs(top) < math.inf, top, 0)


def count(x: Operand, axis: Axes) -> Symbol:
    return apply(Count(axis), x)


def sum(
    x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """The sum over axes. Floats are added in float64."""
    return apply(Sum(axis, keepdims), x, name=name)


def mean(
    x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """The mean over axes."""
    return apply(Mean(axis, keepdims), x, name=name)


def max(
    x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """The maximum over axes. NaN wins, and equal maxima share the gradient evenly."""
    return apply(Max(axis, keepdims), x, name=name)


def logsumexp(
    x: Operand, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """`log(sum(exp(x)))` over axes, without overflow."""
    return apply(LogSumExp(axis, keepdims), x, name=name)
