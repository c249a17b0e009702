"""The worker: a plain class, which runs as a thread or behind a Ray actor."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..accumulators.sharded import Owner
from ..core.errors import LinkError
from .job import Job, Residents
from .mesh import Wiring

if TYPE_CHECKING:
    from ..graph.runtime.lowered import Lowered


class Worker:
    """Hosts one job at a time, and accumulators and graphs, which outlive jobs. Calls overlap."""

    def __init__(self, rank: int, threads: int) -> None:
        self._rank, self._threads = rank, threads
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._residents = Residents()
        self._accumulators = self._residents.accumulators
        self.owner = Owner()

    def begin_job(self, generation: int, wiring: Wiring) -> dict[str, Any]:
        """Open this rank's ports, and return their addresses."""
        self.end_job(generation)
        with self._lock:
            self._job = Job(generation, self._rank, self._threads, wiring, self._residents)
            return self._job.mesh.addresses

    def work(self, generation: int, method: str, *arguments: Any) -> Any:
        """Call a method of the job. If it fails, so do the peers that are waiting for this rank."""
        job = self._job
        if job is None or job.generation != generation:
            raise LinkError(f"the job of worker {self._rank} has ended")
        try:
            return getattr(job, method)(*arguments)
        except BaseException:
            job.mesh.group.close()
            raise

    def end_job(self, generation: int) -> None:
        """Free the job unless it is of a later generation. A call still running in it fails."""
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
