"""Finding the label among the features, when it was given as an array."""

import contextlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ..core.errors import DataError
from .formats.arrays import decode
from .index import Piece, TableIndex
from .schema.kinds import Kind, kind_of_type
from .shards.batch import Batch

#: In fewer rows, a feature may equal the label by chance.
_LEAST_ROWS = 20
_HEAD = 64


def find_label_copies(
    index: TableIndex, label: Any, array_names: Sequence[str], candidates: Sequence[str]
) -> list[str]:
    """Return those of the `candidates` that hold the labels. Only a table in memory is searched.

    Refuse a label that has a column's name but other values, since it was likely made from that.
    """
    origins = getattr(label, "columns", [getattr(label, "name", None)])
    named = [
        str(name) for name in origins if isinstance(name, str | int) and str(name) in candidates
    ]
    is_in_memory = all(
        source.format == "memory" and not source.needs_scan for source in index.sources
    )
    copies = []
    if is_in_memory and index.n_rows:
        searched = candidates if index.n_rows >= _LEAST_ROWS else named
        for array in (index.attached[name] for name in array_names):
            copies += _find_equal(index.pieces, searched, array)
    if name := next((name for name in named if name not in copies and not name.isdigit()), None):
        raise DataError(
            f"the labels come from a column called {name!r}, which is also a feature; pass "
            f"label={name!r}, or ignore=[{name!r}], or if the feature is meant, rename the labels"
        )
    return copies


def _find_equal(pieces: Sequence[Piece], names: Sequence[str], labels: pa.Array) -> list[str]:
    start = 0
    for piece in pieces:
        for batch in piece.read(names) if names else ():
            expected, start = labels[start : start + len(batch)], start + len(batch)
            for part in (batch.select(slice(_HEAD)), batch):  # Most columns are ruled out at once.
                names = [name for name in names if _equals(part, name, expected[: len(part)])]
    return list(names)


def _equals(batch: Batch, name: str, labels: pa.Array) -> bool:
    with contextlib.suppress(DataError, pa.ArrowException):
        values, labels = batch.column(name), decode(labels)
        if {kind_of_type(values.type), kind_of_type(labels.type)} <= {Kind.NUMBER, Kind.BOOLEAN}:
            width = labels.type if labels.type == pa.float32() else pa.float64()
            values, labels = (array.cast(width, safe=False) for array in (values, labels))
        return bool(values.cast(labels.type).equals(labels))
    return False
