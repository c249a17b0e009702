"""One round of boosting: from the scores to new trees and their values, and back to the scores."""

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats, Floats2, Ints, Ints2, Out, kernel
from ..core.errors import TrainingError
from ..core.hashing import derive_key
from ..objectives.base import Objective
from .backends.base import Backend, Scale
from .binning.dataset import BinnedDataset
from .growing.constraints import divide_bounds
from .growing.grower import TreeGrower
from .plan import TreePlan
from .structure import FEATURE, GAIN, Tree, TreeStructure
from .vector_leaves import solve_steps

#: Beyond these a sum or a squared error would overflow. Only a diverging job gets there.
_MAX_GRADIENT, _MAX_LEAF_VALUE = 1e300, 1e102


class BoostingLoop:
    """Runs boosting rounds on a backend, in step with the other ranks."""

    def __init__(
        self,
        plan: TreePlan,
        dataset: BinnedDataset,
        objective: Objective,
        backend: Backend,
        exchange: Exchange,
    ) -> None:
        self._plan, self._settings, self._objective = plan, plan.settings, objective
        self._backend, self._exchange = backend, exchange
        self._directions = plan.directions[dataset.bins.sources]
        self._is_monotone = bool(plan.directions.any())
        self._grower = TreeGrower(plan, dataset, backend, exchange)

    def boost(self, round_index: int) -> list[Tree]:
        """Grow a tree for each output, or one with vector leaves, and add them to the scores."""
        self._round, backend, width = round_index, self._backend, self._plan.tree_width
        peaks, seed = backend.compute_gradients(), self._settings.seed
        self._check_divergence(peaks.max(), _MAX_GRADIENT)
        backend.sample_rows(derive_key(seed, "subsample", round_index))
        backend.reweight_gradients()
        grow = self._grow_by_layers if self._settings.layer_by_layer else self._grow
        n_outputs, trees = len(peaks), []
        for output in range(0, n_outputs, width):
            key = derive_key(seed, "colsample", round_index, output)
            self._grower.start_tree(slice(output, output + width), key)
            tree = grow((round_index * n_outputs + output) // width, output)
            if self._is_monotone:
                make_monotone(tree.structure, self._directions, tree.values[:, 0])
            np.add(tree.values, 0.0, out=tree.values)  # So that zero has one sign.
            backend.add_tree(tree.structure, tree.values.take(tree.structure.leaves, axis=0))
            trees.append(tree)
        return trees

    def _grow(self, number: int, output: int) -> Tree:
        """Grow a whole tree on the round's gradients."""
        key = derive_key(self._settings.seed, "rounding", self._round, output)
        scale, n_channels = self._backend.quantize_gradients(key)
        structure = self._grower.grow(n_channels)
        covers, values = self._fit_nodes(structure)
        return Tree(number, output, structure, _read_gains(structure, scale), covers, values)

    def _grow_by_layers(self, number: int, output: int) -> Tree:
        """Grow a tree on new gradients at each depth. A child adds a step to its parent's value."""
        self._grower.plant_root()
        backend, structure = self._backend, self._grower.structure
        gains, values = np.zeros(1), np.zeros((1, 1))
        for depth in range(self._settings.depth_limit):
            self._check_divergence(backend.compute_gradients().max(), _MAX_GRADIENT)
            backend.reweight_gradients()
            key = derive_key(self._settings.seed, "rounding", self._round, output, depth)
            scale, n_channels = backend.quantize_gradients(key)
            parents = self._grower.add_layer(n_channels)
            if depth and not len(parents):
                break
            structure = self._grower.structure
            covers, steps = self._fit_nodes(structure)
            if depth:
                steps[: len(values)] = values
                steps[len(values) :] += np.repeat(values[parents], 2, axis=0)
            gains, values = np.pad(gains, (0, len(steps) - len(gains))), steps
            gains[parents] = _read_gains(structure, scale)[parents]
            if not len(parents):
                break
            backend.preview_leaves(values[structure.leaves])
        return Tree(number, output, structure, gains, covers, values)

    def _fit_nodes(self, structure: TreeStructure) -> tuple[Floats, Floats2]:
        """Return each node's cover, and its step times the learning rate."""
        local_sums, scale = self._backend.sum_leaves(structure.leaves)
        sums = structure.sum_upwards(self._exchange.sum(local_sums))
        covers, steps = find_newton_steps(sums, scale, self._plan)
        if self._objective.refits:
            steps = average_upwards(structure, covers, self._backend.refit_leaves(len(local_sums)))
        peak = _scale_steps(self._settings.learning_rate, self._objective.largest_step, steps)
        self._check_divergence(peak, _MAX_LEAF_VALUE)
        return covers, steps

    def _check_divergence(self, peak: float, limit: float) -> None:
        if not peak < limit:
            raise TrainingError(
                f"training diverged in round {self._round + 1}; lower learning_rate or raise l2"
            )


def _read_gains(structure: TreeStructure, scale: Scale) -> Floats:
    """Return each node's gain in the loss's units. The search found it in quantized ones."""
    gains = structure.splits[:, GAIN].view(np.float64) / scale.gradient
    return gains * (scale.hessian / scale.gradient)


def find_newton_steps(sums: Ints2, scale: Scale, plan: TreePlan) -> tuple[Floats, Floats2]:
    """Return each node's cover and step. A row of `sums` has gradients and then hessians."""
    settings, width = plan.settings, plan.tree_width
    if width == 1:
        covers, steps = np.empty(len(sums)), np.empty((len(sums), 1))
        _find_scalar_steps(sums, *scale, settings.l1, settings.l2, covers, steps)
        return covers, steps
    gradients, hessians = sums[:, :width] / scale.gradient, sums[:, width:] / scale.hessian
    covers = sum(hessians.T[1:width], hessians[:, 0])
    steps = solve_steps(np.hstack([-gradients, hessians]), width, settings.l2)
    return covers, np.ascontiguousarray(steps)


@kernel
def _find_scalar_steps(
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
def _scale_steps(rate: float, limit: float, steps: Out[Floats2]) -> float:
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
