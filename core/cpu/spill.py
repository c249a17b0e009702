"""Keeping a process within a limit of memory, by spilling its large arrays to disk.

A spilled array is a mapped file, so the code that uses it is the same, and gives the same bits.
Such code need only go through its rows in order. A thread watches the process's memory, and unmaps
those arrays' pages whenever it nears the limit. The system then keeps them only if it has room.
"""

import contextlib
import functools
import mmap
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..checks import check_integer
from ..errors import SettingError
from ..files import format_bytes
from . import allocator
from .jit import Array
from .threads import STEP_DEADLINE_S

_Item = TypeVar("_Item")

#: Python, the libraries and the batches that are being read take most of this.
_LEAST_LIMIT = 500_000_000
#: A batch's arrays are smaller than this, and so are never spilled.
_LARGE_BYTES = 16 << 20
#: What is kept free of arrays, for the libraries' code and for the spilled pages that are in use.
_RESERVED_BYTES, _RESERVED_SHARE = 160 << 20, 0.15
#: Pages are mapped so fast that most of the free memory is needed for those between two looks.
_MAPPED_SHARE, _WATCH_S = 0.25, 0.003


@dataclass(frozen=True)
class MemoryLimit:
    """The bytes that each process of a job may take, and where it puts the arrays beyond them."""

    n_bytes: int
    spill_dir: str | None = None

    @classmethod
    def parse(cls, memory_limit: object, spill_dir: object) -> "MemoryLimit | None":
        """Check the keywords of these names."""
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise SettingError(f"spill_dir must be a local folder, not {spill_dir!r}")
        if memory_limit is None:
            if spill_dir is not None:
                raise SettingError("spill_dir (--spill-dir) needs a memory_limit (--memory-limit)")
            return None
        if sys.platform != "linux":
            raise SettingError("memory_limit (--memory-limit) needs Linux")
        if (n_bytes := _parse_bytes(memory_limit)) < _LEAST_LIMIT:
            raise SettingError(
                f"memory_limit (--memory-limit) is {n_bytes:,} bytes, but Python and the libraries "
                "need much of 500MB, which is the least"
            )
        return cls(n_bytes, None if spill_dir is None else os.path.abspath(spill_dir))

    @property
    def folder(self) -> str:
        return self.spill_dir or _find_default_folder()

    def check_disk(self, n_bytes: int, what: str) -> None:
        """Refuse a folder that cannot be used, or that lacks the room for so many bytes."""
        try:
            os.makedirs(self.folder, exist_ok=True)
            os.close(os.open(self.folder, os.O_TMPFILE | os.O_RDWR, 0o600))
        except OSError as error:
            message = f"cannot spill to {self.folder}: {error.strerror}"
            raise SettingError(f"{message}; give a local folder as spill_dir") from None
        if n_bytes > shutil.disk_usage(self.folder).free:
            raise self.describe_full_disk(n_bytes, what)

    def describe_full_disk(self, n_bytes: int, what: str) -> SettingError:
        free = shutil.disk_usage(self.folder).free
        return SettingError(
            f"the disk of {self.folder} is too full: {what} would spill {n_bytes:,} bytes "
            f"({format_bytes(n_bytes)}), and {format_bytes(free)} is free; make room, or give "
            "another spill_dir (--spill-dir), or use more workers"
        )


def _parse_bytes(size: object) -> int:
    if isinstance(size, float) and size.is_integer():
        return int(size)
    if not isinstance(size, str):
        return check_integer("memory_limit", size, 0)
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", size.lower())):
        raise SettingError(f'memory_limit must be bytes, or a size such as "4GB", not {size!r}')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


_limit: ContextVar[MemoryLimit | None] = ContextVar("memory_limit", default=None)
#: Return the limit that holds in this context.
current_limit = _limit.get


def find_temporary_folder() -> str:
    limit = current_limit()
    return limit.folder if limit else _find_default_folder()


def _find_default_folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # Unlike /tmp, it is never in memory.


@contextlib.contextmanager
def spilling(limit: MemoryLimit | None) -> Iterator[None]:
    """Keep to a limit in this context. Arrays that were spilled in it stay valid afterwards."""
    if limit is None or limit == current_limit():
        yield
        return
    spiller, has_ended = _open_allocator(limit), threading.Event()
    spiller.state[allocator.LARGE] = _LARGE_BYTES
    (watch := _Watch(spiller, limit)).look()
    with contextlib.ExitStack() as stack:
        stack.callback(has_ended.set)
        threading.Thread(
            None, watch.run_until, "stampflow-memory", [has_ended], daemon=True
        ).start()
        stack.callback(_limit.reset, _limit.set(limit))
        stack.callback(allocator.install, allocator.install(spiller.handle))
        try:
            yield
        except MemoryError:
            refused, spiller.state[allocator.REFUSED] = int(spiller.state[allocator.REFUSED]), 0
            if not refused:
                raise
            limit.check_disk(0, "")
            raise limit.describe_full_disk(refused, "one more array") from None


@functools.cache
def _open_allocator(limit: MemoryLimit) -> allocator.Allocator:
    return allocator.Allocator(limit.folder)


class _Watch:
    """Tells an allocator how much room there is, and keeps its mapped pages to a part of that."""

    def __init__(self, spiller: allocator.Allocator, limit: MemoryLimit) -> None:
        self._spiller, self._limit = spiller, limit.n_bytes
        #: The pages of files that unmapping leaves, such as the libraries' code.
        self._code_bytes = 0

    def look(self) -> None:
        own, of_files = _measure_memory()
        room = int(self._limit * (1 - _RESERVED_SHARE)) - _RESERVED_BYTES - own
        self._spiller.state[allocator.ROOM] = room
        free = self._limit - own - self._code_bytes
        if of_files - self._code_bytes > max(free * _MAPPED_SHARE, _LARGE_BYTES):
            self._spiller.unmap_pages()
            self._code_bytes = _measure_memory()[1]

    def run_until(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(_WATCH_S):
            self.look()


def _measure_memory() -> tuple[int, int]:
    """Return the bytes in this process's memory that are its own, and those that are of files."""
    pages = Path("/proc/self/statm").read_bytes().split()
    resident, of_files = (int(count) * mmap.PAGESIZE for count in pages[1:3])
    return resident - of_files, of_files


def read_ahead(
    items: Sequence[_Item], list_arrays: Callable[[_Item], Iterable[Array]]
) -> Iterator[_Item]:
    """Yield each item once its arrays are in memory, and meanwhile read those of the next."""

    def read(item: _Item) -> None:
        for array in list_arrays(item):
            array.reshape(-1).view("u1")[:: mmap.PAGESIZE].max(initial=0)

    if len(items) < 2:
        yield from items
        return
    with ThreadPoolExecutor(1, "stampflow-disk") as reader:
        reading = reader.submit(read, items[0])
        for index, item in enumerate(items, 1):
            reading.result(STEP_DEADLINE_S)
            if index < len(items):
                reading = reader.submit(read, items[index])
            yield item
