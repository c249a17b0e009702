"""Grouping the categories of columns that have more of them than bins.

A category's *code* is its position in the vocabulary, and its *level* is what trees split on.
Frequent categories keep a level each: thousands of them, so that a bin takes *two bytes*. The rest
are grouped by their mean gradient at the start, shrunk towards 0 as far as their few rows call for.
A training row must not be grouped by its own label, or the trees would learn to read that back. So
it takes the group that its category gets from the rows of the other folds, and only later tables
use the groups from all the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Bytes, Floats2, Ints, Ints3
from ...core.hashing import derive_key, uniforms
from ...objectives.base import Derivatives
from ...tables.schema.schema import Feature
from ...tables.shards.shard import Shard
from ..settings import BYTE_BINS, MAX_LEVELS

_FOLDS = 5
#: The fewest rows of a category that has a level to itself, if its feature has one byte.
_MIN_FREQUENT_ROWS = 100
#: With two bytes, the search shrinks each category. One then needs the rows that make the variance
#: of its mean a quarter of that between categories, within these bounds.
_SIGNAL_FOR_LEVEL, _ROWS_FOR_LEVEL = 4, (2, 20)
#: Only the first outputs decide the groups, which bounds the memory that this takes.
_MAX_OUTPUTS = 16
_GROUPS_PER_OUTPUT = 32


@dataclass(frozen=True, eq=False)
class CategoryGroups:
    """The level of each category of the features that are grouped."""

    #: For each feature, the number of its categories, or 0 if a category's code is its level.
    sizes: Ints
    #: A column per category. The first row is for later tables, and the others for the folds.
    #: They are uint16 if a feature has two bytes, and else uint8.
    levels: Array

    @classmethod
    def none(cls, n_features: int) -> "CategoryGroups":
        return cls(np.zeros(n_features, np.int64), np.empty((1, 0), np.uint8))

    def find_levels(self, feature: int) -> Array:
        start = int(self.sizes[:feature].sum())
        return self.levels[:, start : start + self.sizes[feature]]

    def count_levels(self, features: Sequence[Feature]) -> Ints:
        """Return how many levels each feature has, or 0 for one of numbers."""
        counts = [0 if f.vocabulary is None else max(1, len(f.vocabulary)) for f in features]
        for feature in np.flatnonzero(self.sizes).tolist():
            counts[feature] = int(self.find_levels(feature).max()) + 1
        return np.array(counts, np.int64)

    def to_levels(self, values: Floats2, folds: Bytes | None = None, start: int = 0) -> None:
        """Turn the codes in (features, rows) values into levels, in place.

        For training rows, `folds` has the shard's folds, and the values begin at its row `start`.
        """
        stop = start + values.shape[1]
        rows = 0 if folds is None or len(self.levels) == 1 else folds[start:stop] + 1
        for feature in np.flatnonzero(self.sizes).tolist():
            codes = values[feature]
            levels = self.find_levels(feature)[rows, np.nan_to_num(codes).astype(np.int64)]
            values[feature] = np.where(np.isnan(codes), np.nan, levels)


def assign_folds(seed: int, row_ids: range) -> Bytes:
    draws = uniforms(derive_key(seed, "folds"), row_ids.start, len(row_ids))
    return (draws * _FOLDS).astype(np.uint8)


def count_grouped(features: Sequence[Feature], max_bins: int) -> Ints:
    """Return each feature's number of categories if they exceed the bins, and else 0."""
    counts = np.array([len(feature.vocabulary or ()) for feature in features], np.int64)
    return np.where(counts > max_bins, counts, 0)


def fit_groups(
    features: Sequence[Feature],
    shard: Shard,
    folds: Bytes,
    derivatives: Derivatives,
    max_bins: int,
    one_byte: Sequence[int],
    exchange: Exchange,
) -> CategoryGroups:
    """Return the same groups on every rank, from the gradients at the base scores. One pass.

    The features that `one_byte` lists keep to one byte.
    """
    sizes = count_grouped(features, max_bins)
    n_outputs = min(len(derivatives.gradients), _MAX_OUTPUTS)
    terms = np.concatenate([derivatives.gradients[:n_outputs], derivatives.hessians[:n_outputs]])
    # Only ratios matter, so any unit will do. In this one, sums over 2**40 rows fit an int64.
    exponents = 22 - np.frexp(derivatives.peaks[:n_outputs].T.reshape(-1, 1))[1]
    terms = np.rint(np.ldexp(terms, exponents))
    squares = exchange.sum_floats([gradients * gradients for gradients in terms[:n_outputs]])
    levels, grouped = [], np.flatnonzero(sizes).tolist()
    for i, codes in zip(grouped, _read_codes([features[i] for i in grouped], shard), strict=True):
        cells = codes.astype(np.int64) * _FOLDS + folds
        sums = np.zeros((1 + len(terms), (sizes[i] + 1) * _FOLDS), np.int64)
        for totals, column in zip(sums, (np.ones(len(cells)), *terms), strict=True):
            np.add.at(totals, cells, column.astype(np.int64))
        by_fold = exchange.sum(sums).reshape(len(sums), -1, _FOLDS)[:, :-1].transpose(2, 0, 1)
        may_take_two_bytes = max_bins == BYTE_BINS and i not in one_byte
        levels.append(_choose_levels(by_fold, squares, max_bins, may_take_two_bytes))
    return CategoryGroups(sizes, np.concatenate(levels, axis=1))


