"""What the estimators share: checking inputs, fitting, and predicting classes or numbers."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ..actors.families import Settings
from ..cluster import Cluster
from ..core.cpu.jit import Array
from ..core.errors import DataError, SettingError
from ..core.peer_keywords import check_keywords, checks_keywords
from ..core.settings import list_settings
from ..objectives import find_objective
from ..objectives.base import OBJECTIVES, Objective
from ..tables.formats.sources import is_location
from ..tables.schema.identity import compose_accents
from ..tables.shards.batch import matrix_column_name
from ..training import train


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class Estimator(BaseEstimator):  # type: ignore[misc]
    """The base of the estimators. `with_parameters` adds a model's settings to these fields."""

    valid_fraction: float | None = None
    split: str = "random"
    random_state: Any = None
    callbacks: Any = ()
    categorical: Sequence[str | int] = ()
    threads: int | None = None
    quiet: bool = True

    _settings_class: ClassVar[type[Any]]
    #: The checks of scikit-learn that do not hold, for `check_estimator`, each with its reason.
    expected_failed_checks: ClassVar[dict[str, str]] = {}

    if TYPE_CHECKING:  # Type checkers cannot follow `with_parameters`.

        def __init__(self, **parameters: Any) -> None: ...

    def __new__(cls, **parameters: Any) -> Self:
        check_keywords(cls.__name__, parameters, cls.__dataclass_fields__)
        return cast(Self, super().__new__(cls))

    def set_params(self, **parameters: Any) -> Self:
        names = [name.partition("__")[0] for name in parameters]
        check_keywords(type(self).__name__, names, self.__dataclass_fields__)
        return cast(Self, super().set_params(**parameters))

    @checks_keywords
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        eval_set: Any = None,
        by: Any = None,
        callbacks: Any = None,
        cluster: Cluster | None = None,
    ) -> Self:
        """Train `model_`, a `stampflow.Model`.

        Args:
            X: An array, a SciPy sparse matrix, or a pandas, Polars or PyArrow table.
            X_val: With `y_val` and any `sample_weight_val`, the rows that `early_stopping` watches.
            eval_set: Instead, a list of `(X, y)` or `(X, y, weights)`, or a dict of those. They are
                called valid_0, valid_1 and so on, and the last is watched.
            by: What `split` goes by: a column's name, or an array.
            callbacks: In place of the parameter.
            cluster: The workers to train on. They do not change the model, and are not kept.
        """
        self.__dict__.pop("model_", None)  # After a failure, it would not fit the other attributes.
        if y is None:
            raise DataError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise SettingError("X_val and y_val go together, and sample_weight_val needs them")
        if X_val is not None and eval_set is not None:
            raise SettingError("give X_val and y_val, or eval_set, not both")
        own = {} if X_val is None else {"valid": (X_val, y_val, sample_weight_val)}
        sets = own or _name_sets(eval_set)
        if self.early_stopping is not None and not sets and self.valid_fraction is None:
            raise SettingError(
                "early_stopping needs valid_fraction, or X_val and y_val in fit, or eval_set"
            )
        table, labels = _check_features(self, X), self._check_labels(y)
        if table.shape[0] != len(labels):
            raise DataError(f"X has {table.shape[0]:,} rows, and y has {len(labels):,}")
        weights, valid = _check_weights("sample_weight", sample_weight, len(labels)), {}
        for name, (X_val, y_val, sample_weight_val) in sets.items():
            valid_table = _check_features(self, X_val, _list_names(table))
            n_valid = valid_table.shape[0]
            valid_weights = _check_weights("sample_weight_val", sample_weight_val, n_valid)
            valid[name] = valid_table, self._check_labels(y_val), valid_weights
        self._columns = _list_names(table)  # The model leaves out any that holds the labels.
        self.model_ = train(
            table,
            labels,
            self._make_settings(self._choose_objective(labels, weights)),
            weight=weights,
            valid=valid or None,
            valid_fraction=self.valid_fraction,
            split=self.split,
            by=by,
            callbacks=(self.callbacks if callbacks is None else callbacks) or (),
            categorical=self.categorical,
            cluster=cluster,
            threads=self.threads,
            device=getattr(self, "device", None),
            quiet=self.quiet,
        )
        return self

    def _check_labels(self, y: Any) -> Array:
        raise NotImplementedError

    def _choose_objective(self, labels: Array, weights: Array | None) -> Any:
        raise NotImplementedError

    def _make_settings(self, objective: Any) -> Settings:
        raise NotImplementedError

    def _list_keywords(self) -> dict[str, Any]:
        """Return the parameters that are settings of the model."""
        names = [declared.name for declared in list_settings(self._settings_class)]
        keywords = {n: getattr(self, n) for n in names if n in self.__dataclass_fields__}
        if (state := self.random_state) is not None:
            if self.seed not in (0, state):
                raise SettingError(f"seed is {self.seed} and random_state is {state}; give one")
            is_seed = isinstance(state, numbers.Integral)
            keywords["seed"] = state if is_seed else check_random_state(state).randint(2**31)
        return keywords

    @property
    def evals_result_(self) -> dict[str, dict[str, list[float]]]:
        """The model's `history`."""
        check_is_fitted(self)
        return self.model_.history

    def _call(self, method: str, X: Any) -> Array:
        """Call one of the model's methods that predict."""
        check_is_fitted(self)
        table = _check_features(self, X, self._list_columns())
        predictions: Array = getattr(self.model_, method)(table, threads=self.threads)
        return predictions

    def _list_columns(self) -> list[str]:
        """Return the names of the columns of `X`. A pickle of 0.1.0 has them in its model only."""
        return list(vars(self).get("_columns", self.model_.features))

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


