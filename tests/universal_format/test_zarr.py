"""The consolidated form, against stock zarr-python and tensorstore."""

import json
import re
import subprocess
import sys
import tempfile
from math import prod
from unittest import mock
from urllib.parse import unquote

import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.universal_format.consolidating import CLOSING, read, reader_of, write_entries, write_zarr
from tests.universal_format.reference_reader import PAGE
from tests.universal_format.strategies import boxes_in, repeatable, times_covered
from waypost.errors import FormatVersionError, StateError, UsageError
from waypost.universal_format import checksums, zarr_reader, zarr_writer
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DTYPES, TensorEntry, ValueEntry
from waypost.universal_format.storage.local import LocalStorage
from waypost.universal_format.verify import find_damage
from waypost.universal_format.zarr_writer import ZarrWriter, array_folder, bands

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MIB = 1 << 20
PLAIN_NAMES = [
    "model/embed.weight",
    "optimizer/embed.weight/exp_avg",
    "a",
    "top5%",
    "é 中/#0 *?[x]:",
    "x/manifest.json",
]
PLAIN_NAMES += ["x/c", "x/c.0", "x.y/z", "x/y/z", ".zgroup", ".hidden/_one", "n" * 255]
ODD_NAMES = ["", "/", "/lead", "trail/", "two//slashes", ".", "..", "x/../...", "__x/__y", "zarr.json", "x/zarr.json/w"]
ODD_NAMES += ["manifest.json", "index-00000.json/w", "nul\0", "new\nline", "back\\slash", "w.__lock", "%2E", "%FF/0"]
ODD_NAMES += ["a/b", "a/b/c", "a/c.0", "a%2Fb", "n" * 256, "n" * 257, "é" * 128, "/".join(["deep" * 20] * 60)]


def stock_arrays(folder):
    members = zarr.open_group(folder, mode="r").members(max_depth=None)
    return {node.attrs["name"]: node for _, node in members if isinstance(node, zarr.Array)}


def assert_all_read(folder, tensors):
    reader, arrays = reader_of(folder), stock_arrays(folder)
    assert arrays.keys() == tensors.keys()
    for name, expected in tensors.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/{arrays[name].path}/"}}
        for found in (read(reader, name)[0], arrays[name][...], tensorstore.open(spec).result().read().result()):
            assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes()), name
    assert find_damage(reader) == []
    return arrays


