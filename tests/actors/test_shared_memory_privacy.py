"""Who can reach a shared-memory link, and what it leaves behind."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from stampflow.actors.links.channel import Message, TransportConfig, UnreachableError
from stampflow.actors.links.shared_memory import Region, SharedMemoryTransport
from support import in_threads, wait_until

SECRET = b"only-the-job-knows-these-bytes.."


@pytest.fixture
def transports():
    pair = [SharedMemoryTransport(TransportConfig(rank, "", SECRET), [1 - rank]) for rank in (0, 1)]
    yield pair
    for transport in pair:
        transport.close()


def link(transports):
    return in_threads(
        lambda r: transports[r].connect({1 - r: transports[1 - r].address}, 10)[1 - r], [0, 1]
    )


def make_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def become_another_user(monkeypatch):
    """The kernel still reports the true uid of each socket, which is no longer 'ours'."""
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)


def test_the_secret_is_not_sent_to_another_user(transports, monkeypatch):
    become_another_user(monkeypatch)
    with pytest.raises(UnreachableError, match="worker 0.*another user"):
        transports[1].connect({0: transports[0].address}, 10)
    with transports[0]._listener.accept()[0] as connection:
        assert connection.recv(100) == b""


def test_the_secret_is_not_accepted_from_another_user(transports, monkeypatch):
    channels = transports[1].connect({0: transports[0].address}, 10)
    become_another_user(monkeypatch)
    with pytest.raises(UnreachableError, match="worker 1: no answer"):
        transports[0].connect({1: transports[1].address}, 0.2)
    with pytest.raises(ConnectionError):
        channels[0].receive(10)


def test_stray_callers_hold_up_no_one_and_the_listener_then_closes(transports):
    with contextlib.ExitStack() as strays:
        for hello in [None] * 30 + [b"", b"?", b"x" * 40, b"x" * 5000, SECRET + b"\x09" * 8]:
            stray = strays.enter_context(make_socket())
            stray.connect(transports[0].address)
            if hello is not None:
                stray.send(hello)
        with make_socket() as brief:
            brief.connect(transports[0].address)
        first, second = link(transports)
    first.send(Message.wrap(0, 0, np.array(7)), 10)
    assert second.receive(10).unwrap()[2] == 7
    with make_socket() as late, pytest.raises(ConnectionRefusedError):
        late.connect(transports[0].address)


def test_closing_wakes_a_transport_that_waits_for_its_peers(transports):
    threading.Timer(0.1, transports[0].close).start()
    with pytest.raises(OSError, match="Bad file descriptor|Invalid argument|closed"):
        transports[0].connect({1: transports[1].address}, 30)


def test_a_lent_region_is_mapped_read_only(transports):
    first, second = link(transports)
    lent = Region.allocate(10_000, "int64")
    first.send(Message.wrap(0, 0, lent, is_lent=True), 10)
    message = second.receive(10)
    lent[0] = 7
    assert message.unwrap()[2][0] == 7
    maps = Path("/proc/self/maps").read_text().splitlines()
    (line,) = [line for line in maps if line.startswith(f"{message.data.address:x}-")]
    assert line.split()[1] == "r--s"


LINKED_RANKS = f"""
import numpy as np
from stampflow.actors.links.channel import TransportConfig, Message
from stampflow.actors.links.shared_memory import Region, SharedMemoryTransport
configs = [TransportConfig(rank, "", {SECRET}) for rank in (0, 1, 0)]
transports = [SharedMemoryTransport(config, [1 - config.rank]) for config in configs]
sender = transports[1].connect({{0: transports[0].address}}, 10)[0]
receiver = transports[0].connect({{1: transports[1].address}}, 10)[1]
for is_lent in (False, True):
    sender.send(Message.wrap(0, 0, Region.allocate(10_000, "int64"), is_lent), 10)
    receiver.receive(10)
print(transports[2].address[1:], flush=True)
input()
"""


def test_nothing_has_a_file_or_outlives_a_crash():
    command, pipe = [sys.executable, "-c", LINKED_RANKS], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            name = child.stdout.readline().strip()
            # The list is read in parts, and can skip a line while other sockets close.
            wait_until(lambda: f"@{name}".encode() in Path("/proc/net/unix").read_bytes(), 10)
            maps = Path(f"/proc/{child.pid}/maps").read_text().splitlines()
        finally:
            child.kill()
    shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared
    assert all(line.endswith("/memfd:stampflow (deleted)") for line in shared)
    assert SECRET.decode() not in name
    assert SECRET.hex() not in name
    assert name.encode() not in Path("/proc/net/unix").read_bytes()
