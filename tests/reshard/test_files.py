"""The readers against what torch and safetensors write, and the writers against what they read."""

import io
import os
import pickle
import shutil
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.reshard.cases import as_torch, assert_same_bits, contents_of
from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files import torch_reader, zip_layout
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.output import CrcSegment, TensorSegment
from waypost.reshard.files.safetensors import read_safetensors, safetensors_segments
from waypost.reshard.files.state_dict_reader import sanitize
from waypost.reshard.files.torch_pickle import unpickle_torch
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Zeros
from waypost.universal_format.manifest import DTYPES
from waypost.universal_format.storage import open_storage
from waypost.universal_format.values import SparseShell

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
either_format = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


def noise(name, *shape):
    dtype = getattr(torch, name)
    data = torch.randint(2 if name == "bool" else 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return data.view(dtype)


def every_tensor():
    torch.manual_seed(0)
    base, noted = torch.randn(6, 8), torch.randn(3)
    noted.note = "kept by torch"
    return {name: noise(name, 3, 4) for name in DTYPES if hasattr(torch, name)} | {
        "base": base,
        "transposed": base.T,
        "strided": base[1::2, 3:],
        "expanded": base[2].expand(5, 8),
        "windows": base.unfold(1, 3, 1),
        "scalar": base[4, 5],
        "empty": torch.empty(0, 3),
        "empty view": base[6:],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "parameter subclass": Weight(torch.randn(2)),
        "subclass": torch.randn(2).as_subclass(Tagged),
        "noted": noted,
    }


def read(path, **options):
    return read_torch(Folder(open_storage(path.parent), **options), path.name)


def saved(tmp_path, value, zipped=True, protocol=2):
    torch.save(value, tmp_path / "saved.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return tmp_path / "saved.pt"


def cleaned(path):
    return sanitize(read(path), (), Contents("torch.save", str(path)))


def torch_of(lazy):
    return {name: as_torch(tensor) for name, tensor in lazy.items()}


def write(path, segments):
    """Write the segments to a file, leaving all-zero tensors as holes."""
    crcs = []
    with open(path, "wb") as file:
        for segment in segments:
            if isinstance(segment, TensorSegment) and isinstance(segment.tensor, Zeros):
                file.seek(segment.tensor.nbytes, os.SEEK_CUR)
                crcs.append(0)
            elif isinstance(segment, TensorSegment):
                file.write(data := segment.tensor.read().tobytes())
                crcs.append(zipfile.crc32(data))
            else:
                file.write(segment.make(crcs) if isinstance(segment, CrcSegment) else segment)
    return path


@either_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_tensor_is_read(tmp_path, zipped, protocol):
    state = every_tensor()
    found = read(saved(tmp_path, state | {"tied": state["base"].detach()}, zipped, protocol))
    assert_same_bits(torch_of(found), state)
    assert found["tied"] is found["base"] is not found["transposed"]


@either_format
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_values_arrays_and_streams_are_read(tmp_path, zipped, protocol):
    values = {
        "numbers": [0, -1, 255, 65536, 1 << 70, -0.0, float("inf"), 1 + 2j, True, None, np.float32(1.5), np.int64(3)],
        "text": ["", "é\ud800", b"", b"\xff\0", bytearray(b"ab"), bytearray(), Path("a/b")],
        "containers": [(), {1, 2}, frozenset("a"), OrderedDict(a=1), Counter(a=2), {(1, "a"): 2}, Namespace(a=[1])],
        "torch": [torch.Size([2, 3]), torch.Size()],
    }
    cube = np.arange(24, dtype="f4").reshape(2, 3, 4)
    arrays = [np.random.RandomState(0).get_state()[1], cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], cube]
    arrays += [cube.astype(code) for code in ("?", ">i2", "f2", "c16")] + [np.array(3), np.empty((0, 2))]
    odd = {
        "stream": io.BytesIO(b"extra"),
        "objects": np.array([1, "a"], object),
        "names": [torch.int8, torch.device("cuda:1")],
    }
    found = cleaned(saved(tmp_path, {"values": values, "arrays": arrays, **odd}, zipped, protocol))
    assert found["values"] == values
    assert repr(found["values"]["numbers"]) == repr(values["numbers"])
    for lazy, array in zip(found["arrays"], arrays, strict=True):
        assert (lazy.dtype, lazy.shape) == (array.dtype.name, array.shape)
        assert np.array_equal(lazy.read().view(lazy.dtype), array)
    assert found["stream"] == b"extra"
    assert found["objects"]["state"][-1] == [1, "a"]
    assert found["names"] == ["int8", "cuda:1"]


@either_format
def test_storages_tagged_cuda_need_no_gpu(tmp_path, monkeypatch, zipped):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = saved(tmp_path, state := {"w": torch.randn(3)}, zipped)
    assert b"cuda:3" in path.read_bytes()
    assert_same_bits(torch_of(read(path)), state)


def test_an_archive_without_checksums_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path, state := every_tensor())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_bits(torch_of(read(path)), state)


