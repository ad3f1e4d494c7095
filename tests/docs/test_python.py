"""Every Python example of the manual runs as it stands there, and does what its page says."""

import glob
import itertools
import json
import os
import signal
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

import waypost
from tests.cli.calling import invoke
from tests.docs.pages import PAGES, blocks, run_example
from tests.elastic.forked import ForkedCluster
from tests.elastic.training import trainer
from tests.ranks import run_ranks, start_ranks
from waypost import elastic

ELSEWHERE = {
    "accelerate.md": "tests/integrations/test_page.py",
    "deepspeed.md": "tests/integrations/test_deepspeed.py",
    "integrations.md": "tests/integrations/test_page.py",
    "lightning.md": "tests/integrations/test_page.py",
    "trainer.md": "tests/integrations/test_trainer_pages.py",
    "fine-tuning.md": "tests/integrations/test_trainer_pages.py",
    "moving.md": "tests/integrations/test_pretrained.py",
    "frameworks.md": "tests/frameworks/test_deepspeed.py",
}
COVERED = set()


def examples(*places):
    """Gives the test `run(**names)`, for each of these pages and numbers."""
    COVERED.update(places)
    return pytest.mark.parametrize("run", [Example(*place) for place in places], ids=[f"{p}-{n}" for p, n in places])


def example(page, number):
    return examples((page, number))


class Example:
    def __init__(self, page, number):
        self.page, self.number = page, number

    def __call__(self, **names):
        return SimpleNamespace(**run_example(self.page, self.number, {"waypost": waypost, "torch": torch, **names}))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))


def build():
    model = nn.ModuleDict({"embed": nn.Embedding(20, 64), "head": nn.Linear(64, 2)})
    return model, torch.optim.AdamW(model.parameters())


def loss_of(model, tokens):
    return model["head"](model["embed"](tokens)).square().mean()


def training():
    """The names of a training script."""
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    dataset = torch.arange(200) % 20
    loader = waypost.DataLoader(dataset, global_batch=50)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}

    def train_one_step():
        loss_of(model, dataset).backward()
        optimizer.step()

    names = {"dataset": dataset, "loader": loader, "train_one_step": train_one_step, "root": "runs/a", "total": 4}
    return state | names | {"state": state, "sys": sys, "loss_of": loss_of}


def saved_run(step=3):
    names = training()
    names["train_one_step"]()
    waypost.save("runs/a", names["state"], step)
    return names["model"]


def assert_same_weights(model, other):
    torch.testing.assert_close(dict(model), dict(other), rtol=0, atol=0)


def test_no_example_is_left_out():
    every = {(page, number) for page in PAGES.keys() - ELSEWHERE for number in range(len(blocks(page, "python")))}
    assert every == COVERED


@examples(("README.md", 0), ("levels.md", 0), ("steps.md", 0))
def test_a_loop_saves_and_then_resumes(run):
    first, second = run(**training()), run(**training())
    assert (first.ckpt.stats.saves, second.ckpt.stats.saves) == (2, 0)
    assert_same_weights(second.model.state_dict(), first.model.state_dict())


def first_script(rank, folder, killed_at=None):
    os.chdir(folder)
    steps = count(1)
    register_optimizer_step_post_hook(lambda *_: signal.raise_signal(9) if next(steps) == killed_at else None)
    names = run_example("quickstart.md", 0, smaller={"2000": "60", "=500": "=10"})
    return names["ckpt"].stats.last_restore.step, names["model"].state_dict()


@example("quickstart.md", 0)
def test_the_quick_start_resumes_exactly_and_converts(run, tmp_path):
    (tmp_path / "control").mkdir()
    with start_ranks(0, first_script, tmp_path, killed_at=45) as killed:
        assert not killed.outcomes()[0].returned
    [(start, resumed)], [(_, control)] = (run_ranks(0, first_script, at) for at in (tmp_path, tmp_path / "control"))
    assert 20 <= start < 45
    assert_same_weights(resumed, control)
    for line in blocks(run.page, "sh")[1].splitlines():
        invoke(*line.split()[1:])
    assert_same_weights(waypost.load("first.safetensors")["model"], control)


@example("quickstart.md", 1)
def test_the_quick_starts_job_learns_the_sum(run, monkeypatch):
    ForkedCluster(monkeypatch)
    result = run_example(run.page, run.number, smaller={"2000": "100", "0.01": "0.05"})["result"]
    assert result.value == [pytest.approx([1] * 8, abs=0.1)]
    invoke("report", "second")


@examples(("README.md", 1), ("elastic.md", 0))
def test_an_elastic_loop(run, monkeypatch):
    ForkedCluster(monkeypatch)
    run(build=build, loss_of=loss_of, data=torch.arange(200) % 20)
    assert waypost.load("runs/a")["optimizer"]["head.bias"]["step"] == 4


@example("audits.md", 0)
def test_audits(run, monkeypatch):
    ForkedCluster(monkeypatch)
    names = {"waypost": waypost, "elastic": elastic, "train": trainer(3)}
    result = run_example(run.page, run.number, names, smaller={"workers=8": "workers=2", "200": "2"})["result"]
    assert [(event["step"], event["exact"]) for event in result.events if event["event"] == "audit"] == [(0, 2), (2, 2)]


