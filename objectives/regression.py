"""Losses on numbers: of the error itself, and deviances of scores that are logarithms."""

import math
from collections.abc import Callable

import numpy as np

from ..accumulators.metrics import WeightedRows
from ..accumulators.quantiles import global_quantiles
from ..core.cpu.intrinsics import shared_range
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, kernel
from ..core.cpu.portable import exp, exps, logs
from ..tables.schema.schema import LOG_OBJECTIVES
from .base import LEAST_HESSIAN, TASK_ROWS, Objective, weigh

_SQUARED, _QUANTILE, _HUBER, _DEVIANCE = range(4)
_LOSS_NAMES = {
    "squared_error": "rmse",
    "absolute_error": "mae",
    "huber": "huber",
    "quantile": "pinball",
    **{name: f"{name}_deviance" for name in LOG_OBJECTIVES},
}
#: Where counts are rare, Newton's steps overshoot. This is `exp(0.7)`, as in XGBoost and LightGBM.
_POISSON_DAMPING = 2.0137527074704766
#: Far from the mean, Newton's step is the ratio to it, where its logarithm would be right.
_LARGEST_LOG_STEP = 4.0


class Regression(Objective):
    """With several outputs, a metric is the mean over them."""

    def _prepare(self) -> None:
        name, settings = self._target.objective, self._settings
        self.loss_name, self._name = _LOSS_NAMES[name], name
        self.refits = name in ("absolute_error", "huber", "quantile")
        self.has_outliers = name not in ("absolute_error", "quantile")
        #: For each output: its quantile, Huber's delta, or the power of Tweedie's variance.
        self._code, parameter = {
            "squared_error": (_SQUARED, 0.0),
            "absolute_error": (_QUANTILE, 0.5),
            "quantile": (_QUANTILE, self._target.quantiles),
            "huber": (_HUBER, settings.huber_delta),
            "poisson": (_DEVIANCE, 1.0),
            "gamma": (_DEVIANCE, 2.0),
            "tweedie": (_DEVIANCE, settings.tweedie_power),
        }[name]
        if self._code == _DEVIANCE:
            self.largest_step = _LARGEST_LOG_STEP
        self._parameters = np.full(self._target.n_outputs, parameter, np.float64)

    def base_score(self) -> Floats:
        outputs, n_rows = range(len(self._parameters)), self._rows.n_rows
        zeros = np.zeros((len(outputs), n_rows))
        if self.refits:
            return np.array(
                [self.refit(zeros, k, np.zeros(n_rows, int), 1, None)[0] for k in outputs]
            )
        weights, labels = self._weighted.list_weights(), self._rows.labels
        if self._code == _SQUARED:
            terms = (labels - self._shift(zeros)) * weights
            return np.asarray(self._exchange.sum_floats(list(terms)) / self._weighted.total)
        means = self._exchange.sum_floats(list(labels * weights)) / self._weighted.total
        start = logs(np.maximum(means, 1e-100))
        return start if self._rows.offsets is None else self._descend(start)

    def refit(
        self, scores: Floats2, output: int, leaves: Ints, n_leaves: int, factors: Floats | None
    ) -> Floats:
        labels, offsets = self._rows.labels, self._rows.offsets
        residuals = labels[output % len(labels)] - scores[output]
        if offsets is not None:
            residuals -= offsets[output % len(offsets)]
        rows = self._weighted
        if factors is not None:
            rows = WeightedRows(
                len(leaves), rows.list_weights() * factors, self._exchange, self._pool
            )
        parameter, weights = self._parameters[output], rows.integer_weights
        share = 0.5 if self._code == _HUBER else parameter
        found = global_quantiles(self._exchange, residuals, weights, leaves, n_leaves, share)
        if self._code != _HUBER:
            return found
        # One step of the M-estimate from the median, as in Friedman's paper on boosting.
        pulls = np.clip(residuals - found[leaves], -parameter, parameter)
        return found + rows.mean_by_group(pulls, leaves, n_leaves)

    def _fill(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        inputs = self._code, self._parameters, scores, self._rows.labels, self._weights
        self._pool.run(_differentiate, *inputs, gradients, hessians, peaks)

    def _find_loss(self, scores: Floats2) -> float:
        if self.loss_name in ("rmse", "mae"):
            return self._measure_error(self.loss_name, scores)
        if self._code == _DEVIANCE:
            return self._mean(scores, self._find_deviances)
        limits = self._parameters[:, None]

        def find_losses(own: Floats2, labels: Floats2) -> Floats2:
            errors = labels - self._target.inverse_link(own)
            if self._code == _QUANTILE:
                return np.asarray(np.maximum(limits * errors, (limits - 1) * errors))
            inner = np.minimum(np.abs(errors), limits)
            return np.asarray(inner * (np.abs(errors) - 0.5 * inner))

        return self._mean(scores, find_losses)

    def _measure(self, scores: Floats2) -> dict[str, float]:
        names = () if self._name == "quantile" else ("rmse", "mae")
        found = {name: self._measure_error(name, scores) for name in names}
        return found if self.loss_name in found else super()._measure(scores) | found

    def _measure_error(self, name: str, scores: Floats2) -> float:
        size = np.square if name == "rmse" else np.abs
        mean = self._mean(scores, lambda own, labels: size(self._target.inverse_link(own) - labels))
        return math.sqrt(mean) if name == "rmse" else mean

    def _mean(self, scores: Floats2, find: Callable[[Floats2, Floats2], Floats2]) -> float:
        def find_values(rows: slice) -> Floats:
            with np.errstate(over="ignore", invalid="ignore"):
                first, *others = find(scores[:, rows], self._rows.labels[:, rows])
                return np.asarray(sum(others, first))

        return self._weighted.mean(find_values) / len(scores)

    def _find_deviances(self, scores: Floats2, labels: Floats2) -> Floats2:
        power, s, y = self._parameters[0], scores.reshape(-1), labels.reshape(-1)
        log_y = logs(np.where(y > 0, y, 1.0))
        if power == 1:
            halves = y * (log_y - s) - y + exps(s)
        elif power == 2:
            halves = s - log_y + y * exps(-s) - 1
        else:
            a, b = 1 - power, 2 - power
            halves = (y > 0) * exps(b * log_y) / (a * b) - y * exps(a * s) / a + exps(b * s) / b
        return np.asarray(2 * halves.reshape(scores.shape))


@kernel
def _differentiate(
    thread: int,
    tickets: Out[Ints],
    code: int,
    parameters: Floats,
    scores: Floats2,
    labels: Floats2,
    weights: Floats,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    n_outputs, n_rows = scores.shape
    for start in shared_range(tickets, n_rows, TASK_ROWS):
        stop = min(start + TASK_ROWS, n_rows)
        for k in range(n_outputs):
            s, g, h = scores[k, start:stop], gradients[k, start:stop], hessians[k, start:stop]
            y, parameter = labels[k % len(labels), start:stop], parameters[k]
            if code == _SQUARED:
                for i in range(len(y)):
                    g[i], h[i] = s[i] - y[i], 1.0
            elif code == _QUANTILE:
                for i in range(len(y)):
                    g[i], h[i] = (1.0 if s[i] >= y[i] else 0.0) - parameter, 1.0
            elif code == _HUBER:
                for i in range(len(y)):
                    g[i], h[i] = min(max(s[i] - y[i], -parameter), parameter), 1.0
            else:
                a, b = 1.0 - parameter, 2.0 - parameter
                damping = _POISSON_DAMPING if a == 0.0 else 1.0
                for i in range(len(y)):
                    pull, push = y[i] * exp(a * s[i]), exp(b * s[i])
                    g[i], h[i] = push - pull, max(damping * (b * push - a * pull), LEAST_HESSIAN)
            weigh(g, h, weights[start:stop], peaks[thread, k])
