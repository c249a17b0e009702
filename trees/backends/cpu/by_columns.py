"""Building histograms from whole columns, so that a wide table's ranks need not send them.

Each rank gets all the rows of the features that it owns, once. It still partitions only its own
rows. For a tree it sends their gradients, and for each node that is built, which of them are in it:
about 15 bytes a row in all. The sums are those of the same integers, so the tree is the same.
"""

import itertools

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import pointer
from ....core.cpu.jit import Array, Ints, Ints2, Out, Shorts2, kernel
from ....core.cpu.spill import current_limit
from ....core.cpu.threads import ThreadPool
from ...binning.bins import N_BINS, BinMapper
from ...binning.dataset import BinnedDataset, SparseBins
from ...plan import TreePlan
from ...structure import make_room
from ..base import HistogramLayout
from .histograms import HistogramBuilder
from .partition import BEGIN, END, Ranges, RowPartition, count_rows

#: Every rank goes through all the rows. With few features, that outweighs the histograms that it
#: saves, unless the rows are few too.
_LEAST_FEATURES_PER_RANK, _FEW_ROWS_PER_FEATURE = 8, 2000
_MESSAGE_BYTES = 8 << 20


def pays_by_columns(plan: TreePlan, dataset: BinnedDataset, exchange: Exchange) -> bool:
    """Whether a tree's rows take under half the bytes of its histograms. All ranks agree."""
    settings, n_bins, size = plan.settings, dataset.bins.n_bins, exchange.size
    n_features = len(n_bins) * settings.colsample
    least = 2 if dataset.n_rows < _FEW_ROWS_PER_FEATURE * n_features else _LEAST_FEATURES_PER_RANK
    if size == 1 or n_features < max(least * size, 2 * _LEAST_FEATURES_PER_RANK):
        return False
    n_built = min(settings.max_leaves or 2 ** (settings.depth_limit - 1), dataset.n_rows // 4)
    row_bytes = 10 + n_built.bit_length()
    is_smaller = 2 * row_bytes * dataset.n_rows < 8 * n_built * settings.colsample * n_bins.sum()
    is_sparse = exchange.max(np.array([isinstance(dataset.shards["train"].columns, SparseBins)]))
    return bool(is_smaller and not is_sparse[0] and not current_limit())


class ColumnBuilder:
    """A `HistogramBuilder` of this rank's features, over the rows of all ranks.

    Those lie end to end in whole chunks, so all ranks' partitions must have one size of chunk.
    """

    def __init__(
        self, rows: RowPartition, bins: BinMapper, exchange: Exchange, pool: ThreadPool
    ) -> None:
        self._own_rows, self._n_bins, self._exchange = rows, bins.n_bins, exchange
        n_chunks = np.concatenate(exchange.all_gather(np.array([len(rows.order)])))
        self._first_chunks = np.concatenate([[0], np.cumsum(n_chunks)]).tolist()
        # A feature costs its rows, and also its bins.
        costs = bins.n_bins + N_BINS
        layout = HistogramLayout.make(np.arange(len(costs)), costs, exchange.size, False)
        self._cuts = layout.rank_bounds
        owned = [np.arange(*cut) for cut in itertools.pairwise(self._cuts)]
        sent = [np.append(ids, bins.high_rows[ids][bins.high_rows[ids] > 0]) for ids in owned]
        own_columns = np.asarray(rows.columns)
        n_rows = self._first_chunks[-1] * rows.chunk_rows
        columns = np.zeros((len(sent[exchange.rank]), n_rows), np.uint8)
        step = max(1, _MESSAGE_BYTES // (int(n_chunks.max()) * rows.chunk_rows))
        for at in range(0, max(map(len, sent)), step):
            parts = exchange.all_to_all([own_columns[ids[at : at + step]] for ids in sent])
            self._join(parts, columns[at : at + step])
        has_two_bytes = bins.high_rows[owned[exchange.rank]] > 0
        high_rows = has_two_bytes * (len(has_two_bytes) - 1 + np.cumsum(has_two_bytes))
        self._rows = RowPartition(columns, high_rows, pool, rows.chunk_rows)
        self._builder = HistogramBuilder(self._rows, None, pool)
        self._gradients = np.empty((0, n_rows), np.int64)
        self._message = np.empty(0, np.uint16)

    def set_layout(self, layout: HistogramLayout) -> HistogramLayout:
        """Return the layout in which each feature's owner is the rank that has its column."""
        rank, features = self._exchange.rank, layout.features
        bounds, spans = features.searchsorted(self._cuts), layout.spans.copy()
        own, first = slice(bounds[rank], bounds[rank + 1]), self._cuts[rank]
        self._own = HistogramLayout.make(
            features[own] - first, self._n_bins[first:], 1, layout.counts_rows
        )
        spans[own] = self._own.spans
        if len(self._own.features):
            self._builder.set_layout(self._own)
        return layout._replace(rank_bounds=bounds, spans=spans)

    def share_gradients(self, gradients: Ints2) -> Ints2:
        """Return the (channels, rows) quantized gradients of all ranks."""
        if len(self._gradients) != len(gradients):
            self._gradients = np.zeros((len(gradients), self._gradients.shape[1]), np.int64)
        self._join(self._exchange.all_gather(gradients), self._gradients)
        return self._gradients

    def build(self, gradients: Ints2, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        """`Backend.build_histograms`, for the gradients of all ranks."""
        own, rows = self._own_rows, self._rows
        self._message = make_room(self._message, len(own.order) * (own.chunk_rows + len(nodes)))
        size = _pack_rows(own.order, own.ranges, nodes, self._message[None])
        rows.ranges = make_room(rows.ranges, len(nodes))
        for rank, message in enumerate(self._exchange.all_gather(self._message[:size])):
            first, stop = self._first_chunks[rank : rank + 2]
            _unpack_rows(message[None], len(nodes), first, stop, rows.order, rows.ranges)
        if not len(self._own.features):
            return [np.empty((first_slots[-1], 0), np.int64)]
        return self._builder.build(gradients, np.arange(len(nodes)), first_slots)

    def _join(self, parts: list[Array], out: Array) -> None:
        """Put each rank's part, whose last axis is its rows, where its chunks begin."""
        for chunk, part in zip(self._first_chunks, parts, strict=False):
            start = chunk * self._own_rows.chunk_rows
            out[:, start : start + part.shape[1]] = part


@kernel
def _pack_rows(order: Shorts2, ranges: Ranges, nodes: Ints, message: Out[Shorts2]) -> int:
    """For each chunk and node, write the number of its rows and then those. Return the length."""
    size = 0
    for chunk in range(len(order)):
        for node in nodes:
            count, out = count_rows(ranges, node, chunk), pointer(message, size + 1)
            rows = pointer(order[chunk], ranges[node, BEGIN, chunk])
            for i in range(count):
                out[i] = rows[i]
            message[0, size], size = count, size + 1 + count
    return size


@kernel
def _unpack_rows(
    message: Shorts2, n_nodes: int, first: int, stop: int, order: Out[Shorts2], ranges: Out[Ranges]
) -> None:
    """Undo `_pack_rows` into the chunks `first` to `stop`. The nodes are numbered from 0."""
    at = 0
    for chunk in range(first, stop):
        end = 0
        for node in range(n_nodes):
            count, rows = int(np.int64(message[0, at])), pointer(message, at + 1)
            out = pointer(order[chunk], end)
            for i in range(count):
                out[i] = rows[i]
            ranges[node, BEGIN, chunk], ranges[node, END, chunk] = end, end + count
            end, at = end + count, at + 1 + count
