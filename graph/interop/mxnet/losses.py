"""MXNet's loss heads: ops that output a prediction, but send back the gradient of a loss.

They ignore the gradient that reaches them, so their rules are not the derivatives of their kernels.
"""

import functools
import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from ....core.cpu.jit import Array
from ....core.errors import ShapeError
from ...ir.node import Operation, walk, walk_from
from ...ir.op import register_op
from ...ir.shapes import NamedShapes, Shape, Shapes, check_rank, merge_sizes, multiply_sizes
from ...ops import reduction
from ...ops.arithmetic import maximum
from ...ops.base import Op, SameShapeOp
from ...ops.broadcasting import broadcast_like
from ...ops.logic import where
from ...ops.shaping import reshape, reshape_like, stop_gradient
from ...ops.softmax import Softmax, softmax, softmax_cross_entropy
from ...ops.unary import compute_sigmoid, relu, sigmoid
from ...symbol import Symbol, apply
from .arithmetic import cast_like
from .tensors import at_least_vector
from .translations import Call, translates

_NORMALIZATIONS = ("null", "batch", "valid")
#: MXNet's cross-entropy takes no probability for less than 1e-8.
_LARGEST_ENTROPY = -math.log(1e-8)


class _LossHead(Op):
    """The base of heads that take data and a label. Only the gradient reads the label."""

    inputs: ClassVar[tuple[str, ...]] = ("data", "label")
    operands, unconverted = "floats", ("label",)
    unread: ClassVar[tuple[str, ...]] = ("label",)
    grad_scale: float = 1.0
    #: Whether the file had it behind an op that passes no gradient, such as `BlockGrad`.
    is_blocked: bool = False

    def starts_gradient(self) -> bool:
        return self.is_blocked

    def shape_label(self, data: Shape) -> Shape:
        """Return the shape of a label for which none is given."""
        raise NotImplementedError

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        data, label = inputs
        if data is None:
            return {}
        check_rank("data", data, 1, or_more=True)
        usual = self.shape_label(data)
        is_open = label is None or (None in label and len(label) == len(usual))
        return {"label": usual} if is_open else {}

    def initial_value(self, name: str, shape: tuple[int, ...]) -> float | None:
        return 0.0 if name == "label" else None


class _SoftmaxHead(_LossHead):
    """The parameters and the shape rule of `SoftmaxOutput` and of its gradient."""

    #: Where the classes lie: on axis 1, on the last axis, or on all but the first.
    classes: Literal["second", "last", "rest"] = "rest"
    ignore_label: float = -1.0
    use_ignore: bool = False
    normalization: Literal["null", "batch", "valid"] = "null"
    smooth_alpha: float = 0.0

    def shape_label(self, data: Shape) -> Shape:
        return (data[0], multiply_sizes(data[2:])) if self.classes == "second" else data[:-1]

    def fold(self, shape: Shape) -> tuple[Any, ...]:
        """Return the shape as (rows, classes, positions)."""
        check_rank("data", shape, 2, or_more=True)
        start = -1 if self.classes == "last" else 1
        stop = 2 if self.classes == "second" else len(shape)
        return tuple(map(multiply_sizes, (shape[:start], shape[start:stop], shape[stop:])))

    def shape(self, data: Shape, label: Shape) -> Shape:
        self.fold(data)
        return data


@register_op("mxnet.softmax_output")
class SoftmaxOutput(_SoftmaxHead):
    """Gives probabilities, and sends back the gradient of their cross-entropy."""

    def kernel(self, data: Array, label: Array) -> Any:
        return Softmax(1).kernel(data.reshape(self.fold(data.shape))).reshape(data.shape)

    def gradient(self, g: Symbol, y: Symbol, data: Symbol, label: Symbol) -> Symbol:
        return apply(SoftmaxOutputSlope(**replace(self, is_blocked=False).params()), y, label)

    def expand(self, data: Symbol, label: Symbol) -> Symbol:
        return reshape_like(softmax(reshape(data, self.fold(data.type.sizes)), 1), data)


@register_op("mxnet.softmax_output_slope")
class SoftmaxOutputSlope(_SoftmaxHead):
    """The gradient of `SoftmaxOutput`, from its output and its label."""

    unread = ()

    def shape(self, data: Shape, label: Shape) -> Shape:
        rows, _, positions = self.fold(data)
        needed, n_labels = multiply_sizes((rows, positions)), multiply_sizes(label)
        if label != data and None not in (needed, n_labels) and needed != n_labels:
            raise ShapeError(f"it needs {needed} labels, or a probability for each output")
        return data

    def kernel(self, data: Array, label: Array) -> Any:
        if label.shape == data.shape:
            return (data - label) * self.grad_scale
        rows, n_classes, positions = folded = self.fold(data.shape)
        label = np.trunc(label.reshape(rows, 1, positions).astype(np.float64))
        is_valid = label != math.trunc(self.ignore_label)
        elsewhere = self.smooth_alpha / max(n_classes - 1, 1)
        target = np.where(label == np.arange(n_classes)[:, None], 1 - self.smooth_alpha, elsewhere)
        slope = data.reshape(folded) - target
        if self.use_ignore:
            slope = np.where(is_valid, slope, 0)
        divisors = {"null": positions, "batch": rows * positions, "valid": int(is_valid.sum())}
        return slope.reshape(data.shape) * (self.grad_scale / max(divisors[self.normalization], 1))


