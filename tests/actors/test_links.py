"""What is particular to one link."""

import socket

import numpy as np
import pyarrow as pa
import pyarrow.flight
import pytest

from stampflow.accumulators.exchange import Exchange
from stampflow.actors.links import flight
from stampflow.actors.links.channel import TransportConfig
from stampflow.actors.links.shared_memory import SharedMemoryTransport
from stampflow.actors.mesh import Mesh, Topology, WorkerAddress
from stampflow.core.errors import LinkError
from support import in_threads, run_ranks

SECRET = b"s" * 32


@pytest.mark.parametrize("offered", [None, b"t" * 32])
def test_flight_refuses_a_call_without_the_secret_before_reading_its_data(offered):
    transport = flight.FlightTransport(TransportConfig(0, "127.0.0.1", SECRET), [1])
    headers = [(flight.SECRET_HEADER.encode(), offered.hex().encode())] if offered else []

    def call(client):
        descriptor = pyarrow.flight.FlightDescriptor.for_command("data 1")
        options = pyarrow.flight.FlightCallOptions(headers=headers, timeout=30)
        writer, reader = client.do_exchange(descriptor, options)
        with writer:
            writer.begin(pa.schema([("data", pa.uint8())]))
            batch = pa.record_batch({"data": pa.array([7], pa.uint8())})
            writer.write_with_metadata(batch, b"\x01")
            reader.read_chunk()

    try:
        with (
            pyarrow.flight.connect(transport.address) as client,
            pytest.raises(pyarrow.flight.FlightUnauthenticatedError),
        ):
            call(client)
        with pytest.raises(TimeoutError):  # Still open, and empty.
            transport._peers[1].inbox.get(0.01)
    finally:
        transport.close()


def test_a_transport_of_another_job_cannot_be_joined():
    ours, theirs = (
        flight.FlightTransport(TransportConfig(r, "127.0.0.1", b"%d" % r), [1 - r]) for r in (0, 1)
    )
    try:
        with pytest.raises(ConnectionError, match="cannot reach worker 1.*secret"):
            ours.connect({1: theirs.address}, 30)
    finally:
        ours.close()
        theirs.close()


def test_shared_memory_admits_no_peer_without_the_secret():
    ours, theirs = (
        SharedMemoryTransport(TransportConfig(r, "", b"%d" % r * 32), [1 - r]) for r in (0, 1)
    )
    theirs.connect({0: ours.address}, 5)
    with pytest.raises(ConnectionError, match="worker 1: no answer"):
        ours.connect({1: theirs.address}, 0.3)
    ours.close()
    theirs.close()


def test_flight_sends_a_large_tensor_in_fragments(monkeypatch):
    monkeypatch.setattr(flight, "_FRAGMENT_BYTES", 1000)
    for size in (124, 125, 126, 1000):
        gathered = run_ranks(
            2, lambda group, n=size: Exchange(group, 0).all_gather(np.arange(n)), "flight"
        )
        np.testing.assert_array_equal(gathered, [[np.arange(size)] * 2] * 2)


def test_shared_memory_segments_are_reused():
    def talk(group):
        for stamp in range(200):
            Exchange(group, stamp).all_gather(np.zeros(1000 + 500 * stamp))
        return len(group._channels[1 - group.rank]._outgoing)

    assert max(run_ranks(2, talk, "shared_memory")) <= 3


def test_links_follow_the_nodes_and_their_given_addresses(monkeypatch):
    """Two jobs at once, on two 'nodes' whose host name would resolve to another address."""
    monkeypatch.setattr(socket, "gethostbyname", lambda _name: pytest.fail("a name was looked up"))
    workers = [
        WorkerAddress("127.0.0.2", "a", 0),
        WorkerAddress("127.0.0.2", "a", 0),
        WorkerAddress("127.0.0.3", "b", 0),
    ]
    jobs = [
        [Mesh(r, Topology(workers, "auto", b"%d" % j, 30, 30)) for r in range(3)] for j in (0, 1)
    ]
    assert [sorted(mesh.addresses) for mesh in jobs[0]] == [["shared_memory", "tcp"]] * 2 + [
        ["tcp"]
    ]
    bound = [mesh.addresses["tcp"][:2] for job in jobs for mesh in job]
    assert [host for host, _ in bound] == [worker.host for worker in workers] * 2
    assert len(set(bound)) == 6
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(bound[0])

    def run(pair):
        mesh = jobs[pair[0]][pair[1]]
        mesh.connect([peer.addresses for peer in jobs[pair[0]]])
        return int(Exchange(mesh.group, 0).sum(np.array(10 ** pair[0])))

    try:
        assert in_threads(run, [(j, r) for j in (0, 1) for r in range(3)]) == [3] * 3 + [30] * 3
    finally:
        in_threads(Mesh.close, jobs[0] + jobs[1])


@pytest.mark.parametrize("link", ["tcp", "flight"])
@pytest.mark.parametrize("host", ["127.0.0.5", "::1"])
def test_workers_listen_within_the_given_ports(link, host):
    ports = 23_456, 23_457
    topology = Topology([WorkerAddress(host, "a", 0)] * 2, link, SECRET, 30, ports=ports)
    for _ in range(2):  # A later job finds them free again.
        meshes = [Mesh(rank, topology) for rank in range(2)]
        try:
            assert {mesh.addresses[link][1] for mesh in meshes} == set(ports)
            with pytest.raises(LinkError, match="none from 23456 to 23457 is free"):
                Mesh(0, topology)
            in_threads(lambda mesh, all=meshes: mesh.connect([m.addresses for m in all]), meshes)
            assert in_threads(lambda m: Exchange(m.group, 0).sum(np.array(1)), meshes) == [2, 2]
        finally:
            in_threads(Mesh.close, meshes)


@pytest.mark.parametrize("tls", [False, True])
def test_strangers_on_its_port_do_not_hold_tcp_up(tls):
    topology = Topology([WorkerAddress("127.0.0.1", "a", 0)] * 2, "tcp", SECRET, 10, tls=tls)
    meshes = [Mesh(rank, topology) for rank in range(2)]
    address = meshes[0].addresses["tcp"][:2]
    with socket.create_connection(address, 10), socket.create_connection(address, 10) as talker:
        talker.sendall((1).to_bytes(8, "little") + bytes(48))  # It claims to be rank 1.
        in_threads(lambda mesh: mesh.connect([m.addresses for m in meshes]), meshes)
        assert in_threads(lambda m: Exchange(m.group, 0).sum(np.array(1)), meshes) == [2, 2]
        in_threads(Mesh.close, meshes)
