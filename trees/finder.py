"""What the searches for scalar and for vector leaves share."""

import abc

import numpy as np

from ..core.cpu.jit import Array, Ints2, Ints3
from ..core.cpu.threads import ThreadPool
from .binning import Bins
from .histograms import BinLayout
from .limits import NodeLimits
from .plan import TreePlan
from .quantize import Words
from .records import RECORD_WORDS

#: The places in a search's rules.
L1, L2, LEAST_HESSIAN, LEAST_GAIN, LEAST_ROWS = range(5)
#: The columns of the table of owned features.
POSITION, OFFSET, WIDTH, IS_CATEGORICAL, DIRECTION = range(5)


class Finder(abc.ABC):
    """Searches the features that this rank owns."""

    def __init__(self, bins: Bins, plan: TreePlan, rank: int, pool: ThreadPool) -> None:
        self._bins, self._plan, self._rank, self._pool = bins, plan, rank, pool
        self._layout: BinLayout | None = None

    def use(self, layout: BinLayout, words: Words) -> None:
        """Prepare for a tree."""
        if layout is not self._layout:
            self._layout, (first, stop) = layout, layout.bounds[self._rank : self._rank + 2]
            features, offsets = layout.features[first:stop], layout.offsets[first : stop + 1]
            kinds = self._bins.is_categorical[features], self._plan.directions[features]
            places = offsets[:-1] - offsets[0], np.diff(offsets)
            self._owned = np.stack([features, *places, *kinds], axis=1)
            self.n_bins = int(offsets[-1] - offsets[0])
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
    def search(
        self, built: Ints2, store: Ints2, places: Ints3, n_rows: Ints2, limits: NodeLimits
    ) -> Ints2:
        """Derive each family's sibling, and return records for its node and its sibling in turn."""

    def _make_records(self, n_families: int, task_features: int) -> Array:
        """Return a record for each node from each group of features that is one task."""
        n_groups = max(1, -(-len(self._owned) // task_features))
        return np.zeros((n_groups, 2 * n_families, RECORD_WORDS), np.int64)
