"""The peers at the settings of a `BoostedTrees`. Each fit returns a predictor."""

import lightgbm
import numpy as np
import threadpoolctl
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier


def xgboost_parameters(settings, n_classes, threads):
    objectives = {0: "reg:squarederror", 2: "binary:logistic"}
    return {
        "objective": objectives.get(n_classes, "multi:softprob"),
        **({"num_class": n_classes} if n_classes > 2 else {}),
        "tree_method": "hist",
        "eta": settings.learning_rate,
        "max_depth": 0 if settings.max_leaves else settings.max_depth,
        "max_leaves": settings.max_leaves or 0,
        "grow_policy": "lossguide" if settings.max_leaves else "depthwise",
        "max_bin": settings.max_bins + 1,
        "lambda": settings.l2,
        "min_child_weight": settings.min_child_weight,
        "nthread": threads,
    }


def fit_xgboost(x, y, settings, n_classes, threads):
    parameters = xgboost_parameters(settings, n_classes, threads)
    matrix = xgboost.QuantileDMatrix(
        x, y, max_bin=parameters["max_bin"], nthread=threads, enable_categorical=True
    )
    return xgboost.train(parameters, matrix, settings.rounds).inplace_predict


def fit_hessboost(x, y, settings, n_classes, threads):
    import hessboost

    parameters = xgboost_parameters(settings, n_classes, threads)
    return hessboost.train(parameters, hessboost.DMatrix(x, label=y), settings.rounds).predict


def fit_lightgbm(x, y, settings, n_classes, threads, quantized=False):
    parameters = {
        "objective": {0: "regression", 2: "binary"}.get(n_classes, "multiclass"),
        **({"num_class": n_classes} if n_classes > 2 else {}),
        "learning_rate": settings.learning_rate,
        "max_depth": -1 if settings.max_leaves else settings.max_depth,
        "num_leaves": settings.max_leaves or 2**settings.max_depth,
        "max_bin": settings.max_bins,
        "lambda_l2": settings.l2,
        "min_sum_hessian_in_leaf": settings.min_child_weight,
        "min_data_in_leaf": 1,
        "use_quantized_grad": quantized,
        "num_threads": threads,
        "verbose": -1,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(x, y), settings.rounds).predict


def fit_catboost(x, y, settings, n_classes, threads):
    """A classifier with trees of the others' kind. Its own, symmetric ones are a weaker model."""
    import catboost

    kinds = getattr(x, "dtypes", {})
    model = catboost.CatBoostClassifier(
        iterations=settings.rounds,
        learning_rate=settings.learning_rate,
        depth=settings.max_depth,
        grow_policy="Depthwise",
        border_count=settings.max_bins - 1,
        l2_leaf_reg=settings.l2,
        bootstrap_type="No",
        leaf_estimation_iterations=1,
        cat_features=[name for name, kind in kinds.items() if kind == "category"],
        thread_count=threads,
        allow_writing_files=False,
        verbose=False,
    )
    return model.fit(x, y).predict_proba


def fit_sklearn(x, y, settings, n_classes, threads):
    model = HistGradientBoostingClassifier(
        max_iter=settings.rounds,
        learning_rate=settings.learning_rate,
        max_depth=settings.max_depth,
        max_leaf_nodes=settings.max_leaves,
        max_bins=settings.max_bins,
        l2_regularization=settings.l2,
        min_samples_leaf=1,
        early_stopping=False,
    )
    with threadpoolctl.threadpool_limits(threads):
        return model.fit(x, y).predict_proba


def loss(y, predicted, n_classes):
    """Return the RMSE, or the log loss of probabilities in any of the libraries' layouts."""
    predicted = np.asarray(predicted, np.float64)
    if not n_classes:
        return float(np.sqrt(np.mean((predicted - y) ** 2)))
    if predicted.ndim == 1:
        predicted = np.column_stack([1 - predicted, predicted])
    return float(-np.mean(np.log(np.maximum(predicted[np.arange(len(y)), y.astype(int)], 1e-15))))
