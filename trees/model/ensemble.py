"""A trained ensemble, and the checks that stand between a saved one and the predictor's kernel.

Its trees are rows of an Arrow table: the one form in which they are sent, hashed and saved.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Floats, Floats2, Ints, Ints2
from ...core.cpu.simd import ROUTED_ROWS
from ...core.cpu.threads import local_pool
from ...core.tensors import to_numpy
from ...tables.schema.schema import Schema, non_null_schema
from ...tables.shards.sparse import SparseRows
from ..binning.bins import N_BINS, BinMapper
from ..binning.categories import CategoryGroups
from ..settings import MAX_DEPTH, MAX_LEVELS
from ..structure import FEATURE, LAST_BIN, MASK, Tree
from .predictor import TreePredictor

#: Threads share a small batch if its blocks of rows, times the trees, are this many.
_SHARED_BLOCK_TREES = 200
#: A tree's nodes are adjacent, in breadth-first order.
NODE_SCHEMA = non_null_schema(
    tree=pa.int32(),
    # The first score that the tree's values are added to.
    output=pa.int32(),
    # The left child's position in its tree, or 0 for a leaf. The right child follows it.
    left=pa.int32(),
    # -1 for a leaf.
    feature=pa.int32(),
    # A number goes left if it is at most this.
    threshold=pa.float64(),
    missing_left=pa.bool_(),
    # For a categorical split: bit i, lowest first, is set if level i goes left.
    categories=pa.binary(),
    gain=pa.float64(),
    # The sum of the hessians of the rows that trained the node.
    cover=pa.float64(),
    # What the node adds to the scores if it is a leaf, with the learning rate applied.
    value=pa.list_(pa.float64()),
)
#: What an ensemble has besides its nodes, in one row.
#: `levels` is 0 for a numeric feature. A category's level is its code, unless its feature
#: has a size in `group_sizes`: then it is in that feature's run of `groups`.
START_SCHEMA = non_null_schema(
    base_scores=pa.list_(pa.float64()),
    levels=pa.list_(pa.int32()),
    group_sizes=pa.list_(pa.int32()),
    groups=pa.list_(pa.uint8()),
)
#: The same, if a feature has two bytes.
_TWO_BYTE_START_SCHEMA = START_SCHEMA.set(3, START_SCHEMA.field(3).with_type(pa.list_(pa.uint16())))
#: What exports need to know of the training rows, in one row. It is no part of the fingerprint.
TRAINING_SCHEMA = non_null_schema(rerouted=pa.list_(pa.float64()), is_sparse=pa.bool_())


def make_training_table(rerouted: Floats, is_sparse: bool) -> pa.Table:
    return pa.table([[rerouted], [is_sparse]], schema=TRAINING_SCHEMA)


def to_node_table(trees: Sequence[Tree], bins: BinMapper) -> pa.Table:
    """Return the trees in `NODE_SCHEMA`, with thresholds and levels in place of bins."""
    if not trees:
        return NODE_SCHEMA.empty_table()

    def join(read: Callable[[Tree], Array]) -> Array:
        return np.asarray(np.concatenate([*map(read, trees)]).take(reached, axis=0))

    listed = [tree.structure.nodes for tree in trees]
    sizes, lengths = np.array([*map(len, listed)]), [len(tree.covers) for tree in trees]
    reached = np.concatenate(listed) + np.repeat(np.cumsum(lengths) - lengths, sizes)
    splits, is_split = join(lambda t: t.structure.splits), join(lambda t: t.structure.lefts) > 0
    features, values = splits[:, FEATURE], join(lambda t: t.values)
    on_category = is_split & bins.is_categorical[features]
    # In breadth-first order, a tree's k-th split has the children 2k + 1 and 2k + 2.
    n_before: Array = np.cumsum(is_split) - is_split
    lefts = 2 * (n_before - np.repeat(n_before[np.cumsum(sizes) - sizes], sizes)) + 1
    columns = [
        np.repeat(np.array([tree.number for tree in trees], np.int32), sizes),
        np.repeat(np.array([tree.output for tree in trees], np.int32), sizes),
        np.where(is_split, lefts, 0).astype(np.int32),
        np.where(is_split, bins.sources[features], -1).astype(np.int32),
        np.where(is_split & ~on_category, bins.edges[features, splits[:, LAST_BIN] - 1], 0.0),
        is_split & (splits[:, MASK] & 1).astype(bool),
        _pack_categories(splits, (bins.n_bins[features] - 1) * on_category),
        np.where(is_split, join(lambda t: t.gains), 0.0),
        join(lambda t: t.covers),
        pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.reshape(-1)),
    ]
    return pa.table(columns, schema=NODE_SCHEMA)


def _pack_categories(splits: Ints2, n_levels: Ints) -> pa.Array:
    """Return the `categories` column. Level `i` is bin `i + 1`, and a mask has no spare bytes."""
    nodes, sizes = np.flatnonzero(n_levels), (n_levels + 7) // 8
    by_bin = np.asarray(splits[nodes, MASK:], "<i8", order="C").view(np.uint8)
    masks = by_bin >> 1
    masks[:, :-1] |= by_bin[:, 1:] << 7
    data = masks[np.arange(masks.shape[1]) < sizes[nodes, None]]
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    data[starts[nodes + 1] - 1] &= (255 >> (-n_levels[nodes] % 8)).astype(np.uint8)
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(splits), buffers)


def make_start_table(base_scores: Floats, bins: BinMapper, groups: CategoryGroups) -> pa.Table:
    levels = np.where(bins.is_categorical, bins.n_bins - 1, 0)
    return pack_start(base_scores, levels[bins.first_copies], groups)


def pack_start(base_scores: Floats, levels: Ints, groups: CategoryGroups) -> pa.Table:
    columns = base_scores, levels, groups.sizes, groups.levels[0]
    schema = _TWO_BYTE_START_SCHEMA if (levels >= N_BINS).any() else START_SCHEMA
    return pa.table([[column.tolist()] for column in columns], schema=schema)


def list_one_byte(nodes: pa.Table, grouped: Ints) -> list[int]:
    """Return those of the grouped features that these nodes split by no more than 255 levels."""
    is_short = pc.binary_length(nodes["categories"]).to_numpy() <= N_BINS // 8
    return list(np.intersect1d(nodes["feature"].to_numpy()[is_short], grouped).tolist())


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trained trees. A row's scores are the base scores, plus its leaf's value in each tree."""

    start: pa.Table
    nodes: pa.Table
    #: For each feature, the share of the training rows that its splits would send another way in
    #: XGBoost. None if that was not counted.
    rerouted: Floats | None = None
    #: Whether it was trained on a sparse matrix.
    is_sparse: bool = False

    family = "trees"
    needs_finite = False

    @classmethod
    def restore(cls, schema: Schema, tables: Mapping[str, pa.Table]) -> Self:
        """Undo `store`. Raises `ValueError` unless the parts fit together."""
        ensemble = cls(tables["start"], tables["nodes"])
        if "training" in tables:
            ensemble = ensemble.add_training(tables["training"])
        ensemble.validate()
        shape = sum(feature.size for feature in schema.features), schema.target.n_outputs
        if (len(ensemble.levels), len(ensemble.base_scores)) != shape:
            raise ValueError("its trees do not fit its features and classes")
        counts = np.array([len(feature.vocabulary or ()) for feature in schema.features])
        sizes, is_text = ensemble.groups.sizes, [f.kind.is_categorical for f in schema.features]
        _require((ensemble.levels > 0) == is_text, "category levels")
        _require(np.where(sizes, sizes == counts, ensemble.levels >= counts), "category levels")
        return ensemble

    def store(self) -> dict[str, pa.Table]:
        tables = {"start": self.start, "nodes": self.nodes.combine_chunks()}
        if self.rerouted is not None:
            tables["training"] = make_training_table(self.rerouted, self.is_sparse)
        return tables

    def add_training(self, table: pa.Table) -> Self:
        """Return it with what `make_training_table` was given."""
        (row,) = table.select(TRAINING_SCHEMA.names).cast(TRAINING_SCHEMA).to_pylist()
        return replace(self, rerouted=np.array(row["rerouted"], float), is_sparse=row["is_sparse"])

    def list_learned(self) -> list[pa.Table]:
        return [self.start, self.nodes]

    @functools.cached_property
    def base_scores(self) -> Floats:
        return np.array(self.start["base_scores"][0].as_py(), np.float64)

    @functools.cached_property
    def levels(self) -> Ints:
        return np.array(self.start["levels"][0].as_py(), np.int64)

    @functools.cached_property
    def groups(self) -> CategoryGroups:
        sizes = to_numpy(self.start["group_sizes"][0].values).astype(np.int64)
        return CategoryGroups(sizes, to_numpy(self.start["groups"][0].values)[None])

    @functools.cached_property
    def n_trees(self) -> int:
        return int(self.nodes["tree"][-1].as_py()) + 1 if len(self.nodes) else 0

    @property
    def tree_width(self) -> int:
        """The outputs that one tree adds to."""
        return len(self.nodes["value"][0]) if len(self.nodes) else 1

    @property
    def n_rounds(self) -> int:
        return self.n_trees * self.tree_width // len(self.base_scores)

    def keep_rounds(self, rounds: int) -> "Ensemble":
        n_trees = rounds * len(self.base_scores) // self.tree_width
        n_nodes = int(np.searchsorted(self._column("tree"), n_trees))
        return replace(self, nodes=self.nodes[:n_nodes])

    def to_levels(self, values: Floats2) -> Floats2:
        """Return (features, rows) values with levels in place of the categories' codes."""
        features, starts, levels = self._level_table
        if len(features):
            values = values.copy()
            positions = np.fmin(values[features] + starts, len(levels) - 1)
            values[features] = levels[positions.astype(int)]
        return values

    @functools.cached_property
    def _level_table(self) -> tuple[Ints, Ints2, Floats]:
        """The grouped features, where each one's levels start, and all the levels and then NaN."""
        sizes, features = self.groups.sizes, np.flatnonzero(self.groups.sizes)
        starts = (np.cumsum(sizes) - sizes)[features, None]
        return features, starts, np.append(self.groups.levels[0].astype(float), np.nan)

    def score(self, values: Floats2) -> Floats2:
        """Return (outputs, rows) scores for (features, rows) values."""
        return self.score_levels(self.to_levels(values))

    def score_on(self, values: Floats2, threads: int) -> Floats2:
        """`score` on up to this many threads, if the rows are enough to repay waking them."""
        n_blocks = -(-values.shape[1] // ROUTED_ROWS)
        if threads == 1 or n_blocks < 2 or n_blocks * self.n_trees < _SHARED_BLOCK_TREES:
            return self.score(values)
        step = -(-n_blocks // threads) * ROUTED_ROWS
        scores = np.empty((len(self.base_scores), values.shape[1]))
        starts = iter(range(0, values.shape[1], step))

        def score_parts(_thread: int, counter: Ints) -> None:
            counter[0] = 1  # The helpers begin only once it has moved.
            for start in starts:
                part = slice(start, start + step)
                scores[:, part] = self.score(np.ascontiguousarray(values[:, part]))

        local_pool(threads).run(score_parts)
        return scores

    def score_levels(self, values: Floats2) -> Floats2:
        """`score` for values whose categories are levels already."""
        scores = self.base_scores[:, None].repeat(values.shape[1], axis=1)
        if self._predictor:
            self._predictor.add_scores(values, scores)
        return scores

    def score_sparse(self, rows: SparseRows) -> Floats2:
        scores = np.repeat(self.base_scores[:, None], len(rows), axis=1)
        if self._predictor:
            self._predictor.add_sparse_scores(rows, scores)
        return scores

    @functools.cached_property
    def _predictor(self) -> TreePredictor | None:
        return TreePredictor(self.levels, self.nodes, self._depths) if self.n_trees else None

    def sum_gains(self) -> Floats:
        """Return each feature's gain over all its splits."""
        features, gains = self._column("feature"), self._column("gain")
        return np.bincount(features + 1, gains, len(self.levels) + 1)[1:].astype(np.float64)

    def describe(self) -> str:
        return f"{self.n_trees} trees"

    def summarize(self) -> dict[str, Any]:
        return {
            "trees": self.n_trees,
            "rounds": self.n_rounds,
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
        is_start = self.start.schema in (START_SCHEMA, _TWO_BYTE_START_SCHEMA)
        _require(is_start and len(self.start) == 1, "start")
        _require(self.nodes.schema == NODE_SCHEMA, "node columns")
        _require(not any(column.null_count for column in self.nodes.columns), "node columns")
        _require(np.isfinite(self.base_scores), "base scores")
        _require((self.levels >= 0) & (self.levels <= MAX_LEVELS), "category levels")
        if (shares := self.rerouted) is not None:
            _require(
                len(shares) == len(self.levels) and bool((shares >= 0).all()), "rerouted shares"
            )
        sizes, groups = self.groups.sizes, self.groups.levels[0]
        _require(len(sizes) == len(self.levels) and sizes.min(initial=0) >= 0, "groups")
        _require(sizes.sum() == len(groups), "groups")
        _require(groups < np.repeat(self.levels, sizes), "groups")
        trees, lefts, features = map(self._column, ("tree", "left", "feature"))
        _require(np.isin(np.diff(trees, prepend=-1), (0, 1)) & (trees >= 0), "tree numbers")
        roots, is_split = np.searchsorted(trees, trees), lefts != 0
        # In breadth-first order, a tree's k-th split has the children 2k + 1 and 2k + 2.
        n_before = np.cumsum(is_split) - is_split
        _require((lefts == 2 * (n_before - n_before[roots]) + 1)[is_split], "children")
        _require((lefts > np.arange(len(trees)) - roots)[is_split], "children")
        _require(np.bincount(trees) == 2 * np.bincount(trees, is_split) + 1, "tree sizes")
        is_known = (features >= 0) & (features < len(self.levels))
        _require(np.where(is_split, is_known, features == -1), "features")
        _require(~np.isnan(self._column("threshold")), "thresholds")
        sizes = to_numpy(pc.binary_length(self.nodes["categories"]))
        _require(sizes == np.where(is_split, (self.levels[features] + 7) // 8, 0), "categories")
        values = self.nodes["value"].combine_chunks()
        widths, outputs = to_numpy(values.value_lengths()), self._column("output")
        _require((widths == widths[:1]) & (widths > 0), "leaf widths")
        _require((outputs >= 0) & (outputs <= len(self.base_scores) - widths), "outputs")
        _require(np.isfinite(to_numpy(values.flatten())), "leaf values")
        _ = self._depths  # They have a limit too.

    @functools.cached_property
    def _depths(self) -> Ints:
        trees, lefts = self._column("tree"), self._column("left")
        roots = np.searchsorted(trees, np.arange(self.n_trees))
        depths, layer = np.zeros(self.n_trees, np.int64), roots
        for depth in range(1, MAX_DEPTH + 2):
            parents = layer[lefts[layer] > 0]
            if not len(parents):
                return depths
            depths[trees[parents]] = depth
            firsts = roots[trees[parents]] + lefts[parents]
            layer = np.concatenate([firsts, firsts + 1])
        raise ValueError("its depths are not valid")

    def _column(self, name: str) -> Array:
        return to_numpy(self.nodes[name])


def _require(condition: Array | bool, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its {what} are not valid")
