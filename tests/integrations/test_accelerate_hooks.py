"""Accelerate's save and load hooks, as diffusers' scripts use them, against the same loop never stopped."""

import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

import waypost
from tests.integrations.frameworks import whole
from tests.ranks import run_ranks
from waypost.integrations.accelerate import Checkpointer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


def build(seed=0, hooked=True):
    """A model, and an average of its weights that only the hooks keep. They also take the model over, in fp16."""
    accelerator = Accelerator(cpu=True)
    accelerator.sync_gradients = True
    set_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    average, found = [parameter.detach().clone() for parameter in model.parameters()], []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))

    def save(models, weights, folder):
        rank = accelerator.process_index
        Path(folder, f"rank-{rank}").touch()
        Path(folder, "same-name").write_text("x" * (rank + 1))
        torch.rand(3)
        if accelerator.is_main_process:
            os.makedirs(f"{folder}/ema")
            torch.save(average, f"{folder}/ema/weights.pt")
            models.pop()
            torch.save({name.removeprefix("module."): it.half() for name, it in weights.pop().items()}, f"{folder}/net")

    def load(models, folder):
        torch.rand(3)
        found.extend([sorted(path.name for path in Path(folder).glob("rank-*")), Path(folder, "same-name").read_text()])
        average[:] = torch.load(f"{folder}/ema/weights.pt")
        accelerator.unwrap_model(models.pop()).load_state_dict(torch.load(f"{folder}/net"))

    if hooked:
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)

    def step():
        optimizer.zero_grad()
        accelerator.backward(model(torch.rand(2, 4)).square().sum())
        optimizer.step()
        for kept, parameter in zip(average, model.parameters(), strict=True):
            kept.lerp_(parameter.detach(), 0.1)

    return accelerator, step, lambda: (whole(model), [kept.tolist() for kept in average]), found


def opened(folder, accelerator):
    return Checkpointer(folder / "run", accelerator, None, staging_dir=folder / "staging")


def resume_after_each_kind_of_save(rank, folder):
    _, step, result, _ = build()
    for _ in range(16):
        step()
    straight, began = result(), []
    for life, ending in enumerate(["save", "snapshot", "preempt", "finish"]):
        accelerator, step, result, found = build(life)
        with opened(folder, accelerator) as ckpt:
            began.append(done := ckpt.restore().step)
            if ending == "preempt":
                ckpt.preempt()
            while done < {"save": 2, "snapshot": 4}.get(ending, 16) and not ckpt.should_stop(done):
                step()
                done += 1
            if ending != "preempt":
                (ckpt.snapshot if ending == "snapshot" else ckpt.save)(done)
    assert began[:3] == [0, 2, 4]
    assert 4 <= began[3] < 16
    assert result() == straight
    return found, straight


def test_the_hooks_files_resume_with_every_ranks_and_at_another_size(tmp_path):
    (first, straight), (second, _) = run_ranks(2, resume_after_each_kind_of_save, tmp_path)
    assert (first, second) == ([["rank-0", "rank-1"], "x"], [["rank-0", "rank-1"], "xx"])
    accelerator, _, result, found = build(7)
    with opened(tmp_path, accelerator) as ckpt:
        assert ckpt.restore().step == 16
    assert (result(), found) == (straight, first)


def test_no_hook_is_called_for_a_checkpoint_that_does_not_fit_or_had_none(tmp_path, caplog):
    accelerator, step, saved, _ = build(hooked=False)
    with opened(tmp_path, accelerator) as ckpt:
        step()
        ckpt.save(1)
    accelerator, _, result, found = build(1)
    with opened(tmp_path, accelerator) as ckpt:
        assert ckpt.restore().step == 1
        ckpt.save(2)
    assert (result()[0], found) == (saved()[0], [])
    assert "no save hook" in caplog.text

    accelerator, _, result, found = build(2)
    before = result()
    accelerator.prepare(nn.Linear(1, 1))
    with opened(tmp_path, accelerator) as ckpt, pytest.raises(waypost.MismatchError, match="Nothing was changed"):
        ckpt.restore()
    assert (result(), found) == (before, [])


def test_a_hook_that_writes_nothing_is_paired_and_one_that_fails_is_named(tmp_path):
    accelerator, *_ = build(hooked=False)
    listings = []
    accelerator.register_save_state_pre_hook(lambda *_: None)
    accelerator.register_load_state_pre_hook(lambda _, folder: listings.append(os.listdir(folder)))

    def broken(*_):
        raise KeyError("unet")

    with opened(tmp_path, accelerator) as ckpt:
        ckpt.save(1)
        ckpt.restore()
        accelerator.register_save_state_pre_hook(broken)
        with pytest.raises(waypost.StateError, match="the save hook broken failed: KeyError"):
            ckpt.save(2)
    assert listings == [[]]
