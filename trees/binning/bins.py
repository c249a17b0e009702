"""Bins: the small integers that stand for feature values while trees grow.

Bin 0 holds missing values. Bin `b` above it holds the values in `(edges[b - 2], edges[b - 1]]`.
A category's level is binned like a number, by edges at 0.5, 1.5 and so on. A feature with more
levels than a byte can number has *two bytes*: the high ones take one more row of the columns.

A number with more bins than that is binned as several *copies*, among which its edges are dealt
like cards. Each of its cuts is then a cut of one copy, so the code that grows and applies trees
need not know: it takes each copy for a feature. `BinMapper.sources` leads back to the table's.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.intrinsics import pointer, stack_array
from ...core.cpu.jit import Array, Bytes, Bytes2, Floats, Floats2, Ints, Out, inline, kernel
from ...core.cpu.threads import ThreadPool
from ...core.hashing import derive_key, uniforms
from ...tables.schema.schema import Feature
from ...tables.shards.shard import Shard
from ...tables.shards.sparse import SparseRows
from ..settings import BoostedTrees

#: The most bins of a feature that has one byte.
N_BINS = 256
_SAMPLE_ROWS = 1 << 17
#: A wide table gets a smaller sample, down to `_MIN_SAMPLE_ROWS`, to bound its memory.
_SAMPLE_CELLS = 1 << 24
_MIN_SAMPLE_ROWS = 1 << 14
_GRID_CELLS = 1024
#: The values whose searches go in step.
_RUN_VALUES = 512


@dataclass(frozen=True, eq=False)
class BinMapper:
    """The edges of every feature's bins, which map values to bins."""

    #: (features, 256), ascending, and padded with infinity.
    edges: Floats2
    #: For each feature, the number of its bins, including the one for missing values.
    n_bins: Ints
    is_categorical: Array
    #: For each feature, the one of the table that it is a copy of. They ascend.
    sources: Ints

    @classmethod
    def from_edges(cls, edges: Mapping[int, Floats], is_categorical: Array) -> "BinMapper":
        """Bin those of a table's features that have `edges`. `is_categorical` is of them all."""
        sources, dealt = [], []
        for source, whole in edges.items():
            n_copies = 1 if is_categorical[source] else count_copies(len(whole))
            sources += [source] * n_copies
            dealt += [whole[copy::n_copies] for copy in range(n_copies)]
        padded = np.full((len(dealt), N_BINS), np.inf)
        for row, feature_edges in zip(padded, dealt, strict=True):
            row[: min(len(feature_edges), N_BINS - 2)] = feature_edges[: N_BINS - 2]
        n_bins = np.array([len(feature_edges) + 2 for feature_edges in dealt], np.int64)
        return cls(padded, n_bins, is_categorical[sources], np.array(sources, np.int64))

    @functools.cached_property
    def first_copies(self) -> Ints:
        """Where the copies of each of the table's features start, up to the last that has any."""
        return np.searchsorted(self.sources, np.arange(self.sources[-1] + 1))

    @functools.cached_property
    def two_byte_features(self) -> Ints:
        return np.flatnonzero(self.n_bins > N_BINS)

    @functools.cached_property
    def high_rows(self) -> Ints:
        """For each two-byte feature the row of the columns that has its high bytes, and else 0."""
        rows = np.zeros_like(self.n_bins)
        rows[self.two_byte_features] = len(rows) + np.arange(len(self.two_byte_features))
        return rows

    def allocate(self, n_rows: int) -> Bytes2:
        """Return columns for `transform` to fill."""
        return np.empty((len(self.n_bins) + len(self.two_byte_features), n_rows), np.uint8)

    def transform(self, values: Floats2, start: int, columns: Bytes2) -> None:
        """Write the bins of a table's (features, rows) `values` into `columns`, from `start` on."""
        _bin_columns(values, self.sources, self.edges, *self._grids, start, columns)
        if len(self.two_byte_features):
            _bin_two_byte_columns(values, self.sources, self.two_byte_features, start, columns)

    def bin_block(self, values: Floats2, start: int, columns: Bytes2, marks: Bytes) -> None:
        """`transform`, and mark each row with a value that float32 would put in another bin."""
        self.transform(values, start, columns)
        _mark_unstable(values, self.sources, self.edges, start, columns, marks)

    @functools.cached_property
    def _grids(self) -> tuple[Floats2, Bytes2]:
        """Equal cells over each feature's edges, so that a search can start near its result."""
        grids = np.empty((len(self.edges), 3))
        firsts = np.empty((len(self.edges), _GRID_CELLS), np.uint8)
        _fill_grids(self.edges, self.n_bins, grids, firsts)
        return grids, firsts

    def copy_entries(self, rows: SparseRows) -> SparseRows:
        """Return a table's rows with each entry once for each copy of its feature, if any."""
        if np.array_equal(self.sources, np.arange(rows.columns.max(initial=self.sources[-1]) + 1)):
            return rows
        firsts = self.first_copies.take(rows.columns, mode="clip")
        counts = np.append(np.bincount(self.sources), 0).take(rows.columns, mode="clip")
        ends = np.concatenate([[0], np.cumsum(counts)])
        copies = np.repeat(firsts - ends[:-1], counts) + np.arange(ends[-1])
        return SparseRows(ends[rows.starts], copies.astype(np.int32), rows.values.repeat(counts))

    def transform_entries(self, features: Array, values: Floats) -> Bytes:
        """Return the bin of each `values[i]`, which is a value of the feature `features[i]`."""
        bins, values = np.empty(len(values), np.uint8), np.require(values, float, ["C", "A"])
        _bin_entries(np.asarray(features, np.int64), values, self.edges, bins)
        return bins

    def find_zero_bins(self) -> Bytes:
        return self.transform_entries(np.arange(len(self.n_bins)), np.zeros(len(self.n_bins)))


