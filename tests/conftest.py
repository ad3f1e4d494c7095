"""Settings that every test, and every process a test starts, runs under, and the S3 services."""

import contextlib
import os
import shutil
import uuid
from types import SimpleNamespace

import fsspec.config
import pytest

from tests.services.s3_proxy import S3Proxy
from tests.services.s3_server import describe, running_server
from waypost.checkpoint.levels.shelf import DEFAULT_FOLDER, shelves_here
from waypost.universal_format.storage import open_storage

# Left alone, these libraries report usage, probe cloud metadata or pick an outside interface.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"S3 server for tests: {describe()}")


@pytest.fixture(scope="session", autouse=True)
def remote_roots(tmp_path_factory):
    """The URLs that tests use besides folders. In the end, what killed jobs left of any test's root is removed."""
    base, urls = tmp_path_factory.getbasetemp(), []
    yield urls
    prefixes = (f"{base}/", *(url.rpartition("/")[0] for url in urls))
    ours = {
        shelf.path
        for shelf in shelves_here(DEFAULT_FOLDER, None)
        if any(held.part.label.root.startswith(prefixes) for held in shelf.held())
    }
    # A part that was never finished does not name its root.
    if any(shelf.path not in ours for shelf in shelves_here(DEFAULT_FOLDER, None)):
        folders = [folder for folder, inside, _ in os.walk(base) if "log" in inside]
        folders += [str(folder / "run") for folder in base.iterdir()]
        roots = [*map(open_storage, folders), *(SimpleNamespace(url=url) for url in urls)]
        ours |= {shelf.path for root in roots for shelf in shelves_here(DEFAULT_FOLDER, None, root)}
    for path in ours:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))


@pytest.fixture(scope="session")
def s3_server():
    with running_server() as server:
        yield server


@pytest.fixture
def s3_root(s3_server, remote_roots, monkeypatch):
    """The URL of a root that does not exist yet. The environment, which ranks inherit, leads to its server."""
    monkeypatch.setattr(fsspec.config, "conf", {})
    environment = s3_server.environment()
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items() - os.environ.items():
        monkeypatch.setenv(name, value)
    remote_roots.append(f"s3://{s3_server.bucket}/{uuid.uuid4().hex}/run")
    return remote_roots[-1]


@pytest.fixture
def s3_proxy(s3_server, s3_root, monkeypatch):
    """Stands between the server and every client that is made from now on."""
    with contextlib.closing(S3Proxy(s3_server.endpoint)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
