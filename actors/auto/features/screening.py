"""Choosing which of the many crosses and pairs of columns are worth a trial.

Each is judged by how much it explains of the gradients that a partly trained model leaves on its
training rows, since those are what trees are slow to learn. No held-out row has a part in this.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from ....core.cpu.jit import Array, Floats2
from .encodings import MOST_OUTPUTS
from .formulas import STATISTIC_OPS, Formula
from .rows import Rows

_Candidate = TypeVar("_Candidate")
#: So many of the features with the most gain are read.
_MOST_READ = 40
#: Candidates are scored on about this many gradients.
_SCORED_CELLS = 1 << 15
#: The least that a candidate must explain, in multiples of what noise would.
_LEAST_SCORE = 6.0


class Residuals:
    """The gradients that a partly trained model leaves, and the values of its best features."""

    def __init__(
        self, rows: Rows, mask: Array, scores: Floats2, gains: Mapping[Formula, float]
    ) -> None:
        self.schema, objective = rows.schema, rows.make_objective(mask)
        n_outputs, n_rows = min(len(scores), MOST_OUTPUTS), scores.shape[1]
        base = objective.differentiate_constant(objective.base_score())
        #: The gradients and hessians of all the rows at the base scores.
        self.base = base.gradients[:n_outputs].copy(), base.hessians[:n_outputs].copy()
        #: The rows that are scored, which the next three arrays have.
        self.scored = slice(None, None, -(-n_rows * n_outputs // _SCORED_CELLS))
        slopes = objective.differentiate(scores)
        self.scores, self.gradients, self.hessians = (
            array[:n_outputs, self.scored].copy()
            for array in (scores, slopes.gradients, slopes.hessians)
        )
        #: The variance of the gradients, per unit of hessian.
        self.noise = np.square(self.gradients).sum() / (self.hessians.sum() + 1e-300) + 1e-300
        credits = Counter[Formula]()
        for formula, gain in gains.items():  # A statistic's gain is its column's.
            source = formula.inputs[0].inputs[0] if formula.op in STATISTIC_OPS else formula
            credits[source] += gain  # type: ignore[assignment]
        strong = [formula for formula, _ in credits.most_common(_MOST_READ)]
        #: The values of the strongest columns and calendar parts, in falling order of gain.
        self.values = dict(zip(strong, rows.read(strong, mask), strict=True))


def pick_best(scores: Mapping[_Candidate, float], count: int) -> list[_Candidate]:
    """Return the candidates with the best scores, of those that beat noise."""
    passed = [candidate for candidate, score in scores.items() if score > _LEAST_SCORE]
    return sorted(passed, key=lambda candidate: -scores[candidate])[:count]
