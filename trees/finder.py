"""What the searches for scalar and for vector leaves share."""

import abc
from dataclasses import dataclass

import numpy as np

from ..core.jit import Array, Ints, Ints2
from ..core.threads import ThreadPool
from .binning import Bins
from .histograms import Layout
from .limits import NodeLimits
from .partition import make_room
from .plan import TreePlan
from .quantize import Words
from .records import RECORD_WORDS

#: The places in a search's rules.
L1, L2, LEAST_HESSIAN, LEAST_GAIN, LEAST_ROWS = range(5)
#: The columns of the table of owned features.
POSITION, OFFSET, WIDTH, IS_CATEGORICAL, DIRECTION = range(5)


@dataclass(frozen=True, eq=False)
class Families:
    """Nodes to search. In each family, one child's histogram is built and the other's derived."""

    #: (families, 2): the built node, and its sibling or -1.
    nodes: Ints2
    #: (families, 2): their global row counts.
    n_rows: Ints2
    #: None if there are no siblings.
    parents: Ints | None
    #: Whether the histograms will be needed for the nodes' own children.
    is_kept: Array


class Finder(abc.ABC):
    """Holds this rank's share of the histograms of the nodes that may yet be split."""

    def __init__(self, bins: Bins, plan: TreePlan, rank: int, pool: ThreadPool) -> None:
        self._bins, self._plan, self._rank, self._pool = bins, plan, rank, pool
        self._counts_rows = plan.settings.min_leaf_rows > 1
        self._store = np.empty((0, 0), np.int64)

    def use(self, layout: Layout, words: Words) -> None:
        """Prepare for a tree. All planes become free."""
        first, stop = layout.bounds[self._rank : self._rank + 2]
        features, offsets = layout.features[first:stop], layout.offsets[first : stop + 1]
        kinds = self._bins.is_categorical[features], self._plan.directions[features]
        self._owned = np.stack([features, offsets[:-1] - offsets[0], np.diff(offsets), *kinds], 1)
        if offsets[-1] - offsets[0] > self._store.shape[1]:
            self._store = np.empty((len(self._store), offsets[-1] - offsets[0]), np.int64)
        self._free = list(range(len(self._store)))[::-1]
        #: For each node, its planes in the store. -1 is none.
        self._held = np.full((1, max(3, len(words.values) + 1)), -1)
        # The search works in the integers' own units, so the settings are scaled instead.
        self._words, scale, settings = words, words.scale, self._plan.settings
        rules = (
            settings.l1 * scale.gradient,
            settings.l2 * scale.hessian,
            max(settings.min_child_weight * scale.hessian, 1.0),
            settings.min_split_gain * scale.gradient / scale.hessian * scale.gradient,
            settings.min_leaf_rows,
        )
        self._rules = np.minimum(rules, 1e100)

    @abc.abstractmethod
    def count_planes(self, n_rows: Ints) -> Ints:
        """Return how many planes the histogram of a node of each size has."""

    @abc.abstractmethod
    def search(self, built: Ints2, planes: Ints, families: Families, limits: NodeLimits) -> Ints2:
        """Derive each sibling, and return records for the built node and the sibling in turn.

        Family `i` has the planes `planes[i]` to `planes[i + 1]` of `built`.
        """

    def forget(self, nodes: Ints) -> None:
        self._release(self._held[nodes])
        self._held[nodes] = -1

    def _hold(self, families: Families, kept: Ints2, siblings: Ints2) -> None:
        self._held = make_room(self._held, int(families.nodes.max()) + 1)
        self._held[families.nodes[:, 0]] = kept
        if families.parents is not None:
            self._held[families.parents], self._held[families.nodes[:, 1]] = -1, siblings

    def _allocate(self, is_needed: Array) -> Ints2:
        """Return a free plane where one is needed, and -1 elsewhere."""
        planes, count = np.full(is_needed.shape, -1), int(is_needed.sum())
        if count > len(self._free):
            before = len(self._store)
            self._store = make_room(self._store, before + count - len(self._free))
            self._free[:0] = range(len(self._store) - 1, before - 1, -1)
        planes[is_needed] = [self._free.pop() for _ in range(count)]
        return planes

    def _release(self, planes: Array) -> None:
        self._free += planes[planes >= 0].tolist()

    def _make_records(self, n_families: int, task_features: int) -> Array:
        """Return a record for each node from each group of features that is one task."""
        n_groups = max(1, -(-len(self._owned) // task_features))
        return np.zeros((n_groups, 2 * n_families, RECORD_WORDS), np.int64)
