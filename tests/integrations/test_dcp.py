"""The storage writer and reader, through the real `dcp.save`, `dcp.async_save` and `dcp.load`."""

import io
import os
import pickle
import runpy
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import waypost
from tests.checkpoint.layouts import full
from tests.ranks import run_ranks, start_ranks
from waypost.integrations.dcp import Reader, Store
from waypost.universal_format.storage.local import LocalStorage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
EXAMPLE = Path(__file__).parents[2] / "examples" / "dcp_fsdp.py"
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
STEPS = 8


class Optimizers:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.optimizer, options=FLAT)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.optimizer, state, options=FLAT)


class Data:
    """Each rank's stream, as opaque bytes under a key of its own."""

    def __init__(self, rank):
        self.key, self.generator = f"dp_rank_{rank}", np.random.default_rng(rank)

    def state_dict(self):
        return {self.key: pickle.dumps(self.generator.bit_generator.state)}

    def load_state_dict(self, state):
        self.generator.bit_generator.state = pickle.loads(state[self.key])


class Job:
    """Laid out as TorchTitan's: the model's keys at the top, beside `Stateful` objects."""

    def __init__(self, rank):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))
        if dist.is_initialized():
            fully_shard(self.model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        torch.manual_seed(rank)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 6])
        self.data, self.step = Data(rank), 0

    def state(self):
        others = {"optimizer": Optimizers(self.model, self.optimizer), "lr_scheduler": self.scheduler}
        return get_model_state_dict(self.model) | others | {"dataloader": self.data, "train_state": self}

    def state_dict(self):
        # DCP's own writer would keep one rank's generator.
        return {"step": self.step, "rng": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.step = state["step"]
        torch.set_rng_state(state["rng"])

    def train(self):
        batch = torch.from_numpy(self.data.generator.random((5, 6), np.float32))
        (self.model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.step += 1

    def tensors(self):
        found = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            found |= {f"{name}/{slot}": value for slot, value in self.optimizer.state[parameter].items()}
        return {name: full(it).tolist() for name, it in found.items()}


def never_stopped(rank):
    job = Job(rank)
    while job.step < STEPS:
        job.train()
    return job.tensors()


def die_before_the_manifest():
    publish = LocalStorage.publish

    def publish_or_die(self, path, contents):
        if path.endswith("manifest.json") and "step-00000006" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        publish(self, path, contents)

    LocalStorage.publish = publish_or_die


def train(rank, root, how, dies=False):
    job, pending = Job(rank), None
    group = dist.new_group(backend="gloo") if dist.is_initialized() else None
    if dies:
        die_before_the_manifest()
    with Store(root, keep=2) as store:
        if store.steps():
            dcp.load(job.state(), storage_reader=store.reader())
        began = job.step
        while job.step < STEPS:
            job.train()
            if job.step % 2:
                continue
            if pending:
                pending.result()
            if how == "save":
                dcp.save(job.state(), storage_writer=store.writer(job.step))
            else:
                # A new one each time, since that of torch 2.11 and 2.12 closes itself after one use.
                stager = DefaultStager(StagingOptions(False, False, False, False)) if how == "stager" else None
                writer = store.writer(job.step)
                pending = dcp.async_save(job.state(), storage_writer=writer, process_group=group, async_stager=stager)
        if pending:
            pending.result()
        return began, store.steps(), job.tensors()


@pytest.mark.parametrize(("ranks", "how"), [(0, "async"), (2, "save"), (2, "async"), (2, "stager")])
def test_a_run_killed_in_a_save_ends_as_one_never_stopped(tmp_path, ranks, how):
    with start_ranks(ranks, train, tmp_path, how, dies=True) as killed:
        assert killed.outcomes(ranks=[0])[0].exit_code == -signal.SIGKILL
    expected = [(4, [6, 8], tensors) for tensors in run_ranks(ranks, never_stopped)]
    assert run_ranks(ranks, train, tmp_path, how) == expected


def load_elsewhere(rank, root):
    job = Job(rank)
    with pytest.raises(dcp.CheckpointException, match=r"dp_rank_[12]"):
        dcp.load(job.state(), storage_reader=Reader(root))
    state = job.state()
    del state["dataloader"]
    dcp.load(state, storage_reader=Reader(root))
    return job.step, job.scheduler.get_last_lr(), job.tensors()


def test_another_world_size_gets_the_same_tensors_and_not_the_data_positions(tmp_path):
    (*_, tensors), _ = run_ranks(2, train, tmp_path, "async")
    for ranks in (0, 3):
        assert run_ranks(ranks, load_elsewhere, tmp_path) == [(STEPS, [pytest.approx(0.001)], tensors)] * max(ranks, 1)
    with waypost.open(tmp_path) as opened:
        assert opened.read("0.weight").tolist() == tensors["0.weight"]


def fsdp_over_tp(rank, root, saves):
    torch.manual_seed(saves)
    model = nn.Sequential(nn.Linear(3, 10), nn.Linear(10, 5))
    whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    with Store(root) as store:
        if saves:
            dcp.save({"model": model}, storage_writer=store.writer(1))
            return whole
        dcp.load({"model": model}, storage_reader=store.reader())
    return {name: full(tensor) for name, tensor in model.state_dict().items()}


def there_and_back(rank, root):
    return fsdp_over_tp(rank, root, True), fsdp_over_tp(rank, root, False)


def test_uneven_shards_of_fsdp_over_tp(tmp_path):
    for saved, loaded in run_ranks(4, there_and_back, tmp_path):
        torch.testing.assert_close([loaded, waypost.load(tmp_path)["model"]], [saved, saved], rtol=0, atol=0)


def ranks_disagree(rank, root):
    with Store(root) as store:
        for step in (1, 2):
            dcp.save({"seen": 10 * step + rank}, storage_writer=store.writer(step))
        with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
            dcp.load({"seen": 0}, storage_reader=store.reader(1 + rank))
        with pytest.raises(dcp.CheckpointException, match="bad cannot be stored"):
            dcp.save({"bad": object() if rank else 0}, storage_writer=store.writer(3))
        # If only the rank at fault heard of it, the other would wait in DCP's collective.
        pending = dcp.async_save({"bad": object() if rank else 0}, storage_writer=store.writer(3))
        assert "bad cannot be stored" in str(pending.exception(60))
        old = sharded_tensor.zeros(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 4)
        with pytest.raises(dcp.CheckpointException, match="old is the tensor subclass ShardedTensor"):
            dcp.save({"old": old}, storage_writer=store.writer(3))
        dcp.load(state := {"seen": 0}, storage_reader=store.reader())
        return state["seen"], store.steps()


def test_values_that_differ_by_rank_come_back_only_to_their_ranks(tmp_path):
    assert run_ranks(2, ranks_disagree, tmp_path) == [(20, [1, 2]), (21, [1, 2])]
    with pytest.raises(dcp.CheckpointException, match="seen: saved per rank by 2"):
        dcp.load({"seen": 0}, storage_reader=Reader(tmp_path))


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_values_keep_their_types_and_the_moment_of_the_call_with_no_pickle(tmp_path, monkeypatch, asynchronous):
    def values(n):
        tied = torch.full((3000,), float(n))
        return {
            "tensors": {"a": tied, "b": tied.detach(), "empty": torch.zeros(0, 2), "list": [torch.tensor(n), n]},
            "by_number": {0: n, 1: Counter({5: n})},
            "groups": [{"betas": (0.5, n), "names": ["x"] * n, "dtype": [torch.int8, torch.half][n % 2]}],
            "numpy": (np.arange(n), np.float32(n)),
            "array": np.full(2, n),
            "pickled": pickle.dumps(Bomb(tmp_path / f"ran-{n}")),
            "stream": io.BytesIO(bytes(n)),
        }

    def shown(state):
        return repr(state | {"stream": state["stream"].getvalue()})

    saved, loaded = values(3), values(2)
    with monkeypatch.context() as patch, Store(tmp_path / "run") as store:
        for name in ("save", "load"):
            patch.delattr(torch, name)
        writer = store.writer(1, metrics={"loss": 0.5})
        pending = (dcp.async_save if asynchronous else dcp.save)(saved, storage_writer=writer)
        saved["tensors"]["a"].add_(1)
        saved["groups"][0]["names"].clear()
        if asynchronous:
            pending.result()
        dcp.load(loaded, storage_reader=store.reader())
    assert shown(loaded) == shown(values(3))
    assert (writer.report.step, writer.report.metrics) == (1, {"loss": 0.5})
    assert os.listdir(tmp_path) == ["run"]


def test_what_would_load_partly_or_wrongly_is_refused_by_name(tmp_path):
    def fresh(dtype=torch.float32):
        model = nn.Linear(2, 2, dtype=dtype)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def refused(why, call, *args, **options):
        with pytest.raises((dcp.CheckpointException, waypost.WaypostError), match=why):
            call(*args, **options)

    class Renaming(dcp.DefaultSavePlanner):
        pass

    state = fresh()
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    with Store(tmp_path / "run") as store:
        refused("no checkpoint", store.reader)
        dcp.save(state, storage_writer=store.writer(1))
        dcp.save(state, storage_writer=(writer := store.writer(2)))
        refused("one save", dcp.save, state, storage_writer=writer)
        refused("Renaming", dcp.save, state, storage_writer=store.writer(3), planner=Renaming())
        refused("checkpoint_id", dcp.save, state, storage_writer=store.writer(3), checkpoint_id="step-3")
        refused("app/model.*would pickle this Linear", dcp.save, {"app": state}, storage_writer=store.writer(3))
        refused("another process", pickle.dumps, store.writer(3))
        assert store.steps() == [1, 2]

        # DCP's own reader leaves this optimizer without its moments, and says nothing.
        refused("not in the state: optimizer/state/0/step", dcp.load, fresh(), storage_reader=store.reader())
        refused("cast=True", dcp.load, fresh(torch.float64), storage_reader=store.reader(strict=False))
        refused("Missing key.*ema", dcp.load, {"ema": torch.zeros(1)}, storage_reader=store.reader())
        partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
        other = fresh(torch.float64) | {"ema": 7}
        dcp.load(other, storage_reader=store.reader(cast=True, skip="optimizer/state"), planner=partial)
        assert torch.equal(other["model"].weight, state["model"].weight.double()) and other["ema"] == 7

        with open(os.path.join(writer.report.url, "data-00000.safetensors"), "r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\xff")
        refused("does not match its checksum", dcp.load, state, storage_reader=store.reader())
        dcp.load(state, storage_reader=store.reader(1))

    dcp.save(state, checkpoint_id=tmp_path / "old" / "step-5")
    with Store(tmp_path / "old") as store:
        refused("DCP's own files", store.steps)
    refused("does not take local_dir", Store, tmp_path / "run", local_dir=tmp_path)


def test_a_dict_in_place_of_a_saved_value_is_not_passed_over(tmp_path):
    with Store(tmp_path) as store:
        dcp.save({"best": None}, storage_writer=store.writer(1))
        with pytest.raises(dcp.CheckpointException, match="best: one value in the checkpoint"):
            dcp.load({"best": {"loss": 9.0}}, storage_reader=store.reader())


def test_a_skipped_tensor_may_have_another_shape(tmp_path):
    with Store(tmp_path) as store:
        dcp.save({"body": torch.ones(2), "head": torch.ones(3)}, storage_writer=store.writer(1))
        dcp.load(state := {"body": torch.zeros(2), "head": torch.zeros(1)}, storage_reader=store.reader(skip="head"))
    assert (state["body"].tolist(), state["head"].tolist()) == ([1, 1], [0])


def test_a_save_that_is_lost_is_logged_even_if_no_one_asks(tmp_path, caplog):
    with Store(tmp_path) as store:
        dcp.async_save({"bad": object()}, storage_writer=store.writer(1)).exception(60)
        assert "a save failed: bad cannot be stored" in caplog.text


def test_nan_is_passed_over_and_a_rollback_lasts(tmp_path, caplog):
    def life(steps, start=None):
        with Store(tmp_path, keep=3) as store:
            state = {"ema": torch.zeros(2)}
            if store.steps():
                dcp.load(state, storage_reader=store.reader(start))
            loaded = state["ema"][0].item()
            for step, value in steps.items():
                dcp.save({"ema": torch.full((2,), float(value))}, storage_writer=store.writer(step))
            return loaded, store.steps()

    assert life({1: 1, 2: 2, 3: torch.nan}) == (0, [1, 2])
    assert life({4: torch.nan}) == (2, [1, 2])
    assert "step 3 was passed over" in caplog.text
    assert life({3: 3, 4: 4, 5: 5}) == (2, [3, 4, 5])
    assert life({4: 40}, start=3) == (3, [3, 4])
    assert life({}) == (40, [3, 4])
    # One run all along, so `keep` has removed the earlier lives' checkpoints.
    assert len(os.listdir(tmp_path / "checkpoints")) == 3


def test_the_model_of_a_checkpointer_loads_through_dcp(tmp_path):
    saved, loaded = nn.Linear(3, 3), nn.Linear(3, 3)
    waypost.save(tmp_path, {"model": saved, "optimizer": torch.optim.Adam(saved.parameters())})
    dcp.load({"model": loaded}, storage_reader=Reader(tmp_path))
    assert torch.equal(loaded.weight, saved.weight)


def example(rank, root):
    runpy.run_path(str(EXAMPLE))["train"](root, 100, 10)


def test_the_example_survives_a_kill(tmp_path):
    run_ranks(2, example, tmp_path / "straight")
    with start_ranks(2, example, tmp_path / "killed") as ranks:
        deadline = time.monotonic() + 120
        while not list(tmp_path.glob("killed/checkpoints/step-00000020-*")):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        ranks.kill(1)
    run_ranks(2, example, tmp_path / "killed")
    straight, killed = (waypost.load(tmp_path / name) for name in ("straight", "killed"))
    assert killed["step"] == 100
    torch.testing.assert_close(killed["app"]["model"], straight["app"]["model"], rtol=0, atol=0)
