import uuid

import fsspec
import pytest


@pytest.fixture
def memory_url():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").mkdir(url)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "memory", "fsspec-files", "s3"])
def root(request, tmp_path, memory_url):
    """A root that does not exist yet, on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3_root")
    if request.param == "s3fs":  # a chained URL takes the generic path, here with an asynchronous file system
        return f"dir::{request.getfixturevalue('s3_root')}"
    return {"local": f"{tmp_path}/run", "memory": f"{memory_url}/run", "fsspec-files": f"dir::file://{tmp_path}/run"}[
        request.param
    ]
