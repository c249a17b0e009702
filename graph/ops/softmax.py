"""Softmax and the cross-entropies, in forms that cannot overflow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, merge_shapes
from ..ir.types import TensorType
from ..native.rows import cross_entropy_gradient_rows, cross_entropy_rows, softmax_rows, suits_rows
from ..native.tasks import Plan, Scratch
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp, Op, SameShapeOp
from .elementwise import ElementwiseOp, share_shape
from .indexing import OneHotLike, check_indices
from .logic import where
from .reduction import Max, find_shift, sum
from .shaping import expand_dims
from .unary import exp, log, sigmoid


class _SoftmaxBase(SameShapeOp):
    axis: int = -1
    operands = "wide floats"

    def shape(self, x: Shape, *_: Shape) -> Shape:
        Max(self.axis).shape(x)
        return x

    def shift(self, x: Array) -> Array:
        top = x.max(self.axis, keepdims=True)
        return x - np.where(np.isfinite(top), top, 0)


@register_op("softmax")
class Softmax(_SoftmaxBase):
    def kernel(self, x: Array) -> Any:
        powers = np.exp(self.shift(x))
        return powers / powers.sum(self.axis, keepdims=True)

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return y * (g - sum(g * y, self.axis, keepdims=True))

    def expand(self, x: Symbol) -> Symbol | None:
        if suits_rows(x.type, self.axis):
            return None
        powers = exp(x - find_shift(x, self.axis))
        return powers / sum(powers, self.axis, keepdims=True)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (x,), width = inputs, inputs[0].shape[-1]
        return softmax_rows.plan(x.size // width, 4 * x.size, *outputs, x, width)


@register_op("log_softmax")
class LogSoftmax(_SoftmaxBase):
    def kernel(self, x: Array) -> Any:
        shifted = self.shift(x)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return g - softmax(x, self.axis) * sum(g, self.axis, keepdims=True)

    def expand(self, x: Symbol) -> Symbol:
        shifted = x - find_shift(x, self.axis)
        return shifted - log(sum(exp(shifted), self.axis, keepdims=True))


@register_op("softmax_cross_entropy")
class SoftmaxCrossEntropy(Op):
    """The cross-entropy of `softmax(logits)` against classes or probabilities.

    A class whose label is 0 adds nothing, even if its logit is minus infinity.
    """

    soft_labels: bool = False
    inputs = ("logits", "labels")
    operands = "wide floats"

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        if self.soft_labels:
            return super().operand_dtypes(*types)
        return *Softmax().operand_dtypes(types[0]), types[1].dtype

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        logits = inputs[0]
        return {"labels": logits if self.soft_labels or logits is None else logits[:-1]}

    def shape(self, logits: Shape, labels: Shape) -> Shape:
        return Max(-1).shape(logits)

    def variable_dtype(self, name: str) -> str | None:
        return "int64" if name == "labels" and not self.soft_labels else None

    def initial_value(self, name: str, shape: tuple[int, ...]) -> float | None:
        return 0.0 if name == "labels" else None

    def kernel(self, logits: Array, labels: Array) -> Any:
        logs = LogSoftmax().kernel(logits)
        if self.soft_labels:
            return -np.where(labels == 0, 0, labels * logs).sum(-1)
        classes = check_indices(labels, logits.shape[-1], wrap=False, what="label")
        return -np.take_along_axis(logs, classes[..., None], -1)[..., 0]

    def gradient(self, g: Symbol, y: Symbol, logits: Symbol, labels: Symbol) -> list[Symbol | None]:
        if not self.soft_labels:
            return [apply(CrossEntropyGradient(), g, logits, labels), None]
        g = expand_dims(g, -1)
        by_logits = g * (softmax(logits) * sum(labels, -1, keepdims=True) - labels)
        return [by_logits, -g * log_softmax(logits)]

    def expand(self, logits: Symbol, labels: Symbol) -> Symbol | None:
        if not self.soft_labels and suits_rows(logits.type):
            return None
        logs = log_softmax(logits)
        if self.soft_labels:
            return sum(where(labels == 0, 0, -labels * logs), -1)
        return sum(where(apply(OneHotLike(), labels, logits), -logs, 0), -1)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (x, labels), width = inputs, inputs[0].shape[-1]
        powers = Scratch(x.dtype, width)
        return cross_entropy_rows.plan(labels.size, 4 * x.size, *outputs, *inputs, powers, width)


@register_op("sf.cross_entropy_gradient")
class CrossEntropyGradient(CompositeOp):
    """The gradient of the logits, given that of each row's loss against its class."""

    inputs = ("g", "logits", "labels")
    operands, unconverted = "wide floats", ("labels",)

    def shape(self, g: Shape, logits: Shape, labels: Shape) -> Shape:
        merge_shapes(g, labels)
        return OneHotLike().shape(labels, logits)

    def kernel(self, g: Array, logits: Array, labels: Array) -> Any:
        return g[..., None] * (Softmax().kernel(logits) - OneHotLike().kernel(labels, logits))

    def compose(self, g: Symbol, logits: Symbol, labels: Symbol) -> Symbol:
        return expand_dims(g, -1) * (softmax(logits) - apply(OneHotLike(), labels, logits))

    def expand(self, g: Symbol, logits: Symbol, labels: Symbol) -> Symbol | None:
        return None if suits_rows(logits.type) else self.compose(g, logits, labels)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        (out,), count = outputs, inputs[0].size
        return cross_entropy_gradient_rows.plan(count, 4 * out.size, out, *inputs, out.shape[-1])


