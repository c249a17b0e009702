"""A link between hosts: an Arrow Flight stream in each direction, which stays open.

Flight's reads and writes have no deadline of their own. So threads make them, and ranks wait only
on the queues in between. A call without the job's secret is refused before its data is read.

A rank connects to each peer once, and makes two calls on that connection:

    "data"   rank -> peer   messages
    "beats"  rank <- peer   heartbeats

Heartbeats tell a peer that is silent from one that is slow. They flow against the data, so neither
a large message nor a full inbox holds them up.
"""

import contextlib
import functools
import hmac
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import flight

from ...core.cpu.threads import STEP_DEADLINE_S
from .channel import (
    Channel,
    Message,
    MessageQueue,
    QueueChannel,
    TransportConfig,
    UnreachableError,
    start_daemon,
)
from .hangup import hang_up
from .heartbeat import Silence, choose_interval_s

SECRET_HEADER = "x-stampflow-secret"

#: A gRPC message cannot exceed 2 GiB, so a larger tensor goes in fragments.
_FRAGMENT_BYTES = 1 << 28
_CLOSE_DEADLINE_S = 2.0
_CANCEL_DEADLINE_S = 0.3
_BEAT = struct.Struct("<d")
_THREAD_NAME = "stampflow-flight"
_start_thread = functools.partial(start_daemon, _THREAD_NAME)
_SCHEMA = pa.schema([pa.field("data", pa.uint8(), False)])
_STREAM_ERRORS = (OSError, StopIteration, pa.ArrowException)

#: A host and a port, and with TLS, the name in that host's certificate.
Address = tuple[str, int] | tuple[str, int, str]


def _to_uri(config: TransportConfig, host: str, port: int) -> str:
    """Arrow's own functions for this leave out the brackets of an IPv6 address."""
    scheme = "grpc+tls" if config.credentials else "grpc+tcp"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class _Peer:
    """The queues to and from one peer, and how long it has been silent. Thread-safe."""

    def __init__(self) -> None:
        self.outbox, self.inbox = MessageQueue(), MessageQueue()
        self.channel, self.silence = QueueChannel(self.outbox, self.inbox), Silence()
        self.is_silent = False

    def tick(self, interval_s: float, timeout_s: float) -> None:
        """Count one interval, and fail the rank's waits while the silence exceeds `timeout_s`."""
        reason = self.silence.tick(interval_s, timeout_s)
        self.is_silent = reason is not None
        self.outbox.fail_waits("put", reason)
        self.inbox.fail_waits("get", reason)


class _SecretCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Refuses a call that lacks the job's secret."""

    def __init__(self, secret: bytes) -> None:
        self._expected = secret.hex().encode()

    def start_call(self, _info: Any, headers: Mapping[str, list[str]]) -> None:
        offered = "".join(headers.get(SECRET_HEADER, [])).encode()
        if not hmac.compare_digest(offered, self._expected):
            raise flight.FlightUnauthenticatedError("this call lacks the job's secret")


class _Server(flight.FlightServerBase):  # type: ignore[misc]
    """Puts each peer's messages into its inbox, and sends it heartbeats."""

    def __init__(
        self,
        config: TransportConfig,
        peers: Mapping[int, _Peer],
        closed: threading.Event,
        port: int,
    ) -> None:
        self._peers, self._closed = peers, closed
        options = {}
        if tls := config.credentials:
            options = {
                "tls_certificates": [(tls.certificate, tls.key)],
                "root_certificates": tls.ca_certificate,
                "verify_client": True,
            }
        middleware = {"secret": _SecretCheck(config.secret)}
        try:
            super().__init__(_to_uri(config, config.host, port), middleware=middleware, **options)
        except pa.ArrowException as error:
            raise OSError(f"cannot listen on {config.host}: {error}") from error

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        kind, rank, *arguments = descriptor.command.split()
        peer = self._peers[int(rank)]
        # The rank learns of a failure from the closed inbox, and its peer from the silence.
        with contextlib.suppress(*_STREAM_ERRORS):
            if kind == b"beats":
                while not (context.is_cancelled() or self._closed.is_set()):
                    writer.write_metadata(_BEAT.pack(peer.silence.unheard_s))
                    self._closed.wait(float(arguments[0]))
            else:
                with contextlib.closing(peer.inbox):
                    writer.write_metadata(b"ready")
                    _read_messages(peer.inbox, reader)


