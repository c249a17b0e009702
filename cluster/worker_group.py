"""The workers as the driver sees them, wherever they run, and its calls to a job on them."""

import contextlib
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, TypeVarTuple

from ..actors.calls import LocalActorGroup, holding
from ..actors.job import Job
from ..actors.mesh import Topology, WorkerAddress
from ..actors.table_store import TableStore
from ..actors.worker import Worker
from ..core.errors import ClusterError
from ..core.remote import ActorGroup
from ..core.steps import Commit
from ..tables.shards.shard import ShardCache

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class WorkerPool:
    """Starts, replaces and removes workers. Ranks change only in `assign_ranks`.

    The defaults are those of a pool that never loses a worker.
    """

    #: Whether any worker is meant to have one.
    has_gpus = False

    def assign_ranks(self) -> tuple[ActorGroup[Worker], Sequence[WorkerAddress]]:
        """Take in the replacements that are ready, and return all the workers in rank order."""
        raise NotImplementedError

    def has_replacement(self) -> bool:
        """Whether a replacement is ready."""
        return False

    def is_draining(self) -> bool:
        """Whether a worker's node is being drained. It is cheap, and may be a moment late."""
        return False

    def find_leaving(self) -> Mapping[int, str]:
        """Return the ranks whose nodes are about to go, each with the reason."""
        return {}

    def record(self, commits: Sequence[Commit], start: int, n_steps: int) -> None:
        """Publish the progress of a window that began at `start`, in a job of `n_steps`."""

    def start_spares(self) -> None:
        """Start workers ahead, where there are none yet, to take the place of lost ones."""

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        """Ping every rank but these, and return why each that does not answer is lost."""
        return {}

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        """End a worker, and ask for another."""

    def wait_for_replacements(self) -> None:
        """Wait while some may be on their way. Raises `ClusterError` if too few workers remain."""


class LocalWorkerPool(WorkerPool):
    """Workers that are objects in this process. A sole one can be given its `tables`."""

    def __init__(
        self, size: int, threads: int, tables: TableStore | None = None, device: str = "cpu"
    ) -> None:
        self.workers = [Worker(threads, tables=tables, device=device) for _ in range(size)]
        self.has_gpus = device != "cpu"

    def assign_ranks(self) -> tuple[ActorGroup[Worker], Sequence[WorkerAddress]]:
        address = WorkerAddress("127.0.0.1", "local", os.getpid())
        return LocalActorGroup(self.workers), [address] * len(self.workers)


@dataclass(eq=False)
class WorkerGroup:
    """The live workers of a pool, numbered by rank. It links them for one job at a time."""

    pool: WorkerPool
    threads: int
    link: str = "in_process"
    timeout_s: float = 30.0
    max_retries: int = 0
    tls: bool = True
    tls_dir: str | None = None
    ports: tuple[int, int] | None = None
    keeps_spares: bool = False

    def __post_init__(self) -> None:
        self._generation = 0
        self._lock = threading.RLock()
        #: Takes the notices of the workers' processes.
        self.announce: Callable[[str], None] | None = None
        #: Set when the pool is closed. Its actors may then belong to a Ray that is gone.
        self.is_closed = False
        self.assign_ranks()

    @property
    def can_fail(self) -> bool:
        """Whether a job may have to go back to a commit, or move to other workers."""
        return self.max_retries > 0 or not isinstance(self.pool, LocalWorkerPool)

    def assign_ranks(self) -> None:
        """Number the workers that are alive now."""
        self.actors, self.addresses = self.pool.assign_ranks()

    def wait_for_workers(self) -> None:
        """Wait for the replacements that may be on their way, and number the workers."""
        self.pool.wait_for_replacements()
        self.assign_ranks()

    def replace_lost(self) -> None:
        """Replace the workers that have been lost while there was no job."""
        with self._locked():
            for rank in self.pool.find_lost([]):
                self.pool.remove(rank)
            self.wait_for_workers()

    def release_dataset(self, dataset: str) -> None:
        self._post_all(Worker.release_dataset, dataset)

    @contextlib.contextmanager
    def reserve(self) -> Iterator[str]:
        """Lock the workers for one job, and yield its name. On exit, they free that job's data."""
        name = secrets.token_hex(8)
        with self._locked():
            try:
                self.wait_for_workers()
                yield name
            finally:
                self._post_all(Worker.release_job, name)

    @contextlib.contextmanager
    def job(self, name: str | None = None, after: int = 0) -> Iterator["JobProxy"]:
        """Link the workers under a new secret, and a generation later than `after` and any before.

        A worker keeps its state from the last attempt of this `name`, if it has the same rank.
        """
        with self._locked():
            self._generation = generation = max(self._generation, after) + 1
            addresses, secret = self.addresses, secrets.token_bytes(32)
            topology = Topology(addresses, self.link, secret, self.timeout_s)
            topology = replace(topology, tls=self.tls, tls_dir=self.tls_dir, ports=self.ports)
            actors = self.actors.announcing(self.announce)
            arguments = {rank: (generation, rank, topology, name) for rank in range(len(actors))}
            try:
                ports = actors.call(Worker.begin_job, arguments)
                job = JobProxy(self, actors, generation)
                job.call_all(Job.connect, ports)
                yield job
            finally:
                self._post_all(Worker.end_job, generation)

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return holding(self._lock, "the cluster is still busy with another job")

    def _post_all(self, method: Callable[[Worker, _Item], None], argument: _Item) -> None:
        with contextlib.suppress(ClusterError):
            ranks = range(0 if self.is_closed else len(self.actors))
            self.actors.post(method, dict.fromkeys(ranks, (argument,)))


class JobProxy(ActorGroup[Job]):
    """Calls the `Job` of one generation on its ranks."""

    def __init__(self, workers: WorkerGroup, actors: ActorGroup[Worker], generation: int) -> None:
        self.workers, self._actors, self.generation = workers, actors, generation

    def __len__(self) -> int:
        return len(self._actors)

    def split(self, items: Sequence[_Item]) -> list[Sequence[_Item]]:
        """Return an even run of the items for each rank."""
        cuts = [len(items) * rank // len(self) for rank in range(len(self) + 1)]
        return [items[start:stop] for start, stop in itertools.pairwise(cuts)]

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Apply a function to each item on the workers' threads. It is a `Mapper`."""
        runs = {rank: (function, run) for rank, run in enumerate(self.split(items)) if run}
        return list(itertools.chain.from_iterable(self.call(Job.map, runs)))

    def on_workers(
        self, function: Callable[[ShardCache, *_Arguments], _Result], /, *arguments: *_Arguments
    ) -> list[_Result]:
        """Call a function on each rank's data. It is an `OnWorkers`."""
        return self.call_all(Job.apply, function, arguments)

    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        calls = {rank: (self.generation, method, args) for rank, args in arguments.items()}
        return self._actors.call(Worker.call_job, calls)
