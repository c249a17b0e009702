"""The stamp rules, which every accumulator shares."""

import uuid
from collections.abc import Hashable, Iterable
from numbers import Integral

from ..core.errors import SettingError, StampError
from ..core.stamps import check_stamp


def name_sender(sender: Hashable | None) -> str | None:
    """Return a sender as text that is the same in every process, so it can be saved."""
    return None if sender is None else str(sender) if type(sender) is int else _spell(sender)


def _spell(sender: object) -> str:
    if isinstance(sender, tuple):
        return f"({','.join(map(_spell, sender))})"
    if isinstance(sender, Integral):
        return str(int(sender))
    if isinstance(sender, str):
        return repr(str(sender))
    if isinstance(sender, bytes | uuid.UUID):
        return repr(sender)
    raise SettingError(
        f"a sender must be an integer, a string, bytes, a UUID or a tuple of those, not {sender!r}"
    )


class Gate:
    """Decides which contributions count in the current round. Its owner holds the lock."""

    def __init__(self, stamp: int, num_updates: int = 0, senders: Iterable[str] = ()) -> None:
        self.stamp = check_stamp(stamp)
        self.num_updates = num_updates
        self.senders = set(senders)

    def admits(self, stamp: int, sender: str | None) -> bool:
        """Whether the stamp is the current one, and the sender has not been counted under it."""
        return check_stamp(stamp) == self.stamp and sender not in self.senders

    def count(self, sender: str | None) -> None:
        self.num_updates += 1
        if sender is not None:
            self.senders.add(sender)

    def following(self, stamp: int, next_stamp: int) -> "Gate":
        """Check the stamps of a flush, and return the gate of the round after it."""
        if check_stamp(stamp) != self.stamp:
            raise StampError(f"cannot flush stamp {stamp}: the accumulator's is {self.stamp}")
        if check_stamp(next_stamp, "next_stamp") == stamp:
            raise StampError(
                f"next_stamp must differ from stamp {stamp}, or late adds would count in the "
                "next round"
            )
        return Gate(next_stamp)