def _read_messages(inbox: MessageQueue, reader: Any) -> None:
    """Join a stream's fragments into messages, and put those into the inbox."""
    fragments = []
    for batch, metadata in reader:
        column, header = batch.column(0), metadata.to_pybytes()
        fragments.append(column.buffers()[1][: len(column)] if len(column) else b"")
        if header[0]:  # The last fragment.
            data = fragments[0] if len(fragments) == 1 else b"".join(fragments)
            message = Message(header[1:], pa.py_buffer(data))
            inbox.put(message, STEP_DEADLINE_S)
            fragments = []


def _end_call(writer: Any, replies: Any) -> None:
    """End a call now, or Arrow would close it when it is freed, and print the outcome."""
    replies.cancel()
    with contextlib.suppress(*_STREAM_ERRORS):
        writer.close()


class _Client(threading.Thread):
    """Connects to one peer, writes the outbox to it, and reads its heartbeats."""

    def __init__(
        self, config: TransportConfig, peer: _Peer, address: Address, timeout_s: float
    ) -> None:
        super().__init__(name=_THREAD_NAME, daemon=True)
        self._config, self._peer, self.address = config, peer, address
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._replies: list[Any] = []
        self._is_cancelled = False
        self.answered = threading.Event()
        #: Why the peer has not been reached, or None once it has.
        self.failure: str | None = f"no answer in {timeout_s:g} s"

    def run(self) -> None:
        try:
            with self._connect() as client, contextlib.ExitStack() as calls:
                self._run_calls(client, calls)
        except _STREAM_ERRORS as error:
            if not self.answered.is_set():
                self.failure = str(error).partition(". gRPC client debug")[0] or "it hung up"
        finally:
            self.answered.set()
            self._peer.outbox.close()

    def _connect(self) -> Any:
        options = [
            # gRPC would send a job's traffic to whatever proxy the environment names.
            ("grpc.enable_http_proxy", 0),
            # Despite its name, this limits an attempt to connect, which is otherwise 20 s.
            ("grpc.min_reconnect_backoff_ms", int(1000 * min(self._timeout_s, STEP_DEADLINE_S))),
        ]
        host, port, *names = self.address
        if (tls := self._config.credentials) is None:
            return flight.connect(_to_uri(self._config, host, port), generic_options=options)
        return flight.connect(
            _to_uri(self._config, host, port),
            tls_root_certs=tls.ca_certificate,
            cert_chain=tls.certificate,
            private_key=tls.key,
            override_hostname=names[0] if names else None,
            generic_options=options,
        )

    def _start_call(
        self, client: Any, calls: contextlib.ExitStack, command: str
    ) -> tuple[Any, Any]:
        """Start a call, and wait for its first reply."""
        header = SECRET_HEADER.encode(), self._config.secret.hex().encode()
        writer, replies = client.do_exchange(
            flight.FlightDescriptor.for_command(command), flight.FlightCallOptions(headers=[header])
        )
        calls.callback(_end_call, writer, replies)
        with self._lock:
            self._replies.append(replies)
            if self._is_cancelled:
                replies.cancel()
        replies.read_chunk()
        return writer, replies

    def _run_calls(self, client: Any, calls: contextlib.ExitStack) -> None:
        """Open the two calls, and serve them until the link closes."""
        rank, interval_s = self._config.rank, choose_interval_s(self._timeout_s)
        _, beats = self._start_call(client, calls, f"beats {rank} {interval_s}")
        listener = _start_thread(self._read_beats, beats)
        try:
            writer, _ = self._start_call(client, calls, f"data {rank}")
            self.failure = None
            self.answered.set()
            with writer:
                writer.begin(_SCHEMA)
                self._write_messages(writer)
        finally:
            beats.cancel()
            listener.join(_CLOSE_DEADLINE_S)

    def _read_beats(self, beats: Any) -> None:
        with contextlib.suppress(*_STREAM_ERRORS):
            while True:
                self._peer.silence.hear(*_BEAT.unpack(beats.read_chunk().app_metadata.to_pybytes()))

    def _write_messages(self, writer: Any) -> None:
        while True:
            try:
                header, data, _ = self._peer.outbox.get(STEP_DEADLINE_S)
            except TimeoutError:  # Two ranks of a long job may have nothing to say to each other.
                continue
            except OSError:
                return
            for start in range(0, max(data.size, 1), _FRAGMENT_BYTES):
                part = data[start : start + _FRAGMENT_BYTES]
                column = pa.Array.from_buffers(pa.uint8(), part.size, [None, part])
                is_last = bytes([start + part.size == data.size])
                writer.write_with_metadata(pa.record_batch([column], _SCHEMA), is_last + header)

    def cancel(self) -> None:
        """End the calls, from another thread."""
        with self._lock:
            self._is_cancelled = True
            for replies in self._replies:
                replies.cancel()
            self._replies.clear()  # They hold the connection open.
        if not self.answered.is_set():
            self.failure = "the link is closed"
            self.answered.set()


