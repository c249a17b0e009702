"""The rounds of boosting: from the scores to new trees and their values, and back to the scores."""

from collections.abc import Iterator

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Floats, Floats2
from ..core.hashing import derive_key
from ..objectives.base import Objective
from .backends.base import Backend
from .backends.precision import derive_rounding_key
from .binning.dataset import BinnedDataset
from .growing.grower import TreeGrower
from .leaf_values import (
    MAX_GRADIENT,
    MAX_LEAF_VALUE,
    average_upwards,
    check_divergence,
    find_newton_steps,
    make_monotone,
    read_gains,
    scale_steps,
)
from .plan import TreePlan
from .structure import Tree, TreeStructure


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

    def run(self, rounds: range, *, is_watched: bool) -> Iterator[list[Tree]]:
        """Yield each round's trees. Unless `is_watched`, the scores may run ahead of them."""
        while rounds:
            wanted = rounds[:1] if is_watched else rounds
            done = self._backend.boost_whole(wanted) or [self.boost(rounds[0])]
            yield from done
            rounds = rounds[len(done) :]

    def boost(self, round_index: int) -> list[Tree]:
        """Grow a tree for each output, or one with vector leaves, and add them to the scores."""
        self._round, backend, width = round_index, self._backend, self._plan.tree_width
        peaks, seed = backend.compute_gradients(), self._settings.seed
        check_divergence(peaks.max(), MAX_GRADIENT, self._round)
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
        key = derive_rounding_key(self._settings.seed, self._round, output)
        scale, n_channels = self._backend.quantize_gradients(key)
        structure = self._grower.grow(n_channels)
        covers, values = self._fit_nodes(structure)
        return Tree(number, output, structure, read_gains(structure, scale), covers, values)

    def _grow_by_layers(self, number: int, output: int) -> Tree:
        """Grow a tree on new gradients at each depth. A child adds a step to its parent's value."""
        self._grower.plant_root()
        backend, structure = self._backend, self._grower.structure
        gains, values = np.zeros(1), np.zeros((1, 1))
        for depth in range(self._settings.depth_limit):
            check_divergence(backend.compute_gradients().max(), MAX_GRADIENT, self._round)
            backend.reweight_gradients()
            key = derive_rounding_key(self._settings.seed, self._round, output, depth)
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
            gains[parents] = read_gains(structure, scale)[parents]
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
        peak = scale_steps(self._settings.learning_rate, self._objective.largest_step, steps)
        check_divergence(peak, MAX_LEAF_VALUE, self._round)
        return covers, steps
