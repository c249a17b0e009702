"""The Newton step of a leaf that holds a value for each output.

A node's sums are its gradients `G`, then the diagonal of its hessian `H`, and for a full hessian
the entries (1, 0), (2, 0), (2, 1) and so on. Its score is `G . w`, where `(H + l2) w = G`.
"""

import numpy as np

from ..core.cpu.intrinsics import Pointer, pointer
from ..core.cpu.jit import Floats, Floats2, Out, inline, kernel

#: A pivot below this share of its diagonal entry is rounding error: softmax's hessian is singular.
_MIN_PIVOT = 1e-9


def solve_steps(sums: Floats2, n_outputs: int, l2: float) -> Floats2:
    """Return `w` for each row of gradients and hessians."""
    steps = np.empty((len(sums), n_outputs))
    _solve(np.ascontiguousarray(sums), l2, np.empty(sums.shape[1]), steps)
    return steps


@inline
def factorize(sums: Pointer, n_outputs: int, n_sums: int, l2: float, work: Pointer) -> float:
    """Factor `H + l2 = L D L'`, and return the score. `work` gets `inv(L) G`, `inv(D)` and `L`."""
    inverses, lower = pointer(work, n_outputs), pointer(work, 2 * n_outputs)
    score, is_full = 0.0, n_sums > 2 * n_outputs
    for k in range(n_outputs):
        rest, pivot = sums[k], sums[n_outputs + k] + l2
        if is_full:
            row, off_diagonal = pointer(lower, k * (k - 1) // 2), pointer(sums, 2 * n_outputs)
            for j in range(k):
                entry, other = off_diagonal[k * (k - 1) // 2 + j], pointer(lower, j * (j - 1) // 2)
                for m in range(j):
                    entry -= row[m] * other[m]
                row[j] = entry
            for j in range(k):
                ratio = row[j] * inverses[j]
                rest, pivot, row[j] = rest - ratio * work[j], pivot - ratio * row[j], ratio
        is_sound = pivot > _MIN_PIVOT * (sums[n_outputs + k] + l2)
        work[k], inverses[k] = rest, 1.0 / pivot if is_sound else 0.0
        score += rest * rest * inverses[k]
    return score


@kernel
def _solve(sums: Floats2, l2: float, work: Out[Floats], steps: Out[Floats2]) -> None:
    n_outputs, n_sums = steps.shape[1], sums.shape[1]
    for node in range(len(sums)):
        factorize(pointer(sums[node], 0), n_outputs, n_sums, l2, pointer(work, 0))
        for k in range(n_outputs - 1, -1, -1):
            step = work[k] * work[n_outputs + k]
            for j in range(k + 1, n_outputs if n_sums > 2 * n_outputs else 0):
                step -= work[2 * n_outputs + j * (j - 1) // 2 + k] * steps[node, j]
            steps[node, k] = step
