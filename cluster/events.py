"""What the driver tells the outside while a job runs."""

from typing import Any, Protocol


class EventLogger(Protocol):
    def event(self, name: str, **fields: Any) -> None:
        """Something happened that belongs in the job's log."""

    def say(self, message: str) -> None:
        """A choice was made for the user."""

    def warn(self, message: str) -> None:
        """Input was handled in a way that the user might not expect."""
