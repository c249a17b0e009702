"""The first and last lines of a CSV file, where totals and footnotes stand."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from .chunks import EdgeRow
from .csv_cuts import Dialect
from .csv_head import split_fields

#: How many of a table's last rows may be totals.
LAST_ROWS = 3
TOTAL = re.compile(
    r"(?i)((grand|sub|overall|report)[- ]?)?(totals?|sum|average|mean)( g[eé]n[eé]ral| geral)?:?"
    r"|(gesamt|zwischen)?summe|gesamt(ergebnis)?|insgesamt|totale|totaal|summa|suma|razem|toplam"
    r"|итого|всего|合计|总计|合計|総計|합계"
)
_EDGE_BYTES = 1 << 16


def find_edge_rows(
    block: bytes, rows: range, dialect: Dialect, header: Sequence[str]
) -> Iterator[EdgeRow]:
    """Yield the first and the last of a block's `rows`, but for those of several lines."""
    first = list(filter(None, block[:_EDGE_BYTES].splitlines()))[:1]
    last = list(filter(None, block[-_EDGE_BYTES:].splitlines()))[-LAST_ROWS:]
    lines = dict(zip(rows, first, strict=False)) | dict(zip(rows[::-1], last[::-1], strict=False))
    for row, line in lines.items():
        fields = split_fields(line.decode(errors="replace"), dialect)
        if len(fields) == len(header) > 1:
            word = next(filter(TOTAL.fullmatch, fields), None)
            is_sole = word is not None and block.count(word.encode()) == 1
            yield EdgeRow(row, dict(zip(header, fields, strict=True)), is_sole)


def drop_footer(blocks: Iterable[bytes], n_lines: int, delimiter: str) -> Iterator[bytes]:
    """Yield runs of lines, less the last `n_lines` that are not blank."""
    held: deque[bytes] = deque()
    for block in blocks:
        held.append(block)
        if len(held) > 3:
            yield held.popleft()
    lines = b"".join(held).splitlines(keepends=True)
    filled = [at for at, line in enumerate(lines) if line.strip(f' \t\r\n"{delimiter}'.encode())]
    yield b"".join(lines[: filled[-n_lines:][0]] if filled else lines)
