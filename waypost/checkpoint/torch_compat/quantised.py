"""The insides of tensor subclasses, of torchao's low-bit optimizers and of bitsandbytes' layers. None is imported."""

import dataclasses
import sys
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from waypost.checkpoint.torch_compat.modules import parameters_of
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, is_dtensor, local_of
from waypost.errors import StateError

# A float8 training weight may cache this for its next all-gather, and computes it anew if it is None.
_CACHE = "_precomputed_scale"
# Settings that say how a tensor is used or where it lies, and not what its bytes mean.
_IGNORED = frozenset({"kernel_preference", "mm_config", "tensor_meta", "n_blocks", "requires_grad", "device"})
# In a module's `state_dict()`, this follows the name of a 4-bit weight, and is followed by "nf4" or "fp4".
HEADER = ".quant_state.bitsandbytes__"
_REPACKS = "support_avx512bf16_for_cpu"


def is_composite(tensor: Any) -> bool:
    """Whether the tensor is of a subclass that keeps its values in inner tensors, and is no DTensor."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") and not is_dtensor(tensor) and tensor.layout is torch.strided


def flatten(tensor: Any, shape: Any = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A composite's inner tensors, and its settings as plain values. `shape` is that of the whole, if it is a shard."""
    names, context = _flattened(tensor)
    settings = {key: _plain(item) for key, item in context.items()}
    if shape is not None and tensor.shape[0] > 1:
        settings = {key: list(shape) if item == list(tensor.shape) else item for key, item in settings.items()}
    inner: dict[str, Tensor] = {}
    for name in names:
        if is_composite(part := getattr(tensor, name)):
            parts, nested = flatten(part, shape)
            inner |= {f"{name}.{key}": item for key, item in parts.items()}
            settings |= {name: type(part).__name__} | {f"{name}.{key}": item for key, item in nested.items()}
        elif name != _CACHE:
            inner[name] = part
    return inner, settings


def float_attributes(tensor: Any) -> dict[str, str]:
    """For each setting that is a float, the attribute that holds it, if just one does."""
    context = _flattened(tensor)[1] if is_composite(tensor) else {}
    floats = {key: item for key, item in context.items() if type(item) is float}
    holders = {key: [name for name, held in vars(tensor).items() if held is item] for key, item in floats.items()}
    named = {key: [name for name in names if name.lstrip("_") == key.lstrip("_")] for key, names in holders.items()}
    return {key: (named[key] or names)[0] for key, names in holders.items() if len(named[key] or names) == 1}


def _flattened(tensor: Any) -> tuple[list[str], dict[str, Any]]:
    names, context = tensor.__tensor_flatten__()
    if not isinstance(context, Mapping):
        items = context if isinstance(context, list | tuple) else () if context is None else (context,)
        context = {at: item for at, item in enumerate(items) if type(item) not in (torch.Size, torch.dtype)}
    return names, {str(key): item for key, item in context.items() if key not in _IGNORED}


def _plain(setting: Any) -> Any:
    if isinstance(setting, Enum):
        return setting.name
    if setting is None or type(setting) in (bool, int, float, str):
        return setting
    if isinstance(setting, torch.dtype):
        return str(setting).removeprefix("torch.")
    if isinstance(setting, Tensor):
        return setting.tolist()
    if isinstance(setting, list | tuple):
        return [*map(_plain, setting)]
    if dataclasses.is_dataclass(setting) and not isinstance(setting, type):
        fields = {field.name: getattr(setting, field.name, None) for field in dataclasses.fields(setting)}
        setting = {"class": type(setting).__name__} | fields
    if isinstance(setting, Mapping):
        return {str(key): _plain(item) for key, item in setting.items() if key not in _IGNORED}
    return type(setting).__name__


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside a subclass that only changes how it is used, as for float8 training; or else `tensor`."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return unwrapped(tensor.wait())  # type: ignore[attr-defined]
    if not is_composite(tensor):
        return tensor.detach() if is_params_4bit(tensor) else tensor
    inner, settings = flatten(tensor)
    if len(inner) != 1 or _has_number(settings):
        return tensor
    (only,) = inner.values()
    return only if type(only) in PLAIN_TYPES and (only.shape, only.dtype) == (tensor.shape, tensor.dtype) else tensor


def _has_number(setting: Any) -> bool:
    """A number may be a scale or an offset, without which the inner tensor is not the value."""
    items = setting.values() if isinstance(setting, dict) else setting if isinstance(setting, list) else ()
    return type(setting) in (int, float) or any(map(_has_number, items))


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors whose memory holds this rank's part of `tensor`."""
    local = unwrapped(local_of(tensor))
    return [local_of(part) for part in flatten(local)[0].values()] if is_composite(local) else [local]


def drop_caches(tensor: Tensor) -> None:
    """Call it when the tensor is given other values."""
    if getattr(local := local_of(tensor), _CACHE, None) is not None:
        setattr(local, _CACHE, None)


