"""The Trainer at another number of ranks, batch size or accumulation, against a stock run never stopped."""

import contextlib
import os

import pytest
import torch
import transformers

import waypost
from tests.elastic.forked import ForkedCluster
from tests.integrations.resizing import (
    SAMPLES,
    SHAPES,
    Numbers,
    Step,
    Stop,
    assert_each_sample_once,
    assert_falls_to_the_end,
    assert_same_rates,
    on,
    through_a_resize,
)
from waypost import elastic
from waypost.integrations.transformers import Trainer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


def sample(number):
    return {"input_ids": [number] * (1 + number % 7)}


def collate(samples):
    return {"input_ids": torch.tensor([it["input_ids"][0] for it in samples])}


class Model(torch.nn.Linear):
    def forward(self, input_ids):
        return {"loss": super().forward(input_ids[:, None].float()).mean()}


KINDS = {
    "random": {},
    "drop_last": {"dataloader_drop_last": True},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "rebalanced": {"train_sampling_strategy": "batch_rebalance"},
    "stateful": {"stateful": True},
    "by steps": {"max_steps": 20},
    "stream": {"max_steps": 12, "data": Numbers(sample)},
}


def linear(optimizer, length):
    return transformers.get_linear_schedule_with_warmup(optimizer, 0, length)


def train(root, size, accumulation=1, stop=None, data=None, stateful=False, note=None, stock=False, **arguments):
    steps, samples, resume, length = [], [], arguments.pop("resume", None), arguments.pop("schedule", None)
    shape = SHAPES.get(arguments.pop("shape", None), linear)

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stop:
                if not stock:
                    trainer.checkpointer.wait()
                raise Stop

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            steps.append(Step(None, samples[:], optimizer.param_groups[0]["lr"]))
            samples.clear()

        def on_step_end(self, args, state, control, **_):
            steps[-1] = steps[-1]._replace(epoch=int(state.epoch - 1e-9))
            control.should_save |= state.global_step == stop
            if note:
                note(steps[-1])

    arguments |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    arguments |= {"ddp_backend": "gloo"} if torch.distributed.is_initialized() else {}
    args = transformers.TrainingArguments(
        f"{root}-out",
        **{"num_train_epochs": 2, "save_strategy": "no" if stock else "steps", "learning_rate": 0.01, **arguments},
        use_cpu=True,
        disable_tqdm=True,
    )
    model = Model(1, 1)
    model.register_forward_pre_hook(lambda _, __, batch: samples.extend(batch["input_ids"].tolist()), with_kwargs=True)
    data = [*map(sample, range(SAMPLES))] if data is None else data
    ours = {} if stock else {"checkpoint": root, "checkpoint_options": {"memory": note is not None}}
    if length:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        ours["optimizers"] = optimizer, shape(optimizer, length)
    kind = transformers.Trainer if stock else Trainer
    trainer = kind(model, args, train_dataset=data, data_collator=collate, callbacks=[Watch()], **ours)
    trainer.accelerator.dataloader_config.use_stateful_dataloader = stateful
    trainer.remove_callback(transformers.PrinterCallback)
    with contextlib.suppress(Stop):
        trainer.train(resume)
        assert trainer.state.global_step == trainer.state.max_steps
    return steps


def runs(folder, kinds, **options):
    return {kind: {"root": folder / kind, **KINDS[kind], **options} for kind in kinds}


def test_the_same_global_batch_goes_on_with_the_same_samples_and_rates(tmp_path):
    stock = runs(tmp_path / "stock", KINDS, size=2, accumulation=2, stock=True)
    stock = {f"stock {kind}": run for kind, run in stock.items()}
    first = on(2, train, runs(tmp_path, KINDS, size=2, accumulation=2, stop=2) | stock)
    # The second of these changes only the batch size and the accumulation.
    last = {f"last {kind}": run for kind, run in runs(tmp_path, KINDS, size=2, accumulation=4).items()}
    later = on(1, train, runs(tmp_path, KINDS, size=8, stop=4) | last)
    for kind in KINDS:
        ours, stock = first[kind] + later[kind] + later[f"last {kind}"], first[f"stock {kind}"]
        assert [step.samples for step in ours[:6]] == [step.samples for step in stock[:6]], kind
        if kind == "drop_last":
            # One rank drops none of the last two samples.
            assert_falls_to_the_end(ours)
        else:
            assert [step.rate for step in ours] == [step.rate for step in stock], kind
        if kind not in ("by length", "drop_last"):
            assert [step.samples for step in ours[7:12]] == [step.samples for step in stock[7:12]], kind
        if kind not in ("by steps", "stream"):
            assert_each_sample_once(ours)


def test_another_global_batch_goes_on_from_the_same_place(tmp_path):
    kinds = ["random", "drop_last", "by length", "by steps"]
    sizes = [(1, {"size": 3, "stop": 5}), (2, {"size": 3, "accumulation": 2, "stop": 7}), (1, {"size": 7, "stop": 10})]
    found = [on(ranks, train, runs(tmp_path, kinds, **options)) for ranks, options in sizes]
    for kind, options in runs(tmp_path, kinds, size=7).items():
        ours = [step for life in found for step in life[kind]] + train(**options)
        if kind == "by steps":
            assert [step.rate for step in ours] == pytest.approx([0.01 * (1 - step / 20) for step in range(20)])
            ours = [step for step in ours if step.epoch < ours[-1].epoch]
        else:
            assert_falls_to_the_end(ours)
        assert ours[-1].epoch == 1
        assert_each_sample_once(ours, dropped=6 if kind == "drop_last" else 0)
    # A run that has finished is not passed off as one with another batch.
    with pytest.raises(waypost.MismatchError, match="batch_size was 7 and is now 4"):
        train(tmp_path / "random", size=4)


