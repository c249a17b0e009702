"""Bins: the small integers that stand for feature values while trees grow.

Bin 0 holds missing values. Bin `b` above it holds the values in `(edges[b - 2], edges[b - 1]]`.
A category's code is binned like a number, by edges at 0.5, 1.5 and so on. So the rarest categories
share the last bin when there are more of them than bins.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.hashing import derive_key, uniforms
from ..core.intrinsics import pointer
from ..core.jit import Array, Bytes2, Floats, Floats2, Ints, Out, inline, kernel
from ..core.threads import ThreadPool
from ..tables.schema import Feature
from ..tables.shard import Shard
from .settings import BoostedTrees

#: Every bin number fits a byte.
N_BINS = 256
_SAMPLE_ROWS = 1 << 17
#: A wide table gets a smaller sample, down to `_LEAST_SAMPLE_ROWS`, to bound its memory.
_SAMPLE_CELLS = 1 << 24
_LEAST_SAMPLE_ROWS = 1 << 14


@dataclass(frozen=True, eq=False)
class Bins:
    #: (features, 256), ascending, and padded with infinity.
    edges: Floats2
    #: For each feature, the number of its bins, with that for missing values.
    widths: Ints
    is_categorical: Array

    @classmethod
    def from_edges(cls, edges: Sequence[Floats], is_categorical: Array) -> "Bins":
        padded = np.full((len(edges), N_BINS), np.inf)
        for row, own in zip(padded, edges, strict=True):
            row[: len(own)] = own
        return cls(padded, np.array([len(own) + 2 for own in edges], np.int64), is_categorical)

    def assign(self, values: Floats2, start: int, columns: Bytes2) -> None:
        """Write the bins of (features, rows) `values` into `columns`, from row `start` on."""
        _assign_bins(values, self.edges, self.widths, start, columns)


def category_edges(n_levels: int) -> Floats:
    return np.arange(0.5, n_levels - 1, dtype=np.float64)


def fit_bins(
    features: Sequence[Feature],
    shard: Shard,
    rows: range,
    n_rows: int,
    settings: BoostedTrees,
    exchange: Exchange,
    pool: ThreadPool,
) -> Bins:
    """Find the same bins on every rank. This shard has the ids `rows`, of `n_rows` in all."""
    numeric = [feature for feature in features if feature.vocabulary is None]
    n_wanted = max(_LEAST_SAMPLE_ROWS, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(numeric), 1)))
    draws = uniforms(derive_key(settings.seed, "bins"), rows.start, len(rows))
    sampled = draws < n_wanted / n_rows
    sample = np.empty((len(numeric), np.count_nonzero(sampled)))

    def store(start: int, values: Floats2) -> None:
        sample[:, start : start + values.shape[1]] = values

    if numeric:
        shard.stream(numeric, store, sampled)
    # Each rank receives the whole sample of some features, and shares their edges.
    parts = exchange.deal(np.array_split(sample, exchange.size))
    own = np.full((len(parts[0]), N_BINS), np.nan)

    def find(index: int) -> None:
        values = np.concatenate([part[index] for part in parts])
        values.sort()
        values = values[: np.searchsorted(values, np.nan)]
        _find_edges(values, settings.max_bins, np.empty(len(values), np.int64), own[index])

    pool.map(find, range(len(own)))
    found = (row[~np.isnan(row)] for row in np.concatenate(exchange.gather(own)))
    edges = [
        next(found)
        if feature.vocabulary is None
        else category_edges(min(len(feature.vocabulary), settings.max_bins))
        for feature in features
    ]
    return Bins.from_edges(edges, np.array([f.vocabulary is not None for f in features]))


def borrow_bins(own: Bins | None, exchange: Exchange) -> Bins | None:
    """Return the bins that any rank still has from before a recovery."""
    holders = np.flatnonzero(np.concatenate(exchange.gather(np.array([own is not None]))))
    if not len(holders):
        return None
    is_lender = own is not None and exchange.rank == holders[0]
    arrays = vars(own).values() if is_lender else [np.empty(0)] * 3
    return Bins(*(exchange.gather(array)[holders[0]].copy() for array in arrays))


def bin_shard(features: Sequence[Feature], shard: Shard, bins: Bins) -> tuple[Bytes2, Counter[str]]:
    """Return a shard's bins as (features, rows), and its counts of unseen categories."""
    columns = np.empty((len(features), shard.n_rows), np.uint8)
    return columns, shard.stream(features, lambda start, block: bins.assign(block, start, columns))


