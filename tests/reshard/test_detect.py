"""Finding the checkpoint that was meant, or explaining what was given."""

import re
import shutil

import pytest
import torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import fail_at, read_all, saved, weights
from waypost.reshard.files.inputs import read_options
from waypost.reshard.formats.source import read_source


def assert_explained(url, message):
    """Check every entry point."""
    for call in (
        waypost.open,
        lambda url: waypost.load(url, into={"model": {}}, strict=False),
        lambda url: read_source(url, read_options()),
    ):
        with pytest.raises(waypost.WaypostError, match=message):
            call(url)


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "dcp_fsdp2", "hf_bin_sharded", "megatron_tp_torch_dist"])
def test_the_one_checkpoint_in_a_folder_is_found(tmp_path, case):
    shutil.copytree(checkpoint_of(case), tmp_path / "saved")
    (tmp_path / "train.log").touch()
    (tmp_path / "tensorboard").mkdir()
    assert "holds one checkpoint, saved" in " ".join(waypost.open(tmp_path).notes)
    assert_same_bits(read_all(tmp_path), expected_of(case))


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        ("ds_zero3_bf16", "global_step3"),
        ("ds_universal_from_zero2", "global_step3_universal"),
        ("megatron_tp_pp_per_rank", "iter_0000003"),
    ],
)
def test_one_steps_folder_is_read(case, inner):
    assert_same_bits(read_all(checkpoint_of(case) / inner), expected_of(case))


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("ds_zero2_bf16", "latest"),
        ("ds_zero2_bf16", "global_step3/mp_rank_00_model_states.pt"),
        ("ds_zero2_bf16", "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("ds_pipeline", "global_step3/layer_01-model_states.pt"),
        ("ds_universal_from_zero2", "global_step3_universal/zero"),
        ("ds_universal_from_zero2", "global_step3_universal/zero/norm.bias/fp32.pt"),
        ("dcp_fsdp2", "__1_0.distcp"),
        ("dcp_fsdp2", ".metadata"),
        ("hf_moe", "model-00001-of-00003.safetensors"),
        ("hf_moe", "config.json"),
        ("hf_bin_sharded", "pytorch_model-00002-of-00003.bin"),
        ("megatron_tp_per_rank", "iter_0000003/mp_rank_01"),
        ("megatron_tp_per_rank", "iter_0000003/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_part_is_never_read_as_the_whole(tmp_path, case, part):
    path = checkpoint_of(case) / part
    assert path.exists()
    assert_explained(path, "is one part of a.*; give ")
    if path.is_file() and path.suffix in (".pt", ".bin", ".safetensors", ".distcp") and path.stem != "fp32":
        assert_explained(shutil.copy(path, tmp_path), "is one part of a")
        if path.name != "mp_rank_00_model_states.pt":  # in ZeRO-2 that has the whole model
            with pytest.raises(waypost.WaypostError):
                read_all(tmp_path)


def test_another_librarys_shard_is_a_part_too(tmp_path):
    saved(shard := tmp_path / "open_clip_model-00001-of-00002.bin", weights())
    for url in (shard, tmp_path):
        assert_explained(url, "is one part of a checkpoint")
    assert read_all(shard.rename(tmp_path / "adapter-00001-of-00001.bin")).keys() == {"model/w", "model/b"}


@pytest.mark.parametrize("name", ["rank{}.pt", "model_tp_{}.pt", "consolidated.0{}.pth"])
def test_home_made_ranks_files_are_pointed_out(tmp_path, name):
    for rank in range(2):
        saved(tmp_path / name.format(rank), weights(rank))
    assert_explained(tmp_path, "several checkpoints.*--spec")
    assert "may be one rank's part" in " ".join(waypost.open(tmp_path / name.format(0)).notes)


def test_several_checkpoints_need_a_choice(tmp_path):
    for step in (3, 30):
        torch.save({"model": weights(step), "step": step}, tmp_path / f"step-{step}.pt")
    assert_explained(tmp_path, r"several checkpoints \(step-3.pt, step-30.pt\)")
    assert torch.equal(read_all(tmp_path, step=3)["model/w"], weights(3)["w"])
    assert waypost.open(tmp_path / "step-30.pt").notes == []


def test_a_folder_of_other_things_says_what_it_has(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert_explained(tmp_path, "there is no checkpoint at")
    assert_explained(tmp_path / "missing", "there is no checkpoint at")
    assert_explained(tmp_path / "notes.txt", r"notes\.txt is ")


def test_an_unfinished_conversion_is_named_from_above_and_below(tmp_path):
    fail_at("rename", checkpoint_of("ds_zero2_bf16"), out := tmp_path / "home" / "out", skipped=1, to="deepspeed")
    saved(out / "model.pt", weights())
    for url in (out, out.parent, out / "global_step3_universal", out / "model.pt"):
        assert url.exists()
        assert_explained(url, re.escape(f"{out} is a conversion that has not finished"))


@pytest.fixture
def run(tmp_path):
    waypost.save(tmp_path / "job" / "run", {"model": weights()}, 5)
    return tmp_path / "job" / "run"


def test_parts_of_our_own_forms_are_explained(run, tmp_path):
    (folder,) = (run / "checkpoints").iterdir()
    waypost.convert(run, tmp_path / "zarr", to="zarr")
    for part in (next(folder.glob("*.safetensors")), folder / "manifest.json", tmp_path / "zarr" / "model"):
        assert_explained(part, "is one part of a waypost checkpoint; give ")
    with pytest.raises(waypost.NotFoundError, match=re.escape(f"holds one; give {run}")):
        waypost.open(run.parent)
    assert waypost.convert(run.parent, tmp_path / "out", to="torch").step == 5


def test_an_unfinished_save_is_no_checkpoint(run):
    (folder,) = (run / "checkpoints").iterdir()
    (folder / "manifest.json").unlink()
    assert_explained(folder, "no manifest|there is no checkpoint")
    assert_explained(next(folder.glob("*.safetensors")), "is one part of a waypost checkpoint")


def test_other_files_in_a_runs_root_do_not_hide_it(run):
    shutil.copytree(checkpoint_of("hf_moe"), run, dirs_exist_ok=True)
    saved(run / "best.pt", weights(1))
    found = read_all(run)
    assert found.keys() == {"model/w", "model/b"} and torch.equal(found["model/w"], weights()["w"])
    assert read_source(run, read_options()).contents.step == 5


def test_a_new_run_neither_restores_nor_ignores_a_file_in_its_root(tmp_path):
    saved(tmp_path / "pretrained.pt", weights(1))
    checkpointer = waypost.Checkpointer(tmp_path, {"model": weights()}, memory=False, signals=())
    with checkpointer, pytest.raises(waypost.NotFoundError, match=r"holds pretrained\.pt"):
        checkpointer.restore()
