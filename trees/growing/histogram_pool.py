"""Which slots of the backend's cache hold the histograms of the nodes that may yet be split."""

import functools

import numpy as np

from ...core.cpu.jit import Bytes2, Ints, Ints2, Ints3, Out, kernel
from ..backends.base import BUILT, CACHED, MAX_PACKED_ROWS, PARENT, SIBLING, Backend

#: The columns of a pair. The last says whether its histograms are cached, for its children's sake.
NODE, SIBLING_NODE, PARENT_NODE, IS_CACHED = range(4)


@functools.cache
def list_channels(n_channels: int, counts_rows: bool) -> Bytes2:
    """Return which channels a node has, if its rows are few and if they are many.

    The last is for row counts. A packed histogram lacks channel 1.
    """
    has_channel = np.ones((2, max(2, n_channels) + 1), np.uint8)
    has_channel[:, -1], has_channel[0, 1] = counts_rows, n_channels > 1
    return has_channel


class HistogramPool:
    """Hands out slots, alike on all ranks. The histograms themselves stay in the backend."""

    def __init__(self, backend: Backend, least_rows: int) -> None:
        """A node that is built from fewer than `least_rows` rows is not cached."""
        self._backend, self._least_rows, self.n_slots = backend, least_rows, 0

    def reset(self, n_channels: int, counts_rows: bool, n_nodes: int) -> None:
        """Free all slots, for histograms of quantized gradients with that many channels."""
        self._free, self.n_free = np.arange(self.n_slots)[::-1].copy(), self.n_slots
        self._has_channel = list_channels(n_channels, counts_rows)
        self.min_channels = int(self._has_channel[0].sum())
        #: (nodes, channels): the slot of each, or -1.
        self.node_slots = np.full((n_nodes, self._has_channel.shape[1]), -1)

    def assign(self, pairs: Ints2, n_rows: Ints2) -> tuple[Ints, Ints3]:
        """Return `first_slots` for `Backend.build_histograms`, and `slots` for `find_splits`."""
        n_pairs, n_channels = len(pairs), self._has_channel.shape[1]
        if (lacking := n_pairs * n_channels - self.n_free) > 0:
            added = np.arange(self.n_slots, self.n_slots + max(lacking, self.n_slots))
            # New slots lie at the bottom of the stack, and take no memory until they are used.
            self._free = np.concatenate([added[::-1], self._free])
            self.n_slots, self.n_free = self.n_slots + len(added), self.n_free + len(added)
            self._backend.reserve_slots(self.n_slots)
        first_slots = np.empty(n_pairs + 1, np.int64)
        slots = np.empty((n_pairs, 4, n_channels), np.int64)
        self.n_free = assign_slots(
            pairs, n_rows, self._has_channel, MAX_PACKED_ROWS, self._least_rows, self.node_slots,
            self._free, self.n_free, first_slots, slots,
        )  # fmt: skip
        return first_slots, slots

    def release(self, nodes: Ints) -> None:
        slots, self.node_slots[nodes] = self.node_slots[nodes], -1
        slots = slots[slots >= 0]
        self._free[self.n_free : self.n_free + len(slots)] = slots
        self.n_free += len(slots)


@kernel
def assign_slots(
    pairs: Ints2,
    n_rows: Ints2,
    has_channel: Bytes2,
    max_packed_rows: int,
    least_rows: int,
    node_slots: Out[Ints2],
    free: Out[Ints],
    n_free: int,
    first_slots: Out[Ints],
    slots: Out[Ints3],
) -> int:
    """Fill the last two arrays, and return `n_free`. The next search still reads what it frees."""
    n_built = 0
    for i in range(len(pairs)):
        first_slots[i] = n_built
        for channel in range(has_channel.shape[1]):
            built, cached = -1, -1
            if has_channel[int(n_rows[i, 0] > max_packed_rows), channel]:
                built, n_built = n_built, n_built + 1
                if pairs[i, IS_CACHED] and n_rows[i, 0] >= least_rows:
                    cached, n_free = free[n_free - 1], n_free - 1
            slots[i, BUILT, channel], slots[i, CACHED, channel] = built, cached
            node_slots[pairs[i, NODE], channel] = cached
    first_slots[len(pairs)] = n_built
    for i in range(len(pairs)):
        parent = pairs[i, PARENT_NODE]
        for channel in range(has_channel.shape[1]):
            slot = node_slots[parent, channel] if parent >= 0 else -1
            sibling_slot = slot if has_channel[int(n_rows[i, 1] > max_packed_rows), channel] else -1
            slots[i, PARENT, channel], slots[i, SIBLING, channel] = slot, sibling_slot
            if slot >= 0:
                node_slots[parent, channel] = -1
                if sibling_slot >= 0 and pairs[i, IS_CACHED]:
                    node_slots[pairs[i, SIBLING_NODE], channel] = sibling_slot
                else:
                    free[n_free], n_free = slot, n_free + 1
    return n_free
