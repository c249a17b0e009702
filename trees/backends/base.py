"""The `Backend` protocol, and the small values that cross it.

A *channel* is one int64 sum for each bin. A node's histogram has a channel for each row of the
quantized gradients, and then one of row counts if those are needed. Packed gradients fill two
channels, gradients then hessians, in a node of more than `MAX_PACKED_ROWS` rows. A *slot* is a
buffer's row that holds one channel.

Nodes are searched in *pairs*. The smaller of two children has its histogram built, and its sibling
gets the parent's, less that. A node whose parent's histogram is gone has the sibling -1.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from ...core.cpu.jit import Bytes2, Floats2, Ints, Ints2, Ints3, Out, kernel
from ...objectives.base import Objective
from ..structure import Tree, TreeStructure

#: A packed sum of this many rows cannot overflow.
MAX_PACKED_ROWS = (1 << 16) - 1
#: The middle axis of `slots`, which is (pairs, 4, channels), with -1 for none. BUILT: the node's
#: slot among the new histograms. The others are in the backend's cache. CACHED: where to copy the
#: node's. PARENT: where the parent's is. SIBLING: where the sibling's goes, which is over that.
BUILT, CACHED, PARENT, SIBLING = range(4)


class Scale(NamedTuple):
    """What gradients and hessians are multiplied by. Powers of two, so 1.0 stays exact."""

    gradient: float
    hessian: float


class HistogramLayout(NamedTuple):
    """Where the bins of one tree's features lie in a channel, and which rank owns them."""

    #: The features that the tree may split on, ascending.
    features: Ints
    #: `features[j]` has the bins `offsets[j]` to `offsets[j + 1]` of a channel.
    offsets: Ints
    #: Rank `r` owns `features[rank_bounds[r] : rank_bounds[r + 1]]`.
    rank_bounds: Ints
    #: For each feature: the start and size of its owner's share, and its offset and size there.
    spans: Ints2
    #: Whether a histogram has a channel of row counts.
    counts_rows: bool

    @classmethod
    def make(cls, features: Ints, n_bins: Ints, n_ranks: int, counts_rows: bool) -> Self:
        """Give each rank a run of the features, with about as many bins as the others have."""
        offsets, spans = np.zeros(len(features) + 1, int), np.empty((len(features), 4), int)
        _lay_out(n_bins[features], offsets, rank_bounds := np.zeros(n_ranks + 1, int), spans)
        return cls(features, offsets, rank_bounds, spans, counts_rows)


@kernel
def _lay_out(sizes: Ints, offsets: Out[Ints], rank_bounds: Out[Ints], spans: Out[Ints2]) -> None:
    for j in range(len(sizes)):
        offsets[j + 1] = offsets[j] + sizes[j]
    n_ranks, stop = len(rank_bounds) - 1, 0
    for rank in range(n_ranks):
        # It owns the features whose middles lie in its part of the bins.
        first, end = stop, 2 * offsets[-1] * (rank + 1)
        while stop < len(sizes) and (offsets[stop] + offsets[stop + 1]) * n_ranks < end:
            stop += 1
        rank_bounds[rank + 1] = stop
        for j in range(first, stop):
            spans[j, 0], spans[j, 1] = offsets[first], offsets[stop] - offsets[first]
            spans[j, 2], spans[j, 3] = offsets[j] - offsets[first], sizes[j]


class NodeConstraints(NamedTuple):
    """The constraints of each pair's node and sibling in turn. An array is empty if none apply."""

    #: (nodes, features): 1 if the node may split on the feature.
    allowed: Bytes2
    #: (nodes, 2): the least and the greatest Newton step, in quantized units.
    bounds: Floats2


class Backend(Protocol):
    """Holds one rank's bins, scores, gradients and row indices, and does all the work on them.

    All ranks make the same calls, and every backend gives the same bits. The methods of a round
    stand in the order of their calls. Scores are (outputs, rows), and have a name: that of a
    table, or any other for a copy.
    """

    def write_scores(self, name: str, scores: Floats2) -> None:
        """Set scores from a host array, which the caller gives up."""

    def read_scores(self, name: str) -> Floats2:
        """Return scores as a host array, which is read-only and valid until they next change."""

    def copy_scores(self, source: str, target: str) -> None:
        """Overwrite the scores `target` with the scores `source`."""

    def compute_loss(self, objective: Objective, name: str) -> float:
        """Return the loss of these scores over all ranks."""

    def boost_whole(self, rounds: range) -> list[list[Tree]]:
        """Boost the first few of these rounds, if there is a quicker way than the methods below."""

    def compute_gradients(self) -> Floats2:
        """Differentiate at the training scores. Return the global `Derivatives.peaks`."""

    def sample_rows(self, key: int) -> None:
        """Draw the rows that train this round's trees, by a hash of `key` and each row's id."""

    def reweight_gradients(self) -> None:
        """Divide new gradients by their rows' chances, if the sample was drawn by gradient."""

    def start_tree(self, outputs: slice, layout: HistogramLayout) -> None:
        """Put the sampled rows into the root of a tree that adds to these outputs."""

    def quantize_gradients(self, key: int) -> tuple[Scale, int]:
        """Round the tree's gradients. Return their scale, and their channels: 1 if packed."""

    def grow_whole(self) -> TreeStructure | None:
        """Grow the tree that the next five methods would, if there is a quicker way to."""

    def count_rows(self, pairs: Ints2) -> Ints2:
        """Return (pairs, 2): this rank's rows in the nodes that the first two columns list."""

    def reserve_slots(self, n_slots: int) -> None:
        """Enlarge the cache of histograms to this many slots, and keep what it holds."""

    def build_histograms(self, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        """Sum this rank's rows. Return each owner's share, as (slots, its bins), to be reduced.

        `nodes[i]` gets the slots `first_slots[i]` to `first_slots[i + 1]`. The next call reuses
        the arrays. One that has summed the rows of all ranks returns only its own share. A rank
        with no peers may keep its histograms, and return a share with no bins.
        """

    def find_splits(
        self, built: Ints2, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> Ints2:
        """Return the best split on this rank's features, for each pair's node and sibling in turn.

        `built` is this rank's share of the reduced histograms, and `n_rows` is the global
        `count_rows`. It also updates the cache, as `slots` says.
        """

    def partition_rows(self, nodes: Ints, lefts: Ints, splits: Ints2) -> None:
        """Move the rows of `nodes` to their children. The other arrays are a `TreeStructure`'s."""

    def sum_leaves(self, leaves: Ints) -> tuple[Ints2, Scale]:
        """Return this rank's precise sums for each leaf, gradients first, and their scale."""

    def refit_leaves(self, n_leaves: int) -> Floats2:
        """Return (leaves, outputs): the steps of least loss, for the leaves last summed."""

    def preview_leaves(self, values: Floats2) -> None:
        """Add (leaves, outputs) values to the sampled rows' scores, in place of any earlier try."""

    def add_tree(self, structure: TreeStructure, values: Floats2) -> None:
        """Undo any preview, and add (leaves, outputs) values to the scores of every row."""
