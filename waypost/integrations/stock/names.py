"""Gives the weights in a stock folder the names that the live model has for them.

The files leave out one name of a tie, the names of PEFT's adapters, and what transformers renames or fuses on loading.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES
from waypost.checkpoint.torch_compat.modules import WRAPPED_NAMES
from waypost.reshard.formats.peft.settings import PEFT_PREFIX
from waypost.reshard.model.optimizer_states import bare_names
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box


class LiveNames:
    """What a model calls its tensors. Asking takes no collective, as a sharded model's `state_dict()` would."""

    def __init__(self, model: nn.Module) -> None:
        named = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        self.tensors = {bare: named[name] for name, bare in bare_names(list(named)).items()}
        # FSDP1 takes the parameters that it flattens out of their modules.
        for name, flat in list(self.tensors.items()):
            if name.endswith("_flat_param"):
                del self.tensors[name]
                inner = (".".join(p for p in one.split(".") if p not in WRAPPED_NAMES) for one in vars(flat)["_fqns"])
                prefix = name.removesuffix("_flat_param")
                self.tensors |= {prefix + one: torch.empty(0, requires_grad=flat.requires_grad) for one in inner}
        modules = list(model.modules())
        self.adapters = list(next(filter(None, (getattr(it, "peft_config", None) for it in modules)), ()))
        self._pretrained = next((it for it in modules if hasattr(type(it), "_keys_to_ignore_on_save")), None)
        self._unsaved = set(getattr(self._pretrained, "_keys_to_ignore_on_save", None) or ())

    def may_be_absent(self, name: str) -> bool:
        """Whether the framework leaves this tensor out of its files: it is the base of an adapter, or is computed."""
        tensor = self.tensors.get(name)
        return name in self._unsaved or (bool(self.adapters) and not (tensor is not None and tensor.requires_grad))

    def of_adapter(self, saved: Mapping[str, Any], adapter: str) -> dict[str, Any]:
        """Put the adapter's name back into the names that PEFT saved."""
        in_files = {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
        for name in self.tensors:
            short = re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)
            if short != name:
                # DoRA's magnitudes are saved with no ".weight", and `add_adapter` makes a model with no prefix.
                forms = (short, short.removesuffix(".weight"))
                in_files |= {prefix + form: name for form in forms for prefix in ("", PEFT_PREFIX)}
        in_files = {PEFT_PREFIX + name: name for name in self.tensors} | in_files
        return {in_files.get(name, name): tensor for name, tensor in saved.items()}

    def of_model(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Undo what `save_pretrained` did to the names and shapes."""
        if saved.keys() <= self.tensors.keys():
            return dict(saved)
        if self.adapters:
            # FSDP saves only the active adapter, as PEFT names it.
            return max(
                (self.of_adapter(saved, it) for it in self.adapters), key=lambda it: len(it.keys() & self.tensors)
            )
        return dict(saved) if self._pretrained is None else _converted(saved, self._pretrained, self.tensors)

    def with_ties(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Add the names that the files leave out because their tensor is there under another."""
        by_tensor = {id(self.tensors[name]): found for name, found in saved.items() if name in self.tensors}
        return {name: by_tensor[id(it)] for name, it in self.tensors.items() if id(it) in by_tensor} | dict(saved)


def _converted(saved: Mapping[str, Any], model: Any, live: Collection[str]) -> dict[str, Any]:
    """Apply the renamings and fusions that `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, Any] = {}
    # By the live name: the name in the files, the pattern that it matches, and the tensor, for each of its parts.
    fused: dict[str, list[tuple[str, str, Tensor]]] = {}
    for name in sorted(saved, key=dot_natural_key):
        target, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, dict.fromkeys(live, 1)
        )
        if target not in live:
            found[name] = saved[name]
        elif pattern is None:
            found[target] = saved[name]
        else:
            fused.setdefault(target, []).append((name, pattern, saved[name]))

    def convert(target: str, make: Callable[[Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        rule = deepcopy(by_pattern[fused[target][0][1]])
        for name, pattern, part in fused[target]:
            rule.add_tensor(target, name, pattern, make(part))
        made = rule.convert(target, model=model, config=model.config)
        return {name: (it[0] if isinstance(it, list) else it).contiguous() for name, it in made.items()}

    # Tensors are read one after the other, so only the last few results are held.
    recent, lock = lru_cache(maxsize=2)(partial(convert, make=_as_torch)), threading.Lock()

    def result(target: str, name: str) -> torch.Tensor:
        with lock:
            return recent(target)[name]

    for target in fused:
        shapes = convert(target, lambda part: torch.empty(part.shape, dtype=TORCH_DTYPES[part.dtype], device="meta"))
        found |= {name: _Computed(like, partial(result, target, name)) for name, like in shapes.items()}
    return found


def _as_torch(tensor: Tensor) -> torch.Tensor:
    raw = torch.from_numpy(tensor.read().reshape(-1).view(np.uint8))
    return raw.view(TORCH_DTYPES[tensor.dtype]).reshape(tensor.shape)


class _Computed(Tensor):
    """A lazy tensor whose elements torch computes, all at once."""

    def __init__(self, like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> None:
        super().__init__(DTYPE_NAMES[like.dtype], like.shape)
        self._compute = compute

    def fill(self, box: Box, out: Array) -> None:
        elements = self._compute().reshape(-1).view(torch.uint8).numpy().view(self.raw).reshape(self.shape)
        out[...] = elements[tuple(map(slice, box.offset, box.end))]
