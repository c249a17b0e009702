"""One rank's rows as bins, which a recovery or a later fit finds again on the shard."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Bytes, Bytes2, Floats2, Indices, Ints, Out, kernel
from ...core.cpu.spill import current_limit
from ...core.tensors import hash_table
from ...objectives.base import Derivatives
from ...tables.schema.schema import Feature
from ...tables.shards.shard import Shard, ShardCache
from ...tables.shards.sparse import SparseRows
from ..devices import make_binner
from ..settings import MOST_SHARE_COPIED, BoostedTrees
from .bins import N_BINS, BinMapper, count_sample_rows, fit_bins
from .categories import CategoryGroups, assign_folds, count_grouped, fit_groups
from .strips import Strips

#: The name of a `BinnedShard` in `Shard.prepared`.
CACHE_NAME = "binned"
#: Histograms read bins by row, and partitions are quicker by column, so training holds them in both
#: ways. A shard with more bins than these holds them by row alone.
_MOST_BYTES_HELD_TWICE = 256 << 20


@dataclass(frozen=True, eq=False)
class SparseBins:
    """The bins that differ from that of 0: as CSR for histograms, and as CSC for partitions."""

    #: Each feature's bin for 0.
    zero_bins: Bytes
    #: Feature `f` has the cells `offsets[f]` to `offsets[f + 1]`, one for each bin.
    offsets: Ints
    row_starts: Ints
    cells: Indices
    column_starts: Ints
    #: Ascending within a feature.
    rows: Indices
    #: Each is XORed with its feature's bin for 0.
    flipped_bins: Bytes

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.zero_bins), len(self.row_starts) - 1

    @property
    def rows_per_histogram(self) -> int:
        """About how many rows have as many entries as a histogram has bins."""
        return int(self.offsets[-1]) * self.shape[1] // max(len(self.cells), 1)


@dataclass(frozen=True, eq=False)
class BinnedShard:
    """One rank's rows of one table, as bins."""

    #: All that decided the bins, beyond the training rows. It is the same on every rank.
    key: tuple[object, ...]
    bins: BinMapper
    groups: CategoryGroups
    #: An array is (features, rows), as `BinMapper.transform` writes it.
    columns: Bytes2 | Strips | SparseBins
    #: Each row's fold, if these are training rows and some feature's categories are grouped.
    folds: Bytes | None
    #: By column, the number of values whose category training did not see.
    unseen: Counter[str]
    #: 1 for a row with a value that XGBoost would read into another bin. See `count_rerouted`.
    unstable: Bytes


@dataclass(frozen=True, eq=False)
class BinnedDataset:
    """One rank's binned tables, with the bins and groups that all ranks share."""

    bins: BinMapper
    groups: CategoryGroups
    #: The ids of this rank's training rows, and the number of those of all ranks.
    row_ids: range
    n_rows: int
    #: Of the "train" table, and of each validation table.
    shards: dict[str, BinnedShard]


