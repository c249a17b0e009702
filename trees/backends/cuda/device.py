"""A GPU's memory and kernels. This is the one file that calls CuPy.

It uses CuPy's allocator, copies and launches, and none of its array operations. So all that runs on
the device is in `kernels/`.
"""

import contextlib
import functools
import importlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....core.cpu.jit import Array
from ....core.cpu.threads import check_cancelled
from ....core.errors import DeviceError, SettingError
from ....core.files import format_bytes
from .source import OPTIONS, THREADS, read_source

#: This many blocks fill the largest GPU. More rows than their threads are shared out among those.
FULL_GRID = 1024
_INSTALL = "pip install 'stampflow[cuda]'"


@dataclass(frozen=True, eq=False)
class _Allocation:
    """What the views of one array share. Its memory is held for as long as this lives."""

    device: "Device"


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array in a GPU's memory, which is freed with its last view."""

    allocation: _Allocation
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(len(self))
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=address, shape=(stop - start, *self.shape[1:]))


def count_blocks(n_rows: int) -> int:
    """Return the blocks of a kernel that loops with `FOR_EACH`."""
    return min(-(-n_rows // THREADS), FULL_GRID)


class Device:
    """One user's hold on "cuda" or "cuda:N". Its memory goes back to the driver when it is garbage.

    Any thread may call it. Work is queued in order on that thread's stream, and only `download`
    waits for it.
    """

    def __init__(self, name: str) -> None:
        self.name, self._index = name, int(name.partition(":")[2] or 0)
        try:
            self._cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise SettingError(f"device={name!r} needs CuPy ({error}): {_INSTALL}") from None
        self._cuda, self._runtime = self._cupy.cuda, self._cupy.cuda.runtime
        self._errors = self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError
        self._check_index()
        self._pool = self._cuda.MemoryPool()
        self._pointers: dict[int, Any] = {}
        held = self._cuda, self._index, self._pool, self._pointers
        weakref.finalize(self, _empty_pool, *held).atexit = False

    def _check_index(self) -> None:
        try:
            count = self._runtime.getDeviceCount()
        except self._errors as error:
            has_driver = self._runtime.driverGetVersion() > 0
            problem = f"CUDA can use no GPU ({error})" if has_driver else "it has no NVIDIA driver"
            raise SettingError(
                f'this machine cannot run device={self.name!r}: {problem}; device="cpu" gives the '
                "same model"
            ) from None
        if self._index >= count:
            raise SettingError(
                f"there is no device {self.name!r}: this process sees {count} GPU(s), numbered "
                "from 0; CUDA_VISIBLE_DEVICES may hide others"
            )

    @contextlib.contextmanager
    def _using(self) -> Iterator[int]:
        """Make it this thread's device, and yield the stream."""
        try:
            with self._cuda.Device(self._index):
                yield self._cuda.get_current_stream().ptr
        except self._errors as error:
            raise DeviceError(f"the GPU {self.name} failed: {error}") from None

    def describe(self) -> str:
        with self._using():
            model = self._runtime.getDeviceProperties(self._index)["name"].decode()
            return f"{model}, {format_bytes(self._runtime.memGetInfo()[1])}"

    def check_memory(self, n_bytes: int, what: str) -> None:
        """Raise unless that much more can be allocated."""
        with self._using():
            self._pool.free_all_blocks()
            if n_bytes > self._runtime.memGetInfo()[0]:
                raise self._describe_shortage(n_bytes, what)

    def _describe_shortage(self, n_bytes: int, what: str) -> SettingError:
        free = self._runtime.memGetInfo()[0]
        return SettingError(
            f"{what} would need {n_bytes:,} bytes ({format_bytes(n_bytes)}) on {self.name}, which "
            f"has {free:,} ({format_bytes(free)}) free; use more GPUs, end other programs on this "
            'one, or use device="cpu"'
        )

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        n_bytes = int(math.prod(shape)) * np.dtype(dtype).itemsize
        with self._using():
            try:
                pointer = self._pool.malloc(n_bytes)
            except MemoryError:
                raise self._describe_shortage(n_bytes, "the next buffer") from None
        self._pointers[id(pointer)], allocation = pointer, _Allocation(self)
        weakref.finalize(allocation, self._pointers.pop, id(pointer), None).atexit = False
        return DeviceArray(allocation, pointer.ptr, tuple(map(int, shape)), np.dtype(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        if (array := self.empty(shape, dtype)).nbytes:
            with self._using() as stream:
                self._runtime.memsetAsync(array.address, 0, array.nbytes, stream)
        return array

    def upload(self, array: Array, out: DeviceArray | None = None) -> DeviceArray:
        """Return a copy on the device. CUDA has read pageable memory by the time it returns."""
        array = np.ascontiguousarray(array)
        out = self.empty(array.shape, array.dtype) if out is None else out
        self._copy(out.address, array.ctypes.data, out.nbytes, self._runtime.memcpyHostToDevice)
        return out

    def download(self, array: DeviceArray, out: Array | None = None) -> Array:
        """Return a copy on the host, once all earlier work has ended. `out` must be contiguous."""
        check_cancelled()
        out = np.empty(array.shape, array.dtype) if out is None else out
        self._copy(out.ctypes.data, array.address, array.nbytes, self._runtime.memcpyDeviceToHost)
        self.synchronize()
        return out

    def copy(self, array: DeviceArray, out: DeviceArray | None = None) -> DeviceArray:
        out = self.empty(array.shape, array.dtype) if out is None else out
        self._copy(out.address, array.address, array.nbytes, self._runtime.memcpyDeviceToDevice)
        return out

    def _copy(self, target: int, source: int, n_bytes: int, direction: int) -> None:
        if n_bytes:
            with self._using() as stream:
                self._runtime.memcpyAsync(target, source, n_bytes, direction, stream)

    def synchronize(self) -> None:
        """Wait for this thread's work, so that other threads can use its results."""
        with self._using() as stream:
            self._runtime.streamSynchronize(stream)

    def launch(self, kernel: str, grid: tuple[int, ...], *arguments: Any) -> None:
        """Queue a kernel, unless its grid is empty.

        A NumPy array is a small input: those of a call go up in one copy. None and an empty array
        are null pointers.
        """
        if not all(grid):
            return
        words, parts, offsets, size = list(map(_to_word, arguments)), [], {}, 0
        for position, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray) and argument.size:
                parts += [argument.tobytes(), bytes(-argument.nbytes % 8)]
                offsets[position], size = size, size + argument.nbytes + len(parts[-1])
        if parts:
            inputs = self.upload(np.frombuffer(b"".join(parts), np.uint8))
            for position, offset in offsets.items():
                words[position] = np.uint64(inputs.address + offset)
        with self._using():
            function = _load_kernel(self._cupy, self._index, kernel, self._errors)
            function(tuple(map(int, grid)), (THREADS,), tuple(words))


def _empty_pool(cuda: Any, index: int, pool: Any, pointers: dict[int, Any]) -> None:
    """Give all of a pool's memory back, which CuPy does not do when a pool becomes garbage."""
    pointers.clear()
    with contextlib.suppress(cuda.runtime.CUDARuntimeError), cuda.Device(index):
        pool.free_all_blocks()


def _to_word(argument: Any) -> np.generic:
    if isinstance(argument, DeviceArray):
        return np.uint64(argument.address)
    if argument is None or isinstance(argument, np.ndarray):
        return np.uint64(0)
    return np.float64(argument) if isinstance(argument, float) else np.int64(argument)


@functools.cache
def _load_kernel(cupy: Any, index: int, name: str, faults: tuple[type[Exception], ...]) -> Any:
    """Return a kernel for the current device. CuPy compiles them all once, and caches that."""
    try:
        return cupy.RawModule(code=read_source(), options=OPTIONS).get_function(name)
    except faults:
        raise
    except (OSError, RuntimeError, cupy.cuda.compiler.CompileException) as error:
        raise SettingError(
            f"cannot compile the kernels for cuda:{index}: {error}. They need NVRTC and the "
            f"headers of CUDA: {_INSTALL}"
        ) from None
