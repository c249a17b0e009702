"""Arrays and tables as Arrow buffers, which is the only form in which they cross processes."""

import hashlib
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .cpu.jit import Array

_HEADER = struct.Struct("<cBB")  # The kind of number, its size in bytes, the number of axes.
ALIGNMENT = 64


def allocate(shape: tuple[int, ...], dtype: str) -> Array:
    """Return zeros that start on a cache line."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    padded = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + nbytes].view(dtype).reshape(shape)


def split_tensor(array: Array) -> tuple[bytes, pa.Buffer]:
    """Return a numeric array's description and its data, which a contiguous array shares."""
    dtype = array.dtype
    if dtype.kind not in "biuf" or not dtype.isnative:
        raise TypeError(f"a tensor holds numbers in native byte order, not {dtype}")
    header = _HEADER.pack(dtype.kind.encode(), dtype.itemsize, array.ndim)
    data = pa.py_buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return header + struct.pack(f"<{array.ndim}q", *array.shape), data


def view_tensor(description: bytes, data: pa.Buffer) -> Array:
    """Undo `split_tensor`. The result is a read-only view, unless `data` is misaligned."""
    kind, itemsize, ndim = _HEADER.unpack_from(description)
    shape = struct.unpack_from(f"<{ndim}q", description, _HEADER.size)
    array = np.frombuffer(data, f"{kind.decode()}{itemsize}", math.prod(shape)).reshape(shape)
    if not array.flags.aligned:
        array = array.copy()
    array.flags.writeable = False
    return array


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """Return numbers or booleans with no nulls as an array, which may be a read-only view.

    Arrow's own method imports pandas if that is installed, which loading a model should not await.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if column.null_count:
        raise ValueError("numbers with nulls among them are not valid")
    if column.type == pa.bool_():
        return to_numpy(column.cast(pa.uint8())).view(bool)
    is_float, is_signed = pa.types.is_floating(column.type), pa.types.is_signed_integer(column.type)
    if not is_float and not pa.types.is_integer(column.type):
        raise TypeError(f"a column of numbers has the type {column.type}")
    dtype = f"{'f' if is_float else 'i' if is_signed else 'u'}{column.type.byte_width}"
    stop = column.offset + len(column)
    return np.frombuffer(memoryview(column.buffers()[1] or b"").toreadonly(), dtype, stop)[
        column.offset :
    ]


def from_numpy(values: Array) -> pa.Array:
    """Undo `to_numpy` for numbers, likewise without pandas."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def table_to_buffer(table: pa.Table) -> pa.Buffer:
    """Return the table as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def table_from_buffer(buffer: pa.Buffer | bytes) -> pa.Table:
    """Undo `table_to_buffer`. The table is a view of the buffer."""
    return pa.ipc.open_stream(buffer).read_all()


def hash_table(table: pa.Table) -> str:
    """Return a SHA-256 of a table's values, which ignores how Arrow happens to hold them."""
    digest = hashlib.sha256()

    def update_with(values: Array) -> None:
        digest.update(len(values).to_bytes(8, "little"))
        digest.update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)

    for column in table.columns:
        array = column.combine_chunks()
        if array.type in (pa.binary(), pa.string()):
            starts = np.frombuffer(array.buffers()[1] or bytes(4), np.int32)
            starts = starts[array.offset : array.offset + len(array) + 1]
            update_with(np.diff(starts).astype(np.int64))
            data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
            update_with(data[starts[0] : starts[-1]] if len(array) else data[:0])
        elif pa.types.is_list(array.type):
            update_with(to_numpy(array.value_lengths()))
            update_with(to_numpy(array.flatten()))
        elif array.null_count:
            update_with(array.to_numpy(zero_copy_only=False))
        else:
            update_with(to_numpy(array))
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Parcel:
    """Wraps a table so that it crosses processes as one IPC buffer, which Ray does not pickle.

    A bare slice of a table would take all the rows of its parent along. What arrives may be a view
    of Ray's object store, which must be detached if it is to outlive the cluster.
    """

    table: pa.Table

    def detach(self) -> pa.Table:
        """Return a copy of the table in this process's own memory."""
        return table_from_buffer(table_to_buffer(self.table))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[pa.Buffer]]:
        return _open_parcel, (table_to_buffer(self.table),)


def _open_parcel(buffer: pa.Buffer) -> Parcel:
    return Parcel(table_from_buffer(buffer))
