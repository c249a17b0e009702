"""Finding the best split of a feature that has more categories than a byte can number.

Any set of thousands of categories can be made to look good on the rows that chose it. So each
category's mean gradient is first shrunk towards the node's, by empirical Bayes: as far as its few
rows, and the little that the categories differ beyond noise, call for. A gain from such sums is
what the split can be expected to gain on new rows. The categories are then put into 255 buckets by
their shrunk means, and the usual search cuts those as it would a number.
"""

import math
from typing import Annotated, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ....accumulators.exchange import Exchange
from ....core.cpu.intrinsics import Pointer, bits_to_float, float_to_bits, pointer, shared_range
from ....core.cpu.jit import Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from ....core.cpu.threads import ThreadPool
from ....objectives.base import Derivatives
from ...binning.bins import N_BINS, BinMapper
from ...structure import FEATURE, GAIN, LAST_BIN, MASK, count_split_fields, unpack_masks
from ..base import BUILT, CACHED, PARENT, SIBLING, HistogramLayout, NodeConstraints, Scale
from .cuts import BIN_COUNT, FEATURE_ID, N_CUTS, OFFSET, SCREENS
from .splitter import Splitter, list_features, subtract

#: The share of the differences that noise alone would make which is put down to it. Leaves are
#: fitted to the same rows, so what is left of the noise shrinks as training goes on.
_NOISE_SHARE = 0.75
#: The buckets span this many standard deviations of the shrunk means, on each side.
_SPAN = 4.0
#: A block's sum takes at most this many terms of 40 bits, to span all that a float64 can hold.
_BLOCK_ROWS, _MOST_TERMS = 1024, 56

#: One feature's bins in a slot, and the shift and the mask that take a channel's sum from each.
_Channel = tuple[Pointer, int, int]
_Floats3: TypeAlias = Annotated[NDArray[np.float64], "float64", 3]


