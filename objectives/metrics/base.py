"""What a metric is given, and metrics that need all the rows in one place."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats, Floats2
from ...core.errors import SettingError
from ...core.settings import name_function
from ..weighted_rows import WeightedRows


@dataclass(frozen=True, eq=False)
class Predicted:
    """The labels and the predictions of this rank's rows. The last axis is the rows."""

    #: Values, or class numbers.
    labels: Floats2
    #: Values, or each class's probability.
    predictions: Floats2
    rows: WeightedRows
    exchange: Exchange

    def on_first_rank(self, function: Callable[[Floats2, Floats2, Floats], float]) -> float:
        """Return `function(labels, predictions, weights)` of all ranks' rows, in their order."""
        exchange = self.exchange

        def collect(array: Array) -> Array:
            parts = [array, *[array[..., :0]] * (exchange.size - 1)]
            return np.concatenate(exchange.all_to_all(parts), axis=-1)

        arrays = [collect(a) for a in (self.labels, self.predictions, self.rows.list_weights())]
        value = function(*arrays) if exchange.rank == 0 else 0.0
        return float(exchange.all_gather(np.array([value]))[0][0])


class Metric(NamedTuple):
    """A built-in metric: its function, and which way is better."""

    compute: Callable[[Predicted], float]
    #: -1 if more is better.
    sign: float = 1.0


def call_function(function: Callable[..., Any], predicted: Predicted, *, classifies: bool) -> float:
    """Return a user's metric."""
    return predicted.on_first_rank(functools.partial(_call, function, classifies))


def compare_orders(function: Callable[..., Any], right: Predicted, *, classifies: bool) -> bool:
    """Whether a user's metric is greater for right predictions than with their order reversed."""

    def compare(labels: Floats2, predictions: Floats2, weights: Floats) -> float:
        order, wrong = np.argsort(labels[0], kind="stable"), np.empty_like(predictions)
        wrong[:, order] = predictions[:, order[::-1]]
        call = functools.partial(_call, function, classifies, labels)
        return call(predictions, weights) - call(wrong, weights)

    return right.on_first_rank(compare) > 0


def _call(
    function: Callable[..., Any],
    classifies: bool,
    labels: Floats2,
    predictions: Floats2,
    weights: Floats,
) -> float:
    """Call a user's metric. With two classes, it gets the probability of the positive one."""
    predictions = predictions[1:] if classifies and len(predictions) == 2 else predictions
    arrays = [array[0] if len(array) == 1 else array.T for array in (labels, predictions)]
    if classifies and not (labels % 1).any():
        arrays[0] = arrays[0].astype(np.int64)
    try:
        return float(function(*arrays, weights))
    except Exception as error:
        raise SettingError(
            f"the metric {name_function(function)} must take (labels, predictions, weights) and "
            f"return a number, but it failed: {type(error).__name__}: {error}"
        ) from error


def average(values: list[float]) -> float:
    """Return the mean of those that are defined, or NaN."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan
