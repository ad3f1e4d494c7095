"""The tiny models that the real TorchTitan is run with, and how a conversion of one is judged."""

import torch
from torch.nn import functional

import waypost
from tests.reshard.hf_cases import TOKENS, is_tied, loaded

RELEASES = ("0.2.2", "0.3.0", "0.4.0", "0.5.0")
VOCABULARY, WIDTH, LAYERS, HEADS, GROUPS, EXPERTS, TOP_K, THETA = 61, 24, 2, 6, 2, 4, 2, 500.0
HIDDEN, EXPERT_HIDDEN, QWEN_HEAD_WIDTH = 32, 16, 8
# A large epsilon keeps AdamW from magnifying the rounding errors of gradients that are nearly zero.
ADAMW = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
STEP, TOTAL_STEPS = 2, 10
# Those of which tests/fixtures/torchtitan has a checkpoint.
COMMITTED = {
    "0.2.2": ["llama", "qwen3-tied", "moe"],
    "0.3.0": ["llama", "qwen3-tied-swiglu", "moe", "moe-balanced-swiglu"],
    "0.4.0": ["llama-tied", "moe"],
    "0.5.0": ["llama", "qwen3-tied-ema", "moe"],
}

_QWEN = {"rope_theta": THETA, "norm_eps": 1e-6}
_SETTINGS = {
    "llama": {"n_heads": HEADS, "rope_theta": THETA, "norm_eps": 1e-5, "scaling_factor": 8},
    "qwen3": _QWEN,
    "moe": _QWEN | {"top_k": TOP_K, "route_norm": True},
}


def models_of(release):
    """Each name is a family and then its variations."""
    models = ["llama", "qwen3", "qwen3-tied", "moe"]
    if release == "0.3.0":
        return [*models, "llama-tied", "qwen3-unfused", "qwen3-tied-swiglu", "moe-balanced-swiglu"]
    return models if release == "0.2.2" else [*models, "llama-tied", "moe-tied", "qwen3-tied-ema"]


def options_for(model):
    """What a user has to say about the model, which is only what its tensors cannot show."""
    family = model.split("-")[0]
    return {"spec": "torchtitan-llama" if family == "llama" else "torchtitan-qwen3", "settings": _SETTINGS[family]}


def train(optimizer, logits):
    optimizer.zero_grad()
    functional.cross_entropy(logits[0], TOKENS[0].roll(-1)).backward()
    optimizer.step()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_carries_on(source, name, logits, folder):
    """transformers computes TorchTitan's `logits` from its checkpoint, and again after both have taken a step."""
    waypost.convert(source, folder / "hf", to="hf", **options_for(name))
    report = waypost.convert(source, folder / "sharded", to="sharded", **options_for(name))
    model = loaded(folder / "hf")
    assert_close(model(TOKENS).logits, logits[name])
    assert is_tied(model) == ("tied" in name)
    assert report.step == STEP

    waypost.load(
        folder / "sharded", into={"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    )
    train(optimizer, model(TOKENS).logits)
    assert_close(model(TOKENS).logits, logits[f"{name}/next"])
