"""Reading and checking a row's columns other than its features: labels, weight, offsets, query."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Floats, Floats2, Ints
from ...core.tensors import Parcel
from ..limits import LARGEST
from ..schema.kinds import Kind
from ..schema.label_stats import MOST_LABELS, LabelStats, TargetColumns
from ..schema.schema import Column, Target
from .batch import Batch


@dataclass(frozen=True, eq=False)
class Targets:
    #: (labels, rows): values, or class numbers.
    labels: Floats2
    weights: Floats | None = None
    #: (1 or outputs, rows).
    offsets: Floats2 | None = None
    #: A 63-bit hash of each row's query.
    queries: Ints | None = None

    @property
    def n_rows(self) -> int:
        return int(self.labels.shape[1])


@dataclass(frozen=True)
class Surveyed:
    """What a survey keeps of one batch. `counted` marks the rows that are not dropped."""

    counted: Array
    labels: Sequence[pa.Array]
    weights: Floats
    offsets: Floats2
    queries: Ints
    survey: LabelStats


def join_targets(parts: Sequence[Surveyed], roles: TargetColumns, target: Target) -> Targets:
    def join(blocks: list[Array], *shape: int, dtype: str = "float64") -> Array:
        return np.concatenate([np.empty((*shape, 0), dtype), *blocks], axis=-1)

    labels = [np.stack([target.encode(column) for column in part.labels]) for part in parts]
    return Targets(
        join(labels, len(roles.labels)),
        None if roles.weight is None else join([part.weights for part in parts]),
        join([part.offsets for part in parts], len(roles.offsets)) if roles.offsets else None,
        None if roles.query is None else join([part.queries for part in parts], dtype="int64"),
    )


def survey_batch(batch: Batch, roles: TargetColumns, positions: Ints) -> Surveyed:
    """`positions` are those of the rows in the whole table."""
    if roles.rows is None:
        return _survey_chosen(batch, roles)
    counted = roles.rows.keeps(
        positions if roles.query is None else _hash_queries(batch, roles.query)
    )
    surveyed = _survey_chosen(batch.filter(counted), roles)
    counted[counted.copy()] = surveyed.counted
    return replace(surveyed, counted=counted)


def _survey_chosen(batch: Batch, roles: TargetColumns) -> Surveyed:
    labels, counted = [_read_labels(batch, label) for label in roles.labels], np.True_
    for label, values in zip(roles.labels, labels, strict=True):
        is_missing = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if is_missing.any() and not roles.drop_missing_labels:
            remedy = "drop_missing_labels=True (--drop-missing-labels) leaves such rows out"
            batch.refuse(label.name, int(is_missing.argmax()), f"the label is missing; {remedy}")
        counted = counted & ~is_missing
    return _survey_labelled(batch, roles, labels, np.asarray(counted))


def _survey_labelled(
    batch: Batch, roles: TargetColumns, labels: list[pa.Array], counted: Array
) -> Surveyed:
    n_unlabelled, weights = int(len(batch) - counted.sum()), np.empty(0)
    if roles.weight is not None:
        weights = _read_weights(batch, roles.weight, counted)
        counted = counted & (weights > 0)
    strangers: Counter[str] = Counter()
    if roles.rows and roles.rows.inside and roles.target and roles.target.classes:
        # The user did not pick these rows, so a rare class among them is no mistake.
        is_strange = counted & np.isnan(roles.target.encode(labels[0]))
        strangers.update(map(_show_class, labels[0].filter(is_strange).to_pylist()))
        counted = counted & ~is_strange
    if roles.weight is not None:
        weights = weights[counted]
    batch, labels = batch.filter(counted), [values.filter(counted) for values in labels]
    for label, values in zip(roles.labels, labels, strict=True):
        _check_labels(batch, label, values, roles)
    blanks: Counter[tuple[str, str]] = Counter()
    counts = {own.name: [_count_categories(batch, own, blanks)] for own in roles.categorical}
    queries = np.empty(0, np.int64) if roles.query is None else _hash_queries(batch, roles.query)
    survey = LabelStats(
        len(batch), n_unlabelled, _count_labels(labels[0]), counts, strangers, blanks
    )
    return Surveyed(counted, labels, weights, read_offsets(batch, roles.offsets), queries, survey)


def _show_class(label: str | float) -> str:
    return repr(label) if isinstance(label, str) else repr(label).removesuffix(".0")


def read_offsets(batch: Batch, names: Sequence[str]) -> Floats2:
    offsets = np.empty((len(names), len(batch)))
    for own, name in zip(offsets, names, strict=True):
        own[:] = batch.numbers(name, Kind.NUMBER)
        _require(batch, name, own, np.abs(own) <= LARGEST, "offset", f"within ±{LARGEST:g}")
    return offsets


def _require(batch: Batch, name: str, values: Floats, is_good: Array, what: str, rule: str) -> None:
    if not is_good.all():
        index = int(is_good.argmin())
        found = "missing" if np.isnan(values[index]) else values[index]
        batch.refuse(name, index, f"the {what} is {found}; it must be {rule}")


def _read_labels(batch: Batch, label: Column) -> pa.Array:
    if label.kind is Kind.TEXT:
        distinct, indices = batch.categories(label.name, label.kind)
        missing = np.append(batch.spells_missing(label.name, distinct), True)
        return distinct.take(pa.array(indices, mask=missing[indices]))
    return pa.array(batch.numbers(label.name, label.kind) + 0.0)  # So -0 and 0 are one class.


def _check_labels(batch: Batch, label: Column, labels: pa.Array, roles: TargetColumns) -> None:
    name, allowed = label.name, roles.label_range
    if label.kind is not Kind.TEXT:
        y = labels.to_numpy()
        _require(batch, name, y, np.abs(y) <= LARGEST, "label", f"finite, and within ±{LARGEST:g}")
        if allowed is not None:
            is_inside = (y >= allowed.low) & (y <= allowed.high)
            _require(batch, name, y, is_inside, "label", allowed.description)
    if roles.target is not None and np.isnan(encoded := roles.target.encode(labels)).any():
        index = int(np.isnan(encoded).argmax())
        batch.refuse(
            name, index, f"the class {_show_class(labels[index].as_py())} was not seen in training"
        )


def _read_weights(batch: Batch, name: str, labelled: Array) -> Floats:
    weights = batch.numbers(name, Kind.NUMBER)
    is_good = ~labelled | ((weights >= 0) & (weights <= LARGEST))
    _require(batch, name, weights, is_good, "weight", f"from 0 to {LARGEST:g}")
    return weights


def _hash_queries(batch: Batch, name: str) -> Ints:
    """Hash their text, so that no rank needs a list of all the queries."""
    distinct, indices = batch.categories(name, Kind.TEXT)
    if (is_missing := np.append(batch.spells_missing(name, distinct), True)[indices]).any():
        batch.refuse(name, int(is_missing.argmax()), "the query is missing")
    texts = (text.strip().removesuffix(".0").encode() for text in distinct.to_pylist())
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    hashes: Ints = (np.frombuffer(digests, "<u8") >> 1).astype(np.int64)[indices]
    return hashes


def _count_labels(labels: pa.Array) -> Counter[str | float] | None:
    if len(pc.unique(labels[: 2 * MOST_LABELS])) > MOST_LABELS:
        return None
    values, counts = pc.value_counts(labels).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def _count_categories(batch: Batch, column: Column, blanks: Counter[tuple[str, str]]) -> Parcel:
    """The words for a missing value are counted in `blanks`."""
    distinct, indices = batch.categories(column.name, column.kind)
    counts = np.bincount(indices, minlength=len(distinct) + 1)[:-1]
    table = pa.table({"value": distinct, "count": counts})
    is_blank = batch.spells_missing(column.name, distinct)
    for index in np.flatnonzero(is_blank):
        blanks[column.name, distinct[index].as_py()] += int(counts[index])
    return Parcel(table.filter(~is_blank))
