"""`convert`: what it replaces, files of several parts, and its options."""

import os
import shutil

import pytest
import torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import (
    assert_refused,
    assert_tidy,
    read_all,
    read_by_its_library,
    saved,
    small_parts,
    weights,
)
from tests.universal_format.saving import flip_bit
from waypost.cli import reports
from waypost.universal_format.storage import open_storage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FORMATS = ["sharded", "zarr", "safetensors", "torch", "dcp"]
ZERO = "ds_zero2_bf16"


@pytest.fixture
def source(tmp_path):
    saved(tmp_path / "source.pt", weights())
    return tmp_path / "source.pt"


@pytest.mark.parametrize("to", FORMATS)
def test_a_target_is_replaced_only_when_told(tmp_path, source, to):
    waypost.convert(source, target := tmp_path / "deep" / "out", to=to)
    expected = saved(source, weights(1))
    assert_refused(tmp_path, "already exists; pass --overwrite", source, target, to=to)
    waypost.convert(source, target, to=to, overwrite=True)
    assert_same_bits(read_by_its_library(target, to), expected)
    assert_tidy(tmp_path)


def test_an_empty_folder_or_a_link_to_one_is_filled(tmp_path, source, monkeypatch):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("there")
    monkeypatch.chdir(tmp_path / "here")
    for target, folder in ((".", "here"), ("../link/", "there")):
        waypost.convert("../source.pt", target, to="zarr")
        assert torch.equal(read_by_its_library(tmp_path / folder, "zarr")["model/w"], weights()["w"])


@pytest.mark.parametrize("names", [["thesis.tex"], ["log", "checkpoints/a"], ["model.pt", "a.py"], ["manifest.json"]])
def test_a_folder_of_other_things_is_never_replaced(tmp_path, source, names):
    for path in (tmp_path / "mine" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"name": "mine"}')
    assert_refused(tmp_path, "is no checkpoint", source, tmp_path / "mine", to="zarr", overwrite=True)


def test_a_file_and_a_folder_are_not_taken_for_each_other(tmp_path, source):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    assert_refused(tmp_path, "is a folder", source, tmp_path / "folder", to="torch", overwrite=True)
    assert_refused(tmp_path, "is a file", source, tmp_path / "file", to="zarr", overwrite=True)


def test_the_source_is_never_replaced(tmp_path, source):
    shutil.copytree(checkpoint_of(ZERO), zero := tmp_path / "zero")
    shutil.copytree(checkpoint_of("hf_moe"), hf := tmp_path / "hf")
    waypost.convert(source, run := tmp_path / "run", to="sharded")
    (tmp_path / "link").symlink_to(zero)
    (step,) = (run / "checkpoints").iterdir()
    for origin, target, to in [
        (source, source, "torch"),
        (source, tmp_path, "zarr"),
        (zero, tmp_path / "link", "zarr"),
        (tmp_path / "link", f"{zero}/../zero/", "zarr"),
        (zero, zero / "global_step3", "zarr"),
        (zero / "global_step3", zero, "zarr"),
        (run, run, "sharded"),
        (step, run, "sharded"),
        (run, step, "zarr"),
        (run, step / "data-00000.safetensors", "safetensors"),
        (hf, hf / "model-00001-of-00003.safetensors", "safetensors"),
    ]:
        assert_refused(tmp_path, "(is or holds|lies within) the source", origin, target, to=to, overwrite=True)
    assert_refused(tmp_path, "is or holds the source", source, hf, to="zarr", config=hf, overwrite=True)


