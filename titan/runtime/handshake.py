"""Compares the ranks' software and settings through the store, before there is a process group that could hang."""

import hashlib
import json
import os
import time
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from titan import __version__
from titan.runtime import torchrun
from titan.runtime.agreement import Disagreement, Facts, require_same
from titan.runtime.rendezvous import PREFIX, TELLING_S, as_refusal, confirm_refusal
from titan.runtime.store_client import StoreClient, WorkerThread
from titan.runtime.torchrun import Nodes
from titan.spec.failure import Failure

# titan's launcher names a file here. The node's first rank removes it once no other node waits for this one.
PENDING_VARIABLE = "TITAN_HANDSHAKE_PENDING"


def software() -> Facts:
    """Returns the versions that all ranks must share. Two checkouts can have one version, so it adds a source hash."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return {"titan's version": f"{__version__} (source {digest.hexdigest()[:8]})", "torch's version": torch.__version__}


def open_job_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Connects to the store that torchrun's variables name. Returns it, this rank and the world size."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        store = dist.PrefixStore(
            f"launch-{_launch_number(dist.PrefixStore('titan-launches', store), rank, size)}", store
        )
    return dist.PrefixStore(PREFIX, store), rank, size


def _launch_number(store: dist.Store, rank: int, size: int) -> int:
    """Returns a number that all ranks of this launch share, and no earlier launch had.

    torchrun keeps its store through restarts, and its TORCHELASTIC_RESTART_COUNT differs between nodes. So each rank
    draws a ticket, and rank 0 answers it with the number.
    """
    if rank:
        number = int(store.get(f"answer-{store.add('tickets', 1)}"))
        store.add(f"informed-{number}", 1)
        return number
    number = store.add("launches", 1)

    def answer(own: dist.Store) -> None:
        while own.add(f"informed-{number}", 0) < size - 1:
            for ticket in range(own.add("answered", 0) + 1, own.add("tickets", 0) + 1):
                own.set(f"answer-{ticket}", str(number))
                own.add("answered", 1)
            time.sleep(0.02)

    with closing(WorkerThread("tickets")) as thread:  # a rank that refuses to start may never draw one
        thread.submit(partial(answer, store.clone()))  # type: ignore[attr-defined]
    return number


def shake_hands(store: dist.Store, rank: int, size: int, facts: Facts) -> None:
    """Waits for all ranks, and raises an error if their `facts` differ or one of them refuses to start.

    If all agree, each rank makes a few small requests, however many ranks there are.
    """
    store = dist.PrefixStore("handshake", store)
    text = json.dumps(facts)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    store.set(digest, text)
    store.append("digests", f"{rank}:{digest} ")  # type: ignore[attr-defined]
    store.add(f"holders-{digest}", 1)
    _store_barrier(store, "written", size)
    if store.add(f"holders-{digest}", 0) >= size:
        _note_end()
        return
    if store.check(["refusal"]):
        failure = Failure.from_json(store.get("refusal").decode())
        _confirm_as_rank(store)
        _note_end()
        raise Disagreement(
            failure.cause, remedy=failure.remedy, kind=failure.kind, ranks=failure.ranks, hosts=failure.hosts
        )
    digests = dict(entry.split(":") for entry in store.get("digests").decode().split())
    versions = {each: json.loads(store.get(each)) for each in set(digests.values())}
    with suppress(RuntimeError):  # the store ends with the first node, so that node waits until the others have read it
        _store_barrier(store, "read", size)
    _note_end()
    by_rank = [versions[digests[str(each)]] for each in range(size)]
    require_same(by_rank, "Give every node the same settings and software")


def refuse_handshake(failure: Failure) -> None:
    """Tells the ranks of the other nodes why this node cannot start. It is for jobs that torchrun started."""

    def tell() -> None:
        store = dist.PrefixStore("handshake", open_job_store(timedelta(seconds=TELLING_S))[0])
        store.compare_set("refusal", "", as_refusal(failure, torchrun.place().node_rank).to_json())
        store.set("written", "")  # releases the ranks that wait for this one
        _confirm_as_rank(store)

    with suppress(RuntimeError, ValueError, TimeoutError), closing(WorkerThread("refusal")) as thread:
        thread.submit(tell).result(TELLING_S)


def release_handshake(store: StoreClient, nodes: Nodes, failure: Failure) -> None:
    """Tells the ranks of the other nodes that this node's ranks have failed, if they still wait in the handshake.

    This node's launcher calls it, since a rank that dies while it starts has no watchdog yet.
    """
    with suppress(RuntimeError):
        if store.has("handshake/written") and not store.has("handshake/refusal"):
            return
        store.claim("handshake/refusal", as_refusal(failure, nodes.rank).to_json())
        store.set("handshake/written", "")
        confirm_refusal(store, nodes, "handshake/")


def _note_end() -> None:
    """Tells this node's launcher that the handshake is over, so that it does not call `release_handshake`.

    Node 0 may have closed the store by the time of that call, and torch would then print a C++ stack trace.
    """
    if PENDING_VARIABLE in os.environ and torchrun.place().local_rank == 0:
        Path(os.environ[PENDING_VARIABLE]).unlink(missing_ok=True)


def _confirm_as_rank(store: dist.Store) -> None:
    """Notes that this node knows. Rank 0 waits until all nodes do, because the store ends with its node."""
    place = torchrun.place()
    with suppress(RuntimeError):
        if place.local_rank == 0:
            store.set(f"informed-{place.node_rank}", "")
        if place.rank == 0:
            store.wait([f"informed-{node}" for node in range(place.node_count)], timedelta(seconds=TELLING_S))


def _store_barrier(store: dist.Store, name: str, size: int) -> None:
    if store.add(f"{name}-count", 1) == size:
        store.set(name, "")
    store.wait([name])
