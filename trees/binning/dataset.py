"""One rank's rows as bins, which a recovery or a later fit finds again in the shard cache."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Bytes, Bytes2, Floats2, Ints
from ...objectives.base import Derivatives
from ...tables.schema.schema import Feature
from ...tables.shards.shard import Shard, ShardCache
from ..settings import BoostedTrees
from .bins import BinMapper, count_sample_rows, fit_bins
from .categories import CategoryGroups, assign_folds, count_grouped, fit_groups
from .sparse import SparseBins, bin_sparse_shard

#: The dataset's name in `ShardCache.kept`.
CACHE_NAME = "binned"


@dataclass(frozen=True, eq=False)
class BinnedShard:
    """One rank's rows of one table, as bins."""

    #: (features, rows).
    columns: Bytes2 | SparseBins
    #: Each row's fold, if these are training rows and some feature's categories are grouped.
    folds: Bytes | None
    #: By column, the number of values whose category training did not see.
    unseen: Counter[str]


@dataclass(frozen=True, eq=False)
class BinnedDataset:
    """One rank's binned tables, with the bins and groups that all ranks share."""

    #: All that decided the bins, beyond the rows and the schema. It is the same on every rank.
    key: tuple[object, ...]
    bins: BinMapper
    groups: CategoryGroups
    #: The ids of this rank's training rows, and the number of those of all ranks.
    row_ids: range
    n_rows: int
    #: Of the "train" table, and of any "valid" one.
    shards: dict[str, BinnedShard] = field(default_factory=dict)


def load_dataset(
    features: Sequence[Feature],
    settings: BoostedTrees,
    inherited: tuple[Ints, CategoryGroups] | None,
    compute_base_gradients: Callable[[], Derivatives],
    cache: ShardCache,
    exchange: Exchange,
) -> BinnedDataset:
    """Return the cached dataset if it has the bins that this fit needs, or else bin the shards.

    `inherited` has the counts of levels and the groups of a model that is continued.
    `compute_base_gradients` is called if categories must be grouped.
    """
    train, max_bins, seed = cache.shards["train"], settings.max_bins, settings.seed
    sizes = np.concatenate(exchange.gather(np.array([train.n_rows])))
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
        max_bins,
        seed if is_sampled or derivatives else None,
        # They stand for the objective, its settings, the class weights and the base scores.
        _hash_gradients(derivatives, exchange) if derivatives else None,
        (n_levels.tobytes(), groups.sizes.tobytes(), groups.levels.tobytes()),
    )

    if CACHE_NAME in cache.kept and cache.kept[CACHE_NAME].key != key:
        del cache.kept[CACHE_NAME]
    if borrowed := _borrow_bins(cache.kept.get(CACHE_NAME), exchange):
        bins, groups = borrowed
    else:
        if folds is not None and derivatives is not None:
            fitted = fit_groups(features, train, folds, derivatives, max_bins, exchange)
            # A continued model keeps its groups. Their folds come back only with the same table.
            if inherited is None:
                groups, n_levels = fitted, fitted.count_levels(features)
            elif np.array_equal(fitted.levels[:1], groups.levels):
                groups = fitted
        bins = fit_bins(features, n_levels, train, row_ids, n_rows, settings, exchange, cache.pool)
    dataset: BinnedDataset = cache.kept.setdefault(
        CACHE_NAME, BinnedDataset(key, bins, groups, row_ids, n_rows)
    )
    for part in dataset.shards.keys() - cache.shards.keys():
        del dataset.shards[part]
    for part, shard in cache.shards.items():
        if part not in dataset.shards:
            part_folds = folds if part == "train" else None
            dataset.shards[part] = bin_shard(shard, features, bins, groups, part_folds)
    return dataset


def bin_shard(
    shard: Shard,
    features: Sequence[Feature],
    bins: BinMapper,
    groups: CategoryGroups,
    folds: Bytes | None,
) -> BinnedShard:
    """Bin every row, in one pass over the shard."""
    if shard.is_sparse(features):
        return BinnedShard(bin_sparse_shard(features, shard, bins), folds, Counter())
    columns = np.empty((len(features), shard.n_rows), np.uint8)

    def bin_block(start: int, values: Floats2) -> None:
        groups.to_levels(values, folds, start)
        bins.transform(values, start, columns)

    return BinnedShard(columns, folds, unseen=shard.stream(features, bin_block))


def _hash_gradients(derivatives: Derivatives, exchange: Exchange) -> bytes:
    """Return a digest of the gradients and hessians of all ranks."""
    digest = hashlib.sha256()
    for values in (*derivatives.gradients, *derivatives.hessians[: len(derivatives.gradients)]):
        digest.update(values.data)
    return np.concatenate(exchange.gather(np.frombuffer(digest.digest(), np.int64))).tobytes()


def _borrow_bins(
    cached: BinnedDataset | None, exchange: Exchange
) -> tuple[BinMapper, CategoryGroups] | None:
    """Return the bins and groups of the first rank that has a dataset, or None if none has."""
    has_dataset = np.concatenate(exchange.gather(np.array([cached is not None])))
    if not has_dataset.any():
        return None
    lender, arrays = int(has_dataset.argmax()), [np.empty(0)] * 5
    if cached is not None and exchange.rank == lender:
        bins, groups = cached.bins, cached.groups
        arrays = [bins.edges, bins.n_bins, bins.is_categorical, groups.sizes, groups.levels]
    edges, n_bins, is_categorical, sizes, levels = (
        exchange.gather(array)[lender].copy() for array in arrays
    )
    return BinMapper(edges, n_bins, is_categorical), CategoryGroups(sizes, levels)
