"""The values of a tree's nodes, from their sums of gradients and hessians."""

import numpy as np

from ..core.cpu.intrinsics import bits_to_float
from ..core.cpu.jit import Floats, Floats2, Ints, Ints2, Out, kernel
from ..core.errors import TrainingError
from .backends.base import Scale
from .growing.constraints import divide_bounds
from .plan import TreePlan
from .structure import FEATURE, GAIN, TreeStructure
from .vector_leaves import solve_steps

#: Beyond these a sum or a squared error would overflow. Only a diverging job gets there.
MAX_GRADIENT, MAX_LEAF_VALUE = 1e300, 1e102


def check_divergence(peak: float, limit: float, round_index: int) -> None:
    if not peak < limit:
        raise TrainingError(
            f"training diverged in round {round_index + 1}; lower learning_rate or raise l2"
        )


def read_gains(structure: TreeStructure, scale: Scale) -> Floats:
    """Return each node's gain in the loss's units. The search found it in quantized ones."""
    scale_gains(structure.splits, *scale, gains := np.empty(len(structure.splits)))
    return gains


@kernel
def scale_gains(
    splits: Ints2, gradient_scale: float, hessian_scale: float, gains: Out[Floats]
) -> None:
    for node in range(len(gains)):
        gain = bits_to_float(splits[node, GAIN])
        gains[node] = gain / gradient_scale * (hessian_scale / gradient_scale)


def find_newton_steps(sums: Ints2, scale: Scale, plan: TreePlan) -> tuple[Floats, Floats2]:
    """Return each node's cover and step. A row of `sums` has gradients and then hessians."""
    settings, width = plan.settings, plan.tree_width
    if width == 1:
        covers, steps = np.empty(len(sums)), np.empty((len(sums), 1))
        find_scalar_steps(sums, *scale, settings.l1, settings.l2, covers, steps)
        return covers, steps
    gradients, hessians = sums[:, :width] / scale.gradient, sums[:, width:] / scale.hessian
    covers = sum(hessians.T[1:width], hessians[:, 0])
    steps = solve_steps(np.hstack([-gradients, hessians]), width, settings.l2)
    return covers, np.ascontiguousarray(steps)


@kernel
def find_scalar_steps(
    sums: Ints2,
    gradient_scale: float,
    hessian_scale: float,
    l1: float,
    l2: float,
    covers: Out[Floats],
    steps: Out[Floats2],
) -> None:
    for node in range(len(sums)):
        gradient, covers[node] = sums[node, 0] / gradient_scale, sums[node, 1] / hessian_scale
        shrunk, weight = min(max(gradient, -l1), l1) - gradient, covers[node] + l2
        steps[node, 0] = shrunk / weight if weight > 0 else 0.0


@kernel
def scale_steps(rate: float, limit: float, steps: Out[Floats2]) -> float:
    """Clip the steps and multiply them by the rate. Return the largest size, or infinity."""
    peak = 0.0
    for node in range(len(steps)):
        for k in range(steps.shape[1]):
            peak = np.inf if np.isnan(steps[node, k]) else peak
            steps[node, k] = rate * min(max(steps[node, k], -limit), limit)
            peak = max(peak, abs(steps[node, k]))
    return peak


def average_upwards(structure: TreeStructure, covers: Floats, leaf_values: Floats2) -> Floats2:
    """Return values for all the nodes: for a split, the mean of its leaves' by their covers."""
    sums = structure.sum_upwards(leaf_values * covers[structure.leaves, None])
    values = np.divide(sums, covers[:, None], out=np.zeros_like(sums), where=covers[:, None] > 0)
    values[structure.leaves] = leaf_values
    return values


def make_monotone(structure: TreeStructure, directions: Ints, values: Floats) -> None:
    """Clip values to monotone bounds, in place. The search kept them only for rounded gradients."""
    bounds = np.tile([-np.inf, np.inf], (len(values), 1))
    for layer in structure.layers:
        values[layer] = np.clip(values[layer], bounds[layer, 0], bounds[layer, 1])
        parents = layer[structure.lefts[layer] > 0]
        lefts, (low, high) = structure.lefts[parents], bounds[parents].T
        left, right = np.clip(values[lefts], low, high), np.clip(values[lefts + 1], low, high)
        middles = np.clip(0.5 * left + 0.5 * right, low, high)
        features = structure.splits[parents, FEATURE]
        divide_bounds(bounds, parents, lefts, directions[features], middles)
