"""Trees as rows of an Arrow table: the one form in which they are sent, hashed and saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array, Floats, Floats2, Ints, Ints2
from ..binning import Bins
from ..records import FEATURE, LAST_BIN, MASK
from ..shape import Shape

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


@dataclass(frozen=True, eq=False)
class Tree:
    number: int
    #: The first score that it adds to.
    output: int
    shape: Shape
    figures: Figures


def to_table(trees: Sequence[Tree], bins: Bins) -> pa.Table:
    if not trees:
        return NODE_SCHEMA.empty_table()

    def join(read: Callable[[Tree], Array]) -> Array:
        return np.concatenate([read(tree).take(tree.shape.nodes, axis=0) for tree in trees])

    sizes = np.array([len(tree.shape.nodes) for tree in trees])
    records, is_split = join(lambda t: t.shape.records), join(lambda t: t.shape.lefts) > 0
    features, values = records[:, FEATURE], join(lambda t: t.figures.values)
    on_category = is_split & bins.is_categorical[features]
    # In breadth-first order, a tree's k-th split has the children 2k + 1 and 2k + 2.
    earlier: Array = np.cumsum(is_split) - is_split
    lefts = 2 * (earlier - np.repeat(earlier[np.cumsum(sizes) - sizes], sizes)) + 1
    columns = [
        np.repeat(np.array([tree.number for tree in trees], np.int32), sizes),
        np.repeat(np.array([tree.output for tree in trees], np.int32), sizes),
        np.where(is_split, lefts, 0).astype(np.int32),
        np.where(is_split, features, -1).astype(np.int32),
        np.where(is_split & ~on_category, bins.edges[features, records[:, LAST_BIN] - 1], 0.0),
        is_split & (records[:, MASK] & 1).astype(bool),
        _list_categories(records, (bins.widths[features] - 1) * on_category),
        np.where(is_split, join(lambda t: t.figures.gains), 0.0),
        join(lambda t: t.figures.covers),
        pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.reshape(-1)),
    ]
    return pa.table(columns, schema=NODE_SCHEMA)


def _list_categories(records: Ints2, n_levels: Ints) -> pa.Array:
    """Level `i` is bin `i + 1`. A mask has as many bytes as its levels need."""
    chosen, sizes = np.flatnonzero(n_levels), (n_levels + 7) // 8
    by_bin = np.asarray(records[chosen, MASK:], "<i8", order="C").view(np.uint8)
    masks = by_bin >> 1
    masks[:, :-1] |= by_bin[:, 1:] << 7
    data = masks[np.arange(masks.shape[1]) < sizes[chosen, None]]
    starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
    data[starts[chosen + 1] - 1] &= (255 >> (-n_levels[chosen] % 8)).astype(np.uint8)
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(records), buffers)