def load_dataset(
    features: Sequence[Feature],
    settings: BoostedTrees,
    inherited: tuple[Ints, CategoryGroups] | None,
    one_byte: Sequence[int],
    compute_base_gradients: Callable[[], Derivatives],
    cache: ShardCache,
    exchange: Exchange,
) -> BinnedDataset:
    """Return the binned shards. Those that already have the bins of this fit are not read.

    `inherited` has the counts of levels and the groups of a model that is continued. `one_byte`
    lists the grouped features that must keep to one byte, as earlier trees had them.
    `compute_base_gradients` is called if categories must be grouped.
    """
    train, max_bins, seed = cache.shards["train"], settings.category_bins, settings.seed
    sizes = np.concatenate(exchange.all_gather(np.array([train.n_rows])))
    first_id, n_rows = int(sizes[: exchange.rank].sum()), int(sizes.sum())
    row_ids = range(first_id, first_id + train.n_rows)

    groups = inherited[1] if inherited else CategoryGroups.none(len(features))
    n_levels = inherited[0] if inherited else groups.count_levels(features)
    may_group = inherited is None or groups.sizes.any()
    folds = derivatives = None
    if may_group and count_grouped(features, max_bins).any():
        folds, derivatives = assign_folds(seed, row_ids), compute_base_gradients()
    is_sampled = not n_levels.all() and count_sample_rows(features) < n_rows
    key = (
        (settings.max_bins, *one_byte),
        current_limit(),  # Bins that were made under another may not fit.
        seed if is_sampled or derivatives else None,
        # They stand for the objective, its settings, the class weights and the base scores.
        _hash_gradients(derivatives, exchange) if derivatives else None,
        (n_levels.tobytes(), groups.sizes.tobytes(), groups.levels.tobytes()),
        # A continued model brings its own vocabularies.
        inherited
        and [hash_table(pa.table([f.vocabulary], [""])) for f in features if f.vocabulary],
    )

    # Another fit may be using the shard, so its entry is read once, and only ever replaced.
    cached: BinnedShard | None = train.prepared.get(CACHE_NAME)
    if cached is not None and cached.key != key:
        cached = train.prepared[CACHE_NAME] = None
    if borrowed := _borrow_bins(cached, exchange):
        bins, groups = borrowed
    else:
        if folds is not None and derivatives is not None:
            fitted = fit_groups(features, train, folds, derivatives, max_bins, one_byte, exchange)
            # A continued model keeps its groups. Their folds come back only with the same table.
            if inherited is None:
                groups, n_levels = fitted, fitted.count_levels(features)
            elif np.array_equal(fitted.levels[:1], groups.levels):
                groups = fitted
        bins = fit_bins(features, n_levels, train, row_ids, n_rows, settings, exchange, cache.pool)
    shards = {}
    for part, shard in cache.shards.items():
        binned = cached if shard is train else shard.prepared.get(CACHE_NAME)
        if binned is None or binned.bins is not bins:
            binned = shard.prepared[CACHE_NAME] = None  # Free the old bins first.
            own_folds = folds if shard is train else None
            device = cache.device
            as_strips = shard is train and device == "cpu" and _is_too_large(bins, settings, shard)
            binned = bin_shard(shard, features, key, bins, groups, own_folds, device, as_strips)
        shards[part] = shard.prepared[CACHE_NAME] = binned
    return BinnedDataset(bins, groups, row_ids, n_rows, shards)


