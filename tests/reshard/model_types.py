"""A tiny model of any type of transformers, and its way through waypost in both directions."""

import copy
import re
import shutil
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import waypost
from tests.reshard.cases import assert_same_bits

_TINY, _LARGEST = 25_000_000, 400_000_000
_OFFLINE = {"use_kernels": False}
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
    r"qk_head_dim": 32,
    r"(\w+_)?head_dim|d_kv|d_head": 16,
}


# What a type's defaults leave open, or what no rule would shrink rightly. These keys are not shrunk further.
_MAMBA = {"mamba_n_heads": 12, "mamba_d_head": 16, "mamba_expand": 2, "mamba_d_ssm": 192}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_BY_LAYER_TYPE = {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}
_OPTIONS = {
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass": {"text_config": _BY_LAYER_TYPE},
    "cohere_compass_text": _BY_LAYER_TYPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2}},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _ROPE, "moe_intermediate_size": [24, 8]}},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "spatial_target_layers": [1], "downsample_rate": "1/2"},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "num_dense_layers": 1},
    "mamba2": {"hidden_size": 96, "num_heads": 12, "head_dim": 16, "n_groups": 2},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "timm_backbone": {"backbone": "resnet18"},
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid"), _MAMBA | {"hidden_size": 96}),
    **{key: {"prediction_length": 5} for key in ("autoformer", "informer", "time_series_transformer")},
}


def class_of(kind):
    """The Auto classes take some types to another type's class as well. The type's own comes first."""
    listed = [mapping[kind] for mapping in _MAPPINGS if kind in mapping]
    names = [name for one in listed for name in ([one] if isinstance(one, str) else one)]
    classes = [getattr(transformers, name) for name in names]
    return next((one for one in classes if one.config_class is CONFIG_MAPPING[kind]), classes[0])


class _Way(NamedTuple):
    """One way of shrinking a config. No single one suits every type."""

    sizes: dict
    depth: int
    # Divides the other large numbers.
    divisor: int
    # Also give sizes to the keys whose default is None.
    fills: bool = False
    # Matches the keys that stay as they are.
    kept: str = "id2label|label2id"

    def shrunk(self, config):
        depths = {value for key, value in config.items() if re.fullmatch(_DEPTH, str(key)) and type(value) is int}
        return {key: self._value(str(key), value, depths) for key, value in config.items()}

    def _value(self, key, value, depths):
        if re.fullmatch(self.kept, key) or key.endswith("_ids"):
            return value
        if isinstance(value, dict):
            by_layer = key == "per_layer_config"
            return self.shrunk({name: it for name, it in value.items() if not by_layer or int(name) < self.depth})
        if isinstance(value, list | tuple):
            if len(value) in depths and len(value) > self.depth:
                return list(value[: self.depth])
            return [min(it, 2) if key == "depths" else self._value("", it, depths) for it in value]
        size = next((size for pattern, size in self.sizes.items() if re.fullmatch(pattern, key)), None)
        if type(value) is not int:
            return size if value is None and self.fills else value
        if key.endswith(("_token_id", "_token_index")):
            return min(value, 130)
        if re.fullmatch(_DEPTH, key):
            return min(value, self.depth)
        if size and value > 0:
            return size
        is_large = value >= 256 and value % self.divisor == 0 and not re.search("image|rate|patch|chunk", key)
        return value // self.divisor if is_large else value


_WAYS = [_Way(_COUNTS | _WIDTHS, depth, divisor) for depth in (2, 4, 99) for divisor in (1, 8)]
_WAYS += [_Way(_COUNTS | _WIDTHS | {"n_shared_experts": 1}, 2, 8, fills=True)]
_WAYS += [_Way(sizes, depth, divisor) for sizes in (_COUNTS, {}) for divisor in (16, 4, 1) for depth in (2, 99)]
_PARTS = "id2label|label2id|(backbone|codec|audio_tokenizer|acoustic_tokenizer|vision)(_encoder)?_config"
_WAYS += [way._replace(kept=_PARTS) for way in _WAYS]


def tiny_models(kind):
    """The models that the ways of shrinking give: first those that are tiny, and then the smallest of the others."""
    options = _OPTIONS.get(kind, {})
    model_class, defaults = class_of(kind), CONFIG_MAPPING[kind](**copy.deepcopy(options))
    given = [key for key in (*options, *options.get("text_config", ())) if not key.endswith("_config")]
    larger, failures = [], []
    for way in _WAYS:
        try:
            config = type(defaults).from_dict(
                way._replace(kept="|".join([way.kept, *given])).shrunk(defaults.to_dict())
            )
            with torch.device("meta"):
                elements = sum(tensor.numel() for tensor in model_class(copy.deepcopy(config)).state_dict().values())
            model = model_class(config) if elements <= _TINY else larger.append((elements, config))
        except Exception as error:
            failures.append(error)
            continue
        if model is not None:
            yield randomised(model)
    if larger and (smallest := min(larger, key=lambda pair: pair[0]))[0] <= _LARGEST:
        yield randomised(model_class(smallest[1]))
    raise ValueError("it stays too large") if larger else failures[-1]


def tiny_model(kind):
    return next(tiny_models(kind))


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
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())[:6]
    assert_same_bits(found, expected)


def published(kind, folder):
    """A tiny model, once `save_pretrained` has written it. Raises if transformers cannot save it and load it again."""
    with warnings.catch_warnings(action="ignore"):
        for model in tiny_models(kind):
            shutil.rmtree(folder / "published", ignore_errors=True)
            with suppress(RuntimeError):  # The sizes do not suit transformers' own conversion.
                model.save_pretrained(folder / "published")
                if kind == "qwen2_5_omni":  # Its publishers add this file, without which it does not load.
                    torch.save({}, folder / "published/spk_dict.pt")
                if kind in ("qwen2_5_omni", "jev"):  # Their from_pretrained cannot give its findings.
                    return model
                _, found = type(model).from_pretrained(folder / "published", output_loading_info=True, **_OFFLINE)
                if not any(found.values()):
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
    # A run under transformers 4 has the stored names.
    for weights in (state, stored := stored_in(folder / "published")):
        torch.save({"model": weights}, folder / "run.pt")
        waypost.convert(folder / "run.pt", folder / "out", to="hf", config=config, overwrite=True)
        assert_equal(stored_in(folder / "out"), stored)

    floats = [name for name, tensor in saved.items() if tensor.is_floating_point()]
    for dtype in ("bfloat16", "float16"):
        narrow = type(model).from_pretrained(folder / "published", dtype=dtype, **_OFFLINE).state_dict()
        report = waypost.convert(folder / "published", folder / "cast", to="sharded", dtype=dtype, dry_run=True)
        found = {one.name.removeprefix("model/"): one.dtype for one in report.tensors}
        wrong = [name for name in floats if f"torch.{found[name]}" != str(narrow[name].dtype)]
        assert not wrong, [(name, dtype, found[name], narrow[name].dtype) for name in wrong[:3]]
