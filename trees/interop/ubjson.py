"""Decoding Universal Binary JSON, in which XGBoost saves its models by default."""

from typing import Any

import numpy as np

_NUMBERS = {
    b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8",
}  # fmt: skip
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def decode_ubjson(data: bytes) -> Any:
    """Return the value, with typed arrays as NumPy's. Raises `ValueError` for other input."""
    reader = _Reader(data)
    return reader.read_value(reader.take(1))


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._data) - self._position:
            raise ValueError("it ends too soon")
        self._position += size
        return self._data[self._position - size : self._position]

    def read_value(self, marker: bytes) -> Any:
        if marker in _NUMBERS:
            return self._read_numbers(marker, 1).item()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker in (b"S", b"C"):
            return self.take(self._read_size() if marker == b"S" else 1).decode()
        if marker not in (b"[", b"{"):
            raise ValueError(f"byte {self._position} is no marker of UBJSON")
        typed = self.take(1) if self._skip(b"$") else None
        count = self._read_size() if self._skip(b"#") else None
        if typed is not None:
            if marker == b"{" or typed not in _NUMBERS or count is None:
                raise ValueError(f"the typed container at byte {self._position} is not of numbers")
            return self._read_numbers(typed, count)
        items: list[Any] = []
        end = b"]" if marker == b"[" else b"}"
        while not self._skip(end) if count is None else len(items) < count:
            key = self.read_value(b"S") if marker == b"{" else None
            items.append((key, self.read_value(self.take(1))))
        return dict(items) if marker == b"{" else [value for _, value in items]

    def _skip(self, marker: bytes) -> bool:
        is_next = self._data.startswith(marker, self._position)
        self._position += is_next
        return is_next

    def _read_size(self) -> int:
        if (marker := self.take(1)) not in b"iUIlL":
            raise ValueError(f"byte {self._position} does not begin a length")
        return int(self.read_value(marker))

    def _read_numbers(self, marker: bytes, count: int) -> Any:
        dtype = np.dtype(_NUMBERS[marker])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)