def _read_codes(features: Sequence[Feature], shard: Shard) -> list[Array]:
    """Return each feature's codes, in the least dtype. Missing is the code after the last."""
    sizes = [len(feature.vocabulary or ()) for feature in features]
    columns = [np.empty(shard.n_rows, np.min_scalar_type(size)) for size in sizes]

    def store(start: int, values: Floats2) -> None:
        for column, codes, size in zip(columns, values, sizes, strict=True):
            column[start : start + len(codes)] = np.nan_to_num(codes, nan=size)

    shard.stream(features, store)
    return columns


def _choose_levels(
    by_fold: Ints3, squares: Array, max_bins: int, may_take_two_bytes: bool
) -> Array:
    """Return one feature's `CategoryGroups.levels`.

    `by_fold` is (folds, rows then gradients then hessians, categories), most frequent first.
    `squares` has each output's sum of squared gradients.
    """
    whole, n_outputs = by_fold.sum(axis=0), len(squares)
    n_groups = max(1, min(_GROUPS_PER_OUTPUT * n_outputs, max_bins // 2))
    n_frequent = min(max_bins - n_groups, int((whole[0] >= _MIN_FREQUENT_ROWS).sum()))
    gradients, hessians = slice(1, 1 + n_outputs), slice(1 + n_outputs, None)
    by_output = list(zip(whole[gradients], whole[hessians], squares, strict=True))
    priors = np.array([[_find_prior(whole[0], *sums)] for sums in by_output])
    first_group = n_frequent
    least = min(_find_least_rows(whole[0], *sums) for sums in by_output)
    if may_take_two_bytes and (n_apart := int((whole[0] >= least).sum())) > n_frequent:
        n_frequent = min(n_apart, MAX_LEVELS - n_groups)
        first_group = max(n_frequent, BYTE_BINS + 1)
        if n_frequent == whole.shape[1]:
            return np.tile(np.arange(n_frequent, dtype=np.uint16), (1 + _FOLDS, 1))
    tables = whole, *(whole - fold for fold in by_fold)
    effects = np.stack([sums[gradients] / (sums[hessians] + priors) for sums in tables])
    effects = effects[:, :, n_frequent:]
    # One key orders them by the output that they most favour, and then by how much.
    spread = 2.5 * np.abs(effects).max(initial=0.0) or 1.0
    keys = effects.argmin(axis=1) + effects.min(axis=1) / spread
    order = np.argsort(keys[1:], axis=None)  # The order of equal keys moves no edge.
    running = np.cumsum(by_fold[:, 0, n_frequent:].reshape(-1)[order])
    cuts = np.searchsorted(running, running[-1] * np.arange(1, n_groups) // n_groups)
    edges = np.unique(keys[1:].reshape(-1)[order[cuts]])
    frequent_levels = np.broadcast_to(np.arange(n_frequent), (len(keys), n_frequent))
    levels = np.hstack([frequent_levels, first_group + np.searchsorted(edges, keys)])
    return levels.astype(np.uint16 if first_group > BYTE_BINS else np.uint8)


def _find_prior(n_rows: Ints, gradients: Ints, hessians: Ints, square: float) -> float:
    """Return the hessian that shrinks a category's effect: noise over signal, by moments."""
    total, is_seen = float(hessians.sum()), hessians > 0
    if not total or not square:
        return 1.0
    noise, per_row = square / total, total / float(n_rows.sum())
    explained = math.fsum((gradients[is_seen] * 1.0) ** 2 / hessians[is_seen])
    signal = (explained - is_seen.sum() * noise) / total
    return float(max(noise / max(signal, noise / (1000 * per_row)), per_row))


def _find_least_rows(n_rows: Ints, gradients: Ints, hessians: Ints, square: float) -> float:
    """Return the rows that a category needs for a level of its own in a two-byte feature."""
    is_seen, total = hessians > 0, float(n_rows.sum())
    explained = math.fsum((gradients[is_seen] * 1.0) ** 2 / n_rows[is_seen])
    within = (square - explained) / max(total - is_seen.sum(), 1.0)
    between = (explained - is_seen.sum() * within) / max(total, 1.0)
    wanted = _SIGNAL_FOR_LEVEL * within / between if between > 0 else math.inf
    return float(np.clip(wanted, *_ROWS_FOR_LEVEL))
