"""The contract that every store keeps, and then what is particular to each."""

import errno
import mmap
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from waypost.errors import CorruptError, ErrorCode, StorageError, UnusableStoreError
from waypost.universal_format.storage import linux, local, open_storage
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, MissingFileError

# Not for the tests of removal: SeaweedFS goes on listing a folder that s3fs has emptied.
on_every_store = pytest.mark.parametrize("root", ["local", "memory", "fsspec-files", "s3", "s3fs"], indirect=True)


@pytest.fixture
def storage(root):
    return open_storage(root)


@on_every_store
def test_what_is_not_there_reads_as_absent(storage):
    assert storage.list("") == storage.list("a/b") == []
    assert not storage.exists("a/b")
    storage.remove("a/b")
    with pytest.raises(MissingFileError, match="a/b is missing"):
        storage.read("a/b", 10)
    with pytest.raises(MissingFileError):
        storage.read_into("a/b", 0, [memoryview(bytearray(1))])


@pytest.mark.parametrize("contents", [b"", b"some bytes"])
@on_every_store
def test_a_file_reads_back_and_is_replaced_whole(storage, contents):
    storage.write("a/b/c", memoryview(b"something much longer"))
    storage.write("a/b/c", memoryview(contents))
    storage.publish("a/d", b"something much longer")
    storage.publish("a/d", contents)
    assert storage.read("a/b/c", 100) == storage.read("a/d", 100) == contents
    assert storage.size("a/d") == len(contents)
    assert sorted(storage.list("a")) == ["b", "d"]


@on_every_store
def test_a_range_fills_any_number_of_buffers(storage):
    data = np.random.default_rng(0).bytes(5000)
    storage.publish("f", data)
    buffers = [memoryview(bytearray(i % 3)) for i in range(3000)]
    storage.read_into("f", 7, buffers)
    assert b"".join(buffers) == data[7:3007]


@on_every_store
def test_reading_past_the_end_or_the_limit_is_damage(storage):
    storage.publish("f", b"12345")
    with pytest.raises(CorruptError, match="truncated"):
        storage.read_into("f", 3, [memoryview(bytearray(3))])
    with pytest.raises(CorruptError, match="at most 4"):
        storage.read("f", 4)


@on_every_store
def test_a_write_takes_no_byte_before_it_is_ready(storage):
    # Page-aligned with a ragged end, as staging memory is, so the local store writes it both ways.
    final = np.random.default_rng(0).bytes(WRITE_CHUNK_BYTES + 5000)
    contents, asked = memoryview(mmap.mmap(-1, len(final))), []

    def ready(nbytes):
        asked.append(nbytes)
        contents[:nbytes] = final[:nbytes]

    storage.write("f", contents, ready)
    assert storage.read("f", len(final)) == final
    assert asked[0] < len(final)


@pytest.mark.parametrize("single_writer", [False, True])
@on_every_store
def test_create_never_overwrites_and_knows_its_own_write(root, single_writer):
    storage = open_storage(root, single_writer=single_writer)
    assert [storage.create("log/1", contents) for contents in (b"mine", b"your", b"mine")] == [True, False, True]
    assert storage.read("log/1", 10) == b"mine"
    assert storage.list("log") == ["1"]


@on_every_store
def test_a_listing_shows_what_another_client_did_since(root, storage):
    storage.publish("log/1", b"1")
    assert storage.list("log") == ["1"]
    other = open_storage(root)
    other.publish("log/2", b"2")
    other.remove("log/1")
    assert storage.list("log") == ["2"]


def test_remove_takes_a_tree_and_spares_its_namesakes(storage):
    for path in ("a/1/x", "a/1/y/z", "a/10/x"):
        storage.publish(path, b"1")
    storage.remove("a/1")
    assert storage.list("a") == ["10"]


def test_a_root_is_not_a_pattern(root):
    odd, plain = open_storage(f"{root}[1]"), open_storage(f"{root}1")
    for storage in (odd, plain):
        storage.publish("a/x", b"1")
        storage.publish("b", b"1")
    odd.remove("a")
    odd.remove("b")
    assert (odd.list(""), sorted(plain.list("")), plain.list("a")) == ([], ["a", "b"], ["x"])


def test_one_of_many_racing_creates_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda i: open_storage(tmp_path).create("slot", b"%d" % i), range(8)))
    assert sum(won) == 1 and (tmp_path / "slot").read_bytes() == b"%d" % won.index(True)


