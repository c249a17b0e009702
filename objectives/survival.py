"""Survival: Cox's proportional hazards, and accelerated failure time.

A row's time lies between two bounds. They are equal for an event that was seen, and the upper one
is infinite for a row that was censored.
"""

import math
from typing import Any

import numpy as np

from ..core.cpu.intrinsics import shared_range
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, inline, kernel
from ..core.cpu.portable import exp, exps, log, logs, sigmoid, softplus
from ..core.errors import DataError
from ..tables.schema.label_stats import LabelRange
from .base import LEAST_HESSIAN, TASK_ROWS, Objective, XGBoostObjective, copy_weighted
from .link_functions import Log
from .metrics.base import Metric, Predicted
from .metrics.concordance import compute_concordance

_NORMAL, _LOGISTIC, _EXTREME = range(3)
_LOG_ROOT_TAU = 0.9189385332046727
#: A time is taken to be no more than this many scales from its prediction.
_MOST_SCALES = 200.0


class Survival(Objective):
    """The base of the objectives for the time until an event.

    Its labels are a time and an event, two bounds, or a time that is negative if censored.
    """

    link_function = Log()
    label_range = LabelRange(-math.inf, math.inf, "a time", takes_infinity=True)
    takes_several_labels = True
    suits_networks = predicts_labels = False
    default_metrics = ("concordance",)
    largest_step = 4.0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        times, last = self._rows.labels[0], self._rows.labels[-1]
        if len(self._rows.labels) == 1:
            lower, upper = np.abs(times), np.where(times < 0, np.inf, times)
        elif self._has_any((last != 0) & (last != 1)):
            lower, upper = times, last
        else:
            lower, upper = times, np.where(last > 0, times, np.inf)
        self._bounds = np.stack([lower, upper])
        is_sound = (lower >= 0) & (lower < np.inf) & (lower <= upper)
        self._require(is_sound, "a finite time of 0 or more, and no upper bound below it")

    def _has_any(self, mask: Any) -> bool:
        return bool(self._exchange.max(np.array([mask.any()]))[0])

    def _require(self, is_good: Any, what: str) -> None:
        firsts = self._exchange.all_gather(self._rows.labels.T[~is_good][:1])
        if len(shown := np.concatenate(firsts)):
            names = " and ".join(repr(label.name) for label in self._target.labels)
            raise DataError(f"{self.name} needs {what}; a row has {shown[0].tolist()} in {names}")

    def _predict(self, predictions: Floats2) -> Predicted:
        return Predicted(self._bounds, predictions, self._weighted, self._exchange)


