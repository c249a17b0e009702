"""Columns with more categories than bins.

Frequent categories keep a level each. The rest are grouped by their mean gradient at the start,
shrunk towards 0 as far as their few rows call for. A training row must not be grouped by its own
label, or the trees would learn to read that back. So it takes the group that its category gets
from the rows of the other folds, and only later tables use the groups from all the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Array, Bytes, Bytes2, Floats2, Ints, Ints3
from ..core.hashing import derive_key, uniforms
from ..objectives.base import Derivatives
from ..tables.schema.schema import Feature
from ..tables.shards.shard import Shard

_FOLDS = 5
#: A category with fewer rows than this never has a level to itself.
_OWN_ROWS = 100
#: Only the first outputs decide the groups, which bounds the memory that this takes.
_OUTPUTS = 16
_GROUPS_PER_OUTPUT = 32


@dataclass(frozen=True, eq=False)
class Groups:
    """The level of each category of the features that are grouped."""

    #: For each feature, the number of its categories, or 0 if a category's code is its level.
    sizes: Ints
    #: A column per category. The first row is for later tables, and the others for the folds.
    levels: Bytes2

    def find_levels(self, feature: int) -> Bytes2:
        start = int(self.sizes[:feature].sum())
        return self.levels[:, start : start + self.sizes[feature]]

    def count_levels(self, features: Sequence[Feature]) -> Ints:
        """Return how many levels each feature has, or 0 for one of numbers."""
        counts = [0 if f.vocabulary is None else max(1, len(f.vocabulary)) for f in features]
        for feature in np.flatnonzero(self.sizes).tolist():
            counts[feature] = int(self.find_levels(feature).max()) + 1
        return np.array(counts, np.int64)

    def apply(self, values: Floats2, folds: Bytes | None = None) -> None:
        """Turn codes into levels, in place. `folds` is for training rows."""
        rows = 0 if folds is None or len(self.levels) == 1 else folds + 1
        for feature in np.flatnonzero(self.sizes).tolist():
            codes = values[feature]
            found = self.find_levels(feature)[rows, np.nan_to_num(codes).astype(np.int64)]
            values[feature] = np.where(np.isnan(codes), np.nan, found)


def assign_folds(seed: int, first_id: int, n_rows: int) -> Bytes:
    return (uniforms(derive_key(seed, "folds"), first_id, n_rows) * _FOLDS).astype(np.uint8)


def count_grouped(features: Sequence[Feature], max_bins: int) -> Ints:
    counts = np.array([len(feature.vocabulary or ()) for feature in features], np.int64)
    return np.where(counts > max_bins, counts, 0)


def fit_groups(
    features: Sequence[Feature],
    shard: Shard,
    folds: Bytes,
    start: Derivatives,
    max_bins: int,
    exchange: Exchange,
) -> Groups:
    """Find the same groups on every rank."""
    sizes = count_grouped(features, max_bins)
    n_outputs = min(len(start.gradients), _OUTPUTS)
    terms = np.concatenate([start.gradients[:n_outputs], start.hessians[:n_outputs]])
    # Their own units do not matter. In these, sums over 2**40 rows fit an int64.
    exponents = 22 - np.frexp(start.peaks[:n_outputs].T.reshape(-1, 1))[1]
    terms = np.rint(np.ldexp(terms, exponents))
    squares = exchange.sum_floats([own * own for own in terms[:n_outputs]])
    levels = []
    for feature in np.flatnonzero(sizes).tolist():
        cells = _read_codes(features[feature], shard) * _FOLDS + folds
        sums = np.zeros((1 + len(terms), (sizes[feature] + 1) * _FOLDS), np.int64)
        for own, column in zip(sums, (np.ones(len(cells)), *terms), strict=True):
            np.add.at(own, cells, column.astype(np.int64))
        by_fold = exchange.sum(sums).reshape(len(sums), -1, _FOLDS)[:, :-1].transpose(2, 0, 1)
        levels.append(_choose_levels(by_fold, squares, max_bins))
    return Groups(sizes, np.concatenate(levels, axis=1))


def _read_codes(feature: Feature, shard: Shard) -> Ints:
    """A missing value has the code after the last."""
    codes = np.empty(shard.n_rows, np.int64)

    def store(start: int, values: Floats2) -> None:
        own = np.nan_to_num(values[0], nan=len(feature.vocabulary or ()))
        codes[start : start + len(own)] = own

    shard.stream([feature], store)
    return codes


def _choose_levels(by_fold: Ints3, squares: Array, max_bins: int) -> Bytes2:
    """`by_fold` is (folds, rows then gradients then hessians, categories)."""
    whole, n_outputs = by_fold.sum(axis=0), len(squares)
    n_groups = max(1, min(_GROUPS_PER_OUTPUT * n_outputs, max_bins // 2))
    n_own = min(max_bins - n_groups, int((whole[0] >= _OWN_ROWS).sum()))
    priors = [
        _find_prior(whole[0], whole[1 + k], whole[1 + n_outputs + k], square)
        for k, square in enumerate(squares)
    ]
    effects = np.stack(
        [
            sums[1 : 1 + n_outputs] / (sums[1 + n_outputs :] + np.array(priors)[:, None])
            for sums in (whole, *(whole - own for own in by_fold))
        ]
    )[:, :, n_own:]
    # One key orders them by the output that they most favour, and then by how much.
    spread = 2.5 * np.abs(effects).max(initial=0.0) or 1.0
    keys = effects.argmin(axis=1) + effects.min(axis=1) / spread
    order = np.argsort(keys[1:], axis=None, kind="stable")
    running = np.cumsum(by_fold[:, 0, n_own:].reshape(-1)[order])
    cuts = np.searchsorted(running, running[-1] * np.arange(1, n_groups) // n_groups)
    edges = np.unique(keys[1:].reshape(-1)[order[cuts]])
    own_levels = np.broadcast_to(np.arange(n_own), (len(keys), n_own))
    return np.hstack([own_levels, n_own + np.searchsorted(edges, keys)]).astype(np.uint8)


def _find_prior(n_rows: Ints, gradients: Ints, hessians: Ints, square: float) -> float:
    """Return the hessian that weighs as much as knowing nothing: noise over signal, by moments."""
    total, is_seen = float(hessians.sum()), hessians > 0
    if not total or not square:
        return 1.0
    noise, per_row = square / total, total / float(n_rows.sum())
    explained = math.fsum((gradients[is_seen] * 1.0) ** 2 / hessians[is_seen])
    signal = (explained - is_seen.sum() * noise) / total
    return float(max(noise / max(signal, noise / (1000 * per_row)), per_row))
