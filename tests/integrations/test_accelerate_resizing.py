"""Accelerate's adapter at another number of ranks, batch size or accumulation, against a stock run never stopped."""

import contextlib
import math

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import GradientState
from accelerate.utils import set_seed
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler

import waypost
from tests.integrations.resizing import (
    SAMPLES,
    SHAPES,
    Numbers,
    Step,
    Stop,
    assert_each_sample_once,
    assert_falls_to_the_end,
    assert_same_rates,
    joined,
    on,
)
from waypost.integrations.accelerate import Checkpointer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

EPOCHS, DATA = 2, list(range(SAMPLES))


class Pairs(Sampler):
    """Batches that must not be cut anew."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __len__(self):
        return SAMPLES // self.batch_size

    def __iter__(self):
        size = self.batch_size
        return (DATA[at * size : (at + 1) * size] for at in torch.randperm(len(self)).tolist())


LOADERS = {
    "shuffled": lambda size: DataLoader(DATA, size, shuffle=True),
    "seedable": lambda size: DataLoader(DATA, size, shuffle=True),
    "generator": lambda size: DataLoader(DATA, size, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda size: DataLoader(DATA, size, shuffle=True, num_workers=1, persistent_workers=True),
    "drop_last": lambda size: DataLoader(DATA, size, shuffle=True, drop_last=True),
    "weighted": lambda size: DataLoader(DATA, size, sampler=WeightedRandomSampler([1] * SAMPLES, SAMPLES, False)),
    "dispatched": lambda size: DataLoader(DATA, size, shuffle=True),
    "split": lambda size: DataLoader(DATA, size, shuffle=True),
    "stateful": lambda size: DataLoader(DATA, size, shuffle=True),
    "stream": lambda size: DataLoader(Numbers(), size),
    "sharded stream": lambda size: DataLoader(Numbers(), size),
    "stream with workers": lambda size: DataLoader(Numbers(), size, num_workers=2),
    "batches": lambda size: DataLoader(DATA, batch_sampler=Pairs(size)),
}
# Each is given the optimizer, and the steps that Accelerate will make it take. The first three are sized by those.
SCHEDULES = [
    lambda optimizer, steps: transformers.get_linear_schedule_with_warmup(optimizer, 0, steps),
    lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0)),
    lambda optimizer, steps: lr_scheduler.LinearLR(optimizer, 1, 0, steps),
    lambda optimizer, steps: transformers.get_cosine_schedule_with_warmup(optimizer, 4, steps),
    lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.9),
    lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer, steps: transformers.get_linear_schedule_with_warmup(optimizer, 8, 28),
]


def train(root, kind, size, accumulation, stop=None, schedule=0, folder=None, start=None):
    """One life, with waypost if there is a root, in which a rank's batch has `size` samples."""
    GradientState().dataloader_references = [None]
    config = DataLoaderConfiguration(
        split_batches=kind == "split",
        dispatch_batches={"dispatched": True, "sharded stream": False}.get(kind),
        use_seedable_sampler=kind == "seedable",
        use_stateful_dataloader=kind == "stateful",
    )
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=config)
    accelerator.sync_gradients, ranks = True, accelerator.num_processes
    set_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    per_epoch = (math.floor if kind == "drop_last" else math.ceil)(SAMPLES / size / ranks)
    total = EPOCHS * math.ceil(per_epoch / accumulation) * (1 if kind == "split" else ranks)
    scheduler = (SHAPES.get(schedule) or SCHEDULES[schedule])(optimizer, total)
    if kind == "waypost":
        loader = waypost.DataLoader(DATA, global_batch=size * ranks)
    else:
        loader = LOADERS[kind](size * ranks if kind == "split" else size)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    steps, samples, step, first = [], [], 0, 0
    with contextlib.suppress(Stop), contextlib.ExitStack() as stack:
        if root:
            ckpt = stack.enter_context(Checkpointer(root, accelerator, loader, memory=False))
            step, loader = (ckpt.load_state(folder, **start) if folder else ckpt.restore()).step, ckpt.loader
            first = loader.epoch
        elif start is not None:
            accelerator.load_state(folder)
            step = start
        for epoch in range(first, EPOCHS):
            is_resumed = step and not (root or epoch)
            for batch in accelerator.skip_first_batches(loader, step * accumulation) if is_resumed else loader:
                rate, samples = optimizer.param_groups[0]["lr"], samples + batch.tolist()
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch[:, None].float()).mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    steps, samples, step = [*steps, Step(epoch, samples, rate)], [], step + 1
                    if step == stop:
                        ckpt.save(step).wait() if root else accelerator.save_state(folder)
                        raise Stop
    return steps


