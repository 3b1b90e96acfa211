"""Models and tokenizers from the hub's cache, with no hub to ask, and from a hub on loopback."""

import json
import socket
import threading
from http.server import ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from tests.data.test_stream import COMMIT, Hub
from tests.tiny import TINY, flags, tiny_config
from titan.checkpoint.tensors import Piece
from titan.cli.main import main
from titan.data.records.hub import HubRecords
from titan.data.sft.templates import named_templates
from titan.data.tokenizers.files import find_tokenizer_file
from titan.models.decoder import Decoder
from titan.runtime.progress import pieces_done
from titan.spec.errors import InputError
from titan.spec.model import model_shape
from titan.workloads.hf.config import hf_config
from titan.workloads.hf.files import INDEX_FILE, check_weights, required_file
from titan.workloads.hf.generation import read_generation
from titan.workloads.hf.weights import load_hf_weights, write_hf_weights

NAME = "acme/tiny"
SHAPE = model_shape(tiny_config().model)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of NAME's files in an offline cache, as `hf download` leaves it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--acme--tiny"
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return folder


def go_online(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(snapshot, monkeypatch):
    class Gated(Hub):
        def send_file(self, name):
            status = 500 if name == self.server.failing else self.server.refusal
            return self.reply(b"", status) if status else super().send_file(name)

    with ThreadingHTTPServer(("127.0.0.1", 0), Gated) as server:
        server.files, server.broken, server.refusal, server.failing = {}, set(), None, None
        go_online(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def write_model(folder, file_bytes=100_000):
    """Returns its weights, by titan's names."""
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in Decoder(SHAPE).named_parameters()}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    write_hf_weights(folder, SHAPE, weights.__getitem__, torch.float32, file_bytes)
    (folder / "config.json").write_text(json.dumps(hf_config(SHAPE, 32)))
    return weights


def move_to(hub, snapshot):
    for path in list(snapshot.iterdir()):
        hub.files[path.name] = path.read_bytes()
        path.unlink()


def loaded(like):
    weights = {name: torch.zeros_like(weight) for name, weight in like.items()}
    load_hf_weights(NAME, SHAPE, {name: Piece.of(weight) for name, weight in weights.items()})
    return weights


@pytest.mark.parametrize(("file_bytes", "is_sharded"), [(100_000, True), (10**9, False)])
def test_a_cached_model_loads_offline(snapshot, file_bytes, is_sharded):
    weights = write_model(snapshot, file_bytes)
    assert (snapshot / INDEX_FILE).exists() == is_sharded
    check_weights(NAME)
    torch.testing.assert_close(loaded(weights), weights, rtol=0, atol=0)


@pytest.mark.parametrize("command", ["train", "validate", "tune"])
@pytest.mark.parametrize("cached", [True, False])
def test_a_missing_shard_is_named_before_anything_starts(snapshot, tmp_path, capsys, command, cached):
    write_model(snapshot)
    (shard := max(snapshot.glob("*.safetensors"))).unlink()
    job = TINY | {"checkpoint.initial_load_path": NAME if cached else snapshot, "job.dump_folder": tmp_path / "out"}
    own = {"validate": ["--validation.dataset=synthetic", "--validation.steps=1"], "tune": [f"--out={tmp_path}/tuned"]}
    assert main([command, *flags(job), *own.get(command, [])]) == 2
    said = capsys.readouterr().err
    assert shard.name in said and "auth login" not in said
    assert ("HF_HUB_OFFLINE is set; run `hf download acme/tiny`" in said) == cached
    assert not list(tmp_path.rglob("run.json"))


def test_a_hub_that_cannot_be_reached_is_not_taken_for_a_refusal(snapshot, monkeypatch):
    weights = write_model(snapshot)
    monkeypatch.setattr("time.sleep", lambda _seconds: None)  # between the client's retries
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        go_online(monkeypatch, deaf.getsockname()[1])
        torch.testing.assert_close(loaded(weights), weights, rtol=0, atol=0)
        max(snapshot.glob("*.safetensors")).unlink()
        with pytest.raises(InputError, match=r"not in the cache at .* cannot be reached .* run `hf download"):
            check_weights(NAME)


@pytest.mark.parametrize("file_bytes", [100_000, 10**9])
def test_the_check_asks_the_hub_and_downloads_no_weights(snapshot, hub, file_bytes):
    weights = write_model(snapshot, file_bytes)
    move_to(hub, snapshot)
    check_weights(NAME)
    assert not list(snapshot.glob("*.safetensors"))
    torch.testing.assert_close(loaded(weights), weights, rtol=0, atol=0)


def test_downloading_and_reading_weights_count_as_progress(snapshot, hub):
    weights = write_model(snapshot, 10**9)
    move_to(hub, snapshot)
    at_first = pieces_done()
    required_file(NAME, "model.safetensors")
    downloaded = pieces_done()
    loaded(weights)
    assert at_first < downloaded <= pieces_done() - len(weights)


@pytest.mark.parametrize("status", [401, 403])
def test_only_a_refusal_advises_logging_in(hub, status):
    hub.refusal = status
    with pytest.raises(InputError, match="hf auth login"):
        check_weights(NAME)


@pytest.mark.parametrize("file", ["tokenizer.model", "original/tokenizer.model"])
def test_offline_a_tokenizer_is_found_under_any_of_its_names(snapshot, file):
    (snapshot / "original").mkdir()
    (snapshot / file).touch()
    if file == "tokenizer.model":
        with pytest.raises(InputError, match=r"tokenizer_config\.json is not in the cache"):
            find_tokenizer_file(NAME)
        (snapshot / "tokenizer_config.json").touch()
    assert find_tokenizer_file(NAME) == snapshot / file


@pytest.mark.parametrize(
    ("failing", "read"),
    [
        ("added_tokens.json", find_tokenizer_file),
        ("chat_template.jinja", find_tokenizer_file),
        ("chat_template.jinja", named_templates),
        ("generation_config.json", read_generation),
    ],
)
def test_a_failed_request_for_settings_is_not_taken_for_a_missing_file(hub, monkeypatch, failing, read):
    monkeypatch.setattr("time.sleep", lambda _seconds: None)  # between the client's retries
    hub.files |= dict.fromkeys(["tokenizer.json", "tokenizer_config.json", "config.json", failing], b"{}")
    hub.failing = failing
    with pytest.raises(InputError, match=failing):
        read(NAME)
    hub.failing = None
    assert read(NAME)


def test_offline_a_file_that_the_hub_has_denied_having_is_not_needed(snapshot, hub, monkeypatch):
    hub.files["tokenizer.json"] = b"{}"
    online = find_tokenizer_file(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_tokenizer_file(NAME) == online


def test_offline_a_hub_data_set_is_refused_for_that(snapshot, local_only, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set.*titan prepare"):
        HubRecords("acme/texts", "train")
