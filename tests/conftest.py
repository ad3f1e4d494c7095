"""Settings that every test, and every process a test starts, runs under, and the S3 services."""

import contextlib
import os
import uuid

import fsspec.config
import pytest

from tests.services.s3_proxy import S3Proxy
from tests.services.s3_server import describe, running_server

# Left alone, these libraries report usage, probe cloud metadata or pick an outside interface.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"S3 server for tests: {describe()}")


@pytest.fixture(scope="session")
def s3_server():
    with running_server() as server:
        yield server


@pytest.fixture
def s3_root(s3_server, monkeypatch):
    """The URL of a root that does not exist yet. The environment, which ranks inherit, leads to its server."""
    monkeypatch.setattr(fsspec.config, "conf", {})
    environment = s3_server.environment()
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items() - os.environ.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_server.bucket}/{uuid.uuid4().hex}/run"


@pytest.fixture
def s3_proxy(s3_server, s3_root, monkeypatch):
    """Stands between the server and every client that is made from now on."""
    with contextlib.closing(S3Proxy(s3_server.endpoint)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
