"""Brings together the launchers of a job, one on each node, before any of them starts a rank.

A node that cannot start, for example because a file is missing there, tells the others why. They would otherwise wait
for it until their timeout.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from titan.runtime.network import allow_sockets_for
from titan.runtime.store_client import StoreClient, WorkerThread
from titan.runtime.torchrun import Nodes
from titan.spec.errors import InputError, TitanError, error_from
from titan.spec.failure import Failure
from titan.spec.lists import join_limited

PREFIX = "titan"  # of the keys in the store
TELLING_S = 60  # how long a node that cannot start stays, so that the other nodes can learn why
_REPLY_S = 120
_POLL_S = 0.1


@contextmanager
def connect_nodes(nodes: Nodes | None, timeout_s: float, hosted_by_torchrun: bool = False) -> Iterator[StoreClient]:
    """Connects to the store at the job's endpoint. Node 0 hosts it until the block ends, unless torchrun does."""
    store = _open_store(nodes, timeout_s, hosted_by_torchrun) if nodes else dist.HashStore()
    # If torchrun restarts a qualification, the store stays. A qualification fails on all nodes, so their counts agree.
    restart = f"-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}" if hosted_by_torchrun else ""
    with closing(StoreClient(store, PREFIX + restart, _REPLY_S)) as client:
        yield client


def _open_store(nodes: Nodes, timeout_s: float, hosted_by_torchrun: bool) -> dist.Store:
    host, port = split_endpoint(nodes.endpoint)
    allow_sockets_for(nodes.count)
    is_host = nodes.rank == 0 and not hosted_by_torchrun

    def connect() -> dist.Store:
        # With `multi_tenant`, torchrun's agent in this process shares the server, on the same port.
        timeout = timedelta(seconds=timeout_s)
        return dist.TCPStore(host, port, is_master=is_host, timeout=timeout, wait_for_workers=False, multi_tenant=True)

    try:
        with closing(WorkerThread("connect")) as thread:  # so that Ctrl-C ends the wait
            return thread.submit(connect).result(timeout_s)
    except (RuntimeError, TimeoutError) as error:
        if is_host:
            taken = _is_port_taken(port)
            cause = f"cannot listen at {nodes.endpoint}: {'the port is in use' if taken else error}"
            raise TitanError(cause, remedy="choose a free port of this node in --rdzv-endpoint") from None
        raise TitanError(
            f"cannot reach node 0 at {nodes.endpoint} within {timeout_s:g} s",
            remedy="check that node 0 is running, and that this node can reach it",
            kind="node_lost",
            hosts=[host],
        ) from None


def _is_port_taken(port: int) -> bool:
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


@contextmanager
def all_nodes_ready(nodes: Nodes, nproc: int, timeout_s: float) -> Iterator[StoreClient]:
    """Waits until every node is ready to start its ranks. Raises the failure of a node that is not."""
    end = time.monotonic() + timeout_s
    with connect_nodes(nodes, timeout_s) as store:
        try:
            failure = _wait_for_nodes(store, nodes, nproc, end, timeout_s)
        except RuntimeError:
            cause = "node 0 stopped before all nodes had joined"
            failure = Failure("node_lost", cause, "see its output", range(nproc), [split_endpoint(nodes.endpoint)[0]])
        if failure:
            raise error_from(failure)
        yield store


def _wait_for_nodes(store: StoreClient, nodes: Nodes, nproc: int, end: float, timeout_s: float) -> Failure | None:
    store.set(f"ready-{nodes.rank}", "")
    store.add("ready", 1)
    while store.add("ready", 0) < nodes.count:
        if store.has("refusal"):
            failure = Failure.from_json(store.get("refusal"))
            confirm_refusal(store, nodes)
            return failure
        if time.monotonic() > end:
            absent = [node for node in range(nodes.count) if not store.has(f"ready-{node}")]
            names = join_limited([f"node {node}" for node in absent], 8, ", ")
            return Failure(
                "node_lost",
                f"{names} did not join within comm.init_timeout_seconds={timeout_s:g}",
                f"check that every node is running and can reach {nodes.endpoint}",
                [node * nproc + local_rank for node in absent for local_rank in range(nproc)],
            )
        time.sleep(_POLL_S)
    return None


def tell_other_nodes(nodes: Nodes, failure: Failure) -> None:
    """Tells the other launchers why this node cannot start. It gives up after `TELLING_S`."""
    with suppress(TitanError, RuntimeError), connect_nodes(nodes, TELLING_S) as store:
        store.claim("refusal", as_refusal(failure, nodes.rank).to_json())
        confirm_refusal(store, nodes)


def as_refusal(failure: Failure, node: int) -> Failure:
    """Returns this node's failure as the other nodes report it."""
    host = socket.gethostname()
    return replace(failure, cause=f"node {node} ({host}) cannot start: {failure.cause}", hosts=[host])


def confirm_refusal(store: StoreClient, nodes: Nodes, prefix: str = "") -> None:
    """Notes that this node knows. Node 0 waits until all do, because the store ends with it."""
    with suppress(RuntimeError):
        store.set(f"{prefix}informed-{nodes.rank}", "")
        if nodes.rank == 0:
            store.wait_for([f"{prefix}informed-{node}" for node in range(nodes.count)], TELLING_S)


def split_endpoint(endpoint: str) -> tuple[str, int]:
    try:
        host, port = parse_rendezvous_endpoint(endpoint, default_port=0)
    except ValueError:
        port = 0
    if not port:
        raise InputError(f"--rdzv-endpoint {endpoint} is not HOST:PORT; name node 0 and a free port, as in node0:29500")
    return host, port


def next_endpoint(endpoint: str) -> str:
    """Returns the same host with a port that is free now. Only node 0 can call it."""
    dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack else socket.AF_INET
    with socket.create_server(("", 0), family=family, dualstack_ipv6=dual_stack) as probe:
        return f"{endpoint.rpartition(':')[0]}:{probe.getsockname()[1]}"
