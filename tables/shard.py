"""One rank's rows of a table. They are streamed: only labels and weights are held."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.jit import Array, Floats, Floats2
from ..core.tensors import Parcel
from ..core.threads import ThreadPool
from .batch import Batch
from .index import Piece
from .kinds import Kind
from .schema import Column, Feature, Target, encode_features
from .survey import MAX_CLASSES, Roles, Survey, merge_surveys

#: With labels and weights in this range, a weighted squared error stays inside float64's.
_LARGEST = 1e100
#: The most elements of one tensor column that are decoded at a time.
_BLOCK_CELLS = 1 << 18


@dataclass(frozen=True)
class _Held:
    """What a survey keeps of one batch. `counted` marks the rows that are not dropped."""

    counted: Array
    labels: pa.Array
    weights: Floats | None
    survey: Survey


class Shard:
    """Rows with no label or a weight of 0 are dropped by `survey`, as if they were not there.

    So a row's id is its position among the rows of the whole table that remain.
    """

    def __init__(self, pieces: Sequence[Piece], pool: ThreadPool) -> None:
        self._pieces = pieces
        self._pool = pool
        self._counted = [np.ones(piece.stop - piece.start, bool) for piece in pieces]
        self._held: list[_Held] = []
        self._is_weighted = False

    @property
    def n_rows(self) -> int:
        return int(sum(map(np.count_nonzero, self._counted)))

    def survey(self, roles: Roles) -> Survey:
        """Read and check the labels and weights, and count the categories."""
        weight = [] if roles.weight is None else [roles.weight]
        names = [roles.label.name, *weight, *(column.name for column in roles.categorical)]

        def survey_piece(piece: Piece) -> list[_Held]:
            return [_survey_batch(batch, roles) for batch in piece.read(names)]

        by_piece = self._pool.map(survey_piece, self._pieces)
        self._counted = [np.concatenate([held.counted for held in batches]) for batches in by_piece]
        self._held = [held for batches in by_piece for held in batches]
        self._is_weighted = roles.weight is not None
        return merge_surveys(held.survey for held in self._held)

    def read_targets(self, target: Target) -> tuple[Floats, Floats | None]:
        """Return the surveyed labels, as values or class numbers, and the weights."""
        held = self._held
        labels = np.concatenate([np.empty(0), *(target.encode(part.labels) for part in held)])
        weights = [part.weights for part in held if part.weights is not None]
        return labels, np.concatenate([np.empty(0), *weights]) if self._is_weighted else None

    def stream(
        self,
        features: Sequence[Feature],
        visit: Callable[[int, Floats2], None],
        wanted: Array | None = None,
        *,
        finite: bool = False,
    ) -> Counter[str]:
        """Call `visit(start, values)` from the pool's threads, for (features, rows) blocks.

        `wanted` is a mask that picks rows, and `start` counts the picked rows before the block.
        With `finite`, an infinite or enormous value is refused. Returns the count of unseen
        categories in each column.
        """
        masks = self._counted
        if wanted is not None and masks:
            picked = np.concatenate(masks)
            picked[picked] = wanted
            masks = np.split(picked, np.cumsum([len(mask) for mask in masks[:-1]], dtype=int))
        starts = np.cumsum([0, *map(np.count_nonzero, masks)])
        names = [feature.name for feature in features]
        step = max(1, _BLOCK_CELLS // max(feature.size for feature in features))

        def stream_piece(index: int) -> Counter[str]:
            start, mask = int(starts[index]), masks[index]
            unseen: Counter[str] = Counter()
            for batch in self._pieces[index].read(names):
                keep, mask = mask[: len(batch)], mask[len(batch) :]
                for block in _cut(_filter(batch, keep), step):
                    values, counts = encode_features(features, block)
                    if finite:
                        _check_finite(features, block, values)
                    visit(start, values)
                    start += values.shape[1]
                    unseen += counts
            return unseen

        return sum(self._pool.map(stream_piece, range(len(masks))), Counter())


@dataclass(frozen=True)
class Holding:
    """A rank's data for one job. It outlasts a recovery that leaves the rank its share."""

    pool: ThreadPool
    #: Of the "train" table, and of any "valid" one.
    shards: dict[str, Shard] = field(default_factory=dict)
    #: What the model's family has made of them.
    kept: dict[str, Any] = field(default_factory=dict)