def measure_noise(
    derivatives: Derivatives, scale: Scale, exchange: Exchange, pool: ThreadPool
) -> Floats:
    """Return the variance of each output's gradients per unit of hessian, in quantized units."""
    n_outputs, n_rows = derivatives.gradients.shape
    terms = np.zeros((2 * n_outputs, -(-n_rows // _BLOCK_ROWS), _MOST_TERMS))
    scratch = np.empty((pool.threads, _BLOCK_ROWS))
    pool.run(_condense, derivatives.gradients, derivatives.hessians, scale.gradient, scratch, terms)
    sums = exchange.sum_floats([part[part != 0] for part in terms])
    return sums[:n_outputs] / np.maximum(sums[n_outputs:] * scale.hessian, 1.0)


@kernel
def _condense(
    thread: int,
    tickets: Out[Ints],
    gradients: Floats2,
    hessians: Floats2,
    scale: float,
    scratch: Out[Floats2],
    terms: Out[_Floats3],
) -> None:
    """For each block of scaled squared gradients, and of hessians, write terms with the same sum.

    A term is the exact sum of the top 40 bits that the block has left.
    """
    n_outputs, n_blocks, rest = len(gradients), terms.shape[1], pointer(scratch[thread], 0)
    for task in shared_range(tickets, len(terms) * n_blocks, 1):
        k, block = task // n_blocks, task % n_blocks
        source = gradients[k] if k < n_outputs else hessians[k - n_outputs]
        values, peak = source[block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS], 0
        for i in range(len(values)):
            rest[i] = (values[i] * scale) * (values[i] * scale) if k < n_outputs else values[i]
            peak = max(peak, float_to_bits(abs(rest[i])))
        for term in range(_MOST_TERMS):
            if not peak:
                break
            # Adding this rounds a value to a whole number of steps, which the last bits count.
            exponent = (peak >> 52) + 13 if peak >> 40 else 1  # The least step leaves nothing.
            shifter_bits = (exponent << 52) + (1 << 51)
            shifter, n_steps, peak = bits_to_float(shifter_bits), 0, 0
            for i in range(len(values)):
                n_steps += float_to_bits(rest[i] + shifter) - shifter_bits
                rest[i] -= (rest[i] + shifter) - shifter
                peak = max(peak, float_to_bits(abs(rest[i])))
            terms[k, block, term] = n_steps * (bits_to_float(shifter_bits + 1) - shifter)


class TwoByteSplitter:
    """Searches the two-byte features that this rank owns. `inner` is a splitter for its buckets."""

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

    def set_scale(self, one_byte: Splitter, noise: Floats) -> None:
        """Take the settings of the splitter of the other features, and `measure_noise`."""
        self._inner.params, self._inner.n_sums = one_byte.params.copy(), one_byte.n_sums
        self._inner.params[N_CUTS] = self._inner.params[SCREENS] = 0
        self._noise = noise

    def improve(
        self,
        one_byte_best: Ints2,
        built: Ints2,
        cache: Ints2,
        slots: Ints3,
        n_rows: Ints2,
        constraints: NodeConstraints,
    ) -> Ints2:
        """Return the nodes' best splits, given those on the other features. Update the cache."""
        best = np.pad(one_byte_best, ((0, 0), (0, self._n_fields - one_byte_best.shape[1])))
        if not len(features := self._features):
            return best
        # Each node's buckets are a histogram of their own, which is not packed.
        n_nodes, n_channels = len(best), slots.shape[2] - int(slots[0, BUILT, -1] < 0)
        reduced = np.zeros((n_nodes * n_channels, len(features) * N_BINS), np.int64)
        buckets = np.empty((n_nodes * len(features), features[:, BIN_COUNT].max()), np.uint8)
        scratch = np.empty((self._pool.threads, buckets.shape[1] + 2 * len(self._noise)))
        present = np.empty((self._pool.threads, buckets.shape[1]), np.int64)
        inputs = built, slots, features, self._noise
        self._pool.run(_fill_buckets, *inputs, cache, scratch, present, buckets, reduced)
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
def _find_channel(histograms: Ints2, slots: Ints, channel: int, offset: int) -> _Channel:
    """Return where one feature's sums of a channel are, whether or not the histogram is packed."""
    if channel > 1 or slots[1] >= 0:
        return pointer(histograms[slots[channel]], offset), 0, -1
    packed = pointer(histograms[slots[0]], offset)
    return (packed, 0, 0xFFFFFFFF) if channel else (packed, 32, -1)


@inline
def _read(channel: _Channel, b: int) -> int:
    return int(channel[0][b] >> channel[1] & channel[2])


@inline
def _list_present(histograms: Ints2, slots: Ints, feature: Ints, marks: Pointer, out: Ints) -> int:
    """List the bins that have a sum in any channel, and return their number. `marks` become 0."""
    n_bins, listed, count = feature[BIN_COUNT], pointer(out, 0), 0
    for b in range(n_bins):
        marks[b] = 0
    for slot in slots:
        sums = pointer(histograms[max(slot, 0)], feature[OFFSET])
        for b in range(n_bins if slot >= 0 else 0):
            marks[b] |= sums[b] != 0
    for b in range(n_bins):
        listed[count] = b
        count, marks[b] = count + int(marks[b] > 0), 0
    return count


@inline
def _fit_prior(
    gradients: _Channel, hessians: _Channel, present: Ints, noise: float, out: Pointer
) -> float:
    """Write an output's mean gradient, and the hessian that shrinks a category's halfway to it.

    Return how much the categories differ beyond noise.
    """
    gradient, hessian, explained, n_present = 0.0, 0.0, 0.0, 0
    for b in present:
        h = float(_read(hessians, b))
        if h > 0.0:
            g = float(_read(gradients, b))
            gradient, hessian, explained = gradient + g, hessian + h, explained + g * g / h
            n_present += 1
    mean = gradient / hessian if hessian > 0.0 else 0.0
    excess = explained - gradient * mean - _NOISE_SHARE * (n_present - 1) * noise
    prior = max(noise * hessian / excess, 1.0)
    out[0], out[1] = mean, prior if excess > 0.0 else np.inf
    return float(excess)


@inline
def _fill_node(
    histograms: Ints2,
    slots: Ints,
    feature: Ints,
    noise: Floats,
    scratch: tuple[Floats, Ints],
    buckets: Pointer,
    reduced: Ints2,
    first: int,
) -> None:
    """Write one node's buckets of one feature, and add their sums to `reduced` from `first` on.

    A category with no rows here gets the bucket 0, and so follows the heavier child.
    """
    n_outputs, offset, chosen, most = len(noise), feature[OFFSET], 0, 0.0
    priors, keys = pointer(scratch[0], 0), pointer(scratch[0], 2 * n_outputs)
    present = scratch[1][: _list_present(histograms, slots, feature, buckets, scratch[1])]
    for k in range(n_outputs):
        gradients = _find_channel(histograms, slots, k, offset)
        hessians = _find_channel(histograms, slots, n_outputs + k, offset)
        excess = _fit_prior(gradients, hessians, present, noise[k], pointer(priors, 2 * k))
        if excess > most:
            chosen, most = k, excess
    if most == 0.0:
        return
    gradients = _find_channel(histograms, slots, chosen, offset)
    hessians = _find_channel(histograms, slots, n_outputs + chosen, offset)
    mean, prior, square, total = priors[2 * chosen], priors[2 * chosen + 1], 0.0, 0.0
    for i, b in enumerate(present):
        h = float(_read(hessians, b))
        key = keys[i] = (_read(gradients, b) - h * mean) / (h + prior)
        square, total = square + h * key * key, total + h
    scale = (N_BINS // 2 - 1) / (_SPAN * math.sqrt(square / total) + 1e-300)
    for i, b in enumerate(present):
        buckets[b] = int(min(max(N_BINS / 2 + 0.5 + keys[i] * scale, 1.0), N_BINS - 1.0))
    for channel in range(len(reduced)):
        sums = _find_channel(histograms, slots, channel, offset)
        out = pointer(reduced[channel], first)
        if channel >= n_outputs:
            for b in present:
                out[buckets[b]] += _read(sums, b)
            continue
        hessians = _find_channel(histograms, slots, n_outputs + channel, offset)
        mean, prior = priors[2 * channel], priors[2 * channel + 1]
        for b in present:
            h = float(_read(hessians, b))
            out[buckets[b]] += int(h * mean + (_read(sums, b) - h * mean) * h / (h + prior))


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
    present: Out[Ints2],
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
            copy = pointer(cache, cached * cache.shape[1] + offset)
            for b in range(n_bins if cached >= 0 else 0):
                copy[b] = source[b]
            sibling = pointer(cache, parent * cache.shape[1] + offset)
            for b in range(n_bins if parent >= 0 and len(noise) > 1 else 0):
                sibling[b] -= source[b]
        if has_parent and len(noise) == 1:
            subtract(built, cache, pair_slots, offset, n_bins)
        for side in range(2 if has_parent else 1):
            node = 2 * index + side
            histograms, row = (cache, SIBLING) if side else (built, BUILT)
            _fill_node(
                histograms, pair_slots[row], features[j], noise, (scratch[thread], present[thread]),
                pointer(buckets[node * len(features) + j], 0),
                reduced[node * n_channels : (node + 1) * n_channels], j * N_BINS,
            )  # fmt: skip
