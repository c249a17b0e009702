"""Softmax and the cross-entropies, in forms that cannot overflow."""

from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shape, Shapes
from ..ir.types import TensorType
from ..symbol import Operand, Symbol, apply
from .base import Op, SameShapeOp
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

    def expand(self, x: Symbol) -> Symbol:
        powers = exp(x - find_shift(x, self.axis))
        return powers / sum(powers, self.axis, keepdims=True)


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
        g, shares = expand_dims(g, -1), softmax(logits)
        if self.soft_labels:
            by_logits = g * (shares * sum(labels, -1, keepdims=True) - labels)
            return [by_logits, -g * log_softmax(logits)]
        return [g * (shares - apply(OneHotLike(), labels, logits)), None]

    def expand(self, logits: Symbol, labels: Symbol) -> Symbol:
        logs = log_softmax(logits)
        if self.soft_labels:
            return sum(where(labels == 0, 0, -labels * logs), -1)
        return sum(where(apply(OneHotLike(), labels, logits), -logs, 0), -1)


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
    logits: Operand, labels: Operand, soft_labels: bool = False, *, name: str | None = None
) -> Symbol:
    """Return a loss per row. Labels are class numbers, or probabilities shaped like the logits."""
    return apply(SoftmaxCrossEntropy(soft_labels), logits, labels, name=name)


def sigmoid_cross_entropy(logits: Operand, labels: Operand, *, name: str | None = None) -> Symbol:
    """Return a loss per element. Labels lie from 0 to 1, and have the shape of the logits."""
    return apply(SigmoidCrossEntropy(), logits, labels, name=name)