def test_every_dtype(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {}
    for dtype, kind in DTYPES.items():
        for label, shape in {"matrix": (3, 5), "scalar": (), "empty": (2, 0)}.items():
            data = rng.integers(0, 2 if dtype == "bool" else 256, prod(shape) * kind.itemsize, np.uint8)
            tensors[f"{dtype}/{label}"] = data.view(f"V{kind.itemsize}").reshape(shape)
    dtypes = {name: name.partition("/")[0] for name in tensors}
    arrays = assert_all_read(write_zarr(tmp_path, tensors, dtypes), tensors)
    assert {name: array.attrs["dtype"] for name, array in arrays.items()} == dtypes
    stand_ins = {dtypes[name]: array.dtype.name for name, array in arrays.items() if array.dtype.name != dtypes[name]}
    small_floats = {dtype: "uint8" for dtype in DTYPES if dtype.startswith(("float8", "float4"))}
    assert stand_ins == {"bfloat16": "uint16", "complex32": "uint32", **small_floats}


def test_odd_names(tmp_path):
    tensors = {name: np.arange(3) + number for number, name in enumerate(PLAIN_NAMES + ODD_NAMES)}
    arrays = assert_all_read(write_zarr(tmp_path, tensors), tensors)
    assert [name for name, array in arrays.items() if array.path == name and name not in PLAIN_NAMES] == []
    assert [arrays[name].path for name in PLAIN_NAMES] == PLAIN_NAMES
    assert zarr.open_group(tmp_path, mode="r", use_consolidated=False)["x/y/z"][0] == tensors["x/y/z"][0]


@repeatable
@given(
    st.sets(st.lists(st.sampled_from([*"//.._%a\0\\", "2F", "25", "zarr.json"]), min_size=1, max_size=6).map("".join))
)
def test_escaping_is_reversible_and_puts_no_array_in_another(names):
    folders = {name: array_folder(name, names) for name in names}
    for name, folder in folders.items():
        assert unquote(folder) == name
        assert not any(other.startswith(f"{folder}/") for other in folders.values())
        assert all(part.strip(".") and not part.startswith("__") and part != "zarr.json" for part in folder.split("/"))


@settings(repeatable, max_examples=40)
@given(st.data(), st.lists(st.integers(1, 9), max_size=3).map(tuple), st.sampled_from(["u1", "f4", "c16"]))
def test_any_box_of_any_shape(data, shape, dtype):
    tensor = np.arange(prod(shape)).astype(dtype).reshape(shape)
    band_bytes = tensor.itemsize * data.draw(st.integers(1 + tensor.size // 8, 2 + tensor.size))
    tiny = {"_BAND_BYTES": band_bytes, "_MIN_CHUNK_BYTES": band_bytes // 4, "_MIN_COLUMN_BYTES": 1, "_MAX_PADDING": 0.5}
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        with mock.patch.multiple(zarr_writer, **tiny), mock.patch.object(checksums, "_MIN_BLOCK_BYTES", 16):
            cut = bands(TensorEntry(path=("t",), dtype=tensor.dtype.name, shape=shape))
            write_zarr(folder, {"t": tensor})
        assert (times_covered(shape, cut) == 1).all()
        assert all(band.lies_in(shape) and band.volume * tensor.itemsize <= band_bytes for band in cut)
        assert_all_read(folder, {"t": tensor})
        for box in data.draw(st.lists(boxes_in(shape), min_size=3, max_size=3)):
            assert read(reader_of(folder), "t", box)[0].tobytes() == tensor[(*box.slices(), ...)].tobytes()


@repeatable
@given(st.lists(st.integers(1, 9) | st.integers(1, 1 << 16) | st.integers(1, 1 << 27), max_size=4).map(tuple))
def test_bands_are_bounded_and_padding_is_small(shape):
    band, chunk = zarr_writer.band_and_chunk(shape, 4)
    assert prod(band) * 4 <= 16 * MIB and zarr_reader.cell_count(band, chunk) <= 8
    assert band == chunk or prod(chunk) * 4 >= 1.5 * MIB
    assert zarr_reader.cell_count(shape, chunk) * prod(chunk) <= 1.03 * prod(shape)


def test_shards_on_either_axis_read_little_else(tmp_path):
    tensor = np.arange(2049 * 4096, dtype=np.uint32).reshape(2049, 4096)[:, ::-1].astype(np.uint16, order="C")
    tensor += np.arange(2049, dtype=np.uint16)[:, None]
    assert_all_read(write_zarr(tmp_path, {"w": tensor}), {"w": tensor})
    for box in (Box((0, 1024), (2049, 1024)), Box((700, 0), (700, 4096))):
        found, transferred = read(reader_of(tmp_path), "w", box)
        assert np.array_equal(found, tensor[box.slices()])
        assert transferred.excess_bytes == transferred.bytes_read - found.nbytes < 0.15 * found.nbytes


def test_a_row_larger_than_a_band_is_cut():
    cut = bands(TensorEntry(path=("w",), dtype="float32", shape=(2, 10 * MIB)))
    assert [band.offset[0] for band in cut] == [0, 0, 0, 1, 1, 1] and sum(band.volume for band in cut) == 20 * MIB


def test_blocks_grow_to_keep_the_index_small(tmp_path, monkeypatch):
    monkeypatch.setattr("waypost.universal_format.zarr_writer._BLOCKS_WANTED", 2)
    tensors = {"w": np.arange(1 << 15).reshape(256, -1)}
    assert_all_read(write_zarr(tmp_path, tensors), tensors)
    assert len(reader_of(tmp_path).index_of_rank(0).arrays["w"].checksums) == 2 * 8


def test_an_alias_is_an_array_for_others_and_its_owner_for_us(tmp_path):
    weight = np.arange(6.0)
    arrays = assert_all_read(write_zarr(tmp_path, {"w": weight}, aliases={"tied": "w"}), {"w": weight, "tied": weight})
    assert arrays["tied"].attrs["alias_of"] == "w" and reader_of(tmp_path).manifest.nbytes == weight.nbytes
    (tmp_path / "tied" / "c.0").unlink()
    assert read(reader_of(tmp_path), "tied")[0].tobytes() == weight.tobytes()
    assert find_damage(reader_of(tmp_path)) == [f"{tmp_path}/tied/c.0 is missing"]


def test_odd_names_on_every_kind_of_store(root):
    tensors = {name: np.arange(3) + number for number, name in enumerate(PLAIN_NAMES + ODD_NAMES)}
    reader = reader_of(write_zarr(root, tensors))
    assert [name for name, tensor in tensors.items() if not np.array_equal(read(reader, name)[0], tensor)] == []
    assert find_damage(reader) == []


def test_the_manifest_comes_last_and_is_read_once(tmp_path):
    entries = [
        ValueEntry(path=("a",)),
        ValueEntry(path=("b",), partial=True),
        ValueEntry(path=("c",), everywhere=False),
    ]
    closing = CLOSING | {"values": {"a": 1, "b": 2, "c": 3}, "metrics": {"loss": 2.0, "diverged": float("nan")}}
    first, second = (ZarrWriter(entries).closing_files(digests={}, **closing)[-1] for _ in range(2))
    assert first[0] == "manifest.json" and json.loads(first[1])["identity"] != json.loads(second[1])["identity"]
    write_entries(tmp_path, entries, None, **closing)
    with mock.patch.object(LocalStorage, "read", autospec=True, side_effect=LocalStorage.read) as reads:
        reader = reader_of(tmp_path)
    assert [call.args[1] for call in reads.call_args_list] == ["manifest.json"]
    assert (reader.index_of_rank(0).held, reader.manifest.metrics) == (["b", "c"], {"loss": 2.0})


def test_a_release_without_the_feature_refuses_it(tmp_path, monkeypatch):
    write_zarr(tmp_path, {"w": np.arange(3)})
    monkeypatch.setattr(checksums, "KNOWN_FEATURES", frozenset())
    with pytest.raises(FormatVersionError, match=r"feature 'zarr'.*upgrade"):
        reader_of(tmp_path)


def test_the_writer_refuses_what_it_could_not_read_back():
    entry, elements = TensorEntry(path=("w",), dtype="float32", shape=(4,)), np.zeros(4, np.uint32)
    writer = ZarrWriter([entry])
    with pytest.raises(UsageError, match="not one of the bands"):
        writer.encode_band(entry, Box((0,), (2,)), elements[:2])
    for wrong in (elements[:1], elements.astype(np.uint16)):
        with pytest.raises(UsageError, match="cannot be made of"):
            writer.encode_band(entry, Box.whole((4,)), wrong)
    _, digest = writer.encode_band(entry, Box.whole((4,)), elements)
    for digests in ({}, {"w": [digest, digest]}, {"w": [digest[:4]]}, {"w": ["?"]}):
        with pytest.raises(UsageError, match="not those of its bands"):
            writer.closing_files(digests=digests, **CLOSING)
    with pytest.raises(StateError, match="listed twice"):
        ZarrWriter([entry, entry])
    with pytest.raises(StateError, match="has no value"):
        ZarrWriter([ValueEntry(path=("v",))]).closing_files(digests={}, **CLOSING)


def test_neither_zarr_nor_torch_is_imported():
    code = "import sys, waypost.universal_format.zarr_writer, waypost.universal_format.verify; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fastcrc" in modules and not {"zarr", "torch"} & {*modules}


def test_the_page(tmp_path, monkeypatch):
    section = PAGE.partition("\n## The consolidated form")[2].partition("\n## ")[0]
    fields = (*zarr_reader.StoredArray.__struct_fields__, "arrays", "nodes")
    assert [field for field in fields if f"`{field}`" not in section] == []
    weight = np.arange(20).reshape(10, 2).astype(ml_dtypes.bfloat16)
    write_zarr(tmp_path / "llama.zarr", {"model/embed.weight": weight})
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    assert names["rows"].dtype == weight.dtype and np.array_equal(names["rows"], weight[:8])
