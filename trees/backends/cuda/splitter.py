"""Finding each node's best split on the device, or on the host where the device has no kernel."""

import numpy as np

from ....core.cpu.jit import Ints2, Ints3
from ....core.cpu.threads import ThreadPool
from ...binning.bins import BinMapper
from ...plan import TreePlan
from ...structure import SPLIT_SIZE
from ..base import HistogramLayout, NodeConstraints
from ..cpu.cuts import BIN_COUNT
from ..cpu.splitter import Splitter
from .device import Device, DeviceArray
from .source import SPLIT


def explain_host_search(plan: TreePlan, bins: BinMapper) -> str | None:
    """Return what keeps the search on the CPU, if anything does."""
    reasons = {
        "vector leaves": plan.tree_width > 1,
        "random_cuts": plan.settings.random_cuts,
        "a column of over 255 categories": len(bins.two_byte_features),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class DeviceSplitter(Splitter):
    """A `Splitter` whose cache and search are on the device."""

    def __init__(
        self, device: Device, bins: BinMapper, plan: TreePlan, rank: int, pool: ThreadPool
    ) -> None:
        super().__init__(bins, plan, rank, pool)
        self._device, self._cache = device, device.empty((0, 0), np.int64)

    def set_layout(self, layout: HistogramLayout) -> None:
        super().set_layout(layout)
        self._features = self._device.upload(self.features)
        if (n_bins := self.features[:, BIN_COUNT].sum()) > self._cache.shape[1]:
            self._cache = self._device.empty((len(self._cache), n_bins), np.int64)

    def reserve_slots(self, n_slots: int) -> None:
        kept = self._cache
        self._cache = self._device.empty((n_slots, kept.shape[1]), np.int64)
        self._device.copy(kept, self._cache)

    def search(
        self, built: DeviceArray, slots: Ints3, n_rows: Ints2, constraints: NodeConstraints
    ) -> DeviceArray:
        """`Backend.find_splits`, whose result stays on the device as a record for each node."""
        device, n_nodes, n_features = self._device, 2 * len(slots), len(self.features)
        if not n_features:
            return device.zeros((n_nodes, SPLIT + SPLIT_SIZE), np.int64)
        splits = device.empty((n_nodes, n_features, SPLIT_SIZE), np.int64)
        histograms = built, built.shape[1], self._cache, self._cache.shape[1], slots
        nodes = n_rows, constraints.allowed, constraints.allowed.shape[1], constraints.bounds
        inputs = *histograms, *nodes, self._features, n_features, self.params
        device.launch("search_pairs", (len(slots) * n_features,), *inputs, splits)
        records = device.empty((n_nodes, SPLIT + SPLIT_SIZE), np.int64)
        device.launch("pick_splits", (n_nodes,), splits, n_features, records)
        return records