class FlightTransport:
    """One rank's Flight server, and a client thread for each of its peers."""

    def __init__(self, config: TransportConfig, peers: Sequence[int]) -> None:
        self._config, self.remedy = config, config.describe_ports()
        self._peers = {rank: _Peer() for rank in peers}
        self._clients: dict[int, _Client] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._server = config.listen(lambda port: _Server(config, self._peers, self._closed, port))
        host, port, tls = config.host, self._server.port, config.credentials
        self.address: Address = (host, port, tls.name) if tls else (host, port)

    def connect(self, addresses: Mapping[int, Address], timeout_s: float) -> dict[int, Channel]:
        """Connect to the peers. From then on, `timeout_s` of silence fails a wait for one."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            if self._closed.is_set():
                raise ConnectionError("the link is closed")
            for rank, address in addresses.items():
                self._clients[rank] = _Client(self._config, self._peers[rank], address, timeout_s)
                self._clients[rank].start()
        reasons = {}
        for rank, client in self._clients.items():
            client.answered.wait(deadline - time.monotonic())
            if failure := client.failure:
                reasons[rank] = f"port {addresses[rank][1]}: {failure}"
        if reasons:
            raise UnreachableError(reasons)
        _start_thread(self._watch_heartbeats, timeout_s)
        return {rank: peer.channel for rank, peer in self._peers.items()}

    def _watch_heartbeats(self, timeout_s: float) -> None:
        interval_s = choose_interval_s(timeout_s)
        while not self._closed.wait(interval_s):
            for peer in self._peers.values():
                peer.tick(interval_s, timeout_s)

    def close(self) -> None:
        """Send what is queued and stop, without waiting long for a peer that is frozen."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        deadline = time.monotonic() + _CLOSE_DEADLINE_S
        for peer in self._peers.values():
            peer.channel.close()
        for rank, client in self._clients.items():
            if not (client.failure or self._peers[rank].is_silent):
                client.join(deadline - time.monotonic())
            client.cancel()
        deadline = time.monotonic() + _CANCEL_DEADLINE_S
        for client in self._clients.values():
            client.join(deadline - time.monotonic())
        if stuck := [client.address[:2] for client in self._clients.values() if client.is_alive()]:
            hang_up("remote", stuck)
        hang_up("local", [self.address[:2]])
        _start_thread(self._server.shutdown).join(_CLOSE_DEADLINE_S)