_Class = TypeVar("_Class", bound=type[Estimator])


def with_parameters(cls: _Class) -> _Class:
    """Make an estimator a dataclass with a field for each setting that it can use, and lacks.

    `dataclass` then writes the `__init__` from which scikit-learn reads the parameters.
    """
    classifies = issubclass(cls, ClassifierMixin)
    skipped = {*cls.__dataclass_fields__, *(() if classifies else ["class_weight", "positive"])}
    for objective in OBJECTIVES.values():
        is_apt = objective.suits_networks or cls._settings_class.family == "trees"
        if objective.classifies != classifies or objective.ranks_queries or not is_apt:
            skipped.update(objective.setting_names)
    for declared in list_settings(cls._settings_class):
        if declared.name not in skipped:
            cls.__annotations__[declared.name] = declared.type
            setattr(cls, declared.name, declared.default)
    dataclass(cls, kw_only=True, repr=False, eq=False)
    return cls


def _name_sets(eval_set: Any) -> dict[str, tuple[Any, ...]]:
    """Return `(X, y, weights)` by name."""
    listed = [eval_set] if isinstance(eval_set, tuple) else eval_set or []
    named = listed if isinstance(listed, dict) else {f"valid_{i}": x for i, x in enumerate(listed)}
    if not all(isinstance(item, tuple | list) and len(item) in (2, 3) for item in named.values()):
        raise SettingError("eval_set must be a list of (X, y) or of (X, y, weights)")
    return {name: (*item, None)[:3] for name, item in named.items()}


def _find_objective(setting: Any) -> type[Objective]:
    """Return the class that the parameter `objective` names. "auto" is a regressor's default."""
    name = "custom" if callable(setting) else str(setting)
    return find_objective(name if name in (*OBJECTIVES, "custom") else "squared_error")


def _check_features(estimator: Any, X: Any, names: Sequence[str] | None = None) -> Any:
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


def _check_weights(name: str, weights: Any, n_rows: int) -> Array | None:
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


def _list_names(table: Any) -> list[str]:
    names = getattr(table, "column_names", getattr(table, "columns", None))
    return list(
        map(matrix_column_name, range(table.shape[1])) if names is None else map(str, names)
    )


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """The labels and the predictions of a classifier, of either model family."""

    def _check_labels(self, y: Any) -> Array:
        labels: Array = column_or_1d(
            check_array(y, dtype=None, ensure_2d=False, estimator=self, input_name="y"), warn=True
        )
        check_classification_targets(labels)
        if labels.dtype.kind not in "biufUO":
            raise DataError(f"classes must be numbers, booleans or text, not {labels.dtype}")
        return labels

    def _choose_objective(self, labels: Array, weights: Array | None) -> Any:
        if self.objective != "auto" and not _find_objective(self.objective).classifies:
            raise SettingError(
                f'a classifier\'s objective is "auto", "binary" or "multiclass", not '
                f"{self.objective!r}"
            )
        self.classes_ = np.unique(labels)
        counted = self.classes_ if weights is None else np.unique(labels[weights != 0])
        if len(counted) == 1:
            raise DataError(f"the rows that count have only one class, {counted.item()!r}")
        usual = "binary" if len(self.classes_) == 2 else "multiclass"
        return usual if self.objective == "auto" else self.objective

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class."""
        positions = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[positions])

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities of shape (rows, classes), in the order of `classes_`."""
        return self._for_all_classes(self._call("predict_proba", X), 0.0)

    def decision_function(self, X: Any) -> Array:
        """Return (rows, classes) scores, or for two classes the log-odds of the second."""
        scores = self._call("predict_raw", X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        scores = self._for_all_classes(scores, -np.inf)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _for_all_classes(self, values: Array, fill: float) -> Array:
        """Add a column of `fill` for each class whose rows all had a weight of 0."""
        ours = [compose_accents(c) if isinstance(c, str) else c for c in self.classes_]
        positions = {label: position for position, label in enumerate(ours)}
        whole = np.full((len(values), len(self.classes_)), fill)
        whole[:, [positions[label] for label in self.model_.classes or ()]] = values
        return whole


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """The labels and the predictions of a regressor, of either model family."""

    def _check_labels(self, y: Any) -> Array:
        labels: Array = check_array(
            y, dtype=np.float64, ensure_2d=False, estimator=self, input_name="y"
        )
        takes_several = self.__sklearn_tags__().target_tags.multi_output
        return labels if takes_several else column_or_1d(labels, warn=True)

    def _choose_objective(self, labels: Array, weights: Array | None) -> Any:
        if _find_objective(self.objective).classifies:
            raise SettingError(f"the objective {self.objective!r} needs a classifier")
        return "squared_error" if self.objective == "auto" else self.objective

    def predict(self, X: Any) -> Array:
        """Return a value for each row, or (rows, outputs) for several labels or quantiles."""
        return self._call("predict", X)

    def __sklearn_tags__(self) -> Any:
        tags, objective = super().__sklearn_tags__(), _find_objective(self.objective)
        tags.target_tags.multi_output = objective.takes_several_labels
        allowed = objective.label_range
        tags.target_tags.positive_only = allowed is not None and allowed.low >= 0
        return tags