class Cox(Survival):
    """Cox's partial likelihood, with Breslow's rule for ties. A score is a log hazard ratio."""

    name = "cox"
    xgboost = XGBoostObjective("survival:cox")
    loss_name = "cox_nloglik"
    metrics = {"concordance": Metric(lambda p: compute_concordance(p, -1.0), -1)}  # noqa: RUF012

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        lower, upper = self._bounds
        self._is_event = lower == upper
        self._require(self._is_event | (upper == np.inf), "events or censoring on the right")
        own = np.unique(lower[self._is_event])
        times = np.unique(np.concatenate(self._exchange.all_gather(own)))
        #: For each row, the number of the events' times at which it is at risk.
        self._spans, self._n_times = times.searchsorted(lower, "right"), len(times)
        self._events = self._sum_by_span(self._is_event * 1.0)[1:]

    def base_score(self) -> Floats:
        if not self._n_times:
            raise DataError("cox needs a row that has an event, and all are censored")
        return np.zeros(1)

    def _sum_by_span(self, shares: Floats) -> Floats:
        """Return the weighted sums of numbers from 0 to 1, by rounding each to an integer."""
        exponent = 61 - math.frexp(self._weighted.total)[1]
        terms = np.ceil(np.ldexp(shares * self._weighted.list_weights(), exponent))
        sums = np.zeros(self._n_times + 1, np.int64)
        np.add.at(sums, self._spans, terms.astype(np.int64))
        return np.ldexp(self._exchange.sum(sums), -exponent)

    def _find_risks(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the scores less the greatest, their hazards, and those at risk at each time."""
        shifted = scores - self._exchange.max(scores.max(initial=-np.inf, keepdims=True))[0]
        hazards = exps(np.maximum(shifted, -700.0))
        return shifted, hazards, self._sum_by_span(hazards)[:0:-1].cumsum()[::-1]

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        _, hazards, risks = self._find_risks(scores[0])
        first, second = (np.append(0, (self._events / x).cumsum()) for x in (risks, risks * risks))
        expected = hazards * first[self._spans]
        gradients[0] = expected - self._is_event
        hessians[0] = np.maximum(expected - hazards * hazards * second[self._spans], LEAST_HESSIAN)
        unweighted = gradients, hessians
        self._pool.run(copy_weighted, *unweighted, self._weights, gradients, hessians, peaks)

    def _compute_loss(self, scores: Floats2) -> float:
        """Return the mean over the events."""
        shifted, _, risks = self._find_risks(scores[0])
        terms = self._is_event * (np.append(0.0, logs(risks.copy()))[self._spans] - shifted)
        total = self._exchange.sum_floats([terms * self._weighted.list_weights()])[0]
        return float(total) / math.fsum(self._events) if self._n_times else math.nan


class Aft(Survival):
    """Accelerated failure time: a time's logarithm is the score, plus noise of a known kind."""

    name = "aft"
    xgboost = XGBoostObjective(
        "survival:aft", "aft_loss_param", "aft_loss_distribution", "{settings.aft_distribution}"
    )
    loss_name = "aft_nloglik"
    setting_names = "aft_distribution", "aft_scale"
    metrics = {"concordance": Metric(lambda p: compute_concordance(p, 1.0), -1)}  # noqa: RUF012

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        bounds = self._bounds
        self._require(bounds[1] > 0, "events at times above 0")
        is_finite = (bounds > 0) & (bounds < np.inf)
        found = logs(np.where(is_finite, bounds, 1.0).reshape(-1)).reshape(bounds.shape)
        self._logs = np.where(is_finite, found, [[-np.inf], [np.inf]])
        distribution = ("normal", "logistic", "extreme").index(self._settings.aft_distribution)
        self._noise = distribution, self._settings.aft_scale

    def base_score(self) -> Floats:
        known = np.where(np.isfinite(self._logs[1]), self._logs[1], np.maximum(self._logs[0], 0))
        return self._optimize_constant(self._weighted.mean_by_output(known[None]))

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        unweighted = self._find_terms(scores)[1:, None]
        self._pool.run(copy_weighted, *unweighted, self._weights, gradients, hessians, peaks)

    def _compute_loss(self, scores: Floats2) -> float:
        losses = self._find_terms(scores)[0]
        return self._weighted.mean(lambda rows: losses[rows])

    def _find_terms(self, scores: Floats2) -> Floats2:
        terms = np.empty((3, scores.shape[1]))
        self._pool.run(_fill_aft_terms, *self._noise, self._logs, scores[0], terms)
        return terms


@inline
def _describe_density(kind: int, z: float) -> tuple[float, float, float]:
    """Return the logarithm of the density, and its first two derivatives."""
    if kind == _NORMAL:
        return -0.5 * z * z - _LOG_ROOT_TAU, -z, -1.0
    if kind == _LOGISTIC:
        p = sigmoid(z)
        return z - 2.0 * softplus(z), 1.0 - 2.0 * p, -2.0 * p * (1.0 - p)
    return z - exp(z), 1.0 - exp(z), -exp(z)


@inline
def _log_complement(x: float) -> float:
    """`log(1 - exp(x))`, for x below 0."""
    return log(max(-x * (1.0 + 0.5 * x), 1e-300) if x > -1e-5 else 1.0 - exp(x))


@inline
def _log_normal_tail(z: float) -> float:
    """The logarithm of the chance that a standard normal exceeds `z`."""
    size, log_density = abs(z), -0.5 * z * z - _LOG_ROOT_TAU
    if size < 3.0:  # The area from 0 is the density times z + z^3 / 3 + z^5 / 15 and so on.
        series = 0.0
        for n in range(32, 0, -1):
            series = (1.0 + series) * z * z / (2 * n + 1)
        return log(0.5 - exp(log_density) * z * (1.0 + series))
    fraction = size  # Laplace's continued fraction for the density over the tail.
    for n in range(40, 0, -1):
        fraction = size + n / fraction
    return log_density - log(fraction) if z > 0 else _log_complement(log_density - log(fraction))


@inline
def _log_tail(kind: int, z: float, is_upper: bool) -> float:
    """The logarithm of the chance of more than `z`, or else of less."""
    if kind == _EXTREME:
        return -exp(z) if is_upper else _log_complement(-exp(z))
    z = z if is_upper else -z
    return _log_normal_tail(z) if kind == _NORMAL else -softplus(z)


@kernel
def _fill_aft_terms(
    thread: int,
    tickets: Out[Ints],
    kind: int,
    scale: float,
    bounds: Floats2,
    scores: Floats,
    terms: Out[Floats2],
) -> None:
    """Write each row's loss, gradient and hessian. `bounds` are logarithms."""
    for start in shared_range(tickets, len(scores), TASK_ROWS):
        for i in range(start, min(start + TASK_ROWS, len(scores))):
            low = min(max((bounds[0, i] - scores[i]) / scale, -_MOST_SCALES), _MOST_SCALES)
            high = min(max((bounds[1, i] - scores[i]) / scale, -_MOST_SCALES), _MOST_SCALES)
            at_low, at_high = _describe_density(kind, low), _describe_density(kind, high)
            if high - low < 1e-6:
                loss = (log(scale) + bounds[0, i] if bounds[0, i] > -np.inf else 0.0) - at_low[0]
                gradient, hessian = at_low[1], -at_low[2]
            else:  # The chance is a difference of the smaller tails, which keeps its digits.
                is_upper = low > 0.0
                near = _log_tail(kind, low if is_upper else high, is_upper)
                far = _log_tail(kind, high if is_upper else low, is_upper)
                loss = -near - _log_complement(far - near)
                a, b = exp(at_low[0] + loss), exp(at_high[0] + loss)
                gradient, hessian = b - a, (b - a) ** 2 - b * at_high[1] + a * at_low[1]
            terms[0, i], terms[1, i] = loss, gradient / scale
            terms[2, i] = max(hessian / (scale * scale), LEAST_HESSIAN)
