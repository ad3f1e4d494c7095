"""Records with correct checksums and wrong contents get a clear refusal and no large allocation."""

import base64
import json
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from tests.universal_format.saving import WEIGHT, Job, read, reseal, split
from waypost.errors import CorruptError, FormatVersionError
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.run_log import sweep
from waypost.universal_format.storage import open_storage
from waypost.universal_format.verify import find_damage

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.fixture
def folder(tmp_path):
    options = {"ranks": 2, "boxes": {"w": split(WEIGHT.shape, 2)}, "own": {"mine": [WEIGHT] * 2}, "values": {"v": 1}}
    return tmp_path / Job(tmp_path).save(1, aliases={"tied": "w"}, **options).path


def put(where, value):
    """A change that sets the field at a dotted path. DEEP goes in as JSON."""

    def change(record):
        *parents, last = [int(key) if key.isdigit() else key for key in where.split(".")]
        target = record
        for key in parents:
            target = target[key]
        target[last] = value
        return json.dumps(record).replace(f'"{DEEP}"', DEEP)

    return change


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def assert_refused(folder, message, error=CorruptError):
    with little_memory():
        with pytest.raises(error, match=message) as caught:
            read(ShardedReader(open_storage(folder), ""), "w")
        assert len(str(caught.value)) < 1000
        try:
            found = find_damage(ShardedReader(open_storage(folder), ""))
        except error as refusal:
            found = [refusal]
        assert found


def cases(*rows):
    return pytest.mark.parametrize(("where", "value", "message"), rows, ids=[row[0] for row in rows])


@cases(
    ("entries.0.shape", [1 << 40, 1 << 40], "absurd shape"),
    ("entries.0.shape", [0, 1 << 61], "absurd shape"),
    ("entries.0.shape", [1 << 70], "shape"),
    ("entries.0.shape", [-8, 6], "shape"),
    ("entries.0.shape", [1] * 1000, "shape"),
    ("entries.0.dtype", "object", "unknown dtype"),
    ("entries.0.kind", "pickle" * 1000, "malformed"),
    ("entries.0.path", ["a"] * 1000, "path"),
    ("entries.0.path", [], "path"),
    ("entries.0.path", ["v"], "listed twice"),
    ("entries.0.tiling", 99, "no tiling"),
    ("entries.0.tiling", None, "no tiling"),
    ("entries.0.alias_of", "tied", "alias of no stored tensor"),
    ("entries.2.alias_of", "v", "alias of no stored tensor"),
    ("values", {}, "has no value"),
    ("values.v", DEEP, "nested too deeply"),
    ("unknown", DEEP, "nested too deeply"),
    ("tilings.0.0", 1 << 60, "tilings.bin"),
    ("tilings.0.1", 1 << 60, "tilings"),
    ("indexes", [], "indexes"),
    ("indexes.0", "../../etc", "indexes"),
    ("identity.run", "../..", "identity"),
    ("version", 0, "version"),
)
def test_a_hostile_manifest(folder, where, value, message):
    reseal(folder / "manifest.json", put(where, value))
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("shape", [1 << 25, 1 << 25], "a gap"), ("shape", [48], "does not fit"), ("dtype", "int8", "does not list w")],
)
def test_a_tensor_that_is_not_what_the_files_hold(folder, field, value, message):
    for entry in (0, 2):
        reseal(folder / "manifest.json", put(f"entries.{entry}.{field}", value))
    assert_refused(folder, message)


@cases(("version", 2, "format version 2.*upgrade"), ("features", ["zstd"], "feature 'zstd'.*upgrade"))
def test_a_future_format_is_not_taken_for_damage(tmp_path, folder, where, value, message):
    for path in (folder / "manifest.json", max((tmp_path / "log").iterdir())):
        reseal(path, put(where, value))
        reseal(path, put("entries" if path.parent == folder else "checkpoints", "of another kind"))
    assert_refused(folder, message, FormatVersionError)
    for use in (read_run, sweep, lambda _: Job(tmp_path)):
        with pytest.raises(FormatVersionError, match=message):
            use(open_storage(tmp_path))


def test_an_unknown_field_is_ignored(folder):
    reseal(folder / "manifest.json", put("entries.0.note", "from a later release"))
    assert np.array_equal(read(ShardedReader(open_storage(folder), ""), "w"), WEIGHT + 1)


