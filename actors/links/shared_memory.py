"""The link between processes of one Linux host.

A sender copies a tensor into a segment of anonymous shared memory, and names the segment in a
packet on a Unix socket. The receiver views it in place as an Arrow buffer. The segment's first
byte says that it is in use, until the receiver lets go of its last view. Small tensors travel in
the packet itself. Neither segments nor sockets have a file, so they end with the processes.
"""

import contextlib
import hmac
import mmap
import os
import secrets
import socket
import struct
import time
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from .channel import Channel, Identity, Message

_INLINE_BYTES = 2048
_LEAST_SEGMENT_BYTES = 1 << 16
#: A segment's data starts one cache line after its flag.
_DATA_OFFSET = 64
_PACKET = struct.Struct("<qq")  # The segment's number or -1, and the size of the data.
_HELLO = struct.Struct("<q")


class _Lease:
    """The owner of a received buffer. Its end hands the segment back to the sender."""

    def __init__(self, segment: mmap.mmap) -> None:
        self._segment = segment

    def __del__(self) -> None:
        self._segment[0] = 0


class SharedMemoryChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._outgoing: list[mmap.mmap] = []
        self._incoming: dict[int, mmap.mmap] = {}

    def send(self, message: Message, timeout_s: float) -> None:
        size = message.data.size
        self._socket.settimeout(timeout_s)
        if size <= _INLINE_BYTES:
            self._socket.sendmsg([_PACKET.pack(-1, size), message.data, message.head])
            return
        number, descriptors = self._reserve(_DATA_OFFSET + size)
        try:
            segment = self._outgoing[number]
            segment[0] = 1
            source = np.frombuffer(message.data, np.uint8)
            np.frombuffer(segment, np.uint8, size, _DATA_OFFSET)[:] = source
            socket.send_fds(self._socket, [_PACKET.pack(number, size), message.head], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _reserve(self, size: int) -> tuple[int, list[int]]:
        """Return a free segment's number, and its descriptor if the peer has yet to map it."""
        free = sorted((len(s), number) for number, s in enumerate(self._outgoing) if not s[0])
        for capacity, number in free:
            if capacity >= size:
                return number, []
        capacity = max(_LEAST_SEGMENT_BYTES, 1 << (size - 1).bit_length())
        descriptor = os.memfd_create("stampflow")
        os.ftruncate(descriptor, capacity)
        # It takes the place of a free one that was too small, so that segments do not pile up.
        number = free[-1][1] if free else len(self._outgoing)
        self._outgoing[number : number + 1] = [mmap.mmap(descriptor, capacity)]
        return number, [descriptor]

    def receive(self, timeout_s: float) -> Message:
        self._socket.settimeout(timeout_s)
        packet, descriptors, flags, _ = socket.recv_fds(self._socket, 2 * _INLINE_BYTES, 1)
        if not packet:
            raise ConnectionError("the link is closed")
        if flags & socket.MSG_CTRUNC:
            raise OSError("this process has too many open files to map a segment")
        number, size = _PACKET.unpack_from(packet)
        if number < 0:
            data = pa.py_buffer(packet).slice(_PACKET.size, size)
            return Message(packet[_PACKET.size + size :], data)
        for descriptor in descriptors:
            self._incoming[number] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        segment = self._incoming[number]
        address = pa.py_buffer(segment).address + _DATA_OFFSET
        return Message(packet[_PACKET.size :], pa.foreign_buffer(address, size, _Lease(segment)))

    def close(self) -> None:
        # Another thread may be waiting on the socket, so its descriptor stays until `__del__`.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


class SharedMemoryPort:
    def __init__(self, identity: Identity, peers: Sequence[int]) -> None:
        self._identity = identity
        self.address = f"\0stampflow-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen(len(peers) + 16)

    def connect(self, addresses: Mapping[int, str], timeout_s: float) -> dict[int, Channel]:
        """Dial the lower ranks, then accept the higher ones."""
        rank, secret = self._identity.rank, self._identity.secret
        deadline = time.monotonic() + timeout_s
        channels: dict[int, Channel] = {}
        for peer in (peer for peer in addresses if peer < rank):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            channels[peer] = SharedMemoryChannel(connection)
            connection.settimeout(timeout_s)
            connection.connect(addresses[peer])
            connection.sendall(secret + _HELLO.pack(rank))
        while len(channels) < len(addresses):
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._listener.settimeout(remaining)
            connection, _ = self._listener.accept()
            channel = SharedMemoryChannel(connection)
            connection.settimeout(remaining)
            hello = connection.recv(len(secret) + _HELLO.size)
            if hmac.compare_digest(hello[: -_HELLO.size], secret):
                channels[_HELLO.unpack(hello[-_HELLO.size :])[0]] = channel
        return channels

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
