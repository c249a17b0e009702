"""The ops by which one part of a graph talks to other parts, and to whoever runs it."""

from typing import Protocol

from ...core.cpu.jit import Array
from ...core.group import Group
from ..ir.op import BaseOp


class Transport(Protocol):
    """Carries arrays between the parts of a graph. Each transfer has a number."""

    def send(self, part: int, number: int, array: Array) -> None:
        """Send an array to a part. It may change once this returns."""

    def receive(self, part: int, number: int) -> Array: ...


class GroupTransport:
    """A `Transport` over a group of workers, in which part `i` is on rank `first_rank + i`.

    Each pass has a stamp, or a first tag, of its own.
    """

    def __init__(self, group: Group, stamp: int = 0, first_rank: int = 0) -> None:
        self._group, self._first_rank = group, first_rank
        self.stamp, self.first_tag = stamp, 0

    def send(self, part: int, number: int, array: Array) -> None:
        self._group.send(self._first_rank + part, self.stamp, array, self.first_tag + number)

    def receive(self, part: int, number: int) -> Array:
        return self._group.receive(self._first_rank + part, self.stamp, self.first_tag + number)


class CommunicationOp(BaseOp):
    """The base of `Send`, `Receive` and `Notify`. Only the compiler makes them."""

    stateful = True


class Send(CommunicationOp):
    name = "send"
    part: int
    number: int


class Receive(CommunicationOp):
    name = "receive"
    part: int
    number: int
    inputs = ()


class Notify(CommunicationOp):
    """Writes its inputs to the arrays of these names, and then calls `Program.on_notify`."""

    name = "notify"
    names: tuple[str, ...]
    number: int

    def input_names(self, count: int) -> tuple[str, ...]:
        return self.names
