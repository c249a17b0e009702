"""Networks as estimators."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..nets import MLP, Optimizer, TabularNet, Warmup
from ..nets.settings import NetworkSettings
from .base import Classifier, Estimator, Regressor, with_parameters

_BY_BATCHES = "a row twice changes the number of rows and their shuffle, and so the batches"


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class _NetworkEstimator(Estimator):
    """What the estimators of networks share."""

    optimizer: Optimizer | None = None
    learning_rate: float | None = None

    expected_failed_checks: ClassVar[dict[str, str]] = {
        "check_sample_weight_equivalence_on_dense_data": _BY_BATCHES,
        "check_sample_weight_equivalence_on_sparse_data": _BY_BATCHES,
    }

    def _make_settings(self, objective: Any) -> NetworkSettings:
        optimizer = self._settings_class.optimizer if self.optimizer is None else self.optimizer
        keywords = self._list_keywords()
        keywords.update(objective=objective, optimizer=optimizer)
        settings: NetworkSettings = self._settings_class(**keywords)
        if self.learning_rate is None:
            return settings
        before, rate = optimizer.learning_rate, self.learning_rate
        after = replace(before, rate=rate) if isinstance(before, Warmup) else rate
        return replace(settings, optimizer=replace(optimizer, learning_rate=after))


@with_parameters
class MLPClassifier(Classifier, _NetworkEstimator):
    """A multi-layer perceptron for two or more classes. It scales and embeds its own inputs.

    Its parameters are those of `stampflow.MLP`, and `valid_fraction`, `categorical`, `threads` and
    `quiet` of `stampflow.train`. `optimizer=None` is `Adam()`, and `learning_rate` replaces the
    optimizer's own, for searches.
    """

    _settings_class = MLP


@with_parameters
class MLPRegressor(Regressor, _NetworkEstimator):
    """A multi-layer perceptron for one or several numbers. `objective="auto"` is squared error.

    Its other parameters are as for `MLPClassifier`.
    """

    _settings_class = MLP


@with_parameters
class TabularNetClassifier(Classifier, _NetworkEstimator):
    """A `stampflow.TabularNet` for two or more classes. `optimizer=None` is that one's own.

    Its other parameters, beyond those of `TabularNet`, are as for `MLPClassifier`.
    """

    _settings_class = TabularNet


@with_parameters
class TabularNetRegressor(Regressor, _NetworkEstimator):
    """A `stampflow.TabularNet` for one or several numbers. `objective="auto"` is squared error.

    Its other parameters are as for `TabularNetClassifier`.
    """

    _settings_class = TabularNet
