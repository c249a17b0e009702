"""The area under a curve, streamed through histograms of the predictions."""

from typing import Literal

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import register_op
from ..ir.shapes import NamedShapes, Shape, Shapes, check_rank, merge_sizes, multiply_sizes
from ..symbol import Operand, Symbol, apply
from .base import Op


@register_op("auc")
class Auc(Op):
    """Updates histograms of the positive and negative rows' predictions, and gives the area.

    A state is one histogram, or a ring of one per step, their total, and a step count.
    """

    curve: Literal["ROC", "PR"] = "ROC"
    num_thresholds: int = 4095
    slide_steps: int = 0
    inputs = ("predictions", "labels", "positives", "negatives")
    states = ("positives", "negatives")
    differentiable = False

    def check(self) -> None:
        if min(self.num_thresholds, self.slide_steps) < 0:
            raise GraphError("num_thresholds and slide_steps must be 0 or more")

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        bins, steps = self.num_thresholds + 1, self.slide_steps
        return dict.fromkeys(self.states, ((steps + 1) * bins + 1,) if steps else (1, bins))

    def shape(self, predictions: Shape, labels: Shape, *_: Shape) -> Shape:
        check_rank("predictions", predictions, 2, or_more=True)
        if 0 in predictions or 0 in labels:
            raise ShapeError("the inputs must not be empty")
        if (predictions[-1] or 1) > 2:
            raise ShapeError("predictions must have 1 or 2 columns, with the positive class last")
        merge_sizes(multiply_sizes(predictions[:-1]), multiply_sizes(labels), "numbers of rows")
        return ()

    def dtype(self, *dtypes: str) -> str:
        if "str" in dtypes or dtypes[2:] != ("int64", "int64"):
            raise GraphError("the inputs must be numbers, and the states int64")
        return "float64"

    def variable_dtype(self, name: str) -> str | None:
        return None if name == "predictions" else "int64"

    def kernel(self, predictions: Array, labels: Array, *states: Array) -> list[Array | float]:
        scores, labels = predictions[..., -1].ravel(), labels.ravel()
        if (outside := np.flatnonzero(~((scores >= 0) & (scores <= 1)))).size:
            raise GraphError(f"row {outside[0]} predicts {scores[outside[0]]}, outside 0 to 1")
        if (missing := np.flatnonzero(labels != labels)).size:
            raise GraphError(f"the label of row {missing[0]} is NaN; a negative one skips a row")
        bins = (scores.astype(np.result_type(scores, np.float32)) * self.num_thresholds).astype(int)
        updated = [
            self._count(state, np.bincount(bins[chosen], minlength=self.num_thresholds + 1))
            for state, chosen in zip(states, (labels > 0, labels == 0), strict=True)
        ]
        (positives, first), (negatives, second) = updated
        return [self._measure(positives[::-1], negatives[::-1]), first, second]

    def _count(self, state: Array, batch: Array) -> tuple[Array, Array]:
        """Return the histogram to measure, and the new state."""
        if not self.slide_steps:
            return state[0] + batch, state + batch
        state = state.copy()
        rows, oldest = state[:-1].reshape(self.slide_steps + 1, -1), state[-1] % self.slide_steps
        rows[-1] += batch - rows[oldest]
        rows[oldest] = batch
        state[-1] += 1
        return rows[-1], state

    def _measure(self, positives: Array, negatives: Array) -> float:
        """The histograms run from the highest prediction down."""
        true_positives = np.cumsum(positives, dtype=float)
        false_positives = np.cumsum(negatives, dtype=float)
        if self.curve == "PR":
            precisions = true_positives / np.maximum(true_positives + false_positives, 1)
            return float((positives * precisions).sum() / max(true_positives[-1], 1))
        n_pairs = true_positives[-1] * false_positives[-1]
        return float((negatives * (true_positives - positives / 2)).sum() / max(n_pairs, 1))


def auc(
    predictions: Operand,
    labels: Operand,
    curve: Literal["ROC", "PR"] = "ROC",
    num_thresholds: int = 4095,
    slide_steps: int = 0,
    *,
    positives: Symbol | None = None,
    negatives: Symbol | None = None,
    name: str | None = None,
) -> Symbol:
    """The area over all passes so far, or over the last `slide_steps`. "PR" is average precision.

    The last column of `predictions` is binned by `floor(p * num_thresholds)`. Labels above 0 are
    positive, and those below 0 are skipped. While the area is undefined, it is 0.
    """
    op = Auc(curve, num_thresholds, slide_steps)
    return apply(op, predictions, labels, positives, negatives, name=name)