def count_copies(n_edges: int) -> int:
    return max(1, -(-n_edges // (N_BINS - 2)))


def category_edges(n_levels: int) -> Floats:
    return np.arange(0.5, n_levels - 1, dtype=np.float64)


def count_sample_rows(features: Sequence[Feature]) -> int:
    """Return about how many rows are sampled to find the edges. A shorter table is used whole."""
    n_numeric = sum(feature.vocabulary is None for feature in features)
    return max(_MIN_SAMPLE_ROWS, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(n_numeric, 1)))


def fit_bins(
    features: Sequence[Feature],
    n_levels: Ints,
    shard: Shard,
    row_ids: range,
    n_rows: int,
    settings: BoostedTrees,
    exchange: Exchange,
    pool: ThreadPool,
) -> BinMapper:
    """Return the same bins on every rank, from quantiles of a sample. It takes one pass.

    `n_levels` is 0 for a numeric feature. This shard has the rows `row_ids`, of `n_rows` in all.
    """
    numeric = [feature for feature in features if feature.vocabulary is None]
    draws = uniforms(derive_key(settings.seed, "bins"), row_ids.start, len(row_ids))
    sampled = draws < count_sample_rows(features) / n_rows
    values, sizes = _read_sample(numeric, shard, sampled)
    # Each rank receives the whole sample of some features, and shares their edges.
    shares = np.array_split(sizes, exchange.size)
    cuts = np.cumsum([share.sum() for share in shares[:-1]], dtype=int)
    arrived = exchange.all_to_all(np.split(values, cuts)), exchange.all_to_all(shares)
    parts = [np.split(part, np.cumsum(share)) for part, share in zip(*arrived, strict=True)]
    n_sampled = int(exchange.sum(np.array([sampled.sum()]))[0])
    owned_edges = np.full((len(shares[exchange.rank]), settings.max_bins), np.nan)

    def find_owned_edges(index: int) -> None:
        received = [part[index] for part in parts]
        values = np.concatenate(received)
        values.sort()
        if n_zeros := n_sampled - len(values):
            at = np.searchsorted(values, 0.0)
            values = np.concatenate([values[:at], np.zeros(n_zeros), values[at:]])
        values = values[: np.searchsorted(values, np.nan)]
        _find_edges(values, settings.max_bins, np.empty(len(values), np.int64), owned_edges[index])

    pool.map(find_owned_edges, range(len(owned_edges)))
    all_edges = np.concatenate(exchange.all_gather(owned_edges))
    numeric_edges = (row[~np.isnan(row)] for row in all_edges)
    edges = [category_edges(count) if count else next(numeric_edges) for count in n_levels]
    return BinMapper.from_edges(dict(enumerate(edges)), n_levels > 0)


def _read_sample(features: Sequence[Feature], shard: Shard, sampled: Array) -> tuple[Floats, Ints]:
    """Return the sampled values, feature by feature, and their counts. Zeros may be left out."""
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
        n_over, light_rows = 0, 0
        for j in range(n_distinct):
            n_over += counts[j] > size
            light_rows += 0 if counts[j] > size else counts[j]
        if n_over == n_heavy:
            break
        size, n_heavy = light_rows / (max_bins - n_over), n_over
    # If such values are few, each ends the bin before it early, so that it has a bin to itself.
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
        this_bin = min(int(filled + 0.5 * share), max_bins - 1)
        if this_bin > last_bin:
            edges[n_edges] = _between(ordered[position - 1], ordered[position])
            n_edges += 1
        filled, position, last_bin = filled + share, position + counts[j], this_bin


@inline
def _find_cell(x: float, low: float, scale: float) -> np.int32:
    """Return the grid cell of `x`. It never falls as `x` rises, so rounding does no harm."""
    cell = (x - low) * scale
    cell = cell if cell > 0.0 else 0.0
    return np.int32(cell if cell < _GRID_CELLS - 1.0 else _GRID_CELLS - 1.0)


@kernel
def _fill_grids(edges: Floats2, n_bins: Ints, grids: Out[Floats2], firsts: Out[Bytes2]) -> None:
    """Write each grid's start, scale and number of search steps, and each cell's first edge."""
    for feature in range(len(edges)):
        feature_edges, n_edges = edges[feature], min(n_bins[feature], N_BINS) - 2
        low, passed, n_steps = feature_edges[0], 0, 1
        scale = _GRID_CELLS / (feature_edges[max(n_edges - 1, 0)] - low)
        for cell in range(_GRID_CELLS):
            first = firsts[feature, cell] = passed
            while passed < n_edges and _find_cell(feature_edges[passed], low, scale) <= cell:
                passed += 1
            while (passed - first) >> n_steps:
                n_steps += 1
        for cell in range(_GRID_CELLS):  # A search must not run off the feature's edges.
            firsts[feature, cell] = min(firsts[feature, cell], N_BINS - (1 << n_steps))
        grids[feature, 0], grids[feature, 1], grids[feature, 2] = low, scale, n_steps


@kernel
def _bin_columns(
    values: Floats2,
    sources: Ints,
    edges: Floats2,
    grids: Floats2,
    firsts: Bytes2,
    start: int,
    columns: Out[Bytes2],
) -> None:
    """Write each value's bin, by a binary search that starts at its cell's first edge."""
    cells = stack_array(_RUN_VALUES, np.int32)
    for feature in range(len(sources)):
        feature_edges, first = pointer(edges[feature], 0), pointer(firsts[feature], 0)
        low, scale, n_steps = grids[feature, 0], grids[feature, 1], int(grids[feature, 2])
        for at in range(0, values.shape[1], _RUN_VALUES):
            run = values[sources[feature], at : at + _RUN_VALUES]
            out = pointer(columns[feature], start + at)
            for i in range(len(run)):
                cells[i] = _find_cell(run[i], low, scale)
            # Each comparison is shifted in as a bit: LLVM would make a branch of a choice.
            for bit in range(n_steps - 1, -1, -1):
                middles = pointer(feature_edges, (1 << bit) - 1)
                for i in range(len(run)):
                    below = first[cells[i]] if bit == n_steps - 1 else out[i]
                    out[i] = below + (int(middles[below] < run[i]) << bit)
            for i in range(len(run)):
                out[i] += run[i] == run[i]


@kernel
def _bin_two_byte_columns(
    values: Floats2, sources: Ints, features: Ints, start: int, columns: Out[Bytes2]
) -> None:
    """Write the two bytes of each level's bin. The high ones follow the rows of all features."""
    for k in range(len(features)):
        source = pointer(values[sources[features[k]]], 0)
        low, high = pointer(columns[features[k]], start), pointer(columns[len(sources) + k], start)
        for i in range(values.shape[1]):
            b = int(source[i] + 1 if source[i] >= 0 else 0.0)
            low[i], high[i] = b & 255, b >> 8


@kernel
def _mark_unstable(
    values: Floats2, sources: Ints, edges: Floats2, start: int, columns: Bytes2, marks: Out[Bytes]
) -> None:
    for feature in range(len(sources)):
        source, bins = pointer(values[sources[feature]], 0), pointer(columns[feature], start)
        n_inexact = 0
        for i in range(values.shape[1]):
            n_inexact += abs(np.float32(source[i]) - source[i]) > 0
        feature_edges = pointer(edges[feature], 0)
        for i in range(values.shape[1] if n_inexact else 0):
            rounded, b = np.float64(np.float32(source[i])), np.int64(bins[i])
            is_below = (b > 1) & (rounded <= feature_edges[max(b - 2, 0)])
            if is_below | (rounded > feature_edges[max(b - 1, 0)]):
                marks[start + i] = 1


@kernel
def _bin_entries(features: Ints, values: Floats, edges: Floats2, bins: Out[Bytes]) -> None:
    """The binary searches of a run of values go in step, so that their cache misses overlap."""
    for start in range(0, len(values), 64):
        ids, run, below = pointer(features, start), values[start : start + 64], pointer(bins, start)
        for i in range(len(run)):
            below[i] = 0
        for bit in range(7, -1, -1):
            middles = pointer(edges, (1 << bit) - 1)
            for i in range(len(run)):
                below[i] |= int(middles[ids[i] * N_BINS + below[i]] < run[i]) << bit
        for i in range(len(run)):
            below[i] += run[i] == run[i]
