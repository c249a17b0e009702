"""Finding the best split of a feature that has more categories than a byte can number.

Any set of thousands of categories can be made to look good on the rows that chose it. So each
category's mean gradient is first shrunk towards the node's, by empirical Bayes: as far as its few
rows, and the little that the categories differ beyond noise, call for. A gain from such sums is
what the split can be expected to gain on new rows. The categories are then put into 255 buckets by
their shrunk means, and the usual search cuts those as it would a number.
"""

import math

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import Pointer, pointer, shared_range
from ....core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ....core.cpu.threads import ThreadPool
from ....objectives.base import Derivatives
from ...binning.bins import N_BINS, BinMapper
from ...structure import FEATURE, GAIN, LAST_BIN, MASK, count_split_fields, unpack_masks
from ..base import BUILT, CACHED, PARENT, SIBLING, HistogramLayout, NodeConstraints, Scale
from .splitter import (
    BIN_COUNT,
    FEATURE_ID,
    N_CUTS,
    OFFSET,
    SCREENS,
    Splitter,
    list_features,
    subtract,
)

#: The share of the differences that noise alone would make which is put down to it. Leaves are
#: fitted to the same rows, so what is left of the noise shrinks as training goes on.
_NOISE_SHARE = 0.75
#: The buckets span this many standard deviations of the shrunk means, on each side.
_SPAN = 4.0


def measure_noise(derivatives: Derivatives, scale: Scale, exchange: Exchange) -> Floats:
    """Return the variance of each output's gradients per unit of hessian, in quantized units."""
    n_outputs = len(derivatives.gradients)
    squares = np.square(derivatives.gradients * scale.gradient)
    sums = exchange.sum_floats([*squares, *derivatives.hessians[:n_outputs]])
    return sums[:n_outputs] / np.maximum(sums[n_outputs:] * scale.hessian, 1.0)


class WideSplitter:
    """Searches the wide features that this rank owns. `inner` is a splitter for its buckets."""

    def __init__(self, inner: Splitter, bins: BinMapper, rank: int, pool: ThreadPool) -> None:
        self._inner, self._bins, self._rank, self._pool = inner, bins, rank, pool
        self._n_fields = count_split_fields(bins.n_bins)

    def set_layout(self, layout: HistogramLayout) -> None:
        owned = list_features(layout, self._rank, self._bins, np.zeros_like(self._bins.n_bins))
        self._features = owned[owned[:, BIN_COUNT] > N_BINS]
        as_buckets = np.zeros_like(self._features)
        as_buckets[:, FEATURE_ID], as_buckets[:, BIN_COUNT] = self._features[:, FEATURE_ID], N_BINS
        as_buckets[:, OFFSET] = N_BINS * np.arange(len(as_buckets))
        self._inner.features = as_buckets

    def set_scale(self, narrow: Splitter, noise: Floats) -> None:
        """Take the settings of the splitter of the other features, and `measure_noise`."""
        self._inner.params, self._inner.n_sums = narrow.params.copy(), narrow.n_sums
        self._inner.params[N_CUTS] = self._inner.params[SCREENS] = 0
        self._noise = noise

    def improve(
        self,
        narrow_best: Ints2,
        built: Ints2,
        cache: Ints2,
        slots: Ints3,
        n_rows: Ints2,
        constraints: NodeConstraints,
    ) -> Ints2:
        """Return the nodes' best splits, given those on the other features. Update the cache."""
        best = np.pad(narrow_best, ((0, 0), (0, self._n_fields - narrow_best.shape[1])))
        if not len(features := self._features):
            return best
        # Each node's buckets are a histogram of their own, which is not packed.
        n_nodes, n_channels = len(best), slots.shape[2] - int(slots[0, BUILT, -1] < 0)
        reduced = np.zeros((n_nodes * n_channels, len(features) * N_BINS), np.int64)
        buckets = np.empty((n_nodes * len(features), features[:, BIN_COUNT].max()), np.uint8)
        scratch = np.empty((self._pool.threads, buckets.shape[1] + 2 * len(self._noise)))
        inputs = built, slots, features, self._noise
        self._pool.run(_fill_buckets, *inputs, cache, scratch, buckets, reduced)
        own_slots = np.full((n_nodes, *slots.shape[1:]), -1)
        own_slots[:, BUILT, :n_channels] = np.arange(len(reduced)).reshape(n_nodes, -1)
        counts = np.repeat(n_rows.reshape(-1, 1), 2, axis=1)
        limits = NodeConstraints._make(np.repeat(part, 2, axis=0) for part in constraints)
        found = self._inner.find_splits(reduced, own_slots, counts, limits)[::2]

        is_first = (found[:, GAIN] == best[:, GAIN]) & (found[:, FEATURE] < best[:, FEATURE])
        nodes = np.flatnonzero((found[:, GAIN] > best[:, GAIN]) | (is_first & (found[:, GAIN] > 0)))
        best[nodes], best[nodes, :MASK] = 0, found[nodes, :MASK]
        best[nodes, LAST_BIN], masks = 0, best[:, MASK:].view(np.uint8)
        for node, goes_left in zip(nodes.tolist(), unpack_masks(found, nodes), strict=True):
            j = features[:, FEATURE_ID].searchsorted(found[node, FEATURE])
            of_bins = buckets[node * len(features) + j, : features[j, BIN_COUNT]]
            bits = np.packbits(goes_left.take(of_bins), bitorder="little")
            masks[node, : len(bits)] = bits
        return best


