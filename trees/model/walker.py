"""Predicting by the thresholds themselves, for a tree with more of them than a byte can number.

Only an imported tree is like that, as from XGBoost's exact method.
"""

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Floats2, Ints
from ...tables.shards.sparse import SparseRows

#: The most values that a batch of sparse rows is spread over at a time.
_SPARSE_CELLS = 1 << 20


class TreeWalker:
    """One tree, with the methods of `TreePredictor`. All rows take each step together."""

    def __init__(self, levels: Ints, nodes: pa.Table) -> None:
        names = "left", "feature", "threshold", "missing_left"
        self._splits = [nodes[name].to_numpy() for name in names]
        self._values = np.array(nodes["value"].to_pylist()).T
        self._output, self._levels = nodes["output"][0].as_py(), levels
        masks = nodes["categories"].to_pylist()
        self._bits = np.unpackbits(np.frombuffer(b"".join(masks), np.uint8), bitorder="little")
        self._first_bits = 8 * np.cumsum([0, *map(len, masks)])

    def add_scores(self, values: Floats2, scores: Floats2) -> None:
        lefts, features, thresholds, missing_left = self._splits
        rows, at = np.arange(values.shape[1]), np.zeros(values.shape[1], np.int64)
        while len(rows := rows[lefts[at[rows]] > 0]):
            nodes = at[rows]
            x = values[features[nodes], rows]
            goes_left = np.where(np.isnan(x), missing_left[nodes], x <= thresholds[nodes])
            is_level = (self._levels[features[nodes]] > 0) & ~np.isnan(x)
            goes_left[is_level] = self._bits[(self._first_bits[nodes] + x)[is_level].astype(int)]
            at[rows] = lefts[nodes] + ~goes_left
        scores[self._output :][: len(self._values)] += self._values[:, at]

    def add_sparse_scores(self, rows: SparseRows, scores: Floats2) -> None:
        step = max(1, _SPARSE_CELLS // len(self._levels))
        for start in range(0, len(rows), step):
            block = rows.select(slice(start, start + step)).to_block(len(self._levels))
            self.add_scores(block, scores[:, start : start + step])
