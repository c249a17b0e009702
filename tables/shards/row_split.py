"""Choosing rows, for a validation share or the folds of a cross-validation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats, Ints
from ...core.hashing import derive_key, uniforms_at

SPLITS = "random", "stratified", "group", "time"
#: Numbers with more values than this are stratified by this many quantiles, at most.
_MOST_STRATA, _STRATUM_ROWS = 100, 50


@dataclass(frozen=True)
class RowSplit:
    """A choice of a table's rows, such as those that are held out.

    Each row has a *draw*, a number in [0, 1). Those in [`low`, `high`) are chosen, or with
    `inside=False` all the others. For "random" the draw is a hash of `seed` and a row's position
    in the whole table, before any row is dropped, or of its query, which so stays whole. The other
    kinds need a column of the whole table, so `with_mask` makes a mask of them.
    """

    seed: int
    low: float
    high: float
    inside: bool = True
    #: Rows that are left out either way.
    without: "RowSplit | None" = None
    kind: str = "random"
    #: The column that the kind goes by, as a name or an array. None is the label.
    by: Any = field(default=None, compare=False)
    #: A bit for each row of the table, which is set if its draw is in the range.
    mask: bytes | None = field(default=None, repr=False)

    def keeps(self, ids: Ints) -> Array:
        """Return which of these positions, or hashes of queries, are chosen."""
        if self.mask is None:
            is_inside = self._has(uniforms_at(derive_key(self.seed, "rows"), ids))
        else:
            is_inside = np.frombuffer(self.mask, np.uint8)[ids >> 3] >> (7 - (ids & 7)) & 1 > 0
        is_kept: Array = is_inside == self.inside
        return is_kept & ~self.without.keeps(ids) if self.without else is_kept

    def with_mask(self, keys: Array) -> "RowSplit":
        """Return the split with its mask, given every row's value of the column `by`."""
        draw = {"stratified": _draw_strata, "group": _draw_groups, "time": _draw_times}[self.kind]
        mask = np.packbits(self._has(draw(keys, derive_key(self.seed, "rows")))).tobytes()
        without = self.without and self.without.with_mask(keys)
        return replace(self, mask=mask, by=None, without=without)

    def _has(self, draws: Floats) -> Array:
        return (self.low <= draws) & (draws < self.high)


def _draw_strata(keys: Array, key: int) -> Floats:
    """Spread each stratum's rows evenly, in a random order and from a random start."""
    _, strata, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if keys.dtype.kind == "f" and len(sizes) > _MOST_STRATA:
        n_strata = min(_MOST_STRATA, max(len(keys) // _STRATUM_ROWS, 1))
        strata = ((sizes.cumsum() - sizes) * n_strata // len(keys))[strata]
        sizes = np.bincount(strata)
    hashes = uniforms_at(key, np.arange(len(keys)))
    order, firsts = np.lexsort([hashes, strata]), sizes.cumsum() - sizes
    places = np.empty(len(keys))
    places[order] = np.arange(len(keys))
    starts = uniforms_at(key, len(keys) + order[firsts[strata]])
    return np.asarray((places - firsts[strata] + starts) / sizes[strata])


def _draw_groups(keys: Array, key: int) -> Floats:
    """Put the groups in a random order. Each draws the share of the rows before its middle."""
    _, firsts, groups, sizes = np.unique(keys, True, True, True)
    order, middles = np.argsort(uniforms_at(key, firsts), kind="stable"), np.empty(len(sizes))
    middles[order] = sizes[order].cumsum() - sizes[order] / 2
    return np.asarray(middles[groups] / len(keys))


def _draw_times(keys: Array, _key: int) -> Floats:
    """Each time draws the share of the rows before its middle."""
    _, times, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray((sizes.cumsum() - sizes / 2)[times] / len(keys))
