"""The disk cache of machine code, for kernels and for the loops that graphs generate.

Numba keeps a function's machine code beside the function's source file, and notices changes to that
file only. So each function is compiled as if from a copy of its source in our cache folder, named
by a digest of all that the machine code depends on, the CPU and the compiler included. Entries are
never changed, so unlike machines can share the folder, and it can be deleted at any time.
"""

import contextlib
import fcntl
import functools
import gc
import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from ..files import write_atomically

#: No folder can be written, the disk is full, or an entry is damaged. Every process then compiles.
_CACHE_ERRORS = (OSError, RuntimeError, EOFError, pickle.UnpicklingError)
#: Every entry depends on the compiler's options, and on the helpers that intrinsics are made with.
_BASE_FILES = [str(Path(__file__).with_name(name)) for name in ("jit.py", "intrinsics.py")]
#: How long to wait for another process that compiles the same entry, and how often to look.
_PATIENCE_S, _POLL_S = 20.0, 0.02


class QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads machine code without setting the compiler up, which takes longer than all else."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return self._load_overload(sig, target_context)


def compile_cached(
    function: Callable[..., Any], jit: Callable[..., Any], source: str | None = None
) -> Any:
    """Return `jit(cache=...)(function)`, loaded from the cache or else compiled and stored.

    `source` is the text of a generated function, which has no file. The copy in the cache is never
    run: it gives Numba a location, and error messages their lines.
    """
    try:
        path, text = _locate(function, source)
        if not path.exists():
            with write_atomically(path) as file:
                file.write(text)
        function.__code__ = function.__code__.replace(co_filename=str(path))
        with contextlib.nullcontext() if path.with_suffix(".done").exists() else _compiling(path):
            return jit(cache=True)(function)
    except _CACHE_ERRORS:
        return jit(cache=False)(function)


def is_cached(function: Callable[..., Any]) -> bool:
    """Whether `compile_cached` has stored this function."""
    try:
        return _locate(function, None)[0].with_suffix(".done").exists()
    except OSError:
        return False


def _locate(function: Callable[..., Any], source: str | None) -> tuple[Path, bytes]:
    """Return the path of a function's copy, and its text."""
    text = _read(function.__code__.co_filename) if source is None else source.encode()
    parts = [text, *map(_read, _BASE_FILES), *_list_dependencies(function, set())]
    digest = hashlib.sha256(b"\0".join([_describe_target(), *parts])).hexdigest()[:16]
    return _find_folder() / f"{function.__module__}.{function.__name__}-{digest}.py", text


@contextlib.contextmanager
def _compiling(path: Path) -> Iterator[None]:
    """Wait for any other process that compiles this entry, and afterwards mark it as stored.

    The lock only saves work, so a file system that has none is no obstacle.
    """
    deadline, collects = time.monotonic() + _PATIENCE_S, gc.isenabled()
    with path.open("rb") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_POLL_S)
            except OSError:
                break
        gc.disable()  # The compiler makes millions of objects, and collecting takes a tenth of it.
        try:
            yield
        finally:
            if collects:
                gc.enable()
        with contextlib.suppress(OSError):
            path.with_suffix(".done").touch()


def _list_dependencies(function: Callable[..., Any], seen: set[str]) -> Iterator[bytes]:
    """Yield the constants that `function` names, and the files of its helpers, recursively."""
    for name in function.__code__.co_names:
        value: Any = function.__globals__.get(name)
        if (key := f"{function.__module__}.{name}") in seen:
            continue
        seen.add(key)
        if isinstance(value, int | float | tuple):
            yield repr(value).encode()
        elif _is_compiled(value):
            yield _read(value.__wrapped__.__code__.co_filename)
            yield from _list_dependencies(value.__wrapped__, seen)


def _is_compiled(value: Any) -> bool:
    """Whether it is a helper, an intrinsic or a kernel, and no other function that is wrapped."""
    is_numbas = any(kind.__module__.startswith("numba.") for kind in type(value).__mro__)
    return (is_numbas and hasattr(value, "__wrapped__")) or hasattr(value, "is_kernel")


@functools.cache
def _describe_target() -> bytes:
    """Return Numba's version, and the name and features of the CPU that it compiles for.

    Numba would number the code for several CPUs within one entry, with no lock, so two processes
    that compile at once can each take the other's for their own.
    """
    return repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode()


@functools.cache
def _read(path: str) -> bytes:
    return Path(path).read_bytes()


def _find_folder() -> Path:
    """Return the first usable folder: under `NUMBA_CACHE_DIR`, the user's cache, or the package."""
    home = os.path.expanduser("~")  # It stays "~" for a user who has none.
    user_cache = os.environ.get("XDG_CACHE_HOME") or (f"{home}/.cache" if home != "~" else None)
    roots = os.environ.get("NUMBA_CACHE_DIR"), user_cache, Path(__file__).with_name("__pycache__")
    for folder in (Path(root, "stampflow") for root in roots if root):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    raise PermissionError("no cache folder can be written")
