"""Finding a row of totals, as a spreadsheet has under its rows or above them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import DataError
from ..core.tensors import Parcel
from .formats.chunks import Source
from .formats.csv_edges import LAST_ROWS, TOTAL
from .formats.memory import MemoryChunk
from .formats.read_options import name_option
from .schema.kinds import ColumnStats, is_text

#: Among fewer rows, one may well be the sum of the others by chance.
_LEAST_ROWS = 8


def refuse_totals(
    source: Source, n_rows: int, stats: Mapping[str, Sequence[ColumnStats]], labels: Sequence[str]
) -> None:
    """Refuse a source whose first row, or one of whose last, sums up the others."""
    if source.format == "csv" and source.options.skip_footer is None:
        _check_text(source, n_rows, stats, labels)
    for chunk in source.chunks if n_rows >= _LEAST_ROWS else ():
        if isinstance(chunk, MemoryChunk) and isinstance(chunk.values, Parcel):
            _check_frame(source.name, chunk.values.table, labels)


def _check_text(
    source: Source, n_rows: int, stats: Mapping[str, Sequence[ColumnStats]], labels: Sequence[str]
) -> None:
    def add_up(name: str) -> float:
        return sum(seen.total for seen in stats.get(name, ()) if seen.source == source.name)

    for row, stored, sole_word in source.edge_rows:
        fields = {name: stored.get(source.aliases.get(name, name)) for name in source.columns}
        if any(fields.get(name) == "" for name in labels):
            continue  # It is refused or dropped for that.
        numbers = {name: float(x) for name, x in fields.items() if x and _is_number(x)}
        word = next(filter(TOTAL.fullmatch, stored.values()), None)
        has_gap = "" in fields.values()
        is_named = word is not None and (has_gap or sole_word)
        if is_named or (n_rows >= _LEAST_ROWS and _has_sums(numbers, add_up, word, has_gap)):
            shown = (source.delimiter or ",").join(stored.values())[:80]
            drop = f"{name_option('skip_footer', n_rows - row)} leaves it out" if row else "drop it"
            raise DataError(
                f"{source.name}, row {row + 1}: {shown!r} looks like a row of totals; {drop}, or "
                f"if it is a row like the others, pass {name_option('skip_footer', 0)}"
            )


def _check_frame(source: str, table: pa.Table, labels: Sequence[str]) -> None:
    def add_up(position: int) -> float:
        return float(pc.sum(table.column(position).cast(pa.float64(), safe=False)).as_py())

    for row in (0, *range(len(table) - LAST_ROWS, len(table))):
        if any(name in table.column_names and not table[name][row].is_valid for name in labels):
            continue
        cells = dict(_read_cells(table, row))
        numbers = {name: x for name, x in cells.items() if isinstance(x, int | float)}
        words = (x.strip() for x in cells.values() if isinstance(x, str))
        word = next(filter(TOTAL.fullmatch, words), None)
        if _has_sums(numbers, add_up, word, has_gap=None in cells.values()):
            raise DataError(f"{source}, row {row + 1}: it holds the totals of the others; drop it")


def _read_cells(table: pa.Table, row: int) -> Iterator[tuple[int, Any]]:
    """Yield a row's numbers and words, by the positions of their columns."""
    for position, column in enumerate(table.columns):
        kind = column.type
        if is_text(kind) or pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()):
            yield position, column[row].as_py()


def _has_sums(
    numbers: Mapping[Any, float], add_up: Callable[[Any], float], word: str | None, has_gap: bool
) -> bool:
    """Whether numbers are the sums of the other rows: one beside such a word, or else all."""
    telling = [(name, x) for name, x in numbers.items() if x not in (0, 1) and math.isfinite(x)]
    matches = (math.isclose(2 * x, add_up(name), rel_tol=1e-5) for name, x in telling)
    return any(matches) if word else len(telling) + has_gap >= 2 and all(matches)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d{1,99}(\.\d*)?", text, re.ASCII))
