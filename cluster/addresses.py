"""Parsing, resolving and probing the host:port of a Ray head."""

import ipaddress
import socket

_CONNECT_TIMEOUT_S = 5.0


def split_address(address: str) -> tuple[str, int]:
    if "://" in address:
        raise ValueError("give the head's host:port; Ray Client addresses are not supported")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("an address is host:port")
    return host.strip("[]"), int(port)


def check_reachable(address: str) -> str:
    """Raise `OSError` unless `address` accepts a connection, and return this end's IP address.

    Ray would retry a wrong address for minutes.
    """
    with socket.create_connection(split_address(address), _CONNECT_TIMEOUT_S) as connection:
        return str(connection.getsockname()[0])


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def resolve(address: str) -> set[tuple[str, int]]:
    """Return every IP address and port that `address` may mean."""
    host, port = split_address(address)
    matches = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {(str(socket_address[0]), port) for *_, socket_address in matches}
