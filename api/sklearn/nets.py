"""Multi-layer perceptrons as estimators."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..nets import MLP, Adam, Optimizer, Warmup
from .base import Classifier, Estimator, Regressor, with_parameters

_BY_BATCHES = "a row twice changes the number of rows and their shuffle, and so the batches"


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class _Perceptron(Estimator):
    """What the two estimators of networks share."""

    _settings_class = MLP

    optimizer: Optimizer | None = None
    learning_rate: float | None = None

    expected_failed_checks: ClassVar[dict[str, str]] = {
        "check_sample_weight_equivalence_on_dense_data": _BY_BATCHES,
        "check_sample_weight_equivalence_on_sparse_data": _BY_BATCHES,
    }

    def _make_settings(self, objective: Any) -> MLP:
        optimizer = Adam() if self.optimizer is None else self.optimizer
        keywords = self._list_keywords()
        keywords.update(objective=objective, optimizer=optimizer)
        settings = MLP(**keywords)
        if self.learning_rate is None:
            return settings
        before, rate = optimizer.learning_rate, self.learning_rate
        after = replace(before, rate=rate) if isinstance(before, Warmup) else rate
        return replace(settings, optimizer=replace(optimizer, learning_rate=after))


@with_parameters
class MLPClassifier(Classifier, _Perceptron):
    """A multi-layer perceptron for two or more classes. It scales and embeds its own inputs.

    Its parameters are those of `stampflow.MLP`, and `valid_fraction`, `categorical`, `threads` and
    `quiet` of `stampflow.train`. `optimizer=None` is `Adam()`, and `learning_rate` replaces the
    optimizer's own, for searches.
    """


@with_parameters
class MLPRegressor(Regressor, _Perceptron):
    """A multi-layer perceptron for one or several numbers. `objective="auto"` is squared error.

    Its other parameters are as for `MLPClassifier`.
    """
