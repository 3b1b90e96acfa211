"""Cache entries are built once, appear whole, and survive damage and killed builders."""

import hashlib
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from titan.data.file_hashes import content_hash
from titan.runtime.build_cache import build_once
from titan.spec.errors import TitanError


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_a_damaged_cached_hash_is_computed_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "a.txt").write_bytes(b"words")
    content_hash(text)
    damage(next(tmp_path.glob("cache/files/*/found.json")))
    assert content_hash(text) == hashlib.sha256(b"words").hexdigest()


def test_two_nodes_that_do_not_share_locks_both_get_a_complete_entry(tmp_path, monkeypatch):
    entry = tmp_path / "entry"

    def fast(into):
        for name in ("first", "second"):
            (into / name).write_text("fast")

    def slow(into):
        (into / "first").write_text("slow")
        (tmp_path / ".entry.lock").unlink()  # so the other node gets a lock of its own
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with ThreadPoolExecutor(1) as other_node:
            other_node.submit(build_once, entry, fast).result()
        assert (into / "first").read_text() == "slow"
        (into / "second").write_text("slow")

    assert build_once(entry, slow) == entry
    assert {file.name: file.read_text() for file in entry.iterdir()} == {"first": "fast", "second": "fast"}
    assert list(tmp_path.iterdir()) == [entry]


def test_only_scratch_folders_of_dead_local_processes_are_removed(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        here = socket.gethostname()
    kept = [f".entry.partial.{here}.1", f".entry.partial.another-node.{ended.pid}"]
    for name in (*kept, f".entry.partial.{here}.{ended.pid}"):
        (tmp_path / name).mkdir()
    build_once(tmp_path / "entry", lambda into: (into / "file").touch())
    assert {path.name for path in tmp_path.iterdir()} == {"entry", *kept}


def test_an_unreadable_source_is_not_reported_as_a_cache_error(tmp_path):
    with pytest.raises(TitanError, match=f"cannot use {tmp_path}/source.txt: No such file"):
        build_once(tmp_path / "cache/entry", lambda _into: (tmp_path / "source.txt").read_text())