@inline
def _between(low: float, high: float) -> float:
    """Return an edge that `low` does not exceed and `high` does. Its zero has one sign."""
    middle = low * 0.5 + high * 0.5
    return (middle if low <= middle < high else low) + 0.0


@kernel
def _find_edges(ordered: Floats, max_bins: int, counts: Out[Ints], edges: Out[Floats]) -> None:
    """Cut sorted values into bins of about equal size. `counts` is scratch.

    A value that would overfill a bin counts as exactly one bin, which leaves the other bins to the
    other values. With few enough distinct values, each gets a bin.
    """
    n_distinct = 0
    for i in range(len(ordered)):
        if i == 0 or ordered[i] != ordered[i - 1]:
            counts[n_distinct] = 0
            n_distinct += 1
        counts[n_distinct - 1] += 1
    size, n_heavy = len(ordered) / max_bins, 0
    while n_distinct > max_bins:
        n_found, light_rows = 0, 0
        for j in range(n_distinct):
            n_found += counts[j] > size
            light_rows += 0 if counts[j] > size else counts[j]
        if n_found == n_heavy:
            break
        size, n_heavy = light_rows / (max_bins - n_found), n_found
    # If such values are few, each ends the bin before it early, so that it has its own to itself.
    isolates = 0 < 4 * n_heavy <= max_bins
    heavy_size = size
    if isolates:
        size *= (max_bins - n_heavy) / (max_bins - 2 * n_heavy)
    # A value belongs to the bin in which the middle of its share falls.
    filled, position, last_bin, n_edges = 0.0, 0, 0, 0
    for j in range(n_distinct):
        share = min(counts[j] / size, 1.0) if n_distinct > max_bins else 1.0
        if isolates and counts[j] > heavy_size:
            filled, share = np.ceil(filled), 1.0
        own_bin = min(int(filled + 0.5 * share), max_bins - 1)
        if own_bin > last_bin:
            edges[n_edges] = _between(ordered[position - 1], ordered[position])
            n_edges += 1
        filled, position, last_bin = filled + share, position + counts[j], own_bin


@kernel
def _assign_bins(
    values: Floats2, edges: Floats2, widths: Ints, start: int, columns: Out[Bytes2]
) -> None:
    n_features, n_rows = values.shape
    for feature in range(n_features):
        own = pointer(edges, feature * N_BINS)
        source = pointer(values, feature * n_rows)
        out = pointer(columns, feature * columns.shape[1] + start)
        n_bits = 0
        while (widths[feature] - 2) >> n_bits:
            n_bits += 1
        # Four binary searches at once hide each other's latency. Each comparison is shifted in as
        # a bit: written as a choice between two values, LLVM would make a branch of it.
        for i in range(0, n_rows, 4):
            j, k, m = min(i + 1, n_rows - 1), min(i + 2, n_rows - 1), min(i + 3, n_rows - 1)
            w, x, y, z = source[i], source[j], source[k], source[m]
            a, b, c, d = 0, 0, 0, 0
            for bit in range(n_bits - 1, -1, -1):
                middle = pointer(own, (1 << bit) - 1)
                a |= int(middle[a] < w) << bit
                b |= int(middle[b] < x) << bit
                c |= int(middle[c] < y) << bit
                d |= int(middle[d] < z) << bit
            out[i], out[j], out[k], out[m] = a + (w == w), b + (x == x), c + (y == y), d + (z == z)
