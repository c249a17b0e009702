"""Proposing crosses: sets of up to three columns, whose rows get a target mean and a count.

Many crosses say the same. So they are chosen by forward selection in weighted least squares: each
that is chosen is taken out of all the others.
"""

import itertools
import math

import numpy as np

from ....core.cpu.jit import Floats2, Ints
from ....core.cpu.threads import check_cancelled
from .encodings import describe_key
from .formulas import Formula
from .screening import Residuals, pick_best
from .statistics import PRIOR_ROWS

#: So many columns are crossed, and so many of the best crosses of two are tried with a third.
_MOST_COLUMNS, _MOST_EXTENDED = 10, 4
_MOST_FEATURES = 24
#: A number can be part of a cross, or one alone, if its values have this many rows on average.
_ROWS_PER_VALUE = 8

_Cross = tuple[Formula, ...]


def propose_crosses(residuals: Residuals) -> list[Formula]:
    """Return the statistics of the best crosses."""
    schema, selection = residuals.schema, _Selection(residuals)
    codes: dict[_Cross, Ints] = {}
    for formula, values in residuals.values.items():
        own = np.unique(values, return_inverse=True)[1]
        is_category = formula.count_categories(schema.features) > 0
        if len(codes) < _MOST_COLUMNS and (is_category or own.max() * _ROWS_PER_VALUE < len(own)):
            codes[formula,] = own
            selection.offer((formula,), own)
            if is_category:  # The model has it already.
                selection.choose((formula,))
    best = singles = list(codes)
    for _ in range(2):
        for parts, extra in itertools.product(best, singles):
            if (cross := tuple(sorted({*parts, *extra}))) not in codes:
                joined = codes[parts] * (codes[extra].max() + 1) + codes[extra]
                codes[cross] = np.unique(joined, return_inverse=True)[1]
                selection.offer(cross, codes[cross])
        best = pick_best({k: x for k, x in selection.score().items() if k[1:]}, _MOST_EXTENDED)
    chosen: list[Formula] = []
    while len(chosen) < _MOST_FEATURES and (top := pick_best(selection.score(), 1)):
        chosen += describe_key(top[0], schema)
        selection.choose(top[0])
    return chosen


class _Selection:
    """Forward selection of crosses, by Gram-Schmidt on their target means.

    Every vector is multiplied by the roots of the hessians, which weighs the least squares.
    """

    def __init__(self, residuals: Residuals) -> None:
        self._residuals, self._roots = residuals, np.sqrt(residuals.hessians) + 1e-150
        self._wanted = residuals.gradients / self._roots
        #: Orthonormal.
        self._known: list[Floats2] = []
        self._offered: dict[_Cross, Floats2] = {}
        self._know(self._roots.copy())
        scores = residuals.scores - residuals.scores.mean(axis=1, keepdims=True)
        self._know(self._subtract_known(self._roots * scores))

    def offer(self, cross: _Cross, codes: Ints) -> None:
        """Add a candidate. A row's mean is that of the other rows with its code."""
        check_cancelled()
        means, rows = [], self._residuals.scored
        for g, h in zip(*self._residuals.base, strict=True):
            others = np.bincount(codes, h)[codes[rows]] - h[rows] + PRIOR_ROWS * h.mean() + 1e-300
            means.append((np.bincount(codes, g)[codes[rows]] - g[rows]) / others)
        self._offered[cross] = self._subtract_known(self._roots * np.stack(means))

    def score(self) -> dict[_Cross, float]:
        """Return what each candidate would explain, in multiples of what noise would."""
        scores = {}
        for cross, means in self._offered.items():
            agreement = max((means * self._wanted).sum(), 0.0)
            size = np.square(means).sum() * self._residuals.noise + 1e-300
            scores[cross] = agreement / size * agreement
        return scores

    def choose(self, cross: _Cross) -> None:
        self._know(self._offered.pop(cross))

    def _know(self, vector: Floats2) -> None:
        self._known.append(unit := vector / (math.sqrt(np.square(vector).sum()) + 1e-300))
        for means in self._offered.values():
            means -= (unit * means).sum() * unit

    def _subtract_known(self, vector: Floats2) -> Floats2:
        for unit in self._known:
            vector -= (unit * vector).sum() * unit
        return vector
