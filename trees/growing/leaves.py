"""The values of a tree's nodes, once its structure is known."""

import numpy as np

from ...core.cpu.jit import Floats, Floats2, Ints, Ints2
from ..backends.base import Scale
from ..plan import TreePlan
from ..structure import FEATURE, TreeStructure
from ..vector_leaves import solve_steps
from .constraints import divide_bounds


def find_newton_steps(sums: Ints2, scale: Scale, plan: TreePlan) -> tuple[Floats, Floats2]:
    """Return each node's cover and step. A row of `sums` has gradients and then hessians."""
    settings, width = plan.settings, plan.tree_width
    gradients, hessians = sums[:, :width] / scale.gradient, sums[:, width:] / scale.hessian
    covers = sum(hessians.T[1:width], hessians[:, 0])
    if width > 1:
        return covers, solve_steps(np.hstack([-gradients, hessians]), width, settings.l2)
    shrunk = np.clip(gradients, -settings.l1, settings.l1) - gradients
    weights = hessians + settings.l2
    with np.errstate(over="ignore"):
        return covers, np.divide(shrunk, weights, out=np.zeros_like(weights), where=weights > 0)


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
