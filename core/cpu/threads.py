"""How many threads a process may use, and the pool that runs kernels on them."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import threadpoolctl

from ..checks import check_integer
from ..tensors import ALIGNMENT, allocate
from . import handoff

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MOST_THREADS = 1024
#: The longest that one step of a job may take. Heartbeats notice a dead worker much sooner.
STEP_DEADLINE_S = 6 * 3600.0
#: The file that names this process's cgroups, and where those are mounted.
CGROUP_PATHS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_cpus() -> int:
    """Return the least of the CPU affinity, the cgroup's quota and `OMP_NUM_THREADS`.

    Ray sets the last to the number of CPUs that it granted to a task or an actor.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    limits += cgroup_quotas(*CGROUP_PATHS)
    omp_threads = os.environ.get("OMP_NUM_THREADS", "")
    if omp_threads.isdecimal():
        limits.append(int(omp_threads))
    return max(1, min(limits))


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup and of each above it."""
    files = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for quota, period in read_cgroups(membership, mount, "cpu", *files):
        if quota > 0:
            yield math.floor(quota / period)


def read_cgroups(
    membership: Path, mount: Path, controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's cgroup and each above it."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = mount, v2_files
        elif controller in controllers.split(","):
            root, files = mount / controller, v1_files
        else:
            continue
        cgroup = Path(group.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or the limit is "max".
                text = " ".join((root / folder / name).read_text() for name in files)
                yield list(map(int, text.split()))


def resolve_threads(threads: int | None) -> int:
    """Return a user's `threads` setting, checked, or the available CPUs if it is None."""
    return (
        available_cpus() if threads is None else check_integer("threads", threads, 1, MOST_THREADS)
    )


