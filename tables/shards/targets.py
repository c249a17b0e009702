"""Reading and checking a row's columns other than its features: labels, weight, offsets, query."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Floats, Floats2, Ints
from ...core.tensors import Parcel
from ..index import Piece
from ..limits import LARGEST
from ..schema.identity import drop_zero_fractions
from ..schema.kinds import Kind
from ..schema.label_stats import MOST_LABELS, LabelStats, TargetColumns
from ..schema.schema import Column, Target
from .batch import Batch


@dataclass(frozen=True, eq=False)
class Targets:
    """The labels, weights, offsets and queries of a shard's rows."""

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
class BatchTargets:
    """The targets of one batch. `is_used` marks the rows that are not dropped."""

    is_used: Array
    labels: Sequence[pa.Array]
    weights: Floats
    offsets: Floats2
    queries: Ints
    label_stats: LabelStats


def join_targets(
    parts: Iterable[BatchTargets], n_rows: int, columns: TargetColumns, target: Target
) -> Targets:
    joined = Targets(
        np.empty((len(columns.labels), n_rows)),
        None if columns.weight is None else np.empty(n_rows),
        np.empty((len(columns.offsets), n_rows)) if columns.offsets else None,
        None if columns.query is None else np.empty(n_rows, np.int64),
    )
    start = 0
    for part in parts:
        labels = np.stack([target.encode(column) for column in part.labels])
        blocks = labels, part.weights, part.offsets, part.queries
        for array, block in zip(vars(joined).values(), blocks, strict=True):
            if array is not None:
                array[..., start : start + labels.shape[1]] = block
        start += labels.shape[1]
    return joined


def scan_targets(batch: Batch, columns: TargetColumns, positions: Ints) -> BatchTargets:
    """Read and check a batch's targets. `positions` numbers its rows in the whole table."""
    if columns.rows is None:
        return _scan_chosen_rows(batch, columns)
    query = columns.query if columns.rows.mask is None else None
    ids = positions if query is None else _hash_queries(batch, query)
    is_used = columns.rows.keeps(ids)
    scanned = _scan_chosen_rows(batch.filter(is_used), columns)
    is_used[is_used.copy()] = scanned.is_used
    stats = scanned.label_stats
    if columns.target is None and stats.labels is not None:
        # Held-out rows name classes too. A class that the model lacked could not be measured.
        of_all = _scan_chosen_rows(batch, replace(columns, categorical=())).label_stats
        stats = replace(stats, labels=of_all.labels, spellings=of_all.spellings)
    return replace(scanned, is_used=is_used, label_stats=stats)


def _scan_chosen_rows(batch: Batch, columns: TargetColumns) -> BatchTargets:
    labels = [_read_labels(batch, label) for label in columns.labels]
    is_used = np.ones(len(batch), bool)
    for label, values in zip(columns.labels, labels, strict=True):
        is_missing = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if is_missing.any() and not columns.drop_missing_labels:
            remedy = "drop_missing_labels=True (--drop-missing-labels) leaves such rows out"
            if batch.is_raw_text and label.kind is Kind.TEXT:
                remedy += ", and with Files(missing=[]) (--missing '') a word such as NA is a class"
            batch.refuse(label.name, int(is_missing.argmax()), f"the label is missing; {remedy}")
        is_used &= ~is_missing
    n_unlabelled, weights = int(len(batch) - is_used.sum()), np.empty(0)
    if columns.weight is not None:
        weights = batch.numbers(columns.weight, Kind.NUMBER)
        is_good = ~is_used | ((weights >= 0) & (weights <= LARGEST))
        _require(batch, columns.weight, weights, is_good, "weight", f"from 0 to {LARGEST:g}")
        is_used &= weights > 0
        weights = weights[is_used]
    batch, labels = batch.filter(is_used), [values.filter(is_used) for values in labels]
    for label, values in zip(columns.labels, labels, strict=True):
        _check_labels(batch, label, values, columns)
    blanks: Counter[tuple[str, str]] = Counter()
    counts = {c.name: [_count_categories(batch, c, blanks)] for c in columns.categorical}
    queries = np.empty(0, int) if columns.query is None else _hash_queries(batch, columns.query)
    classes, offsets = _count_labels(labels[0]), read_offsets(batch, columns.offsets)
    label_stats = LabelStats(len(batch), n_unlabelled, classes, counts, blanks)
    if classes and batch.is_raw_text and columns.labels[0].kind in (Kind.NUMBER, Kind.CODE):
        spellings = pc.utf8_trim_whitespace(batch.categories(columns.labels[0].name)[0])
        label_stats = replace(label_stats, spellings=frozenset(spellings.to_pylist()))
    return BatchTargets(is_used, labels, weights, offsets, queries, label_stats)


