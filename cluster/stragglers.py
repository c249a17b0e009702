"""Detecting and reporting a straggler: a worker that the others keep waiting for."""

from collections.abc import Sequence

import numpy as np

from ..actors.mesh import WorkerAddress
from ..core.events import EventLogger
from ..core.steps import Commit

#: Workers are compared over spans of this length, and one must be slowest in two in a row.
_SPAN_S = 5.0
_SLOW = 1.5
#: A worker with less than this share of the slowest one's work has nothing to do.
_IDLE = 0.05


class StragglerWatch:
    """Compares the time that one attempt's workers spend on their own work."""

    def __init__(self, addresses: Sequence[WorkerAddress], logger: EventLogger) -> None:
        self._addresses, self._logger = addresses, logger
        self._seconds = np.zeros((len(addresses), 2))
        self._suspect, self._named = -1, set[int]()

    def note(self, commits: Sequence[Commit]) -> None:
        self._seconds += [commit.seconds for commit in commits]
        if self._seconds.max() < _SPAN_S:
            return
        busy, self._seconds[:] = self._seconds[:, 0] - self._seconds[:, 1], 0
        rank = int(busy.argmax())
        others = [s for other, s in enumerate(busy) if other != rank and s > _IDLE * busy[rank]]
        ratio = float(busy[rank] / np.median(others)) if others else 1.0
        if ratio >= _SLOW and rank == self._suspect and rank not in self._named:
            self._named.add(rank)
            host, pid = self._addresses[rank].host, self._addresses[rank].pid
            self._logger.event("worker_slow", rank=rank, host=host, pid=pid, ratio=ratio)
            self._logger.say(
                f"Worker {rank} (pid {pid} on {host}) takes {ratio:.1f} times as long as the "
                "others, which wait for it."
            )
        self._suspect = rank if ratio >= _SLOW else -1
