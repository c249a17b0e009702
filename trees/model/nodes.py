"""Trees as rows of an Arrow table: the one form in which they are sent, hashed and saved."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array, Ints, Ints2
from ...tables.schema.schema import non_null_schema
from ..binning.bins import BinMapper
from ..structure import FEATURE, LAST_BIN, MASK, Tree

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


def to_node_table(trees: Sequence[Tree], bins: BinMapper) -> pa.Table:
    """Return the trees in `NODE_SCHEMA`, with thresholds and levels in place of bins."""
    if not trees:
        return NODE_SCHEMA.empty_table()

    def join(read: Callable[[Tree], Array]) -> Array:
        return np.concatenate([read(tree).take(tree.structure.nodes, axis=0) for tree in trees])

    sizes = np.array([len(tree.structure.nodes) for tree in trees])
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
        np.where(is_split, features, -1).astype(np.int32),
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
