"""TensorBoard's event files. Scalars take so little of that format that no library is needed."""

import contextlib
import os
import struct
import time
from pathlib import Path
from typing import BinaryIO

from ..core.errors import SettingError, warn

_CASTAGNOLI = 0x82F63B78


class ScalarLog:
    """Each job adds a file to the folder. TensorBoard shows them as one run."""

    def __init__(self, folder: Path) -> None:
        self._file: BinaryIO | None
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / name).open("xb", buffering=0)
        except OSError as error:
            raise SettingError(f"cannot write to {folder}: {error.strerror}") from error
        self._write(time.time(), _nest(3, b"brain.Event:2"))

    def add(self, when: float, step: int, tag: str, value: float) -> None:
        number = struct.pack("<f", value if not abs(value) > 3e38 else value * float("inf"))
        summary = _nest(1, _nest(1, tag.encode()) + b"\x15" + number)
        self._write(when, b"\x10" + _varint(step) + _nest(5, summary))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _write(self, when: float, fields: bytes) -> None:
        """A record is a length and an `Event` message, each with a checksum."""
        event = b"\x09" + struct.pack("<d", when) + fields
        length = struct.pack("<Q", len(event))
        try:
            if self._file is not None:
                self._file.write(length + _checksum(length) + event + _checksum(event))
        except OSError as error:  # The model matters more than its log.
            self.close()
            warn(f"TensorBoard's log ends here, because it cannot be written: {error.strerror}")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _nest(field: int, data: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(data)) + data


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