@cases(
    ("files.0.name", "../data-00000.safetensors", "name"),
    ("files.0.name", "/etc/passwd", "name"),
    ("files.0.name", "data-00000.safetensors\n", "name"),
    ("files.0.header_bytes", 1 << 50, "header_bytes"),
    ("files.0.header_bytes", 99_000_000, "should have"),
    ("files.0.pieces.0.3", 1 << 60, "do not add up"),
    ("files.0.pieces.0.3", 0, "do not add up"),
    ("files.0.pieces.0.2", [0, 6], "do not add up"),
    ("files.0.pieces.0.2", [1 << 40, 6], "do not add up"),
    ("files.0.pieces.0.2", [24], "do not add up"),
    ("files.0.pieces.0.2", [6, 4], "does not list w"),
    ("files.0.pieces.0.4", 0, "pieces"),
    ("files.0.pieces.0.4", 1 << 40, "pieces"),
    ("files.0.pieces.0.0", "other", "does not list w"),
    ("files.0.checksums", base64.b64encode(b"1").decode(), "do not add up"),
    ("files", [], "does not list"),
    ("entries.0.tiling", 0, "has a tiling"),
    ("entries.0.shape", [1 << 40, 1 << 40], "absurd shape"),
    ("rank", 1, "index of rank 1"),
    ("values.v", DEEP, "nested too deeply"),
)
def test_a_hostile_index(folder, where, value, message):
    names = [piece[0] for piece in json.loads((folder / "index-00000.json").read_text())["files"][0]["pieces"]]
    where = where.replace("pieces.0", f"pieces.{names.index('w')}")
    reseal(folder / "manifest.json", put("indexes.0", reseal(folder / "index-00000.json", put(where, value))))
    assert_refused(folder, message)


def test_an_index_that_lists_a_piece_twice(folder):
    checksum = reseal(folder / "index-00000.json", lambda index: index["files"].extend(index["files"]))
    reseal(folder / "manifest.json", put("indexes.0", checksum))
    assert_refused(folder, "twice")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 0, 0, 4, 6], [2, 4, 0, 4, 6]], "does not fit"),
        ([[0, 0, 0, 4, 6], [-1, 4, 0, 4, 6]], "does not fit"),
        ([[0, 0, 0, 4, 6], [1, (1 << 63) - 1, 0, (1 << 63) - 1, 6]], "does not fit"),
        ([[0, 0, 0, 4]], "does not fit"),
        ([[0, 0, 0, 4, 6], [0, 0, 0, 4, 6]], "an overlap"),
        ([[0, 0, 0, 4, 6]], "a gap"),
        ([[1, 0, 0, 4, 6], [0, 4, 0, 4, 6]], "does not list w"),
        ([], "a gap"),
    ],
)
def test_a_hostile_tiling(folder, rows, message):
    table, before = np.array(rows, "<i8").tobytes(), (folder / "tilings.bin").read_bytes()
    (folder / "tilings.bin").write_bytes(before + table)
    reseal(folder / "manifest.json", put("tilings.0", [len(before), len(table), xxh3_64_hexdigest(table)]))
    assert_refused(folder, message)


@pytest.mark.parametrize("file", ["manifest.json", "index-00000.json", "tilings.bin", "data-00000.safetensors"])
def test_a_huge_sparse_file_is_not_read(folder, file):
    os.truncate(folder / file, 1 << 32)
    if file == "tilings.bin":
        reseal(folder / "manifest.json", put("tilings.0.1", 1 << 32))
    assert_refused(folder, file.removesuffix(".bin"))


@cases(
    ("checkpoints.0.folder", "../../elsewhere", "folder"),
    ("checkpoints.0.folder", "step-1-e1-c1-00000000/..", "folder"),
    ("checkpoints.0.nbytes", 1 << 80, "nbytes"),
    ("checkpoints.0.note", DEEP, "nested too deeply"),
    ("slot", 1 << 60, "record of slot"),
)
def test_a_hostile_log_record_is_reported_and_removes_nothing(tmp_path, folder, where, value, message):
    reseal(max((tmp_path / "log").iterdir()), put(where, value))
    with little_memory():
        sweep(open_storage(tmp_path))
        run = read_run(open_storage(tmp_path))
    assert message in run.damage[0]
    assert [found.folder for found in run.checkpoints] == [folder.name]
