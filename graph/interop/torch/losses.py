"""The rules of losses. PyTorch's `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from collections.abc import Callable
from typing import Any

from ...ops.arithmetic import maximum
from ...ops.indexing import gather
from ...ops.logic import cast, where
from ...ops.reduction import mean, sum
from ...ops.sequences import take_along_axis
from ...ops.shaping import expand_dims, squeeze
from ...ops.softmax import log_softmax, sigmoid_cross_entropy, softmax_cross_entropy
from ...ops.unary import exp, log, softplus
from ...symbol import Symbol
from .shapes import move_axis
from .values import Context, Value


def _reduce(losses: Symbol, reduction: int) -> Symbol:
    return (losses, mean(losses), sum(losses))[reduction]


def _classify(
    is_logits: bool, x: Value, labels: Value, weights: Any, reduction: int, *args: Any
) -> Symbol:
    """Cross-entropy, from logits or from their `log_softmax`. The classes are axis 1."""
    ignored, smoothing = (*args, 0.0)[:2]
    scores, n_classes = move_axis(x, 1, -1), x.size(1)
    logs = log_softmax(scores) if is_logits else scores
    weighted = logs if weights is None else logs * weights
    if labels.torch_dtype.startswith("float"):
        shares = move_axis(labels, 1, -1) * (1 - smoothing) + smoothing / n_classes
        return _reduce(-sum(shares * weighted, -1), reduction)
    counts, classes = cast(labels != ignored, "float32"), where(labels == ignored, 0, labels)
    if is_logits:
        losses = softmax_cross_entropy(scores, classes)
    else:
        losses = -squeeze(take_along_axis(logs, expand_dims(classes, -1)), -1)
    if weights is not None:
        losses, counts = losses * gather(weights, classes), counts * gather(weights, classes)
    if smoothing:
        losses = losses * (1 - smoothing) - mean(weighted, -1) * smoothing
    losses = where(labels == ignored, 0, losses)
    return sum(losses) / sum(counts) if reduction == 1 else _reduce(losses, reduction)


def _binary_logits(
    ctx: Context, x: Symbol, y: Symbol, weights: Any, positive: Any, reduction: int
) -> Symbol:
    losses = sigmoid_cross_entropy(x, y)
    losses = losses if positive is None else losses + (positive - 1) * y * softplus(-x)
    return _reduce(losses if weights is None else losses * weights, reduction)


def _binary(ctx: Context, x: Symbol, y: Symbol, weights: Any, reduction: int) -> Symbol:
    yes, no = (where(p > 0, maximum(log(where(p > 0, p, 1)), -100), -100) for p in (x, 1 - x))
    losses = -(y * yes + (1 - y) * no)
    return _reduce(losses if weights is None else losses * weights, reduction)


def _huber(ctx: Context, x: Symbol, y: Symbol, reduction: int, delta: float) -> Symbol:
    error = abs(x - y)
    return _reduce(where(error < delta, error * error / 2, delta * (error - delta / 2)), reduction)


def _l1(ctx: Context, x: Symbol, y: Symbol, reduction: int, beta: float = 0.0) -> Symbol:
    return _huber(ctx, x, y, reduction, beta) / beta if beta else _reduce(abs(x - y), reduction)


def _divergence(
    ctx: Context, x: Symbol, y: Symbol, reduction: int, log_target: bool = False
) -> Symbol:
    losses = exp(y) * (y - x) if log_target else y * (log(where(y == 0, 1, y)) - x)
    return _reduce(losses, reduction)


LOSS_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("nll_loss", "nll_loss_nd"), lambda ctx, *args: _classify(False, *args)),
    **dict.fromkeys(("l1_loss", "smooth_l1_loss"), _l1),
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": _binary_logits,
    "cross_entropy_loss": lambda ctx, *args: _classify(True, *args),
    "huber_loss": _huber,
    "kl_div": _divergence,
    "mse_loss": lambda ctx, x, y, reduction: _reduce((x - y) * (x - y), reduction),
}
