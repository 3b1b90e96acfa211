"""The ranks compare their software and their settings through the store, before there is a group that could hang."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from titan import __version__
from titan.runtime.agreement import Facts, require_same


def software() -> Facts:
    """Two checkouts have the same version number, so the source is compared too."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("[!.]*.py")):
        digest.update(path.read_bytes())
    return {"titan's version": f"{__version__} (source {digest.hexdigest()[:8]})", "torch's version": torch.__version__}


def shake_hands(store: dist.Store, rank: int, size: int, facts: Facts) -> None:
    """Where all agree, it costs a rank a few small requests, however many there are."""
    text = json.dumps(facts)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    store.set(digest, text)
    store.append("roll", f"{rank}:{digest} ")  # type: ignore[attr-defined]
    store.add(f"holders-{digest}", 1)
    _meet(store, "written", size)
    if store.add(f"holders-{digest}", 0) >= size:
        return
    roll = dict(entry.split(":") for entry in store.get("roll").decode().split())
    versions = {each: json.loads(store.get(each)) for each in set(roll.values())}
    with suppress(RuntimeError):  # the store ends with the first node, which must therefore wait for the others
        _meet(store, "read", size)
    require_same([versions[roll[str(each)]] for each in range(size)], "Give every node the same settings and software")


def _meet(store: dist.Store, name: str, size: int) -> None:
    if store.add(f"{name}-count", 1) == size:
        store.set(name, "")
    store.wait([name])
