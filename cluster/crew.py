"""A set of workers as the driver sees it, wherever they run."""

import contextlib
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..accumulators.sharded import Callees
from ..actors.calls import LocalCallees
from ..actors.mesh import Place, Wiring
from ..actors.worker import Worker
from ..core.errors import ClusterError
from ..core.threads import STEP_DEADLINE_S


class Crew:
    def __init__(
        self, workers: Callees, places: Sequence[Place], threads: int, link: str, timeout_s: float
    ) -> None:
        self.workers, self.places, self.threads = workers, places, threads
        self._link, self._timeout_s = link, timeout_s
        self._generations = itertools.count(1)
        self._turn = threading.Lock()

    @classmethod
    def in_process(cls, size: int = 1, threads: int = 1, link: str = "in_process") -> "Crew":
        """Return workers that are objects in this process. They can use any link."""
        workers = LocalCallees([Worker(rank, threads) for rank in range(size)])
        return cls(workers, [Place("127.0.0.1", "local", os.getpid())] * size, threads, link, 30.0)

    @contextlib.contextmanager
    def job(self) -> Iterator["JobCalls"]:
        """Link the workers under a new generation and a new secret. Jobs take turns."""
        if not self._turn.acquire(timeout=STEP_DEADLINE_S):
            raise ClusterError("the cluster is still busy with another job")
        generation, ranks = next(self._generations), range(len(self.places))
        wiring = Wiring(self.places, self._link, secrets.token_bytes(32), self._timeout_s)
        try:
            addresses = self.workers.call("begin_job", dict.fromkeys(ranks, (generation, wiring)))
            calls = JobCalls(self.workers, generation)
            calls.all("connect", addresses)
            yield calls
        finally:
            self._turn.release()
            with contextlib.suppress(ClusterError):
                self.workers.post("end_job", dict.fromkeys(ranks, (generation,)))


class JobCalls:
    """Calls the methods of `actors.job.Job` on every rank."""

    def __init__(self, workers: Callees, generation: int) -> None:
        self._workers, self._generation = workers, generation
        self.size = len(workers)

    def each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        by_rank = {rank: (self._generation, method, *own) for rank, own in enumerate(arguments)}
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
