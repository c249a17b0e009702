"""The rules by which every accumulator accepts an add or a flush."""

import uuid
from collections.abc import Hashable, Iterable
from numbers import Integral

from ..core.errors import SettingError, StampError
from ..core.stamps import check_stamp


def encode_sender(sender: Hashable | None) -> str | None:
    """Return a sender as text that is the same in every process, so that it can be saved."""
    return None if sender is None else _encode(sender)


def _encode(sender: object) -> str:
    if isinstance(sender, tuple):
        return f"({','.join(map(_encode, sender))})"
    if isinstance(sender, Integral):
        return str(int(sender))
    if isinstance(sender, str):
        return repr(str(sender))
    if isinstance(sender, bytes | uuid.UUID):
        return repr(sender)
    raise SettingError(
        f"a sender must be an integer, a string, bytes, a UUID or a tuple of those, not {sender!r}"
    )


class StampState:
    """An accumulator's stamp, and the adds counted under it. The caller holds the lock."""

    def __init__(self, stamp: int, num_updates: int = 0, senders: Iterable[str] = ()) -> None:
        self.stamp = check_stamp(stamp)
        self.num_updates = num_updates
        self.senders = set(senders)

    def accepts(self, stamp: int, sender: str | None) -> bool:
        """Whether the stamp is the current one, and the sender has not been counted under it."""
        return check_stamp(stamp) == self.stamp and sender not in self.senders

    def record(self, sender: str | None) -> None:
        self.num_updates += 1
        if sender is not None:
            self.senders.add(sender)

    def next_round(self, stamp: int, next_stamp: int) -> "StampState":
        """Check the stamps of a flush, and return the state that follows it."""
        if check_stamp(stamp) != self.stamp:
            raise StampError(f"cannot flush stamp {stamp}: the accumulator's is {self.stamp}")
        if check_stamp(next_stamp, "next_stamp") == stamp:
            raise StampError(
                f"next_stamp must differ from stamp {stamp}, or late adds would count in the "
                "next round"
            )
        return StampState(next_stamp)
