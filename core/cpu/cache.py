"""The disk cache of machine code, for kernels and for the loops that graphs generate.

Numba keeps a function's machine code beside the function's source file, and notices changes to that
file only. So each function is compiled as if from a copy of its source in our cache folder, named
by a digest of all that the machine code depends on, the CPU and the compiler included. Entries are
never changed, so unlike machines can share the folder, and it can be deleted at any time.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

from ..files import write_atomically

#: No folder can be written, the disk is full, or an entry is damaged. Every process then compiles.
_CACHE_ERRORS = (OSError, RuntimeError, EOFError, pickle.UnpicklingError)
#: Every entry depends on the compiler's options, and on the helpers that intrinsics are made with.
_BASE_FILES = [str(Path(__file__).with_name(name)) for name in ("jit.py", "intrinsics.py")]


def compile_cached(
    function: Callable[..., Any], jit: Callable[..., Any], source: str | None = None
) -> Any:
    """Return `jit(cache=...)(function)`, loaded from the cache or else compiled and stored.

    `source` is the text of a generated function, which has no file. The copy in the cache is never
    run: it gives Numba a location, and error messages their lines.
    """
    try:
        text = _read(function.__code__.co_filename) if source is None else source.encode()
        parts = [text, *map(_read, _BASE_FILES), *_list_dependencies(function, set())]
        digest = hashlib.sha256(b"\0".join([_describe_target(), *parts])).hexdigest()[:16]
        path = _find_folder() / f"{function.__module__}.{function.__name__}-{digest}.py"
        if not path.exists():
            with write_atomically(path) as file:
                file.write(text)
        function.__code__ = function.__code__.replace(co_filename=str(path))
        return jit(cache=True)(function)
    except _CACHE_ERRORS:
        return jit(cache=False)(function)


def _list_dependencies(function: Callable[..., Any], seen: set[str]) -> Iterator[bytes]:
    """Yield the constants that `function` names, and the files of its helpers, recursively."""
    for name in function.__code__.co_names:
        value: Any = function.__globals__.get(name)
        if (key := f"{function.__module__}.{name}") in seen:
            continue
        seen.add(key)
        if isinstance(value, int | float | tuple):
            yield repr(value).encode()
        elif type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
            yield _read(value.__wrapped__.__code__.co_filename)
            yield from _list_dependencies(value.__wrapped__, seen)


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
