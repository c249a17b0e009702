"""Boosted trees as estimators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..core.cpu.jit import Floats
from ..trees import BoostedTrees
from .base import Classifier, Estimator, Regressor

_BY_ROWS = (
    "gradients are rounded by a hash of each row's position, so on 15 rows a weight of 2 and a row "
    "twice can choose differently between splits that are about as good"
)


@dataclass(kw_only=True, repr=False, eq=False)
class _Trees(Estimator):
    rounds: int = BoostedTrees.rounds
    learning_rate: float = BoostedTrees.learning_rate
    max_depth: int | str | None = "auto"
    max_leaves: int | None = None
    max_bins: int = BoostedTrees.max_bins
    l2: float = BoostedTrees.l2
    l1: float = BoostedTrees.l1
    min_child_weight: float = BoostedTrees.min_child_weight
    min_leaf_rows: int = BoostedTrees.min_leaf_rows
    min_split_gain: float = BoostedTrees.min_split_gain
    subsample: float = BoostedTrees.subsample
    sampling: str = BoostedTrees.sampling
    colsample: float = BoostedTrees.colsample
    colsample_level: float = BoostedTrees.colsample_level
    colsample_node: float = BoostedTrees.colsample_node
    monotone: Mapping[Any, int] | None = None
    interactions: Sequence[Sequence[str | int]] | None = None
    multiclass: str = BoostedTrees.multiclass
    layer_by_layer: bool = BoostedTrees.layer_by_layer

    def _make_settings(self, objective: Any) -> BoostedTrees:
        given = self._select(BoostedTrees) | {"objective": objective}
        if self.max_depth == "auto":
            del given["max_depth"]
        return BoostedTrees(**given)

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's share of the gain of all splits. They are all 0 if there is no split."""
        check_is_fitted(self)
        by_name = self.model_.importance("gain")
        gains = np.array([by_name[name] for name in self.model_.features], np.float64)
        return gains / (gains.sum() or 1.0)


@dataclass(kw_only=True, repr=False, eq=False)
class BoostedTreesClassifier(Classifier, _Trees):
    """Gradient-boosted trees for two or more classes.

    Its parameters are those of `stampflow.BoostedTrees`, and `valid_fraction`, `categorical`,
    `threads` and `quiet` of `stampflow.train`. `max_depth="auto"` is 6, or with `max_leaves` none.
    """

    class_weight: Mapping[Any, float] | str | None = None

    expected_failed_checks: ClassVar[dict[str, str]] = {
        "check_sample_weight_equivalence_on_dense_data": _BY_ROWS,
        "check_sample_weight_equivalence_on_sparse_data": _BY_ROWS,
    }


@dataclass(kw_only=True, repr=False, eq=False)
class BoostedTreesRegressor(Regressor, _Trees):
    """Gradient-boosted trees for one or several numbers. `objective="auto"` is squared error.

    Its other parameters are as for `BoostedTreesClassifier`.
    """

    quantiles: Sequence[float] | float = BoostedTrees.quantiles
    huber_delta: float = BoostedTrees.huber_delta
    tweedie_power: float = BoostedTrees.tweedie_power

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.objective != "quantile"
        tags.target_tags.positive_only = self.objective in ("poisson", "gamma", "tweedie")
        return tags
