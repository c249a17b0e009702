"""The schema that a model is trained with, and reads every later table by."""

import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeGuard

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Floats, Floats2
from ..shards.batch import Batch, matrix_column_name
from ..shards.sparse import SparseRows
from .column_format import MISSING_WORDS, ColumnFormat, fold_case
from .identity import Matcher, compose_accents
from .kinds import Kind

ClassLabel: TypeAlias = str | bool | int | float

#: The objectives whose labels together describe one time.
SURVIVAL = "cox", "aft"
#: The objective of a network that reads its labels as features, and the zeros that stand for those.
OWN_LOSS, NO_LABEL = "network", "<label none>"
#: The dtypes in which a network can take a column as it is, with the range of those that are whole.
RAW_DTYPES = {"float32": None, "int64": (-(2**53), 2**53), "uint8": (0, 255), "bool": (0, 1)}
_TEXT = pa.string(), pa.large_string()


@dataclass(frozen=True)
class Column:
    """A column's name, and the kind of its values."""

    name: str
    kind: Kind


@dataclass(frozen=True, eq=False)
class Feature(Column):
    """A column that a model reads, with its categories or its shape."""

    #: A categorical column's values as text, the most frequent first. Codes are positions in it.
    vocabulary: pa.Array | None = None
    #: A tensor column's shape.
    shape: tuple[int, ...] = ()
    #: The codes of categories as training's table wrote them, if not only as `vocabulary` has them.
    #: The most frequent come first.
    spellings: Mapping[str, int] = field(default_factory=dict)
    #: One of `RAW_DTYPES`, if a network takes its values as they are.
    dtype: str | None = None
    #: Whether its rows are lists of any length up to that of `shape`.
    is_ragged: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def matcher(self) -> Matcher:
        assert self.vocabulary is not None
        codes = dict(zip(map(compose_accents, self.vocabulary.to_pylist()), itertools.count()))
        codes.update(self.spellings)
        return Matcher(codes)

    def list_as_written(self) -> list[str]:
        """Return each category as training's table most often wrote it."""
        assert self.vocabulary is not None
        written = {code: spelling for spelling, code in reversed(list(self.spellings.items()))}
        return [written.get(code, name) for code, name in enumerate(self.vocabulary.to_pylist())]

    def encode(self, batch: Batch) -> tuple[Floats, int]:
        """Return the column as float64 with NaN for missing, and the count of unseen categories."""
        if self.dtype:
            return self._read_raw(batch).T, 0
        if self.shape:
            return batch.tensors(self.name, self.shape).T, 0
        if self.vocabulary is None:
            return batch.numbers(self.name, self.kind), 0
        stored = batch.columns.get(self.name)
        if _has_long_dictionary(stored):
            codes, unseen = self._encode_dictionary(batch, stored.dictionary)
            indices = stored.indices.cast(pa.int64()).fill_null(len(codes) - 1).to_numpy()
        else:
            codes, unseen, indices = self._encode_distinct(batch)
        return codes[indices], int(unseen[indices].sum())

    def _encode_distinct(self, batch: Batch) -> tuple[Floats, Array, Array]:
        """Return the distinct values' codes, which of them are unseen, and each row's index."""
        distinct, indices = batch.categories(self.name)
        is_number = self.kind is Kind.CODE or batch.holds_numbers(self.name)
        texts, matcher = distinct.to_numpy(zero_copy_only=False).tolist(), self.matcher
        codes = np.array([*map(matcher.codes.get, texts), None], float)
        for i in np.flatnonzero(np.isnan(codes[:-1])).tolist():  # These are spelled anew, or new.
            codes[i] = matcher.find(texts[i], is_number=is_number)
        is_word = batch.is_missing_word(self.name, distinct, MISSING_WORDS)
        return codes, np.append(np.isnan(codes[:-1]) & ~is_word, False), indices

    def _encode_dictionary(self, batch: Batch, dictionary: pa.Array) -> tuple[Floats, Array]:
        """Return the code of each entry and then of a null, and which of them are unseen."""
        key = batch.is_raw_text, batch.column_formats.get(self.name), dictionary
        last = _last_dictionaries.get(self)
        if last is None or last[0] != key:
            rows = np.arange(len(dictionary))
            entries = replace(batch, rows=rows, columns={self.name: dictionary})
            codes, unseen, indices = self._encode_distinct(entries)
            indices = np.append(indices, -1)
            last = _last_dictionaries[self] = key, codes[indices], unseen[indices]
        return last[1:]

    def _read_raw(self, batch: Batch) -> Array:
        if self.is_ragged:
            values = batch.lists(self.name, self.size)
        elif self.shape:
            values = batch.tensors(self.name, self.shape)
        else:
            values = batch.numbers(self.name, self.kind)[:, None]
        if ends := RAW_DTYPES[str(self.dtype)]:
            is_good = (np.clip(np.floor(values), *ends) == values) | (
                self.is_ragged & np.isnan(values)
            )
            if not is_good.all():
                row, at = np.argwhere(~is_good)[0]
                shown = "a missing value" if np.isnan(values[row, at]) else values[row, at]
                batch.refuse(self.name, row, f"the network takes {self.dtype}, and not {shown}")
        return values


