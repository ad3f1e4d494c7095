"""The Checkpointer for Accelerate, against the same loop with no waypost in it."""

import contextlib
import os
import random
import signal

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import waypost
from tests.integrations.frameworks import allow_fsdp, run_example, whole
from tests.ranks import run_ranks, start_ranks
from waypost.integrations.accelerate import Checkpointer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

EPOCHS = 3


class Noisy(Dataset):
    """Draws from the generator that dropout uses."""

    def __init__(self, noise=1.0):
        self.noise = noise

    def __len__(self):
        return 19

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + self.noise * torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.arange(4.0).add(index).sin() for index in random.sample(range(20), 20))


class OwnStream(IterableDataset):
    """Shuffles as it goes, from a generator of its own."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def __iter__(self):
        left = list(range(20))
        return (torch.arange(4.0).add(left.pop(self.random.randrange(len(left)))).sin() for _ in range(20))


class Counting(IterableDataset):
    """Has a state of its own, as torchdata's loader wants it, and no other way back to an earlier epoch."""

    def __init__(self):
        self.rounds = self.read = 0

    def __iter__(self):
        while self.read < 20:
            self.read += 1
            yield torch.arange(4.0).add(self.read + self.rounds / 3).sin() + torch.rand(4)
        self.rounds, self.read = self.rounds + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class InPlace(IterableDataset):
    """Each epoch's order depends on the last's."""

    def __init__(self):
        self.rows = [torch.arange(4.0).add(index).sin() for index in range(20)]

    def __iter__(self):
        random.shuffle(self.rows)
        yield from self.rows


class Average:
    def __init__(self):
        self.value = torch.zeros(4)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Crash(Exception):
    pass


def loader_of(kind, seed):
    if kind == "stream":
        return DataLoader(Stream(), 2)
    if kind == "stateful stream":
        return DataLoader(Counting(), 2)
    if kind == "in place":
        return DataLoader(InPlace(), 2)
    if kind == "own stream":
        return DataLoader(OwnStream(seed), 2)
    options = {
        "generator": {"generator": torch.Generator().manual_seed(seed)},
        "workers": {"num_workers": 2},
        "persistent": {"num_workers": 1, "persistent_workers": True},
        "no replay": {"num_workers": 1},
    }.get(kind, {})
    return DataLoader(Noisy(0 if kind in ("persistent", "no replay") else 1), 2, shuffle=True, **options)


def build(kind="plain", seed=0, accumulation=2):
    GradientState().dataloader_references = [None]
    config = DataLoaderConfiguration(use_seedable_sampler=kind == "seedable", dispatch_batches=kind == "stream")
    config.use_stateful_dataloader = kind.startswith("stateful")
    options = {"gradient_accumulation_steps": accumulation, "dataloader_config": config}
    if kind == "fsdp":
        allow_fsdp()
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(cpu=True, **options)
    accelerator.sync_gradients = True
    set_seed(seed, device_specific=kind != "seedable")
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    prepared = accelerator.prepare(model, optimizer, scheduler, loader_of(kind, seed))
    assert hasattr(next(model.parameters()), "placements") == (kind == "fsdp")
    accelerator.register_for_checkpointing(average := Average())
    return accelerator, *prepared, average


def train(root, kind="plain", seed=0, stop=None, kill=False):
    """Train, with waypost if there is a root. Save and die at `stop`: a step, or the end of the first epoch."""
    accelerator, model, optimizer, scheduler, loader, average = build(kind, seed)
    state, step, first = {"losses": []}, 0, 0
    workers = {"num_workers": 1, "persistent_workers": True} if kind == "persistent" else {}
    evaluation = accelerator.prepare(DataLoader(torch.ones(4, 4), 2, **workers))

    def save_and_die():
        ckpt.save(step).wait()
        if kill:
            accelerator.wait_for_everyone()
            os.kill(os.getpid(), signal.SIGKILL)
        raise Crash

    with contextlib.suppress(Crash), contextlib.ExitStack() as stack:
        if root:
            ckpt = Checkpointer(root, accelerator, loader, state=state, memory=False, replay=kind != "no replay")
            stack.callback(ckpt.close)
            step, loader = ckpt.restore().step, ckpt.loader
            first = loader.epoch
        began = step
        for _ in range(first, EPOCHS):
            for batch in loader:
                with accelerator.accumulate(model):
                    loss = (model(batch) - batch.cos()).square().mean()
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                state["losses"].append(loss.item())
                average.value = 0.9 * average.value + batch.mean(0)
                step += accelerator.sync_gradients
                if accelerator.sync_gradients and step == stop:
                    save_and_die()
                if kind == "break" and len(state["losses"]) % 4 == 0:
                    break
            with torch.no_grad():
                for batch in evaluation:
                    model(batch)
            if stop == "epoch":
                save_and_die()
        return began, (whole(model), average.value.tolist(), state["losses"])


def rank_train(rank, *args, **kwargs):
    return train(*args, **kwargs)


def resume_and_compare(rank, root, kind):
    return train(root, kind, seed=7), train(None, kind)[1]


