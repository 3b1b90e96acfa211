"""A real S3 server (moto) on loopback, with faults on demand. As a script, it prints its port and serves."""

import json
import logging
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

BUCKET = "titan-test"


class Faults:
    """Wraps moto's application. A POST to /_faults sets the fault, and returns the requests since the last one.

    The test's own client, boto3, meets no faults.
    """

    def __init__(self, app):
        self.app, self.fault, self.requests, self.chance = app, {}, [], random.Random(0)
        self.one_at_a_time = threading.Lock()  # moto's objects are not safe across threads

    def __call__(self, environ, start_response):
        if environ["PATH_INFO"] == "/_faults":
            self.fault = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
            requests, self.requests = self.requests, []
            start_response("200 OK", [])
            return [json.dumps(requests).encode()]
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        fault = self.fault
        fails = "Boto3" not in environ.get("HTTP_USER_AGENT", "") and self.strikes(fault, request)
        body = b""
        if not fails or fault.get("after"):
            answer = []
            with self.one_at_a_time:
                body = b"".join(self.app(environ, lambda *words: answer.extend(words)))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        self.requests.append({"request": request, "failed": fails, "bytes": len(body)})
        if fails:
            answer = [f"{fault.get('status', 503)} Fault", [("Content-Type", "application/xml")]]
            body = f"<Error><Code>{fault.get('code', 'ServiceUnavailable')}</Code><Message>-</Message></Error>".encode()
        start_response(*answer)
        return [body]

    def strikes(self, fault, request):
        if "match" not in fault or not re.search(fault["match"], request):
            return False
        if time.monotonic() > fault.setdefault("until", time.monotonic() + fault.get("seconds", 1e9)):
            return False
        fault["times"] = fault.get("times", 10**9) - 1
        return fault["times"] >= 0 and self.chance.random() < fault.get("share", 1)


class Server:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        self.client = None

    @contextmanager
    def in_environment(self):
        """Points this process and its children at the server, and at nothing else."""
        import boto3

        before = dict(os.environ)
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(self.variables)
        try:
            if self.client is None:
                self.client = boto3.Session().client("s3", endpoint_url=self.endpoint)
                self.client.create_bucket(Bucket=BUCKET)
            yield self
        finally:
            for name in self.variables:
                del os.environ[name]
            os.environ.update({name: value for name, value in before.items() if name not in os.environ})

    def fail(self, **fault):
        return set_fault(self.endpoint, **fault)

    def keys(self, url):
        """The objects below a URL, as boto3 lists them."""
        prefix = key_of(url) + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"].removeprefix(prefix) for page in pages for entry in page.get("Contents", ())]

    def published(self, url):
        return sorted(
            int(found[1]) for key in self.keys(url) if (found := re.match(r"step-(\d+)/checkpoint.json", key))
        )

    def unfinished_uploads(self, url):
        return self.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key_of(url) + "/").get("Uploads", [])

    def get(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=key_of(url))["Body"].read()

    def put(self, url, content):
        self.client.put_object(Bucket=BUCKET, Key=key_of(url), Body=content)

    def upload(self, folder, url):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())

    def download(self, url, folder):
        for key in self.keys(url):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(f"{url}/{key}"))
        return folder


def key_of(url):
    return url.removeprefix(f"s3://{BUCKET}/")


def set_fault(endpoint, **fault):
    """Fails the requests that `match`: all, or a `share`, for `seconds` or some `times`. No arguments end the fault.

    The answer has `status` and `code`. With `after`, the request takes effect first. Returns the earlier requests.
    """
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{endpoint}/_faults", json.dumps(fault).encode()) as answer:
        return json.load(answer)


@contextmanager
def running_server():
    command = [sys.executable, __file__]
    variables = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        try:
            server = Server(int(process.stdout.readline()))
            server.pid = process.pid
            yield server
        finally:
            process.kill()


def serve():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Faults(create_backend_app("s3")), threaded=True)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # ends with its parent


if __name__ == "__main__":
    serve()
