"""A small language model as layers, a job that trains it as a pipeline, and the same training in plain torch."""

import os
import signal
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tests.elastic.training import is_first, wait_until

WORDS, WIDTH, LENGTH = 23, 16, 6
SAMPLES, GLOBAL_BATCH, MICROBATCH = 300, 22, 4
LR = 1e-2


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)

    def forward(self, tokens):
        return self.table(tokens), tokens > 2, {"scale": 0.5, "cache": None}


class Block(nn.Module):
    def __init__(self, noisy=False, inner=24):
        super().__init__()
        self.norm = nn.BatchNorm1d(LENGTH) if noisy else nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.drop = nn.Dropout(0.2 * noisy)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, hidden, mask, options):
        change = self.down(self.drop(self.up(self.norm(hidden)).tanh()))
        return hidden + options["scale"] * change * mask[..., None], mask, options


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(WIDTH, WORDS)

    def forward(self, packed):
        return self.out(packed[0])


def seeded(seed, make):
    torch.manual_seed(seed)
    return make()


def make_optimizer(parameters):
    matrices, others = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], LR)


def data():
    tokens = torch.randint(WORDS, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(1))
    return tokens, (tokens * 3 + tokens.roll(1, 1) // 8) % WORDS


def held_out():
    inputs, targets = data()
    return [(inputs[start : start + 7], targets[start : start + 7]) for start in range(150, SAMPLES, 7)]


@dataclass(frozen=True)
class Setup:
    blocks: int = 8
    is_tied: bool = False
    # BatchNorm and dropout.
    is_noisy: bool = False
    # The loss is a sum over some of the tokens.
    is_counted: bool = False
    max_norm: float | None = 0.5

    def factories(self):
        makers = [Embed, *[partial(Block, self.is_noisy)] * self.blocks, Head]
        return [partial(seeded, number, make) for number, make in enumerate(makers)]

    @property
    def tied(self):
        return [("0.table.weight", f"{self.blocks + 1}.out.weight")] if self.is_tied else []

    def loss(self, logits, targets):
        if not self.is_counted:
            return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        kept = targets % 3 > 0
        return nn.functional.cross_entropy(logits[kept], targets[kept], reduction="sum"), kept.sum()


class Plain:
    """The whole model in one process."""

    def __init__(self, setup):
        self.setup, self.model = setup, nn.Sequential(*(make() for make in setup.factories()))
        if setup.is_tied:
            self.model[-1].out.weight = self.model[0].table.weight
        self.optimizer = make_optimizer(list(self.model.parameters()))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.8)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def scored(self, inputs, targets, order=None):
        """The sum of the losses, and their number."""
        value = self.model[0](inputs)
        for layer in order or range(1, len(self.model) - 1):
            value = self.model[layer](*value)
        loss = self.setup.loss(self.model[-1](value), targets)
        return loss if self.setup.is_counted else (loss * len(inputs), len(inputs))

    def backward(self, step, order_of=lambda microbatch: None):
        inputs, targets = data()
        samples = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH) % SAMPLES
        scores = [self.scored(inputs[at], targets[at], order_of(n)) for n, at in enumerate(samples.split(MICROBATCH))]
        loss = sum(total for total, _ in scores) / sum(count for _, count in scores)
        self.optimizer.zero_grad()
        loss.backward()
        return loss.item()

    def update(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.max_norm or 1e9)
        self.optimizer.step()
        self.scheduler.step()
        return norm.item()

    @torch.no_grad()
    def evaluate(self):
        scores = [self.scored(*batch) for batch in held_out()]
        return float(sum(total for total, _ in scores) / sum(count for _, count in scores))


def trainer(steps, setup=Setup(), disturb=lambda job, pipe, step, moment: None, **options):
    """`disturb` is called at "start", "forward", "backward", "committed" and "between"."""

    def train(job):
        (inputs, targets), factories = data(), setup.factories()
        pipe = job.pipeline(factories, loss=setup.loss, optimizer=make_optimizer, tied=setup.tied, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(pipe.optimizer, 3, 0.8)
        job.track(scheduler=scheduler)

        def midway(module, *_):
            if isinstance(module, Block) and torch.is_grad_enabled():
                disturb(job, pipe, step, "forward")

        nn.modules.module.register_module_forward_hook(midway)
        for step in job.steps(steps, samples=SAMPLES, global_batch=GLOBAL_BATCH, microbatch=MICROBATCH, shuffle=False):
            with step:
                disturb(job, pipe, step, "start")
                pipe.optimizer.zero_grad()
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                disturb(job, pipe, step, "backward")
                step.commit()
                disturb(job, pipe, step, "committed")
                if setup.max_norm:
                    pipe.clip_grad_norm_(setup.max_norm)
                pipe.optimizer.step()
                scheduler.step()
            if step.committed:
                disturb(job, pipe, step, "between")
        loss = pipe.evaluate(held_out())
        return {name: tensor.numpy() for name, tensor in pipe.state_dict().items()}, loss

    return train


def killing(folder, *faults, number=signal.SIGKILL):
    """Each fault is a step, a moment and the stages whose workers die together there, once."""

    def disturb(job, pipe, step, moment):
        for at, (when, where, stages) in enumerate(faults):
            is_due = (when, where) == (step.number, moment) and pipe.stage in stages
            if is_due and is_first(folder, f"{at} {pipe.stage}"):
                wait_until(lambda at=at, stages=stages: len(list(folder.glob(f"once {at} *"))) == len(stages))
                os.kill(os.getpid(), number)

    return disturb


def starting_together(folder, workers, train):
    """Otherwise a job may begin before it has heard of all."""

    def train_when_all_are_there(job):
        (folder / f"there {job.worker}").touch()
        wait_until(lambda: len(list(folder.glob("there *"))) >= workers)
        return train(job)

    return train_when_all_are_there


def without_replacements(cluster, workers):
    """Later workers stay pending."""
    launch = cluster.launch
    cluster.launch = lambda number, avoid: launch(number, avoid) if number < workers else None


def recording(folder, then=lambda *_: None):
    """Keeps what each worker has at the start of every try at a step, at its commit, and after it."""

    def disturb(job, pipe, step, moment):
        if moment in ("start", "committed", "between"):
            named = {f"{at}.{name}": p for at, layer in pipe.layers.items() for name, p in layer.named_parameters()}
            record = {
                "weights": {name: p.detach() for name, p in named.items()},
                "grads": {name: p.grad for name, p in named.items()},
                "slots": {name: pipe.optimizer.state.get(p, {}) for name, p in named.items()},
                "loss": pipe.loss,
                "norm": pipe.grad_norm,
                "lr": pipe.optimizer.param_groups[0]["lr"],
            }
            torch.save(record, folder / f"writing {job.worker}")
            (folder / f"writing {job.worker}").rename(
                folder / f"{moment} {step.number} {step._transport.generation} {job.rank}"
            )
        then(job, pipe, step, moment)

    return disturb


def records(folder, moment, step):
    """Of the last try at that step that got so far, by rank."""
    found = {tuple(map(int, path.name.split()[2:])): path for path in folder.glob(f"{moment} {step} *")}
    return [torch.load(path) for key, path in sorted(found.items()) if key[0] == max(found)[0]]


def recorded(folder, moment, step, what="weights"):
    return {name: value for record in records(folder, moment, step) for name, value in record[what].items()}


def of_layer(state, layer):
    return {name.partition(".")[2]: value for name, value in state.items() if name.startswith(f"{layer}.")}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
