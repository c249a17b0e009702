"""Holding some training rows out, so that a network can stop when it begins to overfit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...core.cpu.jit import Array, Floats2, Ints
from ...tables.schema.schema import Schema
from ..settings import MLP, NetworkSettings, TabularNet

#: After each epoch, this many rows are scored at most, or an eighth of a large table.
_WATCHED_ROWS = 1 << 13
#: An MLP can learn its rows by heart from a column with more categories, and fewer rows of each.
_FEW_CATEGORIES, _ENOUGH_ROWS = 32, 500
_MLP_SHARE = 0.1
_PATIENCE = 8


@dataclass(frozen=True)
class Holdout:
    """Which training rows are held out of a network, or of each member of an ensemble.

    A single network holds out `share` of them. In an ensemble, two members hold out each row.
    """

    n_members: int = 1
    share: float = 0.0
    #: Training ends after this many epochs with no better loss on the held-out rows.
    patience: int | None = None

    @property
    def averages(self) -> bool:
        """Whether the weights that are judged and kept are a running average."""
        return self.n_members > 1

    @property
    def trained_share(self) -> float:
        """The share of the rows that a member learns from."""
        return 1 - (self.share if self.n_members == 1 else 2 / self.n_members)

    def mark(self, places: Ints, n_rows: int) -> tuple[Array, Array]:
        """Return which members hold out each row, and whether it is scored after each epoch.

        `places` are the rows' positions in a random order.
        """
        if self.n_members == 1:
            is_held = places[:, None] < self.share * n_rows
        else:
            is_held = (places[:, None] - np.arange(self.n_members)) % self.n_members < 2
        return is_held, is_held.any(axis=1) & (places < max(_WATCHED_ROWS, n_rows // 8))

    def estimate_loss(
        self, scores: Array, is_held: Array, compute_loss: Callable[[Floats2], float]
    ) -> float:
        """Return the whole network's loss on new rows, given `Stage.score` of the watched ones.

        The mean of `m` members has a loss of about `a + b / m`. A row's two holders give that at 1
        and at 2. By those alone, training would end early: a mean of more overfits later.
        """
        if self.n_members == 1:
            return compute_loss(scores[0])
        rows, members = (indices.reshape(-1, 2).T for indices in np.nonzero(is_held))
        first, second = scores[1 + members, :, rows].transpose(0, 2, 1).copy()
        single = (compute_loss(first) + compute_loss(second)) / 2
        pair = compute_loss((first + second) / 2)
        return pair - (single - pair) * (1 - 2 / self.n_members)


def choose_holdout(settings: NetworkSettings, schema: Schema, n_rows: int) -> Holdout | None:
    """Return what these settings hold out of this table, if anything."""
    if isinstance(settings, TabularNet):
        return Holdout(settings.members, patience=_PATIENCE)
    if not isinstance(settings, MLP) or settings.early_stopping is not None:
        return None
    if (share := settings.holdout) is None:
        sizes = (len(feature.vocabulary or ()) for feature in schema.features)
        share = _MLP_SHARE * (max(sizes) > max(_FEW_CATEGORIES, n_rows / _ENOUGH_ROWS))
    return Holdout(share=share) if share else None
