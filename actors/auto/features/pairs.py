"""Proposing sums, differences, products and ratios of two strong columns of numbers."""

import itertools
import math

import numpy as np

from ....core.cpu.jit import Floats
from ....core.cpu.threads import check_cancelled
from .formulas import PAIR_OPS, Evaluator, Formula
from .screening import Residuals, pick_best
from .statistics import Statistics

_MOST_COLUMNS, _MOST_PAIRS = 10, 12
#: A candidate is scored as a step function with this many steps.
_N_STEPS = 32


def propose_pairs(residuals: Residuals) -> list[Formula]:
    """Return the best op of each of the best pairs."""
    numbers, features = dict[Formula, Floats](), residuals.schema.features
    for formula, values in residuals.values.items():
        is_number = formula.op == "column" and not formula.count_categories(features)
        some = values[residuals.scored].copy()
        is_varied = len(np.unique(some[np.isfinite(some)])) > 3
        if is_number and is_varied and len(numbers) < _MOST_COLUMNS:
            numbers[formula] = some
    columns = {int(formula.number): values for formula, values in numbers.items()}
    alone = {formula: _score(values, residuals) for formula, values in numbers.items()}
    spreads = {formula: _measure_spread(values) for formula, values in numbers.items()}
    scores: dict[Formula, float] = {}
    for a, b in itertools.combinations(numbers, 2):
        # Columns of like spread may well share a unit. Others are brought to one spread.
        ratio = spreads[a] / spreads[b]
        factor = 1 if 0.5 < ratio < 2 or not 0 < ratio < math.inf else float(f"{ratio:.3g}")
        compute = Evaluator.on_arrays(columns, Statistics({}).look_up).compute
        pairs = [Formula(op, (a, b), factor if op in "+-" else 1) for op in PAIR_OPS]
        found = {f: _score(compute(f), residuals) - max(alone[a], alone[b], 0.0) for f in pairs}
        scores |= {formula: found[formula] for formula in pick_best(found, 1)}
    return pick_best(scores, _MOST_PAIRS)


def _score(values: Floats, residuals: Residuals) -> float:
    """Return what a step function of the values explains beyond noise."""
    check_cancelled()
    sample = np.sort(values[:: max(1, len(values) // (16 * _N_STEPS))])
    steps = sample[len(sample) * np.arange(1, _N_STEPS) // _N_STEPS].searchsorted(values)
    score = 0.0
    for g, h in zip(residuals.gradients, residuals.hessians, strict=True):
        sums, weights = np.bincount(steps, g), np.bincount(steps, h)
        explained = np.square(sums[weights > 0]) / weights[weights > 0]
        score += explained.sum() / residuals.noise - len(explained)
    return score


def _measure_spread(values: Floats) -> float:
    """Return the width of the middle nine tenths."""
    ordered = np.sort(values[np.isfinite(values)])
    return float(ordered[-1 - len(ordered) // 20]) - float(ordered[len(ordered) // 20]) or 1.0
