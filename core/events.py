"""`EventLogger`: how a running job reports to its user."""

from typing import Any, Protocol


class EventLogger(Protocol):
    """Takes the events, the notices and the warnings of a job."""

    def event(self, name: str, **fields: Any) -> None:
        """Record an event in the job's log."""

    def say(self, message: str) -> None:
        """Tell the user of a choice that was made for them."""

    def warn(self, message: str) -> None:
        """Warn that input was handled in a way that the user might not expect."""
