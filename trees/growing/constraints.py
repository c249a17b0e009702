"""What each node of a tree may do: the features it may split on, and the bounds of its value."""

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints, Ints2
from ...core.hashing import derive_key, uniforms
from ..backends.base import NodeConstraints
from ..plan import TreePlan
from ..structure import FEATURE, MID_STEP, make_room

_UNCONSTRAINED = NodeConstraints(np.empty((0, 0), np.uint8), np.empty((0, 2)))


def _sample_features(features: Ints, share: float, key: int) -> Ints:
    """Return a random share of the features, and at least one."""
    if share == 1:
        return features
    count = max(1, round(share * len(features)))
    return features[np.sort(uniforms(key, 0, len(features)).argsort(kind="stable")[:count])]


def is_constrained(plan: TreePlan) -> bool:
    """Whether the nodes of one tree may differ in their features or their bounds."""
    is_sampled = min(plan.settings.colsample_level, plan.settings.colsample_node) < 1
    return is_sampled or len(plan.interactions) > 0 or bool(plan.directions.any())


class Constraints:
    """One tree's column samples, interaction constraints and monotone bounds.

    A node's constraints follow from the path to it, so the order of growth does not matter.
    """

    def __init__(self, plan: TreePlan, sources: Ints, key: int) -> None:
        """`sources` is that of the `BinMapper`. The copies of a feature are sampled together."""
        settings, n_features = plan.settings, len(plan.directions)
        self._plan, self._sources, self._key = plan, sources, key
        self._level_share, self._node_share = settings.colsample_level, settings.colsample_node
        self._sampled = _sample_features(np.arange(n_features), settings.colsample, key)
        #: The binned features that the tree may split on.
        self.features = np.flatnonzero(np.bincount(self._sampled, minlength=n_features)[sources])
        self._is_monotone = bool(plan.directions.any())
        is_sampled = self._level_share < 1 or self._node_share < 1
        self._limits_features = is_sampled or len(plan.interactions) > 0
        self._is_unconstrained = not (self._is_monotone or self._limits_features)
        if self._is_unconstrained:
            return
        self._keys = {0: key}
        self._bounds = np.array([[-np.inf, np.inf]])
        #: For each node, the groups of `interactions` that hold every feature above it.
        self._groups: Array = np.ones((1, len(plan.interactions)), bool)

    def inherit(self, parents: Ints, all_lefts: Ints, all_splits: Ints2) -> None:
        """Derive the constraints of the children of nodes that have just been split."""
        if self._is_unconstrained:
            return
        plan, stop = self._plan, len(all_lefts)
        lefts, splits = all_lefts[parents], all_splits[parents]
        features = self._sources[splits[:, FEATURE]]
        if self._node_share < 1:
            for parent, left in zip(parents.tolist(), lefts.tolist(), strict=True):
                for side in range(2):
                    self._keys[left + side] = derive_key(self._keys[parent], "child", side)
        if len(plan.interactions):
            self._groups = make_room(self._groups, stop)
            remaining = self._groups[parents] & plan.interactions.T[features]
            self._groups[lefts] = self._groups[lefts + 1] = remaining
        if self._is_monotone:
            self._bounds = make_room(self._bounds, stop)
            # Each layer of a tree that is boosted by layers has units, and steps, of its own.
            directions = plan.directions[features] * (not plan.settings.layer_by_layer)
            divide_bounds(self._bounds, parents, lefts, directions, splits[:, MID_STEP].view(float))

    def for_pairs(self, pairs: Ints2, all_depths: Ints) -> NodeConstraints:
        """Return the constraints of each pair's node and sibling in turn."""
        if self._is_unconstrained:
            return _UNCONSTRAINED
        nodes = np.maximum(pairs[:, :2].reshape(-1), 0)  # The root stands in for no sibling.
        bounds = self._bounds[nodes] if self._is_monotone else np.empty((0, 2))
        interactions = self._plan.interactions
        limited = nodes if self._limits_features else nodes[:0]
        allowed = np.zeros((len(limited), interactions.shape[1]), np.uint8)
        by_depth: dict[int, Ints] = {}
        for node_allowed, node in zip(allowed, limited.tolist(), strict=True):
            if (depth := int(all_depths[node])) not in by_depth:
                key = derive_key(self._key, "level", depth)
                by_depth[depth] = _sample_features(self._sampled, self._level_share, key)
            features = by_depth[depth]
            if len(interactions):
                features = features[interactions[self._groups[node]].any(axis=0)[features]]
            if self._node_share < 1:
                key = derive_key(self._keys[node], "")
                features = _sample_features(features, self._node_share, key)
            node_allowed[features] = 1
        return NodeConstraints(allowed.take(self._sources, axis=1), bounds)


def divide_bounds(
    bounds: Floats2, parents: Ints, lefts: Ints, directions: Ints, middles: Array
) -> None:
    """Give children their parents' bounds. A monotone split cuts those at its middle."""
    bounds[lefts] = bounds[lefts + 1] = bounds[parents]
    is_bound, is_falling = directions != 0, directions < 0
    bounds[(lefts + is_falling)[is_bound], 1] = middles[is_bound]
    bounds[(lefts + ~is_falling)[is_bound], 0] = middles[is_bound]
