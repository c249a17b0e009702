"""Windows and two-dimensional convolution, on images laid out as (batch, channels, height, width).

The output is linear in the input and in the weight. So it and its two gradients are three ways to
contract one form, and each one's gradients are the other two.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.op import Uniform, as_sizes, check_at_least, register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, check_rank, merge_shapes
from ..ir.types import TensorType
from ..native.products import PRODUCTS_PER_WORK
from ..native.tasks import Plan
from ..native.windows import Axis, plan_convolution
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp, Op
from .shaping import reshape
from .winograd import differentiate_input, differentiate_weight, suits_tiles

Pair: TypeAlias = tuple[int, int]


def as_pair(value: Any) -> Any:
    """Return one number as (n, n), and a sequence as a tuple."""
    value = as_sizes(value)
    return value if value is None or isinstance(value, tuple) else (value, value)


def count_windows(
    size: int | None, taps: int | None, stride: int, padding: int, dilation: int, ceil: bool = False
) -> int | None:
    """Return how many windows fit along an axis, if that is known.

    With `ceil`, a last window may hang over the padding, if it starts before that.
    """
    if size is None or taps is None:
        return None
    room = size + 2 * padding - (taps - 1) * dilation - 1
    if room <= (-stride if ceil else -1) or not size or not taps:
        raise ShapeError(f"a window of {taps} does not fit the size {size}, padded by {padding}")
    count = room // stride + 1
    return count + (ceil and room % stride != 0 and count * stride < size + padding)


def pad_image(x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """Return the image with room for every tap of every window."""
    reaches = [(a.n_windows - 1) * a.stride + (a.n_taps - 1) * a.dilation + 1 for a in axes]
    pairs = zip(axes, reaches, strict=True)
    margins = [(a.padding, max(0, reach - a.size - a.padding)) for a, reach in pairs]
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + margins, constant_values=fill)


def unpad_image(padded: Array, axes: Sequence[Axis]) -> Array:
    rows, columns = (slice(a.padding, a.padding + a.size) for a in axes)
    return padded[..., rows, columns]


def view_taps(padded: Array, axes: Sequence[Axis]) -> Iterator[Array]:
    """Yield, for each tap in row order, a view of what it sees in every window."""
    for taps in itertools.product(*(range(a.n_taps) for a in axes)):
        pairs = zip(taps, axes, strict=True)
        rows, columns = (slice(tap * a.dilation, None, a.stride) for tap, a in pairs)
        yield padded[..., rows, columns][..., : axes[0].n_windows, : axes[1].n_windows]


class _ConvolutionBase(Op):
    """The parameters and the shape rule that a convolution and its gradients share."""

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    operands = "floats"

    def check(self) -> None:
        check_at_least(1, stride=self.stride, dilation=self.dilation, groups=self.groups)
        check_at_least(0, padding=self.padding)

    def output_shape(self, x: Shape, weight: Shape) -> Shape:
        check_rank("x", x, 4)
        check_rank("weight", weight, 4)
        if (x[1] or 0) % self.groups or (weight[0] or 0) % self.groups:
            raise ShapeError(f"the channels and the filters must divide into {self.groups} groups")
        if x[1] is not None:
            merge_shapes(weight[1:2], (x[1] // self.groups,))
        sizes = map(count_windows, x[2:], weight[2:], self.stride, self.padding, self.dilation)
        return x[0], weight[0], *sizes

    def window_axes(self, x: Array, weight: Array) -> list[Axis]:
        counts = self.output_shape(x.shape, weight.shape)[2:]
        sizes, taps = x.shape[2:], weight.shape[2:]
        return list(map(Axis, sizes, counts, taps, self.stride, self.padding, self.dilation))

    def contraction(self, result: Literal["output", "input", "weight"]) -> "Convolve":
        """Return the op that computes the output, or one of the two gradients."""
        return Convolve(self.stride, self.padding, self.dilation, self.groups, result)


@register_op("convolve")
class Convolve(_ConvolutionBase):
    """A convolution without bias, or its gradient for the input or for the weight.

    The output comes from (x, weight), and a gradient from (g, the other one, and this one's type).
    """

    result: Literal["output", "input", "weight"] = "output"

    def input_names(self, count: int) -> tuple[str, ...]:
        names = {"input": ("g", "weight", "x"), "weight": ("g", "x", "weight")}
        return names.get(self.result, ("x", "weight"))

    def count_read(self, count: int) -> int:
        return 2

    def shape(self, *shapes: Shape) -> Shape:
        named = self._by_name(shapes)
        y = self.output_shape(named["x"], named["weight"])
        merge_shapes(y, named.get("g"))
        return y if self.result == "output" else shapes[2]

    def kernel(self, *arrays: Array) -> Any:
        named = self._by_name(arrays)
        x, weight = named["x"], named["weight"]
        axes, n, groups = self.window_axes(x, weight), len(x), self.groups
        sizes = axes[0].n_windows, axes[1].n_windows
        filters = weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))
        if self.result != "output":
            g = named["g"].reshape(n, *filters.shape[:2], math.prod(sizes))
        if self.result == "input":
            columns = (filters.mT @ g).reshape(n, x.shape[1], math.prod(weight.shape[2:]), *sizes)
            padded = pad_image(np.zeros(x.shape, g.dtype), axes, 0)
            for i, tap in enumerate(view_taps(padded, axes)):
                tap += columns[:, :, i]
            return unpad_image(padded, axes)
        taps = np.stack(list(view_taps(pad_image(x, axes, 0), axes)), 2)
        columns = taps.reshape(n, groups, filters.shape[2], math.prod(sizes))
        if self.result == "weight":
            return (g @ columns.mT).sum(0).reshape(weight.shape)
        return (filters @ columns).reshape(n, len(weight), *sizes)

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol]:
        # The incoming gradient takes the place of whichever of the three this op computed.
        computed = {"output": "g", "input": "x", "weight": "weight"}[self.result]
        named = self._by_name(inputs) | {computed: g}
        results: dict[str, Any] = {"g": "output", "x": "input", "weight": "weight"}
        ops = [self.contraction(results[name]) for name in self.input_names(3)[:2]]
        return [apply(op, *map(named.get, op.input_names(3))) for op in ops]

    def expand(self, *inputs: Symbol) -> Symbol | None:
        named, steps = self._by_name(inputs), (*self.stride, *self.padding, *self.dilation)
        if self.result == "output" or {self.groups, *steps} != {1}:
            return None
        if not suits_tiles(named["x"].type, named["weight"].type):
            return None
        return (differentiate_input if self.result == "input" else differentiate_weight)(*inputs)

    def estimate_work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        named = self._by_name(inputs)
        y, (n_filters, *window) = named.get("g", outputs[0]), named["weight"].sizes
        taps: int = y.size * math.prod(window)
        return taps // PRODUCTS_PER_WORK + taps * self.groups // max(int(n_filters), 1)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        named = self._by_name([*inputs[:2], *outputs])
        x, weight = named["x"], named["weight"]
        y = named.get("g", outputs[0])
        return plan_convolution(self.result, x, weight, y, self.window_axes(x, weight))

    def _by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.input_names(3), values, strict=False))


@register_op("conv2d")
class Conv2d(_ConvolutionBase, CompositeOp):
    """The convolution layer, which infers the shapes of its weight and its bias."""

    filters: int | None = None
    kernel_size: Pair | None = None
    use_bias: bool = True

    def check(self) -> None:
        super().check()
        check_at_least(1, kernel_size=self.kernel_size, filters=self.filters)

    def input_names(self, count: int) -> tuple[str, ...]:
        return ("x", "weight", "bias") if self.use_bias else ("x", "weight")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        x, weight = inputs[0] or (None,) * 4, inputs[1]
        check_rank("x", x, 4)
        filters = self.filters or (weight[0] if weight else None)
        channels = None if x[1] is None or x[1] % self.groups else x[1] // self.groups
        shapes = {"x": x, "weight": (filters, channels, *(self.kernel_size or (None, None)))}
        return shapes | ({"bias": (filters,)} if self.use_bias else {})

    def shape(self, x: Shape, weight: Shape, *_: Shape) -> Shape:
        return self.output_shape(x, weight)

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Any:
        if name == "weight":
            fan_out = shape[0] * shape[2] * shape[3] // self.groups
            return Uniform.for_fans(math.prod(shape[1:]), fan_out)
        return super().initial_value(name, shape)

    def kernel(self, x: Array, weight: Array, *bias: Array) -> Any:
        y = self.contraction("output").kernel(x, weight)
        return y + bias[0][:, None, None] if bias else y

    def compose(self, x: Symbol, weight: Symbol, *bias: Symbol) -> Symbol:
        y = apply(self.contraction("output"), x, weight)
        return y + reshape(bias[0], (-1, 1, 1)) if bias else y


def conv2d(
    x: Operand,
    filters: int | None = None,
    kernel_size: int | Pair | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    weight: Operand = None,
    bias: Operand = None,
    use_bias: bool = True,
    name: str | None = None,
) -> Symbol:
    """Cross-correlate (batch, channels, h, w) with (filters, channels / groups, kh, kw)."""
    steps = as_pair(stride), as_pair(padding), as_pair(dilation)
    op = Conv2d(*steps, groups, filters, as_pair(kernel_size), use_bias)
    return apply(op, x, weight, *([bias] if use_bias or bias is not None else []), name=name)
