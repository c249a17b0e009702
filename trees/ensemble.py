"""A trained ensemble, and the checks that stand between a saved one and the predictor's kernel."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ..core.jit import Array, Floats, Floats2, Ints
from ..tables.schema import Schema
from .binning import Bins
from .nodes import NODE_SCHEMA
from .predictor import Predictor
from .settings import MAX_BINS, MAX_DEPTH

#: One row. `levels` is 0 for a numeric feature. A categorical feature's codes from `levels - 1`
#: upwards are all level `levels - 1`.
START_SCHEMA = pa.schema(
    [
        pa.field("base_scores", pa.list_(pa.float64()), False),
        pa.field("levels", pa.list_(pa.int32()), False),
    ]
)


def describe_start(base_scores: Floats, bins: Bins) -> pa.Table:
    levels = np.where(bins.is_categorical, bins.widths - 1, 0)
    return pa.table([[base_scores.tolist()], [levels.tolist()]], schema=START_SCHEMA)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A row's scores are the base scores, plus the value of its leaf in each tree in turn."""

    start: pa.Table
    nodes: pa.Table

    family = "trees"
    needs_finite = False

    @classmethod
    def restore(cls, schema: Schema, tables: Mapping[str, pa.Table]) -> Self:
        """Undo `store`. Raises `ValueError` unless the parts fit together."""
        ensemble = cls(tables["start"], tables["nodes"])
        ensemble.validate()
        shape = sum(feature.size for feature in schema.features), schema.target.n_outputs
        if (len(ensemble.levels), len(ensemble.base_scores)) != shape:
            raise ValueError("its trees do not fit its features and classes")
        return ensemble

    def store(self) -> dict[str, pa.Table]:
        return {"start": self.start, "nodes": self.nodes.combine_chunks()}

    def list_learned(self) -> list[pa.Table]:
        return [self.start, self.nodes]

    @functools.cached_property
    def base_scores(self) -> Floats:
        return np.array(self.start["base_scores"][0].as_py(), np.float64)

    @functools.cached_property
    def levels(self) -> Ints:
        return np.array(self.start["levels"][0].as_py(), np.int64)

    @property
    def n_trees(self) -> int:
        return int(self.nodes["tree"][-1].as_py()) + 1 if len(self.nodes) else 0

    def keep_rounds(self, rounds: int) -> "Ensemble":
        stop = np.searchsorted(self._column("tree"), rounds * len(self.base_scores))
        return Ensemble(self.start, self.nodes[: int(stop)])

    def score(self, values: Floats2) -> Floats2:
        """Return (outputs, rows) scores for (features, rows) values."""
        return self._predictor.score(values)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.base_scores, self.levels, self.nodes, self._depths)

    def describe(self) -> str:
        return f"{self.n_trees} trees"

    def summarize(self) -> dict[str, Any]:
        return {
            "trees": self.n_trees,
            "rounds": self.n_trees // len(self.base_scores),
            "leaves": int((self._column("feature") < 0).sum()),
            "depth": int(self._depths.max(initial=0)),
            "base_scores": self.base_scores.tolist(),
        }

    def describe_features(self) -> list[dict[str, Any]]:
        features = self._column("feature")
        counts = np.bincount(features[features >= 0], minlength=len(self.levels))
        return [{"splits": count} for count in counts.tolist()]

    def validate(self) -> None:
        """Raise `ValueError` unless every walk from a root ends in a leaf, within all bounds."""
        _require(self.start.schema == START_SCHEMA and len(self.start) == 1, "start")
        _require(self.nodes.schema == NODE_SCHEMA, "node columns")
        _require(not any(column.null_count for column in self.nodes.columns), "node columns")
        _require(np.isfinite(self.base_scores), "base scores")
        _require((self.levels >= 0) & (self.levels <= MAX_BINS), "category levels")
        trees, lefts, features = map(self._column, ("tree", "left", "feature"))
        _require(np.isin(np.diff(trees, prepend=-1), (0, 1)) & (trees >= 0), "tree numbers")
        roots, is_split = np.searchsorted(trees, trees), lefts != 0
        # In breadth-first order, a tree's k-th split has the children 2k + 1 and 2k + 2.
        earlier = np.cumsum(is_split) - is_split
        _require((lefts == 2 * (earlier - earlier[roots]) + 1)[is_split], "children")
        _require((lefts > np.arange(len(trees)) - roots)[is_split], "children")
        _require(np.bincount(trees) == 2 * np.bincount(trees, is_split) + 1, "tree sizes")
        is_known = (features >= 0) & (features < len(self.levels))
        _require(np.where(is_split, is_known, features == -1), "features")
        _require(~np.isnan(self._column("threshold")), "thresholds")
        sizes = np.array([len(mask) for mask in self.nodes["categories"].to_pylist()], np.int64)
        _require(sizes == np.where(is_split, (self.levels[features] + 7) // 8, 0), "categories")
        values = self.nodes["value"].combine_chunks()
        widths, outputs = values.value_lengths().to_numpy(), self._column("output")
        _require((widths == widths[:1]) & (widths > 0), "leaf widths")
        _require((outputs >= 0) & (outputs <= len(self.base_scores) - widths), "outputs")
        _require(np.isfinite(values.flatten().to_numpy(zero_copy_only=False)), "leaf values")
        _ = self._predictor  # It has limits of its own.

    @functools.cached_property
    def _depths(self) -> Ints:
        """The depth of each tree."""
        trees, lefts = self._column("tree"), self._column("left")
        roots = np.searchsorted(trees, np.arange(self.n_trees))
        depths, level = np.zeros(self.n_trees, np.int64), roots
        for depth in range(1, MAX_DEPTH + 2):
            parents = level[lefts[level] > 0]
            depths[trees[parents]] = depth
            firsts = roots[trees[parents]] + lefts[parents]
            level = np.concatenate([firsts, firsts + 1])
        _require(len(level) == 0, "depths")
        return depths

    def _column(self, name: str) -> Array:
        column: Array = self.nodes[name].to_numpy()
        return column


def _require(condition: Array | bool, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its {what} are not valid")
