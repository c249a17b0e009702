"""Parsing, resolving and probing the host:port of a Ray head."""

import ipaddress
import socket

CONNECT_TIMEOUT_S = 5.0


def split_address(address: str) -> tuple[str, int]:
    if "://" in address:
        raise ValueError("give the head's host:port; Ray Client addresses are not supported")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("an address is host:port")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(ip: str, port: int) -> socket.socket:
    """Return a socket that listens at an IP address of either version."""
    family = socket.AF_INET6 if ipaddress.ip_address(ip).version == 6 else socket.AF_INET
    return socket.create_server((ip, port), family=family)


def check_reachable(address: str) -> str:
    """Raise `OSError` unless `address` accepts a connection, and return this end's IP address.

    Ray would retry a wrong address for minutes.
    """
    with socket.create_connection(split_address(address), CONNECT_TIMEOUT_S) as connection:
        return str(connection.getsockname()[0])


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def resolve(address: str) -> set[tuple[str, int]]:
    """Return every IP address and port that `address` may mean."""
    host, port = split_address(address)
    matches = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {(str(socket_address[0]), port) for *_, socket_address in matches}
