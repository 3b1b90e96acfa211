"""Several nodes on one machine: each has its own network namespace and hostname, and a cable to one bridge.

The program itself must run in new namespaces, which `enter_own_network` arranges. Nothing in them reaches the outside.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_INSIDE = "TITAN_OWN_NETWORK"
UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--mount")


def enter_own_network() -> None:
    """Starts this program again in new user, network and mount namespaces, unless it is in them already."""
    if _INSIDE not in os.environ:
        os.execvpe(UNSHARE[0], [*UNSHARE, *sys.orig_argv], os.environ | {_INSIDE: "1"})


def _ip(words: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, "ip", *words.split()], check=True)


@dataclass(frozen=True)
class Host:
    name: str
    prefix: tuple[str, ...]  # runs the command that follows it on this host

    def cut(self) -> None:
        """Drops all packets silently, as a failed switch port does."""
        _ip(f"link set {self.name} nomaster")

    def mend(self) -> None:
        _ip(f"link set {self.name} master switch")
        _ip("neighbour flush all", self.prefix)


@contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    """Yields the hosts node0, node1 and so on, which resolve each other's names."""
    with ExitStack() as stack:
        names = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        addresses = {"localhost": "127.0.0.1"} | {f"node{number}": f"10.7.0.{number + 1}" for number in range(count)}
        names.writelines(f"{address} {name}\n" for name, address in addresses.items())
        # torch's store looks up each client, by the IPv6 form of its address.
        names.writelines(f"::ffff:{address} {name}-mapped\n" for name, address in addresses.items())
        names.write("::1 ip6-localhost\n")
        names.flush()
        subprocess.run(["mount", "--bind", names.name, "/etc/hosts"], check=True)
        stack.callback(subprocess.run, ["umount", "/etc/hosts"], check=True)
        _ip("link set lo up")
        _ip("link add switch up type bridge")
        stack.callback(_ip, "link delete switch")
        yield [stack.enter_context(_host(number)) for number in range(count)]


@contextmanager
def _host(number: int) -> Iterator[Host]:
    name = f"node{number}"
    # The namespaces live as long as this process, which ends when its input closes.
    with subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE) as holder:
        while Path(f"/proc/{holder.pid}/comm").read_text() != "cat\n":
            time.sleep(0.01)
        prefix = ("nsenter", f"--target={holder.pid}", "--net", "--uts")
        _ip(f"link add {name} up master switch type veth peer name eth0 netns {holder.pid}")
        for words in ("link set lo up", f"address add 10.7.0.{number + 1}/24 dev eth0", "link set eth0 up"):
            _ip(words, prefix)
        subprocess.run([*prefix, "hostname", name], check=True)
        try:
            yield Host(name, prefix)
        finally:
            _ip(f"link delete {name}")
