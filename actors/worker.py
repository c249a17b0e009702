"""The worker: a plain class, which runs as a thread or behind a Ray actor."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ..accumulators.sharded import Owner
from ..core.cpu.threads import STEP_DEADLINE_S, ThreadPool
from ..core.errors import ClusterError, LinkError
from ..tables.shards.shard import ShardCache
from .job import Job, WorkerState
from .memory import release_memory
from .mesh import Topology

if TYPE_CHECKING:
    from ..graph.runtime.lowered import Lowered


class Worker:
    """Hosts one job at a time, and accumulators and graphs, which outlive jobs. Calls overlap."""

    def __init__(self, threads: int, owns_process: bool = False) -> None:
        self._threads, self._pool = threads, ThreadPool(threads)
        #: An actor's calls come on any of its threads, and each would grow a heap of a job's size.
        self._stepping = ThreadPoolExecutor(1, "stampflow-job") if owns_process else None
        self._lock = threading.Lock()
        #: Held during a job's call, so that a new generation waits for the old one to let go.
        self._working = threading.Lock()
        self._job: Job | None = None
        self._generation, self._trains = 0, False
        #: The job's name, this rank and the number of ranks, and the data that is held for that.
        self._holding: tuple[tuple[str | None, int, int], ShardCache] | None = None
        self._residents = WorkerState()
        self._accumulators = self._residents.accumulators
        self.owner = Owner()

    def begin_job(
        self, generation: int, rank: int, wiring: Topology, name: str | None
    ) -> dict[str, Any]:
        """Open this rank's ports, and return their addresses."""
        self._close_job(generation)
        with self._lock:
            if generation < self._generation:  # The call was held up, and has been given up on.
                raise LinkError(f"the job of worker {rank} has ended")
            share, self._generation = (name, rank, len(wiring.places)), generation
            self._trains = name is not None
            if self._holding is None or self._holding[0] != share:
                self._holding = share, ShardCache(self._pool)
            self._job = Job(generation, rank, wiring, self._holding[1], self._residents)
            return self._job.mesh.addresses

    def work(self, generation: int, method: str, *arguments: Any) -> Any:
        """Call a method of the job. If it fails, so do the peers that are waiting for this rank."""
        # Links are made at once, since the peers would not wait for a step of the job before.
        is_urgent = method == "connect"
        with contextlib.nullcontext() if is_urgent else self._take_turn():
            job = self._job
            if job is None or job.generation != generation:
                raise LinkError("the worker's job has ended")
            try:
                if is_urgent or self._stepping is None:
                    return getattr(job, method)(*arguments)
                call = self._stepping.submit(getattr(job, method), *arguments)
                return call.result(STEP_DEADLINE_S)
            except BaseException:
                job.mesh.group.close()
                raise

    @contextlib.contextmanager
    def _take_turn(self) -> Iterator[None]:
        if not self._working.acquire(timeout=STEP_DEADLINE_S):
            raise ClusterError("a worker is still in a step of the job before")
        try:
            yield
        finally:
            self._working.release()

    def let_go(self, name: str) -> None:
        """Free the data of the job of this name."""
        with self._lock:
            if self._holding is not None and self._holding[0][0] == name:
                self._holding = None
        self._release_memory()

    def end_job(self, generation: int) -> None:
        """Free the job unless it is of a later generation. A call still running in it fails."""
        self._close_job(generation)
        if self._trains:  # A graph's passes are too short for this.
            self._release_memory()

    def _release_memory(self) -> None:
        """It waits its turn behind any call that is still running."""
        if self._stepping is not None:
            self._stepping.submit(release_memory)

    def _close_job(self, generation: int) -> None:
        with self._lock:
            job = self._job
            if job is None or job.generation > generation:
                return
            self._job = None
        job.close()

    def host_part(self, key: str, part: "Lowered | None") -> None:
        """Keep a part of a graph, or with None, let it go."""
        from ..graph.partition.hosting import HostedPart

        if part is None:
            self._residents.parts.pop(key, None)
        else:
            self._residents.parts[key] = HostedPart(part, self._threads)

    def create_accumulator(
        self,
        name: str,
        stamp: int,
        gradient_shape: Sequence[int] = (),
        hessian_shape: Sequence[int] = (),
    ) -> None:
        """Create a named accumulator. If there is one of this name, change nothing."""
        self._accumulators.create(name, stamp, gradient_shape, hessian_shape)

    def is_initialized(self, name: str) -> bool:
        return self._accumulators.is_initialized(name)

    def use_accumulator(self, name: str, method: str, *arguments: Any) -> Any:
        """Call `add`, `flush`, `serialize` or `deserialize` on a named accumulator."""
        return getattr(self._accumulators[name], method)(*arguments)
