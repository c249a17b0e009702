"""The worker: a plain class, which runs in the driver's process or behind a Ray actor."""

import contextlib
import ctypes
import gc
import importlib
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ..accumulators.sharded import Owner
from ..core.cpu.jit import is_compiled, load_kernel
from ..core.cpu.threads import STEP_DEADLINE_S, ThreadPool
from ..core.errors import LinkError
from .calls import holding
from .job import Job, WorkerState
from .mesh import Topology
from .table_store import TableStore

if TYPE_CHECKING:
    from ..graph.runtime.lowered import LoweredGraph


class Worker(Owner):
    """Runs one job at a time, and hosts datasets, accumulators and graphs, which outlive jobs.

    Calls may overlap. As an `Owner`, it holds its slots of the sharded accumulators.
    """

    def __init__(
        self,
        threads: int,
        owns_process: bool = False,
        tables: TableStore | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self._state = WorkerState(ThreadPool(threads), tables or TableStore(), device)
        #: An actor's calls come on any of its threads, and each would grow a heap of a job's size.
        self._job_thread = ThreadPoolExecutor(1, "stampflow-job") if owns_process else None
        self._job_lock = threading.Lock()
        #: Held during a job's call, so that a new generation waits for the old one to finish.
        self._call_lock = threading.Lock()
        self._job: Job | None = None
        self._generation, self._job_is_named = 0, False
        #: What a job keeps across its attempts, under its name, this rank and the number of ranks.
        self._job_states: dict[tuple[str | None, int, int], dict[str, Any]] = {}

    def begin_job(
        self, generation: int, rank: int, topology: Topology, name: str | None
    ) -> dict[str, Any]:
        """Begin an attempt at a job: open this rank's ports, and return their addresses."""
        self._close_job(generation)
        with self._job_lock:
            if generation < self._generation:  # The call was held up, and has been given up on.
                raise LinkError(f"the job of worker {rank} has ended")
            self._generation, self._job_is_named = generation, name is not None
            key = name, rank, len(topology.addresses)
            self._job_states = {key: self._job_states.get(key, {})}
            self._job = Job(generation, rank, topology, self._state, self._job_states[key])
            return self._job.mesh.addresses

    def call_job(self, generation: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """Carry out a call of a `JobProxy`. If it fails, so do the peers that wait for it."""
        # Links are made at once, since the peers would not wait for a step of the job before.
        is_urgent = method == Job.connect.__name__
        turn = holding(self._call_lock, "a worker is still in a step of the job before")
        with contextlib.nullcontext() if is_urgent else turn:
            job = self._job
            if job is None or job.generation != generation:
                raise LinkError("the worker's job has ended")
            try:
                if is_urgent or self._job_thread is None:
                    return job.call(method, arguments)
                future = self._job_thread.submit(job.call, method, arguments)
                return future.result(STEP_DEADLINE_S)
            except BaseException:
                job.mesh.group.close()
                raise

    def end_job(self, generation: int) -> None:
        """End the attempt, unless it is of a later generation. A call still running in it fails."""
        self._close_job(generation)
        if self._job_is_named:  # A graph's passes are too short for this.
            self._release_memory()

    def release_job(self, name: str) -> None:
        """Free what the job of this name kept across its attempts."""
        with self._job_lock:
            self._job_states = {k: state for k, state in self._job_states.items() if k[0] != name}
        self._release_memory()

    def release_dataset(self, dataset: str) -> None:
        self._state.tables.release(dataset)
        self._release_memory()

    def host_graph_part(self, key: str, part: "LoweredGraph | None") -> None:
        """Keep a part of a graph, or with None, free it."""
        from ..graph.partition.hosting import HostedPart

        if part is None:
            self._state.graph_parts.pop(key, None)
        else:
            self._state.graph_parts[key] = HostedPart(part, self._state.pool.threads)

    def list_modules(self) -> list[str]:
        """Return the modules of Stampflow and of Arrow that this process has needed."""
        packages = __name__.partition(".")[0], pa.__name__
        return [name for name in list(sys.modules) if name.partition(".")[0] in packages]

    def warm_up(self, modules: Sequence[str]) -> None:
        """Import these modules, and load those of their kernels that have been compiled."""
        for module in map(importlib.import_module, modules):
            for value in list(vars(module).values()):
                if (
                    isinstance(value, FunctionType)
                    and "is_kernel" in vars(value)
                    and is_compiled(value)
                ):
                    load_kernel(value)
        pa.array([0])  # Its first array makes Arrow import pandas, if that is installed.

    def _release_memory(self) -> None:
        """Give freed memory back to the system, once any call that is still running has ended."""
        if self._job_thread is not None:
            self._job_thread.submit(_trim_heap)

    def _close_job(self, generation: int) -> None:
        with self._job_lock:
            job = self._job
            if job is None or job.generation > generation:
                return
            self._job = None
        job.close()


def _trim_heap() -> None:
    """Collect garbage, and return the allocators' free memory to the system.

    A learner's buffers hang in cycles of few objects, which Python is in no hurry to collect. And
    allocators keep what was freed for the thread that took it, so call this on that thread.
    """
    gc.collect()
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