@register_op("sigmoid_cross_entropy")
class SigmoidCrossEntropy(ElementwiseOp):
    """The binary cross-entropy of `sigmoid(logits)`.

    Nothing is broadcast, since (n, 1) against (n,) would give a wrong loss and no error.
    """

    inputs = ("logits", "labels")
    operands = "floats"
    source = "select({0} > 0, {0} * ({T}(1) - {1}), -{0} * {1}) + {T}(softplus(-abs(float64({0}))))"

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return share_shape(self.inputs, [*inputs, *outputs])

    def kernel(self, logits: Array, labels: Array) -> Array:
        linear = np.where(logits > 0, logits * (1 - labels), -logits * labels)
        return linear + np.log1p(np.exp(-np.abs(logits)))

    def partials(self, g: Symbol, y: Symbol, logits: Symbol, labels: Symbol) -> list[Symbol]:
        return [g * (sigmoid(logits) - labels), -g * logits]


def softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """`exp(x) / sum(exp(x))` along an axis."""
    return apply(Softmax(axis), x, name=name)


def log_softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """The logarithm of the softmax."""
    return apply(LogSoftmax(axis), x, name=name)


def softmax_cross_entropy(
    logits: Operand,
    labels: Operand,
    soft_labels: bool = False,
    *,
    ignore_index: int | None = None,
    name: str | None = None,
) -> Symbol:
    """Return a loss per row. Labels are class numbers, or probabilities shaped like the logits.

    A row whose class is `ignore_index` has the loss 0.
    """
    if ignore_index is None:
        return apply(SoftmaxCrossEntropy(soft_labels), logits, labels, name=name)
    if soft_labels:
        raise GraphError("ignore_index is for class numbers, not for soft labels")
    is_ignored = apply("equal", labels, ignore_index)
    losses = apply(SoftmaxCrossEntropy(), logits, where(is_ignored, 0, labels))
    return where(is_ignored, 0, losses, name=name)


def sigmoid_cross_entropy(logits: Operand, labels: Operand, *, name: str | None = None) -> Symbol:
    """Return a loss per element. Labels lie from 0 to 1, and have the shape of the logits."""
    return apply(SigmoidCrossEntropy(), logits, labels, name=name)