@pytest.mark.parametrize("first", [0, 1, 7])
def test_a_pickle_may_number_its_memo_from_anywhere(first):
    put, get = (lambda at, code=code: code + bytes([first + at]) for code in (b"q", b"h"))
    data = b"\x80\x02(]" + put(0) + b"K\x05a}" + put(1) + get(0) + b"K\x09" + put(0) + get(1) + get(0) + b"t."
    assert unpickle_torch(data, "it")[0] == pickle.loads(data) == ([5], {}, [5], 9, {}, 9)


def test_a_legacy_pickle_may_be_longer_than_the_first_read(tmp_path, monkeypatch):
    path = saved(tmp_path, state := every_tensor(), zipped=False)
    for size in range(100, 400, 23):
        monkeypatch.setattr(torch_reader, "_FIRST_READ_BYTES", size)
        assert_same_bits(torch_of(read(path)), state)


@either_format
def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    path = saved(tmp_path, {"w": torch.ones(4)}, zipped)
    for size in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, size)
        with pytest.raises(CorruptError, match=r"saved\.pt"):
            read(path)


def test_a_meta_tensor_is_no_weight(tmp_path):
    hollow = torch.empty(2, 3, device="meta")
    assert cleaned(saved(tmp_path, [hollow]))[0]["args"][:2] == ("float32", (2, 3))
    with pytest.raises(UnsupportedError, match=r"head .*meta_tensor"):
        contents_of(saved(tmp_path, {"body": torch.ones(1), "head": torch.nn.Parameter(hollow)}))


@pytest.fixture(scope="module")
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def dtensor():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    return DTensor.from_local(torch.eye(2), DeviceMesh("cpu", [0]), [Shard(0)])


def sharded_tensor():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    return sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2, 2)


REFUSED = [
    ("sparse tensor", lambda: torch.eye(2).to_sparse_bsc((1, 1))),
    ("sparse tensor", lambda: torch.eye(2).to_sparse_csr()),
    ("quantised tensor", lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8)),
    ("nested tensor", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
    ("DTensor", dtensor),
    ("DTensor", lambda: torch.nn.Parameter(dtensor())),
    ("ShardedTensor", sharded_tensor),
]


@pytest.mark.usefixtures("one_rank")
@either_format
@pytest.mark.parametrize(("kind", "make"), REFUSED)
def test_what_is_no_whole_dense_tensor_is_refused_by_name(tmp_path, zipped, kind, make):
    state = {"model": {"w": torch.ones(1)}, "ema": [Namespace(shadow=make())]}
    with pytest.raises(UnsupportedError, match=rf"ema/0/shadow in .*saved\.pt is a {kind}"):
        read(saved(tmp_path, state, zipped))


def test_a_coo_tensor_stays_sparse(tmp_path):
    sparse = torch.eye(3).to_sparse()
    found = cleaned(saved(tmp_path, [sparse]))[0]
    assert found.shell == SparseShell((3, 3), coalesced=True)
    assert_same_bits(torch_of(found), {"indices": sparse.indices(), "values": sparse.values()})


def test_a_conjugated_view_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="conjugated"):
        read(saved(tmp_path, torch.tensor([1j]).conj()))


