"""`Objective`: all that Stampflow knows of a loss, in one class."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import float_to_bits, shared_range
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, inline, kernel
from ..core.cpu.threads import ThreadPool
from ..core.settings import NotSaved, ObjectiveSettings
from ..core.steps import Scored
from ..tables.schema.label_stats import LabelRange
from ..tables.schema.schema import Target
from ..tables.shards.targets import Targets
from .link_functions import Identity
from .metrics.base import Metric, Predicted, call_function, compare_orders
from .weighted_rows import WeightedRows

if TYPE_CHECKING:
    from ..graph import Symbol

#: Keeps a leaf's step finite once all its rows are predicted with certainty.
LEAST_HESSIAN = 1e-16
TASK_ROWS = 2048
_START_ITERATIONS = 30
#: Labels count as tied if nearly one value has this share of the weight, beyond a few rows' worth.
_TIED_SHARE = 0.02
#: The width of a kink, as a share of the typical distance between a label and the median.
_KINK_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Derivatives:
    """This rank's weighted derivatives of the loss. The last axis is the rows."""

    gradients: Floats2
    #: One per output. A full hessian goes on with its entries (1, 0), (2, 0), (2, 1) and so on.
    hessians: Floats2
    #: (outputs, 2): the largest |gradient| and hessian of any rank.
    peaks: Floats2


#: The kinds of `GradientFormula`, each with one parameter. Huber's loss takes a limit, and with
#: none is half the squared error. The pinball loss takes a quantile, half the deviance a
#: power, and the log loss a factor for hessians.
HUBER, PINBALL, DEVIANCE, LOG_LOSS = range(4)


class GradientFormula(NamedTuple):
    """Derivatives that each row has by itself, in a form that any device can compute."""

    kind: int
    #: One for each output.
    parameters: Floats
    #: For each label, the error at which the gradient has half its size, or 0.
    kink_widths: Floats


class LossInputs(NamedTuple):
    """What a network's loss is built from. With one output, both symbols are (rows,)."""

    #: With several outputs, (rows, outputs).
    scores: "Symbol"
    #: Class numbers, or else numbers that broadcast to the scores and were divided by `scales`.
    labels: "Symbol"
    settings: ObjectiveSettings
    scales: Floats


class XGBoostObjective(NamedTuple):
    """An objective in XGBoost's JSON model, with its one parameter."""

    name: str
    group: str = "reg_loss_param"
    key: str = "scale_pos_weight"
    #: A format string, which may refer to `settings` and `target`.
    value: str = "1"


#: Every subclass of `Objective` that has a `name`, by that name.
OBJECTIVES: "dict[str, type[Objective]]" = {}


