import hashlib

import pytest

from titan.data.cache import content_hash


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_a_damaged_finding_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "a.txt").write_bytes(b"words")
    content_hash(text)
    damage(next(tmp_path.glob("cache/files/*/found.json")))
    assert content_hash(text) == hashlib.sha256(b"words").hexdigest()
