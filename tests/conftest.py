"""Settings that every test, and every process a test starts, runs under, and the S3 services."""

import contextlib
import gc
import os
import shutil
import uuid
from types import SimpleNamespace

import fsspec.config
import pytest

from tests.services.s3_proxy import S3Proxy
from tests.services.s3_server import describe, running_server
from tests.services.sharing import borrow, offered
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.storage import open_storage

# Left alone, these libraries report usage, probe cloud metadata or pick an outside interface.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
)
# Idle threads of torch would spin on the cores that other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# These start first, so that no worker is left alone with one at the end.
SLOWEST_FILES = [
    "tests/elastic/test_ray_jobs.py",
    "tests/integrations/test_ray_train.py",
    "tests/elastic/test_restart_faults.py",
    "tests/elastic/test_ray_nodes.py",
    "tests/elastic/test_ray_driver.py",
    "tests/elastic/test_restart_pauses.py",
    "tests/elastic/pipeline/test_on_ray.py",
    "tests/elastic/pipeline/test_recovery.py",
    "tests/demo/test_data_parallel.py",
    "tests/demo/test_pipeline.py",
    "tests/demo/test_resume.py",
    "tests/checkpoint/test_reshard_layouts.py",
    "tests/checkpoint/test_kills.py",
    "tests/checkpoint/test_deadlines.py",
    "tests/examples/test_finetune_distilgpt2.py",
    "tests/checkpoint/levels/test_peer_faults.py",
    "tests/examples/test_preemptible.py",
    "tests/checkpoint/levels/test_peer_torchrun.py",
    "tests/universal_format/test_s3_faults.py",
    "tests/checkpoint/test_resources.py",
    "tests/checkpoint/test_reshard_dtensors.py",
    "tests/checkpoint/test_reshard_declared.py",
    "tests/checkpoint/levels/test_peer.py",
    "tests/checkpoint/levels/test_replicated.py",
]
_S3_ADDRESS = pytest.StashKey()


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {path: place for place, path in enumerate(SLOWEST_FILES)}
        items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
    gc.freeze()  # the modules stay to the end, and walking them is most of what a collection costs


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    if _S3_ADDRESS not in node.config.stash:
        stack = contextlib.ExitStack()
        node.config.add_cleanup(stack.close)
        node.config.stash[_S3_ADDRESS] = stack.enter_context(offered(running_server))
    node.workerinput["s3_address"] = node.config.stash[_S3_ADDRESS]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"S3 server for tests: {describe()}")


@pytest.fixture(scope="session", autouse=True)
def remote_roots(tmp_path_factory):
    """The URLs that tests use besides folders. In the end, what killed jobs left of any test's root is removed."""
    base, urls = tmp_path_factory.getbasetemp(), []
    yield urls
    prefixes = (f"{base}/", *(url.rpartition("/")[0] for url in urls))
    # Not `held`, which tries the locks of folders that other workers' tests may be about to take.
    ours = {
        node_store.path
        for node_store in node_stores_here(DEFAULT_FOLDER, None)
        if any(part and part.label.root.startswith(prefixes) for part in map(node_store.part_in, node_store.folders()))
    }
    # A part that was never finished does not name its root.
    if any(node_store.path not in ours for node_store in node_stores_here(DEFAULT_FOLDER, None)):
        folders = [folder for folder, inside, _ in os.walk(base) if "log" in inside]
        folders += [str(folder / "run") for folder in base.iterdir()]
        roots = [*map(open_storage, folders), *(SimpleNamespace(url=url) for url in urls)]
        ours |= {node_store.path for root in roots for node_store in node_stores_here(DEFAULT_FOLDER, None, root)}
    for path in ours:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    """One for the whole run. Workers share it, so a test keeps to its `s3_root`."""
    if hasattr(pytestconfig, "workerinput"):
        yield borrow(pytestconfig.workerinput["s3_address"])
    else:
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
