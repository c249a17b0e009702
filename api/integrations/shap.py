"""A model's SHAP values in the form that the plots of the `shap` package take."""

from typing import Any

import numpy as np
import shap

from ..model import Model
from ..tables.schema.kinds import Kind

__all__ = ["explain"]


def explain(model: Model, data: Any, *, offset: Any = None, threads: int | None = None) -> Any:
    """Return `model.explain(data)` as a `shap.Explanation`, with the rows' values and names.

    Its shape is (rows, features), or (rows, features, outputs) if there are several. Its `data` has
    numbers, with codes for categories, and its `display_data` has their names.
    """
    shares = model.explain(data, offset=offset, threads=threads)
    numbers = model._predictor.read_features(data, threads).T
    shown = numbers.astype(object)
    for i, feature in enumerate(model._schema.features):
        if feature.vocabulary is not None:
            names = np.array([*feature.list_as_written(), "missing"], object)
            shown[:, i] = names[np.nan_to_num(numbers[:, i], nan=-1).astype(int)]
        elif feature.kind is Kind.TIME:
            shown[:, i] = numbers[:, i].astype("datetime64[s]").astype(str)
    return shap.Explanation(
        np.moveaxis(shares[..., :-1], -1, 1),
        base_values=shares[..., -1],
        data=numbers,
        display_data=shown,
        feature_names=model.features,
        output_names=model._schema.target.output_names if shares.ndim > 2 else None,
    )
