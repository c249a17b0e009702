"""The nodes through which a part of a graph meets the other parts, and whoever runs it."""

from typing import Protocol

from ...core.cpu.jit import Array
from ...core.group import Group
from ..ir.op import Op


class Port(Protocol):
    def send(self, part: int, number: int, array: Array) -> None:
        """The array may change once this returns."""

    def receive(self, part: int, number: int) -> Array: ...


class GroupPort:
    """Part `i` is on rank `first_rank + i`. Each pass has a stamp, or a first tag, of its own."""

    def __init__(self, group: Group, stamp: int = 0, first_rank: int = 0) -> None:
        self._group, self._first_rank = group, first_rank
        self.stamp, self.first_tag = stamp, 0

    def send(self, part: int, number: int, array: Array) -> None:
        self._group.send(self._first_rank + part, self.stamp, array, self.first_tag + number)

    def receive(self, part: int, number: int) -> Array:
        return self._group.receive(self._first_rank + part, self.stamp, self.first_tag + number)


class Signal(Op):
    """It is not registered: only the compiler makes one, and only a `Program` runs it."""

    stateful = True


class Send(Signal):
    name = "send"
    part: int
    number: int


class Receive(Signal):
    name = "receive"
    part: int
    number: int
    inputs = ()


class Mark(Signal):
    """Completes the writes of these names, which are its inputs, and then says so."""

    name = "mark"
    names: tuple[str, ...]
    number: int

    def input_names(self, count: int) -> tuple[str, ...]:
        return self.names
