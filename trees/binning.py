"""Bins: the small integers that stand for feature values while trees grow.

Bin 0 holds missing values. Bin `b` above it holds the values in `(edges[b - 2], edges[b - 1]]`.
A category's level is binned like a number, by edges at 0.5, 1.5 and so on.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import pointer
from ..core.cpu.jit import Array, Bytes, Bytes2, Floats, Floats2, Ints, Out, inline, kernel
from ..core.cpu.threads import ThreadPool
from ..core.hashing import derive_key, uniforms
from ..tables.schema.schema import Feature
from ..tables.shards.shard import Shard
from .settings import BoostedTrees

#: Every bin number fits a byte.
N_BINS = 256
_SAMPLE_ROWS = 1 << 17
#: A wide table gets a smaller sample, down to `_LEAST_SAMPLE_ROWS`, to bound its memory.
_SAMPLE_CELLS = 1 << 24
_LEAST_SAMPLE_ROWS = 1 << 14
_CELLS = 1024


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

    def assign(
        self, values: Floats2, start: int, columns: Bytes2, picks: Ints | None = None
    ) -> None:
        """Write the bins of (features, rows) `values` into `columns`, from row `start` on.

        `picks` has the row of `values` for each feature, if that has others too.
        """
        picks = np.arange(len(self.widths)) if picks is None else picks
        _assign_bins(values, picks, self.edges, *self._grids, start, columns)

    @functools.cached_property
    def _grids(self) -> tuple[Floats2, Bytes2]:
        """Equal cells over each feature's edges, so that a search can start near its end."""
        grids = np.empty((len(self.edges), 3)), np.empty((len(self.edges), _CELLS), np.uint8)
        _lay_grids(self.edges, self.widths, *grids)
        return grids

    def assign_entries(self, features: Array, values: Floats) -> Bytes:
        found = np.empty(len(values), np.uint8)
        _assign_entries(np.asarray(features, np.int64), values, self.edges, found)
        return found

    def find_zero_bins(self) -> Bytes:
        return self.assign_entries(np.arange(len(self.widths)), np.zeros(len(self.widths)))


def category_edges(n_levels: int) -> Floats:
    return np.arange(0.5, n_levels - 1, dtype=np.float64)


def fit_bins(
    features: Sequence[Feature],
    levels: Ints,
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
    values, sizes = _read_sample(numeric, shard, sampled)
    # Each rank receives the whole sample of some features, and shares their edges.
    shares = np.array_split(sizes, exchange.size)
    cuts = np.cumsum([share.sum() for share in shares[:-1]], dtype=int)
    parts = [
        np.split(part, np.cumsum(share))
        for part, share in zip(
            exchange.all_to_all(np.split(values, cuts)), exchange.all_to_all(shares), strict=True
        )
    ]
    n_sampled = int(exchange.sum(np.array([sampled.sum()]))[0])
    own = np.full((len(shares[exchange.rank]), N_BINS), np.nan)

    def find(index: int) -> None:
        listed = [part[index] for part in parts]
        values = np.concatenate([*listed, np.zeros(n_sampled - sum(map(len, listed)))])
        values.sort()
        values = values[: np.searchsorted(values, np.nan)]
        _find_edges(values, settings.max_bins, np.empty(len(values), np.int64), own[index])

    pool.map(find, range(len(own)))
    found = (row[~np.isnan(row)] for row in np.concatenate(exchange.gather(own)))
    edges = [category_edges(n_levels) if n_levels else next(found) for n_levels in levels]
    return Bins.from_edges(edges, levels > 0)


def _read_sample(features: Sequence[Feature], shard: Shard, sampled: Array) -> tuple[Floats, Ints]:
    """Return the values, feature by feature, and how many each has. Zeros may be left out."""
    if features and shard.is_sparse(features):
        batches = shard.stream_sparse(features, lambda _, rows: rows, sampled)
        columns = np.concatenate([rows.columns for rows in batches])
        values = np.concatenate([rows.values for rows in batches])
        return values[np.argsort(columns)], np.bincount(columns, minlength=len(features))
    sample = np.empty((len(features), np.count_nonzero(sampled)))

    def store(start: int, values: Floats2) -> None:
        sample[:, start : start + values.shape[1]] = values

    if features:
        shard.stream(features, store, sampled)
    return sample.reshape(-1), np.full(len(features), sample.shape[1])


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


@inline
def _find_cell(x: float, low: float, scale: float) -> int:
    """It never falls as `x` rises, so rounding cannot put a value on the wrong side of an edge."""
    place = (x - low) * scale
    place = place if place > 0.0 else 0.0
    return int(place if place < _CELLS - 1.0 else _CELLS - 1.0)


@kernel
def _lay_grids(edges: Floats2, widths: Ints, grids: Out[Floats2], firsts: Out[Bytes2]) -> None:
    """Write each grid's start, scale and steps of search, and each cell's first edge."""
    for feature in range(len(edges)):
        own, n_edges = edges[feature], widths[feature] - 2
        low, passed, n_steps = own[0], 0, 0
        scale = _CELLS / (own[max(n_edges - 1, 0)] - low)
        for cell in range(_CELLS):
            first = firsts[feature, cell] = passed
            while passed < n_edges and _find_cell(own[passed], low, scale) <= cell:
                passed += 1
            while (passed - first) >> n_steps:
                n_steps += 1
        for cell in range(_CELLS):  # A search must not run off the feature's edges.
            firsts[feature, cell] = min(firsts[feature, cell], N_BINS - (1 << n_steps))
        grids[feature, 0], grids[feature, 1], grids[feature, 2] = low, scale, n_steps


@kernel
def _assign_bins(
    values: Floats2,
    picks: Ints,
    edges: Floats2,
    grids: Floats2,
    firsts: Bytes2,
    start: int,
    columns: Out[Bytes2],
) -> None:
    n_rows = values.shape[1]
    for feature in range(len(picks)):
        own, first = pointer(edges[feature], 0), pointer(firsts[feature], 0)
        source, out = pointer(values[picks[feature]], 0), pointer(columns[feature], start)
        low, scale, n_steps = grids[feature, 0], grids[feature, 1], int(grids[feature, 2])
        # Four binary searches at once hide each other's latency. Each comparison is shifted in as
        # a bit: written as a choice between two values, LLVM would make a branch of it.
        for i in range(0, n_rows, 4):
            j, k, m = min(i + 1, n_rows - 1), min(i + 2, n_rows - 1), min(i + 3, n_rows - 1)
            w, x, y, z = source[i], source[j], source[k], source[m]
            a, b = int(first[_find_cell(w, low, scale)]), int(first[_find_cell(x, low, scale)])
            c, d = int(first[_find_cell(y, low, scale)]), int(first[_find_cell(z, low, scale)])
            for bit in range(n_steps - 1, -1, -1):
                middle = pointer(own, (1 << bit) - 1)
                a += int(middle[a] < w) << bit
                b += int(middle[b] < x) << bit
                c += int(middle[c] < y) << bit
                d += int(middle[d] < z) << bit
            out[i], out[j], out[k], out[m] = a + (w == w), b + (x == x), c + (y == y), d + (z == z)


@kernel
def _assign_entries(features: Ints, values: Floats, edges: Floats2, found: Out[Bytes]) -> None:
    for i in range(len(values)):
        own, below = pointer(edges, features[i] * N_BINS), 0
        for bit in range(7, -1, -1):
            below |= int(own[below + (1 << bit) - 1] < values[i]) << bit
        found[i] = below + (values[i] == values[i])
