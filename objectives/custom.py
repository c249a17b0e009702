"""A loss that the user wrote in graph ops. Autodiff gives its gradient and its hessian."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import graph
from ..core.cpu.jit import Array, Floats, Floats2, Ints3
from ..core.errors import GraphError, SettingError, TrainingError
from ..graph import Symbol
from ..graph.ir.code_hash import hash_custom_ops
from ..graph.ir.scopes import fresh_name_scope
from .base import LossInputs, Objective, XGBoostObjective, copy_weighted
from .metrics.of_values import VALUE_METRICS

_INPUTS = "label", "score"


@dataclass(frozen=True, eq=False)
class TracedLoss:
    """The graph that a function of `(label, score)` made. It can be called as that can."""

    name: str
    symbol: Symbol

    kind = "custom"

    @classmethod
    def trace(cls, function: Callable[..., Any]) -> "TracedLoss":
        """Call a user's function on symbols, and check the graph that it returns."""
        if isinstance(function, TracedLoss):
            return function
        name = getattr(function, "__name__", type(function).__name__)
        with fresh_name_scope():
            try:
                symbol = function(*(graph.variable(role, dtype="float64") for role in _INPUTS))
            except (TypeError, AttributeError, ValueError) as error:
                raise SettingError(
                    f"the objective {name} failed on the symbols (label, score); it must be "
                    "written in stampflow.graph ops, or return gradients and hessians for NumPy "
                    f"arrays: {error}"
                ) from error
        if not isinstance(symbol, Symbol) or len(symbol) != 1:
            raise SettingError(
                f"the objective {name} must return one symbol, a loss for each row, not "
                f"{symbol!r:.100}; its gradient and hessian are derived"
            )
        if sorted(inputs := symbol.list_inputs()) != list(_INPUTS):
            raise SettingError(
                f"the objective {name} must depend on label and score alone, not on {inputs}"
            )
        return cls(name, symbol)

    @classmethod
    def restore(cls, stored: dict[str, str]) -> "TracedLoss":
        return cls(stored["name"], graph.from_json(stored["graph"]))

    def store(self) -> dict[str, str]:
        return {"name": self.name, "graph": self.symbol.to_json()}

    def identify(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.symbol.to_json().encode()).hexdigest()
        return {"the loss": {"hash": digest}, **hash_custom_ops(self.symbol.heads)}

    def check(self, n_labels: int) -> None:
        """Refuse a loss in which rows meet: it would depend on how they are sharded."""
        shape = (7, n_labels) if n_labels > 1 else (7,)
        label, score = np.geomspace(0.1, 0.9, 14 * n_labels).reshape(2, *shape)

        def run(rows: slice) -> Array:
            arrays = {"label": label[rows], "score": score[rows]}
            try:
                return self.symbol.simple_bind("null", backend="numpy", **arrays).forward()[0]
            except GraphError as error:
                raise SettingError(f"the objective {self.name} cannot run: {error}") from error

        with np.errstate(all="ignore"):
            whole, part = run(slice(7)), run(slice(2, 5))
        is_shaped = whole.shape in (shape, (7,)) and whole.dtype == np.float64 and len(part) == 3
        if not is_shaped or not np.allclose(whole[2:5], part, equal_nan=True):
            raise SettingError(
                f"the objective {self.name} must give each row a float64 loss that depends on that "
                "row alone; leave out any sum or mean over the rows"
            )

    def __call__(self, label: Symbol, score: Symbol) -> Symbol:
        return self.symbol.substitute(label=label, score=score)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedLoss) and self.store() == other.store()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<the loss {self.name}>"


