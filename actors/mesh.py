"""Joining the ranks of a job into a group, each pair by the link that suits it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import LinkError
from .group import LinkedGroup
from .links.channel import Channel, Identity, Port, UnreachableError
from .links.in_process import InProcessPort
from .links.shared_memory import SharedMemoryPort
from .links.tls import read_credentials


@dataclass(frozen=True)
class WorkerAddress:
    """Where a worker runs. Workers with the same `node` can share memory."""

    host: str
    node: str
    pid: int


@dataclass(frozen=True)
class Topology:
    """How the ranks of one job reach each other. The driver gives every rank the same."""

    addresses: Sequence[WorkerAddress]
    #: "auto", or a key of `_PORTS`.
    link: str
    secret: bytes = field(repr=False)
    #: How long a peer may take to connect, and how long it may then be silent on a Flight link.
    connect_timeout_s: float
    message_timeout_s: float = STEP_DEADLINE_S
    #: A folder on every node with `ca.pem`, `cert.pem` and `key.pem`, to encrypt Flight links.
    tls_dir: str | None = None

    def link_between(self, a: int, b: int) -> str:
        if self.link != "auto":
            return self.link
        can_share = self.addresses[a].node == self.addresses[b].node and sys.platform == "linux"
        return "shared_memory" if can_share else "flight"


def _open_flight_port(identity: Identity, peers: Sequence[int]) -> Port:
    from .links.flight import FlightPort  # Loading gRPC is slow, and one host does not need it.

    return FlightPort(identity, peers)


#: In the order of connecting: a rank that waits for a far peer must not keep a near one waiting.
_PORTS: dict[str, Callable[[Identity, Sequence[int]], Port]] = {
    "in_process": InProcessPort,
    "shared_memory": SharedMemoryPort,
    "flight": _open_flight_port,
}
#: The links that join processes, which a `Cluster` can be asked for.
REMOTE_LINKS = tuple(link for link in _PORTS if link != "in_process")


class Mesh:
    """One rank's ports. Every rank makes one, learns the others' `addresses`, and connects."""

    def __init__(self, rank: int, topology: Topology) -> None:
        self._rank, self._topology = rank, topology
        self._peers: dict[str, list[int]] = {}
        for peer in range(len(topology.addresses)):
            if peer != rank:
                self._peers.setdefault(topology.link_between(rank, peer), []).append(peer)
        host = topology.addresses[rank].host
        credentials = None if topology.tls_dir is None else read_credentials(topology.tls_dir, host)
        identity = Identity(rank, host, topology.secret, credentials)
        self._ports: dict[str, Port] = {}
        try:
            for link in sorted(self._peers, key=list(_PORTS).index):
                self._ports[link] = _PORTS[link](identity, self._peers[link])
        except OSError as error:
            for port in self._ports.values():
                port.close()
            message = f"worker {rank} on {host} could not open a port: {error}"
            raise LinkError(message, ranks=(rank,)) from error
        self.addresses = {link: port.address for link, port in self._ports.items()}
        self.group = LinkedGroup()

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        """Replace `group` by the group of all ranks."""
        channels: dict[int, Channel] = {}
        for link, port in self._ports.items():
            theirs = {peer: addresses[peer][link] for peer in self._peers[link]}
            try:
                channels |= port.connect(theirs, self._topology.connect_timeout_s)
            except OSError as error:
                for channel in channels.values():
                    channel.close()
                reasons = dict.fromkeys(theirs, str(error))
                if isinstance(error, UnreachableError):
                    reasons = error.reasons
                raise self._failure(link, reasons) from error
        self.group = LinkedGroup(self._rank, channels, self._topology.message_timeout_s)

    def _failure(self, link: str, reasons: dict[int, str]) -> LinkError:
        workers = self._topology.addresses
        peers = " or ".join(
            f"worker {peer} on {workers[peer].host} ({reason})" for peer, reason in reasons.items()
        )
        remedy = "Nodes must be able to reach each other on any TCP port"
        if link != "flight":
            remedy = 'The two must share a host, a user and a network namespace, or use "flight"'
        elif self._topology.tls_dir is not None:
            remedy += f", and have certificates from the same CA in {self._topology.tls_dir}"
        return LinkError(
            f"worker {self._rank} on {workers[self._rank].host} could not link by {link} to "
            f"{peers}. {remedy}",
            ranks=(self._rank, *reasons),
        )

    def close(self) -> None:
        self.group.close()
        for port in self._ports.values():
            port.close()