def test_a_local_root_that_cannot_be_read_is_not_taken_for_empty(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for name in ("file", "link"):
        with pytest.raises(StorageError, match=name):
            open_storage(tmp_path / name).list("log")


def test_a_pipe_in_place_of_a_file_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "f")
    with pytest.raises(CorruptError, match="not a regular file"):
        open_storage(tmp_path).read("f", 10)


def test_a_full_disk_is_named_and_may_yet_be_freed(tmp_path):
    (tmp_path / "f").symlink_to("/dev/full")
    with pytest.raises(StorageError, match=r"writing .*/f failed: No space") as caught:
        open_storage(tmp_path).write("f", memoryview(b"1"))
    assert not isinstance(caught.value, UnusableStoreError)


@pytest.mark.parametrize("root", ["file", "file/run", "loop", "x" * 300])
def test_a_root_that_cannot_be_a_folder_is_unusable(tmp_path, root):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UnusableStoreError):
        open_storage(tmp_path / root).create("log/slot", b"1")


def unsupported(*_):
    raise OSError(errno.ENOSYS, "not here")


def test_without_hard_links_one_of_many_racing_creates_still_wins(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(linux, "file_system_of", lambda _: "cifs")
    test_one_of_many_racing_creates_wins(tmp_path)
    assert os.listdir(tmp_path) == ["slot"]


def test_a_fuse_mount_without_links_needs_the_single_writer_option(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "replace", unsupported)
    monkeypatch.setattr(linux, "file_system_of", lambda _: "fuse.rclone")
    with pytest.raises(UnusableStoreError, match="gs:// URL; or pass single_writer=True") as refusal:
        open_storage(tmp_path).create("slot", b"1")
    assert refusal.value.code is ErrorCode.NO_EXCLUSIVE_CREATE
    assert open_storage(tmp_path, single_writer=True).create("slot", b"1")
    assert os.listdir(tmp_path) == ["slot"]


def test_a_large_file_is_synced_only_once_it_is_whole(tmp_path, monkeypatch):
    data, synced, fsync = np.random.default_rng(0).bytes(2 * WRITE_CHUNK_BYTES + 1), [], os.fsync

    def record(file):
        if stat.S_ISREG((status := os.fstat(file)).st_mode):
            synced.append(status.st_size)
        fsync(file)

    monkeypatch.setattr(local, "_MAX_UNSYNCED_BYTES", WRITE_CHUNK_BYTES)
    monkeypatch.setattr(os, "fsync", record)
    open_storage(tmp_path).write("f", memoryview(data))
    assert synced == [len(data)] and (tmp_path / "f").read_bytes() == data


def test_a_child_that_is_forked_during_a_write_does_not_hold_the_file(tmp_path):
    def fork(_):
        if not (child := os.fork()):
            os._exit(open_in(tmp_path).count("f"))
        held.append((open_in(tmp_path).count("f"), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))

    held = []
    open_storage(tmp_path).write("f", memoryview(b"1"), fork)
    assert held == [(1, 0)]


def test_a_store_that_ignores_exclusive_create_is_found_out(memory_url, monkeypatch):
    honest = MemoryFileSystem._open
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda fs, path, mode, **_: honest(fs, path, mode.replace("x", "w")))
    with pytest.raises(StorageError, match="single_writer=True"):
        open_storage(memory_url).create("slot", b"1")


@pytest.mark.parametrize("extra", [0, 4096, 5001])
def test_a_large_file_takes_only_bytes_that_are_ready(tmp_path, extra):
    expected = np.random.default_rng(0).bytes(4 * WRITE_CHUNK_BYTES + extra)
    contents, filled = memoryview(mmap.mmap(-1, len(expected))), [0]

    def ready(nbytes):
        contents[filled[0] : nbytes] = expected[filled[0] : nbytes]
        filled[0] = max(filled[0], nbytes)

    open_storage(tmp_path).write("file", contents, ready)
    assert (tmp_path / "file").read_bytes() == expected


def open_in(folder):
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [os.path.basename(link) for link in links if link.startswith(f"{folder}/")]


def test_a_stream_reads_each_file_and_holds_only_the_last(tmp_path):
    storage = open_storage(tmp_path)
    for name in "ab":
        (tmp_path / name).write_text(name * 3)
    with storage.streaming():
        for name in "aaba":
            assert (storage.read(name, 3), open_in(tmp_path)) == (name.encode() * 3, [name])
        with pytest.raises(MissingFileError):
            storage.read_into("absent", 0, [memoryview(bytearray(1))])
        assert storage.read("a", 3) == b"aaa"
    assert open_in(tmp_path) == []
    storage.publish("a", b"new")
    assert (storage.read("a", 3), open_in(tmp_path)) == (b"new", [])
