"""A `waypost.DataLoader` of a stream under each adapter, stopped and resumed on other numbers of ranks."""

import contextlib
import itertools
import os

import lightning as L
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy

import waypost
from tests.data.streaming import flat, numbers, take
from tests.elastic.forked import ForkedCluster
from tests.integrations.lightning_fits import QUIET, Launched, Strike, crash, fit
from tests.integrations.resizing import Stop
from tests.integrations.tiny_models import VOCABULARY, llama
from tests.ranks import run_ranks
from waypost import elastic
from waypost.integrations.accelerate import Checkpointer
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.integrations.transformers import Trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]

# An epoch has 5 batches, of which the last has one sample.
SIZES, STEPS = (9, 0, 3, 5), 12


def loader(**options):
    return waypost.DataLoader(numbers(SIZES), global_batch=4, lanes=2, shuffle_buffer=6, **options)


def under_accelerate(rank, root, stop):
    accelerator, seen = Accelerator(cpu=True), []
    _, data = accelerator.prepare(torch.nn.Linear(1, 1), loader())
    with Checkpointer(root, accelerator, data, memory=False) as ckpt:
        for _, batch in zip(range(ckpt.restore().step, stop), ckpt.loader.endless(), strict=False):
            seen.append((batch.tolist(), data.epoch, data.current_global_batch))
        ckpt.save(stop)
    return seen


def under_lightning(rank, root, stop):
    seen, data = [], loader()

    class Model(L.LightningModule):
        def training_step(self, batch):
            seen.append((batch.tolist(), self.current_epoch, data.current_global_batch))
            assert self.trainer.is_last_batch == (data.current_global_batch == 1)
            return self.net(batch[:, None].float()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    model, ranks = Model(), dist.get_world_size() if dist.is_initialized() else 1
    model.net = torch.nn.Linear(1, 1)
    options = {"devices": ranks, "strategy": DDPStrategy(), "plugins": Launched()} if ranks > 1 else {}
    checkpoint = WaypostCheckpoint(root, resume=os.path.exists(f"{root}-begun") or None)
    L.Trainer(max_steps=stop, callbacks=[checkpoint], **QUIET, **options).fit(model, data)
    open(f"{root}-begun", "w").close()
    return seen


def control():
    data = loader()
    return [(it.tolist(), data.epoch, data.current_global_batch) for it in itertools.islice(data.endless(), STEPS)]


@pytest.mark.parametrize("train", [under_accelerate, under_lightning])
def test_each_step_has_the_plain_loops_batch(tmp_path, train):
    steps = []
    for ranks, stop in [(2, 2), (1, 5), (2, STEPS)]:
        for shares in zip(*run_ranks(ranks, train, str(tmp_path / "run"), stop), strict=True):
            steps.append((flat(share[0] for share in shares), *shares[0][1:]))
    assert steps == control()


@pytest.mark.parametrize("step", [3, 5, 6])
def test_lightning_goes_on_from_a_save_amid_or_at_the_end_of_an_epoch(tmp_path, step):
    def rows():
        stream = waypost.Shards(numbers(SIZES).shards, lambda it: [[torch.full((4,), x / 9)] for x in range(it[1])])
        return waypost.DataLoader(stream, global_batch=4, lanes=2)

    truth = fit(None, rows())
    with pytest.raises(InterruptedError):
        fit(WaypostCheckpoint(tmp_path, every_n_steps=step), rows(), [Strike(step + 1, crash)])
    resumed = fit(WaypostCheckpoint(tmp_path), rows())
    assert len(resumed.seen) == len(truth.seen) - step == 15 - step
    torch.testing.assert_close(resumed.state_dict(), truth.state_dict(), rtol=0, atol=0)


def documents(shard):
    number, size = shard
    rows = [[(7 * number + 3 * document + at) % VOCABULARY for at in range(8)] for document in range(size)]
    # A row's first label is never predicted, but older releases of transformers count it in the mean.
    return [{"input_ids": row, "labels": [-100, *row[1:]]} for row in rows]


def packed(**options):
    return waypost.DataLoader(
        waypost.Shards(list(enumerate(SIZES)), documents), global_batch=4, lanes=2, pack=8, **options
    )


def under_the_trainer(rank, root, stop, accumulation, data=packed):
    class Stopping(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == stop:
                trainer.checkpointer.wait()
                raise Stop

    args = transformers.TrainingArguments(
        root,
        max_steps=7,
        gradient_accumulation_steps=accumulation,
        save_steps=1,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        **({"ddp_backend": "gloo"} if dist.is_initialized() else {}),
    )
    trainer = Trainer(llama(), args, train_dataset=data(), callbacks=[Stopping()], checkpoint_options={"memory": False})
    # transformers 5.3 has Accelerate divide the loss by the accumulation a second time.
    args.learning_rate *= trainer.accelerator.gradient_accumulation_steps
    with contextlib.suppress(Stop):
        trainer.train()
    return {name: weight.tolist() for name, weight in trainer.model.state_dict().items()}


def trained_plainly(accumulation):
    model, data = llama(), packed()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    epochs = (take(data, 5) for _ in itertools.count())
    steps = (epoch[at : at + accumulation] for epoch in epochs for at in range(0, 5, accumulation))
    for batches in itertools.islice(steps, 7):
        model(**{key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def assert_same_weights(weights, truth):
    torch.testing.assert_close({name: torch.tensor(weight) for name, weight in weights.items()}, dict(truth))


@pytest.mark.parametrize(
    ("accumulation", "lives"), [(1, [(1, 2), (2, 5), (1, None)]), (2, [(2, 3), (1, 4), (1, None)])]
)
def test_the_trainer_reaches_the_plain_loops_weights(tmp_path, accumulation, lives):
    for ranks, stop in lives:
        weights, *_ = run_ranks(ranks, under_the_trainer, str(tmp_path), stop, accumulation)
    assert_same_weights(weights, trained_plainly(accumulation))


def test_the_trainer_keeps_its_steps_in_an_elastic_job(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", os.fspath(tmp_path / "home"))
    ForkedCluster(monkeypatch)
    root = str(tmp_path / "run")
    run_ranks(1, under_the_trainer, root, 2, 2)
    done = elastic.run(
        lambda job: under_the_trainer(0, root, None, 2), mode="restart", workers=2, checkpoint=f"{root}/waypost"
    )
    assert_same_weights(done.value, trained_plainly(2))


def test_the_trainer_refuses_what_it_could_not_resume(tmp_path):
    under_the_trainer(0, str(tmp_path), 1, 1)
    with pytest.raises(waypost.MismatchError, match="seed was 0 and is now 1"):
        under_the_trainer(0, str(tmp_path), 2, 1, lambda: packed(seed=1))
    with pytest.raises(waypost.UsageError, match="over 2 rank"):
        under_the_trainer(0, str(tmp_path), 2, 1, lambda: packed(rank=0, world_size=2))
    with pytest.raises(waypost.UsageError, match="only for a stream"):
        under_the_trainer(0, str(tmp_path), 2, 1, lambda: waypost.DataLoader([1], global_batch=1))


def test_the_trainer_refuses_a_stock_checkpoint(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), max_steps=1, save_steps=1, use_cpu=True, disable_tqdm=True)
    transformers.Trainer(llama(), args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
    with pytest.raises(waypost.MismatchError, match="has no position in a waypost"):
        under_the_trainer(0, str(tmp_path), 2, 1)
