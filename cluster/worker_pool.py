"""`WorkerPool`: where workers come from, and the pool of those in this process."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol

from ..actors.calls import LocalActorGroup
from ..actors.mesh import WorkerAddress
from ..actors.table_store import TableStore
from ..actors.worker import Worker
from ..core.remote import ActorGroup


class WorkerPool(Protocol):
    """Starts, replaces and removes workers. Ranks change only in `assign_ranks`."""

    def assign_ranks(self) -> tuple[ActorGroup[Worker], Sequence[WorkerAddress]]:
        """Take in the replacements that are ready, and return all the workers in rank order."""

    def has_replacement(self) -> bool:
        """Whether a replacement is ready."""

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        """Ping every rank but these, and return why each that does not answer is lost."""

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        """End a worker, and ask for another."""

    def wait_for_replacements(self) -> None:
        """Wait while some may be on their way. Raises `ClusterError` if too few workers remain."""


class LocalWorkerPool:
    """Workers that are objects in this process."""

    def __init__(self, size: int, threads: int, tables: TableStore | None = None) -> None:
        self._threads = threads
        self.workers = [Worker(threads, tables=tables) for _ in range(size)]

    def assign_ranks(self) -> tuple[ActorGroup[Worker], Sequence[WorkerAddress]]:
        address = WorkerAddress("127.0.0.1", "local", os.getpid())
        return LocalActorGroup(list(self.workers)), [address] * len(self.workers)

    def has_replacement(self) -> bool:
        return False

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        return {}

    def remove(self, rank: int, *, avoid_node: bool = False) -> None:
        self.workers[rank] = Worker(self._threads)

    def wait_for_replacements(self) -> None:
        pass
