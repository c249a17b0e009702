"""The link between processes of one Linux host.

A sender copies a tensor into a segment of anonymous shared memory, and names the segment in a
packet on a Unix socket. The receiver views it in place as an Arrow buffer. The segment's first
byte says that it is in use, until the receiver lets go of its last view. Small tensors travel in
the packet itself, and a lent one that lies in a `Region` is not copied at all.

Neither segments nor sockets have a file, so they end with the processes. Such a socket has no
permissions either, so each end checks that the other belongs to the same user.
"""

import contextlib
import hmac
import itertools
import mmap
import os
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array
from .channel import Channel, Message, TransportConfig, UnreachableError

_INLINE_BYTES = 2048
_MIN_SEGMENT_BYTES = 1 << 16
#: A segment's data starts one cache line after its flag.
_DATA_OFFSET = 64
#: The segment's number, the data's size, and its offset in a region or 0.
_PACKET = struct.Struct("<qqq")
#: In place of a segment's number. Regions count down from below it.
_INLINE = -1
_HELLO = struct.Struct("<q")
#: The pid, uid and gid of `SO_PEERCRED`.
_PEER_CREDENTIALS = struct.Struct("iII")


class Region(mmap.mmap):
    """Shared memory that a rank computes in, and that peers map read-only when it is lent."""

    _live: ClassVar["weakref.WeakSet[Region]"] = weakref.WeakSet()
    _lock = threading.Lock()
    _numbers = itertools.count(_INLINE - 1, -1)
    descriptor: int
    number: int
    address: int

    @classmethod
    def allocate(cls, size: int, dtype: str) -> Array:
        """Return zeros in a new region."""
        descriptor, n_bytes = os.memfd_create("stampflow"), max(1, size * np.dtype(dtype).itemsize)
        try:
            os.ftruncate(descriptor, n_bytes)
            region = cls(descriptor, n_bytes)
        except OSError:
            os.close(descriptor)
            raise
        weakref.finalize(region, os.close, descriptor)
        region.descriptor, region.address = descriptor, pa.py_buffer(region).address
        with cls._lock:
            region.number = next(cls._numbers)
            cls._live.add(region)
        return np.frombuffer(region, dtype, size)

    @classmethod
    def containing(cls, address: int) -> "Region | None":
        with cls._lock:
            return next((r for r in cls._live if 0 <= address - r.address < len(r)), None)


class _Lease:
    """Owns a received buffer, and marks its segment free when it is collected."""

    def __init__(self, segment: mmap.mmap) -> None:
        self._segment = segment

    def __del__(self) -> None:
        self._segment[0] = 0


class SharedMemoryChannel:
    """A channel over a Unix socket, with the shared segments of both directions."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._outgoing: list[mmap.mmap] = []
        self._incoming: dict[int, mmap.mmap] = {}
        self._sent_regions: set[int] = set()

    def send(self, message: Message, timeout_s: float) -> None:
        size = message.data.size
        self._socket.settimeout(timeout_s)
        if size <= _INLINE_BYTES:
            self._socket.sendmsg([_PACKET.pack(_INLINE, size, 0), message.data, message.header])
            return
        if message.is_lent and (region := Region.containing(message.data.address)) is not None:
            packet = _PACKET.pack(region.number, size, message.data.address - region.address)
            descriptors = [] if region.number in self._sent_regions else [region.descriptor]
            socket.send_fds(self._socket, [packet, message.header], descriptors)
            self._sent_regions.add(region.number)
            return
        number, descriptors = self._reserve(_DATA_OFFSET + size)
        try:
            segment = self._outgoing[number]
            segment[0] = 1
            source = np.frombuffer(message.data, np.uint8)
            np.frombuffer(segment, np.uint8, size, _DATA_OFFSET)[:] = source
            socket.send_fds(
                self._socket, [_PACKET.pack(number, size, 0), message.header], descriptors
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _reserve(self, size: int) -> tuple[int, list[int]]:
        """Return a free segment's number, and its descriptor if the peer has yet to map it."""
        free = sorted((len(s), number) for number, s in enumerate(self._outgoing) if not s[0])
        for capacity, number in free:
            if capacity >= size:
                return number, []
        capacity = max(_MIN_SEGMENT_BYTES, 1 << (size - 1).bit_length())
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
        number, size, offset = _PACKET.unpack_from(packet)
        if number == _INLINE:
            data = pa.py_buffer(packet).slice(_PACKET.size, size)
            return Message(packet[_PACKET.size + size :], data)
        for descriptor in descriptors:
            # A segment's flag is the receiver's to clear, but a region is the sender's alone.
            access = mmap.ACCESS_READ if number < _INLINE else mmap.ACCESS_WRITE
            try:
                self._incoming[number] = mmap.mmap(descriptor, 0, access=access)
            finally:
                os.close(descriptor)
        segment = self._incoming[number]
        if number < _INLINE:
            return Message(packet[_PACKET.size :], pa.py_buffer(segment).slice(offset, size))
        address = pa.py_buffer(segment).address + _DATA_OFFSET
        return Message(packet[_PACKET.size :], pa.foreign_buffer(address, size, _Lease(segment)))

    def close(self) -> None:
        # Another thread may be waiting on the socket, so its descriptor stays until `__del__`.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
    )
    uid: int = _PEER_CREDENTIALS.unpack(credentials)[1]
    return uid == os.geteuid()


