"""Links between hosts, through a proxy that can stop forwarding: heartbeats, closing and TLS."""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow.flight
import pytest

from stampflow.accumulators.exchange import Exchange
from stampflow.actors.links import flight, tcp_channel
from stampflow.actors.mesh import Mesh, Topology, WorkerAddress
from stampflow.core.errors import ClusterError, LinkError
from stampflow.core.group import QUEUE_MESSAGES
from support import REPOSITORY, in_threads, wait_until

SECRET = b"only the job knows these bytes.."
WORKERS = [WorkerAddress("127.0.0.2", "a", 0), WorkerAddress("127.0.0.3", "b", 0)]
TIMEOUT_S = 0.6
LINK_THREADS = "stampflow-flight", "stampflow-tcp"


@pytest.fixture(params=["tcp", "flight"])
def topology(request):
    return Topology(WORKERS, request.param, SECRET, TIMEOUT_S, 30)


@pytest.fixture
def patient(topology):
    return replace(topology, connect_timeout_s=30)


class Proxy(threading.Thread):
    """Forwards to one address. While it is cut, connections stay open and nothing moves."""

    def __init__(self, target):
        super().__init__(daemon=True)
        self._target, self._listener = target[:2], socket.create_server(("127.0.0.1", 0))
        self.address = (*self._listener.getsockname(), *target[2:])
        self.is_cut = self._is_closed = False
        self.delay_s, self.seen = 0, bytearray()
        self.start()

    def run(self):
        other = {}
        with self._listener, contextlib.ExitStack() as sockets:
            while not self._is_closed:
                # A connection that is full holds up no other.
                has_room = select.select([], other.values(), [], 0)[1]
                sources = [source for source, sink in other.items() if sink in has_room]
                watched = [] if self.is_cut else [self._listener, *sources]
                for ready in select.select(watched, [], [], 0.02)[0]:
                    if ready is self._listener:
                        near = sockets.enter_context(ready.accept()[0])
                        far = sockets.enter_context(socket.create_connection(self._target, 10))
                        other |= {near: far, far: near}
                    elif not self._forward(ready, other[ready]):
                        del other[ready]
                time.sleep(self.delay_s)

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            if data := source.recv(1 << 15):
                self.seen += data
                sink.sendall(data)
                return True
            sink.shutdown(socket.SHUT_WR)
        return False

    def close(self):
        self._is_closed = True
        self.join(10)


class Pair:
    """Two ranks, each behind a proxy."""

    def __init__(self, topology, second=None):
        self.meshes = [Mesh(0, topology), Mesh(1, second or topology)]
        self.proxies = [Proxy(mesh.addresses[topology.link]) for mesh in self.meshes]
        self.addresses = [{topology.link: proxy.address} for proxy in self.proxies]

    def connect(self):
        in_threads(lambda mesh: mesh.connect(self.addresses), self.meshes)
        return [mesh.group for mesh in self.meshes]

    def cut(self, is_cut=True):
        for proxy in self.proxies:
            proxy.is_cut = is_cut
        time.sleep(0.05)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        in_threads(Mesh.close, self.meshes)
        for proxy in self.proxies:
            proxy.close()


def flood(group):
    for stamp in range(5000):
        group.send(1 - group.rank, stamp, np.zeros(1 << 14))


def finds_peer_silent(mesh):
    transport = mesh._transports.get("flight")
    (peer,) = (transport._peers if transport else mesh.group._channels).values()
    return peer.is_silent


def list_link_threads():
    """Include the threads of gRPC that are in one of our handlers."""
    frames = sys._current_frames().values()
    stacks = [[frame for frame, _ in traceback.walk_stack(top)] for top in frames]
    busy = [s for s in stacks if any(f.f_code.co_filename == flight.__file__ for f in s)]
    return busy + [thread for thread in threading.enumerate() if thread.name in LINK_THREADS]


def test_a_cut_fails_both_kinds_of_wait_and_closing_leaves_nothing(topology, capfd):
    with Pair(topology) as pair, ThreadPoolExecutor(2) as threads:
        first, second = pair.connect()
        pair.cut()
        began = time.monotonic()
        for wait in [threads.submit(first.receive, 1, 0), threads.submit(flood, second)]:
            with pytest.raises(LinkError, match=r"(receive from|send to) .* silent for 0.6 s"):
                wait.result(20)
        assert TIMEOUT_S / 2 < time.monotonic() - began < 10
        began = time.monotonic()
        for mesh in pair.meshes:
            mesh.close()
        assert time.monotonic() - began < flight._CLOSE_DEADLINE_S
        wait_until(lambda: not list_link_threads(), 5)
    assert not capfd.readouterr().err


def test_closing_before_a_cut_is_noticed_leaves_nothing(patient, monkeypatch):
    monkeypatch.setattr(flight, "_CLOSE_DEADLINE_S", 0.2)
    monkeypatch.setattr(tcp_channel, "CLOSE_DEADLINE_S", 0.2)
    with Pair(patient) as pair:
        first, _ = pair.connect()
        pair.cut()
        first.send(1, 0, np.zeros(1 << 21))
        began = time.monotonic()
        for mesh in pair.meshes:
            mesh.close()
        wait_until(lambda: not list_link_threads(), 5)
        assert time.monotonic() - began < 5


