"""Data, tokenizers, initial weights and exports in a real S3 server, compared with the same files on a disk."""

import json
import struct

import numpy as np
import pytest

from tests.checkpoint.jobs import SAVING, curve, job, token_file, train, word_tokenizer
from tests.tiny import TINY, flags
from titan.cli.main import main
from titan.data.open_split import open_corpus
from titan.data.precheck import check_inputs
from titan.data.sources.resolve import path_source
from titan.spec.errors import InputError

pytestmark = pytest.mark.slow


def write_text(path, first):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [" ".join(f"w{2 + (first + line * word) % 250}" for word in range(30)) for line in range(40)]
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    word_tokenizer(root / "words")
    for number, name in enumerate(["train-0", "train-1", "validation"]):
        write_text(root / f"text/{name}.jsonl", number)
    write_text(root / "text-2/other.jsonl", 7)
    token_file(root / "ids.npy", 3000)
    np.arange(2000, dtype="<u2").clip(max=255).tofile(root / "web.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 1, 2)
    (root / "web.idx").write_bytes(header + struct.pack("<iqqq", 2000, 0, 0, 1))
    assert main(["prepare", str(root / "text"), f"--tokenizer={root}/words", f"--out={root}/prepared"]) == 0
    return root


@pytest.fixture
def stored(s3, url, files):
    s3.upload(files, url)
    s3.fail()
    return url


def downloads(s3):
    requests = [one["request"] for one in s3.fail()]
    return {request.rstrip("?").rpartition("/")[2] for request in requests if "list-type" not in request}


def test_every_kind_of_path_gives_the_data_that_it_gives_on_disk(stored, files, tmp_path):
    def fingerprint(root, key, value, split="train"):
        value = [entry.format(root) for entry in value] if isinstance(value, list) else f"{root}/{value}"
        return open_corpus(job(tmp_path, {"model.tokenizer_path": f"{root}/words", key: value}), 256, split).fingerprint

    paths = ["text/", "text/train-1.jsonl", "text*/*[0r].jsonl", "ids.npy", "web", "web.bin", "prepared"]
    cases = [("training.dataset_path", path) for path in paths]
    cases += [("training.mixture", ["3:{}/text-2", "1:{}/ids.npy"]), ("validation.dataset_path", "text", "validation")]
    found = [fingerprint(stored, *case) for case in cases]
    assert found == [fingerprint(files, *case) for case in cases] and len(set(found)) == 7


def test_only_the_files_of_a_split_are_downloaded_and_only_when_they_change(s3, stored, tmp_path):
    check_inputs(job(tmp_path, {"training.dataset_path": f"{stored}/text"}))
    assert downloads(s3) == set()
    path_source(f"{stored}/text")
    assert downloads(s3) == {"train-0.jsonl", "train-1.jsonl"}
    s3.put(f"{stored}/text/train-1.jsonl", changed := s3.get(f"{stored}/text/train-1.jsonl").replace(b"w2", b"w3"))
    s3.fail()
    assert path_source(f"{stored}/text").files[1].read_bytes() == changed and downloads(s3) == {"train-1.jsonl"}


def test_bad_data_paths_are_named_by_their_urls(s3, stored):
    with pytest.raises(InputError, match=f"{stored}/tex matches no object"):
        path_source(f"{stored}/tex")
    with pytest.raises(InputError, match=f"holds the prepared folder {stored}/prepared;"):
        path_source(stored)


def test_a_run_an_export_and_a_second_run_in_a_store_equal_those_on_disk(s3, stored, files, tmp_path, capsys):
    def chain(root, name):
        dump, out = tmp_path / name, root if name == "store" else tmp_path
        data = {"training.dataset_path": f"{root}/text", "training.steps": 2, "checkpoint.async_mode": "disabled"}
        own = data | {"model.tokenizer_path": f"{root}/words", "checkpoint.folder": f"{out}/run"}
        records = [train(dump, own)]
        assert main(["export", f"{out}/run", f"{out}/model"]) == 0
        for source in ("model", "run"):
            start = {"checkpoint.initial_load_path": f"{out}/{source}", "checkpoint.enable": False}
            records.append(train(dump / source, data, start))
        capsys.readouterr()
        scoring = {"validation.dataset_path": f"{root}/text", "validation.steps": 1, "job.dump_folder": dump}
        assert main(["validate", "--json", *flags(TINY | SAVING | own | scoring)]) == 0
        return [curve(record) for record in records], json.loads(capsys.readouterr().out)["validation_loss"]

    assert chain(stored, "store") == chain(files, "disk")
    exported = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert {name: s3.get(f"{stored}/model/{name}") for name in s3.keys(f"{stored}/model")} == exported
    uploads = [one["request"] for one in s3.fail() if one["request"].startswith("PUT") and "/model/" in one["request"]]
    assert uploads[-1].endswith("/config.json?")
    assert main(["export", f"{stored}/run", f"{stored}/model"]) == 2
    assert "is not an empty folder" in capsys.readouterr().err


def test_a_lora_run_has_its_base_checkpoints_and_adapter_in_a_store(url, tmp_path):
    train(tmp_path / "full", {"training.steps": 1})
    assert main(["export", str(tmp_path / "full"), f"{url}/base"]) == 0
    on_base = {"checkpoint.initial_load_path": f"{url}/base", "training.steps": 1}
    stored = on_base | {"lora.rank": 2, "checkpoint.folder": f"{url}/run"}
    train(tmp_path / "lora", stored)
    assert list(curve(train(tmp_path / "lora", stored, {"training.steps": 3}))) == [2, 3]
    assert main(["export", f"{url}/run", f"{url}/adapter", "--adapter"]) == 0
    assert main(["export", f"{url}/run", f"{url}/merged"]) == 0
    adapted = train(tmp_path / "adapted", on_base, {"lora.initial_load_path": f"{url}/adapter"})
    merged = train(tmp_path / "merged", on_base, {"checkpoint.initial_load_path": f"{url}/merged"})
    assert curve(adapted) == pytest.approx(curve(merged), abs=1e-5)
    assert curve(adapted) != pytest.approx(curve(train(tmp_path / "base", on_base)), abs=1e-4)


def test_prepare_takes_a_url(stored, files, tmp_path):
    assert main(["prepare", f"{stored}/text", "--tokenizer", f"{stored}/words", f"--out={tmp_path}/out"]) == 0
    assert (tmp_path / "out/tokens.bin").read_bytes() == (files / "prepared/tokens.bin").read_bytes()
