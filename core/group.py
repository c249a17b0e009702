"""The `Group` protocol: how one rank sends arrays to the others."""

from collections.abc import Sequence
from typing import Protocol

from .cpu.jit import Array

#: How far a rank may run ahead of a peer before its sends wait.
QUEUE_MESSAGES = 64


class Group(Protocol):
    """One rank's links to the other ranks of a job, like PyTorch's `ProcessGroup`.

    Every message carries a stamp. A receive drops messages with an older stamp than it asks for,
    and queues those that came early. Received arrays are read-only, and valid while referenced.

    One thread uses it at a time. Every call has a deadline, and raises `LinkError` if that passes
    or a peer is gone. `accumulators.exchange` builds the collectives on it.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def is_networked(self) -> bool:
        """Whether some of its links are those for between hosts. It is the same on every rank."""

    def allocate(self, size: int, dtype: str) -> Array:
        """Return zeros that peers on this host can read in place, if they are lent."""

    def send(
        self, peer: int, stamp: int, array: Array, tag: int = 0, *, lend: bool = False
    ) -> None:
        """Send without waiting for the peer to receive, unless its queue is full.

        Tags of 0 or more tell apart the messages of one stamp. The array may be changed once this
        returns, unless `lend` is set: then it is not copied, and the peer must be done with it.
        """

    def receive(self, peer: int, stamp: int, tag: int = 0) -> Array:
        """Wait for the peer's message with this stamp and tag."""

    def all_to_all(self, stamp: int, parts: Sequence[Array], *, lend: bool = False) -> list[Array]:
        """Send `parts[r]` to rank `r`, and return what each rank sent here. Shapes may differ.

        All ranks call it with the same new stamp. This rank's entry is `parts[rank]` itself.
        """
