"""Addresses, ports and interfaces: how the ranks find rank 0, and why they can't."""

import contextlib
import errno
import ipaddress
import logging
import socket
import time
from collections.abc import Iterable

import psutil

from hpc.errors import Problem

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_ANY_PORT = 9


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def source_address(peer: str) -> str | None:
    """Return the address from which this machine would reach `peer`. No packet is sent."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(peer, _ANY_PORT, type=socket.SOCK_DGRAM)
        for family, kind, _, _, address in sorted(found, key=lambda f: f[0] != socket.AF_INET):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def address_for(peers: Iterable[str]) -> str:
    """Return an address of this machine that others can reach.

    The route to a peer is the best guide, since a host's own name often resolves to loopback.
    """
    for name in (*peers, socket.gethostname()):
        address = source_address(name)
        if address and not is_loopback(address):
            return address
    return socket.gethostname()


def interface_towards(peer: str) -> str | None:
    source = source_address(peer)
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == source for address in addresses):
            return str(name)
    return None


def reserve_port(wanted: int = 0) -> socket.socket:
    """Bind a free port without listening on it.

    While the socket is open the kernel gives the port to no other job, and yet torch's server,
    which also sets SO_REUSEADDR, can listen on it.
    """
    reservation = socket.socket()
    try:
        reservation.bind(("", wanted))
    except (OSError, OverflowError):
        reservation.bind(("", 0))
        log.warning(
            f"port {wanted} is in use, so the ranks meet at {reservation.getsockname()[1]}."
        )
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def wait_for_port(host: str, port: int, timeout_s: float) -> None:
    """Return once rank 0 accepts connections, or say whether name, route or port is at fault."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            left_s = min(10, max(1, deadline - time.monotonic()))
            socket.create_connection((host, port), timeout=left_s).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise Problem(
                    f"could not reach rank 0 at {host}, port {port}, in {timeout_s:g} s: "
                    + explain(error)
                ) from None
            time.sleep(0.1)
        else:
            return


def explain(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve.\nSet MASTER_ADDR to its IP address."
    if error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return "there is no route to it.\nSet MASTER_ADDR to an address that every node can reach."
    if isinstance(error, ConnectionRefusedError):
        return "the port refused.\nRank 0 never started, or a firewall rejects the port."
    if isinstance(error, TimeoutError | PermissionError):
        return (
            "the port gave no answer.\nA firewall must let the nodes reach each other's TCP ports."
        )
    return f"{error.strerror}."
