"""Conversions to a disk that are killed, interrupted, disturbed or run twice at once."""

import errno
import os
import shutil
import signal
from functools import partial

import pytest
import safetensors.torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import (
    ONE_THREAD,
    assert_tidy,
    changes_made,
    fail_at,
    files_in,
    read_all,
    read_by_its_library,
    saved,
    small_parts,
    stop_at,
    version_of,
    watching_changes,
    weights,
)
from waypost.reshard.execute import journal
from waypost.runtime.deadlines import pause

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PART_BYTES = 4096


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    small_parts(monkeypatch, PART_BYTES)


@pytest.fixture
def source(tmp_path):
    saved(tmp_path / "source.pt", weights())
    return tmp_path / "source.pt"


def named(model):
    return {f"model/{name}": tensor for name, tensor in model.items()}


NEW, OLD = named(weights()), named(weights(1))


def assert_survives(tmp_path, source, old_source, to, number, every, new, old, **options):
    """Stop the conversion before each `every`th change, and all of those that install the result."""
    options |= {"to": to, "overwrite": old_source is not None}

    def target_for(point):
        target = tmp_path / f"at-{point}" / "target"
        if old_source:
            shutil.copytree(tmp_path / "old", target.parent)
            if target.is_dir():
                (target / "notes.txt").write_text("mine")
        return target

    if old_source:
        waypost.convert(old_source, tmp_path / "old" / "target", **options)
    changes = changes_made(source, target_for("end"), **options)
    staged = max(at for at, (method, _) in enumerate(changes) if method in ("write_part", "complete_parts", "write"))
    first_data = next(at for at, (m, path) in enumerate(changes) if m.startswith("write") and "waypost-" not in path)
    installing = next(at for at, (method, _) in enumerate(changes) if method in ("remove_file", "rename"))
    seen = set()
    for point in sorted({*range(0, len(changes), every), *range(min(staged, installing), len(changes))}):
        target = target_for(point)
        stop_at(point, number, source, target, part_bytes=PART_BYTES, **options)
        ours = version_of(partial(read_all, target), new=new, old=old)
        theirs = version_of(partial(read_by_its_library, target, to), new=new, old=old)
        seen.add(ours)
        if point < installing:
            assert theirs == ("old" if old_source else None), changes[point]
            assert ours == theirs or (ours is None and point == installing - 1)
        report = waypost.convert(source, target, **options)
        assert (report.resumed_bytes > 0) == (point > first_data), changes[point]
        assert report.resumed_bytes == report.nbytes or point < installing
        assert version_of(partial(read_all, target), new=new) == "new"
        assert not (old_source and target.is_dir()) or (target / "notes.txt").read_text() == "mine"
        assert_tidy(target.parent)
    assert version_of(partial(read_by_its_library, target, to), new=new) == "new"
    assert "new" in seen and len(seen) > 1


@pytest.mark.parametrize(
    ("to", "replacing", "number", "every"),
    [
        ("sharded", True, signal.SIGKILL, 3),
        ("sharded", False, signal.SIGINT, 5),
        ("zarr", True, signal.SIGKILL, 5),
        ("dcp", False, signal.SIGKILL, 4),
        ("safetensors", False, signal.SIGKILL, 1),
        ("torch", True, signal.SIGKILL, 2),
        ("torch", False, signal.SIGINT, 2),
    ],
)
def test_a_stopped_conversion_shows_no_half_and_is_carried_on(tmp_path, source, to, replacing, number, every):
    saved(tmp_path / "old.pt", weights(1))
    assert_survives(tmp_path, source, tmp_path / "old.pt" if replacing else None, to, number, every, NEW, OLD)


def test_transformers_sees_no_half_of_a_model(tmp_path):
    new, old = expected_of("hf_bin_sharded"), expected_of("hf_safetensors_sharded")
    sources = checkpoint_of("hf_bin_sharded"), checkpoint_of("hf_safetensors_sharded")
    assert_survives(tmp_path, *sources, "hf", signal.SIGKILL, 12, new, old, shard_size="20kB")


def test_a_job_does_not_start_afresh_in_an_unfinished_conversion(tmp_path, source):
    fail_at("write_part", source, tmp_path / "run", to="sharded")
    with pytest.raises(waypost.NotFoundError, match="conversion that has not finished"):
        read_by_its_library(tmp_path / "run", "sharded")


def test_ctrl_c_keeps_the_work_that_was_not_yet_recorded(tmp_path, source, monkeypatch):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    def hold_the_second_part(method, path):
        calls.append(method)
        while calls.count("write_part") == 2:
            pause(0.01)

    calls = []
    with watching_changes(hold_the_second_part), pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(journal, "_FLUSH_SECONDS", 3600)
        waypost.convert(source, tmp_path / "out", to="torch", memory=ONE_THREAD, progress=interrupt)
    assert waypost.convert(source, tmp_path / "out", to="torch").resumed_bytes == PART_BYTES
    assert_same_bits(read_by_its_library(tmp_path / "out", "torch"), NEW)


