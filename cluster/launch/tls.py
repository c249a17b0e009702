"""TLS for a lasting cluster, with certificates that each node derives from the cluster's token."""

import asyncio
import contextlib
import hashlib
import os
import socket
import ssl
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ...actors.links.certificates import derive_credentials
from ...actors.links.tls import Credentials
from ..addresses import CONNECT_TIMEOUT_S

#: A relayed connection ends once one direction has been idle for this long.
_IDLE_S = 600.0


def derive_from_token(token: str, names: Sequence[str] = ("stampflow",)) -> Credentials:
    """The token is stretched, since anyone who sees a certificate can test guesses against it."""
    secret = hashlib.scrypt(token.encode(), salt=b"stampflow cluster", n=1 << 14, r=8, p=1)
    return derive_credentials(secret, names)


def has_own_tls() -> bool:
    """Whether the user has set up Ray's TLS with certificates of their own."""
    return os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")


def probe_tls(server: tuple[str, int], token: str | None) -> Literal["ours", "other", "none"]:
    """Return which TLS a server speaks: this token's, another, or none. It sends no secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2", "http/1.1"])
    if token is not None:
        context.load_verify_locations(cadata=derive_from_token(token).ca_certificate.decode())
    with (
        socket.create_connection(server, CONNECT_TIMEOUT_S) as connection,
        context.wrap_socket(connection, do_handshake_on_connect=False) as stream,
    ):
        try:
            stream.do_handshake()
        except ssl.SSLCertVerificationError:
            return "other"
        except (ssl.SSLError, ConnectionError):
            # Before TLS 1.3, a server that wants our certificate ends the handshake, after its own.
            return "ours" if stream.cipher() else "none"
        return "ours"


def relay_https(listener: socket.socket, certificate: Path, key: Path) -> None:
    """Serve TLS on a thread, and pass each connection on to the same port on loopback.

    Ray's jobs server has no TLS of its own, and each request to it holds the token.
    """
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await asyncio.wait_for(reader.read(1 << 16), _IDLE_S):
                writer.write(data)
                await asyncio.wait_for(writer.drain(), _IDLE_S)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            replies, server = await asyncio.open_connection("localhost", listener.getsockname()[1])
            await asyncio.gather(copy(reader, server), copy(replies, writer))

    async def serve() -> None:
        await (await asyncio.start_server(relay, sock=listener, ssl=context)).serve_forever()

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