def _filter(batch: Batch, keep: Array) -> Batch:
    return batch if keep.all() else batch.select(np.flatnonzero(keep))


def _cut(batch: Batch, step: int) -> list[Batch]:
    starts = range(0, len(batch), step)
    return [batch.select(slice(at, at + step)) for at in starts] if len(starts) > 1 else [batch]


def _check_finite(features: Sequence[Feature], batch: Batch, values: Floats2) -> None:
    if (is_bad := np.abs(values) > _LARGEST).any():
        index, row = np.argwhere(is_bad.T)[0]
        name = [feature.name for feature in features for _ in range(feature.size)][row]
        reason = f"a network cannot take the value {values[row, index]}; make it missing, or finite"
        batch.refuse(name, int(index), reason)


def _survey_batch(batch: Batch, roles: Roles) -> _Held:
    name = roles.label.name
    labels = _read_labels(batch, roles.label)
    counted = ~labels.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    n_unlabelled = int(len(batch) - counted.sum())
    if n_unlabelled and not roles.drop_missing_labels:
        remedy = "drop_missing_labels=True (--drop-missing-labels) leaves such rows out"
        batch.refuse(name, int(counted.argmin()), f"the label is missing; {remedy}")
    weights = None
    if roles.weight is not None:
        weights = _read_weights(batch, roles.weight, counted)
        counted &= weights > 0
        weights = weights[counted]
    batch, labels = _filter(batch, counted), labels.filter(counted)
    if roles.target is not None and np.isnan(encoded := roles.target.encode(labels)).any():
        index = int(np.isnan(encoded).argmax())
        batch.refuse(name, index, f"the class {labels[index].as_py()!r} was not seen in training")
    is_many = len(pc.unique(labels[: 2 * MAX_CLASSES])) > MAX_CLASSES
    distinct = None if is_many else frozenset(pc.unique(labels).to_pylist())
    counts = {column.name: [_count_categories(batch, column)] for column in roles.categorical}
    return _Held(counted, labels, weights, Survey(len(batch), n_unlabelled, distinct, counts))


def _read_labels(batch: Batch, label: Column) -> pa.Array:
    if label.kind is Kind.TEXT:
        distinct, indices = batch.categories(label.name, label.kind)
        missing = np.append(batch.spells_missing(distinct), True)
        return distinct.take(pa.array(indices, mask=missing[indices]))
    values = batch.numbers(label.name, label.kind)
    if (too_large := np.abs(values) > _LARGEST).any():
        index = int(too_large.argmax())
        reason = f"the label is {values[index]}; it must be finite, and within ±{_LARGEST:g}"
        batch.refuse(label.name, index, reason)
    return pa.array(values + 0.0)  # Adding 0 makes -0 and 0 one class.


def _read_weights(batch: Batch, name: str, labelled: Array) -> Floats:
    weights = batch.numbers(name, Kind.NUMBER)
    if (bad := labelled & ~((weights >= 0) & (weights <= _LARGEST))).any():
        index = int(bad.argmax())
        found = "missing" if np.isnan(weights[index]) else weights[index]
        batch.refuse(name, index, f"the weight is {found}; it must be from 0 to {_LARGEST:g}")
    return weights


def _count_categories(batch: Batch, column: Column) -> Parcel:
    distinct, indices = batch.categories(column.name, column.kind)
    counts = np.bincount(indices, minlength=len(distinct) + 1)[:-1]
    table = pa.table({"value": distinct, "count": counts})
    return Parcel(table.filter(~batch.spells_missing(distinct)))
