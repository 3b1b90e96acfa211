"""Only some settings take a URL, and its credentials are never written down."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.jobs import train
from tests.tiny import TINY, flags, run_python
from titan.cli.main import main
from titan.spec.errors import ConfigError
from titan.spec.load import DEFAULTS, load_config
from titan.spec.paths import URL_PATHS
from titan.spec.secrets import redact

PATH_KEYS = [key for key in DEFAULTS if key.endswith(("folder", "_path", ".dataset", "chat_template"))]


@pytest.mark.parametrize("key", [*PATH_KEYS, "training.mixture"])
@pytest.mark.parametrize(
    "url", ["s3:/bucket/run", "gs://bucket/run", "gs:/bucket/run", "https://ann:hunter2@example.com/a.txt"]
)
def test_a_url_of_another_kind_in_any_path_key_is_refused(key, url):
    with pytest.raises(ConfigError, match=f"{key} is the URL") as refusal:
        load_config(None, {key: ["1:builtin", f"2:{url}"] if key == "training.mixture" else url})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("key", sorted(set(PATH_KEYS) - set(URL_PATHS)))
def test_a_key_for_local_files_refuses_an_object_store(key):
    with pytest.raises(ConfigError, match=f"{key} is the URL s3://bucket/run, and must be a local path"):
        load_config(None, {key: "s3://bucket/run"})


@pytest.mark.parametrize("url", ["s3://ann:hun/ter2@bucket/run", "s3://host:9000/bucket", "s3://", "s3://b/../c"])
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(ConfigError, match="should have the form s3://BUCKET/KEY") as refusal:
        load_config(None, {"checkpoint.folder": url})
    assert "ter2" not in str(refusal.value)


def test_a_url_is_saved_to_in_the_background_unless_the_job_says_otherwise():
    remote = {"checkpoint.folder": "s3://bucket/run"}
    assert load_config(None, remote).checkpoint.async_mode == "async"
    assert load_config(None, remote | {"checkpoint.async_mode": "disabled"}).checkpoint.async_mode == "disabled"


@pytest.mark.parametrize("words", ["history s3://b/m", "prepare a.txt --out s3://b/t", "report a --out=s3://b/r"])
def test_a_url_in_an_argument_for_local_files_is_refused(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    assert "is the URL s3://b/" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_colons_and_a_home_folder_are_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    settings = {"job.dump_folder": "~/runs/12:30", "training.mixture": ["3:/data/web", "1:a/b@main:en"]}
    assert load_config(None, settings).job.dump_folder == "/home/ann/runs/12:30"


@given(st.text("abXY09!$%&*+,;=:@-._~'", min_size=1).map("pw{}wp".format))
def test_a_password_is_hidden_and_the_rest_stays(password):
    assert redact(f"GET http://ann:{password}@hub:80/a@b failed") == "GET http://***@hub:80/a@b failed"


def test_tokens_in_a_query_and_passwords_that_only_the_environment_delimits_are_hidden(monkeypatch):
    monkeypatch.setenv("https_proxy", "ann:se/cret@proxy:3128")
    assert redact("via ann:se/cret@proxy:3128") == "via ***@proxy:3128"
    assert redact("url: /a?X-Amz-Signature=12ab&v=2&token=hf_1") == "url: /a?X-Amz-Signature=***&v=2&token=***"
    assert redact(plain := "hf://datasets/a/b@c4/x, ann@example.com, https://a.org/@ann?v=1") == plain


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_no_file_of_a_run_has_a_password_from_its_config(tmp_path):
    settings = {"job.description": "see https://ann:hunter2@wiki/run", "metrics.enable_tensorboard": True}
    train(tmp_path, settings, {"training.steps": 1})
    assert b"hunter2" not in written(tmp_path) and written(tmp_path).count(b"https://***@wiki/run") >= 3


@pytest.mark.slow
def test_a_failing_request_writes_no_password_of_the_endpoint(tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(400)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://ann:hunter2@127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        job = TINY | {"job.dump_folder": tmp_path, "training.dataset": "builtin", "model.tokenizer_path": "some/model"}
        done = run_python("-m", "titan", "train", *flags(job | {"metrics.peak_tflops": 1}), env=variables)
        server.shutdown()
    assert done.returncode == 2 and "***@127.0.0.1" in done.stderr and b"***@127.0.0.1" in written(tmp_path)
    assert "hunter2" not in done.stdout + done.stderr and b"hunter2" not in written(tmp_path)
