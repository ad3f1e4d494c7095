"""One small training job under DeepSpeed, FSDP1, FSDP2 or plain torch, with its state as each library gathers it."""

import copy

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict

import waypost
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config

VOCABULARY, WIDTH, GLOBAL_BATCH = 131, 11, 12
SAVED_STEP, LAST_STEP = 2, 4
MOMENTS = ("exp_avg", "exp_avg_sq")


class Model(nn.Module):
    """With a tie, a frozen layer, buffers that training changes, and sizes that no number of ranks divides."""

    def __init__(self, seed, frozen=True):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(not frozen)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.layers = nn.Sequential(nn.Linear(WIDTH, 401), nn.Tanh(), nn.Linear(401, WIDTH), nn.LayerNorm(WIDTH))
        self.out = nn.Linear(WIDTH, VOCABULARY)
        self.out.weight = self.tokens.weight
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("seen", torch.tensor(seed))

    def forward(self, tokens):
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        self.seen += self.training * len(tokens) * ranks
        hidden = self.mix(self.frozen(self.tokens(tokens)).mT).mT
        logits = self.out(self.layers(hidden + self.shift.to(hidden.dtype)))
        return nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), tokens[:, 1:].flatten())


def tokens_of(step):
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    return torch.randint(VOCABULARY, (GLOBAL_BATCH, 6), generator=torch.Generator().manual_seed(step))[rank::ranks]


def adamw(model, groups=True):
    named = list(model.named_parameters())
    biases, others = ([p for name, p in named if name.endswith("bias") == is_bias] for is_bias in (True, False))
    listed = [{"params": biases, "weight_decay": 0.0}, {"params": others}] if groups else model.parameters()
    return torch.optim.AdamW(listed, lr=0.01, eps=1e-4)