@pytest.mark.parametrize("at", [0, 100_000, 200_000, 399_999])
def test_a_flipped_byte_is_caught(tmp_path, at):
    weight = torch.randn(100, 1000)
    path = saved(tmp_path, weight)

    def read_parts_and_audit():
        lazy = read(path)
        for part in (lazy.narrow(0, 20, 40), lazy.narrow(0, 30, 60), lazy.narrow(1, 0, 5), lazy.narrow(0, 70, 100)):
            part.read()
        lazy.verify()

    read_parts_and_audit()
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes()) + at] ^= 1
    path.write_bytes(data)
    for reading in (lambda: read(path).read(), read_parts_and_audit):
        with pytest.raises(CorruptError, match=r"saved\.pt is damaged.*CRC"):
            reading()
    assert (as_torch(read(path, crc=False)) != weight).sum() == 1


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_the_crcs_of_parts_are_joined_as_they_are_read(tmp_path, order):
    weight = torch.randn(100, 1000)
    path = saved(tmp_path, weight)

    def read_in_parts():
        parts = read(path).split(0, [25] * 4)
        for at in order:
            parts[at].read()

    read_in_parts()
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes()) + 150_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptError, match="CRC"):
        read_in_parts()


def test_a_repacked_archive_is_read_or_explained(tmp_path):
    state = {"w": torch.randn(300)}
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with (
            zipfile.ZipFile(saved(tmp_path, state)) as old,
            zipfile.ZipFile(tmp_path / str(method), "w", method) as new,
        ):
            for name in old.namelist():
                with new.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(old.open(name), member)
    assert_same_bits(torch_of(read(tmp_path / str(zipfile.ZIP_STORED))), state)
    with pytest.raises(UnsupportedError, match="compressed"):
        read(tmp_path / str(zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize("wide", [False, True], ids=["zip", "zip64"])
def test_torch_loads_what_is_written(tmp_path, monkeypatch, wide):
    if wide:
        monkeypatch.setattr(zip_layout, "_WIDE_FROM", 0)
    state = every_tensor()
    values = [1 << 70, "é", b"", b"\xff", bytearray(b"a"), {1}, 1j, Counter(a=1), OrderedDict(a=()), {(1, 2): None}]
    values += [torch.Size([1]), torch.float8_e5m2, torch.device("cpu"), True, -0.5]
    lazy = cleaned(saved(tmp_path, state | {"values": values, "tied": state["base"]}))
    path = write(tmp_path / "written.pt", torch_segments(lazy))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert_same_bits(loaded, state)
        assert repr(loaded["values"]) == repr(values)
        assert loaded["tied"].data_ptr() == loaded["base"].data_ptr()
    assert_same_bits({name: as_torch(tensor) for name, tensor in read(path).items() if name in state}, state)


def test_an_archive_over_4_gib_is_written_and_read(tmp_path):
    size, state = (4 << 30) + 64, {"after": torch.randn(5)}
    path = write(
        tmp_path / "large.pt", torch_segments({"hole": Zeros("uint8", [size]), **read(saved(tmp_path, state))})
    )
    loaded, found = torch.load(path, weights_only=True, mmap=True), read(path)
    assert loaded["hole"].shape == found["hole"].shape == (size,)
    assert not found["hole"].narrow(0, size - 9, size).read().any()
    assert_same_bits(loaded, state)
    assert_same_bits({"after": as_torch(found["after"])}, state)
    path.unlink()


def test_safetensors_both_ways(tmp_path):
    lacking = {"complex32", "complex128"}
    state = {name: t.detach().contiguous().clone() for name, t in every_tensor().items() if name not in lacking}
    safetensors.torch.save_file(state, tmp_path / "theirs", {"a": "b"})
    lazy, metadata = read_safetensors(Folder(open_storage(tmp_path)), "theirs")
    assert metadata == {"a": "b"}
    assert_same_bits(torch_of(lazy), state)
    assert_same_bits(safetensors.torch.load_file(write(tmp_path / "ours", safetensors_segments(lazy))), state)