@inline
def _read(histograms: Ints2, slots: Ints, channel: int, at: int) -> int:
    """Return one bin's sum in a channel, whether or not the histogram is packed."""
    if channel > 1 or slots[1] >= 0:
        return int(histograms[slots[channel], at])
    packed = histograms[slots[0], at]
    return int(packed & 0xFFFFFFFF if channel else packed >> 32)


@inline
def _fit_prior(
    histograms: Ints2, slots: Ints, feature: Ints, output: int, noise: Floats, out: Pointer
) -> float:
    """Write an output's mean gradient, and the hessian that shrinks a category's halfway to it.

    Return how much the categories differ beyond noise.
    """
    gradient, hessian, explained, n_present = 0.0, 0.0, 0.0, 0
    for at in range(feature[OFFSET], feature[OFFSET] + feature[BIN_COUNT]):
        h = float(_read(histograms, slots, len(noise) + output, at))
        if h > 0.0:
            g = float(_read(histograms, slots, output, at))
            gradient, hessian, explained = gradient + g, hessian + h, explained + g * g / h
            n_present += 1
    mean = gradient / hessian if hessian > 0.0 else 0.0
    excess = explained - gradient * mean - _NOISE_SHARE * (n_present - 1) * noise[output]
    prior = max(noise[output] * hessian / excess, 1.0)
    out[0], out[1] = mean, prior if excess > 0.0 else np.inf
    return float(excess)


@inline
def _fill_node(
    histograms: Ints2,
    slots: Ints,
    feature: Ints,
    noise: Floats,
    scratch: Floats,
    buckets: Pointer,
    reduced: Ints2,
    first: int,
) -> None:
    """Write one node's buckets of one feature, and add their sums to `reduced` from `first` on."""
    n_outputs, offset, n_bins = len(noise), feature[OFFSET], feature[BIN_COUNT]
    priors, keys, chosen, most = pointer(scratch, 0), pointer(scratch, 2 * n_outputs), 0, 0.0
    for k in range(n_outputs):
        excess = _fit_prior(histograms, slots, feature, k, noise, pointer(priors, 2 * k))
        if excess > most:
            chosen, most = k, excess
    if most == 0.0:
        return
    mean, prior, square, total = priors[2 * chosen], priors[2 * chosen + 1], 0.0, 0.0
    for b in range(n_bins):
        h = float(_read(histograms, slots, n_outputs + chosen, offset + b))
        keys[b] = (_read(histograms, slots, chosen, offset + b) - h * mean) / (h + prior)
        square, total = square + h * keys[b] * keys[b], total + h
    scale = (N_BINS // 2 - 1) / (_SPAN * math.sqrt(square / total) + 1e-300)
    for b in range(n_bins):
        buckets[b], size = 0, 0  # One with no rows here follows the heavier child, as 0 does.
        for channel in range(len(reduced)):
            size |= _read(histograms, slots, channel, offset + b)
        if size:
            buckets[b] = int(min(max(N_BINS / 2 + 0.5 + keys[b] * scale, 1.0), N_BINS - 1.0))
        for channel in range(len(reduced) if size else 0):
            value = _read(histograms, slots, channel, offset + b)
            if channel < n_outputs:
                h = float(_read(histograms, slots, n_outputs + channel, offset + b))
                usual = h * priors[2 * channel]
                value = int(usual + (value - usual) * h / (h + priors[2 * channel + 1]))
            reduced[channel, first + buckets[b]] += value


@kernel
def _fill_buckets(
    thread: int,
    tickets: Out[Ints],
    built: Ints2,
    slots: Ints3,
    features: Ints2,
    noise: Floats,
    cache: Out[Ints2],
    scratch: Out[Floats2],
    buckets: Out[Bytes2],
    reduced: Out[Ints2],
) -> None:
    """For each pair and feature: cache, subtract, and fill the buckets of the node and its sibling.

    `buckets` has a row for each node and feature, and `reduced` one for each node and channel.
    """
    n_channels = len(reduced) // (2 * len(slots))
    for task in shared_range(tickets, len(slots) * len(features), 1):
        index, j = task // len(features), task % len(features)
        pair_slots, offset, n_bins = slots[index], features[j, OFFSET], features[j, BIN_COUNT]
        has_parent = pair_slots[PARENT, 0] >= 0
        for channel in range(pair_slots.shape[1]):
            source = pointer(built[max(pair_slots[BUILT, channel], 0)], offset)
            cached, parent = pair_slots[CACHED, channel], pair_slots[PARENT, channel]
            for b in range(n_bins if cached >= 0 else 0):
                cache[cached, offset + b] = source[b]
            for b in range(n_bins if parent >= 0 and len(noise) > 1 else 0):
                cache[parent, offset + b] -= source[b]
        if has_parent and len(noise) == 1:
            subtract(built, cache, pair_slots, offset, n_bins)
        for side in range(2 if has_parent else 1):
            node = 2 * index + side
            histograms, row = (cache, SIBLING) if side else (built, BUILT)
            _fill_node(
                histograms, pair_slots[row], features[j], noise, scratch[thread],
                pointer(buckets[node * len(features) + j], 0),
                reduced[node * n_channels : (node + 1) * n_channels], j * N_BINS,
            )  # fmt: skip
