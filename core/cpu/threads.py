"""How many threads a process may use, and the pool that runs kernels on them."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import threadpoolctl

from ..checks import check_integer
from .helpers import Helpers

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: The longest that one step of a job may take. Heartbeats notice a dead worker much sooner.
STEP_DEADLINE_S = 6 * 3600.0


def available_cpus() -> int:
    """Return the least of the CPU affinity, the cgroup's quota and `OMP_NUM_THREADS`.

    Ray sets the last to the number of CPUs that it granted to a task or an actor.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    limits += cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    granted = os.environ.get("OMP_NUM_THREADS", "")
    if granted.isdecimal():
        limits.append(int(granted))
    return max(1, min(limits))


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup and of each above it, for cgroups v1 and v2."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            try:
                text = " ".join((root / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):  # No such file, or the quota is "max".
                continue
            if quota > 0:
                yield math.floor(quota / period)


def resolve_threads(threads: int | None) -> int:
    return available_cpus() if threads is None else check_integer("threads", threads, 1, 1024)


@contextlib.contextmanager
def limit_library_threads(threads: int) -> Iterator[None]:
    """Hold BLAS, OpenMP and Arrow to `threads`, and restore their settings afterwards."""
    before = pa.cpu_count()
    pa.set_cpu_count(threads)
    try:
        with threadpoolctl.threadpool_limits(threads):
            yield
    finally:
        pa.set_cpu_count(before)


class ThreadPool:
    """The calling thread and `threads - 1` helpers. No result may depend on their number.

    Numba's own threading layers are not used: they belong to the process, while several ranks
    can share one process, and the only layer that is always present aborts on concurrent use.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="stampflow")
        self._lingering: Helpers | None = None
        self._is_running = threading.Lock()

    def run(self, kernel: Callable[..., None], *args: Any) -> None:
        """Call `kernel(thread, tickets, *args)` on each thread, and wait for them all.

        The kernel draws its tasks from `shared_range` until they run out. So a helper
        that has not begun by the time the caller is through has nothing to do.
        """
        if self.threads == 1 or not self._is_running.acquire(blocking=False):
            kernel(0, np.zeros(1, np.int64), *args)
            return
        try:
            if self._lingering is None:
                self._lingering = Helpers(self._helpers, self.threads, STEP_DEADLINE_S)
            self._lingering.run(kernel, args)
        finally:
            self._is_running.release()

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Return the results in order. Of several errors, raise that of the earliest item."""
        work = list(items)
        if self.threads == 1 or len(work) <= 1:
            return [function(item) for item in work]
        pending = list(enumerate(work))[::-1]
        results: list[Any] = [None] * len(work)
        errors: dict[int, Exception] = {}

        def drain() -> None:
            while not errors:
                try:
                    index, item = pending.pop()
                except IndexError:
                    return
                try:
                    results[index] = function(item)
                except Exception as error:
                    errors[index] = error

        futures = [self._helpers.submit(drain) for _ in range(1, self.threads)]
        try:
            drain()
            for future in futures:
                if not future.cancel():
                    future.result(STEP_DEADLINE_S)
        finally:
            pending.clear()  # After Ctrl-C, helpers stop at their next item.
        if errors:
            raise errors[min(errors)]
        return results

    def close(self) -> None:
        self._helpers.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