class _SharedLimits:
    """The thread counts of Arrow and BLAS, which belong to the whole process.

    While calls overlap, the least of their limits holds. The last to end restores the counts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []
        #: By library: the function that sets its count, and the count before any limit.
        self._originals: dict[str, tuple[Callable[[int], object], int]] = {}

    def add(self, threads: int, blas: Iterable[Any]) -> None:
        with self._lock:
            self._limits.append(threads)
            self._originals.setdefault("arrow", (pa.set_cpu_count, pa.cpu_count()))
            for library in blas:
                original = library.set_num_threads, library.num_threads
                self._originals.setdefault(library.filepath, original)
            self._apply()

    def remove(self, threads: int) -> None:
        with self._lock:
            self._limits.remove(threads)
            self._apply()

    def _apply(self) -> None:
        for set_count, original in self._originals.values():
            set_count(min(self._limits, default=original))
        if not self._limits:
            self._originals.clear()


_shared_limits = _SharedLimits()


@contextlib.contextmanager
def limit_library_threads(threads: int) -> Iterator[None]:
    """Limit BLAS, OpenMP and Arrow to `threads`, and restore their settings afterwards."""
    libraries = threadpoolctl.ThreadpoolController()
    # OpenMP's count belongs to the calling thread.
    with libraries.select(user_api="openmp").limit(limits=threads):
        _shared_limits.add(threads, libraries.select(user_api="blas").lib_controllers)
        try:
            yield
        finally:
            _shared_limits.remove(threads)


_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel", default=())


def run_cancellable(
    events: tuple[threading.Event, ...], function: Callable[..., _Result], *args: Any
) -> _Result:
    """Call a function, in which `check_cancelled` raises once any of the events is set."""
    token = _cancel_events.set(events)
    try:
        return function(*args)
    finally:
        _cancel_events.reset(token)


def check_cancelled() -> None:
    """Raise `CancelledError` if nobody waits for this thread's work any more, as after Ctrl-C.

    Only the main thread gets the interrupt. So a loop that may run long on another calls this, and
    gives each call of a kernel a fraction of a second's work.
    """
    for event in _cancel_events.get():
        if event.is_set():
            raise CancelledError


class ThreadPool(contextlib.AbstractContextManager["ThreadPool"]):
    """The calling thread and `threads - 1` helper threads. No result may depend on their number.

    Numba's own threading layers are not used: they belong to the process, while several ranks can
    share one process, and the only layer that is always present aborts on concurrent use.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="stampflow")
        self._lock = threading.Lock()
        self._control = handoff.make_control(threads)
        self._counter = self._control[:1]
        self._sleepers = np.zeros(threads, np.int64)
        self._kernel_call: tuple[Callable[..., None], tuple[Any, ...]] | None = None
        self._errors: list[BaseException] = []
        self._scratch_bytes = 0

    def run(self, kernel: Callable[..., None], *args: Any, limit: int = MOST_THREADS) -> None:
        """Call `kernel(thread, counter, *args)` on each of up to `limit` threads, and wait for all.

        The kernel draws its tasks from `shared_range(counter, ...)` until they run out. No helper
        begins before the counter has moved, and one that has not begun by the time the caller is
        through has nothing to do. If the pool is busy, the caller does all the work.
        """
        check_cancelled()
        if self.threads == 1 or limit <= 1 or not self._lock.acquire(blocking=False):
            kernel(0, np.zeros(1, np.int64), *args)
            return
        try:
            self._kernel_call, self._errors = (kernel, args), []
            try:
                self._offer(min(self.threads, limit), function=0, argument=0)
                kernel(0, self._counter, *args)
            finally:
                self._withdraw()
                self._kernel_call = None
            if self._errors:
                raise self._errors[0]
        finally:
            self._lock.release()

    def run_function(
        self, function: int, argument: int, n_threads: int, scratch_bytes: int
    ) -> None:
        """Call the C function `function(argument, scratch_address)` on up to `n_threads` threads.

        As in `run`, it must share its work out through a counter. Each thread has scratch memory of
        its own, and no helper takes the GIL.
        """
        check_cancelled()
        with self._lock:
            if scratch_bytes > self._scratch_bytes:
                self._scratch_bytes = -(-scratch_bytes // ALIGNMENT) * ALIGNMENT
                self._scratch = allocate((self.threads, self._scratch_bytes), "uint8")
                self._control[handoff.SCRATCH_ADDRESS] = self._scratch.ctypes.data
                self._control[handoff.SCRATCH_STRIDE] = self._scratch_bytes
            try:
                if n_threads > 1:
                    self._offer(n_threads, function, argument)
                handoff.run_function(self._control, n_threads, function, argument)
            except BaseException:  # After Ctrl-C, no offer may outlive the memory that it names.
                self._withdraw()
                raise

    def _offer(self, n_threads: int, function: int, argument: int) -> None:
        for i in range(handoff.offer(self._control, n_threads, function, argument, self._sleepers)):
            # If Python is shutting down, or there can be no more threads, the others do the work.
            with contextlib.suppress(RuntimeError):
                self._helpers.submit(self._help, int(self._sleepers[i]))

    def _withdraw(self) -> None:
        deadline = time.monotonic() + STEP_DEADLINE_S
        while not handoff.withdraw(self._control, self.threads):
            if time.monotonic() > deadline:
                raise TimeoutError(f"a kernel's thread has not ended in {STEP_DEADLINE_S:g} s")
            time.sleep(1e-4)

    def _help(self, thread: int) -> None:
        """Work as a helper until no job has come for a while."""
        has_worked = False
        while handoff.wait_for_kernel(self._control, thread, has_worked):
            assert self._kernel_call is not None
            try:
                self._kernel_call[0](thread, self._counter, *self._kernel_call[1])
            except BaseException as error:
                self._errors.append(error)
            has_worked = True

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Return `function(item)` for each item, in order.

        If several items fail, the earliest one's error is raised. If the caller is interrupted, the
        helpers stop at their next `check_cancelled`.
        """
        pending = list(enumerate(items))[::-1]
        if len(pending) == 1:
            check_cancelled()
            return [function(pending[0][1])]
        results: list[Any] = [None] * len(pending)
        errors: dict[int, Exception] = {}

        def drain() -> None:
            while not errors:
                try:
                    index, item = pending.pop()
                except IndexError:
                    return
                try:
                    check_cancelled()
                    results[index] = function(item)
                except Exception as error:
                    errors[index] = error

        has_left = threading.Event()
        events = (*_cancel_events.get(), has_left)
        helpers = range(1, min(self.threads, len(pending)))
        try:
            submit = self._helpers.submit
            futures = [submit(copy_context().run, run_cancellable, events, drain) for _ in helpers]
            drain()
            for future in futures:
                if not future.cancel():
                    future.result(STEP_DEADLINE_S)
        finally:
            has_left.set()
        if errors:
            raise errors[min(errors)]
        return results

    def close(self) -> None:
        """Let the helper threads end, without waiting for them."""
        self._helpers.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, *_: object) -> None:
        self.close()


_local = threading.local()
# A forked child has the pools of its parent, but not their threads.
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def local_pool(threads: int) -> ThreadPool:
    """Return the calling thread's pool, of at least `threads`, for code that is not passed one.

    All the graphs that one thread runs thereby share their helpers and their scratch memory.
    """
    pool: ThreadPool | None = getattr(_local, "pool", None)
    if pool is None or pool.threads < threads:
        pool = _local.pool = ThreadPool(threads)
    return pool
