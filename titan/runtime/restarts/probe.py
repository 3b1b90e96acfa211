"""Tells whether one launcher can reach another over the network, and whether the other is awake. No torch."""

import socket
import socketserver
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from titan.runtime.restarts.plan import Member

TIMEOUT_S = 3
_LONGEST_LINE = 64


class Responder(socketserver.ThreadingTCPServer):
    """Answers each probe with the id of this launcher's shared folder. Port 0 takes a free port."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = socket.SOMAXCONN

    def __init__(self, folder_id: str, port: int = 0) -> None:
        self.address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        super().__init__(("", port), _Answer)
        self.folder_id, self.port = folder_id, self.server_address[1]
        self.stranger = ""  # the address of a launcher that has another folder
        threading.Thread(target=self.serve_forever, args=(0.1,), name="responder", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Answer(socketserver.StreamRequestHandler):
    server: Responder
    timeout = TIMEOUT_S

    def handle(self) -> None:
        with suppress(OSError):
            theirs = _parse(self.rfile.readline(_LONGEST_LINE))
            if theirs is None:
                return
            self.wfile.write(_line(self.server.folder_id))
            if theirs != self.server.folder_id:
                self.server.stranger = self.client_address[0].removeprefix("::ffff:")


def ask(address: str, port: int, folder_id: str) -> str | None:
    """Returns the folder id of the launcher at this address, or None if no launcher answers in time."""
    with suppress(OSError), socket.create_connection((address, port), TIMEOUT_S) as link, link.makefile("rb") as reply:
        link.sendall(_line(folder_id))
        return _parse(reply.readline(_LONGEST_LINE))
    return None


def unreachable(members: Sequence[Member], folder_id: str) -> list[str]:
    """Probes all `members` at once, and returns the ids of those that do not answer."""
    with ThreadPoolExecutor(256) as pool:
        answers = pool.map(lambda member: ask(member.address, member.port, folder_id), members)
        return [member.id for member, answer in zip(members, answers, strict=True) if answer != folder_id]


def _line(folder_id: str) -> bytes:
    return f"titan {folder_id}\n".encode()


def _parse(line: bytes) -> str | None:
    greeting, _, folder_id = line.decode(errors="replace").strip().partition(" ")
    return folder_id if greeting == "titan" else None
