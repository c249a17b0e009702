"""What every link provides, and the bounded queues that two of them are made of."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array
from ...core.group import QUEUE_MESSAGES
from ...core.tensors import split_tensor, view_tensor
from .tls import Credentials

_HEAD = struct.Struct("<qq")


class Message(NamedTuple):
    """A stamp, a tag and a tensor's description in `head`, and its bytes in `data`."""

    head: bytes
    data: pa.Buffer
    #: Whether the data stays as it is for as long as the receiver needs it.
    is_lent: bool = False

    @classmethod
    def wrap(cls, stamp: int, tag: int, array: Array, is_lent: bool = False) -> "Message":
        description, data = split_tensor(array)
        return cls(_HEAD.pack(stamp, tag) + description, data, is_lent)

    def unwrap(self) -> tuple[int, int, Array]:
        stamp, tag = _HEAD.unpack_from(self.head)
        return stamp, tag, view_tensor(self.head[_HEAD.size :], self.data)


class Channel(Protocol):
    """Messages to and from one peer, in order.

    Both calls raise `TimeoutError` at the deadline, and `OSError` once either end has closed. A
    link that has heartbeats also raises `OSError` in place of waiting for a silent peer.
    """

    def send(self, message: Message, timeout_s: float) -> None:
        """Unless it is lent, the message's data is no longer used once this returns."""

    def receive(self, timeout_s: float) -> Message: ...

    def close(self) -> None:
        """Any thread may call this. It wakes the calls that are waiting, at both ends."""


@dataclass(frozen=True, repr=False)
class Identity:
    """Who a rank is to its peers in one job."""

    rank: int
    #: The address at which other hosts reach this one. It is Ray's, never looked up by name.
    host: str
    secret: bytes
    credentials: Credentials | None = None


class UnreachableError(ConnectionError):
    """A port could not connect to some of its peers."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__("; ".join(f"cannot reach worker {p}: {r}" for p, r in reasons.items()))
        self.reasons = dict(reasons)


class Port(Protocol):
    """Where a rank's peers reach it by one kind of link. It is bound from creation to `close`."""

    @property
    def address(self) -> Any: ...

    def connect(self, addresses: Mapping[int, Any], timeout_s: float) -> dict[int, Channel]:
        """Open a channel to each of these peers, which are all making the same call.

        Raise `UnreachableError` if any of them refuses, or has not answered in `timeout_s`.
        """

    def close(self) -> None: ...


class Mailbox:
    """A bounded queue that can be closed. What was put before that can still be taken."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._refusals: dict[str, str | None] = {"put": None, "take": None}

    def put(self, message: Message, timeout_s: float) -> None:
        with self._changed:
            if len(self._messages) >= QUEUE_MESSAGES:
                self._wait("put", lambda: len(self._messages) < QUEUE_MESSAGES, timeout_s)
            if self._is_closed:
                raise ConnectionError("the link is closed")
            self._messages.append(message)
            self._changed.notify_all()

    def take(self, timeout_s: float) -> Message:
        with self._changed:
            if not self._messages:
                self._wait("take", lambda: bool(self._messages), timeout_s)
            if not self._messages:
                raise ConnectionError("the link is closed")
            self._changed.notify_all()
            return self._messages.popleft()

    def refuse_waits(self, call: Literal["put", "take"], reason: str | None) -> None:
        """Make this call raise `ConnectionError` in place of waiting. None lets it wait again."""
        with self._changed:
            if reason != self._refusals[call]:
                self._refusals[call] = reason
                self._changed.notify_all()

    def _wait(self, call: str, is_ready: Callable[[], bool], timeout_s: float) -> None:
        if not self._changed.wait_for(
            lambda: self._is_closed or self._refusals[call] or is_ready(), timeout_s
        ):
            raise TimeoutError
        if not (self._is_closed or is_ready()):
            raise ConnectionError(self._refusals[call])

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


@dataclass(frozen=True)
class MailboxChannel:
    outbox: Mailbox
    inbox: Mailbox

    def send(self, message: Message, timeout_s: float) -> None:
        if not message.is_lent:
            copy = pa.allocate_buffer(message.data.size)
            np.frombuffer(copy, np.uint8)[:] = np.frombuffer(message.data, np.uint8)
            message = Message(message.head, copy)
        self.outbox.put(message, timeout_s)

    def receive(self, timeout_s: float) -> Message:
        return self.inbox.take(timeout_s)

    def close(self) -> None:
        self.outbox.close()
        self.inbox.close()
