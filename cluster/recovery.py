"""Deciding what to do about a lost worker or a broken link."""

from collections import Counter

from ..core.errors import ClusterError, LinkError, WorkerLostError
from .crew import Crew
from .report import Report


class Recovery:
    """Counts the failures since the last commit, and gives up after `crew.max_retries`."""

    def __init__(self, crew: Crew, report: Report) -> None:
        self._crew, self._report = crew, report
        self._failures = 0
        #: The ranks at the ends of broken links. One that is cut off is named most often.
        self._accused: Counter[int] = Counter()
        self.has_linked = False

    def note_progress(self) -> None:
        self._failures = 0
        self._accused.clear()

    def mend(self, error: WorkerLostError | LinkError) -> None:
        """Leave the crew ready for a new generation, or raise."""
        seats = self._crew.seats
        is_named = isinstance(error, WorkerLostError) and error.rank is not None
        lost = {getattr(error, "rank", 0): str(error)} if is_named else {}
        lost |= seats.find_lost(list(lost))
        for rank, reason in lost.items():
            self._report.event("worker_lost", rank=rank, reason=reason)
            seats.vacate(rank)
        if not lost and not self.has_linked:  # The nodes have never reached each other.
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
            self._crew.seats.vacate(rank, avoid_node=True)
            self._accused.clear()
