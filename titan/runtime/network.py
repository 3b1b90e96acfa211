"""Prepares a process for gloo's sockets: it picks the network interface and raises the limit on open files."""

import logging
import os
import resource
import socket
from ipaddress import ip_address
from typing import NamedTuple

import psutil

from titan.runtime import torchrun

log = logging.getLogger(__name__)

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"

_FILES_BESIDE_SOCKETS = 512
# A gloo group holds a socket to each other rank. A job has up to five groups of all ranks (default, host, data,
# checkpoint, and on a CPU the mesh's), and the rendezvous store holds two connections for each rank.
_SOCKETS_PER_RANK = 8


class Route(NamedTuple):
    source: str  # this host's address
    target: str

    @property
    def leaves_host(self) -> bool:
        return self.source != self.target and not ip_address(self.target).is_loopback


def route_to(host: str) -> Route:
    """Returns the route to `host` from the kernel's routing table. It connects a UDP socket, which sends nothing."""
    failure = OSError(f"{host} has no address")
    candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    # IPv4 comes first, as it does for gloo among the addresses of an interface.
    for family, kind, _, _, address in sorted(candidates, key=lambda one: one[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return Route(probe.getsockname()[0], probe.getpeername()[0])
        except OSError as error:
            failure = error
    raise failure


def bind_gloo_to(address: str) -> None:
    """Makes gloo use the interface with this address, unless the user has named one.

    Left alone, gloo listens on what the hostname resolves to. That is often 127.0.1.1, which no other node reaches.
    """
    if os.environ.get(GLOO_INTERFACE):
        return
    if interface := _interface_with(address):
        os.environ[GLOO_INTERFACE] = interface
    elif torchrun.place().local_rank == 0:
        log.warning(
            f"the route to the other nodes starts at {address}, but gloo cannot select that address by an interface "
            f"name, so it listens on the hostname's address; if the ranks do not connect, set {GLOO_INTERFACE}"
        )


def _interface_with(address: str) -> str | None:
    """Returns the name of the interface that has `address`, or None.

    A routed address on the loopback interface also gives None, because gloo would take 127.0.0.1 from that interface.
    """
    wanted = ip_address(address.partition("%")[0])
    for name, entries in psutil.net_if_addrs().items():
        of_ip = [entry for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        own = [ip_address(entry.address.partition("%")[0]) for entry in of_ip]
        is_loopback = any(one.is_loopback for one in own)
        if (is_loopback and wanted.is_loopback) or (not is_loopback and wanted in own):
            return name
    return None


def allow_sockets_for(ranks: int) -> None:
    """Raises the soft limit on open files. A job of a few hundred ranks needs more than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES_BESIDE_SOCKETS + _SOCKETS_PER_RANK * ranks
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if allowed < wanted and torchrun.place().local_rank == 0:
        log.warning(
            f"a job of {ranks:,} ranks may need {wanted:,} open files in each process, and the hard limit is {hard:,}; "
            "raise it (ulimit -Hn, or LimitNOFILE for a service) if the ranks fail with 'Too many open files'"
        )