def _is_too_large(bins: BinMapper, settings: BoostedTrees, shard: Shard) -> bool:
    """Whether the bins are too large to hold twice, and can be held as strips alone.

    If `colsample` or bundling would make the second copy much smaller, both are kept.
    """
    is_large = len(bins.n_bins) * shard.n_rows > _MOST_BYTES_HELD_TWICE and not current_limit()
    share = settings.colsample * np.mean(bins.n_bins > N_BINS // 16)
    return bool(is_large and share > MOST_SHARE_COPIED and not len(bins.two_byte_features))


def bin_shard(
    shard: Shard,
    features: Sequence[Feature],
    key: tuple[object, ...],
    bins: BinMapper,
    groups: CategoryGroups,
    folds: Bytes | None,
    device: str,
    as_strips: bool = False,
) -> BinnedShard:
    unstable = np.zeros(shard.n_rows, np.uint8)
    if shard.is_sparse(features):
        sparse = _bin_sparse_shard(features, shard, bins, unstable)
        return BinnedShard(key, bins, groups, sparse, folds, Counter(), unstable)
    columns = Strips(len(bins.n_bins), shard.n_rows) if as_strips else bins.allocate(shard.n_rows)
    binner = make_binner(bins, device)

    def bin_block(start: int, values: Floats2) -> None:
        groups.to_levels(values, folds, start)
        if isinstance(columns, Strips):
            binner.bin_block(values, 0, block := bins.allocate(values.shape[1]), unstable[start:])
            columns.write(start, block)
        else:
            binner.bin_block(values, start, columns, unstable)

    unseen = shard.stream(features, bin_block)
    return BinnedShard(key, bins, groups, columns, folds, unseen, unstable)


def _hash_gradients(derivatives: Derivatives, exchange: Exchange) -> bytes:
    """Return a digest of the gradients and hessians of all ranks."""
    digest = hashlib.sha256()
    for values in (*derivatives.gradients, *derivatives.hessians[: len(derivatives.gradients)]):
        digest.update(values.data)
    return np.concatenate(exchange.all_gather(np.frombuffer(digest.digest(), np.int64))).tobytes()


def _borrow_bins(
    cached: BinnedShard | None, exchange: Exchange
) -> tuple[BinMapper, CategoryGroups] | None:
    """Return the bins and groups of the first rank that has them, or None if none has."""
    has_bins = np.concatenate(exchange.all_gather(np.array([cached is not None])))
    if not has_bins.any():
        return None
    lender, arrays = int(has_bins.argmax()), [np.empty(0)] * 6
    if cached is not None and exchange.rank == lender:
        bins, groups = cached.bins, cached.groups
        arrays = [bins.edges, bins.n_bins, bins.is_categorical, bins.sources]
        arrays += [groups.sizes, groups.levels]
    lent = [exchange.all_gather(array)[lender].copy() for array in arrays]
    if cached is not None:
        return cached.bins, cached.groups
    return BinMapper(*lent[:4]), CategoryGroups(*lent[4:])


def _bin_sparse_shard(
    features: Sequence[Feature], shard: Shard, bins: BinMapper, unstable: Bytes
) -> SparseBins:
    zero_bins, offsets = bins.find_zero_bins(), np.concatenate([[0], np.cumsum(bins.n_bins)])

    def bin_batch(start: int, rows: SparseRows) -> Indices:
        rows = bins.copy_entries(rows)
        entry_bins = bins.transform_entries(rows.columns, rows.values)
        with np.errstate(over="ignore"):
            rounded = rows.values.astype(np.float32).astype(np.float64)
        rounded[np.isnan(rounded)] = 0.0
        if (rounded != rows.values).any():
            moved = np.flatnonzero(bins.transform_entries(rows.columns, rounded) != entry_bins)
            unstable[start + rows.starts.searchsorted(moved, "right") - 1] = 1
        entries = rows.starts, rows.columns.view(np.uint32), entry_bins
        cells = np.empty(len(entry_bins), np.uint32)
        return cells[: _list_cells(*entries, offsets, zero_bins, sizes[start:], cells)]

    def place_batch(start: int, rows: SparseRows) -> None:
        joined[row_starts[start] : row_starts[start + len(rows)]] = bin_batch(start, rows)

    sizes, row_starts = np.empty(shard.n_rows, np.int64), np.zeros(shard.n_rows + 1, np.int64)
    if current_limit():  # The batches' cells would not fit side by side, so they are made twice.
        n_cells = sum(shard.stream_sparse(features, lambda *batch: len(bin_batch(*batch))))
        joined = np.empty(n_cells, np.uint32)
        np.cumsum(sizes, out=row_starts[1:])
        shard.stream_sparse(features, place_batch)
    else:
        joined = np.concatenate(shard.stream_sparse(features, bin_batch))
        np.cumsum(sizes, out=row_starts[1:])
    counts = np.zeros(offsets[-1], np.int64)
    _count_cells(joined, counts)
    column_starts = np.concatenate([[0], np.cumsum(counts)])[offsets]
    rows, flipped = np.empty(len(joined), np.uint32), np.empty(len(joined), np.uint8)
    cell_features = np.repeat(np.arange(len(zero_bins), dtype=np.uint32), bins.n_bins)
    ends = column_starts.copy()
    _transpose(row_starts, joined, cell_features, offsets, zero_bins, ends, rows, flipped)
    return SparseBins(zero_bins, offsets, row_starts, joined, column_starts, rows, flipped)


@kernel
def _list_cells(
    starts: Ints,
    features: Indices,
    bins: Bytes,
    offsets: Ints,
    zero_bins: Bytes,
    sizes: Out[Ints],
    cells: Out[Indices],
) -> int:
    """Write the cells of the entries outside the bin for 0. Count them by row and in all."""
    count = 0
    for row in range(len(starts) - 1):
        before = count
        for entry in range(starts[row], starts[row + 1]):
            cells[count] = offsets[features[entry]] + bins[entry]
            count += bins[entry] != zero_bins[features[entry]]
        sizes[row] = count - before
    return count


@kernel
def _count_cells(cells: Indices, counts: Out[Ints]) -> None:
    for cell in cells:
        counts[cell] += 1


@kernel
def _transpose(
    row_starts: Ints,
    cells: Indices,
    cell_features: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    ends: Out[Ints],
    rows: Out[Indices],
    flipped_bins: Out[Bytes],
) -> None:
    """Fill the CSC arrays from the CSR ones. `ends` comes in as a copy of the columns' starts."""
    for row in range(len(row_starts) - 1):
        for cell in cells[row_starts[row] : row_starts[row + 1]]:
            feature = cell_features[cell]
            rows[ends[feature]] = row
            flipped_bins[ends[feature]] = (cell - offsets[feature]) ^ zero_bins[feature]
            ends[feature] += 1