@pytest.mark.parametrize("to", ["sharded", "safetensors", "torch", "dcp"])
@pytest.mark.parametrize("part_bytes", [64, 4096])
def test_parts_may_end_anywhere(tmp_path, monkeypatch, to, part_bytes):
    model = weights(rows=1 + part_bytes // 64) | {"turned": weights(rows=3)["w"].T, "none": torch.empty(0, 3)}
    expected = saved(tmp_path / "source.pt", model)
    small_parts(monkeypatch, part_bytes)
    waypost.convert(tmp_path / "source.pt", tmp_path / "out", to=to)
    assert_same_bits(read_all(tmp_path / "out"), expected)
    if to != "sharded":
        assert_same_bits(read_by_its_library(tmp_path / "out", to), expected)


@pytest.mark.parametrize("part_bytes", [200 << 10, 1536 << 10])
def test_blocks_that_span_parts_have_their_checksums(tmp_path, monkeypatch, part_bytes):
    expected = saved(tmp_path / "source.pt", weights(rows=16001))
    small_parts(monkeypatch, part_bytes)
    waypost.convert(tmp_path / "source.pt", run := tmp_path / "run", to="sharded")
    assert reports.findings(open_storage(run), None, False)["ok"]
    assert_same_bits(read_all(run), expected)
    flip_bit(next(run.rglob("*.safetensors")), part_bytes)
    assert not reports.findings(open_storage(run), None, False)["ok"]


def test_damage_that_no_one_part_shows_is_found(tmp_path, monkeypatch):
    saved(source := tmp_path / "source.pt", weights(rows=2000))
    flip_bit(source, 300_000)
    small_parts(monkeypatch, 128 << 10)
    with pytest.raises(waypost.CorruptError, match=r"source\.pt is damaged"):
        waypost.convert(source, tmp_path / "out", to="safetensors")
    assert os.listdir(tmp_path) == ["source.pt"]
    waypost.convert(source, tmp_path / "out", to="safetensors", crc=False)
    assert (read_all(tmp_path / "out")["model/w"] != weights(rows=2000)["w"]).sum() == 1


def test_dtype_casts_only_the_floats_of_the_model(tmp_path):
    report = waypost.convert(checkpoint_of("dcp_fsdp2"), tmp_path / "out", to="safetensors", dtype="bf16")
    expected = {
        name: tensor.bfloat16() if name.startswith("model/") and tensor.is_floating_point() else tensor
        for name, tensor in expected_of("dcp_fsdp2").items()
    }
    assert expected["model/calls"].dtype == torch.int64
    assert_same_bits(read_by_its_library(tmp_path / "out", "safetensors"), expected)
    assert any("keeps its own dtype" in note for note in report.notes)


def test_a_cast_that_overflows_is_refused(tmp_path):
    saved(tmp_path / "source.pt", {"w": torch.tensor([1.0, 70000.0])})
    with pytest.raises(waypost.MismatchError, match="model/w has values too large for float16"):
        waypost.convert(tmp_path / "source.pt", tmp_path / "out", to="zarr", dtype=torch.float16)
    assert os.listdir(tmp_path) == ["source.pt"]


def test_master_weights_become_the_model(tmp_path, source):
    report = waypost.convert(checkpoint_of(ZERO), tmp_path / "out", to="safetensors", master=True, only="model")
    true, found = expected_of(ZERO), read_by_its_library(tmp_path / "out", "safetensors")
    expected = {
        name: true.get(f"optimizer/{name.removeprefix('model/').replace('head', 'embed')}/master", tensor)
        for name, tensor in true.items()
        if name.startswith("model/")
    }
    assert found.keys() == expected.keys() and found["model/head.weight"].dtype == torch.float32
    assert_same_bits(found, expected)
    assert "optimizer" in [left.name for left in report.left_behind]
    assert_refused(tmp_path, "master weights are asked for", source, tmp_path / "none", to="zarr", master=True)


@pytest.mark.parametrize("to", [*FORMATS, "deepspeed"])
def test_a_dry_run_writes_nothing_and_tells_the_bytes(tmp_path, to):
    plan = waypost.convert(checkpoint_of(ZERO), target := tmp_path / "new" / "out", to=to, dry_run=True)
    assert os.listdir(tmp_path) == []
    told = []
    done = waypost.convert(checkpoint_of(ZERO), target, to=to, progress=lambda *bytes: told.append(bytes))
    assert (plan.nbytes, plan.files, plan.tensors) == (done.nbytes, done.files, done.tensors)
    assert told[-1] == (plan.nbytes, plan.nbytes) and told == sorted(told)
    if to == "zarr":
        assert plan.nbytes == sum(tensor.nbytes for tensor in plan.tensors)
    else:
        home = target if target.is_dir() else target.parent
        assert plan.files == {path: (home / path).stat().st_size for path in plan.files}
        assert plan.nbytes == sum(plan.files.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "safetensor"}, "did you mean.*safetensors"),
        ({"to": "zarr", "dtype": "int8"}, "'int8' is none of"),
        ({"to": "zarr", "only": "modle"}, "has no key 'modle' to keep; it has model"),
        ({"to": "zarr", "memory": "1MB"}, "at least 48MiB"),
        ({"to": "zarr", "memory": "lots"}, "a size such as"),
        ({"to": "zarr", "mesh": 2}, "a mesh is for"),
        ({"to": "sharded", "mesh": "2x0"}, "a mesh is a number"),
        ({"to": "sharded", "mesh": "100000x100000"}, "100000 x 100000 ranks, and the most is 65536"),
        ({"to": "dcp", "mesh": "9" * 5000}, "a mesh is a number"),
        ({"to": "megatron", "to_settings": {"tp": 800, "pp": 800}}, "tp x pp asks for 800 x 800 ranks"),
        ({"to": "hf", "shard_size": "9" * 400}, "a size such as"),
        ({"to": "zarr", "step": 8}, "of step 7, not of step 8"),
        ({"to": "zarr", "settings": {"heads": 2}}, "heads is set, but is no parameter"),
        ({"to": "zarr", "to_settings": {"tp": 2}}, "--tp cuts the target, and zarr has no tp"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_written(tmp_path, source, options, message):
    assert_refused(tmp_path, message, source, tmp_path / "out", **options)


@pytest.mark.parametrize("to", ["sharded", "dcp"])
def test_a_mesh_whose_plan_would_fill_the_memory_is_refused(tmp_path, to):
    saved(source := tmp_path / "source.pt", {f"w{number}": torch.ones(2) for number in range(200)})
    assert_refused(tmp_path, "65536 ranks would cut 200 tensors", source, tmp_path / "out", to=to, mesh="256x256")
