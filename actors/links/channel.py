"""The `Transport` and `Channel` that each link implements, and a channel made of queues."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array
from ...core.group import QUEUE_MESSAGES
from ...core.tensors import split_tensor, view_tensor
from .tls import Credentials

_HEADER = struct.Struct("<qq")
_Listener = TypeVar("_Listener")


class Message(NamedTuple):
    """One array on its way: its stamp, tag, shape and dtype in `header`, and its bytes."""

    header: bytes
    data: pa.Buffer
    #: Whether the data stays as it is for as long as the receiver needs it.
    is_lent: bool = False

    @classmethod
    def wrap(cls, stamp: int, tag: int, array: Array, is_lent: bool = False) -> "Message":
        description, data = split_tensor(array)
        return cls(_HEADER.pack(stamp, tag) + description, data, is_lent)

    def unwrap(self) -> tuple[int, int, Array]:
        stamp, tag = _HEADER.unpack_from(self.header)
        return stamp, tag, view_tensor(self.header[_HEADER.size :], self.data)


class Channel(Protocol):
    """Messages to and from one peer, in order.

    Both calls raise `TimeoutError` at the deadline, and `OSError` once either end has closed. A
    link that has heartbeats also raises `OSError` in place of waiting for a silent peer.
    """

    def send(self, message: Message, timeout_s: float) -> None:
        """Send a message. Unless it is lent, its data is no longer used once this returns."""

    def receive(self, timeout_s: float) -> Message: ...

    def close(self) -> None:
        """Wake the calls that are waiting, at both ends. Any thread may call this."""


@dataclass(frozen=True, repr=False)
class TransportConfig:
    """What a rank's transports need to listen, and to prove that they belong to the job."""

    rank: int
    #: The address at which other hosts reach this one. It is Ray's, never looked up by name.
    host: str
    secret: bytes
    credentials: Credentials | None = None
    #: The first and the last port that it may listen on. By default the system picks one.
    ports: tuple[int, int] | None = None

    def listen(self, bind: Callable[[int], _Listener]) -> _Listener:
        """Return `bind(port)` for the first port that is free."""
        if self.ports is None:
            return bind(0)
        ports = range(self.ports[0], self.ports[1] + 1)
        for attempt in range(len(ports)):  # The workers of one node begin at different ones.
            try:
                return bind(ports[(self.rank + attempt) % len(ports)])
            except OSError as error:
                reason = error
        raise OSError(
            f"none from {ports[0]} to {ports[-1]} is free ({reason}); ports (--ports) needs one "
            "for each worker on a node"
        )

    def describe_ports(self) -> str:
        which = "the TCP ports {} to {}".format(*self.ports) if self.ports else "any TCP port"
        return f"Nodes must be able to reach each other on {which}"


class UnreachableError(ConnectionError):
    """A transport could not connect to some of its peers."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__("; ".join(f"cannot reach worker {p}: {r}" for p, r in reasons.items()))
        self.reasons = dict(reasons)


class Transport(Protocol):
    """One rank's end of one kind of link. It listens from its creation until `close`."""

    #: What to tell a user whose workers cannot connect.
    remedy: str

    @property
    def address(self) -> Any:
        """What peers pass to `connect`. It travels by pickle."""

    def connect(self, addresses: Mapping[int, Any], timeout_s: float) -> dict[int, Channel]:
        """Open a channel to each of these peers, which are all making the same call.

        Raise `UnreachableError` if any of them refuses, or has not answered in `timeout_s`.
        """

    def close(self) -> None: ...


def start_daemon(name: str, function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Call a function on a new thread, which does not keep the process alive."""
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


class MessageQueue:
    """A bounded queue that can be closed. What was put before that can still be read."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._failures: dict[str, str | None] = {"put": None, "get": None}

    def put(self, message: Message, timeout_s: float) -> None:
        with self._changed:
            if len(self._messages) >= QUEUE_MESSAGES:
                self._wait("put", lambda: len(self._messages) < QUEUE_MESSAGES, timeout_s)
            if self._is_closed:
                raise ConnectionError("the link is closed")
            self._messages.append(message)
            self._changed.notify_all()

    def get(self, timeout_s: float) -> Message:
        with self._changed:
            if not self._messages:
                self._wait("get", lambda: bool(self._messages), timeout_s)
            if not self._messages:
                raise ConnectionError("the link is closed")
            self._changed.notify_all()
            return self._messages.popleft()

    def fail_waits(self, call: Literal["put", "get"], reason: str | None) -> None:
        """Make this call raise `ConnectionError` in place of waiting. None lets it wait again."""
        with self._changed:
            if reason != self._failures[call]:
                self._failures[call] = reason
                self._changed.notify_all()

    def _wait(self, call: str, is_ready: Callable[[], bool], timeout_s: float) -> None:
        if not self._changed.wait_for(
            lambda: self._is_closed or self._failures[call] or is_ready(), timeout_s
        ):
            raise TimeoutError
        if not (self._is_closed or is_ready()):
            raise ConnectionError(self._failures[call])

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


@dataclass(frozen=True)
class QueueChannel:
    """A channel over two queues, whose other ends a peer or a network thread serves."""

    outbox: MessageQueue
    inbox: MessageQueue

    def send(self, message: Message, timeout_s: float) -> None:
        if not message.is_lent:
            copy = pa.allocate_buffer(message.data.size)
            np.frombuffer(copy, np.uint8)[:] = np.frombuffer(message.data, np.uint8)
            message = Message(message.header, copy)
        self.outbox.put(message, timeout_s)

    def receive(self, timeout_s: float) -> Message:
        return self.inbox.get(timeout_s)

    def close(self) -> None:
        self.outbox.close()
        self.inbox.close()