class SharedMemoryTransport:
    """Listens on a Unix socket in Linux's abstract namespace."""

    remedy = 'The two must share a host, a user and a network namespace, or use "tcp"'

    def __init__(self, config: TransportConfig, peers: Sequence[int]) -> None:
        self._config = config
        self.address = f"\0stampflow-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def connect(self, addresses: Mapping[int, str], timeout_s: float) -> dict[int, Channel]:
        """Connect to the lower ranks, accept the higher ones, and then stop listening."""
        deadline = time.monotonic() + timeout_s
        lower = [peer for peer in addresses if peer < self._config.rank]
        channels: dict[int, Channel] = {}
        reasons = {}
        for peer in lower:
            try:
                channels[peer] = self._connect_to(addresses[peer], timeout_s)
            except OSError as error:
                reasons[peer] = str(error)
        if not reasons:
            channels |= self._accept_peers(set(addresses) - set(lower), deadline)
            reasons = {p: f"no answer in {timeout_s:g} s" for p in addresses if p not in channels}
        self.close()
        if reasons:
            for channel in channels.values():
                channel.close()
            raise UnreachableError(reasons)
        return channels

    def _connect_to(self, address: str, timeout_s: float) -> Channel:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel = SharedMemoryChannel(connection)
        connection.settimeout(timeout_s)
        connection.connect(address)
        if not _is_same_user(connection):
            channel.close()
            raise PermissionError("its socket belongs to another user")
        connection.sendall(self._config.secret + _HELLO.pack(self._config.rank))
        return channel

    def _accept_peers(self, peers: set[int], deadline: float) -> dict[int, Channel]:
        """Return those of `peers` that call in time. A stray caller holds up no one."""
        channels: dict[int, Channel] = {}
        callers: dict[int, socket.socket] = {}
        if self._listener.fileno() < 0:
            raise ConnectionError("the link is closed")
        with selectors.PollSelector() as selector, contextlib.ExitStack() as cleanup:
            selector.register(self._listener, selectors.EVENT_READ)
            while len(channels) < len(peers) and (remaining := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(remaining):
                    if key.fileobj is not self._listener:
                        selector.unregister(key.fd)
                        with callers.pop(key.fd) as caller:
                            if (peer := self._read_hello(caller)) in peers - set(channels):
                                channels[peer] = SharedMemoryChannel(caller.dup())
                    elif accepted := self._accept_one():
                        callers[accepted.fileno()] = cleanup.enter_context(accepted)
                        selector.register(accepted, selectors.EVENT_READ)
        return channels

    def _accept_one(self) -> socket.socket | None:
        """Accept a waiting connection, unless it comes from another user."""
        try:
            caller, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return None
        if _is_same_user(caller):
            return caller
        caller.close()
        return None

    def _read_hello(self, caller: socket.socket) -> int:
        """Return the caller's rank, or -1 unless it has the secret."""
        secret = self._config.secret
        with contextlib.suppress(OSError):
            hello = caller.recv(len(secret) + _HELLO.size, socket.MSG_DONTWAIT)
            if hmac.compare_digest(hello[: -_HELLO.size], secret):
                return int(_HELLO.unpack(hello[-_HELLO.size :])[0])
        return -1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