class Objective(abc.ABC):
    """A loss. Defining a subclass with a `name` makes it available to both model families.

    The class says what holds for any table: the labels that it takes, its link function and its
    metric. An instance is bound to one rank's rows, and takes (outputs, rows) scores without the
    offsets. All ranks make the same calls, and no result depends on how the rows are spread over
    them. For that, sum over rows only through `WeightedRows` or the `Exchange`, and take `exp` and
    `log` from `core.cpu.portable`.
    """

    name: ClassVar[str]
    #: The metric that stands for the loss. By default, early stopping watches it.
    loss_name: ClassVar[str]
    #: -1 if more of that metric is better.
    loss_sign: ClassVar[float] = 1.0
    #: Whether that metric is the loss, and does not only stand in for one that is unknown.
    knows_loss: ClassVar[bool] = True
    #: The other metrics that it can have, and those that it has unasked.
    metrics: ClassVar[Mapping[str, Metric]] = {}
    default_metrics: ClassVar[tuple[str, ...]] = ()
    link_function: ClassVar[Identity] = Identity()
    #: The numbers that are allowed as labels, if not all are.
    label_range: ClassVar[LabelRange | None] = None
    classifies: ClassVar[bool] = False
    takes_several_labels: ClassVar[bool] = False
    #: Whether it compares the rows of a query. No row then has a loss of its own.
    ranks_queries: ClassVar[bool] = False
    #: Whether predictions are in the unit of the labels, so that the two can be compared.
    predicts_labels: ClassVar[bool] = True
    #: Whether a network can have it.
    suits_networks: ClassVar[bool] = True
    #: The objective of XGBoost that predicts alike, if there is one.
    xgboost: ClassVar[XGBoostObjective | None] = None
    #: The settings that only this objective reads.
    setting_names: ClassVar[tuple[str, ...]] = ()

    #: Whether a few gradients may dwarf all the others.
    has_outliers = False
    #: Whether a tree's leaves take their values from `refit`.
    refits = False
    #: A leaf's step, before the learning rate, is cut to this size.
    largest_step = np.inf

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OBJECTIVES[cls.name] = cls

    def __init__(
        self,
        target: Target,
        settings: ObjectiveSettings,
        rows: Targets,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self._target, self._settings, self._rows = target, settings, rows
        self._exchange, self._pool = exchange, pool
        self._weighted = WeightedRows(rows.n_rows, rows.weights, exchange, pool)
        #: Empty if the rows have none, which is how kernels take that.
        self._weights = np.empty(0) if rows.weights is None else rows.weights
        self._n_hessians = target.n_outputs
        self._kink_widths: Floats | None = None
        self._buffers: tuple[Floats2, Floats2] | None = None

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        """Return a network's loss for each row, or for each row and output, in graph ops.

        Import the ops inside the method: trees never load them.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def base_score(self) -> Floats:
        """Return the constant scores with the least loss."""

    @abc.abstractmethod
    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        """Write the weighted derivatives, and the bits of each thread's largest ones.

        A kernel ends with `apply_weights`. NumPy code can end with `copy_weighted`.
        """

    @abc.abstractmethod
    def _compute_loss(self, scores: Floats2) -> float:
        """Return the metric `loss_name` over all ranks, for scores that include the offsets."""

    def refit(
        self, scores: Floats2, output: int, leaves: Ints, n_leaves: int, factors: Floats | None
    ) -> Floats:
        """Return the step with the least loss for each leaf.

        `leaves` has each row's, or -1. `factors` multiply the weights.
        """
        raise NotImplementedError

    @property
    def n_outputs(self) -> int:
        return self._target.n_outputs

    @property
    def rows(self) -> Targets:
        return self._rows

    @property
    def has_formula(self) -> bool:
        """Whether `find_formula` describes its derivatives. If not, a GPU leaves them to it."""
        return False

    def find_formula(self) -> GradientFormula:
        """Return the formula of the derivatives. All ranks call this together."""
        raise NotImplementedError

    def differentiate(self, scores: Floats2) -> Derivatives:
        """Return the gradients and hessians at these scores. The next call reuses the arrays."""
        if self._buffers is None:
            self._buffers = np.empty_like(scores), np.empty((self._n_hessians, scores.shape[1]))
        peaks = np.zeros((self._pool.threads, len(scores), 2), np.int64)
        gradients, hessians = self._buffers
        self._derive(self._add_offsets(scores), gradients, hessians, peaks)
        global_peaks = self._exchange.max(peaks.max(axis=0).view(np.float64))
        return Derivatives(gradients, hessians, global_peaks)

    def differentiate_constant(self, scores: Floats) -> Derivatives:
        """`differentiate` where every row has these scores."""
        return self.differentiate(scores[:, None].repeat(self._rows.n_rows, axis=1))

    def free_buffers(self) -> None:
        self._buffers = None

    def loss(self, scores: Floats2) -> float:
        """Return the metric `loss_name`."""
        return self._compute_loss(self._add_offsets(scores))

    def measure(self, scores: Floats2) -> dict[str, float]:
        """Return the loss, the default metrics, and those that the settings ask for."""
        names = [self.loss_name] * (self.loss_name not in self.default_metrics)
        return self._compute_all([*names, *self.default_metrics, *self._settings.metrics], scores)

    def track(self, scores: Floats2) -> dict[str, float]:
        """Return what is measured after each round: what the settings ask for, and the loss."""
        return self._compute_all([*self._settings.metrics, self.loss_name], scores)

    @property
    def has_asked_metrics(self) -> bool:
        return bool(self._settings.metric)

    def find_sign(self, name: str) -> float:
        """Return -1 if more of a metric is better, and else 1.

        A function is tried on predictions that are right, and on the same ones in another order.
        """
        function = self._settings.metrics.get(name)
        if not callable(function):
            return self.loss_sign if name == self.loss_name else self.metrics[name].sign
        if (is_greater := getattr(function, "greater_is_better", None)) is None:
            right = self._rows.labels[: self._target.n_outputs]
            right = right.repeat(self._target.n_outputs // len(right), axis=0)
            if n_classes := len(self._target.classes):
                is_right = right[0].round() == np.arange(n_classes)[:, None]
                right = 0.02 / n_classes + 0.98 * is_right
            is_greater = compare_orders(function, self._predict(right), classifies=self.classifies)
        return -1.0 if is_greater else 1.0

    def _compute_all(self, names: Sequence[str], scores: Floats2) -> dict[str, float]:
        values, scores = {}, self._add_offsets(scores)
        for name in dict.fromkeys(names):
            if not callable(function := self._settings.metrics.get(name)):
                values[name] = self._compute_named(name, scores)
            elif not isinstance(function, NotSaved):
                predicted = self._predict(self.link_function.inverse(scores))
                values[name] = call_function(function, predicted, classifies=self.classifies)
        return values

    def _compute_named(self, name: str, scores: Floats2) -> float:
        if name == self.loss_name:
            return self._compute_loss(scores)
        return self.metrics[name].compute(self._predict(self.link_function.inverse(scores)))

    def _predict(self, predictions: Floats2) -> Predicted:
        return Predicted(self._rows.labels, predictions, self._weighted, self._exchange)

    def list_scored(self, scores: Floats2) -> Scored:
        return Scored(self._add_offsets(scores), self._rows.labels, self._rows.weights)

    def _add_offsets(self, scores: Floats2) -> Floats2:
        return scores if self._rows.offsets is None else scores + self._rows.offsets

    def _find_kink_widths(self) -> Floats:
        """Return for each label the error below which a kinked loss's gradient should fade to 0.

        Scores close in on a value that many rows share, and never pass it. By their sign alone,
        those rows look like the ones far beyond them, so no split parts the two and training
        stalls. Labels without ties need no width.
        """
        if self._kink_widths is None:
            self._kink_widths, rows = np.zeros(len(self._rows.labels)), self._weighted
            labels, n_rows = self._rows.labels, self._exchange.sum(np.array([self._rows.n_rows]))[0]
            chance_share = min(0.1, 5 / n_rows)
            targets = labels - self._add_offsets(np.zeros_like(labels))
            for k, values in enumerate(targets[: len(labels)]):
                median = rows.quantile_by_group(values, np.zeros(len(values), int), 1, 0.5)
                distances = np.abs(values - median)
                if rows.find_largest_tie(distances) > _TIED_SHARE + chance_share:
                    is_apart = np.where(distances > 0, 0, -1)
                    typical = rows.quantile_by_group(distances, is_apart, 1, 0.5)[0]
                    self._kink_widths[k] = _KINK_SHARE * typical
        return self._kink_widths

    def _optimize_constant(self, start: Floats) -> Floats:
        """Find `base_score` where it has no formula, by Newton's method with a line search."""

        def spread(constants: Floats) -> Floats2:
            return np.repeat(constants[:, None], self._rows.n_rows, axis=1)

        least, n_outputs = self.loss(spread(start)), len(start)
        for _ in range(_START_ITERATIONS):
            slopes = self.differentiate_constant(start)
            sums = self._exchange.sum_floats([*slopes.gradients, *slopes.hessians[:n_outputs]])
            step = -sums[:n_outputs] / np.maximum(sums[n_outputs:], 1e-300)
            loss = self.loss(spread(start + step))
            factor = 2.0 if loss < least else 0.5
            for _ in range(60):
                other = self.loss(spread(start + step * factor))
                if loss <= least and not other < loss:
                    break
                step, loss = step * factor, other
            if not loss < least:
                break
            start, least = start + step, loss
        return start


def count_threads(scores: Floats2) -> int:
    """Return the most threads that are worth starting to differentiate these scores."""
    return scores.size // (2 * TASK_ROWS)


@inline
def _find_peak(values: Floats) -> int:
    """Return the bits of the largest magnitude. Unlike a maximum of floats, this vectorises."""
    peak = 0
    for i in range(len(values)):
        peak = max(peak, float_to_bits(abs(values[i])))
    return peak


@inline
def apply_weights(gradients: Floats, hessians: Floats, weights: Floats, peaks: Ints) -> None:
    """Multiply a run of derivatives by the weights, if there are any, and update their peaks."""
    for i in range(len(weights)):
        gradients[i] *= weights[i]
        hessians[i] *= weights[i]
    peaks[0], peaks[1] = max(peaks[0], _find_peak(gradients)), max(peaks[1], _find_peak(hessians))


@kernel
def copy_weighted(
    thread: int,
    tickets: Out[Ints],
    raw_gradients: Floats2,
    raw_hessians: Floats2,
    weights: Floats,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    """Copy derivatives through `apply_weights`. The outputs may be the inputs."""
    n_outputs, n_rows = gradients.shape
    for start in shared_range(tickets, n_rows, TASK_ROWS):
        stop = min(start + TASK_ROWS, n_rows)
        for k in range(n_outputs):
            g, h = gradients[k, start:stop], hessians[k, start:stop]
            raw_g, raw_h = raw_gradients[k, start:], raw_hessians[k, start:]
            for i in range(len(g)):
                g[i] = raw_g[i]
            for i in range(len(g)):
                h[i] = raw_h[i]
            apply_weights(g, h, weights[start:stop], peaks[thread, k])
