"""Which weight each of an adapter's tensors updates, and how, from only the settings and the shapes."""

import re
from collections.abc import Mapping
from itertools import permutations
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, some_of
from waypost.reshard.formats.peft.merging import refuse_merge
from waypost.reshard.formats.peft.settings import (
    LORA_KEY,
    Settings,
    is_named,
    is_of_an_adapter,
    plain_name,
    scaling_of,
)
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.pretrained import LoraRecord, MergeRecord, TokensRecord
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape

_TOKENS = "trainable_tokens_delta"
# The names that GPT-2 and its kin give their Conv1D layers, whose weights are transposed.
_CONV1D = r".*\.(c_attn|q_attn|c_proj|c_fc)"
_MAX_NESTED = 6


class _Layer(NamedTuple):
    """One of peft's LoRA layers. Where several parameters of a module are adapted, the layers are nested."""

    name: str
    a: Shape
    b: Shape


def adapted_modules(saved: Mapping[str, Any]) -> list[str]:
    """The modules of the base that an adapter with these keys changes in part."""
    found = (re.sub(rf"\.(lora_\w+|{_TOKENS})(\.\w+)?$", "", plain_name(key)) for key in saved if is_of_an_adapter(key))
    return list(dict.fromkeys(found))


def merge_record(
    contents: Contents, model: Mapping[str, Any], saved: Mapping[str, Any], settings: Settings, tied: Mapping[str, str]
) -> MergeRecord:
    """`model` is the base, and `saved` the adapter by its keys. Neither has the prefix of a PeftModel."""
    shapes = {name: one.shape for name, one in (*model.items(), *saved.items()) if isinstance(one, Tensor)}
    record, layers = MergeRecord(), dict[str, list[_Layer]]()
    for key in filter(is_of_an_adapter, saved):
        if key.endswith(_TOKENS):
            record.tokens.append(_tokens_of(contents, key, settings, shapes))
        elif not (found := LORA_KEY.fullmatch(key)):
            refuse_merge(contents, f"it has {key[:200]}, and only plain LoRA and DoRA are merged")
        else:
            a, b = _factors_of(found[1], saved)
            if a not in shapes or b not in shapes or min(len(shapes[a]), len(shapes[b])) < 2:
                raise CorruptError(f"{contents.url} lacks one of the matrices {a} and {b}")
            if key == a:
                layers.setdefault(plain_name(f"{found[1]}.")[:-1], []).append(_Layer(found[1], shapes[a], shapes[b]))
    # The rows of a tied weight are replaced under all its names.
    by_weight = {tokens.weight: tokens for tokens in record.tokens}
    for name, owner in tied.items():
        if first := by_weight.get(owner) or by_weight.get(name):
            by_weight |= {one: TokensRecord(one, first.rows, first.values) for one in (name, owner)}
    record.tokens = list(by_weight.values())
    parameters: dict[str, list[str]] = {}
    for name in (name for name in model if is_named(name, settings.get("target_parameters"))):
        parameters.setdefault(name.rpartition(".")[0], []).append(name)
    has_conv1d = any(
        re.fullmatch(rf"{_CONV1D}\.weight", name) and len(shape) == 2 and _is_transposed(name, shapes)
        for name, shape in shapes.items()
    )
    for module, nested in layers.items():
        if module in parameters and parameters[module] != [f"{module}.weight"]:
            record.updates += _of_parameters(contents, nested, parameters[module], shapes, settings)
        else:
            target = f"{module}.weight" if module in parameters else module
            record.updates.append(_of_module(contents, nested[0], target, shapes, settings, has_conv1d))
    return record


def _factors_of(layer: str, names: Mapping[str, Any]) -> tuple[str, str]:
    if f"{layer}.lora_embedding_A" in names:
        return f"{layer}.lora_embedding_A", f"{layer}.lora_embedding_B"
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def _is_transposed(weight: str, shapes: Mapping[str, Shape]) -> bool:
    """Whether a layer's bias shows that its weight has a column for each output."""
    return shapes.get(f"{weight.removesuffix('weight')}bias") == shapes[weight][1:] != shapes[weight][:1]


