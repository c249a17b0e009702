"""Regression losses: of the error itself, and deviances of scores that are logarithms."""

import abc
import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..core.cpu.intrinsics import shared_range
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, kernel
from ..core.cpu.portable import exp, exps, logs
from ..tables.schema.label_stats import LabelRange
from .base import (
    DEVIANCE,
    HUBER,
    LEAST_HESSIAN,
    PINBALL,
    TASK_ROWS,
    GradientFormula,
    LossInputs,
    Objective,
    XGBoostObjective,
    apply_weights,
    count_threads,
)
from .link_functions import Log, Sorted
from .metrics.of_values import VALUE_METRICS, mean_of
from .weighted_rows import WeightedRows

if TYPE_CHECKING:
    from ..graph import Symbol

#: Where counts are rare, Newton's steps overshoot. This is `exp(0.7)`, as in XGBoost and LightGBM.
POISSON_DAMPING = 2.0137527074704766


class Regression(Objective):
    """A loss on numbers. With several outputs, it is the mean over them."""

    takes_several_labels = True
    has_outliers = True
    metrics = VALUE_METRICS
    default_metrics: ClassVar[tuple[str, ...]] = "rmse", "mae"

    @abc.abstractmethod
    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        """Return the loss of each output of some rows."""

    @abc.abstractmethod
    def _choose_formula(self) -> tuple[int, float | Floats]:
        """Return the formula of the derivatives, and its parameter: one, or one per output."""

    def _choose_kink_widths(self) -> Floats:
        """Return for each label the error at which the gradient has half its size, or 0."""
        return np.zeros(len(self._rows.labels))

    @property
    def has_formula(self) -> bool:
        return type(self)._derive is Regression._derive

    def find_formula(self) -> GradientFormula:
        kind, parameter = self._choose_formula()
        return GradientFormula(
            kind, np.full(self._target.n_outputs, parameter), self._choose_kink_widths()
        )

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        inputs = scores, self._rows.labels, self._weights
        outputs, limit = (gradients, hessians, peaks), count_threads(scores)
        self._pool.run(differentiate_formula, *self.find_formula(), *inputs, *outputs, limit=limit)

    def _compute_loss(self, scores: Floats2) -> float:
        return mean_of(self._compute_row_losses, scores, self._rows.labels, self._weighted)


class SquaredError(Regression):
    name = "squared_error"
    xgboost = XGBoostObjective("reg:squarederror")
    loss_name = "rmse"

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        return (inputs.scores - inputs.labels) ** 2

    def base_score(self) -> Floats:
        labels = self._rows.labels
        return self._weighted.mean_by_output(labels - self._add_offsets(np.zeros_like(labels)))

    def _choose_formula(self) -> tuple[int, float | Floats]:
        return HUBER, np.inf

    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        return np.square(scores - labels)

    def _compute_loss(self, scores: Floats2) -> float:
        return math.sqrt(super()._compute_loss(scores))


class RobustRegression(Regression):
    """A loss with no useful hessian. A tree's leaves are refitted to quantiles of the residuals."""

    refits = True

    @property
    def _quantiles(self) -> Floats:
        """The quantile of the residuals that each output's leaves take."""
        return np.full(self._target.n_outputs, self._target.quantiles or 0.5)

    def base_score(self) -> Floats:
        n_outputs, n_rows = self._target.n_outputs, self._rows.n_rows
        zeros, one_leaf = np.zeros((n_outputs, n_rows)), np.zeros(n_rows, int)
        return np.array([self.refit(zeros, k, one_leaf, 1, None)[0] for k in range(n_outputs)])

    def _choose_kink_widths(self) -> Floats:
        return self._find_kink_widths()

    def refit(
        self, scores: Floats2, output: int, leaves: Ints, n_leaves: int, factors: Floats | None
    ) -> Floats:
        labels, offsets, rows = self._rows.labels, self._rows.offsets, self._weighted
        residuals = labels[output % len(labels)] - scores[output]
        if offsets is not None:
            residuals -= offsets[output % len(offsets)]
        if factors is not None:
            weights = rows.list_weights() * factors
            rows = WeightedRows(len(leaves), weights, self._exchange, self._pool)
        steps = rows.quantile_by_group(residuals, leaves, n_leaves, self._quantiles[output])
        return self._adjust_steps(steps, residuals, leaves, rows)

    def _adjust_steps(
        self, steps: Floats, residuals: Floats, leaves: Ints, rows: WeightedRows
    ) -> Floats:
        return steps

    def _choose_formula(self) -> tuple[int, float | Floats]:
        return PINBALL, self._quantiles


class AbsoluteError(RobustRegression):
    name = "absolute_error"
    xgboost = XGBoostObjective("reg:absoluteerror")
    loss_name = "mae"
    has_outliers = False

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        return abs(inputs.scores - inputs.labels)

    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        return np.abs(scores - labels)


class Huber(RobustRegression):
    name = "huber"
    xgboost = XGBoostObjective(
        "reg:pseudohubererror", "pseudo_huber_param", "huber_slope", "{settings.huber_delta}"
    )
    loss_name = "huber"
    setting_names = ("huber_delta",)

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        from .. import graph

        # Divided by delta where that is small, so that the unit of the labels cannot fade the
        # gradients away.
        delta = np.minimum(inputs.settings.huber_delta / inputs.scales, 1e30).astype(np.float32)
        limit, size = graph.constant(delta), abs(inputs.scores - inputs.labels)
        inner = graph.minimum(size, limit)
        return inner / graph.minimum(limit, 1.0) * (size - 0.5 * inner)

    def _choose_kink_widths(self) -> Floats:
        """The loss is round within `huber_delta` already, which is mostly enough."""
        return np.maximum(self._find_kink_widths() - self._settings.huber_delta, 0.0)

    def _adjust_steps(
        self, steps: Floats, residuals: Floats, leaves: Ints, rows: WeightedRows
    ) -> Floats:
        """Take one step of the M-estimate from the median, as in Friedman's paper on boosting."""
        delta = self._settings.huber_delta
        pulls = np.clip(residuals - steps[leaves], -delta, delta)
        return steps + rows.mean_by_group(pulls, leaves, len(steps))

    def _choose_formula(self) -> tuple[int, float | Floats]:
        return HUBER, self._settings.huber_delta

    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        sizes = np.abs(labels - scores)
        inner = np.minimum(sizes, self._settings.huber_delta)
        return np.asarray(inner * (sizes - 0.5 * inner))


