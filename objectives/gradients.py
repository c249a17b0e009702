"""A loss that the user gave as a NumPy function of its gradients and hessians."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.cpu.jit import Array, Floats, Floats2, Ints3
from ..core.errors import SettingError, TrainingError
from ..core.settings import name_function, restore_function
from .base import Objective, XGBoostObjective, copy_weighted
from .metrics.of_values import VALUE_METRICS

_START_ITERATIONS = 20


@dataclass(frozen=True)
class GradientFunction:
    """A function of `(labels, scores)` that returns `(gradients, hessians)`."""

    function: Callable[[Array, Array], Any]

    kind = "gradients"

    @classmethod
    def recognize(cls, function: Callable[..., Any]) -> "GradientFunction | None":
        """Return it wrapped, if it gives a pair of arrays for a few rows of one label or two."""
        for n_labels in (1, 2):
            try:
                gradients, hessians = function(*_make_rows(n_labels))
                np.add(gradients, hessians, dtype=np.float64)
            except Exception:  # It is then taken for a function of symbols.
                continue
            return cls(function)
        return None

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "GradientFunction":
        return cls(restore_function(stored["gradients"]))

    def store(self) -> dict[str, Any]:
        return {"gradients": self.function}

    def identify(self) -> dict[str, Any]:
        from ..graph.ir.code_hash import hash_code

        return {"the code of the objective": {"hash": hash_code(self.function)}}

    def check(self, n_labels: int) -> None:
        """Refuse a function in which rows meet: it would depend on how they are sharded."""
        labels, scores = _make_rows(n_labels)
        whole, part = self(labels, scores), self(labels[2:5], scores[2:5])
        if not np.allclose(whole[:, 2:5], part, equal_nan=True):
            raise SettingError(
                f"the objective {self} must give each row a gradient and a hessian that depend on "
                "that row alone; leave out any sum, mean or count over the rows"
            )

    def __call__(self, labels: Array, scores: Array) -> Array:
        """Return the gradients, stacked on the hessians."""
        try:
            with np.errstate(all="ignore"):
                pair = self.function(labels.copy(), scores.copy())
            return np.array([np.broadcast_to(part, scores.shape) for part in pair], np.float64)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise SettingError(
                f"the objective {self} must return gradients and hessians of the shape "
                f"{scores.shape}, for any rows that it is given: {error}"
            ) from error

    def __repr__(self) -> str:
        return name_function(self.function)


def _make_rows(n_labels: int) -> tuple[Array, Array]:
    shape = (7, n_labels) if n_labels > 1 else (7,)
    labels, scores = np.arange(7.0 * n_labels) % 2, np.geomspace(0.1, 0.9, 7 * n_labels)
    return labels.reshape(shape), scores.reshape(shape)


class Gradients(Objective):
    """The objective of a `GradientFunction`. Its loss is unknown, so it shows the scores' RMSE."""

    name = "gradients"
    xgboost = XGBoostObjective("reg:squarederror")  # As XGBoost too saves a custom loss.
    loss_name = "rmse"
    knows_loss = suits_networks = predicts_labels = False
    takes_several_labels = has_outliers = True
    metrics = VALUE_METRICS

    def base_score(self) -> Floats:
        """Take Newton's steps from 0, for as long as each brings the mean gradient nearer to 0."""
        best = scores = np.zeros(len(self._rows.labels))
        least = np.full(len(scores), np.inf)
        for _ in range(_START_ITERATIONS):
            slopes = self._call(self._add_offsets(scores[:, None].repeat(self._rows.n_rows, 1)))
            gradients, hessians = map(self._weighted.mean_by_output, slopes)
            if not (is_nearer := (np.abs(gradients) < least) & (hessians > 0)).any():
                break
            best, least = np.where(is_nearer, scores, best), np.where(is_nearer, abs(gradients), 0)
            scores = best - np.where(is_nearer, gradients, 0) / np.where(is_nearer, hessians, 1)
        return best

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        raw = self._call(scores)
        if (is_bad := ~np.isfinite(raw).all(axis=0) | (raw[1] < 0)).any():
            k, row = np.argwhere(is_bad)[0]
            raise TrainingError(
                f"the objective {self._settings.objective} has the gradient {raw[0, k, row]} and "
                f"the hessian {raw[1, k, row]} at label {self._rows.labels[k, row]}, score "
                f"{scores[k, row]}; both must be finite, and a hessian 0 or more"
            )
        self._pool.run(copy_weighted, raw[0], raw[1], self._weights, gradients, hessians, peaks)

    def _compute_loss(self, scores: Floats2) -> float:
        return self.metrics["rmse"].compute(self._predict(scores))

    def _call(self, scores: Floats2) -> Array:
        """Return (2, outputs, rows)."""
        function, labels = self._settings.objective, self._rows.labels
        assert isinstance(function, GradientFunction)
        if not scores.size:
            return np.empty((2, *scores.shape))
        if len(scores) == 1:
            return function(labels[0], scores[0])[:, None]
        return function(labels.T, scores.T).transpose(0, 2, 1).copy()
