import uuid

import fsspec
import pytest


@pytest.fixture
def memory_url():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").mkdir(url)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "memory", "fsspec-files"])
def root(request, tmp_path, memory_url):
    """A root that does not exist yet, on each kind of store."""
    return {"local": f"{tmp_path}/run", "memory": f"{memory_url}/run", "fsspec-files": f"dir::file://{tmp_path}/run"}[
        request.param
    ]