class Quantile(RobustRegression):
    name = "quantile"
    xgboost = XGBoostObjective(
        "reg:quantileerror", "quantile_loss_param", "quantile_alpha", "[{target.quantiles[0]}]"
    )
    loss_name = "pinball"
    link_function = Sorted()
    takes_several_labels = False
    setting_names = ("quantiles",)
    default_metrics = ()
    has_outliers = False

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        from .. import graph

        scores, labels = inputs.scores, inputs.labels
        quantiles = graph.constant(inputs.settings.output_quantiles, dtype="float32")
        return quantiles * (labels - scores) + graph.relu(scores - labels)

    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        quantiles, errors = self._quantiles[:, None], labels - self.link_function.inverse(scores)
        return np.asarray(np.maximum(quantiles * errors, (quantiles - 1) * errors))


class Deviance(Regression):
    """The deviance of a distribution whose variance is a power of its mean, `exp(score)`."""

    link_function = Log()
    # Far from the mean, Newton's step is the ratio to it, where its logarithm would be right.
    largest_step = 4.0
    #: None stands for the setting `tweedie_power`.
    power: float | None = None

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        """Return half the deviance, less its terms that depend on the label alone."""
        from .. import graph

        def integrate_exp(rate: float) -> "Symbol":
            return graph.exp(rate * inputs.scores) / rate if rate else inputs.scores

        power = cls.power or inputs.settings.tweedie_power
        return integrate_exp(2 - power) - inputs.labels * integrate_exp(1 - power)

    def base_score(self) -> Floats:
        start = logs(np.maximum(self._weighted.mean_by_output(self._rows.labels), 1e-100))
        return start if self._rows.offsets is None else self._optimize_constant(start)

    def _choose_formula(self) -> tuple[int, float | Floats]:
        return DEVIANCE, self.power or self._settings.tweedie_power

    def _compute_row_losses(self, scores: Floats2, labels: Floats2) -> Floats2:
        power = self.power or self._settings.tweedie_power
        s, y = scores.reshape(-1), labels.reshape(-1)
        log_y = logs(np.where(y > 0, y, 1.0))
        if power == 1:
            halves = y * (log_y - s) - y + exps(s)
        elif power == 2:
            halves = s - log_y + y * exps(-s) - 1
        else:
            a, b = 1 - power, 2 - power
            halves = (y > 0) * exps(b * log_y) / (a * b) - y * exps(a * s) / a + exps(b * s) / b
        return np.asarray(2 * halves.reshape(scores.shape))


class Poisson(Deviance):
    name = "poisson"
    xgboost = XGBoostObjective("count:poisson", "poisson_regression_param", "max_delta_step", "0.7")
    loss_name = "poisson_deviance"
    label_range = LabelRange(0, math.inf, "0 or more for poisson")
    power = 1.0


class Gamma(Deviance):
    name = "gamma"
    xgboost = XGBoostObjective("reg:gamma")
    loss_name = "gamma_deviance"
    label_range = LabelRange(math.ulp(0), math.inf, "above 0 for gamma; tweedie allows 0")
    power = 2.0


class Tweedie(Deviance):
    name = "tweedie"
    xgboost = XGBoostObjective(
        "reg:tweedie",
        "tweedie_regression_param",
        "tweedie_variance_power",
        "{settings.tweedie_power}",
    )
    loss_name = "tweedie_deviance"
    label_range = LabelRange(0, math.inf, "0 or more for tweedie")
    setting_names = ("tweedie_power",)


@kernel
def differentiate_formula(
    thread: int,
    tickets: Out[Ints],
    formula: int,
    parameters: Floats,
    kink_widths: Floats,
    scores: Floats2,
    labels: Floats2,
    weights: Floats,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    """Write the derivatives by one of the formulas, which has a parameter for each output."""
    for start in shared_range(tickets, scores.shape[1], TASK_ROWS):
        stop = min(start + TASK_ROWS, scores.shape[1])
        for k in range(len(scores)):
            s, g, h = scores[k, start:stop], gradients[k, start:stop], hessians[k, start:stop]
            y, parameter = labels[k % len(labels), start:stop], parameters[k]
            if formula == HUBER:
                for i in range(len(y)):
                    g[i], h[i] = min(max(s[i] - y[i], -parameter), parameter), 1.0
            elif formula == PINBALL:
                for i in range(len(y)):
                    g[i], h[i] = (1.0 if s[i] >= y[i] else 0.0) - parameter, 1.0
            else:
                a, b = 1.0 - parameter, 2.0 - parameter
                damping = POISSON_DAMPING if a == 0.0 else 1.0
                for i in range(len(y)):
                    pull, push = y[i] * exp(a * s[i]), exp(b * s[i])
                    g[i], h[i] = push - pull, max(damping * (b * push - a * pull), LEAST_HESSIAN)
            width = kink_widths[k % len(labels)]
            for i in range(len(y) if width else 0):
                g[i] *= abs(s[i] - y[i]) / (abs(s[i] - y[i]) + width)
            apply_weights(g, h, weights[start:stop], peaks[thread, k])
