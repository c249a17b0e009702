"""Turning a table's values into a network's inputs, by statistics of all the training rows."""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from ...core.cpu.intrinsics import pointer, select
from ...core.cpu.jit import Array, Floats, Floats2, Floats32, Ints, Out, kernel
from ...graph.ir.types import TensorType
from ...objectives import find_objective
from ...tables.schema.kinds import Kind
from ...tables.schema.schema import Schema, non_null_schema
from .moments import Moments, compute_mean_and_deviation, list_row_features

#: The names of the graph's inputs. A tensor column's has its position among the features.
NUMBERS, CODES, TIMES, TENSOR = (f"input:{x}" for x in ("numbers", "codes", "times", "tensor"))
#: A column that is given as it is, and the lengths of its lists. Each has its position too.
RAW, LENGTH = "input:raw", "input:length"
#: Only training has these. The last says which members of the network hold a row out.
LABEL, WEIGHT, OFFSET, HELD_OUT = (f"input:{x}" for x in ("label", "weight", "offset", "held out"))
#: No training row is this many deviations from the mean. A later one is clipped to it.
MAX_DEVIATIONS = 1e6
#: The rows that are standardised at a time.
_TILE = 64

#: A row per feature, and then one for each label.
SCALING_SCHEMA = non_null_schema(center=pa.float64(), scale=pa.float64(), has_missing=pa.bool_())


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
        pairs = [compute_mean_and_deviation(n, sums[:, i]) for i, n in enumerate(n_present[:-1])]
        link_function = find_objective(schema.target.objective).link_function
        for i in range(len(schema.features), len(pairs)):
            pairs[i] = link_function.choose_score_scaling(*pairs[i]) if scales_label else (0.0, 1.0)
        columns = [*zip(*pairs, strict=True), n_missing[:-1] > 0]
        return cls(schema, pa.table(list(map(np.array, columns)), schema=SCALING_SCHEMA))

    def validate(self) -> None:
        if not (np.isfinite(self.centers).all() and (self.scales > 0).all()):
            raise ValueError("its scaling is not valid")

    @functools.cached_property
    def _by_row(self) -> tuple[Floats, Floats]:
        """The center and the scale of each row of a streamed block."""
        features = list_row_features(self.schema.features)
        return self.centers[features], self.scales[features]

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
        values, n_numbers = np.ascontiguousarray(values), len(self.numbers)
        numbers = self._standardize(values, first_rows[self.numbers], self.types[NUMBERS].size)
        numbers[:, n_numbers:] = np.isnan(values[first_rows[self.flagged]]).T
        codes = np.nan_to_num(values[first_rows[self.categories]].T + 1, nan=0.0).astype(np.int32)
        times = np.nan_to_num(values[first_rows[self.times]].T, nan=0.0)
        for i in self.tensors:
            rows, shape = np.arange(first_rows[i], first_rows[i + 1]), self.schema.features[i].shape
            flat = self._standardize(values, rows, len(rows))
            inputs[f"{TENSOR}{i}"] = flat.reshape(len(flat), *shape)
        return inputs | {NUMBERS: numbers, CODES: codes, TIMES: times}

    def _standardize(self, values: Floats2, rows: Ints, width: int) -> Array:
        """Return a matrix of this width, whose first columns are these rows of a block, scaled."""
        out, tile = np.empty((values.shape[1], width), np.float32), np.empty(_TILE, np.float32)
        _standardize(values, rows, *self._by_row, tile, out.reshape(-1), width)
        return out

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


@kernel
def _standardize(
    values: Floats2, rows: Ints, centers: Floats, scales: Floats, tile: Out[Floats32],
    out: Out[Floats32], width: int,
) -> None:  # fmt: skip
    """Write these rows of `values`, scaled, as the first columns of the flat matrix `out`."""
    n = values.shape[1]
    for start in range(0, n, len(tile)):
        count = min(len(tile), n - start)
        for j, row in enumerate(rows):
            source, center, scale = pointer(values, row * n + start), centers[row], scales[row]
            for i in range(count):
                x = min(max((source[i] - center) / scale, -MAX_DEVIATIONS), MAX_DEVIATIONS)
                tile[i] = select(source[i] == source[i], x, 0.0)
            target = pointer(out, start * width + j)
            for i in range(count):
                target[i * width] = tile[i]
