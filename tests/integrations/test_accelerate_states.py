"""The Checkpointer goes on from what `save_state` wrote, and ends as the same loop with no waypost, never stopped."""

import contextlib
import os
import shutil

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DummyOptim, DummyScheduler, ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import allow_fsdp, whole
from tests.integrations.stock_runs import Crash, assert_close, copied, digests
from tests.ranks import run_ranks
from waypost.integrations.accelerate import Checkpointer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

DATA = torch.arange(24.0)[:, None].add(torch.arange(4)).sin()


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(folder, kind="seedable", *, stock=False, crash=None, start=None, state=None, accumulation=2, plugin=None):
    """Three epochs, of 6 steps in one process. The stock loop saves at every step, and waypost's at every fourth."""
    GradientState().dataloader_references = [None]
    config = DataLoaderConfiguration(use_seedable_sampler=kind not in ("global", "generator", "dropout", "stateful"))
    config.use_stateful_dataloader = kind == "stateful"
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=kind == "automatic")
    options = {"gradient_accumulation_steps": accumulation, "dataloader_config": config, "project_config": project}
    if kind.endswith("STATE_DICT"):
        allow_fsdp()
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    if plugin is not None:
        AcceleratorState._reset_state()
        options |= plugin()
    accelerator = Accelerator(cpu="deepspeed_plugin" not in options, **options)
    accelerator.sync_gradients = True
    set_seed(0)
    dropout = 0.3 * (kind in ("seedable", "generator", "dropout", "automatic", "hooks"))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 4))
    if is_fsdp1 := "fsdp_plugin" in options and not accelerator.is_fsdp2:
        model = accelerator.prepare(model)
    optimizer = (torch.optim.SGD if kind == "sgd" else torch.optim.AdamW)(model.parameters(), lr=0.01)
    length = 18 * (1 + torch.distributed.is_initialized()) * 2 // accumulation // accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)
    if kind == "from the config":
        optimizer = DummyOptim(model.parameters())
        scheduler = DummyScheduler(optimizer)
    generator = torch.Generator().manual_seed(3) if kind == "generator" else None
    loader = DataLoader(DATA, 2, shuffle=True, generator=generator)
    *models, optimizer, scheduler, loader = accelerator.prepare(*[model][is_fsdp1:], optimizer, scheduler, loader)
    model = models[0] if models else model
    accelerator.register_for_checkpointing(count := Count())
    average = torch.zeros(4)
    if kind == "hooks":

        def save(models, weights, folder):
            torch.save((average, weights.pop()), f"{folder}/own.pt")

        def load(models, folder):
            average[:], weights = torch.load(f"{folder}/own.pt")
            models.pop().load_state_dict(weights)

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
    step, first, report = 0, 0, None
    with contextlib.suppress(Crash), contextlib.ExitStack() as stack:
        if not stock:
            ckpt = Checkpointer(folder / "root", accelerator, loader, state=state, memory=False)
            stack.callback(ckpt.close)
            report = start(ckpt) if start else ckpt.restore()
            step, loader, first = report.step, ckpt.loader, ckpt.loader.epoch
        for _ in range(first, 3):
            for batch in loader:
                if step == crash:
                    raise Crash
                batch = batch.to(next(model.parameters()).dtype)
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch) - batch.cos()).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if kind == "hooks":
                    average.lerp_(batch[0], 0.1)
                if accelerator.sync_gradients:
                    step, count.value = step + 1, count.value + 1
                    if stock:
                        accelerator.save_state(folder / f"checkpoint-{step}")
                    elif step % 4 == 0:
                        ckpt.save(step)
    # The ranks of DeepSpeed and FSDP1 have only parts of the weights.
    model.eval()
    weights = whole(model) if plugin is None else model(DATA.to(next(model.parameters()).dtype)).tolist()
    return report, (weights, count.value, average.tolist())


def go_on_from_each(rank, folder, kind, steps):
    _, straight = train(folder / "stock", kind, stock=True)
    for step in steps:
        before = digests(project := copied(folder / "stock", folder / f"{kind}-{step}", step))
        report, end = train(project, kind)
        assert (report.step, report.notes, end) == (step, [], straight), (kind, step)
        assert digests(project) == before
    return straight


