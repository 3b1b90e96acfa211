import uuid

import pytest

from tests.storage.server import BUCKET, running_server


@pytest.fixture(scope="session")
def server():
    with running_server() as running:
        yield running


@pytest.fixture
def s3(server):
    with server.in_environment():
        server.fail()
        yield server


@pytest.fixture
def url(s3):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
