"""Trees as rows of an Arrow table: the one form in which they are sent, hashed and saved."""

import numpy as np
import pyarrow as pa

from ..core.jit import Floats, Ints
from .binning import Bins
from .grower import Shape, unpack_masks
from .splits import FEATURE, LAST_BIN, MASK

#: A tree's nodes are adjacent, in breadth-first order.
NODE_SCHEMA = pa.schema(
    [
        pa.field("tree", pa.int32(), False),
        # The first score that the tree's values are added to.
        pa.field("output", pa.int32(), False),
        # The left child's position in its tree, or 0 for a leaf. The right child follows it.
        pa.field("left", pa.int32(), False),
        # -1 for a leaf.
        pa.field("feature", pa.int32(), False),
        # A number goes left if it is at most this.
        pa.field("threshold", pa.float64(), False),
        pa.field("missing_left", pa.bool_(), False),
        # For a categorical split: bit i, lowest first, is set if level i goes left.
        pa.field("categories", pa.binary(), False),
        pa.field("gain", pa.float64(), False),
        # The sum of the hessians of the rows that trained the node.
        pa.field("cover", pa.float64(), False),
        # What the node adds to the scores if it is a leaf, with the learning rate applied.
        pa.field("value", pa.list_(pa.float64()), False),
    ]
)


def list_levels(lefts: Ints) -> list[Ints]:
    """Return the nodes of each depth, from left to right."""
    levels = [np.zeros(1, np.int64)]
    while len(firsts := lefts[levels[-1]][lefts[levels[-1]] > 0]):
        levels.append(np.stack([firsts, firsts + 1], axis=1).reshape(-1))
    return levels


def to_batch(
    tree: int, output: int, shape: Shape, bins: Bins, order: Ints, figures: list[Floats]
) -> pa.RecordBatch:
    """Describe a tree with its nodes in `order`. `figures` are its gains, covers and values."""
    n_nodes = len(order)
    positions = np.empty(n_nodes, np.int32)
    positions[order] = np.arange(n_nodes)
    lefts, records = shape.lefts[order], shape.records[order]
    features, is_split = records[:, FEATURE], lefts > 0
    on_category = is_split & bins.is_categorical[features]
    categories = [b""] * n_nodes
    for node, goes_left in zip(
        np.flatnonzero(on_category), unpack_masks(records[on_category]), strict=True
    ):
        levels = goes_left[1 : bins.widths[features[node]]]
        categories[node] = np.packbits(levels, bitorder="little").tobytes()
    gains, covers, values = (column[order] for column in figures)
    columns = [
        np.full(n_nodes, tree, np.int32),
        np.full(n_nodes, output, np.int32),
        positions[lefts],
        np.where(is_split, features, -1).astype(np.int32),
        np.where(is_split & ~on_category, bins.edges[features, records[:, LAST_BIN] - 1], 0.0),
        (records[:, MASK] & 1).astype(bool),
        categories,
        gains,
        covers,
        pa.ListArray.from_arrays(np.arange(n_nodes + 1, dtype=np.int32), values),
    ]
    return pa.record_batch(columns, schema=NODE_SCHEMA)
