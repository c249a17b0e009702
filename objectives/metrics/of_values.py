"""The metrics of a regression. With several outputs, each is a mean over them."""

import math
from collections.abc import Callable

import numpy as np

from ...core.cpu.jit import Floats, Floats2
from ...core.cpu.portable import logs
from ...core.errors import DataError
from ..weighted_rows import WeightedRows
from .base import Metric, Predicted

#: Makes a term of (outputs, rows) predictions or scores, and the labels.
Term = Callable[[Floats2, Floats2], Floats2]
_TINY = float(np.finfo(np.float64).eps)


def mean_of(term: Term, values: Floats2, labels: Floats2, weighted: WeightedRows) -> float:
    """Return the mean of a term over the outputs and all ranks' rows."""

    def sum_outputs(rows: slice) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            first, *others = term(values[:, rows], labels[:, rows])
            return np.asarray(sum(others, first))

    return weighted.mean(sum_outputs) / len(values)


def _mean(term: Term) -> Callable[[Predicted], float]:
    return lambda p: mean_of(term, p.predictions, p.labels, p.rows)


def _r2(p: Predicted) -> float:
    labels = np.broadcast_to(p.labels, p.predictions.shape)
    spreads = p.rows.mean_by_output(np.square(labels - p.rows.mean_by_output(labels)[:, None]))
    errors = p.rows.mean_by_output(np.square(p.predictions - labels))
    by_output = [1 - e / s if s else float(not e) for e, s in zip(errors, spreads, strict=True)]
    return math.fsum(by_output) / len(by_output)


def _rmsle(p: Predicted) -> float:
    """Return the RMSE of `log(1 + x)`. A prediction of -1 or less counts as one just above."""
    if p.exchange.max(np.array([(p.labels <= -1).any()]))[0]:
        raise DataError("the metric rmsle needs labels above -1; use rmse")
    predicted, actual = (
        logs(np.maximum(1 + array, _TINY).reshape(-1)).reshape(array.shape)
        for array in (p.predictions, p.labels)
    )
    return math.fsum(np.sqrt(p.rows.mean_by_output(np.square(predicted - actual)))) / len(predicted)


VALUE_METRICS = {
    "rmse": Metric(lambda p: math.sqrt(_mean(lambda x, y: np.square(x - y))(p))),
    "mae": Metric(_mean(lambda x, y: np.abs(x - y))),
    "r2": Metric(_r2, -1),
    "mape": Metric(_mean(lambda x, y: np.abs(x - y) / np.maximum(np.abs(y), _TINY))),
    "rmsle": Metric(_rmsle),
}