def test_closing_wakes_a_rank_that_is_connecting_and_leaves_nothing(patient):
    with Pair(patient) as pair, ThreadPoolExecutor(1) as threads:
        pair.cut()
        connecting = threads.submit(pair.meshes[0].connect, pair.addresses)
        time.sleep(0.2)
        pair.meshes[0].close()
        with pytest.raises(LinkError, match="closed"):
            connecting.result(5)
        pair.meshes[1].close()
        wait_until(lambda: not list_link_threads(), 5)


def test_both_ends_notice_a_cut_of_one_connection_and_its_repair(topology):
    with Pair(topology) as pair:
        groups = pair.connect()
        pair.proxies[0].is_cut = True
        for group in groups:
            with pytest.raises(LinkError, match="silent"):
                group.receive(1 - group.rank, 0)
        pair.cut(False)
        wait_until(lambda: not any(map(finds_peer_silent, pair.meshes)), 10)
        assert in_threads(lambda group: Exchange(group, 1).sum(np.array(1)), groups) == [2, 2]


def test_a_long_step_and_a_full_inbox_are_not_silence(topology):
    sent, is_enough = [], threading.Event()

    def send_until_told(group):
        while not is_enough.is_set():
            group.send(1, len(sent), np.full(1 << 14, len(sent)))
            sent.append(time.monotonic())
        group.send(1, len(sent), np.array([-1]))

    with ThreadPoolExecutor(2) as threads, Pair(topology) as pair:
        first, second = pair.connect()
        answer = threads.submit(first.receive, 1, 0)
        sends = threads.submit(send_until_told, first)
        # How much the system buffers on top of the queue varies from run to run.
        wait_until(lambda: sent and time.monotonic() - sent[-1] > 2 * TIMEOUT_S)
        assert len(sent) > QUEUE_MESSAGES
        assert not sends.done()
        is_enough.set()
        stamp = 0
        while (value := second.receive(0, stamp)[0]) == stamp:
            stamp += 1
        assert (value, stamp) == (-1, len(sent))
        second.send(0, 0, np.array(7))
        assert answer.result(20) == 7


def test_large_messages_on_a_slow_network_are_not_silence(topology):
    with Pair(topology) as pair:
        groups = pair.connect()
        for proxy in pair.proxies:
            proxy.delay_s = 0.01
        began = time.monotonic()
        in_threads(lambda group: Exchange(group, 0).all_gather(np.zeros(1 << 22, "u1")), groups)
        assert time.monotonic() - began > 2 * TIMEOUT_S


PAUSED_RANK = f"""
import sys
from stampflow.actors.mesh import Mesh, Topology, WorkerAddress
mesh = Mesh(1, Topology({WORKERS}, sys.argv[1], {SECRET}, {TIMEOUT_S}, 30))
print(mesh.addresses[sys.argv[1]][1], flush=True)
mesh.connect([{{sys.argv[1]: ("127.0.0.2", int(input()), "stampflow")}}])
print(flush=True)
mesh.group.send(0, 1, mesh.group.receive(0, 1))
mesh.close()
"""


def test_a_frozen_rank_counts_as_silent_and_blames_no_peer_when_it_wakes(topology):
    mesh, pipes = Mesh(0, topology), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    link = topology.link
    with subprocess.Popen([sys.executable, "-c", PAUSED_RANK, link], text=True, **pipes) as child:
        try:
            port = int(child.stdout.readline())
            print(mesh.addresses[link][1], file=child.stdin, flush=True)
            mesh.connect([{}, {link: ("127.0.0.3", port, "stampflow")}])
            child.stdout.readline()
            time.sleep(0.1)
            os.kill(child.pid, signal.SIGSTOP)
            with pytest.raises(LinkError, match="silent"):
                mesh.group.receive(1, 0)
            time.sleep(TIMEOUT_S)
            os.kill(child.pid, signal.SIGCONT)
            time.sleep(TIMEOUT_S)
            wait_until(lambda: not finds_peer_silent(mesh), 10)
            mesh.group.send(1, 1, np.array(7))
            assert mesh.group.receive(1, 1) == 7
        finally:
            child.kill()
            mesh.close()


def test_a_failure_to_connect_names_only_the_peers_that_were_not_reached(topology):
    topology = replace(topology, addresses=[*WORKERS, WorkerAddress("127.0.0.4", "c", 0)])
    meshes = [Mesh(rank, topology) for rank in range(3)]
    addresses = [mesh.addresses for mesh in meshes]
    with socket.create_server(("127.0.0.1", 0)) as mute:
        addresses[1] = {topology.link: (*mute.getsockname(), "stampflow")}
        try:
            expected = r"worker 0 on 127.0.0.2 .* worker 1 on 127.0.0.3 .* any TCP port"
            with pytest.raises(LinkError, match=expected) as caught:
                meshes[0].connect(addresses)
        finally:
            in_threads(Mesh.close, meshes)
        assert caught.value.ranks == (0, 1)
        wait_until(lambda: not list_link_threads(), 5)


