"""XGBoost and LightGBM at the settings of a `BoostedTrees`. Each fit returns a predictor."""

import lightgbm
import numpy as np
import xgboost


def xgboost_parameters(settings, n_classes, threads):
    objectives = {0: "reg:squarederror", 2: "binary:logistic"}
    return {
        "objective": objectives.get(n_classes, "multi:softprob"),
        **({"num_class": n_classes} if n_classes > 2 else {}),
        "tree_method": "hist",
        "eta": settings.learning_rate,
        "max_depth": settings.max_depth,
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


def fit_lightgbm(x, y, settings, n_classes, threads, quantized=False):
    parameters = {
        "objective": {0: "regression", 2: "binary"}.get(n_classes, "multiclass"),
        **({"num_class": n_classes} if n_classes > 2 else {}),
        "learning_rate": settings.learning_rate,
        "max_depth": settings.max_depth,
        "num_leaves": 2**settings.max_depth,
        "max_bin": settings.max_bins,
        "lambda_l2": settings.l2,
        "min_sum_hessian_in_leaf": settings.min_child_weight,
        "min_data_in_leaf": 1,
        "use_quantized_grad": quantized,
        "num_threads": threads,
        "verbose": -1,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(x, y), settings.rounds).predict


def loss(y, predicted, n_classes):
    """Return the RMSE, or the log loss of probabilities in any of the libraries' layouts."""
    predicted = np.asarray(predicted, np.float64)
    if not n_classes:
        return float(np.sqrt(np.mean((predicted - y) ** 2)))
    if predicted.ndim == 1:
        predicted = np.column_stack([1 - predicted, predicted])
    return float(-np.mean(np.log(np.maximum(predicted[np.arange(len(y)), y.astype(int)], 1e-15))))