#: The batches of a table mostly share one dictionary, so each feature's last is kept, encoded.
_last_dictionaries = weakref.WeakKeyDictionary[Feature, tuple[object, Floats, Array]]()


def _has_long_dictionary(column: pa.Array | None) -> TypeGuard[pa.DictionaryArray]:
    """Whether it is a large batch of text, whose dictionary is worth encoding once and whole."""
    if not isinstance(column, pa.DictionaryArray) or column.type.value_type not in _TEXT:
        return False
    return 1024 <= len(column.dictionary) <= 64 * len(column)


@dataclass(frozen=True)
class Target:
    """What is predicted. `classes` are as they were in the table: sorted, or the positive last."""

    label: Column
    objective: str
    classes: tuple[ClassLabel, ...] = ()
    #: The labels after the first, in a regression of several.
    more_labels: tuple[Column, ...] = ()
    #: For the quantile objective, ascending. Each has an output.
    quantiles: tuple[float, ...] = ()
    #: The classes less the spaces around them, if any has such. The fingerprint has these.
    class_names: tuple[str, ...] = ()
    #: Whether the classes are 0 and 1, and a label is the chance of the second.
    is_soft: bool = False

    @property
    def has_hard_classes(self) -> bool:
        return bool(self.classes) and not self.is_soft

    @property
    def labels(self) -> tuple[Column, ...]:
        return self.label, *self.more_labels

    @property
    def n_outputs(self) -> int:
        if self.objective == "multiclass":
            return len(self.classes)
        return 1 if self.objective in SURVIVAL else len(self.quantiles or self.labels)

    @property
    def class_texts(self) -> list[str]:
        """The classes as they stand in the names of columns."""
        return [str(c).lower() if isinstance(c, bool) else str(c) for c in self.classes]

    @property
    def output_names(self) -> list[str]:
        """What each output stands for: a class, a quantile or a label."""
        if self.objective == "multiclass":
            return self.class_texts
        return list(map(str, self.quantiles)) or [x.name for x in self.labels[: self.n_outputs]]

    def encode(self, labels: pa.Array) -> Floats:
        """Return the values, or the class numbers with NaN for a class that is not known."""
        if self.has_hard_classes:
            known, distinct = pa.array(self.classes).cast(labels.type, safe=False), labels.unique()
            numbers = pa.array(_match(known.to_pylist(), distinct.to_pylist()), pa.float64())
            labels = numbers.take(pc.index_in(labels, distinct))
        return np.asarray(labels.cast(pa.float64()))


def normalize_class(label: str | float) -> str | float:
    """Return what two spellings of one class share: its letters, or its value as a float32."""
    if isinstance(label, str):
        return fold_case(label)
    return label if not abs(label) < 2**23 or label == int(label) else float(np.float32(label))


