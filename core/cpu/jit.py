"""How kernels are declared, compiled and cached.

A kernel is a free function over arrays and scalars. Its annotations are its one Numba signature:
arrays are C-contiguous, and read-only unless marked `Out`. Kernels release the GIL, allocate
nothing and never use `fastmath`, so their results do not depend on the CPU's vector unit.
"""

import contextlib
import functools
import hashlib
import pickle
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_type_hints

import numba
import numpy as np
from numba.core import event
from numba.extending import is_jitted
from numpy.typing import NDArray

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Array = TypeVar("_Array")

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = Annotated[NDArray[np.float64], "float64", 1]
Singles: TypeAlias = Annotated[NDArray[np.float32], "float32", 1]
Floats2: TypeAlias = Annotated[NDArray[np.float64], "float64", 2]
Ints: TypeAlias = Annotated[NDArray[np.int64], "int64", 1]
Ints2: TypeAlias = Annotated[NDArray[np.int64], "int64", 2]
Ints3: TypeAlias = Annotated[NDArray[np.int64], "int64", 3]
Indices: TypeAlias = Annotated[NDArray[np.uint32], "uint32", 1]
Indices2: TypeAlias = Annotated[NDArray[np.uint32], "uint32", 2]
Shorts2: TypeAlias = Annotated[NDArray[np.uint16], "uint16", 2]
Bytes: TypeAlias = Annotated[NDArray[np.uint8], "uint8", 1]
Bytes2: TypeAlias = Annotated[NDArray[np.uint8], "uint8", 2]
Out: TypeAlias = Annotated[_Array, "out"]

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

#: These are inlined into kernels all over.
_INLINED_FILES = ("jit.py", "intrinsics.py", "../hashing.py", "portable.py", "simd.py")

#: No folder can be written, the disk is full, or an entry is damaged. Every process then compiles.
CACHE_ERRORS = (OSError, RuntimeError, EOFError, pickle.UnpicklingError)

_compile_lock = threading.RLock()


def inline(function: _Function) -> _Function:
    """Declare a helper for kernels. Another file must import it by its own name."""
    return cast(_Function, numba.njit(forceinline=True, **OPTIONS)(function))


def kernel(function: _Function) -> _Function:
    """Declare a kernel. Its first call loads it from the disk cache, or else compiles it."""
    compiled: Any = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            with _compile_lock:
                compiled = compiled or _compile(function)
        return compiled(*args)

    return cast(_Function, call)


def _compile(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
    function.__qualname__ = f"{function.__name__}_{_digest_helpers(function)}"
    try:
        return numba.njit([signature], cache=True, **OPTIONS)(function)
    except CACHE_ERRORS:
        return numba.njit([signature], **OPTIONS)(function)


def _numba_type(hint: Any) -> Any:
    if hint in _SCALARS:
        return _SCALARS[hint]
    _, dtype, ndim, *marks = get_args(hint)
    return numba.types.Array(getattr(numba, dtype), ndim, "C", readonly="out" not in marks)


def _digest_helpers(function: Callable[..., Any]) -> str:
    """Numba notices a change to a kernel's own file only. So this is in its name in the cache."""
    helpers = [value for value in function.__globals__.values() if is_jitted(value)]
    paths = sorted({helper.py_func.__code__.co_filename for helper in helpers})
    sources = (Path(path).read_bytes() for path in paths)
    return hashlib.sha256(b"".join([digest_inlined_files().encode(), *sources])).hexdigest()[:8]


@functools.cache
def digest_inlined_files() -> str:
    sources = b"".join((Path(__file__).parent / name).read_bytes() for name in _INLINED_FILES)
    return hashlib.sha256(sources).hexdigest()[:8]


@contextlib.contextmanager
def announcing_compiles(announce: Callable[[str], None]) -> Iterator[None]:
    """Call `announce` once, when the first kernel that is not in the disk cache is compiled."""
    pending = ["Compiling kernels for this CPU. They are cached on disk, so this happens once."]

    def on_start(_listener: object, _event: object) -> None:
        if pending:
            announce(pending.pop())

    methods = {"on_start": on_start, "on_end": lambda _listener, _event: None}
    with event.install_listener("numba:compile", type("Announcer", (event.Listener,), methods)()):
        yield
