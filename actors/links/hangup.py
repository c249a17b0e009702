"""Closing the TCP connections that gRPC would keep open for as long as a peer is frozen.

A Flight server's shutdown waits for its calls, and PyArrow cannot cancel one from the server's
side. A client can cancel, but not a write that is stuck in a full socket.
"""

import contextlib
import os
import socket
from collections.abc import Collection
from typing import Literal

#: Saying that a socket does not block keeps Python from changing its mode.
_NONBLOCKING = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def hang_up(end: Literal["local", "remote"], addresses: Collection[tuple[str, int]]) -> None:
    """Shut down this process's TCP connections that have this end at one of these addresses."""
    targets = {(prefix + host, port) for host, port in addresses for prefix in ("", "::ffff:")}

    def is_target(descriptor: int) -> bool:
        connection = socket.socket(type=_NONBLOCKING, fileno=descriptor)
        try:
            return (
                connection.family in (socket.AF_INET, socket.AF_INET6)
                and connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                and bool(remote := connection.getpeername())  # This raises for a listener.
                and (remote if end == "remote" else connection.getsockname())[:2] in targets
            )
        finally:
            connection.detach()

    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if is_target(descriptor):
                # The number may be reused at any moment, but a duplicate stays the same socket.
                with socket.socket(type=_NONBLOCKING, fileno=os.dup(descriptor)) as duplicate:
                    if is_target(duplicate.fileno()):
                        duplicate.shutdown(socket.SHUT_RDWR)
