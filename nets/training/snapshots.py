"""A network's state as fragments of named arrays, which one grid can save and another load."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from ...core.cpu.jit import Array
from ...tables.schema.schema import non_null_schema

#: The slots of a parameter. The optimizer's states have the numbers from 1.
WEIGHTS, BEST, AVERAGE = 0, -1, -2

FRAGMENT_SCHEMA = non_null_schema(
    name=pa.string(), slot=pa.int32(), offset=pa.int64(), values=pa.large_list(pa.float32())
)


class Fragment(NamedTuple):
    """A flat view of a parameter's elements from `offset` on, in one slot."""

    name: str
    slot: int
    offset: int
    values: Array


def save_fragments(fragments: Iterable[Fragment]) -> pa.Table:
    """Return a table that views the fragments, so it changes with them until it is sent."""
    batches = [
        pa.record_batch(
            [[name], [slot], [offset], pa.LargeListArray.from_arrays([0, len(values)], values)],
            schema=FRAGMENT_SCHEMA,
        )
        for name, slot, offset, values in fragments
    ]
    return pa.Table.from_batches(batches, FRAGMENT_SCHEMA)


def load_fragments(table: pa.Table, fragments: Iterable[Fragment]) -> None:
    """Fill the fragments with whatever of theirs the table has."""
    saved = collections.defaultdict(list)
    for name, slot, offset, values in zip(*table.columns, strict=True):
        saved[name.as_py(), slot.as_py()].append((offset.as_py(), values.values.to_numpy()))
    for name, slot, offset, target in fragments:
        for first, values in saved[name, slot]:
            start, stop = max(first, offset), min(first + len(values), offset + len(target))
            if start < stop:
                target[start - offset : stop - offset] = values[start - first : stop - first]
