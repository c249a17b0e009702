"""The default link between hosts: TCP, with TLS by the `ssl` module.

A rank opens two connections to each peer, and only writes on them: one for messages, and one for
heartbeats, which a large message so cannot hold up. Both ends of a connection prove that they have
the job's secret, by signing the other's challenge. The secret itself is never sent.
"""

import contextlib
import hmac
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Mapping, Sequence

from .channel import Channel, TransportConfig, UnreachableError
from .heartbeat import choose_interval_s
from .tcp_channel import CLOSE_DEADLINE_S, POLL_S, TcpChannel, hang_up_socket, start_thread

#: Messages, and heartbeats.
_KINDS = range(2)
#: The caller's rank, the kind of connection, and its own challenge.
_GREETING = struct.Struct("<ii16s")
_HANDSHAKE_DEADLINE_S = 30.0

#: A host, a port, and with TLS the name in that host's certificate.
Address = tuple[str, int, str | None]


class TcpTransport:
    """One rank's listener, and the connections that it makes and accepts."""

    def __init__(self, config: TransportConfig, peers: Sequence[int]) -> None:
        self._config, self.remedy, tls = config, config.describe_ports(), config.credentials
        self._contexts = [tls.make_context(is_server=side) for side in (False, True)] if tls else []
        family = _find_address_family(config.host)
        self._listener = config.listen(
            lambda port: socket.create_server((config.host, port), family=family, backlog=4096)
        )
        port = self._listener.getsockname()[1]
        self.address: Address = config.host, port, tls.name if tls else None
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._connections: set[socket.socket] = set()
        self._expected = {(peer, kind) for peer in peers for kind in _KINDS}
        self._incoming: dict[tuple[int, int], socket.socket] = {}
        #: For each peer, its connections or why they could not be made.
        self._outgoing: dict[int, list[socket.socket] | str] = {}
        self._channels: dict[int, TcpChannel] = {}
        self._threads = [start_thread(self._accept)]

    def connect(self, addresses: Mapping[int, Address], timeout_s: float) -> dict[int, Channel]:
        """Connect to the peers. From then on, `timeout_s` of silence fails a wait for one."""
        for peer, address in addresses.items():
            start_thread(self._call, peer, address, timeout_s)

        def list_failures() -> dict[int, str]:
            found = {p: self._outgoing.get(p, f"no answer in {timeout_s:g} s") for p in addresses}
            failed = {peer: x for peer, x in found.items() if isinstance(x, str)}
            reasons = {peer: f"port {addresses[peer][1]}: {x}" for peer, x in failed.items()}
            absent = (peer for peer, _ in self._expected - self._incoming.keys())
            return reasons or dict.fromkeys(absent, f"it has not called port {self.address[1]}")

        def is_settled() -> bool:
            has_failed = any(isinstance(outcome, str) for outcome in self._outgoing.values())
            has_all = len(self._outgoing) == len(addresses)
            return self._closed.is_set() or (has_all and (has_failed or not list_failures()))

        with self._changed:
            self._changed.wait_for(is_settled, timeout_s)
            if self._closed.is_set():
                raise ConnectionError("the link is closed")
            if reasons := list_failures():
                raise UnreachableError(reasons)
            for peer, outgoing in self._outgoing.items():
                assert isinstance(outgoing, list)
                incoming = [self._incoming[peer, kind] for kind in _KINDS]
                self._channels[peer] = TcpChannel(outgoing, incoming)
            self._threads.append(start_thread(self._beat, timeout_s))
        return dict(self._channels)

    def _beat(self, timeout_s: float) -> None:
        interval_s = choose_interval_s(timeout_s)
        while not self._closed.wait(interval_s):
            for channel in self._channels.values():
                channel.tick(interval_s, timeout_s)

    def _accept(self) -> None:
        """Listen until every peer has called. A stranger who stalls holds up no one else."""
        with self._listener, contextlib.suppress(OSError):
            self._listener.settimeout(POLL_S)
            while not self._closed.is_set() and len(self._incoming) < len(self._expected):
                with contextlib.suppress(TimeoutError, ConnectionError):
                    start_thread(self._answer, self._listener.accept()[0])

    def _answer(self, connection: socket.socket) -> None:
        """Admit a caller that proves to have the job's secret, and prove the same to it."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            connection = self._prepare(connection, _HANDSHAKE_DEADLINE_S, None)
            on_failure.callback(self._drop, connection)
            connection.sendall(challenge := secrets.token_bytes(16))
            greeting = _receive(connection, _GREETING.size)
            key = _GREETING.unpack(greeting)[:2]
            proof = self._sign(b"c", challenge, greeting)
            is_member = hmac.compare_digest(_receive(connection, 32), proof)
            with self._changed:
                if is_member and key in self._expected - self._incoming.keys():
                    connection.sendall(self._sign(b"s", challenge, greeting))
                    connection.setblocking(False)
                    self._incoming[key] = connection
                    on_failure.pop_all()
                    self._changed.notify_all()

    def _call(self, peer: int, address: Address, timeout_s: float) -> None:
        outcome: list[socket.socket] | str
        try:
            outcome = [self._open(address, kind, timeout_s) for kind in _KINDS]
        except TimeoutError:
            outcome = f"no answer in {timeout_s:g} s"
        except OSError as error:
            outcome = str(error)
        with self._changed:
            self._outgoing[peer] = outcome
            self._changed.notify_all()

    def _open(self, address: Address, kind: int, timeout_s: float) -> socket.socket:
        connection = self._prepare(
            socket.socket(_find_address_family(address[0])), timeout_s, address
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._drop, connection)
            challenge = _receive(connection, 16)
            greeting = _GREETING.pack(self._config.rank, kind, secrets.token_bytes(16))
            connection.sendall(greeting + self._sign(b"c", challenge, greeting))
            proof = self._sign(b"s", challenge, greeting)
            with contextlib.suppress(ConnectionError):
                if hmac.compare_digest(_receive(connection, 32), proof):
                    connection.setblocking(False)
                    on_failure.pop_all()
                    return connection
            raise ConnectionError("one of the two lacks the job's secret")

    def _prepare(
        self, connection: socket.socket, timeout_s: float, callee: Address | None
    ) -> socket.socket:
        """Register a socket for `close`, connect it to `callee` if there is one, and start TLS."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout_s)
        if self._contexts:
            context, name = self._contexts[callee is None], callee[2] if callee else None
            connection = context.wrap_socket(connection, callee is None, False, True, name)
        with self._changed:
            self._connections.add(connection)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._drop, connection)
            if self._closed.is_set():
                raise ConnectionError("the link is closed")
            if callee:
                connection.connect(callee[:2])
            if isinstance(connection, ssl.SSLSocket):
                try:
                    connection.do_handshake()
                except (ssl.SSLError, ConnectionError) as error:
                    raise ConnectionError(f"the TLS handshake failed: {error}") from error
            on_failure.pop_all()
        return connection

    def _sign(self, side: bytes, challenge: bytes, greeting: bytes) -> bytes:
        return hmac.digest(self._config.secret, side + challenge + greeting, "sha256")

    def _drop(self, connection: socket.socket) -> None:
        with self._changed:
            self._connections.discard(connection)
            connection.close()

    def close(self) -> None:
        """Send what waits and stop, without waiting long for a peer that is frozen."""
        with self._changed:
            if self._closed.is_set():
                return
            self._closed.set()
            self._changed.notify_all()
        hang_up_socket(self._listener)
        for channel in self._channels.values():
            channel.close()
        for channel in self._channels.values():
            channel.release()
        for thread in self._threads:
            thread.join(CLOSE_DEADLINE_S)
        with self._changed:
            # One that is still in a handshake is closed by its thread, which this wakes.
            for connection in self._connections:
                hang_up_socket(connection)
                if connection.gettimeout() == 0:
                    connection.close()
            self._connections.clear()


def _find_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it hung up")
        data += more
    return data
