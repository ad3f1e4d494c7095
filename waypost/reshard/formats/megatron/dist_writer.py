"""Writing Megatron's `torch_dist` format: DCP's files under Megatron's keys, which load at any parallel layout."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from waypost.errors import UnsupportedError
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.formats.dcp.reader import METADATA
from waypost.reshard.formats.dcp.writer import Packer
from waypost.reshard.formats.megatron import layout, modules
from waypost.reshard.formats.megatron.gpt import built_in_spec
from waypost.reshard.formats.megatron.writer import by_name, folder_of, prepare, tracker_of
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, Contents
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import to_stored

# A rank reads every chunk that it needs a part of. One of this size holds an expert of DeepSeek-V3, and smaller ones
# would make a hundred thousand files of that model.
_CHUNK_BYTES = 64 << 20
# The spelling is Megatron's.
_NOT_STACKED = "hetereogenous_dist_checkpoint"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write(contents: Contents, options: WriteOptions) -> Output:
    values, settings = prepare(contents, options, "torch_dist")
    args = vars(contents.rest[layout.ARGS])
    if not settings.get("stacked_layers", True):
        args[_NOT_STACKED] = True
    # Megatron's own rule, by which it will ask for the keys.
    is_stacked = args.get("moe_layer_freq") in (None, 1) and _NOT_STACKED not in args
    if settings.get("stacked_layers") and not is_stacked:
        raise UnsupportedError(f"Megatron does not stack the layers of {contents.url}, as its moe_layer_freq is not 1")
    if values["transformer_engine"]:
        named = modules.with_norms_fused(contents)
    elif values["latent"]:
        named = contents
    else:
        # Ordinary local layers borrow Transformer Engine's keys for a dense layer, even where they have experts.
        named = modules.with_norms_fused(contents, always=["pre_mlp_layernorm"])
    stored = to_stored(built_in_spec("megatron-torch-dist"), named, {"stacked_layers": is_stacked})
    packer = Packer((1,), _CHUNK_BYTES)
    for key, tensor in (stored.weights | _take_slots(stored)).items():
        packer.add(key, tensor)
    packer.add_value(_extra_state_keys(stored.weights, is_stacked, values["transformer_engine"]), [None])
    # Megatron's trainer builds the keys that it loads by this, and the source's may describe other keys.
    common = contents.rest | {"content_metadata": {"singleton_local_shards": False}}
    if stored.optimizers:
        common[layout.NAMED_OPTIMIZERS] = {MODEL: {key: by_name(one) for key, one in stored.optimizers.items()}}
    folder, segments = folder_of(contents), packer.files | {layout.COMMON_FILE: torch_segments(common)}
    closing = [
        (f"{folder}/{METADATA}", packer.metadata(None)),
        (f"{folder}/{layout.BACKENDS_FILE}", json.dumps(_BACKENDS).encode()),
        tracker_of(contents),
    ]
    return Output.closed_by([OutputFile(f"{folder}/{name}", parts) for name, parts in segments.items()], closing)


def _take_slots(stored: Contents) -> dict[str, Tensor]:
    """Remove the optimizer's slots that have their parameter's shape, and return them under Megatron's keys."""
    if (optimizer := stored.optimizers.get(OPTIMIZER)) is None:
        return {}
    taken, left = {}, dict[str, dict[Any, Any]]()
    for name, slots in optimizer.slots.items():
        for slot, value in slots.items():
            is_like_weight = isinstance(value, Tensor) and value.shape == stored.model[name].shape
            if is_like_weight and str(slot).isidentifier() and slot not in ("param", "fp32_param"):
                taken[f"optimizer.state.{'fp32_param' if slot == MASTER else slot}.{name}"] = value
            else:
                left.setdefault(name, {})[slot] = value
    stored.optimizers[OPTIMIZER] = replace(optimizer, slots=left)
    return taken


def _extra_state_keys(weights: Mapping[str, Tensor], is_stacked: bool, transformer_engine: bool) -> Iterator[str]:
    """Megatron wants one object for each layer and expert of a stack, and says in its key which of how many it is."""
    for module in modules.modules_with_extra_state(weights, transformer_engine):
        axes = (is_stacked and module.startswith("decoder.layers.")) + (".experts.experts." in module)
        counts = weights[f"{module}.weight"].shape[:axes] or (1,)
        for index in product(*map(range, counts)):
            yield f"{module}.{layout.EXTRA_STATE}/shard_{'.'.join(map(str, index))}_{'.'.join(map(str, counts))}"
