"""Compiling generated source into C functions, through a cache on disk."""

import functools
import hashlib
import os
import sys
import threading
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numba

from ...core.cpu.jit import CACHE_ERRORS, OPTIONS, digest_inlined_files
from ...core.files import write_atomically

#: `status = run(arguments, scratch_address)`.
_SIGNATURE = numba.int64(numba.types.CPointer(numba.int64), numba.int64)
_lock = threading.Lock()
_compiled: dict[str, Any] = {}
# A child that was forked during a compile would find the lock held for good.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def compile_task(source: str, names: Mapping[str, Any]) -> int:
    """Return the address of the function `run` in `source`, whose globals are `names`.

    The source must say everything that its meaning depends on, outside Stampflow's own files.
    """
    with _lock:
        if source not in _compiled:
            _compiled[source] = _compile(source, names)
        address: int = _compiled[source].address
    return address


def find_cache_folder() -> Path:
    if folder := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(folder) / "stampflow"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stampflow"


@functools.cache
def _digest_library() -> bytes:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + digest_inlined_files().encode()).digest()


def _compile(source: str, names: Mapping[str, Any]) -> Any:
    name = f"stampflow_task_{hashlib.sha256(_digest_library() + source.encode()).hexdigest()[:32]}"
    options = {key: OPTIONS[key] for key in ("error_model", "_nrt")}

    def define(path: str) -> Any:
        # Numba finds a cached function by its module. The file only gives the cache a place and a
        # date: what runs is the text in hand.
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(names, __file__=path)
        exec(compile(source, path, "exec"), vars(module))
        return module.run

    try:
        path = find_cache_folder() / f"{name}.py"
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(source.encode())
        return numba.cfunc(_SIGNATURE, cache=True, **options)(define(str(path)))
    except CACHE_ERRORS:
        return numba.cfunc(_SIGNATURE, **options)(define(f"<{name}>"))
