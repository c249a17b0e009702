"""What the searches for splits share, whether leaves hold one value or a vector."""

import abc

import numpy as np

from ....core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits
from ....core.cpu.jit import Ints, Ints2, Ints3, inline
from ....core.cpu.threads import ThreadPool
from ...binning.bins import N_BINS, BinMapper
from ...plan import TreePlan
from ...structure import FEATURE, GAIN, LAST_BIN, MASK, SPLIT_SIZE, best_splits
from ..base import HistogramLayout, NodeConstraints
from .quantize import QuantizedGradients

#: The entries of a search's `params`, which are settings in quantized units.
L1, L2, MIN_HESSIAN, MIN_GAIN, MIN_ROWS = range(5)
#: The columns of a search's `features`, which has a row for each that this rank owns.
FEATURE_ID, OFFSET, BIN_COUNT, IS_CATEGORICAL, DIRECTION = range(5)
#: A gain below this share of the node's score is rounding error.
_NOISE = 2.0**-40
#: A category is ordered as if it had this many more rows with a gradient of 0. That keeps
#: rare ones away from the ends of the order, where they would be cut off and overfitted.
PRIOR_ROWS = 50.0


class Splitter(abc.ABC):
    """Searches the features that this rank owns, and caches their histograms for subtraction."""

    #: The features that one thread searches at a time.
    _task_features: int

    def __init__(self, bins: BinMapper, plan: TreePlan, rank: int, pool: ThreadPool) -> None:
        self._bins, self._plan, self._rank, self._pool = bins, plan, rank, pool
        #: (slots, this rank's bins).
        self.cache = np.empty((0, 0), np.int64)

    def set_layout(self, layout: HistogramLayout) -> None:
        first, stop = layout.rank_bounds[self._rank : self._rank + 2]
        ids, offsets = layout.features[first:stop], layout.offsets[first : stop + 1]
        is_categorical, directions = self._bins.is_categorical[ids], self._plan.directions[ids]
        columns = ids, offsets[:-1] - offsets[0], np.diff(offsets), is_categorical, directions
        self._features = np.stack(columns, axis=1)
        self._n_groups = max(1, -(-len(ids) // self._task_features))
        if (n_bins := offsets[-1] - offsets[0]) > self.cache.shape[1]:
            self.cache = np.empty((len(self.cache), n_bins), np.int64)

    def set_gradients(self, quantized: QuantizedGradients) -> None:
        """Scale the settings to the units of these gradients, in which the search works."""
        self._n_sums, scale, settings = len(quantized.values), quantized.scale, self._plan.settings
        params = (
            settings.l1 * scale.gradient,
            settings.l2 * scale.hessian,
            max(settings.min_child_weight * scale.hessian, 1.0),
            settings.min_split_gain * scale.gradient / scale.hessian * scale.gradient,
            settings.min_leaf_rows,
        )
        self._params = np.minimum(params, 1e100)

    def find_splits(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> Ints2:
        """`Backend.find_splits`."""
        splits = np.zeros((self._n_groups, 2 * len(slots), SPLIT_SIZE), np.int64)
        self._run_kernel(built, slots, n_rows, constraints, splits)
        return best_splits(splits)

    @abc.abstractmethod
    def _run_kernel(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints, splits: Ints3
    ) -> None:
        """Update the cache, and write each node's best split within each group of features."""


@inline
def update_gain(gain: float, node_score: float, min_gain: float, split: Ints) -> bool:
    """If `gain` is large enough and beats that of `split`, write it there and return True."""
    if gain > max(min_gain, abs(node_score) * _NOISE, bits_to_float(split[GAIN])):
        split[GAIN] = float_to_bits(gain)
        return True
    return False


@inline
def write_threshold(feature: int, last: int, missing_left: bool, split: Ints) -> None:
    """Make `split` send a numeric feature's bins up to `last` to the left."""
    split[FEATURE], split[LAST_BIN] = feature, last
    for word in range(N_BINS // 64):
        n_bits = min(max(last + 1 - 64 * word, 0), 64)
        split[MASK + word] = -1 if n_bits == 64 else ~(-1 << n_bits)
    if not missing_left:
        split[MASK] &= ~1


@inline
def write_categories(
    feature: int, bins: Pointer, n_present: int, last: int, is_left_heavier: bool, split: Ints
) -> None:
    """Make `split` send `bins[: last + 1]` left. Absent categories follow the heavier child."""
    split[FEATURE], split[LAST_BIN] = feature, 0
    for word in range(N_BINS // 64):
        split[MASK + word] = -1 if is_left_heavier else 0
    for i in range(n_present):
        if (i <= last) != is_left_heavier:
            split[MASK + (bins[i] >> 6)] ^= 1 << (bins[i] & 63)


@inline
def insert_category(
    key: float, category: int, n_present: int, keys: Pointer, bins: Pointer
) -> None:
    """Insert a category into the first `n_present` of `bins`, which are sorted by `keys`."""
    at = n_present
    while at and keys[at - 1] > key:
        keys[at], bins[at] = keys[at - 1], bins[at - 1]
        at -= 1
    keys[at], bins[at] = key, category
