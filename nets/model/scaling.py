"""Turning a table's values into a network's inputs, by statistics of all the training rows."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
import pyarrow as pa

from ...accumulators.exact import ExactSums
from ...core.cpu.jit import Array, Floats, Floats2, Ints
from ...graph.ir.types import TensorType
from ...objectives import find_objective
from ...tables.schema.kinds import Kind
from ...tables.schema.schema import Feature, Schema, non_null_schema
from ...tables.shards.shard import ShardCache

#: The names of the graph's inputs. A tensor column's has its position among the features.
NUMBERS, CODES, TIMES, TENSOR = (f"input:{x}" for x in ("numbers", "codes", "times", "tensor"))
#: A column that is given as it is, and the lengths of its lists. Each has its position too.
RAW, LENGTH = "input:raw", "input:length"
#: Only training has these. The last says which members of the network hold a row out.
LABEL, WEIGHT, OFFSET, HELD_OUT = (f"input:{x}" for x in ("label", "weight", "offset", "held out"))
#: No training row is this many deviations from the mean. A later one is clipped to it.
MAX_DEVIATIONS = 1e6
_CELLS_IN_CACHE = 1 << 15

#: A row per feature, and then one for each label.
SCALING_SCHEMA = non_null_schema(center=pa.float64(), scale=pa.float64(), has_missing=pa.bool_())


@dataclass(frozen=True)
class Moments:
    """One shard's exact sums for each feature, and then for each label and for the weight."""

    n_present: Ints
    n_missing: Ints
    #: Terms whose exact total is each column's sum of values and of squares: (terms, columns, 2).
    sums: Array


def _list_row_features(features: Sequence[Feature]) -> Ints:
    """Return the feature of each row of a streamed block. A tensor has a row per element."""
    return np.repeat(np.arange(len(features)), [feature.size for feature in features])


def measure_moments(data: ShardCache, schema: Schema) -> Moments:
    """Sum the columns of one rank's training rows."""
    shard = data.shards["train"]
    targets = shard.read_targets(schema.target)
    labels, weights = targets.labels, targets.weights
    if (offsets := targets.offsets) is not None:
        offsets = offsets if len(offsets) == len(labels) else offsets[:1]
        link_function = find_objective(schema.target.objective).link_function
        labels = link_function.remove_offsets(labels, offsets)
    n_columns = len(schema.features) + len(labels) + 1
    counts, sums = np.zeros((2, n_columns), np.int64), ExactSums(2)
    lock = threading.Lock()

    def add(row_features: Ints, values: Floats2) -> None:
        block_sums, is_missing = ExactSums(2), np.isnan(values)
        step = max(1, _CELLS_IN_CACHE // len(values))
        for start in range(0, values.shape[1], step):
            x = np.nan_to_num(values[:, start : start + step].T, nan=0.0, posinf=0.0, neginf=0.0)
            slots = np.tile(row_features.astype(np.uint32), len(x))
            for terms in _list_terms(x.ravel()):
                block_sums.add(n_columns, slots, terms)
        with lock:
            sums.merge(n_columns, np.arange(n_columns, dtype=np.uint32), block_sums)
            np.add.at(counts[1], row_features, n_missing := is_missing.sum(1))
            np.add.at(counts[0], row_features, values.shape[1] - n_missing)

    positions = np.flatnonzero([f.vocabulary is None and not f.dtype for f in schema.features])
    if numeric := [schema.features[i] for i in positions]:
        row_features = positions[_list_row_features(numeric)]
        shard.stream(numeric, lambda _, values: add(row_features, values), finite=True)
    for column, values in enumerate((*labels, weights), len(schema.features)):
        if values is not None and len(values):
            add(np.array([column]), values[None])
    terms = sums.expand(n_columns) if counts.any() else [np.zeros((n_columns, 2))]
    return Moments(counts[0], counts[1], np.array(terms))


def _list_terms(x: Floats) -> list[Floats2]:
    """Return (value, square) pairs. A second array has what rounding took from the squares."""
    square = x * x
    terms = [np.column_stack([x, square])]
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)  # The first 26 bits, whose products are exact.
    if (low := x - high).any():
        lost = ((high * high - square) + 2 * high * low) + low * low
        terms.append(np.column_stack([np.zeros_like(x), lost]))
    return terms


