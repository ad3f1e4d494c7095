"""Tiny and published models of the real transformers, and the proof that it loads a folder."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from tests.reshard.cases import assert_same_bits, checkpoint_of

TOKENS = torch.tensor([[3, 60, 7, 1, 41, 29, 8, 13, 55]])
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
_SIZES = {"vocab_size": 61, "hidden_size": 24, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"intermediate_size": 40, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4}
_OWN_SIZES = {"gpt2": {"n_head": 2, "n_positions": 16}, "mixtral": _GROUPED | {"num_local_experts": 3}}


def tiny(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OWN_SIZES.get(kind, _GROUPED) | options)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def downloaded(name):
    wanted = ["config.json", "generation_config.json", "model.safetensors", *TOKENIZER_FILES]
    return Path(snapshot_download(name, allow_patterns=wanted))


def randomised(model):
    """Randomise the weights: fresh norms and biases are all alike, and would hide a swap."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4, generator=generator)
    return model.eval()


def loaded(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


@torch.no_grad()
def assert_loads_as(folder, model):
    other = loaded(folder)
    assert_same_bits(other.state_dict(), model.state_dict())
    assert is_tied(other) == is_tied(model)
    assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)


def named(model):
    return {f"model/{name}": tensor for name, tensor in model.state_dict().items()}


def copy_of(case, tmp_path):
    return shutil.copytree(checkpoint_of(case), tmp_path / case)


def json_in(file):
    return json.loads(file.read_text())


def edit_json(file, without=(), **changes):
    file.write_text(json.dumps({key: v for key, v in (json_in(file) | changes).items() if key not in without}))
