"""Boosted trees as estimators."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..core.cpu.jit import Floats
from ..trees import BoostedTrees
from .base import Classifier, Estimator, Regressor, with_parameters

_BY_ROWS = (
    "gradients are rounded by a hash of each row's position, so on 15 rows a weight of 2 and a row "
    "twice can choose differently between splits that are about as good"
)


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class _Trees(Estimator):
    """What the two estimators of trees share."""

    _settings_class = BoostedTrees

    max_depth: int | str | None = "auto"
    device: str | None = None

    def _make_settings(self, objective: Any) -> BoostedTrees:
        keywords = self._list_keywords() | {"objective": objective}
        if self.max_depth == "auto":
            del keywords["max_depth"]
        return BoostedTrees(**keywords)

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's share of the gain of all splits. They are all 0 if there is no split."""
        check_is_fitted(self)
        by_name = self.model_.importance("gain")
        gains = np.array([by_name.get(name, 0.0) for name in self._list_columns()], np.float64)
        return gains / (gains.sum() or 1.0)


@with_parameters
class BoostedTreesClassifier(Classifier, _Trees):
    """Gradient-boosted trees for two or more classes.

    Its parameters are those of `stampflow.BoostedTrees`, and `valid_fraction`, `categorical`,
    `threads`, `device` and `quiet` of `stampflow.train`. `max_depth="auto"` is 6, or with
    `max_leaves` none.
    """

    expected_failed_checks: ClassVar[dict[str, str]] = {
        "check_sample_weight_equivalence_on_dense_data": _BY_ROWS,
        "check_sample_weight_equivalence_on_sparse_data": _BY_ROWS,
    }


@with_parameters
class BoostedTreesRegressor(Regressor, _Trees):
    """Gradient-boosted trees for one or several numbers. `objective="auto"` is squared error.

    Its other parameters are as for `BoostedTreesClassifier`.
    """