def step_rates(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


class Job:
    def train(self, first, last):
        for step in range(first, last):
            self.step(step)
        return self

    def save(self, root, step=SAVED_STEP):
        """The program trains on while the checkpoint is being copied."""
        with waypost.Checkpointer(root, self.state, memory=False) as ckpt:
            handle = ckpt.save(step)
            self.train(step, step + 1)
        return handle.blocked_by

    def restore(self, root, **options):
        """After a forward pass, which leaves gathered copies of the weights behind."""
        self.evaluate()
        with waypost.Checkpointer(root, self.state, memory=False) as ckpt:
            self.report = ckpt.restore(**options)
        return self

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            loss = self.model(tokens_of(99))
        self.model.train()
        return loss.item()


class Torch(Job):
    """`how` is "plain", "fsdp2", or the options of FSDP1."""

    def __init__(self, seed, how="plain", *, groups=True, frozen=True):
        self.model = Model(seed, frozen)
        if how == "fsdp2":
            mesh = distributed.device_mesh.init_device_mesh("cpu", (distributed.get_world_size(),))
            for module in (self.model.layers, self.model):
                fsdp.fully_shard(module, mesh=mesh)
        elif how != "plain":
            policy = fsdp.wrap.CustomPolicy({self.model.frozen, self.model.layers}.__contains__)
            self.model = fsdp.FullyShardedDataParallel(
                self.model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **how
            )
        self.how, self.optimizer = how, adamw(self.model, groups)
        self.scheduler = step_rates(self.optimizer)
        self.state = {"optimizer": self.optimizer, "model": self.model, "scheduler": self.scheduler}

    def step(self, step):
        self.model(tokens_of(step)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def gathered(self):
        options = StateDictOptions(full_state_dict=True)
        found = {f"model/{key}": value for key, value in get_model_state_dict(self.model, options=options).items()}
        for name, slots in get_optimizer_state_dict(self.model, self.optimizer, options=options)["state"].items():
            found |= {f"optimizer/{name}/{slot}": slots[slot] for slot in MOMENTS if slots}
        found["steps"] = {int(slots["step"]) for slots in self.optimizer.state.values()}
        found["rates"] = self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch
        return copy.deepcopy(found)


class Zero(Job):
    def __init__(self, seed, stage, dtype="fp32", *, optimizer=adamw, accumulation=1, **config):
        self.deepspeed, model = set_up_deepspeed(), Model(seed)
        batches = {"train_batch_size": GLOBAL_BATCH, "gradient_accumulation_steps": accumulation}
        self.model = self.engine = self.deepspeed.initialize(
            model=model,
            optimizer=lambda _: optimizer(model),
            model_parameters=model.parameters(),
            lr_scheduler=None if "scheduler" in config else step_rates,
            config=zero_config(stage, dtype, **batches, gradient_clipping=0, **config),
        )[0]
        self.state = {"model": self.engine, "optimizer": self.engine.optimizer}
        if "scheduler" not in config:
            self.state["scheduler"] = self.engine.lr_scheduler

    def step(self, step):
        for tokens in tokens_of(step).chunk(self.engine.gradient_accumulation_steps()):
            self.engine.backward(self.engine(tokens))
            self.engine.step()

    def gathered(self):
        engine, getters = self.engine, self.deepspeed.utils
        # By themselves the getters find only the first group's moments.
        getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
        with self.deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
            found = {f"model/{name}": tensor.clone() for name, tensor in engine.module.state_dict().items()}
        inner = engine.basic_optimizer
        stepped = iter(parameter for group in inner.param_groups for parameter in group["params"])
        for name, parameter in engine.module.named_parameters() if engine.zero_optimization() else ():
            if parameter.requires_grad:
                found[f"optimizer/{name}/master"] = getters.safe_get_full_fp32_param(parameter)
                for slot in MOMENTS if isinstance(inner, torch.optim.AdamW) and inner.state else ():
                    found[f"optimizer/{name}/{slot}"] = getters.safe_get_full_optimizer_state(parameter, slot)
        for number, tensor in enumerate(() if engine.zero_optimization() else stepped):
            found |= {f"{number}/{slot}": value for slot, value in inner.state.get(tensor, {}).items()}
        found["steps"] = {int(slots["step"]) for slots in inner.state.values() if "step" in slots}
        scheduler = engine.lr_scheduler
        found["rates"] = inner.param_groups[0]["lr"], getattr(scheduler, "last_epoch", None)
        found["counters"] = engine.global_steps, engine.global_samples, engine.skipped_steps
        if engine.fp16_enabled():
            found["scale"] = getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
            found["scale"] = vars(found["scale"])
        return {
            name: value.detach().clone() if torch.is_tensor(value) else copy.copy(value)
            for name, value in found.items()
        }


def stop_and_resume(make, root):
    """The states of a job that is never stopped, at the saved step and at the end, and of one that is resumed."""
    job = make(1).train(0, SAVED_STEP)
    found = {"saved": job.gathered(), "loss": job.evaluate()}
    found["truth"] = job.train(SAVED_STEP, LAST_STEP).gathered()
    found["blocked_by"] = make(1).train(0, SAVED_STEP).save(root)
    job = make(2).restore(root)
    found["restored_loss"] = job.evaluate()
    found["resumed"] = job.train(SAVED_STEP, LAST_STEP).gathered()
    found["rolled_back"] = job.restore(root).train(SAVED_STEP, LAST_STEP).gathered()
    return found


def restore_and_finish(job, root, **options):
    restored = job.restore(root, **options).gathered()
    return {"restored": restored, "resumed": job.train(SAVED_STEP, LAST_STEP).gathered()}


def assert_same(found, expected, names=None, tolerance=0.0):
    if names is None:
        assert found.keys() == expected.keys()
    for name in names or expected:
        if torch.is_tensor(expected[name]):
            describe = lambda text, name=name: f"{name}: {text}"  # noqa: E731
            torch.testing.assert_close(found[name], expected[name], rtol=tolerance, atol=tolerance, msg=describe)
        else:
            assert found[name] == expected[name], name


def assert_resumes_exactly(found):
    assert found["blocked_by"] is None
    assert found["restored_loss"] == found["loss"]
    assert_same(found["resumed"], found["truth"])
    assert_same(found["rolled_back"], found["truth"])


def assert_goes_on(found, source):
    """At another layout the restored state is exact, and the sums of the later steps have another order."""
    common = found["restored"].keys() & source["saved"].keys()
    assert {"model/mix.weight", "optimizer/mix.weight/exp_avg", "steps", "rates"} <= common
    assert_same(found["restored"], source["saved"], common)
    assert_same(found["resumed"], source["truth"], common, tolerance=1e-4)
