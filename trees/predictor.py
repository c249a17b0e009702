"""The compiled batch predictor.

Values are first binned by the thresholds that the model uses. Every split, on numbers or on
categories, is then one test of a bit, and a leaf is a node that leads to itself. So a block of
rows walks a tree level by level with no branch on the data, and the rows' loads overlap.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from ..core.intrinsics import Pointer, pointer
from ..core.jit import Bytes2, Floats2, Indices, Indices2, Ints, Ints2, Out, inline, kernel
from ..tables.sparse import SparseRows
from .binning import N_BINS, Bins, category_edges

_BLOCK_ROWS = 256
#: Below this depth, few of a block's rows are still on their way. Each goes on alone.
_LEVELS = 10
#: The most bins that a batch of sparse rows is spread over at a time.
_SPARSE_CELLS = 1 << 22


class _TooManyThresholdsError(ValueError):
    pass


def make_predictors(levels: Ints, nodes: pa.Table, depths: Ints) -> "list[Predictor]":
    """Return predictors for runs of the trees. One is enough, unless training was continued."""
    try:
        return [Predictor(levels, nodes, depths)] if len(depths) else []
    except _TooManyThresholdsError:
        if (half := len(depths) // 2) == 0:
            raise
    trees = nodes["tree"].to_numpy()
    cut = int(np.searchsorted(trees, trees[0] + half))
    first = make_predictors(levels, nodes[:cut], depths[:half])
    return first + make_predictors(levels, nodes[cut:], depths[half:])


class Predictor:
    def __init__(self, levels: Ints, nodes: pa.Table, depths: Ints) -> None:
        names = "tree", "output", "left", "feature", "threshold", "missing_left"
        trees, outputs, lefts, features, thresholds, missing_left = (
            nodes[name].to_numpy() for name in names
        )
        trees = trees - trees[0]
        roots = np.searchsorted(trees, np.arange(len(depths)))
        self._trees = np.stack([roots, depths, outputs[roots]], axis=1)
        self._values = nodes["value"].combine_chunks().flatten().to_numpy().reshape(len(nodes), -1)
        # Only the features that have splits are binned. A leaf reads the first.
        self._used, places = np.unique(np.maximum(features, 0).astype(int), return_inverse=True)
        self._places = np.full(len(levels), -1)
        self._places[self._used] = np.arange(len(self._used))

        goes_right = np.zeros((len(nodes), N_BINS // 8), np.uint8)
        tails = np.packbits(~np.tri(N_BINS, dtype=bool), axis=1, bitorder="little")
        by_feature = np.argsort(features, kind="stable")
        bounds = np.searchsorted(features[by_feature], [self._used, self._used + 1])
        edges = []
        for feature, start, stop in zip(self._used, *bounds, strict=True):
            splits, n_levels = by_feature[start:stop], levels[feature]
            if n_levels:
                edges.append(category_edges(n_levels))
                goes_right[splits] = _invert_categories(nodes["categories"].take(splits), n_levels)
                continue
            # Nothing exceeds infinity, so that threshold needs no edge.
            edges.append(np.unique(thresholds[splits][thresholds[splits] < np.inf]))
            if len(edges[-1]) > N_BINS - 2:
                raise _TooManyThresholdsError(f"a tree has too many cuts of feature {feature}")
            goes_right[splits] = tails[np.searchsorted(edges[-1], thresholds[splits]) + 1]
        goes_right[:, 0] |= (lefts > 0) & ~missing_left
        self._goes_right = goes_right.view("<u4").astype(np.uint32, copy=False)
        self._bins = Bins.from_edges(edges, levels[self._used] > 0)
        following = np.where(lefts > 0, roots[trees] + lefts, np.arange(len(nodes)))
        self._steps = np.stack([places, following], axis=1).astype(np.uint32)

    def add_scores(self, values: Floats2, scores: Floats2) -> None:
        columns = np.empty((len(self._used), values.shape[1]), np.uint8)
        self._bins.assign(values, 0, columns, self._used)
        self._add(columns, 0, scores)

    def add_sparse_scores(self, rows: SparseRows, scores: Floats2) -> None:
        zero_bins, step = self._bins.find_zero_bins(), max(1, _SPARSE_CELLS // len(self._used))
        for start in range(0, len(rows), step):
            own = rows.select(slice(start, start + step))
            places = self._places[own.columns]
            is_used, columns = places >= 0, np.repeat(zero_bins[:, None], len(own), axis=1)
            found = self._bins.assign_entries(places[is_used], own.values[is_used])
            columns[places[is_used], own.list_rows()[is_used]] = found
            self._add(columns, start, scores)

    def _add(self, columns: Bytes2, first: int, scores: Floats2) -> None:
        model = self._trees, self._steps, self._goes_right, self._values
        block = np.empty((len(columns), _BLOCK_ROWS), np.uint8)
        _add_trees(columns, *model, first, block, np.empty(_BLOCK_ROWS, np.uint32), scores)


def _invert_categories(masks: pa.ChunkedArray, n_levels: int) -> Bytes2:
    """Turn masks of the levels that go left into masks of the bins that go right."""
    packed = np.frombuffer(b"".join(masks.to_pylist()), np.uint8).reshape(-1, (n_levels + 7) // 8)
    goes_left = np.unpackbits(packed, axis=1, count=n_levels, bitorder="little")
    goes_right = np.zeros((len(packed), N_BINS), np.uint8)
    goes_right[:, 1 : n_levels + 1] = 1 - goes_left
    return np.packbits(goes_right, axis=1, bitorder="little")


@inline
def _follow(node: Any, bins: Pointer, step: Pointer, masks: Pointer) -> Any:
    b = np.int64(bins[np.int64(step[2 * node]) * _BLOCK_ROWS])
    return step[2 * node + 1] + ((np.int64(masks[8 * node + (b >> 5)]) >> (b & 31)) & 1)


@kernel
def _add_trees(
    columns: Bytes2,
    trees: Ints2,
    steps: Indices2,
    goes_right: Indices2,
    values: Floats2,
    first: int,
    block: Out[Bytes2],
    at: Out[Indices],
    scores: Out[Floats2],
) -> None:
    """`trees` has (root, depth, output) and `steps` (feature, left child). The rest is scratch."""
    n_features, n_rows = columns.shape
    bins, step, masks = pointer(block, 0), pointer(steps, 0), pointer(goes_right, 0)
    for start in range(0, n_rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, n_rows - start)
        for feature in range(n_features):
            source = columns[feature, start:]
            for i in range(count):
                bins[feature * _BLOCK_ROWS + i] = source[i]
        for tree in range(len(trees)):
            for i in range(count):
                at[i] = trees[tree, 0]
            for _ in range(min(trees[tree, 1], _LEVELS)):
                for i in range(count):
                    at[i] = _follow(np.int64(at[i]), pointer(bins, i), step, masks)
            for i in range(count if trees[tree, 1] > _LEVELS else 0):
                while step[2 * np.int64(at[i]) + 1] != at[i]:
                    at[i] = _follow(np.int64(at[i]), pointer(bins, i), step, masks)
            for k in range(values.shape[1]):
                out = scores[trees[tree, 2] + k, first + start :]
                for i in range(count):
                    out[i] += values[at[i], k]
