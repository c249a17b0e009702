"""From what scikit-learn passes around to what `train` takes."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from ..core.cpu.jit import Array
from ..core.errors import DataError
from ..tables.formats.sources import is_location


def check_features(estimator: Any, X: Any, names: Sequence[str] | None = None) -> Any:
    """Check `X`, and return it as a table that `train` or a model takes.

    Without `names`, record its width and column names on the estimator. With them, compare it with
    that record, and give them to a data frame's columns, which count by position.
    """
    if is_location(X):
        raise DataError("X must be an array or a data frame; stampflow.train reads files")
    if not (hasattr(X, "__arrow_c_stream__") and len(getattr(X, "shape", ())) == 2):
        X = _check_matrix(estimator, X)
    validate_data(estimator, X, reset=names is None, skip_check_array=True)
    if names is None or not hasattr(X, "__arrow_c_stream__"):
        return X
    if hasattr(X, "set_axis"):  # The Arrow stream of pandas would have its index as a column.
        return X.set_axis(list(names), axis="columns")
    return pa.table(X).rename_columns(names)


def _check_matrix(estimator: Any, X: Any) -> Any:
    """Return an array or a sparse matrix. In an array of objects, a column can be text."""
    if isinstance(X, list | tuple):
        X = np.array(X, object)  # NumPy would make text of the numbers beside any text.
    has_text = getattr(X, "dtype", None) == np.dtype(object) and any(
        isinstance(value, str) for value in np.asarray(X).flat
    )
    return check_array(
        X,
        accept_sparse=["csr", "csc", "coo"],
        dtype=None if has_text else "numeric",
        ensure_all_finite=False,
        estimator=estimator,
        input_name="X",
    )


def check_weights(name: str, weights: Any, n_rows: int) -> Array | None:
    """Return one weight for each row, or None."""
    if weights is None:
        return None
    if isinstance(weights, numbers.Real):
        weights = np.full(n_rows, weights)
    checked: Array = check_array(weights, dtype=np.float64, ensure_2d=False, input_name=name)
    if checked.shape != (n_rows,):
        raise DataError(f"{name} has the shape {checked.shape}, and there are {n_rows:,} rows")
    if not checked.any():
        raise DataError(f"{name} is zero for every row")
    return checked
