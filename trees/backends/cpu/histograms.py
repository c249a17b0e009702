"""Building this rank's histograms for a set of nodes: most of the work of training.

Each rank owns a run of the features, and its share of all the slots is contiguous, ready to send:

    | rank 0: slot 0, slot 1, ... | rank 1: slot 0, slot 1, ... |
"""

import itertools
import math

import numpy as np

from ....core.cpu.jit import Array, Bytes, Ints, Ints2
from ....core.cpu.spill import current_limit, read_ahead
from ....core.cpu.threads import ThreadPool
from ....core.group import Group
from ....core.tensors import allocate
from ...binning.bins import N_BINS
from ...binning.dataset import SparseBins
from ...binning.strips import STRIP, Strips
from ..base import HistogramLayout
from .bundles import BYTE, Bundler, list_unbundled
from .dense_histograms import BATCH_ROWS, add_dense_rows, add_two_byte_rows, fill_strips
from .histogram_tasks import plan_tasks
from .partition import MAX_CHUNK_ROWS, RowPartition
from .sparse_histograms import add_sparse_rows

#: Under a limit of memory, the rows are gone through in pages of this part of it.
_PAGES_IN_LIMIT = 20


class HistogramBuilder:
    """Sums the quantized gradients of a partition's rows, by node, feature and bin."""

    def __init__(self, rows: RowPartition, group: Group | None, pool: ThreadPool) -> None:
        """`group` is that to which the histograms are sent, if they are."""
        self._rows, self._pool = rows, pool
        self._allocate = group.allocate if group else lambda size, dtype: allocate((size,), dtype)
        self._out, self._strips = np.empty(0, np.int64), Strips(0, 0)
        self._row_lists = np.zeros((pool.threads, MAX_CHUNK_ROWS + BATCH_ROWS), np.int64)
        #: A task ends with a pass over all the bins, which would outweigh fewer rows than these.
        self._least_rows = 0
        if isinstance(rows.columns, SparseBins):
            self._least_rows = rows.columns.rows_per_histogram
            self._sums = np.zeros((pool.threads, rows.columns.offsets[-1]), np.int64)
        else:
            # The last run is for one feature of a bundle.
            self._sums = allocate((pool.threads, (STRIP + 1) * N_BINS), "int64")
            self._gathered = np.empty((pool.threads, MAX_CHUNK_ROWS), np.int64)
        if isinstance(rows.columns, np.ndarray):
            self._bundler = Bundler(rows.columns)
        #: Runs of chunks. All the nodes go through one before the next, so each is read only once.
        self._pages, self._spare = [range(len(rows.order))], 2
        if (limit := current_limit()) and len(rows.order):
            bins, self._spare = rows.columns, 1
            n_bytes = bins.cells.nbytes if isinstance(bins, SparseBins) else math.prod(bins.shape)
            n_bytes += 8 * bins.shape[1]
            step = max(1, limit.n_bytes // _PAGES_IN_LIMIT * len(rows.order) // n_bytes)
            self._pages = [self._pages[0][at : at + step] for at in self._pages[0][::step]]

    def set_layout(self, layout: HistogramLayout) -> None:
        spans, has_two_bytes = layout.spans, layout.spans[:, 3] > N_BINS
        self._spans, self._two_byte_spans = spans[~has_two_bytes], spans[has_two_bytes]
        one_byte, self._two_byte = layout.features[~has_two_bytes], layout.features[has_two_bytes]
        self._layout, self._cuts = layout, layout.offsets[layout.rank_bounds].tolist()
        width = len(one_byte)
        if isinstance(columns := self._rows.columns, Strips):
            self._spans, self._strips = list_unbundled(one_byte, self._spans), columns
            width = int(one_byte[-1]) + 1
        elif isinstance(columns, np.ndarray):
            self._spans = self._bundler.arrange(one_byte, self._spans)
            width = int(self._spans[-1, BYTE]) + 1 if width else 0
            if self._strips.shape != (width, columns.shape[1]):
                self._strips = Strips(width, columns.shape[1])
            self._pool.run(fill_strips, columns, self._spans, width, self._strips.data)
        self.n_strips = -(-width // STRIP)

    def list_buffers(self) -> tuple[Bytes, Ints2, Ints2, Ints2, Ints2]:
        """Return the strips, the spans, and the scratch that `add_dense_rows` takes."""
        return self._strips.data, self._spans, self._gathered, self._row_lists, self._sums

    def build(self, gradients: Ints2, nodes: Ints, first_slots: Ints) -> list[Ints2]:
        """`Backend.build_histograms`, for (channels, rows) quantized gradients."""
        n_slots, cuts, rows, layout = int(first_slots[-1]), self._cuts, self._rows, self._layout
        pool = self._pool
        if len(self._out) < n_slots * cuts[-1]:
            self._out = np.empty(0, np.int64)  # Free it first.
            self._out = self._allocate(self._spare * n_slots * cuts[-1], "int64")
        locks = np.zeros((n_slots, self.n_strips), np.int64)
        work = gradients, layout.counts_rows, rows.order, rows.ranges, nodes, first_slots
        buffers = self._spans, self._row_lists, self._sums, locks, self._out
        self._pages.reverse()  # The last ones may still be in memory.
        for page in read_ahead(self._pages, self._list_page):
            tasks = np.empty((len(nodes) * (len(page) + 1), 4), np.int64)
            limits = page.start, page.stop, pool.threads, self._least_rows
            n_tasks = plan_tasks(rows.ranges, nodes, *limits, tasks)
            planned = *work, tasks[:n_tasks], *buffers
            if isinstance(bins := rows.columns, SparseBins):
                entries = bins.row_starts, bins.cells, bins.offsets, bins.zero_bins
                pool.run(add_sparse_rows, *entries, layout.features, *planned)
            else:
                pool.run(add_dense_rows, self._strips.data, self._gathered, *planned)
        if len(self._two_byte):
            columns = rows.columns, rows.high_rows, self._two_byte, self._two_byte_spans
            pool.run(add_two_byte_rows, *columns, *work, self._out)
        return [
            self._out[start * n_slots : stop * n_slots].reshape(n_slots, stop - start)
            for start, stop in itertools.pairwise(cuts)
        ]

    def _list_page(self, page: range) -> list[Array]:
        """Return the bins of a page's rows."""
        bins, n_rows = self._rows.columns, self._rows.columns.shape[1]
        start, stop = (min(at * self._rows.chunk_rows, n_rows) for at in (page.start, page.stop))
        if isinstance(bins, SparseBins):
            return [bins.cells[bins.row_starts[start] : bins.row_starts[stop]]]
        return [strip[start:stop] for strip in self._strips.list_strips()]
