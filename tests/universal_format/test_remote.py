"""The stores that fsspec opens, played by file systems in memory that answer as gcsfs and adlfs do."""

import os
import threading

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from waypost.errors import StorageError, UnusableStoreError
from waypost.universal_format.storage import open_storage, remote

DATA = np.random.default_rng(0).bytes(100_001)


@pytest.fixture
def cloud(monkeypatch):
    """Serves a protocol with an empty file system in memory, whose methods the test may replace."""

    def serve(protocol, **methods):
        strip = classmethod(lambda _, path: "/" + path.rpartition("://")[2].strip("/"))
        own = {"protocol": protocol, "store": {}, "pseudo_dirs": [""], "_strip_protocol": strip}
        kind = type("Cloud", (MemoryFileSystem,), own | methods)
        monkeypatch.setitem(_registry, protocol, kind)
        return kind()

    monkeypatch.setattr(remote, "WRITE_CHUNK_BYTES", 1000)
    monkeypatch.setattr(remote, "_LEAST_PART_BYTES", 2000)
    return serve


def join(fs, path, parts):
    assert len(parts) <= 32
    fs.pipe_file(path, b"".join(map(fs.cat_file, parts)))


def cannot_join(*_):
    raise NotImplementedError("compose is not supported for Zonal buckets")


def test_a_container_is_part_of_the_address(cloud):
    cloud("abfs")
    urls = [f"abfs://{container}@account.dfs.core.windows.net/run" for container in ("first", "second")]
    assert [open_storage(url).url for url in urls] == urls


@pytest.mark.parametrize("merge", [join, cannot_join])
def test_a_large_file_goes_to_google_in_parts_side_by_side(cloud, merge):
    fs, contents, threads = cloud("gs", merge=merge), memoryview(bytearray(len(DATA))), set()
    together = threading.Barrier(8, timeout=60)

    def ready(nbytes):
        contents[:nbytes] = DATA[:nbytes]
        if threading.current_thread() not in threads:
            threads.add(threading.current_thread())
            together.wait()

    open_storage("gs://bucket/run").write("f", contents, ready)
    assert list(fs.store) == ["/bucket/run/f"] and fs.cat_file("/bucket/run/f") == DATA


def test_a_failed_upload_in_parts_leaves_nothing(cloud):
    def ready(nbytes):
        if nbytes == len(DATA):
            raise StorageError("staging failed")

    fs = cloud("gs", merge=join)
    with pytest.raises(StorageError, match="staging failed"):
        open_storage("gs://bucket/run").write("f", memoryview(DATA), ready)
    assert list(fs.store) == []


def test_azure_is_given_eight_blocks_at_a_time(cloud):
    def open_file(fs, path, mode, block_size=None, **_):
        blocks.append(block_size)
        return MemoryFileSystem._open(fs, path, mode)

    blocks, asked = [], []
    fs = cloud("abfs", _open=open_file)
    open_storage("abfs://container/run").write("f", memoryview(DATA), asked.append)
    assert asked[0] == 8 * blocks[0] and fs.cat_file("/container/run/f") == DATA


@pytest.mark.parametrize(("modes", "is_the_mode"), [(("xb",), True), (("xb", "wb"), False)])
def test_a_value_error_means_no_exclusive_create_only_if_a_plain_write_works(cloud, modes, is_the_mode):
    def open_file(fs, path, mode, **_):
        if mode in modes:
            raise ValueError("Bad Request: the user project is invalid")
        return MemoryFileSystem._open(fs, path, mode)

    fs = cloud("gs", _open=open_file)
    with pytest.raises(StorageError, match="single_writer" if is_the_mode else "user project is invalid") as caught:
        open_storage("gs://bucket/run").create("slot", b"1")
    assert isinstance(caught.value, UnusableStoreError) == is_the_mode and list(fs.store) == []


@pytest.mark.parametrize(
    ("error", "is_unusable"),
    [(OSError("Forbidden: bucket/run"), True), (PermissionError(), True), (ConnectionResetError(), False)],
)
def test_a_refusal_is_told_from_an_outage(cloud, error, is_unusable):
    def fail(*_, **__):
        raise error

    cloud("gs", ls=fail)
    with pytest.raises(StorageError) as caught:
        open_storage("gs://bucket/run").list("log")
    assert isinstance(caught.value, UnusableStoreError) == is_unusable


@pytest.mark.parametrize("root", ["s3", "s3fs"], indirect=True)
def test_a_forked_child_reads_over_connections_of_its_own(root):
    storage = open_storage(root)
    storage.publish("f", b"contents")
    if not (child := os.fork()):
        try:
            os._exit(storage.read("f", 100) != b"contents")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and storage.read("f", 100) == b"contents"
