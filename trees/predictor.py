"""The compiled batch predictor.

Values are first binned by the thresholds that the model uses. Every split, on numbers or on
categories, is then one test of a bit, and a leaf is a node that leads to itself. So a block of
rows walks a tree level by level with no branch on the data, and the rows' loads overlap.
"""

import numpy as np
import pyarrow as pa

from ..core.intrinsics import pointer
from ..core.jit import Bytes2, Floats, Floats2, Indices, Indices2, Ints, Ints2, Out, kernel
from .binning import N_BINS, Bins, category_edges

_BLOCK_ROWS = 256


class Predictor:
    def __init__(self, base_scores: Floats, levels: Ints, nodes: pa.Table, depths: Ints) -> None:
        names = "tree", "output", "left", "feature", "threshold", "missing_left"
        trees, outputs, lefts, features, thresholds, missing_left = (
            nodes[name].to_numpy() for name in names
        )
        roots = np.searchsorted(trees, np.arange(len(depths)))
        self._base_scores = base_scores
        self._trees = np.stack([roots, depths, outputs[roots]], axis=1)
        values = nodes["value"].combine_chunks().flatten().to_numpy()
        self._values = values.reshape(len(nodes), -1 if len(nodes) else 1)

        goes_right = np.zeros((len(nodes), N_BINS // 8), np.uint8)
        tails = np.packbits(~np.tri(N_BINS, dtype=bool), axis=1, bitorder="little")
        by_feature = np.argsort(features, kind="stable")
        bounds = np.searchsorted(features[by_feature], np.arange(len(levels) + 1))
        edges = []
        for feature, n_levels in enumerate(levels):
            splits = by_feature[bounds[feature] : bounds[feature + 1]]
            if n_levels:
                edges.append(category_edges(n_levels))
                goes_right[splits] = _invert_categories(nodes["categories"].take(splits), n_levels)
                continue
            # Nothing exceeds infinity, so that threshold needs no edge.
            edges.append(np.unique(thresholds[splits][thresholds[splits] < np.inf]))
            if len(edges[-1]) > N_BINS - 2:
                raise ValueError(f"feature {feature} has more than {N_BINS - 2} thresholds")
            goes_right[splits] = tails[np.searchsorted(edges[-1], thresholds[splits]) + 1]
        goes_right[:, 0] |= (lefts > 0) & ~missing_left
        self._goes_right = goes_right.view("<u4").astype(np.uint32, copy=False)
        self._bins = Bins.from_edges(edges, levels > 0)
        following = np.where(lefts > 0, roots[trees] + lefts, np.arange(len(nodes)))
        self._steps = np.stack([np.maximum(features, 0), following], axis=1).astype(np.uint32)

    def score(self, values: Floats2) -> Floats2:
        columns = np.empty(values.shape, np.uint8)
        self._bins.assign(values, 0, columns)
        scores = np.repeat(self._base_scores[:, None], values.shape[1], axis=1)
        model = self._trees, self._steps, self._goes_right, self._values
        block = np.empty((len(values), _BLOCK_ROWS), np.uint8)
        _add_trees(columns, *model, block, np.empty(_BLOCK_ROWS, np.uint32), scores)
        return scores


def _invert_categories(masks: pa.ChunkedArray, n_levels: int) -> Bytes2:
    """Turn masks of the levels that go left into masks of the bins that go right."""
    packed = np.frombuffer(b"".join(masks.to_pylist()), np.uint8).reshape(-1, (n_levels + 7) // 8)
    goes_left = np.unpackbits(packed, axis=1, count=n_levels, bitorder="little")
    goes_right = np.zeros((len(packed), N_BINS), np.uint8)
    goes_right[:, 1 : n_levels + 1] = 1 - goes_left
    return np.packbits(goes_right, axis=1, bitorder="little")


@kernel
def _add_trees(
    columns: Bytes2,
    trees: Ints2,
    steps: Indices2,
    goes_right: Indices2,
    values: Floats2,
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
            for _ in range(trees[tree, 1]):
                for i in range(count):
                    node = np.int64(at[i])
                    b = np.int64(bins[np.int64(step[2 * node]) * _BLOCK_ROWS + i])
                    bit = (np.int64(masks[8 * node + (b >> 5)]) >> (b & 31)) & 1
                    at[i] = step[2 * node + 1] + bit
            for k in range(values.shape[1]):
                out = scores[trees[tree, 2] + k, start:]
                for i in range(count):
                    out[i] += values[at[i], k]
