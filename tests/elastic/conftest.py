import contextlib

import pytest

from tests.elastic.forked import ForkedCluster
from tests.elastic.jobs import RunningJob
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.storage import open_storage


@pytest.fixture(autouse=True)
def waypost_home(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))


@pytest.fixture
def forked(monkeypatch):
    """Makes `elastic.run` start its workers without Ray."""
    return ForkedCluster(monkeypatch)


@pytest.fixture
def start(tmp_path):
    """`elastic.run` in the background, as a `RunningJob`."""
    with contextlib.ExitStack() as stack:
        yield lambda train, **options: stack.enter_context(RunningJob(train, tmp_path, **options))


@pytest.fixture
def restart(start, tmp_path):
    """`start` in restart mode."""
    return lambda train, **options: start(train, mode="restart", checkpoint=tmp_path / "root", **options)


@pytest.fixture
def memory_left(tmp_path):
    """What the nodes still keep of that root."""
    return lambda: [
        node_store.path for node_store in node_stores_here(DEFAULT_FOLDER, None, open_storage(tmp_path / "root"))
    ]
