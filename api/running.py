"""Setting up any job, whether it trains or predicts: its workers, its device and SIGTERM."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from .actors.families import Settings
from .actors.table_store import LOCAL_TABLES
from .cluster import Cluster
from .cluster.worker_group import LocalWorkerPool, WorkerGroup
from .core.checks import check_device
from .core.cpu.jit import announcing_compiles
from .core.cpu.threads import limit_library_threads, resolve_threads
from .core.errors import SettingError


@contextlib.contextmanager
def borrow_workers(
    cluster: Cluster | None,
    threads: int | None,
    say: Callable[[str], None],
    *,
    limits_libraries: bool = True,
    device: str | None = None,
) -> Iterator[WorkerGroup]:
    """Yield the cluster's workers, or else one in this process.

    With `limits_libraries`, that one holds BLAS and Arrow to its threads too.
    """
    device = None if device is None else check_device(device)
    with announcing_compiles(say), contextlib.ExitStack() as stack:
        if cluster is None:
            threads = resolve_threads(threads)
            if limits_libraries:
                stack.enter_context(limit_library_threads(threads))
            yield WorkerGroup(LocalWorkerPool(1, threads, LOCAL_TABLES, device or "cpu"), threads)
        elif not isinstance(cluster, Cluster):
            raise SettingError(f"cluster must be a stampflow.Cluster, not {cluster!r}")
        elif threads not in (None, cluster.threads):
            raise SettingError(f"the workers have {cluster.threads} thread(s): set that on Cluster")
        elif device is not None and set(cluster._devices) != {device}:
            raise SettingError(f"the workers are not all on device={device!r}: set that on Cluster")
        else:
            yield cluster._borrow_workers(say)


def check_runs_on(settings: Settings, device: str | None) -> None:
    """Refuse a GPU for a model that cannot use one."""
    if device is not None and check_device(device) != "cpu" and settings.family != "trees":
        raise SettingError(f"device={device!r} is for BoostedTrees, not {type(settings).__name__}")


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that there is time to save and to tidy up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
