"""Writing and reading messages on a non-blocking socket, as far as it allows at a time."""

import socket
import ssl
import struct
from collections import deque
from collections.abc import Iterator

import pyarrow as pa

from .channel import Message

#: The sizes of a message's header and of its data, which follow.
_SIZES = struct.Struct("<QQ")
#: A smaller message is copied behind its header, which saves a call and a packet.
_JOINED_BYTES = 1 << 15
_MOST_BYTES_PER_CALL = 1 << 26
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


class Writer:
    """Writes messages from where their data lies, and holds what the socket has not taken."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        #: The bytes of all the messages that it has been given.
        self.n_bytes = 0
        #: For each message that waits, the parts that are left.
        self.waiting: deque[list[memoryview]] = deque()

    def put(self, message: Message) -> None:
        """Write what can be written at once. The rest waits, as a copy unless it is lent."""
        head = _SIZES.pack(len(message.header), message.data.size) + message.header
        data = memoryview(message.data).cast("B") if message.data.size else memoryview(b"")
        is_small = len(data) < _JOINED_BYTES
        parts = [memoryview(head + data)] if is_small else [memoryview(head), data]
        self.n_bytes += len(head) + len(data)
        self.waiting.append(parts)
        if len(self.waiting) == 1:
            self.write()
        if parts and not (is_small or message.is_lent):
            copy = memoryview(pa.allocate_buffer(len(parts[-1]))).cast("B")
            copy[:], parts[-1] = parts[-1], copy

    def write(self) -> None:
        """Write until nothing waits, or the socket is full."""
        while self.waiting:
            parts = self.waiting[0]
            try:
                parts[0] = parts[0][self.connection.send(parts[0][:_MOST_BYTES_PER_CALL]) :]
            except _WOULD_BLOCK:
                return
            if not parts[0]:
                del parts[0]
            if not parts:
                self.waiting.popleft()


class Reader:
    """Reads each message's data straight into the buffer that its array will have."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.n_bytes = connection, 0
        self._messages = self._list_messages()

    def read(self) -> Message | None:
        """Return the next message, or None if it has not all arrived."""
        try:
            return next(self._messages)
        except (StopIteration, ssl.SSLEOFError, ConnectionResetError):
            raise ConnectionError("the link is closed") from None

    def _list_messages(self) -> Iterator[Message | None]:
        sizes = bytearray(_SIZES.size)
        while True:
            yield from self._fill(memoryview(sizes))
            header_size, data_size = _SIZES.unpack(sizes)
            header, data = bytearray(header_size), pa.allocate_buffer(data_size)
            yield from self._fill(memoryview(header))
            if data_size:
                yield from self._fill(memoryview(data).cast("B"))
            message = [Message(bytes(header), data)]
            del data  # It must not outlive its receiver's use of it.
            yield message.pop()

    def _fill(self, view: memoryview) -> Iterator[None]:
        receive = self.connection.recv_into
        while view:
            try:
                count = receive(view[:_MOST_BYTES_PER_CALL])
            except _WOULD_BLOCK:
                yield None
                continue
            if not count:
                raise ConnectionError("the link is closed")
            view, self.n_bytes = view[count:], self.n_bytes + count