@pytest.mark.parametrize("kind", ["seedable", "global", "generator", "hooks", "sgd", "stateful"])
def test_restore_goes_on_from_the_projects_folder(tmp_path, kind):
    run_ranks(0, go_on_from_each, tmp_path, kind, [1, 6, 8, 17])


def automatically_named(rank, folder):
    _, straight = train(folder / "stock", "automatic", stock=True)
    train(folder, "automatic", stock=True, crash=9)
    (folder / "checkpoints/checkpoint_8/random_states_0.pkl").unlink()
    os.truncate(folder / "checkpoints/checkpoint_7/optimizer.bin", 99)
    # The first run dies before waypost's first save.
    assert [train(folder, "automatic", crash=crash)[0].step for crash in (7, 9)] == [7, 7]
    report, end = train(folder, "automatic")
    assert (report.step, end) == (8, straight)


def test_the_step_of_the_newest_whole_folder_is_its_optimizers(tmp_path):
    run_ranks(0, automatically_named, tmp_path)


def by_name(rank, folder):
    _, straight = train(stock := folder / "stock", "sgd", stock=True)
    last = shutil.copytree(stock / "checkpoint-7", folder / "run/last")
    with pytest.raises(waypost.NotFoundError, match=r"at which step.*load_state\(.*step=\)"):
        train(folder / "run", "sgd")
    with pytest.raises(waypost.NotFoundError, match=r"position=\(epoch, samples\)"):
        train(folder / "run", "sgd", start=lambda ckpt: ckpt.load_state(last, step=8))
    with pytest.raises(waypost.NotFoundError, match=r"cannot hold best.*skip=\['best'\]"):
        train(folder / "run", "sgd", state={"best": 1}, start=lambda ckpt: ckpt.load_state(last, step=7))
    with pytest.raises(waypost.NotFoundError, match="no folder"):
        train(folder / "run", "sgd", start=lambda ckpt: ckpt.load_state(folder / "typo"))
    # The same call at the next start goes on from the root, and leaves nothing of it out.
    for crash, began, state in ((9, 7, {"best": 1}), (None, 8, {"best": 2})):
        named = {"crash": crash, "state": state, "start": lambda ckpt: ckpt.load_state(last, step=7, skip=["best"])}
        report, end = train(folder / "run", "sgd", **named)
        assert (report.step, state) == (began, {"best": 1})
    assert end == straight

    train(folder / "drawn", "dropout", stock=True, crash=8)
    assert "may repeat some samples" in train(folder / "drawn", "dropout", crash=8)[0].notes[0]


def test_load_state_takes_what_a_folder_does_not_tell(tmp_path):
    run_ranks(0, by_name, tmp_path)


def out_and_back(rank, folder):
    _, straight = train(stock := folder / "stock", stock=True)
    train(project := folder / "run", crash=5)
    assert train(copied(stock, project, 3), crash=5)[0].step == 4
    report, end = train(copied(stock, project, 9))
    assert (report.step, end) == (9, straight)

    def anew(ckpt):
        ckpt.claim(fresh=True)
        return ckpt.restore()

    assert [train(project, crash=5, start=start)[0].step for start in (anew, None)] == [0, 4]


def test_only_a_folder_that_is_newer_than_the_root_is_taken(tmp_path):
    run_ranks(0, out_and_back, tmp_path)


def on_one_rank(rank, folder):
    project = copied(folder / "stock", folder / "one", 4)
    with pytest.raises(waypost.NotFoundError, match=r"2 rank.*position="):
        train(project, "plain", accumulation=4)
    return train(project, "plain", accumulation=4, start=lambda ckpt: ckpt.load_state(project, position=(1, 8)))[1]


@pytest.mark.parametrize("kind", ["plain", "SHARDED_STATE_DICT"])
def test_a_folder_of_two_ranks_goes_on_there_and_on_one(tmp_path, kind):
    straight, _ = run_ranks(2, go_on_from_each, tmp_path, kind, [4])
    [end] = run_ranks(0, on_one_rank, tmp_path)
    assert end[1] == straight[1]
    assert_close(end[0], straight[0])