class Scaling:
    """Standardises a network's inputs: `(x - center) / scale`, and 0 for a missing number.

    A column of numbers that had missing values in training also gets an input that is 1 where it
    is missing. A category's id is its code plus 1, and 0 if it is missing or new. Times are given
    in seconds as well, with 0 for a missing one.
    """

    def __init__(self, schema: Schema, table: pa.Table) -> None:
        self.schema, self.table, features = schema, table, schema.features
        n_columns = len(features) + len(schema.target.labels)
        if table.schema != SCALING_SCHEMA or len(table) != n_columns:
            raise ValueError("its scaling does not fit its features")
        self.centers, self.scales = np.array(table["center"]), np.array(table["scale"])
        self.label_centers: Floats = self.centers[len(features) :]
        self.label_scales: Floats = self.scales[len(features) :]
        #: The positions of the features of each kind. The flagged numbers had missing values.
        self.categories = [i for i, feature in enumerate(features) if feature.kind.is_categorical]
        self.tensors = [
            i for i, feature in enumerate(features) if feature.shape and not feature.dtype
        ]
        self.raw = [i for i, feature in enumerate(features) if feature.dtype]
        self.numbers = sorted(
            {*range(len(features))} - {*self.categories, *self.tensors, *self.raw}
        )
        self.times = [i for i in self.numbers if features[i].kind is Kind.TIME]
        has_missing = table["has_missing"].to_pylist()
        self.flagged = [i for i in self.numbers if has_missing[i]]
        #: The type of one row of each input that the features make.
        self.types = {
            NUMBERS: TensorType((len(self.numbers) + len(self.flagged),), "float32"),
            CODES: TensorType((len(self.categories),), "int32"),
            TIMES: TensorType((len(self.times),), "float64"),
            **{f"{TENSOR}{i}": TensorType(features[i].shape, "float32") for i in self.tensors},
            **{
                f"{RAW}{i}": TensorType(features[i].shape, str(features[i].dtype)) for i in self.raw
            },
            **{f"{LENGTH}{i}": TensorType((), "int64") for i in self.raw if features[i].is_ragged},
        }
        self._first_rows = np.cumsum([0, *(feature.size for feature in features)])

    @classmethod
    def fit(cls, schema: Schema, shards: Sequence[Moments], scales_label: bool) -> Self:
        """Compute the centers and scales from all the shards' moments."""
        n_present = np.sum([shard.n_present for shard in shards], axis=0).tolist()
        n_missing = np.sum([shard.n_missing for shard in shards], axis=0)
        sums = np.concatenate([shard.sums for shard in shards])
        pairs = [_compute_mean_and_deviation(n, sums[:, i]) for i, n in enumerate(n_present[:-1])]
        link_function = find_objective(schema.target.objective).link_function
        for i in range(len(schema.features), len(pairs)):
            pairs[i] = link_function.choose_score_scaling(*pairs[i]) if scales_label else (0.0, 1.0)
        columns = [*zip(*pairs, strict=True), n_missing[:-1] > 0]
        return cls(schema, pa.table(list(map(np.array, columns)), schema=SCALING_SCHEMA))

    def validate(self) -> None:
        if not (np.isfinite(self.centers).all() and (self.scales > 0).all()):
            raise ValueError("its scaling is not valid")

    @functools.cached_property
    def _row_features(self) -> Ints:
        return _list_row_features(self.schema.features)

    def encode(self, values: Floats2) -> dict[str, Array]:
        """Return the inputs for a streamed block."""
        inputs, first_rows = {}, self._first_rows
        for i in self.raw:
            feature, flat = self.schema.features[i], values[first_rows[i] : first_rows[i + 1]].T
            if feature.is_ragged:
                is_inside = np.logical_or.accumulate(~np.isnan(flat[:, ::-1]), 1)[:, ::-1]
                inputs[f"{LENGTH}{i}"], flat = is_inside.sum(1), np.where(is_inside, flat, 0)
            with np.errstate(over="ignore"):
                inputs[f"{RAW}{i}"] = flat.astype(feature.dtype).reshape(len(flat), *feature.shape)
        is_all_raw = len(self.raw) == len(self.schema.features)
        return inputs | self._standardize(values[:0] if is_all_raw else values)

    def _standardize(self, values: Floats2) -> dict[str, Array]:
        n_rows, first_rows = values.shape[1], self._first_rows
        codes = np.nan_to_num(values[first_rows[self.categories]].T + 1, nan=0.0).astype(np.int32)
        is_missing = np.isnan(values)
        by_row = self._row_features[: len(values)], None
        with np.errstate(over="ignore"):
            scaled = (values - self.centers[by_row]) / self.scales[by_row]
        rows = np.clip(scaled, -MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled).astype(np.float32)
        rows[is_missing] = 0
        numbers = rows[first_rows[self.numbers]], is_missing[first_rows[self.flagged]]
        inputs = {NUMBERS: np.concatenate(numbers).T, CODES: codes}
        inputs[TIMES] = np.nan_to_num(values[first_rows[self.times]].T, nan=0.0)
        for i in self.tensors:
            flat = rows[first_rows[i] : first_rows[i + 1]].T
            inputs[f"{TENSOR}{i}"] = flat.reshape(n_rows, *self.schema.features[i].shape)
        return inputs

    def scale_values(self, position: int, values: Floats) -> Array:
        """Return one feature's values as `encode` scales them."""
        with np.errstate(over="ignore"):
            scaled = (values - self.centers[position]) / self.scales[position]
        return np.asarray(np.clip(scaled, -MAX_DEVIATIONS, MAX_DEVIATIONS), np.float32)

    def scale_labels(self, labels: Floats2) -> Floats2:
        """Return (labels, rows) as the network's loss takes them."""
        link_function = find_objective(self.schema.target.objective).link_function
        return link_function.scale_labels(labels, self.label_centers, self.label_scales)

    def unscale_scores(self, scores: Array) -> Floats2:
        """Return a network's (rows, outputs) as (outputs, rows), in the label's own units."""
        wide: Floats2 = np.array(scores.T, np.float64, order="C")
        return wide * self.label_scales[:, None] + self.label_centers[:, None]


def _compute_mean_and_deviation(count: int, terms: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is taken as 1 for equal values."""
    total, squares = (sum(map(Fraction, column.tolist()), Fraction()) for column in terms.T)
    mean = total / max(count, 1)
    return float(mean), math.sqrt(max(squares / max(count, 1) - mean * mean, Fraction())) or 1.0


def find_mean_weight(shards: Sequence[Moments]) -> float | None:
    """Return the mean of the rows' weights, or None if they have none."""
    count = sum(int(shard.n_present[-1]) for shard in shards)
    terms = np.concatenate([shard.sums[:, -1] for shard in shards])
    return _compute_mean_and_deviation(count, terms)[0] if count else None
