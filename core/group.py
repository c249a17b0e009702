"""The `Group` protocol: all that a model family knows of the other workers."""

from collections.abc import Sequence
from typing import Protocol

from .cpu.jit import Array

#: How far a rank may run ahead of a peer before its sends wait.
QUEUE_MESSAGES = 64


class Group(Protocol):
    """One rank's view of the ranks of a job. One thread uses it at a time.

    Every message carries a stamp. A receive drops messages with an older stamp than its own, and
    holds those that came early. Arrays that were received are read-only and stay valid for as long
    as they are referenced. A sender may change its array as soon as the call has returned.

    All ranks call the same collectives in the same order, each time with a new, greater stamp.
    Every call has a deadline, and raises `LinkError` if it passes or a peer is gone.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allocate(self, size: int, dtype: str) -> Array:
        """Return zeros that peers on this host can read in place, if they are lent."""

    def send(
        self, peer: int, stamp: int, array: Array, tag: int = 0, *, lend: bool = False
    ) -> None:
        """Send without waiting for the peer to receive, unless its queue is full.

        Tags of 0 or more tell apart the messages of one stamp. Negative ones are reserved. An array
        that is lent may not be copied, so it must stay as it is until the peer is done with it.
        """

    def receive(self, peer: int, stamp: int, tag: int = 0) -> Array:
        """Wait for the peer's message with this stamp and tag."""

    def all_to_all(self, stamp: int, parts: Sequence[Array], *, lend: bool = False) -> list[Array]:
        """Send `parts[r]` to rank `r`, and return what each rank sent here. Shapes may differ.

        This rank's own entry is `parts[rank]` itself.
        """

    def all_gather(self, stamp: int, array: Array) -> list[Array]:
        """Return every rank's array, in rank order. Shapes may differ."""

    def broadcast(self, stamp: int, array: Array, root: int = 0) -> Array:
        """Return the array of rank `root`."""

    def reduce_scatter(self, stamp: int, parts: Sequence[Array]) -> Array:
        """Return the sum of every rank's `parts[rank]`, added in rank order."""

    def all_reduce(self, stamp: int, array: Array, out: Array | None = None) -> Array:
        """Return the sum of every rank's array, added in rank order. `out` may be `array`."""

    def barrier(self, stamp: int) -> None:
        """Return once every rank has called this."""
