"""Declaring kernels, and compiling them with Numba.

A kernel is a free function over arrays and scalars. Its annotations are its one Numba signature:
arrays are C-contiguous, and read-only unless marked `Out`, and a tuple groups arguments. Kernels
release the GIL, allocate nothing and never use `fastmath`, so their results do not depend on the
CPU's vector unit.
"""

import contextlib
import functools
import hashlib
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba.core import event
from numba.core.registry import CPUDispatcher
from numpy.typing import NDArray

from .cache import QuickCache, compile_cached, is_cached

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Array = TypeVar("_Array")

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = Annotated[NDArray[np.float64], "float64", 1]
Floats32: TypeAlias = Annotated[NDArray[np.float32], "float32", 1]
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
_OPTIONS = {"error_model": "numpy", "_nrt": False}
njit = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
#: Every C function is `int64 function(int64* args, int64 scratch_address)`.
_cfunc = functools.partial(numba.cfunc, "int64(CPointer(int64), int64)", **_OPTIONS)

#: The C functions by their Python function or source. Their machine code lives as long as they do.
_c_functions: dict[object, Any] = {}
#: For each kernel, the function that returns its compiled form.
_loaders: dict[object, Callable[[], Any]] = {}
_lock = threading.RLock()
# A child that was forked during a compile would find the lock held for good.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Helper(CPUDispatcher):  # type: ignore[misc]
    """Has no entry for Python, which would take as long to compile as the helper itself."""

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"only a kernel can call {self.__name__}")


def inline(function: _Function) -> _Function:
    """Declare a helper that kernels can call.

    Call it by a bare name, not as `module.helper`: that is how the cache finds what a kernel uses.
    """
    options = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return cast(_Function, _Helper(function, targetoptions=options | {"forceinline": True}))


def kernel(function: _Function) -> _Function:
    """Declare a kernel. Its first call loads it from the disk cache, or else compiles it.

    It can call other kernels by their bare names.
    """
    compiled: Any = None

    def load() -> Any:
        nonlocal compiled
        with _lock:
            compiled = compiled or _compile_kernel(function)
        return compiled

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (compiled or load())(*args)

    _loaders[call], vars(call)["is_kernel"] = load, True
    return cast(_Function, call)


def _compile_kernel(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    functions = {name: f for name, f in named.items() if isinstance(f, types.FunctionType)}
    if callees := {name: _loaders[f]() for name, f in functions.items() if f in _loaders}:
        function = types.FunctionType(function.__code__, function.__globals__ | callees)

    def compile_one(function: Callable[..., Any], *, cache: bool) -> Any:
        dispatcher = njit(function)
        if cache:
            dispatcher._cache = QuickCache(function)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return compile_cached(function, lambda cache: functools.partial(compile_one, cache=cache))


def load_kernel(declared: object) -> None:
    """Load or compile a kernel now, rather than at its first call."""
    _loaders[declared]()


def is_compiled(declared: Any) -> bool:
    """Whether a kernel is in the disk cache."""
    return is_cached(declared.__wrapped__)


def _numba_type(hint: Any) -> Any:
    if hint in _SCALARS:
        return _SCALARS[hint]
    if get_origin(hint) is tuple:
        return numba.types.BaseTuple.from_types([*map(_numba_type, get_args(hint))])
    _, dtype, ndim, *marks = get_args(hint)
    return numba.types.Array(getattr(numba, dtype), ndim, "C", readonly="out" not in marks)


def compile_function(function: Callable[[Any, int], int]) -> int:
    """Compile `function(args, scratch_address)` as a C function, and return its address."""
    with _lock:
        if function not in _c_functions:
            _c_functions[function] = compile_cached(function, _cfunc)
        return int(_c_functions[function].address)


def compile_source(source: str, namespace: Mapping[str, Any]) -> int:
    """Like `compile_function`, for the function `run` in `source`, whose globals are `namespace`.

    Equal sources must mean the same, whatever the namespace.
    """
    with _lock:
        if source not in _c_functions:
            # Numba finds a cached function's globals by the name of its module.
            name = f"stampflow_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
            module = sys.modules[name] = types.ModuleType(name)
            vars(module).update(namespace)
            exec(compile(source, f"<{name}>", "exec"), vars(module))
            _c_functions[source] = compile_cached(module.run, _cfunc, source)
        return int(_c_functions[source].address)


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
