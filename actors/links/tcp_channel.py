"""The messages and heartbeats to and from one peer, over TCP connections that are open.

The rank's own thread writes a message as far as the socket takes it, and reads each one itself. So
no thread is woken for a small message, and no large one is copied. Another thread writes the rest.
"""

import contextlib
import functools
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence

import pyarrow as pa

from ...core.group import QUEUE_MESSAGES
from .channel import Message, start_daemon
from .heartbeat import Silence, describe_silence
from .streams import Reader, Writer

#: How long the sender has heard nothing, and the bytes of all its messages so far.
_BEAT = struct.Struct("<dq")
CLOSE_DEADLINE_S = 2.0
#: A wait looks this often for a reason to end.
POLL_S = 0.05
start_thread = functools.partial(start_daemon, "stampflow-tcp")


def _wait_for(connection: socket.socket, event: int) -> None:
    watcher = select.poll()
    watcher.register(connection, event)
    watcher.poll(1000 * POLL_S)


def hang_up_socket(connection: socket.socket) -> None:
    """Shut a socket down, to wake its waiters. `SSLSocket.shutdown` would also drop its TLS."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class TcpChannel:
    """A `Channel` over TCP. Each direction has one connection for messages and one for beats."""

    def __init__(
        self, outgoing: Sequence[socket.socket], incoming: Sequence[socket.socket]
    ) -> None:
        self._writer, self._beats_out = map(Writer, outgoing)
        self._reader, self._beats_in = map(Reader, incoming)
        #: The first guards the writer, and the second is held while the reader is in use.
        self._changed, self._reading = threading.Condition(), threading.Lock()
        self._silence, self._closed_at = Silence(), 0.0
        #: Why waits must fail for now.
        self._failure: str | None = None
        #: The bytes that the peer has sent, those read by the last tick, and for how long.
        self._n_sent, self._n_read, self._stalled_s = 0, 0, 0.0
        self._thread = start_thread(self._write_the_rest)

    @property
    def is_silent(self) -> bool:
        return self._failure is not None

    def send(self, message: Message, timeout_s: float) -> None:
        deadline, writer = time.monotonic() + timeout_s, self._writer
        with self._changed:
            while len(writer.waiting) >= QUEUE_MESSAGES:
                self._check_wait(deadline)
                self._changed.wait(POLL_S)
            if self._closed_at:
                raise ConnectionError("the link is closed")
            writer.put(message)
            if writer.waiting:
                self._changed.notify_all()

    def receive(self, timeout_s: float) -> Message:
        deadline = time.monotonic() + timeout_s
        with self._reading:
            while (message := self._reader.read()) is None:
                self._check_wait(deadline)
                _wait_for(self._reader.connection, select.POLLIN)
        return message

    def _check_wait(self, deadline: float) -> None:
        if self._closed_at or self._failure:
            raise ConnectionError("the link is closed" if self._closed_at else self._failure)
        if time.monotonic() > deadline:
            raise TimeoutError

    def _write_the_rest(self) -> None:
        """Write what waits. After `close` it goes on for a moment, unless the peer is silent."""
        writer = self._writer
        with contextlib.suppress(OSError):
            while True:
                with self._changed:
                    while not (writer.waiting or self._closed_at):
                        self._changed.wait(60)
                    writer.write()
                    self._changed.notify_all()
                    is_late = time.monotonic() > self._closed_at + CLOSE_DEADLINE_S
                    if self._closed_at and (is_late or self.is_silent or not writer.waiting):
                        break
                if writer.waiting:
                    _wait_for(writer.connection, select.POLLOUT)
        with self._changed:
            writer.waiting.clear()
            hang_up_socket(writer.connection)

    def tick(self, interval_s: float, timeout_s: float) -> None:
        """Send a heartbeat, take those that have come, and judge whether the peer is silent."""
        with contextlib.suppress(OSError):  # The other connections tell of a peer that has gone.
            self._beats_out.write()
            if not self._beats_out.waiting:
                beat = _BEAT.pack(self._silence.unheard_s, self._writer.n_bytes)
                self._beats_out.put(Message(beat, pa.py_buffer(b"")))
            while message := self._beats_in.read():
                unheard_s, self._n_sent = _BEAT.unpack(message.header)
                self._silence.hear(unheard_s)
        # The heartbeats may get through while the connection of the messages is cut.
        n_read = self._reader.n_bytes
        is_stalled = self._reading.locked() and self._n_read == n_read < self._n_sent
        self._n_read, self._stalled_s = n_read, (self._stalled_s + interval_s) * is_stalled
        stall = describe_silence(timeout_s) if self._stalled_s > timeout_s else None
        self._failure = self._silence.tick(interval_s, timeout_s) or stall

    def close(self) -> None:
        with self._changed:
            self._closed_at = self._closed_at or time.monotonic()
            hang_up_socket(self._reader.connection)
            self._changed.notify_all()

    def release(self) -> None:
        """After `close`, wait until no thread uses the messages' connections, and free them."""
        self._thread.join(2 * CLOSE_DEADLINE_S)
        with self._changed, self._reading:
            self._writer.connection.close()
            self._reader.connection.close()