class Custom(Objective):
    """The objective whose loss is the `TracedLoss` in the settings."""

    name = "custom"
    xgboost = XGBoostObjective("reg:squarederror")  # As XGBoost too saves a custom loss.
    loss_name = "loss"
    takes_several_labels = True
    predicts_labels = False
    metrics = VALUE_METRICS

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        traced, labels = self._settings.objective, self._rows.labels
        assert isinstance(traced, TracedLoss)
        self._name, self._symbol = traced.name, traced.symbol
        self._labels = labels[0] if len(labels) == 1 else np.ascontiguousarray(labels.T)
        self._scores = np.zeros_like(self._labels)
        self._executors: dict[bool, graph.Executor] = {}
        are_classes = np.isin(labels, (-1, 0, 1)).all()
        self.has_outliers = bool(self._exchange.max(np.array([not are_classes]))[0])

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> Symbol:
        traced = inputs.settings.objective
        assert isinstance(traced, TracedLoss)
        return traced(graph.cast(inputs.labels, "float64"), graph.cast(inputs.scores, "float64"))

    def base_score(self) -> Floats:
        """Search from 0 or from the mean label, since the loss may be undefined at 0."""
        labels = self._rows.labels
        starts = np.zeros(len(labels)), self._weighted.mean_by_output(labels)
        losses = [self.loss(np.zeros_like(labels) + start[:, None]) for start in starts]
        return self._optimize_constant(starts[int(np.argmin(np.nan_to_num(losses, nan=np.inf)))])

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        raw = [np.empty_like(scores)] * 2
        if self._rows.n_rows:
            raw = [np.ascontiguousarray(np.atleast_2d(a.T)) for a in self._run(True, scores)]
        lowest = raw[1].min(axis=1, initial=np.inf)
        for k in np.flatnonzero(self._exchange.max(-lowest) >= 0).tolist():
            raw = [array.copy() for array in raw]
            self._replace_flat(raw[0][k], raw[1][k], scores[k] - self._rows.labels[k], k)
        self._pool.run(copy_weighted, raw[0], raw[1], self._weights, gradients, hessians, peaks)
        if not np.isfinite(peaks.view(np.float64)).all():
            k, row = np.argwhere(~np.isfinite(gradients) | ~np.isfinite(hessians))[0]
            raise TrainingError(
                f"the objective {self._name} has the gradient {gradients[k, row]} and the hessian "
                f"{hessians[k, row]} at label {self._rows.labels[k, row]}, score {scores[k, row]}"
            )

    def _replace_flat(
        self, gradients: Floats, hessians: Floats, errors: Floats, output: int
    ) -> None:
        """Give a row at which the loss is flat or concave the mean hessian of the other rows.

        If most are flat, nothing says how far to step. The gradients are then scaled to fit the
        errors, so that the labels' unit does not matter. Rows that have reached a tied
        label take no part in that.
        """
        is_convex, is_flat = hessians > 0, hessians == 0
        terms: list[Array] = [hessians[is_convex], 1.0 * is_convex, 2.0 * is_flat - 1.0]
        total, count, majority = self._exchange.sum_floats(terms)
        hessians[hessians <= 0] = total / count if count else 1.0
        if majority <= 0:
            return
        # A mean would follow outliers, and a median would vanish once half the rows fit.
        width = self._find_kink_widths()[output]
        is_apart = np.where(np.abs(errors) >= width, 0, -1)
        along = self._weighted.quantile_by_group(gradients * errors, is_apart, 1, 0.9)[0]
        squares = self._weighted.mean(lambda rows: gradients[rows] ** 2)
        if width:
            squares = self._weighted.mean_by_group(gradients**2, is_apart, 1)[0]
            gradients *= np.abs(errors) / (np.abs(errors) + width)
        if 0 < along < np.inf and 0 < squares < np.inf:
            gradients *= along / squares
            hessians[:] = 1.0

    def _compute_loss(self, scores: Floats2) -> float:
        losses = np.empty(0)
        if self._rows.n_rows:
            first, *others = np.atleast_2d(self._run(False, scores)[0].T)
            losses = np.asarray(sum(others, first))
        return self._weighted.mean(lambda rows: losses[rows])

    def _run(self, differentiates: bool, scores: Floats2) -> list[Array]:
        if differentiates not in self._executors:
            symbol = self._differentiate() if differentiates else self._symbol
            arrays = {"label": self._labels, "score": self._scores}
            arguments = {name: arrays[name] for name in symbol.list_arguments()}
            executor = symbol.bind(arguments, grad_req="null", threads=self._pool.threads)
            self._executors[differentiates] = executor
        self._scores.T[...] = scores if len(scores) > 1 else scores[0]
        return self._executors[differentiates].forward()

    def _differentiate(self) -> Symbol:
        """Return the gradient, and the hessian's diagonal by a backward pass for each output."""
        gradient, n_outputs = graph.grad(self._symbol, "score"), len(self._rows.labels)
        if "score" not in gradient.list_inputs():
            return graph.group(gradient, gradient * 0.0)
        if n_outputs == 1:
            return graph.group(gradient, graph.grad(gradient, "score"))
        picks = [graph.constant(row, dtype="float64") for row in np.eye(n_outputs)]
        first, *others = (graph.grad(gradient * pick, "score") * pick for pick in picks)
        return graph.group(gradient, sum(others, first))
