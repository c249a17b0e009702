"""Where a crew's workers come from. Each has a seat, which a replacement takes over."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol

from ..accumulators.sharded import ActorGroup
from ..actors.calls import LocalActorGroup
from ..actors.mesh import WorkerAddress
from ..actors.worker import Worker


class WorkerPool(Protocol):
    """A rank is a position among the seats that were filled at the last `wait_for_workers`."""

    def wait_for_workers(self) -> tuple[ActorGroup, Sequence[WorkerAddress]]:
        """Take in the replacements that are ready, and return all the workers."""

    def has_newcomers(self) -> bool:
        """Whether a replacement is ready."""

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        """Call on every rank but these, and return why each that does not answer is lost."""

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        """End a worker, and ask for another."""

    def wait_for_replacements(self) -> None:
        """Wait while some may be on their way. Raises `ClusterError` if too few workers remain."""


class LocalWorkerPool:
    """Workers that are objects in this process."""

    def __init__(self, size: int, threads: int) -> None:
        self._threads = threads
        self.workers = [Worker(threads) for _ in range(size)]

    def wait_for_workers(self) -> tuple[ActorGroup, Sequence[WorkerAddress]]:
        place = WorkerAddress("127.0.0.1", "local", os.getpid())
        return LocalActorGroup(list(self.workers)), [place] * len(self.workers)

    def has_newcomers(self) -> bool:
        return False

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        return {}

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        self.workers[rank] = Worker(self._threads)

    def wait_for_replacements(self) -> None:
        pass
