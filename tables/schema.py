"""The schema that a model is trained with, and reads every later table by."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import SettingError, list_choices
from ..core.jit import Array, Floats, Floats2
from .batch import Batch
from .kinds import Kind

ClassLabel: TypeAlias = str | bool | int | float

OBJECTIVES = ("binary", "multiclass", "squared_error")


def check_objective(name: str) -> str:
    if name not in (choices := ("auto", *OBJECTIVES)):
        raise SettingError(f"there is no objective {name!r}; {list_choices(str(name), choices)}")
    return name


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind


@dataclass(frozen=True, eq=False)
class Feature(Column):
    #: A categorical column's values as text, the most frequent first. Codes are positions in it.
    vocabulary: pa.Array | None = None
    #: A tensor column's shape.
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def _codes(self) -> dict[str | None, int]:
        assert self.vocabulary is not None
        codes = {value: code for code, value in enumerate(self.vocabulary.to_pylist())}
        # A typed " a" arrives from CSV as "a", and a CSV's "3.0" from a typed table as "3".
        return {value.strip().removesuffix(".0"): code for value, code in codes.items()} | codes

    def encode(self, batch: Batch) -> tuple[Floats, int]:
        """Return the column as float64 with NaN for missing, and the count of unseen categories."""
        if self.shape:
            return batch.tensors(self.name, self.shape).T, 0
        if self.vocabulary is None:
            return batch.numbers(self.name, self.kind), 0
        distinct, indices = batch.categories(self.name, self.kind)
        codes = np.array(
            [self._codes.get(value, np.nan) for value in [*distinct.to_pylist(), None]]
        )
        unseen = np.append(np.isnan(codes[:-1]) & ~batch.spells_missing(distinct), False)
        return codes[indices], int(unseen[indices].sum())


@dataclass(frozen=True)
class Target:
    """What is predicted. A classifier's `classes` are sorted, and as they were in the table."""

    label: Column
    objective: str
    classes: tuple[ClassLabel, ...] = ()

    @property
    def n_outputs(self) -> int:
        return len(self.classes) if self.objective == "multiclass" else 1

    def encode(self, labels: pa.Array) -> Floats:
        """Return the values, or the class numbers with NaN for a class that is not known."""
        if self.classes:
            labels = pc.index_in(labels, pa.array(self.classes).cast(labels.type, safe=False))
        encoded: Floats = labels.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return encoded


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    target: Target
    #: The name of the weight column, if the rows were weighted.
    weight: str | None = None
    #: The number of columns of the training table, if that was an array without names.
    matrix_width: int | None = None


def encode_features(features: Sequence[Feature], batch: Batch) -> tuple[Floats2, Counter[str]]:
    """Return a (features, rows) matrix, and the count of unseen categories in each column.

    A tensor counts as a feature per element.
    """
    out = np.empty((sum(feature.size for feature in features), len(batch)))
    unseen: Counter[str] = Counter()
    matrix = batch.matrix
    is_plain = all(feature.kind is Kind.NUMBER for feature in features)
    if matrix is not None and matrix.dtype.kind == "f" and is_plain:
        _transpose(matrix, [batch.positions[feature.name] for feature in features], out)
        return out, unseen
    start = 0
    for feature in features:
        out[start : start + feature.size], unseen[feature.name] = feature.encode(batch)
        start += feature.size
    return out, +unseen


def _transpose(matrix: Array, positions: list[int], out: Floats2) -> None:
    """Copy columns into rows, a cache-sized tile at a time."""
    columns = slice(None) if positions == list(range(matrix.shape[1])) else positions
    step = max(256, (1 << 16) // matrix.shape[1])
    for start in range(0, len(matrix), step):
        out[:, start : start + step] = matrix[start : start + step, columns].T


def describe_unseen(unseen: Counter[str]) -> str:
    places = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
    return f"categories not seen in training were treated as missing: {places}"
