"""The link between hosts: a kept-open Arrow Flight stream in each direction.

Flight's reads and writes have no deadline of their own. So threads make them, and ranks wait only
on the mailboxes in between. A call without the job's secret is refused before its data is read.

A rank dials each peer once, and makes two calls on that connection:

    "data"   rank -> peer   messages
    "beats"  rank <- peer   heartbeats

Beats flow against the data, so neither a large message nor a full inbox holds them up.
"""

import contextlib
import hmac
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import flight

from ...core.cpu.threads import STEP_DEADLINE_S
from .channel import Channel, Identity, Mailbox, MailboxChannel, Message, UnreachableError
from .hangup import hang_up
from .heartbeat import Heartbeat, choose_interval_s

SECRET_HEADER = "x-stampflow-secret"

#: A gRPC message cannot exceed 2 GiB, so a larger tensor goes in fragments.
_FRAGMENT_BYTES = 1 << 28
_CLOSE_DEADLINE_S = 2.0
_CANCEL_DEADLINE_S = 0.3
_SCHEMA = pa.schema([pa.field("data", pa.uint8(), False)])
_IS_LAST = struct.Struct("?")
_STREAM_ERRORS = (OSError, StopIteration, pa.ArrowException)

#: A host and a port, and with TLS, the name in that host's certificate.
Address = tuple[str, int] | tuple[str, int, str]


class _Peer:
    """What the threads that serve one peer share."""

    def __init__(self) -> None:
        self.outbox, self.inbox = Mailbox(), Mailbox()
        self.heartbeat = Heartbeat(self.outbox, self.inbox)


class _SecretCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, secret: bytes) -> None:
        self._expected = secret.hex().encode()

    def start_call(self, _info: Any, headers: Mapping[str, list[str]]) -> None:
        offered = "".join(headers.get(SECRET_HEADER, [])).encode()
        if not hmac.compare_digest(offered, self._expected):
            raise flight.FlightUnauthenticatedError("this call lacks the job's secret")


