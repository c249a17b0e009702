"""Printing records as a table of text."""

from typing import Any


def print_table(title: str, records: list[dict[str, Any]]) -> None:
    """Print a row for each record. `title` stands over the first column."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [[title, *keys[1:]], *([_show(r.get(key, "")) for key in keys] for r in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(value: object) -> str:
    return format(value, ".6g") if isinstance(value, float) else str(value)