@register_op("mxnet.regression_output")
class RegressionOutput(_LossHead):
    """Gives predictions, and sends back the gradient of a regression's loss."""

    kind: Literal["linear", "logistic", "absolute"] = "linear"

    def shape_label(self, data: Shape) -> Shape:
        return data[:1] if data[1:] == (1,) else data

    def shape(self, data: Shape, label: Shape) -> Shape:
        check_rank("label", label, 1, or_more=True)
        merge_sizes(data[0], label[0], "batch sizes")
        merge_sizes(multiply_sizes(data), multiply_sizes(label), "numbers of elements")
        return data

    def kernel(self, data: Array, label: Array) -> Any:
        return compute_sigmoid(data) if self.kind == "logistic" else data

    def gradient(self, g: Symbol, y: Symbol, data: Symbol, label: Symbol) -> Symbol:
        error = y - cast_like(reshape_like(label, y), y)
        if self.kind == "absolute":
            error = cast_like(where(error > 0, 1, where(error < 0, -1, 0)), y)
        return error * (self.grad_scale * reduction.count(y, 0) / reduction.count(y, None))

    def expand(self, data: Symbol, label: Symbol) -> Symbol:
        return sigmoid(data) if self.kind == "logistic" else data


@register_op("mxnet.make_loss")
class MakeLoss(SameShapeOp):
    """Gives its input, and sends back a constant gradient, which makes that input a loss."""

    grad_scale: float = 1.0
    normalization: Literal["null", "batch", "valid"] = "null"
    valid_thresh: float = 0.0
    #: MXNet's two forms of the op name their outputs differently.
    output: Literal["output", "loss"] = "output"
    is_blocked: bool = False

    def starts_gradient(self) -> bool:
        return self.is_blocked

    def output_names(self, count: int) -> tuple[str, ...]:
        return (self.output,)

    def kernel(self, x: Array) -> Array:
        return x

    def gradient(self, g: Symbol, y: Symbol, x: Symbol) -> Symbol:
        if self.normalization == "null":
            return broadcast_like(self.grad_scale, x)
        if self.normalization == "batch":
            return broadcast_like(self.grad_scale / reduction.count(x, 0), x)
        n_valid = maximum(reduction.sum(x > self.valid_thresh), 1)
        return broadcast_like(self.grad_scale / n_valid, x)

    def expand(self, x: Symbol) -> Symbol:
        return x


def mark_blocked_heads(symbol: Symbol) -> None:
    """Have the loss heads that no gradient reaches send theirs all the same, as MXNet's do."""
    reached = set(walk([head.operation for head in symbol.heads], edges=_gradient_edges))
    for node in walk_from(symbol.heads):
        if isinstance(node.op, _LossHead | MakeLoss) and node not in reached:
            node.op = replace(node.op, is_blocked=True)


def _gradient_edges(node: Operation) -> list[Operation]:
    count = node.op.count_read(node.num_inputs) if node.op.differentiable else 0
    return [source.operation for source in node.inputs[:count]]


@translates("SoftmaxOutput", "Softmax")
def _softmax_output(call: Call) -> Symbol:
    call.require_false("out_grad")
    is_last, is_second = call.flag("preserve_shape"), call.flag("multi_output")
    if (smooth_alpha := call.number("smooth_alpha", 0.0)) and is_second:
        call.refuse("smooth_alpha", "MXNet does not apply it with multi_output")
    op = SoftmaxOutput(
        grad_scale=call.number("grad_scale", 1.0),
        classes="second" if is_second else "last" if is_last else "rest",
        ignore_label=call.number("ignore_label", -1.0),
        use_ignore=call.flag("use_ignore"),
        normalization=call.choice("normalization", *_NORMALIZATIONS),
        smooth_alpha=smooth_alpha,
    )
    return apply(op, *call.inputs("data", "label"))


def _regression_output(kind: Literal["linear", "logistic", "absolute"], call: Call) -> Symbol:
    op = RegressionOutput(call.number("grad_scale", 1.0), kind=kind)
    return apply(op, *call.inputs("data", "label"))


@translates("MakeLoss")
def _make_scaled_loss(call: Call) -> Symbol:
    scale, threshold = call.number("grad_scale", 1.0), call.number("valid_thresh", 0.0)
    op = MakeLoss(scale, call.choice("normalization", *_NORMALIZATIONS), threshold)
    return apply(op, call.input())


@translates("softmax_cross_entropy")
def _softmax_cross_entropy(call: Call) -> Symbol:
    """The limit on each row's loss does not show in the gradient."""
    logits, labels = call.inputs("data", "label")
    losses = softmax_cross_entropy(logits, labels)
    return at_least_vector(reduction.sum(losses - stop_gradient(relu(losses - _LARGEST_ENTROPY))))


translates("LinearRegressionOutput")(functools.partial(_regression_output, "linear"))
translates("LogisticRegressionOutput")(functools.partial(_regression_output, "logistic"))
translates("MAERegressionOutput")(functools.partial(_regression_output, "absolute"))
translates("make_loss")(lambda call: apply(MakeLoss(output="loss"), call.input()))
