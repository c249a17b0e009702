"""Maximum and average pooling, on images laid out as (batch, channels, height, width)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import check_at_least, register_op
from ..ir.shapes import Shape, check_rank, merge_shapes
from ..native.tasks import Plan
from ..native.windows import Axis, plan_pool_argmax, plan_pool_mean, plan_pool_pick
from ..symbol import Operand, Symbol, apply
from .base import Op
from .convolution import Pair, as_pair, count_windows, pad_image, unpad_image, view_taps
from .indexing import check_indices


class _Pool(Op):
    kernel_size: Pair
    stride: Pair | None = None
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    operands = "floats"

    def check(self) -> None:
        check_at_least(1, kernel_size=self.kernel_size, stride=self.stride)
        check_at_least(0, padding=self.padding)
        if any(pad >= taps for pad, taps in zip(self.padding, self.kernel_size, strict=True)):
            raise GraphError(f"padding by {self.padding} would make windows with no pixel in them")

    def shape(self, x: Shape, *_: Shape) -> Shape:
        check_rank("x", x, 4)
        count = functools.partial(count_windows, dilation=1, ceil=self.ceil_mode)
        stride = self.stride or self.kernel_size
        return *x[:2], *map(count, x[2:], self.kernel_size, stride, self.padding)

    def window_axes(self, x: Array) -> list[Axis]:
        counts, stride = _Pool.shape(self, x.shape)[2:], self.stride or self.kernel_size
        return list(map(Axis, x.shape[2:], counts, self.kernel_size, stride, self.padding, (1, 1)))


@register_op("max_pool")
class MaxPool(_Pool):
    def kernel(self, x: Array) -> Any:
        axes = self.window_axes(x)
        return np.max(list(view_taps(pad_image(x, axes, -np.inf), axes)), 0)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return apply(PoolUnpick(), g, self._argmax(x), x)

    def expand(self, x: Symbol) -> Symbol:
        return apply(PoolPick(), x, self._argmax(x))

    def _argmax(self, x: Symbol) -> Symbol:
        return apply(PoolArgmax(self.kernel_size, self.stride, self.padding, self.ceil_mode), x)


@register_op("pool_argmax")
class PoolArgmax(_Pool):
    """The position of each window's first maximum in its flattened plane."""

    differentiable = False

    def shape(self, x: Shape, *_: Shape) -> Shape:
        if math.prod(n or 1 for n in x[2:]) >= 2**31:
            raise ShapeError("a plane must have fewer than 2**31 pixels")
        return super().shape(x)

    def dtype(self, x: str) -> str:
        return "int32"

    def kernel(self, x: Array) -> Any:
        axes = self.window_axes(x)
        positions = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
        indices = np.stack(list(view_taps(pad_image(positions, axes, -1), axes)))
        taps = np.stack(list(view_taps(pad_image(x, axes, -np.inf), axes)))
        is_top = ((taps == taps.max(0)) | np.isnan(taps)) & (indices >= 0)
        return np.take_along_axis(indices, is_top.argmax(0)[None], 0)[0]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return plan_pool_argmax(outputs[0], inputs[0], self.window_axes(inputs[0]))


def _locate(indices: Array, x: Array) -> tuple[Array, ...]:
    flat = check_indices(indices, math.prod(x.shape[2:]), wrap=False)
    return *np.indices(indices.shape, sparse=True)[:2], *np.divmod(flat, x.shape[3])


@register_op("pool_pick")
class PoolPick(Op):
    """The pixels at `indices` in each flattened plane."""

    inputs = ("x", "indices")

    def shape(self, x: Shape, indices: Shape) -> Shape:
        check_rank("x", x, 4)
        return merge_shapes(indices, (*x[:2], None, None)) or ()

    def kernel(self, x: Array, indices: Array) -> Array:
        return x[_locate(indices, x)]

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, indices: Symbol) -> list[Symbol | None]:
        return [apply(PoolUnpick(), g, indices, x), None]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return plan_pool_pick(inputs[0], outputs[0], inputs[1], is_forward=True)


@register_op("pool_unpick")
class PoolUnpick(Op):
    """The gradient of `PoolPick`: zeros in the shape of `like`, plus `g` at `indices`."""

    inputs, unread = ("g", "indices", "like"), ("like",)
    operands, unconverted = "floats", ("indices",)

    def shape(self, g: Shape, indices: Shape, like: Shape) -> Shape:
        merge_shapes(g, PoolPick().shape(like, indices))
        return like

    def kernel(self, g: Array, indices: Array, like: Array) -> Array:
        out = np.zeros(like.shape, g.dtype)
        np.add.at(out, _locate(indices, like), g)
        return out

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        return [apply(PoolPick(), g, inputs[1]), None]

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return plan_pool_pick(outputs[0], inputs[0], inputs[1], is_forward=False)


class _Averaging(_Pool):
    count_include_pad: bool = True

    def count_pixels(self, axes: Sequence[Axis]) -> Array:
        """Return each window's divisor. What hangs over the padding never counts."""
        counts = []
        for a in axes:
            margin = a.padding if self.count_include_pad else 0
            starts = np.arange(a.n_windows) * a.stride - a.padding
            stops = np.minimum(starts + a.n_taps, a.size + margin)
            counts.append(stops - np.maximum(starts, -margin))
        return np.outer(*counts)


@register_op("avg_pool")
class AvgPool(_Averaging):
    def kernel(self, x: Array) -> Array:
        axes = self.window_axes(x)
        taps = list(view_taps(pad_image(x, axes, 0), axes))
        return np.sum(taps, 0, np.float64) / self.count_pixels(axes)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return apply(AvgUnpool(**self.params()), g, x)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        axes = self.window_axes(inputs[0])
        return plan_pool_mean(inputs[0], outputs[0], self.count_pixels(axes), axes, is_forward=True)


@register_op("avg_unpool")
class AvgUnpool(_Averaging):
    """The gradient of `AvgPool`, which spreads each element of `g` over its window."""

    inputs, unread = ("g", "like"), ("like",)

    def shape(self, x: Shape, *like: Shape) -> Shape:
        merge_shapes(x, super().shape(like[0]))
        return like[0]

    def kernel(self, g: Array, like: Array) -> Array:
        axes = self.window_axes(like)
        padded = pad_image(np.zeros(like.shape), axes, 0)
        for tap in view_taps(padded, axes):
            tap += g / self.count_pixels(axes)
        return unpad_image(padded, axes)

    def gradient(self, h: Symbol, y: Symbol, g: Symbol, like: Symbol) -> Symbol:
        return apply(AvgPool(**self.params()), h)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        x, g, axes = outputs[0], inputs[0], self.window_axes(outputs[0])
        return plan_pool_mean(x, g, self.count_pixels(axes), axes, is_forward=False)


def max_pool(
    x: Operand,
    kernel_size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    *,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Symbol:
    """Take the maximum of each window. Its gradient goes to the first of the maxima.

    The stride defaults to the window's size. With `ceil_mode`, the last window may be cut short.
    """
    op = MaxPool(as_pair(kernel_size), as_pair(stride), as_pair(padding), ceil_mode)
    return apply(op, x, name=name)


def avg_pool(
    x: Operand,
    kernel_size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    name: str | None = None,
) -> Symbol:
    """Take the mean of each window, laid out as in `max_pool`.

    Padding counts as zeros, unless `count_include_pad` is False.
    """
    window = as_pair(kernel_size), as_pair(stride), as_pair(padding)
    return apply(AvgPool(*window, ceil_mode, count_include_pad), x, name=name)
