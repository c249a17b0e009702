"""Building this rank's histograms on the device, in the layout of `cpu/histograms.py`."""

import itertools

import numpy as np

from ....core.cpu.jit import Ints, Ints2
from ....core.group import Group
from ...binning.bins import N_BINS
from ..base import HistogramLayout
from .device import FULL_GRID, Device, DeviceArray, count_blocks
from .partition import RowPartition
from .source import STRIP

#: A block's rows. Fewer would not pay for emptying its sums, and more could overflow packed ones.
_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 1 << 10, 1 << 15


class HistogramBuilder:
    """Sums the quantized gradients of a partition's rows, by node, feature and bin."""

    def __init__(self, device: Device, rows: RowPartition, group: Group) -> None:
        self._device, self._rows, self._group = device, rows, group
        self._strips: DeviceArray | None = None
        self._outgoing = np.empty(0, np.int64)

    def set_layout(self, layout: HistogramLayout) -> None:
        device, (bins, n_rows, _) = self._device, self._rows.columns
        has_two_bytes = layout.spans[:, 3] > N_BINS
        one_byte, self._two_byte = layout.features[~has_two_bytes], layout.features[has_two_bytes]
        self._spans = device.upload(layout.spans[~has_two_bytes])
        self._two_byte_spans = layout.spans[has_two_bytes]
        self._layout, self._n_strips = layout, -(-len(one_byte) // STRIP)
        self._strips = None  # Their memory serves again.
        self._strips = device.empty((n_rows, self._n_strips, STRIP), np.uint8)
        grid = count_blocks(n_rows), self._n_strips
        device.launch("fill_strips", grid, bins, n_rows, one_byte, len(one_byte), self._strips)

    def build(self, quantized: DeviceArray, nodes: Ints, first_slots: Ints) -> DeviceArray:
        """Return the owners' shares, one after another. With one owner, that is (slots, bins)."""
        device, rows, sizes = self._device, self._rows, self._rows.count(nodes)
        tile_rows = int(sizes.sum()) * self._n_strips // FULL_GRID
        tile_rows = min(max(tile_rows, _LEAST_TILE_ROWS), _MOST_TILE_ROWS)
        tasks, n_tiles = rows.list_tasks(nodes, sizes, tile_rows)
        out = device.zeros((first_slots[-1], self._layout.offsets[-1]), np.int64)
        work = tasks, len(tasks), tile_rows, rows.order, quantized, *quantized.shape, first_slots
        n_channels = len(quantized) + self._layout.counts_rows
        one_byte = self._spans, len(self._spans), self._strips
        device.launch("add_rows", (n_tiles * self._n_strips, n_channels), *work, *one_byte, out)
        if len(self._two_byte):
            bins, _, high_rows = rows.columns
            two_byte = self._two_byte_spans, len(self._two_byte), self._two_byte, bins, high_rows
            device.launch("add_two_byte_rows", (n_tiles, n_channels), *work, *two_byte, out)
        return out

    def download_shares(self, built: DeviceArray) -> list[Ints2]:
        """Return each owner's share of what `build` returned. The next call reuses the arrays."""
        n_slots, n_bins = built.shape
        if len(self._outgoing) < n_slots * n_bins:
            self._outgoing = self._group.allocate(2 * n_slots * n_bins, "int64")
        flat = self._device.download(built, self._outgoing[: n_slots * n_bins])
        cuts = itertools.pairwise(self._layout.offsets[self._layout.rank_bounds].tolist())
        return [flat[a * n_slots : b * n_slots].reshape(n_slots, b - a) for a, b in cuts]
