"""An allocator for NumPy that maps large arrays from files once memory is short.

NumPy lets a program replace its four functions of allocation (NEP 49). They are compiled, since one
may be called while an exception unwinds, when no Python can run. A file has no name, and lasts only
as long as its mapping, so none outlives the process.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import int32, int64

from .cache import compile_cached
from .intrinsics import Pointer, address_to, atomic_swap, pointer, yield_cpu
from .jit import Ints, Out, inline, kernel

#: The entries of an allocator's state. LARGE: the bytes from which an array may be spilled. ROOM:
#: the memory that is free for such arrays. REFUSED: the size of the last that had no room on disk.
LARGE, ROOM, REFUSED, _FOLDER, _LOCK, _N_MAPPINGS, _MAPPINGS = range(7)
#: Each has an address and a size, from `_MAPPINGS` on.
_MOST_MAPPINGS = 1 << 14
#: An array stays in memory if it takes at most this part of the room. So the smaller ones, which
#: are used most, find room even if they come last.
_PARTS_OF_ROOM = 4
_NEW_FILE = getattr(os, "O_TMPFILE", 0) | os.O_RDWR | os.O_CLOEXEC
_READ_WRITE, _SHARED = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED
_PAGE, _UNMAP_PAGES = mmap.PAGESIZE, mmap.MADV_DONTNEED
#: The position of `PyDataMem_SetHandler` in NumPy's C API.
_SET_HANDLER = 304

_malloc = numba.types.ExternalFunction("malloc", int64(int64))
_calloc = numba.types.ExternalFunction("calloc", int64(int64, int64))
_realloc = numba.types.ExternalFunction("realloc", int64(int64, int64))
_free = numba.types.ExternalFunction("free", numba.void(int64))
_memset = numba.types.ExternalFunction("memset", int64(int64, int32, int64))
_memmove = numba.types.ExternalFunction("memmove", int64(int64, int64, int64))
_open = numba.types.ExternalFunction("open", int32(int64, int32, int32))
_close = numba.types.ExternalFunction("close", int32(int32))
_fallocate = numba.types.ExternalFunction("posix_fallocate", int32(int32, int64, int64))
_mmap = numba.types.ExternalFunction("mmap", int64(int64, int64, int32, int32, int32, int64))
_munmap = numba.types.ExternalFunction("munmap", int32(int64, int64))
_madvise = numba.types.ExternalFunction("madvise", int32(int64, int64, int32))


class Allocator:
    """The state of an allocator, and NumPy's handle to it. It must outlive all its arrays."""

    def __init__(self, folder: str) -> None:
        self._folder = ctypes.create_string_buffer(os.fsencode(folder))
        self.state = np.zeros(_MAPPINGS + 2 * _MOST_MAPPINGS, np.int64)
        self.state[_FOLDER] = ctypes.addressof(self._folder)
        functions = _allocate, _allocate_zeros, _reallocate, _release
        addresses = [self.state.ctypes.data, *(_compile(f).address for f in functions)]
        # A `PyDataMem_Handler`: its name, its version, its state and its functions.
        fields = b"stampflow".ljust(127, b"\0") + b"\1" + np.array(addresses, np.uintp).tobytes()
        self._handler, self._name = ctypes.create_string_buffer(fields), b"mem_handler"
        new_capsule = _bind("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        self.handle = new_capsule(self._handler, self._name, None)
        _bind("Py_IncRef", None, ctypes.py_object)(self)  # Arrays are freed even as Python exits.

    def unmap_pages(self) -> None:
        """Take the spilled arrays out of this process's memory. Their next use brings them back."""
        _unmap_pages(self.state)


def install(handle: object) -> object:
    """Make NumPy use an allocator in this context, and return the handle of the one before."""
    read_capsule = _bind("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    table = read_capsule(vars(np)["_core"].multiarray._ARRAY_API, None)
    address = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_SET_HANDLER]
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(address)(handle)


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _compile(function: Callable[..., int]) -> Any:
    signature = int64(*[int64] * function.__code__.co_argcount)
    return compile_cached(function, functools.partial(numba.cfunc, signature, _nrt=False))


@inline
def _lock(state: Pointer) -> None:
    while atomic_swap(state, _LOCK, 1):
        yield_cpu()


@inline
def _allocate_large(state: Pointer, size: int) -> int:
    """Return the address of zeros, or 0 if the disk has no room for them."""
    if _PARTS_OF_ROOM * size <= state[ROOM]:
        state[ROOM] -= size
        address: int = _malloc(size)
        return _memset(address, 0, size) if address else 0  # So it counts as used from now on.
    file, address = _open(state[_FOLDER], _NEW_FILE, 0o600), -1
    _lock(state)
    # With its blocks reserved, no later write to it can fail.
    if file >= 0 and state[_N_MAPPINGS] < _MOST_MAPPINGS and _fallocate(file, 0, size) == 0:
        address = _mmap(0, size, _READ_WRITE, _SHARED, file, 0)
    if address == -1:
        state[REFUSED], address = size, 0
    else:
        entry = pointer(state, _MAPPINGS + 2 * state[_N_MAPPINGS])
        entry[0], entry[1] = address, size
        state[_N_MAPPINGS] += 1
    atomic_swap(state, _LOCK, 0)
    _close(file)
    return address


@inline
def _find_mapping(state: Pointer, address: int, removes: bool) -> int:
    """Return the size of the mapping at this address, or 0 if there is none."""
    size = 0
    if address % _PAGE == 0:
        _lock(state)
        for index in range(state[_N_MAPPINGS]):
            entry = pointer(state, _MAPPINGS + 2 * index)
            if entry[0] == address:
                size = entry[1]
                if removes:
                    state[_N_MAPPINGS] -= 1
                    last = pointer(state, _MAPPINGS + 2 * state[_N_MAPPINGS])
                    entry[0], entry[1] = last[0], last[1]
                break
        atomic_swap(state, _LOCK, 0)
    return size


def _allocate(context: int, size: int) -> int:
    state = address_to(context, np.int64)
    return _malloc(size) if size < state[LARGE] else _allocate_large(state, size)


def _allocate_zeros(context: int, count: int, item_size: int) -> int:
    state, size = address_to(context, np.int64), count * item_size
    return _calloc(count, item_size) if size < state[LARGE] else _allocate_large(state, size)


def _reallocate(context: int, address: int, size: int) -> int:
    state = address_to(context, np.int64)
    old_size = _find_mapping(state, address, False)
    moved: int = _allocate_large(state, size) if old_size else _realloc(address, size)
    if old_size and moved:
        _memmove(moved, address, min(size, old_size))
        _munmap(address, _find_mapping(state, address, True))
    return moved


def _release(context: int, address: int, _size: int) -> int:
    size = _find_mapping(address_to(context, np.int64), address, True)
    if size:
        _munmap(address, size)
    else:
        _free(address)
    return 0


@kernel
def _unmap_pages(state: Out[Ints]) -> None:
    _lock(pointer(state, 0))
    for entry in range(_MAPPINGS, _MAPPINGS + 2 * state[_N_MAPPINGS], 2):
        _madvise(state[entry], state[entry + 1], _UNMAP_PAGES)
    atomic_swap(state, _LOCK, 0)
