"""A network's state as pieces of named arrays, which any grid can save and any other can load."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from ..core.jit import Array

#: The slots of a parameter. The optimizer's states have the numbers from 1.
WEIGHTS, BEST = 0, -1

PIECE_SCHEMA = pa.schema(
    [
        pa.field("name", pa.string(), False),
        pa.field("slot", pa.int32(), False),
        pa.field("offset", pa.int64(), False),
        pa.field("values", pa.large_list(pa.float32()), False),
    ]
)


class Piece(NamedTuple):
    """A flat view of a parameter's elements from `offset` on, in one slot."""

    name: str
    slot: int
    offset: int
    values: Array


def save_pieces(pieces: Iterable[Piece]) -> pa.Table:
    """Return a table that views the pieces, and so changes with them until it is sent or copied."""
    batches = [
        pa.record_batch(
            [[name], [slot], [offset], pa.LargeListArray.from_arrays([0, len(values)], values)],
            schema=PIECE_SCHEMA,
        )
        for name, slot, offset, values in pieces
    ]
    return pa.Table.from_batches(batches, PIECE_SCHEMA)


def load_pieces(table: pa.Table, pieces: Iterable[Piece]) -> None:
    """Fill the pieces with whatever of theirs the table has."""
    saved = collections.defaultdict(list)
    for name, slot, offset, values in zip(*table.columns, strict=True):
        saved[name.as_py(), slot.as_py()].append((offset.as_py(), values.values.to_numpy()))
    for name, slot, offset, own in pieces:
        for first, values in saved[name, slot]:
            start, stop = max(first, offset), min(first + len(values), offset + len(own))
            if start < stop:
                own[start - offset : stop - offset] = values[start - first : stop - first]
