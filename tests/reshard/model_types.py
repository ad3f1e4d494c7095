"""A tiny model of any type of transformers, and its way through waypost in both directions."""

import copy
import re
import shutil
import warnings

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import waypost
from tests.reshard.cases import assert_same_bits

MOST_ELEMENTS = 25_000_000
# A head comes first where there is one, since heads are what is tied and what adds a prefix.
_TASKS = [
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    *("OBJECT_DETECTION", "IMAGE_CLASSIFICATION", "CTC"),
]
_NAMES = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
_NAMES += sorted(name for name in vars(modeling_auto) if re.fullmatch("MODEL_FOR_.*_MAPPING_NAMES", name))
_MAPPINGS = [getattr(modeling_auto, name, {}) for name in (*_NAMES, "MODEL_MAPPING_NAMES")]
TYPES = sorted({kind for mapping in _MAPPINGS for kind in mapping})

_DEPTH = r"(num_|n_)?(\w+_)?(hidden_)?layers?|(\w+_)?depth|n(um)?_blocks|num_layers_\w+"
# No two of these sizes are equal, so a transposed or swapped tensor has another shape.
_COUNTS = {
    r"\w*vocab\w*_size|vocab_size_\w+|n_words|entity_vocab_size": 131,
    r"(num_|n_)(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_(\w+_)?position(s|_embeddings)|n_positions": 72,
}
_WIDTHS = {
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|embed_dim|dim|emb_dim": 96,
    r"\w*(moe|expert)_\w*intermediate_size|\w*(moe|expert)_ffn_\w+": 24,
    r"\w*intermediate_(size|dim)\w*|\w*ffn_(dim|hidden_size)|d_ff|d_inner|mlp_dim|dim_feedforward": 56,
    r"(num_|n_)(\w+_)?(key_value|kv)_heads": 2,
    r"(num_|n_)(\w+_)?heads?|\w+_(attention_)?heads": 6,
    r"q_lora_rank": 40,
    r"kv_lora_rank": 20,
    r"(\w+_)?head_dim|d_kv|d_head": 16,
}


def class_of(kind):
    names = next(mapping[kind] for mapping in _MAPPINGS if kind in mapping)
    return getattr(transformers, names if isinstance(names, str) else names[0])


def _shrunk(config, sizes, depth, divisor):
    """The config's dict with these sizes, with at most `depth` layers, and with other large numbers divided."""
    depths = {value for key, value in config.items() if re.fullmatch(_DEPTH, key) and type(value) is int}

    def shrunk(key, value):
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            return _shrunk(value, sizes, depth, divisor)
        if isinstance(value, list | tuple):
            if key.endswith(("_id", "_ids")):
                return value
            if len(value) in depths and len(value) > depth:
                return list(value[:depth])
            return [min(it, 2) if key == "depths" else shrunk("", it) for it in value]
        if type(value) is not int:
            return value
        if key.endswith(("_token_id", "_token_index")):
            return min(value, 130)
        if re.fullmatch(_DEPTH, key):
            return min(value, depth)
        if value > 0 and (size := next((n for pattern, n in sizes.items() if re.fullmatch(pattern, key)), 0)):
            return size
        is_large = value >= 256 and value % divisor == 0 and not re.search("image|rate|patch", key)
        return value // divisor if is_large else value

    return {key: shrunk(str(key), value) for key, value in config.items()}


def tiny_model(kind):
    """Raises if transformers cannot build the type from its defaults, or no way of shrinking them works."""
    model_class, defaults = class_of(kind), CONFIG_MAPPING[kind]()
    ways = [(_COUNTS | _WIDTHS, depth, divisor) for depth in (2, 4, 99) for divisor in (1, 8)]
    ways += [(sizes, depth, divisor) for sizes in (_COUNTS, {}) for divisor in (16, 4, 1) for depth in (2, 99)]
    failure = None
    for way in ways:
        try:
            config = type(defaults).from_dict(_shrunk(defaults.to_dict(), *way))
            with torch.device("meta"):
                elements = sum(tensor.numel() for tensor in model_class(copy.deepcopy(config)).state_dict().values())
            if elements <= MOST_ELEMENTS:
                return randomised(model_class(config))
        except Exception as error:
            failure = failure or error
    raise failure or ValueError("it stays too large")


@torch.no_grad()
def randomised(model):
    """Fresh norms, biases and buffers are all alike, and would hide a swap."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in (model._keys_to_ignore_on_save or ()):
            tensor.uniform_(-1, 1)
    return model.eval()


def stored_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert_same_bits(found, expected)


def published(kind, folder):
    """The tiny model, once `save_pretrained` has written it. Raises if transformers cannot do either."""
    with warnings.catch_warnings(action="ignore"):
        (model := tiny_model(kind)).save_pretrained(folder / "published")
    return model


def check_both_ways(model, folder):
    """Raises a WaypostError for a refusal, and AssertionError for a wrong result."""
    state = model.state_dict()
    fresh = randomised(copy.deepcopy(model))
    waypost.load(folder / "published", into={"model": fresh})
    assert_equal(fresh.state_dict(), state)

    saved = {name: tensor for name, tensor in state.items() if name not in (model._keys_to_ignore_on_save or ())}
    assert_equal(waypost.load(folder / "published")["model"], saved)

    # Only the config is given, so that the published weights cannot show the way.
    config = shutil.copy(folder / "published/config.json", folder / "config.json")
    torch.save({"model": state}, folder / "run.pt")
    waypost.convert(folder / "run.pt", folder / "out", to="hf", config=config)
    assert_equal(stored_in(folder / "out"), stored_in(folder / "published"))

    for dtype in ("bfloat16", "float16"):
        narrow = type(model).from_pretrained(folder / "published", dtype=dtype, use_kernels=False).state_dict()
        report = waypost.convert(folder / "published", folder / "cast", to="sharded", dtype=dtype, dry_run=True)
        found = {one.name.removeprefix("model/"): one.dtype for one in report.tensors}
        assert found == {name: str(narrow[name].dtype).removeprefix("torch.") for name in saved}