class _Server(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(
        self, identity: Identity, peers: Mapping[int, _Peer], closed: threading.Event
    ) -> None:
        self._peers, self._closed = peers, closed
        locate, options = flight.Location.for_grpc_tcp, {}
        if tls := identity.credentials:
            locate = flight.Location.for_grpc_tls
            options = {
                "tls_certificates": [(tls.certificate, tls.key)],
                "root_certificates": tls.authority,
                "verify_client": True,
            }
        middleware = {"secret": _SecretCheck(identity.secret)}
        super().__init__(locate(identity.host, 0), middleware=middleware, **options)

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        kind, rank, *arguments = descriptor.command.split()
        peer = self._peers[int(rank)]
        # The rank learns of a failure from the closed inbox, and its peer from the silence.
        with contextlib.suppress(*_STREAM_ERRORS):
            if kind == b"beats":
                while not (context.is_cancelled() or self._closed.is_set()):
                    writer.write_metadata(peer.heartbeat.make_beat())
                    self._closed.wait(float(arguments[0]))
            else:
                with contextlib.closing(peer.inbox):
                    writer.write_metadata(b"ready")
                    _fill(peer.inbox, reader)


def _fill(inbox: Mailbox, reader: Any) -> None:
    fragments = []
    for batch, metadata in reader:
        column, head = batch.column(0), metadata.to_pybytes()
        fragments.append(column.buffers()[1][: len(column)] if len(column) else b"")
        if _IS_LAST.unpack_from(head)[0]:
            data = fragments[0] if len(fragments) == 1 else b"".join(fragments)
            message = Message(head[_IS_LAST.size :], pa.py_buffer(data))
            inbox.put(message, STEP_DEADLINE_S)
            fragments = []


def _end_call(writer: Any, replies: Any) -> None:
    """Arrow would otherwise close the writer when it is freed, and print the outcome."""
    replies.cancel()
    with contextlib.suppress(*_STREAM_ERRORS):
        writer.close()


class _Caller(threading.Thread):
    """Dials one peer, writes the outbox to it, and listens to its beats."""

    def __init__(self, identity: Identity, peer: _Peer, address: Address, timeout_s: float) -> None:
        super().__init__(name="stampflow-flight", daemon=True)
        self._identity, self._peer, self.address = identity, peer, address
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._replies: list[Any] = []
        self._is_cancelled = False
        self.answered = threading.Event()
        #: Why the peer has not been reached, or None once it has.
        self.failure: str | None = f"no answer in {timeout_s:g} s"

    def run(self) -> None:
        try:
            with self._dial() as client, contextlib.ExitStack() as calls:
                self._talk(client, calls)
        except _STREAM_ERRORS as error:
            if not self.answered.is_set():
                self.failure = str(error).partition(". gRPC client debug")[0] or "it hung up"
        finally:
            self.answered.set()
            self._peer.outbox.close()

    def _dial(self) -> Any:
        options = [
            # gRPC would send a job's traffic to whatever proxy the environment names.
            ("grpc.enable_http_proxy", 0),
            # Despite its name, this limits an attempt to connect, which is otherwise 20 s.
            ("grpc.min_reconnect_backoff_ms", int(1000 * min(self._timeout_s, STEP_DEADLINE_S))),
        ]
        host, port, *names = self.address
        if (tls := self._identity.credentials) is None:
            return flight.connect(flight.Location.for_grpc_tcp(host, port), generic_options=options)
        return flight.connect(
            flight.Location.for_grpc_tls(host, port),
            tls_root_certs=tls.authority,
            cert_chain=tls.certificate,
            private_key=tls.key,
            override_hostname=names[0] if names else None,
            generic_options=options,
        )

    def _call(self, client: Any, calls: contextlib.ExitStack, command: str) -> tuple[Any, Any]:
        """Start a call, and wait for its first reply."""
        header = SECRET_HEADER.encode(), self._identity.secret.hex().encode()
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

    def _talk(self, client: Any, calls: contextlib.ExitStack) -> None:
        rank, interval_s = self._identity.rank, choose_interval_s(self._timeout_s)
        _, beats = self._call(client, calls, f"beats {rank} {interval_s}")
        listener = threading.Thread(target=self._listen, args=[beats], name=self.name, daemon=True)
        listener.start()
        try:
            writer, _ = self._call(client, calls, f"data {rank}")
            self.failure = None
            self.answered.set()
            with writer:
                writer.begin(_SCHEMA)
                self._pump(writer)
        finally:
            beats.cancel()
            listener.join(_CLOSE_DEADLINE_S)

    def _listen(self, beats: Any) -> None:
        with contextlib.suppress(*_STREAM_ERRORS):
            while True:
                self._peer.heartbeat.hear(beats.read_chunk().app_metadata.to_pybytes())

    def _pump(self, writer: Any) -> None:
        while True:
            try:
                head, data, _ = self._peer.outbox.take(STEP_DEADLINE_S)
            except TimeoutError:  # Two ranks of a long job may have nothing to say to each other.
                continue
            except OSError:
                return
            for start in range(0, max(data.size, 1), _FRAGMENT_BYTES):
                part = data[start : start + _FRAGMENT_BYTES]
                column = pa.Array.from_buffers(pa.uint8(), part.size, [None, part])
                is_last = _IS_LAST.pack(start + part.size == data.size)
                writer.write_with_metadata(pa.record_batch([column], _SCHEMA), is_last + head)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for replies in self._replies:
                replies.cancel()
            self._replies.clear()  # They hold the connection open.
        if not self.answered.is_set():
            self.failure = "the link is closed"
            self.answered.set()


class FlightPort:
    def __init__(self, identity: Identity, peers: Sequence[int]) -> None:
        self._identity = identity
        self._peers = {rank: _Peer() for rank in peers}
        self._callers: dict[int, _Caller] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        try:
            self._server = _Server(identity, self._peers, self._closed)
        except pa.ArrowException as error:
            raise OSError(f"cannot listen on {identity.host}: {error}") from error
        at, tls = (identity.host, self._server.port), identity.credentials
        self.address: Address = (*at, tls.name) if tls else at

    def connect(self, addresses: Mapping[int, Address], timeout_s: float) -> dict[int, Channel]:
        """From here on, a wait for a peer that has been silent for `timeout_s` fails."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            if self._closed.is_set():
                raise ConnectionError("the link is closed")
            for rank, address in addresses.items():
                self._callers[rank] = _Caller(self._identity, self._peers[rank], address, timeout_s)
                self._callers[rank].start()
        reasons = {}
        for rank, caller in self._callers.items():
            caller.answered.wait(deadline - time.monotonic())
            if failure := caller.failure:
                reasons[rank] = f"port {addresses[rank][1]}: {failure}"
        if reasons:
            raise UnreachableError(reasons)
        name = "stampflow-flight-watch"
        threading.Thread(target=self._watch, args=[timeout_s], name=name, daemon=True).start()
        return {rank: MailboxChannel(peer.outbox, peer.inbox) for rank, peer in self._peers.items()}

    def _watch(self, timeout_s: float) -> None:
        interval_s = choose_interval_s(timeout_s)
        while not self._closed.wait(interval_s):
            for peer in self._peers.values():
                peer.heartbeat.tick(interval_s, timeout_s)

    def close(self) -> None:
        """Let queued messages go out, but do not wait long for a peer that is frozen."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        deadline = time.monotonic() + _CLOSE_DEADLINE_S
        for peer in self._peers.values():
            peer.outbox.close()
            peer.inbox.close()
        for rank, caller in self._callers.items():
            if not (caller.failure or self._peers[rank].heartbeat.is_silent):
                caller.join(deadline - time.monotonic())
            caller.cancel()
        deadline = time.monotonic() + _CANCEL_DEADLINE_S
        for caller in self._callers.values():
            caller.join(deadline - time.monotonic())
        if stuck := [caller.address[:2] for caller in self._callers.values() if caller.is_alive()]:
            hang_up("far", stuck)
        hang_up("own", [self.address[:2]])
        name = "stampflow-flight-stop"
        stopping = threading.Thread(target=self._server.shutdown, name=name, daemon=True)
        stopping.start()
        stopping.join(_CLOSE_DEADLINE_S)
