"""Measuring the validation tables after each round or epoch, for the history and to stop early."""

import math
from collections.abc import Callable, Mapping, Sequence

from ..core.cpu.jit import Floats2
from ..core.errors import DataError
from ..core.steps import VALID, Point
from .base import Objective


class Monitor:
    """Measures the validation tables. Early stopping watches the first metric of `VALID`."""

    def __init__(
        self,
        objectives: Mapping[str, Objective],
        *,
        stops_early: bool,
        own_loss: tuple[str, Callable[[Floats2], float]] | None = None,
    ) -> None:
        """`own_loss` names and computes what training minimises, if that is not the objective's."""
        self._objectives, self._stops_early, self._own_loss = objectives, stops_early, own_loss
        self._sign = 0.0

    def measure(self, step: int, read_scores: Callable[[str], Floats2]) -> list[Point]:
        points = []
        for table, objective in self._objectives.items():
            values = objective.track(scores := read_scores(table))
            if table == VALID and self._own_loss:
                own = {self._own_loss[0]: self._own_loss[1](scores)}
                values = values | own if objective.has_asked_metrics else own | values
            points += [Point(step, table, name, value) for name, value in values.items()]
            if table == VALID:
                points[-len(values)] = self._watch(points[-len(values)], objective)
        return points

    def _watch(self, point: Point, objective: Objective) -> Point:
        if self._stops_early and math.isnan(point.value):
            raise DataError(
                f"{point.metric} is undefined on the validation rows, so early stopping cannot "
                "watch it; give rows of every class, or choose another metric"
            )
        is_own = self._own_loss is not None and point.metric == self._own_loss[0]
        self._sign = self._sign or (1.0 if is_own else objective.find_sign(point.metric))
        return point._replace(sign=self._sign)


def find_watched(points: Sequence[Point]) -> float:
    """Return the metric that is watched, with the sign that makes less better."""
    return next(point.sign * point.value for point in points if point.sign)


def name_losses(points: Sequence[Point]) -> dict[str, float]:
    """Return the values as callbacks get them: "auc" for the watched table, and else "may/auc"."""
    return {
        f"{p.table.removeprefix(VALID + ':')}/" * (p.table != VALID) + p.metric: p.value
        for p in points
    }
