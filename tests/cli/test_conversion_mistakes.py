"""What a newcomer types, and what a careless copy leaves: each works or gets one clear line."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import waypost
from tests.cli.calling import failure, invoke, report
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import read_all
from tests.reshard.megatron_cases import UNRECORDED

SPEC = "files: stage{pp}/rank{tp}.pt\nrules:\n  - {stored: w, tp: {split: 0}}\n"


@pytest.fixture
def whole(tmp_path):
    torch.save({"model": {"w": torch.arange(8.0)}}, tmp_path / "whole.pt")
    return tmp_path / "whole.pt"


@pytest.fixture
def ranks(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    for pp in range(2):
        (stage := tmp_path / "job" / "ranks" / f"stage{pp}").mkdir(parents=True)
        for tp, part in enumerate(torch.arange(8.0).chunk(2)):
            torch.save({"model": {"w": part.clone()}, "tp": 2, "pp": 2}, stage / f"rank{tp}.pt")
    return tmp_path / "job" / "ranks"


def test_a_degree_that_the_target_cannot_have_is_never_ignored(tmp_path, ranks):
    out, megatron = tmp_path / "out", checkpoint_of("megatron_tp_per_rank")
    by_spec = ("convert", ranks, out, "--spec", tmp_path / "spec.yaml")
    assert "torch has no tp" in failure(*by_spec, "--to", "torch", "--tp", 4, status=2)
    assert "--mesh" in failure(*by_spec, "--to", "sharded", "--pp", 2, status=2)
    assert "--set tp=N" in failure("convert", megatron, out, "--to", "hf", "--tp", 2, status=2)
    assert not out.exists()
    invoke(
        "convert",
        megatron,
        out,
        "--to",
        "hf",
        "--tp",
        1,
        *(f"--set={name}={value}" for name, value in UNRECORDED.items()),
    )


@pytest.mark.parametrize(
    ("case", "spec"), [("megatron_tp_per_rank", "megatron"), ("megatron_tp_torch_dist", "megatron-torch-dist")]
)
def test_naming_the_spec_that_the_reader_applies_changes_nothing(tmp_path, case, spec):
    invoke("convert", checkpoint_of(case), tmp_path / "out", "--to", "safetensors", "--spec", spec)
    assert_same_bits(read_all(tmp_path / "out"), expected_of(case))
    assert_same_bits(read_all(checkpoint_of(case), spec=spec), expected_of(case))


def test_naming_the_spec_that_the_writer_applies_changes_nothing(tmp_path):
    command = ("convert", checkpoint_of("hf_bin_sharded"), tmp_path / "out", "--to", "megatron", "--pp", 2, "--dry-run")
    assert report(*command, "--spec", "megatron")["files"] == report(*command)["files"]


def test_one_file_is_not_written_under_a_folders_name(tmp_path, whole):
    assert "out/ is a folder" in failure("convert", whole, f"{tmp_path}/out/", "--to", "safetensors", status=2)
    invoke("convert", whole, f"{tmp_path}/out/", "--to", "zarr")


def test_only_a_keys_place_may_be_empty(tmp_path, whole):
    invoke("convert", whole, tmp_path / "out", "--to", "dcp", "--to-set", "model_key=")
    assert list(dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata) == ["w"]
    assert "NAME=VALUE" in failure("convert", whole, tmp_path / "other", "--to", "hf", "--set", "tied=", status=2)


def test_ranks_one_level_off_are_explained(tmp_path, ranks):
    options = (tmp_path / "out", "--to", "zarr", "--spec", tmp_path / "spec.yaml")
    assert failure("convert", ranks / "stage0", *options).endswith(f"give {ranks}")
    assert "give the folder ranks in it" in failure("convert", ranks.parent, *options)
    assert "describe them with --spec" in failure("inspect", ranks)


def test_folders_within_a_checkpoint_are_explained(tmp_path):
    for to in ("sharded", "zarr"):
        waypost.convert(checkpoint_of("hf_bin_sharded"), tmp_path / to, to=to)
    for part in (
        tmp_path / "sharded" / "log",
        tmp_path / "sharded" / "huggingface",
        tmp_path / "zarr" / "model" / "model.norm.weight",
        checkpoint_of("ds_universal_from_zero2") / "global_step3_universal" / "zero" / "norm.bias",
    ):
        assert "one part of a" in failure("convert", part, tmp_path / "out", "--to", "torch")


@pytest.mark.parametrize("case", ["megatron_tp_torch_dist", "megatron_tp_pp_torch_dist"])
@pytest.mark.parametrize("lost", [["metadata.json"], ["metadata.json", "common.pt"]])
def test_megatrons_files_are_never_read_as_plain_dcp(tmp_path, case, lost):
    shutil.copytree(checkpoint_of(case), tmp_path / "copy", ignore=shutil.ignore_patterns(*lost))
    assert f"{tmp_path}/copy/metadata.json is missing" in failure("inspect", tmp_path / "copy")


@pytest.mark.parametrize("tag", ["", "global_st", "global_step9"])
def test_an_older_step_is_not_read_in_place_of_the_one_that_latest_names(tmp_path, tag):
    shutil.copytree(checkpoint_of("ds_zero1_fp32") / "global_step3", tmp_path / "global_step3")
    (tmp_path / "latest").write_text(tag)
    assert f"{tmp_path}/latest names" in failure("inspect", tmp_path)
    assert report("inspect", tmp_path, "--step", 3)["step"] == 3


@pytest.mark.parametrize(
    ("to", "pattern"),
    [("sharded", "*.safetensors"), ("sharded", "tilings.bin"), ("sharded", "manifest.json"), ("zarr", "c.0")],
)
def test_an_lfs_pointer_in_our_own_forms_is_named(tmp_path, whole, to, pattern):
    waypost.convert(whole, tmp_path / "clone", to=to)
    (file,) = (tmp_path / "clone").rglob(pattern)
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 32\n")
    assert f"{file} is a Git LFS pointer" in failure("convert", tmp_path / "clone", tmp_path / "out", "--to", "torch")


def test_verify_says_that_a_checkpoint_is_not_ours(whole):
    assert "verify checks only those" in failure("verify", checkpoint_of("dcp_fsdp2"))
    assert "verify checks only those" in failure("verify", whole)


@pytest.mark.parametrize("to", ["sharded", "zarr", "safetensors", "dcp"])
def test_a_parameters_name_that_is_no_text_is_refused(tmp_path, to):
    group = {"params": [0], "param_names": ["\udc80"]}
    torch.save({"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [group]}}, tmp_path / "a.pt")
    assert "is no valid text" in failure("convert", tmp_path / "a.pt", tmp_path / "out", "--to", to)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "noted"),
    [
        ({"to": "zarr"}, True),
        ({"to": "torch"}, True),
        ({"to": "sharded", "mesh": 2}, True),
        ({"to": "sharded"}, False),
        ({"to": "zarr", "only": "model"}, False),
        ({"to": "hf"}, False),
    ],
)
def test_a_lone_ranks_mark_is_kept_or_its_loss_is_noted(tmp_path, options, noted):
    waypost.save(tmp_path / "run", {"model": torch.nn.Linear(2, 2), "data": waypost.PerRank({"seen": torch.ones(2)})})
    notes = waypost.convert(tmp_path / "run", tmp_path / "out", **options).notes
    assert any(note.startswith("data: saved as PerRank") for note in notes) == noted


def test_the_account_says_how_to_help_deepspeeds_loader(tmp_path):
    notes = " ".join(waypost.convert(checkpoint_of("dcp_hsdp_bf16"), tmp_path, to="deepspeed", dry_run=True).notes)
    assert "no frozen parameter" in notes and "one step tensor" in notes and "widened to float32" in notes
