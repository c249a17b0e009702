"""Connecting every pair of a job's ranks, each by the link that suits it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import LinkError
from .group import LinkedGroup
from .links.channel import Channel, Transport, TransportConfig, UnreachableError
from .links.in_process import InProcessTransport
from .links.shared_memory import SharedMemoryTransport
from .links.tcp import TcpTransport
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
    #: "auto", or a key of `_TRANSPORTS`.
    link: str
    secret: bytes = field(repr=False)
    #: How long a peer may take to connect, and how long it may then be silent between hosts.
    connect_timeout_s: float
    message_timeout_s: float = STEP_DEADLINE_S
    #: Whether links between hosts are encrypted.
    tls: bool = True
    #: A folder on every node with `ca.pem`, `cert.pem` and `key.pem`, in place of the job's keys.
    tls_dir: str | None = None
    #: The first and the last port for those links.
    ports: tuple[int, int] | None = None

    def link_between(self, a: int, b: int) -> str:
        if self.link != "auto":
            return self.link
        can_share = self.addresses[a].node == self.addresses[b].node and sys.platform == "linux"
        return "shared_memory" if can_share else "tcp"


def _open_flight(config: TransportConfig, peers: Sequence[int]) -> Transport:
    """Import Flight only now: gRPC is slow to load, and most jobs do not need it."""
    from .links.flight import FlightTransport

    return FlightTransport(config, peers)


#: Each link, in the order of connecting: the wait for a far peer must not hold up a near one.
_TRANSPORTS: dict[str, Callable[[TransportConfig, Sequence[int]], Transport]] = {
    "in_process": InProcessTransport,
    "shared_memory": SharedMemoryTransport,
    "tcp": TcpTransport,
    "flight": _open_flight,
}
_BETWEEN_HOSTS = {"tcp", "flight"}
#: The links that join processes, which a `Cluster` can be asked for.
REMOTE_LINKS = tuple(link for link in _TRANSPORTS if link != "in_process")


class Mesh:
    """One rank's transports. Every rank makes one, learns the others' `addresses`, and connects."""

    def __init__(self, rank: int, topology: Topology) -> None:
        self._rank, self._topology = rank, topology
        self._peers: dict[str, list[int]] = {}
        for peer in range(len(topology.addresses)):
            if peer != rank:
                self._peers.setdefault(topology.link_between(rank, peer), []).append(peer)
        host = topology.addresses[rank].host
        credentials = None if topology.tls_dir is None else read_credentials(topology.tls_dir, host)
        if topology.tls and credentials is None and _BETWEEN_HOSTS & self._peers.keys():
            from .links.certificates import derive_credentials  # One host does not need it.

            credentials = derive_credentials(topology.secret)
        config = TransportConfig(rank, host, topology.secret, credentials, topology.ports)
        self._transports: dict[str, Transport] = {}
        try:
            for link in sorted(self._peers, key=list(_TRANSPORTS).index):
                self._transports[link] = _TRANSPORTS[link](config, self._peers[link])
        except OSError as error:
            for transport in self._transports.values():
                transport.close()
            message = f"worker {rank} on {host} could not open a port: {error}"
            raise LinkError(message, ranks=(rank,)) from error
        self.addresses = {link: transport.address for link, transport in self._transports.items()}
        self.group = LinkedGroup()

    def connect(self, addresses: Sequence[dict[str, Any]]) -> None:
        """Replace `group` by the group of all ranks."""
        channels: dict[int, Channel] = {}
        for link, transport in self._transports.items():
            peer_addresses = {peer: addresses[peer][link] for peer in self._peers[link]}
            try:
                channels |= transport.connect(peer_addresses, self._topology.connect_timeout_s)
            except OSError as error:
                for channel in channels.values():
                    channel.close()
                reasons = dict.fromkeys(peer_addresses, str(error))
                if isinstance(error, UnreachableError):
                    reasons = error.reasons
                raise self._failure(link, reasons) from error
        is_networked = bool(_BETWEEN_HOSTS & self._transports.keys())
        self.group = LinkedGroup(
            self._rank, channels, self._topology.message_timeout_s, is_networked
        )

    def _failure(self, link: str, reasons: dict[int, str]) -> LinkError:
        """Return the error for peers that could not be reached, with the reason for each."""
        workers = self._topology.addresses
        peers = " or ".join(
            f"worker {peer} on {workers[peer].host} ({reason})" for peer, reason in reasons.items()
        )
        remedy = self._transports[link].remedy
        if link in _BETWEEN_HOSTS and self._topology.tls_dir is not None:
            remedy += f", and have certificates from the same CA in {self._topology.tls_dir}"
        return LinkError(
            f"worker {self._rank} on {workers[self._rank].host} could not link by {link} to "
            f"{peers}. {remedy}",
            ranks=(self._rank, *reasons),
        )

    def close(self) -> None:
        self.group.close()
        for transport in self._transports.values():
            transport.close()
