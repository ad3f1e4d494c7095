"""The names that depend on whether local modules or Transformer Engine's built the model."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from waypost.errors import MismatchError
from waypost.reshard.model.contents import Contents

_LAYER = re.compile(r"(decoder\.layers\.\d+\.)(.*)", re.S)
# Each norm that can be kept inside a linear layer, and that layer.
_FUSED_INTO = {
    "input_layernorm": "self_attention.linear_qkv",
    "pre_mlp_layernorm": "mlp.linear_fc1",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
}
_FUSED = {
    f"{norm}.{kind}": f"{linear}.layer_norm_{kind}"
    for norm, linear in _FUSED_INTO.items()
    for kind in ("weight", "bias")
}
_APART = {fused: apart for apart, fused in _FUSED.items()}
_LINEAR = re.compile(r"(.*\.linear_\w+)\.weight0?")
_NORM = re.compile(r"(.*_layernorm)\.weight")


def with_norms_apart(contents: Contents) -> Contents:
    """Give every norm the name that it has among local modules."""

    def apart(name: str) -> str:
        found = _LAYER.fullmatch(name)
        return found[1] + _APART.get(found[2], found[2]) if found else name

    return renamed(contents, apart)


def with_norms_fused(contents: Contents, *, always: Collection[str] = ()) -> Contents:
    """Name each norm after the linear layer that follows it, if the layer has that one or the norm is in `always`."""

    def fused(name: str) -> str:
        if not (found := _LAYER.fullmatch(name)) or found[2] not in _FUSED:
            return name
        norm = found[2].rpartition(".")[0]
        is_fused = norm in always or f"{found[1]}{_FUSED_INTO[norm]}.weight" in contents.model
        return found[1] + _FUSED[found[2]] if is_fused else name

    return renamed(contents, fused)


def modules_with_extra_state(names: Iterable[str], transformer_engine: bool) -> list[str]:
    """The modules that a strict load wants an `_extra_state` for, apart from the attention and the output layer."""
    patterns = (_LINEAR, _NORM) if transformer_engine else (_LINEAR,)
    return [found[1] for name in names for pattern in patterns if (found := pattern.fullmatch(name))]


def renamed(contents: Contents, new_name: Callable[[str], str | None]) -> Contents:
    """The contents with each parameter under its new name, in the optimizers too. None removes a parameter."""
    model = {}
    for name, value in contents.model.items():
        if (new := new_name(name)) in model:
            raise MismatchError(f"{contents.url} has {new} twice, once as {name}")
        if new is not None:
            model[new] = value
    optimizers = {
        key: replace(
            optimizer,
            slots={new: slots for name, slots in optimizer.slots.items() if (new := new_name(name))},
            groups=[
                replace(one, parameters=[*filter(None, map(new_name, one.parameters))]) for one in optimizer.groups
            ],
        )
        for key, optimizer in contents.optimizers.items()
    }
    return replace(contents, model=model, optimizers=optimizers)
