"""Which tensors a model keeps in float32 when the rest of it has fewer bits."""

import re
from contextlib import suppress

from waypost.errors import MismatchError
from waypost.reshard.files.side_files import library_of
from waypost.reshard.formats.hf.asking import NotDescribedError
from waypost.reshard.formats.hf.diffusers import modules_in_float32
from waypost.reshard.formats.hf.names import architecture_of
from waypost.reshard.model.contents import Contents

# A router's bias moves by steps that 16 bits round away. These are Megatron's and TorchTitan's names for it.
_ROUTER_BIAS = r"(.*\.)(router\.expert_bias|expert_bias(_E)?|e_score_correction_bias)"


def kept_in_float32(contents: Contents, dtype: str) -> set[str]:
    """The names that a cast to `dtype` must leave alone."""
    if dtype in ("float32", "float64"):
        return set()
    weights = contents.weights
    kept = {name for name in weights if re.fullmatch(_ROUTER_BIAS, name)}
    kept |= {name.replace("expert_bias", "weight") for name in kept if name.endswith("router.expert_bias")}
    if not contents.side_files and "model_type" not in contents.config:
        return kept
    is_diffusers = library_of(contents.config) == "diffusers"
    if is_diffusers and (modules := modules_in_float32(str(contents.config["_class_name"]))) is not None:
        return kept | {name for name in weights if {*name.split(".")} & {*modules}}
    try:
        architecture = architecture_of(contents, contents.config)
    except NotDescribedError as error:
        return kept | _as_in_base(contents, "no installed diffusers has its class" if is_diffusers else str(error))
    listed, prefix = {*architecture.float32.get(dtype, architecture.float32.get("float16", ()))}, ""
    with suppress(MismatchError):
        prefix = architecture.wrapper_prefix(weights)
    live = {name: architecture.live_name(name.removeprefix(prefix)) for name in weights}
    return {name for name in weights if (live[name] in listed if live[name] in architecture.shapes else name in kept)}


def _as_in_base(contents: Contents, why: str) -> set[str]:
    """A base that is mostly in 16 bits shows what must not be."""
    base = contents.base_weights()
    wide = [name for name, tensor in base.items() if tensor.dtype == "float32"]
    if 2 * sum(base[name].numel for name in wide) < sum(tensor.numel for tensor in base.values()):
        endings = tuple(f".{name}" for name in wide)
        return {name for name in contents.weights if f".{name}".endswith(endings)}
    if library_of(contents.config) in ("transformers", "diffusers"):
        contents.note(f"all floats are cast, since nothing says which of them the model keeps in float32: {why}")
    return set()