def test_a_run_goes_in_and_out_and_changes_its_size_at_each_move(tmp_path):
    for kind, options in runs(tmp_path, ["random", "stream"]).items():
        straight = train(**options | {"root": tmp_path / "stock"}, size=8, stock=True)
        steps = train(**options, size=8, stop=1, stock=True)
        steps += train(**options, size=4, accumulation=2, stop=2)
        waypost.convert(options["root"], f"{options['root']}-out/checkpoint-2", to="trainer")
        # A new root each time, so that the folder is all that there is.
        steps += train(
            **options | {"root": tmp_path / f"{kind} 2"},
            size=2,
            accumulation=4,
            stop=3,
            resume=f"{options['root']}-out",
        )
        waypost.convert(tmp_path / f"{kind} 2", f"{options['root']}-out/checkpoint-3", to="trainer")
        # In the Trainer's next folder, `TrainerState` still has the batch size of the one that it resumed.
        steps += train(**options, size=4, accumulation=2, stop=4, stock=True, resume=True)
        assert steps + train(**options, size=8) == straight, kind


def test_the_scripts_own_schedule_follows_the_data_from_a_stock_folder(tmp_path):
    first = train(tmp_path / "run", size=2, stop=10, stock=True, schedule=50)
    assert_falls_to_the_end(first + train(tmp_path / "run", size=5, schedule=20))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_schedule_that_hides_its_length_follows_the_data_from_a_stock_folder(tmp_path, shape):
    train(tmp_path / "run", size=2, stop=5, stock=True, schedule=50, shape=shape)
    ours = train(tmp_path / "run", size=5, schedule=20, shape=shape)
    assert_same_rates(ours, train(tmp_path / "stock", size=5, stock=True, schedule=20, shape=shape)[2:])


@pytest.mark.parametrize("stop", [5, 10])
@pytest.mark.parametrize("kind", ["inverse_sqrt", "constant_with_warmup"])
def test_a_schedule_that_has_no_length_goes_on_from_its_step(tmp_path, kind, stop):
    options = {"lr_scheduler_type": kind, "warmup_steps": 8}
    ours = train(tmp_path / "run", size=2, stop=stop, stock=True, **options)
    ours += train(tmp_path / "run", size=5, **options)
    assert_same_rates(ours, train(tmp_path / "stock", size=2, stock=True, **options)[: len(ours)])


def test_an_elastic_job_keeps_the_length_of_a_schedule_that_the_script_sizes_by_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", os.fspath(tmp_path / "home"))
    ForkedCluster(monkeypatch)
    stops = {("linear", False): 4, ("linear", True): 4, ("stairs", False): 4, ("stairs", True): 8}
    stops["flat, then falling", True] = 2
    options = {case: {"root": tmp_path / str(case), "size": 5, "shape": case[0]} for case in stops}
    first = on(2, train, {it: options[it] | {"stock": it[1], "stop": stops[it], "schedule": 10} for it in stops})
    *kept, hidden = stops

    def program(job):
        with pytest.raises(waypost.MismatchError, match="keep the number of workers until waypost has saved once"):
            train(**options[hidden], schedule=20)
        return [train(**options[it], schedule=20, stop=9) + train(**options[it], schedule=20) for it in kept]

    later = elastic.run(program, mode="restart", workers=1, checkpoint=tmp_path / "job").value
    for case, steps in zip(kept, later, strict=True):
        truth = train(tmp_path / "stock", size=10, stock=True, schedule=10, shape=case[0])
        assert_same_rates(first[case] + steps, truth, case)


def test_a_resized_epoch_that_has_dropped_its_last_samples_stays_ended(tmp_path):
    lives = [{"size": 4, "stop": 10}, {"size": 6, "stop": 11}, {"size": 3}]
    steps = [step for life in lives for step in train(tmp_path, dataloader_drop_last=True, **life)]
    assert_falls_to_the_end(steps)


def test_an_elastic_job_keeps_the_global_batch_or_refuses_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", os.fspath(tmp_path / "home"))
    ForkedCluster(monkeypatch)
    ours = through_a_resize(train, tmp_path, 2, 1, size=5)
    assert ours == on(1, train, {"stock": {"root": tmp_path / "stock", "size": 10, "stock": True}})["stock"]
    with pytest.raises(waypost.JobError, match=r"global batch of 3 cannot be kept on 2 workers.*sizes=\[1, 3\]"):
        elastic.run(lambda job: train(job.checkpoint, 1), mode="restart", workers=(1, 3), checkpoint=tmp_path / "other")
    split = {"accelerator_config": {"split_batches": True}}
    with pytest.raises(waypost.JobError, match=r"global batch of 3 cannot be kept on 2 workers"):
        elastic.run(
            lambda job: train(job.checkpoint, 3, **split), mode="restart", workers=(1, 2), checkpoint=tmp_path / "split"
        )
    # A run that began in no elastic job keeps its batch too, whichever Trainer began it.
    for stock in (False, True):
        train(tmp_path / str(stock), size=10, stop=2, stock=stock)
    found = elastic.run(
        lambda job: [train(tmp_path / str(stock), size=10, stop=3) for stock in (False, True)],
        mode="restart",
        workers=2,
        checkpoint=tmp_path / "moved",
    )
    assert [[len(step.samples) for step in steps] for steps in found.value] == [[5], [5]]
