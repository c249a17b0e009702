"""The few calls of CuPy that Stampflow makes, on two simulated GPUs.

A module's CUDA C is compiled by g++ against `shim.h`, and `runtime.cpp` runs it. A fault that this
finds in a kernel is an `AssertionError`, so that no recovery can hide it.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

from stampflow.trees.backends.cuda.source import read_source

FOLDER = Path(__file__).parent
#: What tests set, and what they read. `before_launch` is called with the kernel's name.
state = SimpleNamespace(memory=1 << 30, used=0, before_launch=lambda name: None)
#: By kernel or "download", and by device.
calls, calls_by_device = collections.Counter(), collections.Counter()
_lock, _local = threading.RLock(), threading.local()


class CUDARuntimeError(RuntimeError):
    pass


@functools.cache
def build(code):
    """Return the library of this source, which also holds the simulated memory."""
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"KERNEL (\w+)\(", code))
    text = f"{(FOLDER / 'shim.h').read_text()}{code}\n{exports}"
    digest = hashlib.sha256((text + (FOLDER / "runtime.cpp").read_text()).encode()).hexdigest()
    path = FOLDER.parents[2] / ".pytest_cache" / "simulator" / f"{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        gxx = "g++", "-std=c++17", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"
        checked = "-O1", "-ffp-contract=off", "-fsanitize=thread", "-fno-strict-aliasing"
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            run = functools.partial(subprocess.run, cwd=folder, check=True, timeout=200)
            run([*gxx, *checked, "-c", "-x", "c++", "-", "-o", "kernels.o"], input=text.encode())
            run([*gxx, "-O2", "-shared", "-Wl,-Bsymbolic", FOLDER / "runtime.cpp", "kernels.o"])
            Path(folder, "a.out").replace(path)
    library = ctypes.CDLL(path)
    library.sim_launch.restype = library.sim_copy.restype = ctypes.c_char_p
    library.sim_malloc.restype = ctypes.c_long
    return library


def _call(function, *words):
    with _lock:
        return function(*map(ctypes.c_long, words))


def launch(library, name, grid, block, arguments):
    entry = library[f"enter_{name}"]
    entry.restype = ctypes.c_char_p
    assert "".join(word.dtype.kind for word in arguments) == entry(None).decode(), name
    x, y = (*grid, 1)[:2]
    assert 0 < x < 2**31
    assert 0 < y < 2**16
    words = ctypes.create_string_buffer(b"".join(word.tobytes() for word in arguments))
    addresses = ctypes.cast(entry, ctypes.c_void_p).value, ctypes.addressof(words)
    fault = _call(library.sim_launch, *addresses, x, y, *block)
    assert not fault, f"{name}: {fault.decode()}"


def _fail_if_broken():
    """While this file exists, launches fail. If it is empty, one does."""
    if "SIMULATED_FAULT" in os.environ and (fault := Path(os.environ["SIMULATED_FAULT"])).exists():
        if not fault.read_text():
            fault.unlink()
        raise CUDARuntimeError("cudaErrorECCUncorrectable")


class RawModule:
    def __init__(self, code, *, options):
        assert "--fmad=false" in options
        self._library = build(code)

    def get_function(self, name):
        device = _local.device

        def call(grid, block, args):
            assert _local.device == device
            _fail_if_broken()
            state.before_launch(name)
            calls[name] += 1
            calls_by_device[device] += 1
            launch(self._library, name, grid, block, args)

        return call


class MemoryPointer:
    def __init__(self, size):
        self.ptr = _call(build(read_source()).sim_malloc, size) if size else 0


class MemoryPool:
    """Like CuPy's, it keeps what is freed until it is told otherwise, even once it is garbage."""

    def __init__(self):
        self._idle = 0

    def malloc(self, size):
        with _lock:
            reused = min(size, self._idle)
            if size - reused > state.memory - state.used:
                raise MemoryError
            self._idle -= reused
            state.used += size - reused
        pointer = MemoryPointer(size)
        weakref.finalize(pointer, self._free, pointer.ptr, size)
        return pointer

    def _free(self, address, size):
        with _lock:
            self._idle += size
            _call(build(read_source()).sim_free, address)

    def free_all_blocks(self):
        assert _local.device is not None
        with _lock:
            state.used, self._idle = state.used - self._idle, 0


def _copy(dst, src, size, kind, stream):
    assert _local.device is not None
    calls["download"] += kind == 2
    fault = _call(build(read_source()).sim_copy, dst, src, size, kind != 2, kind != 1)
    assert not fault, fault.decode()


def _fill(ptr, value, size, stream):
    source = ctypes.create_string_buffer(bytes([value]) * size)
    _copy(ptr, ctypes.addressof(source), size, 1, stream)


@contextlib.contextmanager
def _use_device(index):
    before, _local.device = getattr(_local, "device", None), index
    try:
        yield
    finally:
        _local.device = before


cuda = SimpleNamespace(
    Device=_use_device,
    MemoryPool=MemoryPool,
    get_current_stream=lambda: SimpleNamespace(ptr=0),
    compiler=SimpleNamespace(CompileException=subprocess.CalledProcessError),
    driver=SimpleNamespace(CUDADriverError=CUDARuntimeError),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: 13000,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda device: {"name": b"simulated"},
        memGetInfo=lambda: (state.memory - state.used, state.memory),
        memcpyAsync=_copy,
        memsetAsync=_fill,
        streamSynchronize=lambda stream: None,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
    ),
)
