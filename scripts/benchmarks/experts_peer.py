"""What `experts` runs in other processes: making its input, stacking and unstacking by hand, and comparing results."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_EXPERT = "{}.block_sparse_moe.experts.{}.{}.weight"


def make(folder: Path, layers: int, experts: int, hidden: int, inner: int) -> None:
    shapes = {"model.embed_tokens.weight": (128, hidden), "model.norm.weight": (hidden,)}
    shapes["lm_head.weight"] = 128, hidden
    for layer in (f"model.layers.{at}" for at in range(layers)):
        shapes |= {f"{layer}.self_attn.{one}_proj.weight": (hidden, hidden) for one in "qkvo"}
        shapes |= {f"{layer}.{one}_layernorm.weight": (hidden,) for one in ("input", "post_attention")}
        shapes[f"{layer}.block_sparse_moe.gate.weight"] = experts, hidden
        matrices = {"w1": (inner, hidden), "w2": (hidden, inner), "w3": (inner, hidden)}
        shapes |= {_EXPERT.format(layer, at, one): shape for at in range(experts) for one, shape in matrices.items()}
    folder.mkdir()
    torch.manual_seed(0)
    weights = {name: torch.rand(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 128,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))


def stack(source: Path, target: Path) -> None:
    weights = load_file(source)
    for router in [name for name in weights if name.endswith(".block_sparse_moe.gate.weight")]:
        layer = router.removesuffix(".block_sparse_moe.gate.weight")
        weights[f"{layer}.mlp.gate.weight"] = gate = weights.pop(router)
        w1, w2, w3 = (
            torch.stack([weights.pop(_EXPERT.format(layer, at, one)) for at in range(len(gate))])
            for one in ("w1", "w2", "w3")
        )
        weights[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat([w1, w3], 1)
        weights[f"{layer}.mlp.experts.down_proj"] = w2
    save_file(weights, target)


def unstack(source: Path, target: Path) -> None:
    weights = load_file(source)
    for router in [name for name in weights if name.endswith(".mlp.gate.weight")]:
        layer = router.removesuffix(".mlp.gate.weight")
        weights[f"{layer}.block_sparse_moe.gate.weight"] = weights.pop(router)
        w1, w3 = weights.pop(f"{layer}.mlp.experts.gate_up_proj").chunk(2, 1)
        for one, stacked in (("w1", w1), ("w2", weights.pop(f"{layer}.mlp.experts.down_proj")), ("w3", w3)):
            weights |= {_EXPERT.format(layer, at, one): matrix for at, matrix in enumerate(stacked)}
    save_file(weights, target)


def compare(expected: Path, found: Path) -> None:
    theirs = load_file(expected)
    saved = load_file(found / "model.safetensors" if found.is_dir() else found)
    ours = {name.removeprefix("model/"): tensor for name, tensor in saved.items()}
    if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in theirs):
        sys.exit(f"{found} differs from {expected}")


if __name__ == "__main__":
    command, path, *others = sys.argv[1:]
    if command == "make":
        make(Path(path), *map(int, others))
    else:
        {"stack": stack, "unstack": unstack, "compare": compare}[command](Path(path), Path(others[0]))
