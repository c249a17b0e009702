"""A job as a series of attempts, and what to do about a lost worker or a broken link."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from ..actors.mesh import WorkerAddress
from ..core.errors import ClusterError, LinkError, WorkerLostError
from .events import EventLogger
from .worker_group import JobCalls, WorkerGroup

_Result = TypeVar("_Result")


class Recovery:
    """Counts the failures since the last commit, and gives up after `crew.max_retries`."""

    def __init__(
        self, crew: WorkerGroup, report: EventLogger, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._crew, self._report, self._clock = crew, report, clock
        self._failures, self._has_linked = 0, False
        #: The ranks at the ends of broken links. One that is cut off is named most often.
        self._accused: Counter[int] = Counter()
        self._announced: list[WorkerAddress] = []
        self._failed_at: float | None = None
        #: How many times the job has gone on after a failure.
        self.count = 0

    def run_with_retries(
        self, attempt: Callable[[JobCalls], _Result | None], after: Callable[[], int] = lambda: 0
    ) -> _Result:
        """Call `attempt` on newly linked workers, under a generation later than `after()`.

        It is called again if it loses a worker or a link, or returns None to ask for new workers.
        """
        name = secrets.token_hex(8)
        with self._crew.turn(name):
            while True:
                try:
                    self._announce_workers()
                    with self._crew.job(name, after()) as job:
                        self._has_linked = True
                        result = attempt(job)
                    self._crew.wait_for_workers()
                    if result is not None:
                        return result
                except (WorkerLostError, LinkError) as error:
                    self._failed_at = self._failed_at or self._clock()
                    self._mend(error)

    def note_start(self, step: int) -> None:
        """The workers are ready to go on from this step."""
        if self._failed_at is not None:
            seconds, self._failed_at = self._clock() - self._failed_at, None
            self.count += 1
            workers = len(self._crew.places)
            self._report.event("recovered", step=step, workers=workers, seconds=seconds)

    def note_progress(self) -> None:
        self._failures = 0
        self._accused.clear()

    def _announce_workers(self) -> None:
        places = list(self._crew.places)
        for rank, place in enumerate(places):
            if self._announced[rank : rank + 1] != [place]:
                self._report.event("worker_started", rank=rank, host=place.host, pid=place.pid)
        if self._announced and len(places) != len(self._announced):
            self._report.say(f"Going on with {len(places)} worker(s). The result will be the same.")
        self._announced = places

    def _mend(self, error: WorkerLostError | LinkError) -> None:
        """Leave the crew ready for a new generation, or raise."""
        seats = self._crew.seats
        is_named = isinstance(error, WorkerLostError) and error.rank is not None
        lost = {getattr(error, "rank", 0): str(error)} if is_named else {}
        lost |= seats.find_lost(list(lost))
        for rank, reason in lost.items():
            self._report.event("worker_lost", rank=rank, reason=reason)
            seats.remove(rank)
        if not lost and not self._has_linked:  # The nodes have never reached each other.
            raise error
        self._failures += 1
        if self._failures > self._crew.max_retries:
            if self._failures > 1:
                error.args = (f"{error}; that is {self._failures} failures with no progress",)
            raise error
        self._report.say(
            f"Going back to the last commit, since {next(iter(lost.values()), error)}."
        )
        if lost:
            self._accused.clear()
        elif isinstance(error, LinkError):
            self._blame_link(error)
        try:
            self._crew.refill()
        except ClusterError as shortage:
            raise ClusterError(f"{error}; {shortage}") from error

    def _blame_link(self, error: LinkError) -> None:
        """A link gets a second chance. Then the worker that is most to blame moves elsewhere."""
        self._report.event("link_lost", reason=str(error))
        is_repeated = bool(self._accused)
        self._accused.update(error.ranks)
        if is_repeated:
            rank = max(self._accused, key=lambda rank: (self._accused[rank], rank))
            self._report.event("worker_lost", rank=rank, reason=str(error))
            self._crew.seats.remove(rank, avoid_node=True)
            self._accused.clear()
