"""The wrapped waits are seen, leave other threads running, and are unwrapped again."""

import threading
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from titan.parallel.collectives import all_gather
from titan.torch_private.waits import as_a_wait, watching_waits


def waits_seen(world):
    spans, inside, x = [], threading.Event(), torch.ones(2)

    @contextmanager
    def span():
        spans.append(None)
        inside.set()
        yield

    def gather():
        return all_gather(x, world.size, dist.group.WORLD.group_name)

    def elsewhere():
        (thread := threading.Thread(target=world.largest, args=[0])).start()
        thread.join()

    def excused():
        with as_a_wait():
            pass

    def seen():
        calls = {
            "operator": gather,
            "blocking": lambda: dist.all_reduce(x.clone()),
            "message": lambda: (dist.irecv if world.rank else dist.isend)(x, 1 - world.rank).wait(),
            "excused": excused,
            "elsewhere": elsewhere,
        }
        return [name for name, call in calls.items() if (spans.clear(), call(), bool(spans))[2]]

    with watching_waits(span, world.device):
        # Rank 1 joins only when a thread of rank 0 has run during rank 0's wait.
        if world.rank == 0:
            threading.Thread(target=lambda: (inside.wait(), threading.Event().wait(0.05), world.largest(0))).start()
        else:
            world.largest(0)
        assert gather().tolist() == [1] * 4
        during = seen()
    return during, seen()


def test_every_kind_of_wait_is_seen_only_in_its_own_thread_and_only_within_the_block():
    assert run_ranks(waits_seen, 2) == [(["operator", "blocking", "message", "excused"], [])] * 2
