"""Turning a job's validation metrics into the model's `history` and its best round."""

import math
from collections.abc import Callable, Sequence

from ..core.steps import Point, State


def tabulate_history(
    points: Sequence[Point], period: int, name_table: Callable[[str], str]
) -> dict[str, dict[str, list[float]]]:
    """Return by table and metric a value for each round or epoch. One that is not known is NaN."""
    history: dict[str, dict[str, list[float]]] = {}
    for point in points:
        values = history.setdefault(name_table(point.table), {}).setdefault(point.metric, [])
        values += [math.nan] * (point.step // period - 1 - len(values)) + [point.value]
    return history


def find_best_step(state: State) -> int | None:
    """Return the step that early stopping chose, or else the first with the best watched value."""
    known = (point for point in state.history if not math.isnan(point.value))
    watched = [(point.sign * point.value, point.step) for point in known if point.sign]
    return state.progress.best_step or (min(watched)[1] if watched else None)
