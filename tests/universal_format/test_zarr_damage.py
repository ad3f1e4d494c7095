"""Damage to the consolidated form is an error and never a fill value, and a hostile index is refused."""

import base64
import shutil

import numpy as np
import pytest

from tests.universal_format.consolidating import read, reader_of, write_zarr
from tests.universal_format.saving import flip_bit, reseal
from waypost.errors import CorruptError, UsageError
from waypost.universal_format import zarr_writer
from waypost.universal_format.boxes import Box
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.storage import open_storage
from waypost.universal_format.transfer import ReadTarget
from waypost.universal_format.verify import find_damage

WEIGHT = np.arange(24, dtype=np.uint32).reshape(6, 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """model/w has three chunks of two rows."""
    monkeypatch.setattr(zarr_writer, "_BAND_BYTES", 32)
    return write_zarr(tmp_path / "z", {"model/w": WEIGHT, "other": WEIGHT + 100})


def plan(folder):
    reader = reader_of(folder)
    reader.prepare(reader.view(), [("model/w", ReadTarget(Box.whole(reader.entries["model/w"].shape)))])


def change_index(folder, change):
    checksum = reseal(folder / "index-00000.json", change)
    reseal(folder / "manifest.json", lambda manifest: manifest.update(indexes=[checksum]))


@pytest.mark.parametrize(
    ("harm", "message", "seen_in_planning"),
    [
        (lambda chunk: chunk.unlink(), "is missing", True),
        (lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-1]), "has 35 bytes and should have 36", True),
        (lambda chunk: chunk.write_bytes(chunk.read_bytes() + b"\0"), "has 37 bytes and should have 36", True),
        (lambda chunk: flip_bit(chunk, 5), "does not match its checksum", False),
        (lambda chunk: shutil.copy(chunk.with_name("c.2.0"), chunk), "does not match its checksum", False),
        (lambda chunk: shutil.copy(chunk.parents[2] / "other" / chunk.name, chunk), "does not match", False),
    ],
)
def test_a_damaged_chunk_is_named_and_spoils_no_other(folder, harm, message, seen_in_planning):
    harm(folder / "model/w/c.1.0")
    with pytest.raises(CorruptError, match=rf"model/w/c\.1\.0 .*{message}") as caught:
        plan(folder) if seen_in_planning else read(reader_of(folder), "model/w")
    assert find_damage(reader_of(folder)) == [str(caught.value)]
    assert np.array_equal(read(reader_of(folder), "model/w", Box((4, 0), (2, 4)))[0], WEIGHT[4:])


def test_verify_notices_a_change_to_any_file_and_its_loss(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "manifest.json"]
    assert len(files) == 11
    for path in files:
        contents = path.read_bytes()
        for harm in (flip_bit, lambda path: path.unlink()):
            harm(path)
            (message,) = find_damage(reader_of(folder))
            assert message.startswith(f"{path} is ")
        path.write_bytes(contents)
    assert find_damage(reader_of(folder)) == []


def test_the_index_of_another_checkpoint_is_refused(folder, tmp_path):
    other = write_zarr(tmp_path / "other", {"model/w": WEIGHT + 1, "other": WEIGHT})
    shutil.copytree(other, folder, ignore=shutil.ignore_patterns("manifest.json"), dirs_exist_ok=True)
    with pytest.raises(CorruptError, match="not the file that was committed"):
        plan(folder)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        *[("folder", path, "not in a folder") for path in ("../z/model/w", "/model/w", "", "a\0", "a/./b", "a" * 300)],
        *[("chunk_shape", shape, "cannot have chunks") for shape in ([0, 4], [8], [], [1 << 61, 1 << 61])],
        ("chunk_shape", [-2, 4], "malformed"),
        ("chunk_shape", [1, 4], "one checksum for each block"),
        ("chunk_shape", [2, 1000], "should have 8004"),
        ("block_bytes", 0, "malformed"),
        ("block_bytes", 1 << 40, "malformed"),
        ("checksums", base64.b64encode(bytes(23)).decode(), "one checksum for each block"),
    ],
)
def test_a_hostile_array(folder, field, value, message):
    change_index(folder, lambda index: index["arrays"]["model/w"].update({field: value}))
    with pytest.raises(CorruptError, match=message):
        plan(folder)
    assert message in find_damage(reader_of(folder))[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index["arrays"].clear(), "has no array"),
        (lambda index: index.update(arrays=None), "malformed"),
        (lambda index: index["nodes"].update({"..": "0" * 16}), "not in a folder"),
    ],
)
def test_a_hostile_index(folder, change, message):
    change_index(folder, change)
    with pytest.raises(CorruptError, match=message):
        plan(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["entries"][0].update(shape=[1 << 40, 4]), "has more than"),
        (lambda manifest: manifest["entries"][0].update(dtype="uint16"), "should have 20"),
        (lambda manifest: manifest.update(indexes=manifest["indexes"] * 2), "has one rank"),
        (lambda manifest: manifest.update(per_rank=["other"]), "has one rank"),
        (lambda manifest: manifest.update(features=[]), "has no tiling"),
    ],
)
def test_a_hostile_manifest(folder, change, message):
    reseal(folder / "manifest.json", change)
    with pytest.raises(CorruptError, match=message):
        plan(folder)


def test_wrong_requests(folder):
    with pytest.raises(UsageError, match="does not lie in"):
        read(reader_of(folder), "model/w", Box((5, 0), (2, 4)))
    with pytest.raises(UsageError, match="no rank 1"):
        reader_of(folder).index_of_rank(1)
    with pytest.raises(CorruptError, match="is a consolidated checkpoint"):
        ShardedReader(open_storage(folder), "")