def read_offsets(batch: Batch, names: Sequence[str]) -> Floats2:
    offsets = np.empty((len(names), len(batch)))
    for values, name in zip(offsets, names, strict=True):
        values[:] = batch.numbers(name, Kind.NUMBER)
        _require(batch, name, values, np.abs(values) <= LARGEST, "offset", f"within ±{LARGEST:g}")
    return offsets


def _require(batch: Batch, name: str, values: Floats, is_good: Array, what: str, rule: str) -> None:
    if not is_good.all():
        index = int(is_good.argmin())
        shown = "missing" if np.isnan(values[index]) else values[index]
        batch.refuse(name, index, f"the {what} is {shown}; it must be {rule}")


def _read_labels(batch: Batch, label: Column) -> pa.Array:
    if label.kind is Kind.TEXT:
        distinct, indices = batch.categories(label.name)
        missing = np.append(batch.is_missing_word(label.name, distinct), True)
        # The padding of a text file is no part of the classes that a model gives back.
        distinct = pc.utf8_trim_whitespace(distinct) if batch.is_raw_text else distinct
        return distinct.take(pa.array(indices, mask=missing[indices]))
    return pa.array(batch.numbers(label.name, label.kind) + 0.0)  # So -0 and 0 are one class.


def _check_labels(batch: Batch, label: Column, labels: pa.Array, columns: TargetColumns) -> None:
    name, allowed = label.name, columns.label_range
    if label.kind is not Kind.TEXT:
        y = labels.to_numpy()
        is_fit = (np.abs(y) <= LARGEST) | (np.isinf(y) & bool(allowed and allowed.takes_infinity))
        _require(batch, name, y, is_fit, "label", f"finite, and within ±{LARGEST:g}")
        if allowed is not None:
            is_inside = (y >= allowed.low) & (y <= allowed.high)
            _require(batch, name, y, is_inside, "label", allowed.description)
    if columns.target is not None and np.isnan(encoded := columns.target.encode(labels)).any():
        index = int(np.isnan(encoded).argmax())
        shown = repr(labels[index].as_py()).removesuffix(".0")
        batch.refuse(name, index, f"the class {shown} was not seen in training")


def read_keys(piece: Piece, column: Column, *, allows_missing: bool = False) -> Array:
    """Return what a split goes by: a column's numbers, or hashes of its categories."""

    def read(batch: Batch) -> Array:
        if column.kind.is_categorical:
            return _hash_queries(batch, column.name, None if allows_missing else "value")
        values = batch.numbers(column.name, column.kind)
        if not allows_missing and np.isnan(values).any():
            batch.refuse(column.name, int(np.isnan(values).argmax()), "the value is missing")
        return values

    return np.concatenate([read(batch) for batch in piece.read([column.name])])


def _hash_queries(batch: Batch, name: str, required: str | None = "query") -> Ints:
    """Hash their text, so that no rank needs a list of all the queries."""
    distinct, indices = batch.categories(name)
    is_missing = np.append(batch.is_missing_word(name, distinct), True)[indices]
    if required and is_missing.any():
        batch.refuse(name, int(is_missing.argmax()), f"the {required} is missing")
    names = drop_zero_fractions(trimmed := pc.utf8_trim_whitespace(distinct))
    is_doubtful = pc.and_(pc.not_equal(names, trimmed), pc.is_in(names, trimmed))
    if required and (at := pc.index(is_doubtful, True).as_py()) >= 0:
        both = f"{trimmed[at].as_py()!r} and {names[at].as_py()!r}"
        reason = f"the queries {both} may be one or two; write them alike, or give them words"
        batch.refuse(name, int(np.argmax(indices == at)), reason)
    texts = (text.encode() for text in names.to_pylist())
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.asarray((np.frombuffer(digests + bytes(8), "<u8") >> 1)[indices], np.int64)


def _count_labels(labels: pa.Array) -> Counter[str | float] | None:
    if len(pc.unique(labels[: 2 * MOST_LABELS])) > MOST_LABELS:
        return None
    values, counts = pc.value_counts(labels).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def _count_categories(batch: Batch, column: Column, blanks: Counter[tuple[str, str]]) -> Parcel:
    """Return a column's values and counts. Words for a missing one go to `blanks`."""
    distinct, indices = batch.categories(column.name)
    counts = np.bincount(indices, minlength=len(distinct) + 1)[:-1]
    table = pa.table({"value": distinct, "count": counts})
    is_blank = batch.is_missing_word(column.name, distinct)
    for index in np.flatnonzero(is_blank):
        if word := distinct[index].as_py().strip():
            blanks[column.name, word] += int(counts[index])
    return Parcel(table.filter(~is_blank))
