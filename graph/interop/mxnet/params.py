"""MXNet's `.params`: a list of arrays, and then a list of their names. All is little-endian."""

import math
import os
import struct

import numpy as np

from ....core.archive import MAX_BYTES
from ....core.cpu.jit import Array
from ....core.errors import ArchiveError
from ....core.files import as_archive_error
from .translations import DTYPE_CODES

_FILE_MAGIC = 0x112
#: An array's magic number. In the oldest files there is none, and the array starts with its rank.
_NO_STORAGE, _WITH_STORAGE, _NUMPY_MODE = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_MAX_RANK = 64


class _Reader:
    """Reads a file's bytes in order.

    Nothing is allocated for a size until the file is known to hold that many bytes.
    """

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, n_bytes: int) -> memoryview:
        if n_bytes > len(self.rest):
            raise ArchiveError(
                f"it is truncated or damaged: {n_bytes} more bytes are needed, and "
                f"{len(self.rest)} are left"
            )
        taken, self.rest = self.rest[:n_bytes], self.rest[n_bytes:]
        return taken

    def integers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def integer(self, layout: str) -> int:
        return self.integers(layout)[0]


def load_params(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read an MXNet `.params` file. Names lose their `arg:` or `aux:`, ready for `simple_bind`.

    Arrays that were saved without names are called "0", "1" and so on.
    """
    with as_archive_error(f"read {path}"), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ArchiveError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit")
        magic = file.read(8)  # What is no such file need not be read to its end.
        reader = _Reader(magic + file.read() if magic == struct.pack("<Q", _FILE_MAGIC) else magic)
    location = os.fspath(path)
    try:
        if reader.integer("Q") != _FILE_MAGIC:
            raise ArchiveError("it is not an MXNet parameter file")
        arrays = []
        for position in range(reader.integers("QQ")[1]):
            location = f"{path}, array {position}"
            arrays.append(_read_array(reader))
        location = f"{path}, names"
        names = _read_names(reader, len(arrays))
        if reader.rest:
            raise ArchiveError(f"it is damaged: {len(reader.rest)} bytes follow the last name")
    except ArchiveError as error:
        raise ArchiveError(f"{location}: {error}") from None
    return dict(zip(names, arrays, strict=True))


def _read_array(reader: _Reader) -> Array:
    if (shape := _read_shape(reader)) is None:
        return np.empty(0, np.float32)
    code = reader.integers("iii")[2]  # After the kind and the number of its device.
    if not 0 <= code < len(DTYPE_CODES):
        raise ArchiveError(f"its dtype, number {code}, is not supported")
    dtype = np.dtype(DTYPE_CODES[code])
    values = np.frombuffer(reader.take(math.prod(shape) * dtype.itemsize), dtype.newbyteorder("<"))
    try:
        return values.reshape(shape).astype(dtype)
    except ValueError:  # An empty array's other sizes can be anything.
        raise ArchiveError(f"it is damaged: no array has the shape {shape}") from None


def _read_shape(reader: _Reader) -> tuple[int, ...] | None:
    """Return None for a placeholder, which has no shape, and of which nothing more is stored."""
    magic = reader.integer("I")
    has_magic = magic in (_NO_STORAGE, _WITH_STORAGE, _NUMPY_MODE)
    if not has_magic and magic >> 8 == _NUMPY_MODE >> 8:
        raise ArchiveError(f"its format, {magic:#x}, is newer than those that Stampflow reads")
    if magic in (_WITH_STORAGE, _NUMPY_MODE) and reader.integer("i") != 0:
        raise ArchiveError("sparse arrays are not supported; save it as a dense one")
    rank = reader.integer("i") if has_magic else magic
    if rank == (-1 if magic == _NUMPY_MODE else 0):
        return None
    if not 0 <= rank <= _MAX_RANK:
        raise ArchiveError(f"it is damaged: no array has the rank {rank}")
    shape = reader.integers(f"{rank}{'q' if has_magic else 'I'}")
    if min(shape, default=0) < 0:
        raise ArchiveError(f"it is damaged: no array has the shape {shape}")
    return shape


def _read_names(reader: _Reader, n_arrays: int) -> list[str]:
    if not (count := reader.integer("Q")):
        return list(map(str, range(n_arrays)))
    if count != n_arrays:
        raise ArchiveError(f"it is damaged: there are {count} names for {n_arrays} arrays")
    names: dict[str, None] = {}
    for _ in range(count):
        try:
            name = str(reader.take(reader.integer("Q")), "utf-8")
        except UnicodeDecodeError:
            raise ArchiveError(f"it is damaged: name {len(names)} is not UTF-8") from None
        name = name[4:] if name.startswith(("arg:", "aux:")) else name
        if name in names:
            raise ArchiveError(f"two arrays are named {name!r:.200}")
        names[name] = None
    return list(names)
