"""Tiny Hugging Face models to take to Megatron, and what the Megatron tests share."""

import filecmp
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file

import waypost
from tests.reshard.cases import FOREIGN, assert_same_bits
from tests.reshard.hf_cases import TOKENIZER_FILES

MORE = FOREIGN.parent / "more_foreign"
TOKENS = torch.tensor([[3, 52, 17, 0, 41, 8, 29, 36], [50, 1, 1, 22, 9, 47, 13, 5]])

# What the args of the fixtures in `FOREIGN` leave out: megatron-core made them with its defaults.
UNRECORDED = {"rope_base": 10000, "epsilon": 1e-5, "standard": True}

_SIZES = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 0.01,
    "rope_theta": 50.0,
}
_LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_GPT2 = {"vocab_size": 53, "n_embd": 16, "n_layer": 4, "n_head": 4, "n_positions": 8, "layer_norm_epsilon": 0.01}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
_QWEN3_MOE = _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_DEEPSEEK = {key: value for key, value in _SIZES.items() if key != "head_dim"} | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 28,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 4,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
# As DeepSeek-V3 is published, but for a context that lets eight tokens show the scaling.
YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 64}
_PLAIN_QUERIES = {"q_lora_rank": None, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 2}
_SHORT_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4.0}
MODELS = {
    "llama": ("llama", _SIZES),
    "llama_biased": ("llama", _SIZES | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama_linear": ("llama", _SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", _SIZES | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    "mistral": ("mistral", _SIZES | {"sliding_window": 3}),
    "qwen2": ("qwen2", _SIZES | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _SIZES),
    "mixtral": ("mixtral", _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe_dense_layers": ("qwen3_moe", _QWEN3_MOE | {"decoder_sparse_step": 2, "tie_word_embeddings": True}),
    "deepseek": ("deepseek_v3", _DEEPSEEK | {"rope_scaling": YARN, "max_position_embeddings": 2560}),
    "deepseek_plain_queries": ("deepseek_v3", _DEEPSEEK | _PLAIN_QUERIES),
    "deepseek_halves": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_interleave": False, "rope_scaling": _SHORT_YARN, "max_position_embeddings": 128},
    ),
    "gpt2": ("gpt2", _GPT2),
    "gpt2_exact_gelu": ("gpt2", _GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False}),
}


def save_tiny(name, folder):
    """A model whose norms and biases are random too, so that a swap of any two shows."""
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(options)))
    model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    biases = [(key, buffer) for key, buffer in model.named_buffers() if key.endswith("correction_bias")]
    for key, parameter in [*model.named_parameters(), *biases]:
        is_gain = parameter.dim() == 1 and key.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3 + is_gain
    model.save_pretrained(folder)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))
    return folder


def logits_of(folder, tokens=TOKENS):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(tokens).logits


def megatron_logits(case):
    """The logits that megatron-core computed for `TOKENS`, without the vocabulary's padding."""
    return load_file(MORE / "megatron_logits.safetensors")[case][..., :53]


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def assert_comes_back_from_six_ranks(source, folder, tokenizer_files=TOKENIZER_FILES):
    """Convert there and back by way of TP 3 x PP 2, which is left in `folder / "megatron"`."""
    waypost.convert(source, folder / "megatron", to="megatron", to_settings={"tp": 3, "pp": 2})
    assert len(rank_files(folder / "megatron")) == 6
    waypost.convert(folder / "megatron", back := folder / "back", to="hf")
    found, stored = load_file(back / "model.safetensors"), load_file(source / "model.safetensors")
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(".attn.bias")}  # GPT-2's masks
    assert found.keys() == weights.keys()
    assert_same_bits(found, weights)
    for name in ("config.json", *tokenizer_files):
        assert filecmp.cmp(source / name, back / name, shallow=False), name


def rank_files(root):
    return sorted(root.glob("*/mp_rank_*/model_optim_rng.pt"))


def loaded(file):
    return torch.load(file, weights_only=False)


def edited(source, folder, edit):
    """A copy of a per-rank checkpoint, with `edit(state, the rank's folder name)` done to each file."""
    shutil.copytree(source, folder)
    for file in rank_files(folder):
        edit(state := loaded(file), file.parent.name)
        torch.save(state, file)
    return folder


def with_args(source, folder, **args):
    return edited(source, folder, lambda state, _: vars(state["args"]).update(args))
