"""Joining short columns end to end, so that one call of Arrow can parse many of them."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

_Column = TypeVar("_Column")
#: A stack of this many values stays in the cache.
_STACK_CELLS = 1 << 16


def group_columns(columns: Sequence[_Column], n_rows: int) -> Iterator[Sequence[_Column]]:
    """Yield the runs of columns that make one stack each. A long column is a stack by itself."""
    step = max(1, _STACK_CELLS // max(n_rows, 1))
    return (columns[at : at + step] for at in range(0, len(columns), step))


def stack_columns(columns: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays(columns) if len(columns) > 1 else columns[0]
