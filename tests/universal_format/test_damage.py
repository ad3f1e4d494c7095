"""Accidents: every damaged file is named, and none is read as weights."""

import shutil

import numpy as np
import pytest

from tests.universal_format.saving import WEIGHT, Job, flip_bit, read, split
from waypost.errors import CorruptError
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage
from waypost.universal_format.verify import find_damage

DAMAGE = {
    "flipped": lambda path: flip_bit(path, path.stat().st_size * 3 // 5),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "emptied": lambda path: path.write_bytes(b""),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "missing": lambda path: path.unlink(),
}


@pytest.fixture
def folders(tmp_path):
    job, layout = Job(tmp_path), {"ranks": 2, "boxes": {"w": split(WEIGHT.shape, 2)}}
    return [tmp_path / job.save(step, own={"mine": [WEIGHT, -WEIGHT]}, **layout).path for step in (1, 2)]


def findings(root):
    try:
        return find_damage(locate(open_storage(root))[1])
    except CorruptError as error:
        return [str(error)]


def named(root, folder):
    return sorted(path.name for message in findings(root) for path in folder.iterdir() if str(path) in message)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["manifest.json", "tilings.bin", "index-00001.json", "data-00001.safetensors"])
def test_a_damaged_file_is_named_by_verify_and_by_a_read(tmp_path, folders, file, damage):
    DAMAGE[damage](folders[1] / file)
    (message,) = findings(tmp_path)
    assert str(folders[1] / file) in message
    with pytest.raises(CorruptError, match=file):
        read(locate(open_storage(tmp_path))[1], "w")
    assert np.array_equal(read(locate(open_storage(tmp_path), step=1)[1], "w"), WEIGHT + 1)


def test_no_byte_is_unprotected(tmp_path):
    folder = tmp_path / Job(tmp_path).save(1, {"w": WEIGHT[:1]}).path
    assert findings(tmp_path) == []
    for path in folder.iterdir():
        for at in range(path.stat().st_size):
            flip_bit(path, at)
            assert named(tmp_path, folder) == [path.name], at
            flip_bit(path, at)


@pytest.mark.parametrize("pattern", ["data-*", "index-*", "own-*"])
def test_swapped_files_are_both_named(tmp_path, folders, pattern):
    first, second = sorted(folders[1].glob(pattern))
    first.rename(tmp_path / "spare")
    second.rename(first)
    (tmp_path / "spare").rename(second)
    assert named(tmp_path, folders[1]) == [first.name, second.name]


@pytest.mark.parametrize("file", ["manifest.json", "index-00001.json", "data-00001.safetensors"])
def test_a_file_of_another_checkpoint_is_named(tmp_path, folders, file):
    shutil.copy(folders[0] / file, folders[1] / file)
    assert named(tmp_path, folders[1]) == [file]


def test_one_damaged_file_does_not_hide_another(tmp_path, folders):
    files = sorted([*folders[1].glob("*.safetensors"), folders[1] / "tilings.bin"])
    for path in files:
        DAMAGE["truncated"](path)
    assert named(tmp_path, folders[1]) == [path.name for path in files]
