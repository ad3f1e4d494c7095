"""What `--overwrite` replaces, and all that it must leave alone."""

import errno
import fcntl
import os
import shutil
import subprocess

import pytest
import torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import (
    ONE_THREAD,
    assert_refused,
    assert_tidy,
    fail_at,
    files_in,
    read_all,
    saved,
    watching_changes,
    weights,
)
from tests.universal_format.saving import flip_bit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MEGATRON = checkpoint_of("megatron_tp_pp_per_rank")
BYSTANDERS = ("README.md", "train.py", ".git/HEAD", "data/labels.csv", "checkpoint-500/model.safetensors", "log/a.txt")


@pytest.fixture
def source(tmp_path):
    saved(tmp_path / "source.pt", weights())
    return tmp_path / "source.pt"


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"to": "hf", "shard_size": "1kB"}, "hf"),
        ({"to": "hf"}, "zarr"),
        ({"to": "dcp", "mesh": 4}, "dcp"),
        ({"to": "zarr"}, "zarr"),
        ({"to": "zarr"}, "sharded"),
        ({"to": "sharded", "mesh": 4}, "sharded"),
        ({"to": "sharded"}, "deepspeed"),
        ({"to": "deepspeed"}, "deepspeed"),
    ],
)
def test_all_of_the_old_checkpoint_goes_and_nothing_else(tmp_path, source, old, new):
    saved(tmp_path / "old.pt", weights(1) | {"c": torch.ones(3)})
    for name, origin, options in (("out", tmp_path / "old.pt", old), ("expected", source, {"to": new})):
        waypost.convert(origin, tmp_path / name, **options)
        put(tmp_path / name, *BYSTANDERS)
    waypost.save(run := tmp_path / "out" / "run", {"w": torch.ones(2)}, 1000, pin=True)
    run_files = files_in(run)

    report = waypost.convert(source, tmp_path / "out", to=new, overwrite=True)

    assert files_in(run) == run_files and any("--overwrite replaces" in note for note in report.notes)
    shutil.rmtree(run)
    found = files_in(tmp_path / "out")
    assert found.keys() == files_in(tmp_path / "expected").keys()
    assert all(found[name] == b"mine" for name in BYSTANDERS)
    assert_same_bits(read_all(tmp_path / "out" / ("model.safetensors" if new == "hf" else "")), read_all(source))


def test_a_trainers_optimizer_and_tokenizer_do_not_stay_beside_other_weights(tmp_path, source):
    shutil.copytree(checkpoint_of("hf_bin_sharded"), target := tmp_path / "out")
    put(target, "optimizer.pt", "trainer_state.json", "tokenizer.json", "modeling_mine.py")
    waypost.convert(source, target, to="hf", overwrite=True)
    assert sorted(os.listdir(target)) == ["model.safetensors", "modeling_mine.py"]


def test_megatron_loses_only_the_ranks_of_the_step_that_is_written(tmp_path):
    shutil.copytree(MEGATRON, target := tmp_path / "out")
    (step,) = target.glob("iter_*")
    shutil.copytree(step, other := target / "iter_0000001")
    put(step, "notes.txt")
    before = files_in(other)
    waypost.convert(MEGATRON, target, to="megatron", overwrite=True)
    assert sorted(os.listdir(step)) == ["mp_rank_00", "notes.txt"] and files_in(other) == before
    assert_same_bits(read_all(target), read_all(MEGATRON))


@pytest.mark.parametrize("to", ["deepspeed", "dcp"])
def test_deepspeed_keeps_its_steps_and_no_longer_points_at_them(tmp_path, source, to):
    shutil.copytree(checkpoint_of("ds_zero2_bf16"), target := tmp_path / "out")
    waypost.convert(source, target, to=to, overwrite=True)
    assert_same_bits(read_all(target), read_all(source))
    assert_same_bits(read_all(target / "global_step3"), expected_of("ds_zero2_bf16"))


def test_no_rank_stays_of_a_specs_larger_layout(tmp_path):
    (spec := tmp_path / "spec.yaml").write_text("files: r{tp}.pt\nrules:\n  - {stored: w, tp: {split: 0}}")
    expected = saved(source := tmp_path / "source.pt", {"w": torch.arange(8.0)})
    waypost.convert(source, target := tmp_path / "out", to="torch", to_spec=spec, to_settings={"tp": 4})
    put(target, "rest.pt")
    waypost.convert(source, target, to="torch", to_spec=spec, to_settings={"tp": 2}, overwrite=True)
    assert sorted(os.listdir(target)) == ["r0.pt", "r1.pt", "rest.pt"]
    assert_same_bits(read_all(target, spec=spec), expected)


@pytest.mark.parametrize("to", ["sharded", "hf"])
def test_a_run_that_was_saved_to_or_pinned_is_not_replaced(tmp_path, source, to):
    report = waypost.save(tmp_path / "one", {"w": torch.ones(2)}, 1)
    waypost.save(tmp_path / "pinned", {"w": torch.ones(2)}, 1, pin=True)
    waypost.convert(source, tmp_path / "continued", to="sharded")
    with waypost.Checkpointer(tmp_path / "continued", {"w": torch.ones(2)}, memory=False) as checkpointer:
        checkpointer.claim()
    refused = {"one": "saved to", "continued": "saved to", "pinned": "pinned", report.url: "one step"}
    for target, why in refused.items():
        assert_refused(tmp_path, why, source, tmp_path / target, to=to, overwrite=True)


