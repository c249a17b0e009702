"""Ending connections that gRPC would keep for as long as a frozen peer does.

A Flight server's shutdown waits for its calls, and PyArrow cannot cancel one from the server's
side. A client can cancel, but not a write that is stuck in a full socket.
"""

import contextlib
import os
import socket
from collections.abc import Collection, Iterator
from typing import Literal

#: Saying that a socket does not block keeps Python from changing its mode.
_AS_IT_IS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def hang_up(end: Literal["own", "far"], addresses: Collection[tuple[str, int]]) -> None:
    """Shut down this process's TCP connections that have this end at one of these addresses."""
    spellings = {(prefix + host, port) for host, port in addresses for prefix in ("", "::ffff:")}

    def is_meant(connection: socket.socket) -> bool:
        if connection.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        # A listener has no far end, which raises.
        ends = {"own": connection.getsockname(), "far": connection.getpeername()}
        kind = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
        return kind == socket.SOCK_STREAM and ends[end][:2] in spellings

    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), _borrow(descriptor) as found:
            if is_meant(found):
                # The number may be reused at any moment, but a duplicate stays the same socket.
                with socket.socket(type=_AS_IT_IS, fileno=os.dup(descriptor)) as held:
                    if is_meant(held):
                        held.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _borrow(descriptor: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(type=_AS_IT_IS, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
