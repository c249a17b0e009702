"""Trees as rows of an Arrow table: the one form in which they are sent, hashed and saved."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..core.jit import Floats, Floats2
from .binning import Bins
from .records import FEATURE, LAST_BIN, MASK, unpack_masks
from .shape import Shape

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


@dataclass(frozen=True, eq=False)
class Figures:
    """A row for each node of a shape."""

    gains: Floats
    covers: Floats
    values: Floats2


def to_batch(tree: int, output: int, shape: Shape, bins: Bins, figures: Figures) -> pa.RecordBatch:
    order, n_nodes = shape.nodes, len(shape.nodes)
    positions = np.empty(len(shape.lefts), np.int32)
    positions[order] = np.arange(n_nodes)
    lefts, records = shape.lefts[order], shape.records[order]
    features, is_split = records[:, FEATURE], lefts > 0
    on_category = is_split & bins.is_categorical[features]
    n_levels = (bins.widths[features] - 1) * on_category
    levels = unpack_masks(records[on_category])[:, 1:]
    levels &= np.arange(levels.shape[1]) < n_levels[on_category, None]
    masks, sizes = np.packbits(levels, axis=1, bitorder="little"), (n_levels + 7) // 8
    data = masks[np.arange(masks.shape[1]) < sizes[on_category, None]]
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
    categories = pa.Array.from_buffers(pa.binary(), n_nodes, buffers)
    values = figures.values[order]
    columns = [
        np.full(n_nodes, tree, np.int32),
        np.full(n_nodes, output, np.int32),
        positions[lefts],
        np.where(is_split, features, -1).astype(np.int32),
        np.where(is_split & ~on_category, bins.edges[features, records[:, LAST_BIN] - 1], 0.0),
        is_split & (records[:, MASK] & 1).astype(bool),
        categories,
        np.where(is_split, figures.gains[order], 0.0),
        figures.covers[order],
        pa.ListArray.from_arrays(np.arange(n_nodes + 1) * values.shape[1], values.reshape(-1)),
    ]
    return pa.record_batch(columns, schema=NODE_SCHEMA)