@pytest.mark.parametrize("to", ["sharded", "safetensors"])
@pytest.mark.parametrize("change", ["source", "dtype"])
def test_old_parts_are_never_mixed_with_new(tmp_path, source, to, change):
    target, options, expected = tmp_path / "out", {"to": to}, OLD
    fail_at("write_part", source, target, skipped=1, **options)
    if change == "source":
        saved(source, weights(1))
    else:
        options["dtype"], expected = "float64", {name: tensor.double() for name, tensor in NEW.items()}
    with pytest.raises(waypost.StorageError, match=r"unfinished conversion of other files.*--overwrite"):
        waypost.convert(source, target, **options)
    assert waypost.convert(source, target, overwrite=True, **options).resumed_bytes == 0
    assert_same_bits(read_all(target), expected)
    assert_tidy(tmp_path)


def test_a_changed_config_is_a_changed_source(tmp_path, source):
    (config := tmp_path / "params.json").write_text('{"n_heads": 4}')
    fail_at("write_part", source, tmp_path / "out", skipped=1, to="torch", config=config)
    config.write_text('{"n_heads": 16}')
    with pytest.raises(waypost.StorageError, match="unfinished conversion of other files"):
        waypost.convert(source, tmp_path / "out", to="torch", config=config)


def test_a_source_that_changes_while_it_is_read_gives_nothing(tmp_path):
    save = partial(safetensors.torch.save_file, filename=tmp_path / "source.safetensors")
    save(weights())
    with (
        watching_changes(lambda method, _: method == "write_part" and save(weights(1))),
        pytest.raises(waypost.CorruptError, match=r"source\.safetensors changed while it was read"),
    ):
        waypost.convert(tmp_path / "source.safetensors", tmp_path / "out", to="sharded", memory=ONE_THREAD)
    assert os.listdir(tmp_path) == ["source.safetensors"]


@pytest.mark.parametrize(
    ("to", "method", "skipped", "pattern"),
    [
        ("zarr", "write", 4, "c.0*"),
        ("zarr", "rename", 0, "c.0*"),
        ("zarr", "rename", 1, "c.0*"),
        ("sharded", "write_part", 1, "*.tmp"),
        ("sharded", "write_part", 1, "done-*"),
        ("sharded", "write", 5, "*.safetensors"),
        ("sharded", "write", 5, "done-*"),
        ("torch", "rename", 0, "out"),
    ],
)
def test_staged_files_that_were_deleted_are_redone(tmp_path, source, to, method, skipped, pattern):
    target = tmp_path / "home" / "out"
    if to == "torch":  # of the same size as the one that is to replace it
        saved(tmp_path / "old.pt", weights(1))
        waypost.convert(tmp_path / "old.pt", target, to=to)
    fail_at(method, source, target, skipped=skipped, to=to, overwrite=True)
    doomed = [path for path in target.parent.rglob(pattern) if path != target]
    assert doomed
    for path in doomed:
        path.unlink()
    report = waypost.convert(source, target, to=to, overwrite=to == "torch")
    assert report.resumed_bytes < report.nbytes
    assert_same_bits(read_by_its_library(target, to), NEW)
    assert_tidy(target.parent)


def test_a_full_disk_keeps_the_old_target_and_the_work(tmp_path, source, monkeypatch):
    saved(tmp_path / "old.pt", weights(1))
    waypost.convert(tmp_path / "old.pt", target := tmp_path / "out", to="sharded")
    room, write = [PART_BYTES], os.write

    def limited(file, data):
        if "safetensors" in os.readlink(f"/proc/self/fd/{file}"):
            if room[0] < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            room[0] -= len(data)
        return write(file, data)

    with monkeypatch.context() as patch, pytest.raises(waypost.StorageError, match="No space left on device"):
        patch.setattr(os, "write", limited)
        waypost.convert(source, target, to="sharded", overwrite=True, memory=ONE_THREAD)
    assert_same_bits(read_all(target), OLD)
    assert waypost.convert(source, target, to="sharded", overwrite=True).resumed_bytes == PART_BYTES
    assert_same_bits(read_all(target), NEW)


@pytest.mark.parametrize("to", ["zarr", "torch"])
def test_a_second_conversion_is_kept_out(tmp_path, source, to):
    saved(tmp_path / "other.pt", weights(1))
    refusals = []

    def intrude(method, path):
        if method in ("write", "write_part", "rename"):
            with pytest.raises(waypost.StorageError, match="another conversion is writing") as refusal:
                waypost.convert(tmp_path / "other.pt", tmp_path / "out", to=to, overwrite=True)
            refusals.append(refusal)

    with watching_changes(intrude):
        waypost.convert(source, tmp_path / "out", to=to, memory=ONE_THREAD)
    assert len(refusals) > 3
    assert_same_bits(read_by_its_library(tmp_path / "out", to), NEW)


@pytest.mark.parametrize("to", ["sharded", "torch"])
def test_what_appears_at_the_target_meanwhile_is_kept(tmp_path, source, to):
    target = tmp_path / "out"
    stranger = target if to == "torch" else target / "notes.txt"
    with (
        watching_changes(lambda method, _: method == "write_part" and stranger.write_text("mine")),
        pytest.raises(waypost.StorageError, match=r"already exists|is no checkpoint"),
    ):
        waypost.convert(source, target, to=to)
    before = files_in(tmp_path)
    with pytest.raises(waypost.StorageError, match=r"already exists|is no checkpoint"):
        waypost.convert(source, target, to=to)
    assert files_in(tmp_path) == before and stranger.read_text() == "mine"
    stranger.unlink()
    report = waypost.convert(source, target, to=to)
    assert report.resumed_bytes == report.nbytes
    assert_same_bits(read_all(target), NEW)
