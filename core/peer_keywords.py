"""Errors for unknown keywords. One of XGBoost, LightGBM or CatBoost is answered with ours."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from .errors import SettingError, list_choices

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: What to use, and the words of other libraries for it.
_PEER_KEYWORDS = {
    "rounds": "n_estimators num_boost_round num_iterations num_round num_trees iterations max_iter",
    "learning_rate": "eta shrinkage_rate lr learning_rate_init",
    "max_depth": "depth",
    "max_leaves": "num_leaves max_leaf_nodes grow_policy",
    "max_bins": "max_bin border_count",
    "l2": "reg_lambda lambda lambda_l2 l2_leaf_reg l2_regularization",
    "l1": "reg_alpha alpha lambda_l1",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_leaf_rows": "min_child_samples min_data_in_leaf min_samples_leaf",
    "min_split_gain": "gamma min_gain_to_split min_split_loss",
    "subsample": "bagging_fraction bagging_freq subsample_freq",
    "sampling": "sampling_method data_sample_strategy top_rate other_rate",
    "colsample": "colsample_bytree feature_fraction",
    "colsample_level": "colsample_bylevel rsm",
    "colsample_node": "colsample_bynode feature_fraction_bynode max_features",
    "random_cuts": "extra_trees",
    "monotone": "monotone_constraints monotonic_cst",
    "interactions": "interaction_constraints interaction_cst",
    "class_weight": "scale_pos_weight is_unbalance class_weights auto_class_weights",
    "multiclass": "multi_strategy",
    "seed": "random_state random_seed",
    "early_stopping": "early_stopping_rounds early_stopping_round od_wait n_iter_no_change",
    "objective": "loss_function obj fobj",
    "metric": "eval_metric metrics feval custom_metric scoring",
    "quantiles": "quantile_alpha",
    "huber_delta": "huber_slope",
    "tweedie_power": "tweedie_variance_power",
    "aft_distribution": "aft_loss_distribution",
    "aft_scale": "aft_loss_distribution_scale",
    "hidden": "hidden_layer_sizes",
    "positive": "pos_label",
    "valid": "eval_set evals valid_sets valid_names",
    "valid_fraction": "validation_fraction",
    "weight": "sample_weight",
    "offset": "base_margin init_score baseline",
    "query": "qid group group_id",
    "categorical": "cat_features categorical_feature categorical_features enable_categorical",
    "init_model": "xgb_model",
    "threads": "n_jobs nthread num_threads thread_count",
    "device": "device_type task_type gpu_id gpu_device_id",
    "quiet": "verbose verbosity silent verbose_eval",
    "folds": "nfold fold_count n_splits cv",
    "split": "stratified",
    "by": "groups",
}
OUR_KEYWORDS = {word: ours for ours, words in _PEER_KEYWORDS.items() for word in words.split()}


class KeywordError(SettingError, TypeError):
    """An unknown keyword. It is a `TypeError` too, as Python's own error for that is."""


def check_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first of the given keywords that is not known."""
    for name in given:
        if name in known:
            continue
        ours = OUR_KEYWORDS.get(name, name if name in _PEER_KEYWORDS else None)
        if ours is None:
            hint = list_choices(name, [word for word in known if word != "family"])
        elif ours in known:
            hint = f"ours is {ours}"
        else:
            hint = f"ours is {ours}, where it applies: in the model's settings, or in train"
        raise KeywordError(f"{owner} has no keyword {name!r}; {hint}")


def checks_keywords(function: _Function) -> _Function:
    """Give a function the errors of `check_keywords`."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        check_keywords(function.__name__, keywords, known)
        return function(*arguments, **keywords)

    return cast(_Function, call)
