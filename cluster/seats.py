"""Where a crew's workers come from. Each has a seat, which a replacement takes over."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol

from ..accumulators.sharded import Callees
from ..actors.calls import LocalCallees
from ..actors.mesh import Place
from ..actors.worker import Worker


class Seats(Protocol):
    """A rank is a position among the seats that were filled at the last `muster`."""

    def muster(self) -> tuple[Callees, Sequence[Place]]:
        """Take in the replacements that are ready, and return all the workers."""

    def has_newcomers(self) -> bool:
        """Whether a replacement is ready."""

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        """Call on every rank but these, and return why each that does not answer is lost."""

    def vacate(self, rank: int, *, avoid_node: bool = False) -> None:
        """End a worker, and ask for another."""

    def wait_for_replacements(self) -> None:
        """Wait while some may be on their way. Raises `ClusterError` if too few workers remain."""


class LocalSeats:
    """Workers that are objects in this process."""

    def __init__(self, size: int, threads: int) -> None:
        self._threads = threads
        self.workers = [Worker(threads) for _ in range(size)]

    def muster(self) -> tuple[Callees, Sequence[Place]]:
        place = Place("127.0.0.1", "local", os.getpid())
        return LocalCallees(list(self.workers)), [place] * len(self.workers)

    def has_newcomers(self) -> bool:
        return False

    def find_lost(self, known: Sequence[int]) -> Mapping[int, str]:
        return {}

    def vacate(self, rank: int, *, avoid_node: bool = False) -> None:
        self.workers[rank] = Worker(self._threads)

    def wait_for_replacements(self) -> None:
        pass