@example("replicas.md", 0)
def test_sharded_replicas_train_and_save(run, monkeypatch):
    def layered():
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 2))
        model.layers = [*model]
        return model

    ForkedCluster(monkeypatch)
    names = {"build": layered, "loss_of": lambda model, rows: model(rows).square().mean(), "data": torch.arange(20)}
    run_example(run.page, run.number, {"torch": torch, **names}, smaller={"1000": "4", "s3://bucket/run": "runs/a"})
    assert waypost.load("runs/a")["optimizer"]["1.bias"]["step"] == 4


@example("loop-data.md", 0)
def test_a_loop_with_a_loader_and_a_shared_evaluation(run, monkeypatch):
    ForkedCluster(monkeypatch)
    held_out = torch.arange(20).split(4)
    train = run(build=build, loss_of=loss_of, dataset=torch.arange(200) % 20, held_out=held_out).train
    best = elastic.run(train, workers=2, checkpoint="runs/a").value
    model, _ = build()
    waypost.load("runs/a", into={"model": model}, strict=False)
    assert best == pytest.approx(loss_of(model, torch.cat(held_out)).item())


@example("elastic.md", 1)
def test_set_up_for_rank_0(run, monkeypatch, tmp_path):
    def train_step(step, model, optimizer):
        for _ in step.microbatches():
            step.record(loss=step.number / 2)
        step.commit()

    def writer(folder):
        rows = []
        return SimpleNamespace(add_scalar=lambda *row: rows.append(row), close=lambda: log.write_text(repr(rows)))

    ForkedCluster(monkeypatch)
    log = tmp_path / "log"
    elastic.run(run(build=build, data=range(200), train_step=train_step, SummaryWriter=writer).train, workers=2)
    assert log.read_text() == repr([("loss", number / 2, number) for number in range(4)])


def build_with_fsdp():
    model = fully_shard(nn.Linear(4, 4))
    return model, torch.optim.AdamW(model.parameters())


@example("elastic.md", 2)
def test_restart_mode(run, monkeypatch):
    ForkedCluster(monkeypatch)
    run(elastic=elastic, build_with_fsdp=build_with_fsdp, total=3)
    with waypost.open("runs/a") as checkpoint:
        assert (checkpoint.step, checkpoint.world_size) == (3, 2)


@example("pipelines.md", 0)
def test_a_pipeline(run, monkeypatch):
    ForkedCluster(monkeypatch)
    results, real = [], elastic.run
    monkeypatch.setattr(elastic, "run", lambda *train, **options: results.append(real(*train, **options)))
    layers = {"make_embed": lambda: nn.Embedding(20, 4), "make_head": lambda: nn.Linear(4, 20)}
    tokens = torch.arange(200) % 20
    run(**layers, make_block=lambda: nn.Linear(4, 4), loss_fn=nn.CrossEntropyLoss(), inputs=tokens, targets=tokens)
    assert (results[0].step, len(results[0].value)) == (4, 19)


@examples(("api.md", 0), ("api.md", 2))
def test_a_signature_refuses_what_is_no_state(run):
    with pytest.raises(waypost.UsageError, match="state must be a dict"):
        run(url="runs/a", state=7, options={})


@example("api.md", 1)
def test_opening(run, capsys):
    saved_run()
    run()
    assert "model/embed.weight float32 (20, 64)" in capsys.readouterr().out


@example("state.md", 0)
def test_numbers_are_assigned_back(run):
    names = training()
    waypost.save("runs/first", names["state"] | {"epoch": 7}, 1)
    assert run(**names).epoch == 7


@example("state.md", 1)
def test_skipping(run):
    saved, names = saved_run(), training()
    with waypost.Checkpointer("runs/a", names["state"]) as ckpt:
        run(ckpt=ckpt)
    equal = {name: torch.equal(names["model"][name].weight, saved[name].weight) for name in saved}
    assert equal == {"embed": True, "head": False}


@example("data.md", 0)
def test_the_loader_hands_out_one_batch_a_step(run):
    loader = run(**training() | {"total": 2}).loader
    assert (loader.epoch, loader.position) == (0, 128)


@example("data.md", 1)
def test_the_loss_is_the_global_batchs_mean(run):
    model, inputs, targets = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    (mean,) = torch.autograd.grad(nn.functional.cross_entropy(model(inputs), targets), model.bias)
    given = {"F": nn.functional, "model": model, "world_size": 2, "loader": SimpleNamespace(current_global_batch=5)}
    for share in (slice(0, 3), slice(3, 5)):
        run(**given, inputs=inputs[share], targets=targets[share])
    torch.testing.assert_close(model.bias.grad / 2, mean)


@example("data.md", 2)
def test_an_epoch_loop_evaluates_after_a_save_at_an_epochs_end(run):
    loader, evaluated = training()["loader"], []
    loader.load_state_dict(loader.state_dict() | {"epoch": 1, "position": 200})
    run(loader=loader, epochs=3, evaluate=lambda: evaluated.append(loader.epoch))
    assert evaluated == [2, 3]


