"""The link between hosts: a kept-open Arrow Flight stream in each direction.

Flight's reads and writes have no deadline of their own. So threads make them, and ranks wait only
on the mailboxes in between. A call without the job's secret is refused before its data is read.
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

from ...core.threads import STEP_DEADLINE_S
from .channel import Channel, Identity, Mailbox, MailboxChannel, Message

SECRET_HEADER = "x-stampflow-secret"

#: A gRPC message cannot exceed 2 GiB, so a larger tensor goes in fragments.
_FRAGMENT_BYTES = 1 << 28
_CLOSE_DEADLINE_S = 2.0
_SCHEMA = pa.schema([pa.field("data", pa.uint8(), False)])
_IS_LAST = struct.Struct("?")


class _SecretCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, secret: bytes) -> None:
        self._expected = secret.hex().encode()

    def start_call(self, _info: Any, headers: Mapping[str, list[str]]) -> None:
        offered = "".join(headers.get(SECRET_HEADER, [])).encode()
        if not hmac.compare_digest(offered, self._expected):
            raise flight.FlightUnauthenticatedError("this call lacks the job's secret")


class _Server(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, host: str, secret: bytes, inboxes: Mapping[int, Mailbox]) -> None:
        self._inboxes = inboxes
        location = flight.Location.for_grpc_tcp(host, 0)
        super().__init__(location, middleware={"secret": _SecretCheck(secret)})

    def do_exchange(self, _context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        inbox = self._inboxes[int(descriptor.command)]
        try:
            writer.write_metadata(b"ready")
            fragments = []
            for batch, metadata in reader:
                column, head = batch.column(0), metadata.to_pybytes()
                fragments.append(column.buffers()[1][: len(column)] if len(column) else b"")
                if _IS_LAST.unpack_from(head)[0]:
                    data = fragments[0] if len(fragments) == 1 else b"".join(fragments)
                    inbox.put(Message(head[_IS_LAST.size :], pa.py_buffer(data)), STEP_DEADLINE_S)
                    fragments = []
        except (OSError, pa.ArrowException):
            pass  # The rank learns of it from the closed inbox.
        finally:
            inbox.close()


class _Sender(threading.Thread):
    """Opens a stream to one peer, and writes an outbox to it."""

    def __init__(self, identity: Identity, address: tuple[str, int]) -> None:
        super().__init__(name="stampflow-flight", daemon=True)
        self._identity, self._address = identity, address
        self._replies: Any = None
        self.outbox = Mailbox()
        self.answered = threading.Event()
        self.failure: Exception | None = None

    def run(self) -> None:
        location = flight.Location.for_grpc_tcp(*self._address)
        header = SECRET_HEADER.encode(), self._identity.secret.hex().encode()
        try:
            # gRPC would send a job's traffic to whatever proxy the environment names.
            with flight.connect(
                location, generic_options=[("grpc.enable_http_proxy", 0)]
            ) as client:
                writer, self._replies = client.do_exchange(
                    flight.FlightDescriptor.for_command(str(self._identity.rank)),
                    flight.FlightCallOptions(headers=[header]),
                )
                self._replies.read_chunk()
                self.answered.set()
                with writer:
                    writer.begin(_SCHEMA)
                    self._pump(writer)
        except (OSError, StopIteration, pa.ArrowException) as error:
            self.failure = error
        finally:
            self.answered.set()
            self.outbox.close()

    def _pump(self, writer: Any) -> None:
        while True:
            try:
                head, data, _ = self.outbox.take(STEP_DEADLINE_S)
            except OSError:
                return
            for start in range(0, max(data.size, 1), _FRAGMENT_BYTES):
                part = data[start : start + _FRAGMENT_BYTES]
                column = pa.Array.from_buffers(pa.uint8(), part.size, [None, part])
                is_last = _IS_LAST.pack(start + part.size == data.size)
                writer.write_with_metadata(pa.record_batch([column], _SCHEMA), is_last + head)

    def cancel(self) -> None:
        if self.is_alive() and self._replies is not None:
            with contextlib.suppress(pa.ArrowException):
                self._replies.cancel()


class FlightPort:
    def __init__(self, identity: Identity, peers: Sequence[int]) -> None:
        self._identity = identity
        self._inboxes = {peer: Mailbox() for peer in peers}
        self._senders: dict[int, _Sender] = {}
        try:
            self._server = _Server(identity.host, identity.secret, self._inboxes)
        except pa.ArrowException as error:
            raise OSError(f"cannot listen on {identity.host}: {error}") from error
        self.address = identity.host, self._server.port

    def connect(
        self, addresses: Mapping[int, tuple[str, int]], timeout_s: float
    ) -> dict[int, Channel]:
        deadline = time.monotonic() + timeout_s
        self._senders = {peer: _Sender(self._identity, at) for peer, at in addresses.items()}
        for sender in self._senders.values():
            sender.start()
        for peer, sender in self._senders.items():
            if not sender.answered.wait(deadline - time.monotonic()) or sender.failure:
                host, port = addresses[peer]
                reason = sender.failure or "no answer"
                raise ConnectionError(f"cannot reach worker {peer} at {host}:{port}: {reason}")
        return {
            peer: MailboxChannel(sender.outbox, self._inboxes[peer])
            for peer, sender in self._senders.items()
        }

    def close(self) -> None:
        """Let queued messages go out, but do not wait long for a peer that is frozen."""
        deadline = time.monotonic() + _CLOSE_DEADLINE_S
        for mailbox in (*self._inboxes.values(), *(s.outbox for s in self._senders.values())):
            mailbox.close()
        for sender in self._senders.values():
            sender.join(deadline - time.monotonic())
            sender.cancel()
        stopping = threading.Thread(target=self._server.shutdown, daemon=True)
        stopping.start()
        stopping.join(_CLOSE_DEADLINE_S)