def low_bit_optimizer(optimizer: Any) -> Any:
    """The low-bit optimizer of torchao that `optimizer` is or wraps, or None."""
    for _ in range(4):
        if optimizer is None or hasattr(type(optimizer), "_subclass_zeros"):
            return optimizer
        optimizer = next(filter(None, map(vars(optimizer).get, ("optimizer", "_optimizer", "optim"))), None)
    return None


def quantises(optimizer: Any, count: int) -> bool:
    """Whether a low-bit optimizer quantises the slots of a shard with this many elements."""
    kind: Any = type(optimizer)
    return _quantises(kind, optimizer.block_size, count)


@lru_cache(maxsize=1024)
def _quantises(kind: Any, block_size: int, count: int) -> bool:
    probe = object.__new__(kind)
    probe.block_size = block_size
    return is_composite(probe._new_buffer(torch.empty(count, device="meta"), True))


def new_slot(optimizer: Any, parameter: Any, name: object, *, quantised: bool) -> Tensor | None:
    """An empty slot as a low-bit optimizer makes one. None if its blocks do not divide this rank's shard."""
    local = local_of(parameter).detach()
    if quantised and (not local.numel() or local.numel() % optimizer.block_size):
        return None
    # Only the first moment can be negative.
    slot: Tensor = (
        optimizer._subclass_zeros(local, name == "exp_avg", optimizer.block_size)
        if quantised
        else torch.zeros_like(local)
    )
    if not is_dtensor(parameter):
        return slot
    from torch.distributed.tensor import DTensor

    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(slot, parameter.device_mesh, parameter.placements, run_check=False, **layout)


class QuantisedWeight(NamedTuple):
    """A weight of bitsandbytes, and the live tensors that its bytes are decoded with, by their `state_dict()` keys."""

    key: str
    weight: Tensor
    parts: dict[str, Tensor]
    # For 4 bits: its settings as JSON, with their key. They have the value of `offset`, if it is quantised twice.
    header: tuple[str, Tensor] | None = None
    offset: Tensor | None = None


def quant_states(module: nn.Module) -> dict[int, Any]:
    """The `QuantState` of each 4-bit weight in the module, by the weight's id."""
    found: dict[int, Any] = {}
    for part in module.modules() if "bitsandbytes" in sys.modules else ():
        for name, weight in parameters_of(part).items():
            # FSDP replaces a weight with one that lacks it, and a parametrisation has it for the weight before it.
            holders = (weight, part if name == "weight" else next(part.children(), None) if name == "original" else 0)
            states = (getattr(holder, "__dict__", {}).get("quant_state") for holder in holders)
            if (state := next((state for state in states if _is_a(state, "QuantState")), None)) is not None:
                found[id(weight)] = state
    return found


def stop_repacking(module: nn.Module) -> None:
    """Keep bitsandbytes from repacking the module's 4-bit weights, as it does in an evaluation on some CPUs.

    That rounds their scales, and its `state_dict()` then gives them in an order that no model can load.
    """
    for name, part in module.named_modules() if "bitsandbytes" in sys.modules else ():
        if _REPACKS in vars(part):
            if hasattr(getattr(part.weight, "quant_state", part.quant_state), "original_qshape"):
                raise StateError(
                    f"bitsandbytes has repacked {name or 'a layer'} for inference on this CPU, and cannot save or "
                    f"train it now; before evaluating, make the Checkpointer or set each layer's {_REPACKS} = False"
                )
            setattr(part, _REPACKS, False)


def take_quantised(module: nn.Module, state: dict[str, Any], is_stock: bool) -> list[QuantisedWeight]:
    """Take what bitsandbytes has added out of a module's `state`, since its `load_state_dict` ignores or refuses that.

    `is_stock` says that no hook has had a part in `state`.
    """
    if "bitsandbytes" not in sys.modules or (is_stock and all(type(it) in PLAIN_TYPES for it in state.values())):
        return []
    states, found = quant_states(module), []
    for key, weight in list(state.items()):
        if (live := states.get(id(weight))) is not None:
            parts = {f"{key}.absmax": live.absmax, f"{key}.quant_map": live.code}
            if live.nested:
                parts |= {f"{key}.nested_absmax": live.state2.absmax, f"{key}.nested_quant_map": live.state2.code}
            for name in parts:
                state.pop(name, None)
            if (header := state.pop(name := f"{key}{HEADER}{live.quant_type}", None)) is None:
                header = live.as_dict(packed=True)[name.removeprefix(f"{key}.")]
            found.append(QuantisedWeight(key, weight, parts, (name, header), live.offset if live.nested else None))
        elif _is_a(weight, "Int8Params") and (name := f"{key.removesuffix('weight')}SCB") in state:
            found.append(QuantisedWeight(key, weight, {name: state.pop(name)}))
    return found


def is_params_4bit(tensor: Tensor) -> bool:
    """Whether this is a 4-bit parameter of bitsandbytes. Its own memory has the codes, and its module the scales."""
    return _is_a(tensor, "Params4bit")


def _is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("bitsandbytes") for kind in type(value).__mro__)
