"""The values of a tree's nodes, once its shape is known."""

import numpy as np

from ..core.cpu.jit import Floats, Floats2, Ints, Ints2
from .limits import divide_bounds
from .plan import TreePlan
from .quantize import Scale
from .records import FEATURE
from .shape import Shape
from .vector_splits import solve_steps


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


def average_upwards(shape: Shape, covers: Floats, of_leaves: Floats2) -> Floats2:
    """Return values for all the nodes: for a split, the mean of its leaves' by their covers."""
    sums = shape.sum_upwards(of_leaves * covers[shape.leaves, None])
    values = np.divide(sums, covers[:, None], out=np.zeros_like(sums), where=covers[:, None] > 0)
    values[shape.leaves] = of_leaves
    return values


def make_monotone(shape: Shape, directions: Ints, values: Floats) -> None:
    """Clip values from the root down. The search had the same bounds, but rounded gradients."""
    bounds = np.tile([-np.inf, np.inf], (len(values), 1))
    for level in shape.levels:
        values[level] = np.clip(values[level], *bounds[level].T)
        parents = level[shape.lefts[level] > 0]
        lefts, own = shape.lefts[parents], bounds[parents].T
        middles = 0.5 * np.clip(values[lefts], *own) + 0.5 * np.clip(values[lefts + 1], *own)
        features = shape.records[parents, FEATURE]
        divide_bounds(bounds, parents, lefts, directions[features], np.clip(middles, *own))