@pytest.mark.parametrize(
    ("tls", "reason"), [(False, "lacks the job's secret"), (True, "handshake")]
)
def test_no_error_log_or_repr_shows_a_secret(patient, capfd, tls, reason):
    other = replace(patient, secret=SECRET[::-1], tls=tls)
    with Pair(replace(patient, tls=tls), other) as pair:
        with pytest.raises(LinkError, match=f"(?i){reason}") as caught:
            pair.connect()
        transport = pair.meshes[0]._transports[patient.link]
        shown = repr([caught.value, caught.value.__cause__, vars(pair.meshes[0]), vars(transport)])
    shown += "".join(capfd.readouterr())
    for secret in (SECRET, other.secret):
        assert secret.decode() not in shown
        assert secret.hex() not in shown


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two TLS folders, each with a CA of its own, made by the commands in the docs."""
    if shutil.which("openssl") is None:
        pytest.skip("the openssl command, which makes the certificates, is not installed")
    page = (REPOSITORY / "docs" / "security.md").read_text()
    (commands,) = [b for b in re.findall(r"```sh\n(.*?)```", page, re.S) if "openssl" in b]
    homes = [tmp_path_factory.mktemp("tls") for _ in range(2)]
    for home in homes:
        subprocess.run(["sh", "-ec", commands], cwd=home, check=True, timeout=60)
    return [home / "tls" for home in homes]


@pytest.mark.parametrize("keys", ["the job's", "the user's", "none"])
def test_tls_hides_the_data_and_the_secret(patient, folders, keys):
    text, is_encrypted = b"a row that no one else may read", keys != "none"
    options = {"the user's": {"tls_dir": str(folders[0])}, "none": {"tls": False}}.get(keys, {})
    with Pair(replace(patient, **options)) as pair:
        gathered = in_threads(
            lambda g: Exchange(g, 0).all_gather(np.frombuffer(text, "u1")), pair.connect()
        )
    assert [part.tobytes() for parts in gathered for part in parts] == [text] * 4
    for proxy in pair.proxies:
        assert (text in proxy.seen) != is_encrypted
        is_shown = SECRET.hex().encode() in proxy.seen or SECRET in proxy.seen
        assert is_shown == (patient.link == "flight" and not is_encrypted)


def test_a_peer_from_another_ca_is_refused(patient, folders):
    with Pair(*(replace(patient, tls_dir=str(folder)) for folder in folders)) as pair:
        for mesh in pair.meshes:
            with pytest.raises(LinkError, match="from the same CA"):
                mesh.connect(pair.addresses)


@pytest.mark.parametrize("certified_by", ["our CA", "another CA", "no one"])
def test_the_server_checks_the_certificate_of_a_caller_who_has_the_secret(folders, certified_by):
    mesh = Mesh(0, Topology(WORKERS, "flight", SECRET, 30, tls_dir=str(folders[0])))
    host, port, name = mesh.addresses["flight"]
    options = {"tls_root_certs": (folders[0] / "ca.pem").read_bytes(), "override_hostname": name}
    if certified_by != "no one":
        folder = folders[certified_by == "another CA"]
        options["cert_chain"] = (folder / "cert.pem").read_bytes()
        options["private_key"] = (folder / "key.pem").read_bytes()
    headers = [(flight.SECRET_HEADER.encode(), SECRET.hex().encode())]
    # A caller who is let in learns that the server has no actions.
    error = NotImplementedError if certified_by == "our CA" else pyarrow.flight.FlightError
    with (
        contextlib.closing(mesh),
        pyarrow.flight.connect((host, port), **options) as client,
        pytest.raises(error),
    ):
        client.list_actions(pyarrow.flight.FlightCallOptions(headers=headers, timeout=10))


@pytest.mark.parametrize("name", ["ca.pem", "cert.pem", "key.pem"])
@pytest.mark.parametrize("fault", ["missing", "empty", "garbage", "foreign"])
def test_bad_tls_files_are_named_and_not_retried(folders, tmp_path, name, fault):
    folder = shutil.copytree(folders[0], tmp_path / "tls")
    contents = {"empty": b"", "garbage": b"\xff?", "foreign": (folders[1] / name).read_bytes()}
    (folder / name).unlink()
    if fault != "missing":
        (folder / name).write_bytes(contents[fault])
    with pytest.raises(ClusterError, match="node 127.0.0.3 .* Every node needs") as caught:
        Mesh(1, Topology(WORKERS, "tcp", SECRET, 30, tls_dir=str(folder)))
    assert not isinstance(caught.value, LinkError)
    assert name in str(caught.value).partition("Every node")[0]


def test_tcp_notices_a_cut_of_its_messages_while_heartbeats_get_through(monkeypatch):
    with Pair(Topology(WORKERS, "tcp", SECRET, TIMEOUT_S, 30)) as pair:
        first, second = pair.connect()
        monkeypatch.setattr(first._channels[1]._writer, "write", lambda: time.sleep(0.01))
        first.send(1, 0, np.array(7))
        with pytest.raises(LinkError, match="silent for 0.6 s"):
            second.receive(0, 0)
        monkeypatch.undo()
