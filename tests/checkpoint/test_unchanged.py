"""Tensors that do not change are stored once in the root. The truth is a clone of the state at each save."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import flip_last_bit, listed, steps_in
from tests.checkpoint.levels.nodes import logged_warnings
from tests.checkpoint.training import assert_same
from tests.cli.calling import invoke
from tests.ranks import run_ranks
from waypost.checkpoint.save.unchanged import tracker
from waypost.universal_format import checksums
from waypost.universal_format.storage import LocalStorage

on_each_store = pytest.mark.parametrize("run_root", ["local", "s3"], indirect=True)
LAYER_BYTES = 4 * 384 * 384
BASE_BYTES = 4 * LAYER_BYTES
# Far below the megabyte that is promised, so that one layer too many shows.
RECORDS_BYTES = 100_000


def fine_tuning(seed=0, freeze=True, optimized=None):
    torch.manual_seed(seed)
    base = nn.Sequential(*(nn.Linear(384, 384) for _ in range(4))).requires_grad_(not freeze)
    model = nn.ModuleDict({"base": base, "head": nn.Linear(384, 2)})
    return {"model": model, "optimizer": torch.optim.AdamW((optimized or nn.Module.parameters)(model))}


def train(state):
    model = state["model"]
    model["head"](model["base"](torch.ones(2, 384))).square().sum().backward()
    state["optimizer"].step()
    model.zero_grad()


def values_of(state):
    return {name: tensor.clone() for name, tensor in state["model"].state_dict().items()}


def assert_holds(url, truths):
    for step, truth in truths.items():
        assert_same(dict(waypost.load(url, step=step)["model"]), truth)


class Meter:
    """Counts the bytes of the files that have appeared or been written again in the root."""

    def __init__(self, root):
        self._root, self._seen = root, {}

    def __call__(self):
        before, self._seen = self._seen, {path: self._root.read(path) for path in self._root.files()}
        return sum(len(contents) for path, contents in self._seen.items() if before.get(path) != contents)


def save_each(root, state, steps, change=train, **options):
    """What each save wrote, and what it should hold."""
    written, truths, meter = {}, {}, Meter(root)
    meter()
    with waypost.Checkpointer(root.url, state, **options) as checkpointer:
        checkpointer.restore()
        for step in steps:
            change(state)
            checkpointer.save(step)
            truths[step] = values_of(state)
            checkpointer.wait()
            written[step] = meter()
    return written, truths


def shared_files(root):
    return root.files("shared/*")


@on_each_store
def test_a_later_save_writes_only_what_changed_also_after_a_restart(run_root):
    written, truths = save_each(run_root, fine_tuning(), [1, 2, 3], keep=2)
    assert written[1] > BASE_BYTES and max(written[2], written[3]) < RECORDS_BYTES
    # The restart begins with another base, as a model that is built with random weights does.
    later, more = save_each(run_root, fine_tuning(seed=1), [4, 5], keep=2)
    assert max(later.values()) < RECORDS_BYTES and len(shared_files(run_root)) == 1
    assert torch.equal(more[5]["base.0.weight"], truths[1]["base.0.weight"])
    assert_holds(run_root.url, more)
    invoke("verify", run_root.url, "--all")
    # One checkpoint's folder is read through its own URL, as `SaveReport.url` gives it.
    assert_same(dict(waypost.load(f"{run_root.url}/{listed(run_root)[-1].path}")["model"]), more[5])


def without_a_rate(state):
    model = state["model"]
    groups = [{"params": model["head"].parameters()}, {"params": model["base"].parameters(), "lr": 0.0}]
    return state | {"optimizer": torch.optim.SGD(groups, lr=0.1)}


@pytest.mark.parametrize("how", ["not optimized", "no rate"])
def test_content_decides_for_weights_that_require_gradients(run_root, how):
    state = fine_tuning(freeze=False, optimized=lambda model: model["head"].parameters())
    written, truths = save_each(run_root, without_a_rate(state) if how == "no rate" else state, [1, 2, 3])
    assert max(written[2], written[3]) < RECORDS_BYTES
    assert_holds(run_root.url, truths)


def test_loose_tensors_are_stored_once_too(run_root):
    state, meter = {"table": torch.rand(BASE_BYTES // 4), "hot": torch.zeros(100)}, Meter(run_root)
    with waypost.Checkpointer(run_root.url, state) as checkpointer:
        for step in range(3):
            state["hot"] += 1
            checkpointer.save(step).wait()
            assert (meter() < RECORDS_BYTES) == (step > 0)
    assert torch.equal(waypost.load(run_root.url)["table"], state["table"])


def test_a_write_through_data_is_saved_and_costs_only_its_tensor(run_root):
    state, steps = fine_tuning(), iter(range(1, 9))

    def change(state):
        train(state)
        if next(steps) == 2:
            state["model"]["base"][2].weight.data[200, 7] += 1

    written, truths = save_each(run_root, state, [1, 2, 3], change)
    later, more = save_each(run_root, fine_tuning(seed=1), [4])
    assert LAYER_BYTES < written[2] < LAYER_BYTES + RECORDS_BYTES and max(written[3], later[4]) < RECORDS_BYTES
    assert_holds(run_root.url, truths | more)
    invoke("verify", run_root.url, "--all")


def test_a_write_just_after_the_call_is_in_the_next_checkpoint_only(run_root):
    state, truths = fine_tuning(), {}
    with waypost.Checkpointer(run_root.url, state) as checkpointer:
        for step in range(1, 7):
            train(state)
            truths[step] = values_of(state)
            checkpointer.save(step)
            state["model"]["base"][step % 3].weight.data += 1
    assert_holds(run_root.url, truths)


def test_a_state_in_which_all_changes_has_folders_that_stand_alone(run_root, tmp_path):
    state = fine_tuning(freeze=False)
    state["average"] = fine_tuning()["model"].requires_grad_(False)

    def change(state):
        train(state)
        for average, weight in zip(state["average"].parameters(), state["model"].parameters(), strict=True):
            average.lerp_(weight.detach(), 0.5)

    _, truths = save_each(run_root, state, [1, 2, 3], change)
    assert not shared_files(run_root)
    for found in listed(run_root):
        copy = shutil.copytree(f"{run_root.url}/{found.path}", tmp_path / found.folder)
        assert not json.loads((copy / "manifest.json").read_bytes())["features"]
        assert_holds(copy, {found.step: truths[found.step]})


def test_weights_that_are_frozen_or_thawed_later_move_between_the_files(run_root):
    state, steps = fine_tuning(freeze=False), iter(range(1, 9))

    def change(state):
        state["model"]["base"].requires_grad_(next(steps) not in (2, 3, 4, 5))
        train(state)

    written, truths = save_each(run_root, state, range(1, 8), change, keep=1)
    # The moments of frozen weights stay in the optimizer, and are found unchanged by their checksums.
    assert written[5] < RECORDS_BYTES
    assert not shared_files(run_root)
    assert_holds(run_root.url, {7: truths[7]})


@pytest.mark.parametrize("as_dict", [False, True])
def test_single_saves_share_with_the_ones_before(run_root, as_dict):
    state, meter, truths, written = fine_tuning(), Meter(run_root), {}, {}
    for step in (1, 2, 3):
        train(state)
        waypost.save(run_root.url, {"model": state["model"].state_dict()} if as_dict else state, step)
        truths[step], written[step] = values_of(state), meter()
    # Nothing in a dict of tensors tells the first save which are frozen.
    assert written[3] < RECORDS_BYTES and (as_dict or written[2] < RECORDS_BYTES)
    assert_holds(run_root.url, truths)


@on_each_store
def test_a_shared_file_stays_as_long_as_a_kept_or_pinned_checkpoint_has_it(run_root):
    state = fine_tuning()
    _, truths = save_each(run_root, state, [1], keep=1)
    (first,) = shared_files(run_root)
    invoke("pin", run_root.url, "--step", "1")

    def merge(state):
        for weight in state["model"]["base"].parameters():
            weight.data *= 0.9

    _, more = save_each(run_root, state, [2], merge, keep=1)
    assert len(shared_files(run_root)) == 2
    assert_holds(run_root.url, truths | more)
    invoke("pin", run_root.url, "--step", "1", "--remove")
    _, more = save_each(run_root, state, [3], keep=1)
    assert steps_in(run_root) == [3] and len(shared_files(run_root)) == 1 and first not in shared_files(run_root)
    assert_holds(run_root.url, more)


@on_each_store
@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_a_running_job_names_a_damaged_file_and_writes_it_again(run_root, harm):
    state, truths = fine_tuning(), {}
    with waypost.Checkpointer(run_root.url, state) as checkpointer, logged_warnings() as warnings:
        for step in (1, 2):
            train(state)
            truths[step] = values_of(state)
            checkpointer.save(step).wait()
            if step == 1:
                (path,) = shared_files(run_root)
                flip_last_bit(run_root, path) if harm == "flipped" else run_root.remove(path)
                assert path in invoke("verify", run_root.url, status=1).stdout
    assert [path in text and "written again" in text for text in warnings] == [True]
    assert_holds(run_root.url, truths)


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_a_restart_mends_every_checkpoint_from_the_base_that_it_has_loaded(run_root, harm):
    _, truths = save_each(run_root, fine_tuning(), [1, 2])
    (path,) = shared_files(run_root)
    flip_last_bit(run_root, path) if harm == "flipped" else run_root.remove(path)
    for into in (None, fine_tuning(seed=1)):
        with pytest.raises(waypost.CorruptError, match=path):
            waypost.load(run_root.url, into=into)
    state = fine_tuning()
    with waypost.Checkpointer(run_root.url, state) as checkpointer:
        report = checkpointer.restore()
        assert report.step == 2 and [path in why for _, why in report.skipped] == [True]
        assert_same(values_of(state), truths[2])
        checkpointer.save(3)
    assert_holds(run_root.url, truths | {3: truths[2]})


def test_mending_a_file_keeps_the_tensors_that_only_earlier_checkpoints_have(run_root):
    state = fine_tuning()
    _, truths = save_each(run_root, state, [1])
    (path,) = shared_files(run_root)
    save_each(run_root, state, [2], lambda state: state["model"]["base"][0].weight.data.add_(1))
    flip_last_bit(run_root, path)
    _, more = save_each(run_root, state, [3])
    assert_holds(run_root.url, truths | more)


def test_a_shared_file_whose_sync_failed_is_written_again(run_root):
    state, write, written = fine_tuning(), LocalStorage.write, []

    def fail_once(storage, path, *arguments):
        write(storage, path, *arguments)
        if path.startswith("shared/"):
            written.append(path)
            if len(written) == 1:
                raise waypost.StorageError("the sync failed")

    with mock.patch.object(LocalStorage, "write", fail_once), waypost.Checkpointer(run_root.url, state) as checkpointer:
        with pytest.raises(waypost.StorageError):
            checkpointer.save(1).wait()
        for step in (2, 3):
            train(state)
            checkpointer.save(step).wait()
    assert written == 2 * shared_files(run_root)


def test_a_large_base_is_cut_into_several_files(run_root):
    with mock.patch.object(tracker, "_FILE_BYTES", 2 * LAYER_BYTES + 10_000):
        written, truths = save_each(run_root, fine_tuning(), [1, 2])
    assert len(shared_files(run_root)) == 2 and written[2] < RECORDS_BYTES
    assert_holds(run_root.url, truths)


def test_a_nan_in_a_frozen_weight_marks_each_checkpoint(run_root):
    state = fine_tuning()
    with waypost.Checkpointer(run_root.url, state) as checkpointer:
        assert checkpointer.save(1).wait().healthy
        state["model"]["base"][1].weight.data[3, 3] = torch.nan
        assert [checkpointer.save(step).wait().healthy for step in (2, 3)] == [False, False]


def test_a_reader_that_lacks_the_feature_refuses_the_root_and_the_folder_by_name(run_root):
    save_each(run_root, fine_tuning(), [1])
    folder = f"{run_root.url}/{listed(run_root)[0].path}"
    with mock.patch.object(checksums, "KNOWN_FEATURES", {"zarr"}):
        for location in (run_root.url, folder):
            with pytest.raises(waypost.FormatVersionError, match="'shared-files'"):
                waypost.load(location)


def test_the_commands_understand_shared_files(run_root, tmp_path):
    _, truths = save_each(run_root, fine_tuning(), [1, 2])
    sizes = [found["shared_bytes"] for found in json.loads(invoke("ls", run_root.url, "--json").stdout)["checkpoints"]]
    assert sizes == [BASE_BYTES + 4 * 4 * 384] * 2 and "(2.4 MB shared)" in invoke("ls", run_root.url).stdout
    assert json.loads(invoke("inspect", run_root.url, "--json").stdout)["format"] == "waypost sharded"
    folder = f"{run_root.url}/{listed(run_root)[0].path}"
    invoke("convert", folder, tmp_path / "converted", "--to", "sharded")

    early = shutil.copytree(folder, tmp_path / "copies" / "of" / "early")
    with pytest.raises(waypost.CorruptError, match="waypost detach"):
        waypost.load(early)
    assert "copied 2.4 MB" in invoke("detach", run_root.url, "--step", "1").stdout
    assert "nothing is missing" in invoke("detach", folder).stdout
    alone = shutil.copytree(folder, tmp_path / "alone")

    assert not json.loads(invoke("gc", run_root.url, "--force", "--json").stdout)["removed"]
    shutil.rmtree(f"{run_root.url}/checkpoints")
    assert "--force" in invoke("gc", run_root.url).stdout and shared_files(run_root)
    assert "2.4 MB freed" in invoke("gc", run_root.url, "--force").stdout and not shared_files(run_root)
    for copy in (alone, tmp_path / "converted"):
        assert_holds(copy, {1: truths[1]})


def test_detach_replaces_a_damaged_copy_and_never_removes_the_only_one(run_root, tmp_path):
    _, truths = save_each(run_root, fine_tuning(), [1])
    folder = listed(run_root)[0].path
    invoke("detach", run_root.url)
    (inside,) = run_root.files(f"{folder}/shared-*")
    flip_last_bit(run_root, inside)
    alone = shutil.copytree(f"{run_root.url}/{folder}", tmp_path / "copies" / "of" / "one")
    assert "is damaged" in invoke("detach", alone, status=1).output
    assert [file.read_bytes() for file in alone.glob("shared-*")] == [run_root.read(inside)]
    assert "copied 2.4 MB" in invoke("detach", run_root.url).stdout
    assert_holds(run_root.url, truths)


@pytest.mark.parametrize("begins_anew", [False, True])
def test_gc_removes_the_shared_files_of_a_deleted_run(run_root, begins_anew):
    save_each(run_root, fine_tuning(), [1])
    (old,) = shared_files(run_root)
    for name in ("log", "checkpoints"):
        shutil.rmtree(f"{run_root.url}/{name}")
    _, truths = save_each(run_root, fine_tuning(), [1] * begins_anew)
    invoke("gc", run_root.url)
    assert old in shared_files(run_root)
    invoke("gc", run_root.url, "--force")
    assert old not in shared_files(run_root)
    assert_holds(run_root.url, truths)


def test_a_folder_finds_its_shared_files_through_links(tmp_path):
    state, root, elsewhere = fine_tuning(), tmp_path / "run", tmp_path / "another" / "disk"
    os.symlink(waypost.save(root, state, 1).url, tmp_path / "best")
    assert_holds(tmp_path / "best", {1: values_of(state)})
    elsewhere.parent.mkdir()
    (root / "checkpoints").symlink_to((root / "checkpoints").rename(elsewhere))
    assert_holds(waypost.save(root, state, 2).url, {2: values_of(state)})


def save_replicas(rank, root, steps):
    state = fine_tuning() | {"own": waypost.PerRank(torch.full((LAYER_BYTES,), rank, dtype=torch.uint8))}
    state["model"].register_buffer("table", torch.arange(LAYER_BYTES // 4.0))
    with waypost.Checkpointer(root.url, state) as checkpointer:
        first = checkpointer.restore(skip=["own"] if steps == [5] else []).step
        if not first:
            # The optimizer has no slots yet, so the next save has another layout.
            checkpointer.save(0)
        for step in steps:
            train(state)
            checkpointer.save(step)
    return values_of(state) if steps else None


def test_several_ranks_share_their_replicas_and_their_own_tensors(run_root):
    meter = Meter(run_root)
    run_ranks(2, save_replicas, run_root, [1, 2])
    assert meter() < BASE_BYTES + 3 * LAYER_BYTES + 2 * RECORDS_BYTES
    truth, _ = run_ranks(2, save_replicas, run_root, [3, 4])
    assert meter() < 2 * RECORDS_BYTES
    assert [waypost.load(run_root.url, rank=rank)["own"].unique().tolist() for rank in (0, 1)] == [[0], [1]]
    # Another number of ranks has other boxes.
    later = save_replicas(0, run_root, [5])
    assert_holds(run_root.url, {4: truth, 5: later})
    invoke("verify", run_root.url, "--all")