@pytest.mark.parametrize(("ranks", "kind"), [(0, "plain"), (2, "plain"), (2, "fsdp")])
def test_a_killed_run_ends_as_one_never_stopped(tmp_path, ranks, kind):
    with start_ranks(ranks, rank_train, tmp_path / "run", kind, stop=7, kill=True) as job:
        assert -signal.SIGKILL in [outcome.exit_code for outcome in job.outcomes()]
    for (began, resumed), straight in run_ranks(ranks, resume_and_compare, tmp_path / "run", kind):
        assert began == 7
        assert resumed == straight
    with waypost.open(tmp_path / "run") as saved:
        assert {"model/0.weight", "optimizer/0.weight/exp_avg", "registered/value"} <= set(saved.names())


def stop_everywhere(rank, folder, kinds):
    wrong = []
    for kind in kinds:
        root, straight = folder / kind, train(None, kind)[1]
        # Early in a pass, at its last batch, between passes, and within a later one. Each life has another seed.
        stops = [1, 3, "epoch", 5] if torch.distributed.is_initialized() else [1, 3, 5, "epoch", 7, 10, 12]
        stops = [1, "epoch", 3] if kind == "break" else stops
        for life, stop in enumerate(stops):
            assert train(root, kind, life, stop) is None
        if train(root, kind, 99) != (stops[-1], straight):
            wrong.append(kind)
    return wrong


@pytest.mark.parametrize("ranks", [0, 2])
def test_every_kind_of_loader_resumes_anywhere(tmp_path, ranks):
    kinds = ["plain", "generator", "seedable", "stream", "workers", "stateful"]
    kinds += [] if ranks else ["persistent", "no replay", "break", "own stream", "in place", "stateful stream"]
    assert run_ranks(ranks, stop_everywhere, tmp_path, kinds) == [[]] * max(ranks, 1)


def test_what_would_not_resume_is_refused(tmp_path, monkeypatch):
    def opened(accelerator, loader, **options):
        return Checkpointer(tmp_path / "run", accelerator, loader, memory=False, **options)

    accelerator, model, _, _, loader, _ = build()
    with opened(accelerator, loader) as ckpt:
        next(iter(loader))
        with pytest.raises(waypost.UsageError, match=r"use ckpt\.loader"):
            ckpt.save(1)
        next(iter(ckpt.loader))
        ckpt.save(1)
        with accelerator.accumulate(model), pytest.raises(waypost.UsageError, match="partly accumulated"):
            ckpt.save(2)
        accelerator.sync_gradients = True
        accelerator.prepare(nn.Linear(1, 1))
        with pytest.raises(waypost.UsageError, match="model_1: prepared"):
            ckpt.save(2)

    accelerator, model, _, _, loader, _ = build("stream", seed=1)
    before = [p.tolist() for p in model.parameters()]
    with opened(accelerator, loader) as ckpt:
        with pytest.raises(waypost.MismatchError, match="samples was 19 and is now None"):
            ckpt.restore()
        assert [p.tolist() for p in model.parameters()] == before
        assert ckpt.restore(skip=["data"]).step == 1

    accelerator._schedulers.clear()
    with opened(accelerator, loader) as ckpt, pytest.raises(waypost.UsageError, match="scheduler that would not"):
        ckpt.restore()
    with pytest.raises(waypost.UsageError, match="state has model"):
        opened(accelerator, loader, state={"model": model})
    with pytest.raises(waypost.UsageError, match=r"after accelerator\.prepare"):
        opened(Accelerator(cpu=True), None)
    # Accelerate turns it on only where there is a GPU.
    monkeypatch.setitem(AcceleratorState._shared_state, "distributed_type", DistributedType.MEGATRON_LM)
    with pytest.raises(waypost.UsageError, match="MEGATRON_LM is not supported"):
        opened(accelerator, loader)


def test_a_save_after_breaking_for_a_preemption_keeps_the_rest_of_the_pass(tmp_path):
    def read(stop):
        accelerator, _, _, _, loader, _ = build()
        with Checkpointer(tmp_path / str(stop is None), accelerator, loader, memory=False) as ckpt:
            step, seen = ckpt.restore().step, []
            for batch in ckpt.loader:
                step, seen = step + 1, [*seen, batch.tolist()]
                if step == stop:
                    ckpt.preempt()
                if ckpt.should_stop(step):
                    break
            ckpt.save(step)
        return seen

    first = read(stop=3)
    assert 3 <= len(first) < 10
    assert first + read(stop=3) == read(stop=None)


def test_a_second_loader_amid_its_pass_is_warned_of(tmp_path, caplog):
    accelerator, _, _, _, loader, _ = build()
    other = accelerator.prepare(DataLoader(Noisy()))
    with Checkpointer(tmp_path, accelerator, loader, memory=False) as ckpt:
        for step, _ in enumerate(zip(ckpt.loader, other, strict=False)):
            ckpt.save(step)
    assert caplog.text.count("another prepared loader") == 1


def test_the_example_resumes(tmp_path):
    straight, resumed = run_example("accelerate_loop.py", tmp_path, kill_at=100)
    assert (resumed.began, resumed.weights) == (64, straight.weights)
