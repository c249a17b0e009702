"""A job as a series of attempts, and what to do about a lost worker or a broken link."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..actors.mesh import WorkerAddress
from ..core.errors import ClusterError, LinkError, WorkerLostError
from ..core.events import EventLogger
from .worker_group import JobProxy, WorkerGroup

_Result = TypeVar("_Result")

#: A shorter job would lose more to the start of spare workers than it could gain.
_SPARES_AFTER_S = 10.0


class Recovery:
    """Counts the failures since the last commit, and gives up after `workers.max_retries`."""

    def __init__(self, workers: WorkerGroup, logger: EventLogger) -> None:
        self._workers, self._logger = workers, logger
        self._failures, self._has_linked = 0, False
        #: The ranks at the ends of broken links. One that is cut off is named most often.
        self._suspects: Counter[int] = Counter()
        self._announced: list[WorkerAddress] = []
        self._failed_at: float | None = None
        self._spares_at = time.monotonic() + _SPARES_AFTER_S
        #: How many times the job has gone on after a failure.
        self.count = 0

    def run_with_retries(
        self, attempt: Callable[[JobProxy], _Result | None], after: Callable[[], int] = lambda: 0
    ) -> _Result:
        """Call `attempt` on newly linked workers, under a generation later than `after()`.

        It is called again if it loses a worker or a link, or returns None to ask for new workers.
        """
        with self._workers.reserve() as name:
            while True:
                try:
                    with self.link(name, after()) as job:
                        result = attempt(job)
                    if result is None:
                        self._leave_drained_nodes()
                    self._workers.assign_ranks()
                    if result is not None:
                        return result
                except (WorkerLostError, LinkError) as error:
                    self.recover(error)

    @contextlib.contextmanager
    def link(self, name: str, after: int) -> Iterator[JobProxy]:
        """Link the workers for one attempt."""
        self._announce_workers()
        with self._workers.job(name, after) as job:
            self._has_linked = True
            yield job

    def note_start(self, step: int) -> None:
        """Record that the workers are ready to go on from this step."""
        if self._failed_at is not None:
            seconds, self._failed_at = time.monotonic() - self._failed_at, None
            self.count += 1
            n_workers = len(self._workers.addresses)
            self._logger.event("recovered", step=step, workers=n_workers, seconds=seconds)

    def note_progress(self) -> None:
        self._failures = 0
        self._suspects.clear()
        if self._workers.keeps_spares and time.monotonic() > self._spares_at:
            self._workers.pool.start_spares()

    def _leave_drained_nodes(self) -> None:
        leaving = self._workers.pool.find_leaving()
        for rank, reason in leaving.items():
            self._logger.event("worker_left", rank=rank, reason=reason)
            self._logger.say(f"Moving on from the last commit, since {reason}.")
            self._workers.pool.remove(rank, avoid_node=True)
        if leaving:
            self._workers.wait_for_workers()

    def _announce_workers(self) -> None:
        addresses = list(self._workers.addresses)
        for rank, address in enumerate(addresses):
            if self._announced[rank : rank + 1] != [address]:
                self._logger.event("worker_started", rank=rank, host=address.host, pid=address.pid)
        if self._announced and len(addresses) != len(self._announced):
            self._logger.say(
                f"Going on with {len(addresses)} worker(s). The result will be the same."
            )
        self._announced = addresses

    def recover(self, error: WorkerLostError | LinkError) -> None:
        """Leave the workers ready for a new generation, or raise."""
        pool, self._failed_at = self._workers.pool, self._failed_at or time.monotonic()
        named = error.rank if isinstance(error, WorkerLostError) else None
        lost = {} if named is None else {named: str(error)}
        lost |= pool.find_lost(list(lost))
        for rank, reason in lost.items():
            self._logger.event("worker_lost", rank=rank, reason=reason)
            pool.remove(rank)
        if not lost and not self._has_linked:  # The nodes have never reached each other.
            raise error
        self._failures += 1
        if self._failures > self._workers.max_retries:
            if self._failures > 1:
                error.args = (f"{error}; that is {self._failures} failures with no progress",)
            raise error
        self._logger.say(
            f"Going back to the last commit, since {next(iter(lost.values()), error)}."
        )
        if lost:
            self._suspects.clear()
        elif isinstance(error, LinkError):
            self._blame_link(error)
        try:
            self._workers.wait_for_workers()
        except ClusterError as shortage:
            raise ClusterError(f"{error}; {shortage}") from error

    def _blame_link(self, error: LinkError) -> None:
        """Record a broken link. From the second on, move the worker that is named most often."""
        self._logger.event("link_lost", reason=str(error))
        is_repeated = bool(self._suspects)
        self._suspects.update(error.ranks)
        if is_repeated:
            rank = max(self._suspects, key=lambda rank: (self._suspects[rank], rank))
            self._logger.event("worker_lost", rank=rank, reason=str(error))
            self._workers.pool.remove(rank, avoid_node=True)
            self._suspects.clear()