@example("data.md", 3)
def test_the_samples_of_a_step_are_made_again(run):
    dataset = torch.arange(200)
    third_of_second_epoch = list(itertools.islice(waypost.DataLoader(dataset, global_batch=64).endless(), 7))[-1]
    assert torch.equal(torch.stack(run(dataset=dataset).suspects), third_of_second_epoch[:4])


def corpus():
    """Writes 300,000 tokens to two shards, and returns their tokenizer."""
    os.mkdir("corpus")
    for name in "ab":
        with open(f"corpus/{name}.jsonl", "w") as file:
            file.writelines(json.dumps({"text": name * 1000}) + "\n" for _ in range(150))
    return lambda text: {"input_ids": [list(it.encode()) for it in text] if type(text) is list else list(text.encode())}


@example("streams.md", 0)
def test_a_stream_of_datasets_is_packed(run, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", "cache")
    model = nn.Linear(1, 1)
    model.forward = lambda input_ids, attention_mask, labels: SimpleNamespace(loss=attention_mask.sum())
    found = run(
        datasets=datasets, tokenizer=corpus(), model=model, optimizer=torch.optim.SGD(model.parameters()), total=3
    )
    assert (found.loader.position, found.loss) == (147, 300_000 - 128 * 2048)


@example("streams.md", 1)
def test_shards_are_packed(run):
    loader = run(glob=glob, itertools=itertools, json=json, tokenizer=corpus()).loader
    assert sum(batch["attention_mask"].sum() for batch in loader) == 300_000


@example("levels.md", 1)
def test_following(run):
    saved, seen = saved_run(), []
    followed = run(model=build()[0], evaluate=lambda _, step: seen.append(step))
    assert seen == [3]
    assert_same_weights(followed.model.state_dict(), saved.state_dict())


def on_a_node_of_its_own(rank, run, folder):
    os.chdir(folder)
    os.environ["WAYPOST_NODE"], printed = str(rank), []
    run(root="runs/a", state={"mine": waypost.PerRank(torch.ones(9))}, step=1, print=printed.append)
    return printed[-1]


@example("peers.md", 0)
def test_peer_memory(run, tmp_path):
    assert run_ranks(3, on_a_node_of_its_own, run, tmp_path) == [("memory", "peer")] * 3


def preempted(rank, run, folder):
    os.chdir(folder)
    with pytest.raises(SystemExit) as exit:
        run(**training() | {"total": 10_000, "train_one_step": lambda: signal.raise_signal(signal.SIGTERM)})
    return exit.value.code


@example("preemption.md", 0)
def test_preemption(run, tmp_path):
    assert run_ranks(0, preempted, run, tmp_path) == [75]
    assert waypost.open("runs/a").step > 0


def sharded_by_hand(rank, run, folder):
    whole = torch.arange(16.0).view(8, 2)
    layer = nn.ModuleDict({"down": nn.Linear(2, 2, bias=False), "gate_up": nn.Linear(2, 4, bias=False)})
    layer.down.weight.data = whole[:4].chunk(2)[rank].clone()
    layer.gate_up.weight.data = torch.cat(whole.chunk(4)[rank::2])
    run(layer=layer, hidden=4, width=2, rank=rank, world_size=2)
    waypost.save(folder, {"layer": layer})
    return whole


@example("resharding.md", 0)
def test_sharding_by_hand(run, tmp_path):
    whole, _ = run_ranks(2, sharded_by_hand, run, tmp_path / "run")
    assert_same_weights(waypost.load("run")["layer"], {"down.weight": whole[:4], "gate_up.weight": whole})


@example("s3.md", 0)
def test_an_endpoint_of_ones_own(run, s3_root, monkeypatch):
    places = {"s3://bucket/run": s3_root, "https://s3.example.com": os.environ["AWS_ENDPOINT_URL"]}
    places["waypost.Check"] = "ckpt = waypost.Check"
    with run_example(run.page, run.number, {"waypost": waypost, "state": {"n": 1}}, places)["ckpt"] as ckpt:
        ckpt.save(1)
    assert waypost.load(s3_root) == {"n": 1}


@example("format.md", 0)
def test_zarr_without_waypost(run):
    model = saved_run()
    waypost.convert("runs/a", "llama.zarr", to="zarr", dtype="bfloat16")
    assert run().rows.tolist() == model["embed"].weight[:8].bfloat16().tolist()


@example("recovery.md", 0)
def test_averaging_by_hand(run):
    ended = run()
    left, right = (ended.layers[donor.layer].weight for donor in ended.one.donors)
    torch.testing.assert_close(ended.layers[ended.one.layer].weight, 0.75 * left + 0.25 * right)


@example("reports.md", 0)
def test_a_record_for_a_logger(run):
    logged = {}
    with waypost.Checkpointer("runs/a", {"n": 1}) as ckpt:
        ckpt.save(1).wait()
        run(ckpt=ckpt, step=1, wandb=SimpleNamespace(log=lambda record, step: logged.update(record)))
    assert logged["checkpoint/saves"] == 1