def test_a_file_of_the_users_is_not_replaced_for_having_the_same_name(tmp_path, source):
    waypost.convert(source, target := tmp_path / "out", to="dcp")
    put(target, "config.json", "log")
    assert_refused(tmp_path, r"has config\.json where", checkpoint_of("hf_moe"), target, to="hf", overwrite=True)
    assert_refused(tmp_path, "has log where", source, target, to="sharded", overwrite=True)


def test_one_file_replaces_only_a_checkpoint(tmp_path, source):
    put(tmp_path, "train.py", "damaged.pt")
    shutil.make_archive(tmp_path / "data", "zip", tmp_path, "train.py")
    for name in ("train.py", "data.zip"):
        assert_refused(tmp_path, "is no checkpoint", source, tmp_path / name, to="torch", overwrite=True)
    torch.save({}, tmp_path / "no_suffix")
    for name in ("damaged.pt", "no_suffix"):
        waypost.convert(source, tmp_path / name, to="torch", overwrite=True)
        assert_same_bits(read_all(tmp_path / name), read_all(source))


def test_which_of_two_checkpoints_to_replace_is_not_guessed(tmp_path, source):
    waypost.convert(source, target := tmp_path / "out", to="dcp")
    put(target, "model.safetensors")
    assert_refused(tmp_path, "several formats", source, target, to="hf", overwrite=True)


def test_nothing_is_removed_or_written_through_a_link(tmp_path, source):
    waypost.convert(source, target := tmp_path / "out", to="dcp")
    put(base := tmp_path / "base", "config.json", "tokenizer.json")
    (target / "huggingface").symlink_to(base)
    waypost.convert(source, target, to="dcp", overwrite=True)
    assert sorted(os.listdir(base)) == ["config.json", "tokenizer.json"]
    assert_refused(tmp_path, "has huggingface where", checkpoint_of("hf_moe"), target, to="dcp", overwrite=True)


def test_the_only_whole_checkpoint_is_not_given_up_for_another_conversion(tmp_path, source):
    saved(other := tmp_path / "other.pt", weights(1))
    waypost.convert(other, target := tmp_path / "out", to="zarr")
    fail_at("rename", source, target, skipped=1, to="zarr", overwrite=True)
    flip_bit(other, 4000)
    with pytest.raises(waypost.CorruptError):
        waypost.convert(other, target, to="zarr", overwrite=True)
    assert_same_bits(read_all(target), read_all(source))
    assert_tidy(tmp_path)


def unsupported(*_, **__):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def test_without_locks_or_links_the_later_of_two_conversions_wins_whole(tmp_path, source, monkeypatch):
    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    expected, intruded = saved(tmp_path / "other.pt", weights(1)), []

    def intrude(_, path):
        if path.endswith("c.0") and not intruded:
            intruded.append(path)
            waypost.convert(tmp_path / "other.pt", tmp_path / "out", to="zarr", overwrite=True)

    with watching_changes(intrude), pytest.raises(waypost.FencedError, match="taken over"):
        waypost.convert(source, tmp_path / "out", to="zarr", memory=ONE_THREAD)
    assert_same_bits(read_all(tmp_path / "out"), expected)


def test_a_mount_that_cannot_rename_is_refused_with_the_old_checkpoint_whole(tmp_path, source, monkeypatch):
    waypost.convert(source, target := tmp_path / "out", to="dcp")
    before = files_in(tmp_path)
    monkeypatch.setattr(os, "replace", unsupported)
    with pytest.raises(waypost.UnsupportedError, match="cannot be renamed"):
        waypost.convert(source, target, to="dcp", overwrite=True)
    assert files_in(tmp_path) == before


@pytest.fixture
def fuse_mount(tmp_path):
    (behind := tmp_path / "behind").mkdir()
    (mount := tmp_path / "mount").mkdir()
    if not shutil.which("bindfs") or subprocess.run(["bindfs", "-n", behind, mount], timeout=30).returncode:
        pytest.skip("it needs bindfs and the right to mount it")
    yield mount
    subprocess.run(["fusermount", "-uz", mount], check=True, timeout=30)


@pytest.mark.parametrize("to", ["sharded", "zarr", "torch"])
def test_on_fuse_while_a_reader_has_the_old_files_open(tmp_path, source, fuse_mount, to):
    waypost.convert(source, target := fuse_mount / "out", to=to)
    expected = saved(source, weights(1))
    with next(path for path in (*target.rglob("*/*"), target) if path.is_file()).open("rb"):
        waypost.convert(source, target, to=to, overwrite=True)
    assert_same_bits(read_all(target), expected)
    assert_tidy(fuse_mount)


def test_no_file_is_deleted_while_it_is_open(tmp_path, source, monkeypatch):
    """NFS and FUSE would keep the file under a hidden name, and its folder could then not be removed."""
    unlink, was_open = os.unlink, []

    def watched(path, *, dir_fd=None):
        status = os.stat(path, dir_fd=dir_fd)
        descriptors = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
        was_open.append(any(os.path.exists(one) and os.path.samestat(status, os.stat(one)) for one in descriptors))
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", watched)
    waypost.convert(source, tmp_path / "out", to="dcp")
    assert was_open and not any(was_open)
