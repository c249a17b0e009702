"""Choosing rows by a hash, for a validation share or the folds of a cross-validation."""

from dataclasses import dataclass

from ...core.cpu.jit import Array, Ints
from ...core.hashing import derive_key, uniforms_at


@dataclass(frozen=True)
class RowSplit:
    """The rows whose hash is in [`low`, `high`), or with `inside=False` all the others.

    The hash is a number in [0, 1), made from `seed` and a row's position in the whole table, before
    any row is dropped. If the table has queries it is made from the query, which so stays whole.
    """

    seed: int
    low: float
    high: float
    inside: bool = True
    #: Rows that are left out either way.
    without: "RowSplit | None" = None

    def keeps(self, ids: Ints) -> Array:
        """Return which of these positions, or hashes of queries, are chosen."""
        hashes = uniforms_at(derive_key(self.seed, "rows"), ids)
        is_kept: Array = ((self.low <= hashes) & (hashes < self.high)) == self.inside
        return is_kept & ~self.without.keeps(ids) if self.without else is_kept
