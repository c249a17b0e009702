"""A set of workers as the driver sees it, wherever they run."""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..accumulators.sharded import ActorGroup
from ..actors.mesh import Topology
from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import ClusterError
from .worker_pool import LocalWorkerPool, WorkerPool


@dataclass(frozen=True)
class Links:
    kind: str = "in_process"
    timeout_s: float = 30.0
    tls_dir: str | None = None


class WorkerGroup:
    def __init__(self, seats: WorkerPool, threads: int, links: Links, max_retries: int) -> None:
        self.seats, self.threads, self.max_retries = seats, threads, max_retries
        self._links, self._generation = links, 0
        self._turn = threading.RLock()
        self.announce: Callable[[str], None] | None = None
        self.wait_for_workers()

    @classmethod
    def in_process(cls, size: int = 1, threads: int = 1, link: str = "in_process") -> "WorkerGroup":
        """Return workers that are objects in this process. They can use any link."""
        return cls(LocalWorkerPool(size, threads), threads, Links(link), max_retries=0)

    @property
    def can_fail(self) -> bool:
        """Whether a job may have to go back to a commit, or move to other workers."""
        return self.max_retries > 0 or not isinstance(self.seats, LocalWorkerPool)

    @property
    def workers(self) -> ActorGroup:
        workers: Any = self._workers
        return (
            replace(workers, announce=self.announce)
            if hasattr(workers, "announce")
            else self._workers
        )

    def wait_for_workers(self) -> None:
        """Number the workers that there are now."""
        self._workers, self.places = self.seats.wait_for_workers()

    def refill(self) -> None:
        self.seats.wait_for_replacements()
        self.wait_for_workers()

    def mend(self) -> None:
        """Replace the workers that have been lost while there was no job."""
        with self.turn(None):
            for rank in self.seats.find_lost([]):
                self.seats.remove(rank)
            self.refill()

    @contextlib.contextmanager
    def turn(self, name: str | None) -> Iterator[None]:
        """Have the workers to oneself. Afterwards they let go of what they held under `name`."""
        if not self._turn.acquire(timeout=STEP_DEADLINE_S):
            raise ClusterError("the cluster is still busy with another job")
        try:
            if name is not None:
                self.refill()
            yield
        finally:
            if name is not None:
                self._post("let_go", name)
            self._turn.release()

    @contextlib.contextmanager
    def job(self, name: str | None = None, after: int = 0) -> Iterator["JobCalls"]:
        """Link the workers under a new secret, and a generation later than `after` and any before.

        A worker keeps its data from the last job of this `name`, if it has the same share in it.
        """
        with self.turn(None):
            self._generation = generation = max(self._generation, after) + 1
            kind, timeout_s, tls_dir = self._links.kind, self._links.timeout_s, self._links.tls_dir
            wiring = Topology(
                self.places, kind, secrets.token_bytes(32), timeout_s, tls_dir=tls_dir
            )
            begins = {rank: (generation, rank, wiring, name) for rank in range(len(self.places))}
            try:
                addresses = self.workers.call("begin_job", begins)
                calls = JobCalls(self.workers, generation)
                calls.all("connect", addresses)
                yield calls
            finally:
                self._post("end_job", generation)

    def _post(self, method: str, argument: Any) -> None:
        with contextlib.suppress(ClusterError):
            self.workers.post(method, dict.fromkeys(range(len(self.places)), (argument,)))


class JobCalls:
    """Calls the methods of `actors.job.Job` on every rank."""

    def __init__(self, workers: ActorGroup, generation: int) -> None:
        self._workers, self.generation = workers, generation
        self.size = len(workers)

    def each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        by_rank = {rank: (self.generation, method, *own) for rank, own in enumerate(arguments)}
        return self._workers.call("work", by_rank)

    def all(self, method: str, *arguments: Any) -> list[Any]:
        return self.each(method, [arguments] * self.size)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """A `Mapper` that gives each rank an even run of the items."""
        if not items:
            return []
        cuts = [len(items) * rank // self.size for rank in range(self.size + 1)]
        shares = [(function, items[start:stop]) for start, stop in itertools.pairwise(cuts)]
        return list(itertools.chain.from_iterable(self.each("map", shares)))
