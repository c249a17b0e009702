"""Dense bins laid out row by row, which is how histograms are built from them.

A *strip* holds up to 64 bytes of every row, so a row of it lies in one cache line. The last strip's
rows are padded to a power of two.
"""

import numpy as np

from ...core.cpu.jit import Array, Bytes, Bytes2, inline
from ...core.tensors import allocate

STRIP = 64


class Strips:
    """The strips of a table with `width` bytes in a row, end to end in `data`."""

    def __init__(self, width: int, n_rows: int) -> None:
        self.shape = width, n_rows
        n_whole, rest = divmod(max(width - 1, 0), STRIP)
        row_bytes = n_whole * STRIP + max(4, 1 << rest.bit_length())
        self.data = allocate((row_bytes * n_rows,), "uint8")

    def list_strips(self) -> list[Bytes2]:
        """Return each strip as (rows, bytes)."""
        size, n_rows = STRIP * self.shape[1], self.shape[1]
        return [
            self.data[at : at + size].reshape(n_rows, -1) for at in range(0, len(self.data), size)
        ]

    def write(self, start: int, columns: Bytes2) -> None:
        """Store (features, rows) bins as the rows from `start` on."""
        for index, strip in enumerate(self.list_strips()):
            part = columns[index * STRIP : (index + 1) * STRIP].T
            strip[start : start + len(part), : part.shape[1]] = part

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        """Return a copy as (features, rows)."""
        width, n_rows = self.shape
        columns = np.empty((len(self.data) // n_rows, n_rows), np.uint8)
        return np.concatenate([strip.T for strip in self.list_strips()], out=columns)[:width]


@inline
def find_shift(data: Bytes, n_rows: int, strip: int) -> int:
    """Return the logarithm of the bytes in a row of this strip."""
    shift = 2
    while 1 << shift < STRIP and (strip * STRIP + (1 << shift)) * n_rows < len(data):
        shift += 1
    return shift
