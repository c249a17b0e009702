"""Reading a node's TLS files, and checking them before a link does, whose errors name no cause."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ClusterError

_REMEDY = (
    "Every node needs ca.pem, cert.pem and key.pem in that folder; docs/security.md has the "
    "commands that make them"
)
_HANDSHAKE_TURNS = 4


@dataclass(frozen=True, repr=False)
class Credentials:
    """The contents of a node's TLS files."""

    ca_certificate: bytes
    certificate: bytes
    key: bytes
    #: A name that the certificate is valid for. Peers ask for this and not for the node's address,
    #: so that a certificate serves wherever its node comes up.
    name: str

    def make_context(self, *, is_server: bool) -> ssl.SSLContext:
        """Return the context of one end, which demands the other's certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        if is_server:
            context.num_tickets = 0
        context.load_verify_locations(cadata=self.ca_certificate.decode())
        with _as_path(self.certificate) as certificate, _as_path(self.key) as key:
            context.load_cert_chain(certificate, key)
        return context


@contextlib.contextmanager
def _as_path(contents: bytes) -> Iterator[str]:
    """Yield a path from which a few kilobytes can be read once. They touch no disk."""
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as file:
            file.write(contents)
        yield f"/dev/fd/{source}"


def read_credentials(folder: str, node: str) -> Credentials:
    """Read a node's TLS files. Raise `ClusterError` unless it could connect to itself."""
    paths = ca, cert, key = [Path(folder, name) for name in ("ca.pem", "cert.pem", "key.pem")]

    def unusable(path: Path, problem: str) -> ClusterError:
        return ClusterError(f"node {node} cannot use TLS: {path} {problem}. {_REMEDY}")

    contents = {}
    for path in paths:
        try:
            contents[path] = path.read_bytes()
        except OSError as error:
            raise unusable(path, f"cannot be read ({error.strerror})") from None
    for path in (ca, cert):
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except OSError:
            raise unusable(path, "is not a PEM certificate") from None
    client, server = (
        ssl.SSLContext(protocol) for protocol in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)
    )
    for context in (client, server):
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_verify_locations(ca)
        try:
            # With no password at all, OpenSSL would ask the terminal for one.
            context.load_cert_chain(cert, key, password="")
        except OSError:
            raise unusable(key, "is not the key of cert.pem, in PEM with no passphrase") from None
    try:
        name = _find_name(_handshake(client, server))
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", None) or error.reason
        problem = f"is not valid under ca.pem for both a server and a client ({reason})"
        raise unusable(cert, problem) from None
    if name is None:
        raise unusable(cert, "has no DNS name or IP address in its subjectAltName")
    return Credentials(contents[ca], contents[cert], contents[key], name)


def _handshake(client: ssl.SSLContext, server: ssl.SSLContext) -> dict[str, Any]:
    """Connect the two in memory, and return the fields of the server's certificate."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    for end in ends * _HANDSHAKE_TURNS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert() or {}


def _find_name(certificate: dict[str, Any]) -> str | None:
    """Return a name that a certificate is valid for, by the rule that gRPC follows."""
    subject = [pair for part in certificate.get("subject", ()) for pair in part]
    for kind, name in certificate.get("subjectAltName") or subject:
        if kind in ("DNS", "IP Address", "commonName"):
            return str(name).replace("*", "stampflow")
    return None
