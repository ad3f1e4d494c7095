"""What only a conversion to Lightning's own format reads: the hyperparameters, and how Lightning names the weights."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from waypost.integrations.lightning.packages import has_strategy
from waypost.integrations.lightning.strategies import plain_name

_MAX_DEPTH = 16


class _NotData(Exception):
    """A hyperparameter is an object, such as a module, that only its class could rebuild."""


def description_of(trainer: Any) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    left_out = []
    for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
        if not owner.hparams:
            continue
        key = owner.CHECKPOINT_HYPER_PARAMS_KEY
        entries |= {owner.CHECKPOINT_HYPER_PARAMS_NAME: getattr(owner, "_hparams_name", None), key: {}}
        if not isinstance(owner.hparams, dict):
            # OmegaConf's. For any type that is given as text, Lightning makes a dict whose keys are attributes too.
            entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = "AttributeDict"
        for name in owner.hparams:
            try:
                entries[key] |= _as_data({name: owner.hparams[name]})
            except Exception:  # OmegaConf raises its own errors for a value that is missing or cannot be resolved.
                left_out.append(f"{key}/{name}")
    names = (name.rpartition(".") for name, _ in trainer.lightning_module.named_modules())
    return {
        "entries": entries,
        "left_out": left_out,
        "compiled": [plain_name(parent) for parent, _, last in names if last == "_orig_mod"],
        # These strategies number an optimizer's parameters in an order of their own, but accept names as well.
        "by_name": has_strategy(trainer, "FSDPStrategy", "ModelParallelStrategy"),
    }


def _as_data(value: Any, depth: int = 0) -> Any:
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
        return value
    if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic | PurePath):
        return _as_data(value.item() if isinstance(value, np.generic) else str(value), _MAX_DEPTH)
    if depth < _MAX_DEPTH:
        if type(value) is Namespace:
            return Namespace(**_as_data(vars(value), depth + 1))
        if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
            return {key: _as_data(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes) and not hasattr(value, "_fields"):
            return (tuple if isinstance(value, tuple) else list)(_as_data(item, depth + 1) for item in value)
    raise _NotData
