"""Shuffling rows that are spilled to disk, without reading or writing them at random.

The rows are cut into pages that fit in memory. A permutation is then two steps: one within each
page, and one in which every page is gone through in order.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ...core.cpu.jit import Array, Ints, Out, kernel
from ...core.cpu.spill import current_limit

PAGES_IN_LIMIT = 16


class RowPages:
    """Assigns each row the next free position, or slot, in its page, so access is sequential."""

    def __init__(self, n_rows: int, page_rows: int) -> None:
        self._page_rows, self._next_slots = page_rows, np.arange(0, n_rows, page_rows)
        #: For each slot, the row of its page that it was given for.
        self._rows = np.empty(n_rows, np.int64)

    @classmethod
    def open(cls, fields: Mapping[str, Array]) -> "RowPages | None":
        """Return pages for these arrays of rows, if a limit of memory calls for several."""
        limit, n_bytes = current_limit(), sum(array.nbytes for array in fields.values())
        if limit is None or n_bytes <= 2 * limit.n_bytes // PAGES_IN_LIMIT:
            return None
        n_rows = len(next(iter(fields.values())))
        return cls(n_rows, max(1, limit.n_bytes // PAGES_IN_LIMIT * n_rows // n_bytes))

    def deal(self, rows: Ints) -> Ints:
        """Return for each of these rows, in turn, the next slot of its page."""
        slots = np.empty(len(rows), np.int64)
        _deal(rows, self._page_rows, self._next_slots, self._rows, slots)
        return slots

    def copy_to_slots(self, array: Array) -> Array:
        """Once all rows are dealt, return a copy that has each in its slot."""
        return array.take(self._rows, 0, np.empty_like(array), "clip")

    def move_from_slots(self, arrays: Iterable[Array]) -> None:
        """Once all rows are dealt, move each from its slot to its own place."""
        for array in arrays:
            for start in range(0, len(array), self._page_rows):
                page = slice(start, start + self._page_rows)
                array[self._rows[page]] = array[page].copy()


@kernel
def _deal(
    rows: Ints, page_rows: int, next_slots: Out[Ints], slot_rows: Out[Ints], slots: Out[Ints]
) -> None:
    for i, row in enumerate(rows):
        slots[i] = next_slots[row // page_rows]
        slot_rows[slots[i]], next_slots[row // page_rows] = row, slots[i] + 1