def _match(classes: list[str | float], labels: list[str | float | None]) -> list[int | None]:
    """Return the number of each label's class: the equal one, or the only one like it."""
    exact = {label: number for number, label in enumerate(classes)}
    matcher = Matcher({label: number for label, number in exact.items() if isinstance(label, str)})
    counts = Counter(map(normalize_class, classes))
    near = {key: i for i, key in enumerate(map(normalize_class, classes)) if counts[key] == 1}

    def find(label: str | float) -> int | None:
        number = matcher.find(label) if isinstance(label, str) else exact.get(label)
        return near.get(normalize_class(label)) if number is None else number

    return [None if label is None else find(label) for label in labels]


@dataclass(frozen=True)
class Schema:
    """All that a model knows of a table's columns."""

    features: tuple[Feature, ...]
    target: Target
    #: The name of the weight column, if the rows were weighted.
    weight: str | None = None
    #: The number of columns of the training table, if that was an array without names.
    matrix_width: int | None = None
    #: The columns that are added to the scores: none, one for all outputs, or one for each.
    offsets: tuple[str, ...] = ()
    #: The column that groups the rows of a ranking.
    query: str | None = None
    #: How training read the columns that were text, or in which it saw no value.
    column_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    #: With `OWN_LOSS`, the features that are labels.
    raw_labels: tuple[str, ...] = ()
    #: If the one such label numbers more classes than an objective takes, their count.
    n_raw_classes: int = 0

    @property
    def matrix_positions(self) -> list[int]:
        """Each feature's column in the training table if that was an array, and else nothing."""
        positions = {matrix_column_name(i): i for i in range(self.matrix_width or 0)}
        return [positions[feature.name] for feature in self.features if positions]


def are_plain_numbers(features: Sequence[Feature], formats: Mapping[str, ColumnFormat]) -> bool:
    """Whether a matrix holds these as the model takes them."""
    are_numbers = all(feature.kind is Kind.NUMBER and not feature.dtype for feature in features)
    return are_numbers and not any(used.hides_numbers for used in formats.values())


def encode_features(features: Sequence[Feature], batch: Batch) -> tuple[Floats2, Counter[str]]:
    """Return a (features, rows) matrix, and the count of unseen categories in each column.

    A tensor counts as a feature per element.
    """
    out = np.empty((sum(feature.size for feature in features), len(batch)))
    unseen: Counter[str] = Counter()
    matrix, is_in_matrix = batch.matrix, not any(f.name in batch.columns for f in features)
    is_plain = is_in_matrix and are_plain_numbers(features, batch.column_formats)
    if isinstance(matrix, SparseRows) and is_plain:
        return batch.sparse([f.name for f in features]).to_block(len(features)), unseen
    if isinstance(matrix, np.ndarray) and matrix.dtype.kind == "f" and is_plain:
        _transpose(matrix, [batch.positions[feature.name] for feature in features], out)
        return out, unseen
    starts = list(itertools.accumulate((feature.size for feature in features), initial=0))
    pending = dict(zip(starts, features, strict=False))
    numbers = {at: f.name for at, f in pending.items() if f.kind is Kind.NUMBER and not f.dtype}
    for places, values in batch.stack_numbers(numbers):
        out[places] = values
        for at in places:
            del pending[at]
    for at, feature in pending.items():
        out[at : at + feature.size], unseen[feature.name] = feature.encode(batch)
    return out, +unseen


def _transpose(matrix: Array, positions: list[int], out: Floats2) -> None:
    """Copy columns into rows, a cache-sized tile at a time."""
    columns = slice(None) if positions == list(range(matrix.shape[1])) else positions
    step = max(256, (1 << 16) // matrix.shape[1])
    for start in range(0, len(matrix), step):
        out[:, start : start + step] = matrix[start : start + step, columns].T


def non_null_schema(**types: pa.DataType) -> pa.Schema:
    """Return the Arrow schema of a stored table, whose columns have no nulls."""
    return pa.schema(pa.field(name, kind, nullable=False) for name, kind in types.items())


def describe_unseen(unseen: Counter[str]) -> str:
    counts = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
    return f"categories not seen in training were treated as missing: {counts}"
