"""Compiling slow kernels in other processes, while a job compiles the rest as it meets them.

Numba compiles on one thread of a process. Each result reaches the job through the disk cache.
"""

import contextlib
import importlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .jit import is_compiled, load_kernel

_seen: set[object] = set()


@contextlib.contextmanager
def compiling_ahead(kernels: Sequence[Any], threads: int) -> Iterator[None]:
    """Compile those that the cache lacks, in order, on the spare CPUs, until the block ends."""
    lacking = [k for k in kernels if threads > 1 and k not in _seen and not is_compiled(k)]
    _seen.update(kernels)
    names, processes = [f"{k.__module__}:{k.__name__}" for k in lacking], []
    try:
        for first in range(min(threads - 1, len(names))):
            command = [sys.executable, "-P", "-m", __name__, *names[first :: threads - 1]]
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with contextlib.suppress(OSError):  # The job then compiles them itself.
                processes.append(subprocess.Popen(command, **quiet))
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait(10)


if __name__ == "__main__":
    for module, _, name in (word.partition(":") for word in sys.argv[1:]):
        load_kernel(getattr(importlib.import_module(module), name))