def _tokens_of(contents: Contents, key: str, settings: Settings, shapes: Mapping[str, Shape]) -> TokensRecord:
    module = plain_name(key).removesuffix(f".{_TOKENS}")
    rows = settings.get("trainable_token_indices") or settings.get("token_indices")
    if isinstance(rows, dict):
        # A head that is tied to the embedding is not listed.
        rows = next((own for end, own in rows.items() if is_named(module, [end])), next(iter(rows.values())))
    shape = shapes.get(f"{module}.weight") or (0,)
    if not isinstance(rows, list) or shapes.get(key) != (len(rows), *shape[1:]):
        raise MismatchError(f"{key} in {contents.url} does not fit the base, or the config's token indices")
    if outside := [row for row in rows if type(row) is not int or not 0 <= row < shape[0]]:
        raise MismatchError(
            f"{contents.url} has trained the tokens {some_of(outside)}, and its base has {shape[0]}; give the "
            "resized base as --config"
        )
    return TokensRecord(f"{module}.weight", rows, key)


def _of_module(
    contents: Contents, layer: _Layer, target: str, shapes: Mapping[str, Shape], settings: Settings, has_conv1d: bool
) -> LoraRecord:
    weight = plain_name(f"{layer.name}.weight")
    if weight not in shapes or ".base_layer" in layer.name:
        refuse_merge(contents, f"{plain_name(layer.name)} is a MultiheadAttention, or another layer with no weight")
    scaling = scaling_of(settings, target, layer.a[0], contents.url)
    update = LoraRecord(weight, "linear", *_factors_of(layer.name, shapes), scaling)
    extras = (f"{layer.name}.lora_magnitude_vector", f"{layer.name}.lora_B.bias")
    update.magnitude, update.bias = (name if name in shapes else None for name in extras)
    if update.a.endswith("embedding_A"):
        update.kind = "embedding"
    elif len(layer.a) > 2:
        if layer.a[1:] != shapes[weight][1:] or layer.b[1] != layer.a[0]:
            refuse_merge(contents, f"{layer.name} is a convolution with groups, or does not fit the base")
        update.kind = "convolution"
    elif layer.a[1] != layer.b[0]:
        update.kind = "linear" if shapes[weight][0] == layer.b[0] else "transposed"
    # The config has one fan_in_fan_out for all layers, and peft overrides it by each layer's class.
    elif has_conv1d if re.fullmatch(_CONV1D, layer.name) else settings.get("fan_in_fan_out") and not has_conv1d:
        update.kind = "transposed"
    return update


def _of_parameters(
    contents: Contents, layers: list[_Layer], names: list[str], shapes: Mapping[str, Shape], settings: Settings
) -> list[LoraRecord]:
    """The updates of a module's `target_parameters`. Only the shapes say which layer has which, and which way round."""
    layers = sorted(layers, key=lambda layer: -len(layer.name))
    # The innermost layer has the parameter that the module defines first, and experts define their `down_proj` last.
    usual = sorted(names, key=lambda name: name.endswith("down_proj"))
    fits: list[tuple[tuple[str, ...], bool]] = []
    for order in permutations(usual) if len(layers) == len(names) <= _MAX_NESTED else ():
        for is_transposed in (False, True):
            sizes = [(one.a[1], one.b[0]) if is_transposed else (one.b[0], one.a[1]) for one in layers]
            if sizes == [shapes[name][-2:] for name in order]:
                fits.append((order, is_transposed))
    if len(names) == 2 and usual[1].endswith("down_proj"):
        fits = [fit for fit in fits if list(fit[0]) == usual]
    if not fits:
        raise MismatchError(f"the adapter of {contents.url} does not fit {some_of(names)} of its base")
    if fits[1:] and any(len(shapes[name]) > 2 for name in names):
        refuse_merge(contents, f"the shapes do not show how its target_parameters fit {some_of(names)}")
    (order, is_transposed), updates = fits[0], []
    for layer, name in zip(layers, order, strict=True):
        experts = shapes[name][0] if len(shapes[name]) > 2 else 1
        scaling = scaling_of(settings, name, layer.a[0] // experts, contents.url)
        update = LoraRecord(name, "linear", *_factors_of(layer.name, shapes), scaling)
        if len(shapes[name]) > 2:
            update.kind = "transposed experts" if is_transposed else "experts"
        updates.append(update)
    return updates