def runs(folder, cases, size, accumulation, stop, name=None):
    # The program's own batches keep their size, and waypost's loader ends no step at the end of an epoch.
    fixed = {"batches": (2, size * accumulation // 2), "waypost": (size * accumulation, 1)}
    found = {}
    for kind, schedule in cases:
        options = dict(zip(("size", "accumulation"), fixed.get(kind, (size, accumulation)), strict=True))
        options |= {"root": folder and folder / f"{kind} {schedule}", "kind": kind, "schedule": schedule, "stop": stop}
        found[(kind, schedule, name) if name else (kind, schedule)] = options
    return found


def leave_at_one_rank(folder, kind, schedule, stock):
    """Export a run that has gone from two ranks to one. Only the first two schedules are functions that scale."""
    root, target = folder / f"{kind} {schedule}", folder / f"out {schedule}"
    if schedule > 1:
        with pytest.raises(waypost.UnsupportedError, match="rates of another number of processes"):
            waypost.convert(root, target, to="accelerate")
        return
    waypost.convert(root, target, to="accelerate")
    rest = train(None, kind, 4, 2, schedule=schedule, folder=target, start=4)
    assert [step.rate for step in rest] == pytest.approx([step.rate for step in stock[4:]], abs=1e-9), schedule


@pytest.mark.parametrize("schedule", range(3))
def test_a_schedule_follows_the_data_from_a_folder_of_another_global_batch(tmp_path, schedule):
    options = {"kind": "seedable", "accumulation": 1, "schedule": schedule, "folder": tmp_path / "step_10"}
    steps = train(None, size=2, stop=10, **options)
    steps += train(tmp_path / "root", size=5, start={"position": (0, 20)}, **options)
    assert_each_sample_once(steps)
    assert_falls_to_the_end(steps)


def test_a_schedule_that_hides_its_length_goes_on_from_a_folder_of_other_ranks(tmp_path):
    options = {shape: {"kind": "seedable", "accumulation": 2, "schedule": shape} for shape in SHAPES}
    saving = {"root": None, "size": 2, "stop": 3}
    on(2, train, {shape: it | saving | {"folder": tmp_path / shape / "step_3"} for shape, it in options.items()})
    for shape, it in options.items():
        folder = tmp_path / shape
        start = {"position": (0, 24), "schedule_sized_by": "processes"}
        ours = train(folder / "root", size=4, folder=folder / "step_3", start=start, **it)
        assert_same_rates(ours, train(None, size=4, **it)[3:], shape)


def test_a_schedule_of_a_fixed_length_goes_on_from_its_warm_up_on_other_ranks(tmp_path):
    options = {"kind": "seedable", "accumulation": 2, "schedule": len(SCHEDULES) - 1}
    runs = {"stock": {}, "saving": {"stop": 2, "folder": tmp_path / "step_2"}}
    truth = on(2, train, {name: options | it | {"root": None, "size": 2} for name, it in runs.items()})["stock"]
    options |= {"root": tmp_path / "root", "size": 4, "folder": tmp_path / "step_2"}
    with pytest.raises(waypost.MismatchError, match="give load_state schedule_sized_by="):
        train(start={"position": (0, 16)}, **options)
    with pytest.raises(waypost.UsageError, match="schedule_sized_by is one of"):
        train(start={"position": (0, 16), "schedule_sized_by": "steps"}, **options)
    assert_same_rates(train(start={"position": (0, 16), "schedule_sized_by": "nothing"}, **options), truth[2:])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_schedule_that_hides_its_length_follows_the_data(tmp_path, shape):
    options = {"kind": "seedable", "accumulation": 1, "schedule": shape}
    truth, folder = train(None, size=5, **options)[8:], tmp_path / "step_20"
    train(None, size=2, stop=20, folder=folder, **options)
    assert_same_rates(train(tmp_path / "in", size=5, folder=folder, start={"position": (0, 40)}, **options), truth)
    train(tmp_path / "own", size=2, stop=20, **options)
    assert_same_rates(train(tmp_path / "own", size=5, **options), truth)


def test_a_folder_that_cannot_show_how_its_schedule_was_sized_is_refused_until_told(tmp_path):
    options = {"kind": "seedable", "accumulation": 1, "schedule": "flat, then falling"}
    train(None, size=2, stop=10, folder=tmp_path / "step_10", **options)
    moving = {"root": tmp_path / "root", "size": 5, "folder": tmp_path / "step_10", **options}
    with pytest.raises(waypost.MismatchError, match="give load_state schedule_sized_by="):
        train(start={"position": (0, 20)}, **moving)
    ours = train(start={"position": (0, 20), "schedule_sized_by": "epochs"}, **moving)
    assert_same_rates(ours, train(None, size=5, **options)[4:])


def test_the_same_global_batch_goes_on_with_the_same_samples_and_rates(tmp_path):
    # Each schedule is tried with a few of the loaders.
    cases = [(kind, number % len(SCHEDULES)) for number, kind in enumerate([*LOADERS, "waypost"])]
    first = on(2, train, runs(tmp_path, cases, 2, 2, 2) | runs(None, cases, 2, 2, None, "stock"))
    second = {case: train(**options) for case, options in runs(tmp_path, cases, 4, 2, 4).items()}
    for kind, schedule in cases[:6]:
        leave_at_one_rank(tmp_path, kind, schedule, first[kind, schedule, "stock"])
    # The second of these resumes at an unchanged size, in an epoch that began at another.
    later = on(2, train, runs(tmp_path, cases, 4, 1, 5) | runs(tmp_path, cases, 4, 1, None, "last"))
    for case in cases:
        stock, ours = first[*case, "stock"], first[case] + joined([second[case]]) + later[case] + later[*case, "last"]
        assert_each_sample_once(ours, dropped=2 if case[0] == "drop_last" else 0)
        # Workers cut a stream into other batches, and so may take another number of them.
        if case[0] != "stream with workers":
            assert [step.rate for step in ours] == [step.rate for step in stock], case
        assert ours[:6] == stock[:6], case
        if case[0] in ("seedable", "stream", "sharded stream", "waypost"):
            assert ours[7:13] == stock[7:13], case


def test_another_global_batch_goes_on_from_the_same_place(tmp_path):
    kinds = ["shuffled", "generator", "drop_last", "dispatched", "split", "stream", "sharded stream", "weighted"]
    cases = [(kind, number % 3) for number, kind in enumerate([*kinds, "waypost"])]
    sizes = [(1, 7, 1, 2), (3, 1, 2, 4), (2, 2, 1, None)]
    found = [on(ranks, train, runs(tmp_path, cases, *size)) for ranks, *size in sizes]
    for case in cases:
        ours = [step for life in found for step in life[case]]
        assert_each_sample_once(ours, dropped=3 if case[0] == "drop_last" else 0)
        assert ours[-1].epoch == EPOCHS - 1
        # Where the data gives no count of steps, the schedule is only moved in proportion.
        assert_falls_to_the_end(ours, slack=3 if "stream" in case[0] or case[0] == "waypost" else 1.01)


def test_an_epoch_that_cannot_be_dealt_out_anew_is_refused_until_its_end(tmp_path):
    train(tmp_path, "batches", 2, 1, stop=3)
    with pytest.raises(waypost.MismatchError, match=r"Pairs's batch_size was 2 and is now 5.*until the epoch ends"):
        train(tmp_path, "batches", 5, 1)
    assert len(train(tmp_path, "batches", 2, 1, stop=25)) == 22
    assert [step.epoch for step in train(tmp_path, "batches", 5, 1)] == [1] * 10


def test_a_schedule_that_counts_its_calls_is_not_disturbed(tmp_path):
    calls = 0

    def factor(_):
        nonlocal calls
        calls += 1
        return 1 / calls

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    accelerator.prepare(model, optimizer, lr_scheduler.LambdaLR(optimizer, factor))
    Checkpointer(tmp_path, accelerator, None, memory=False).close()
    assert calls == 1
