"""Changing DeepSpeed's files with torch alone: its classes are stood in for while a file is loaded or saved."""

import shutil
import sys
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

import torch

from tests.reshard.cases import checkpoint_of

_CLASSES = {
    "deepspeed.runtime.fp16.loss_scaler": {"LossScaler": object, "DynamicLossScaler": object},
    "deepspeed.runtime.zero.config": {"ZeroStageEnum": int},
    "deepspeed.utils.tensor_fragment": {"fragment_address": object},
}
_MODULES = {"deepspeed": ModuleType("deepspeed")}
for _path, _bases in _CLASSES.items():
    _MODULES[_path] = ModuleType(_path)
    vars(_MODULES[_path]).update({name: type(name, (base,), {"__module__": _path}) for name, base in _bases.items()})

DynamicLossScaler = _MODULES["deepspeed.runtime.fp16.loss_scaler"].DynamicLossScaler
MODEL_FILES, OPTIMIZER_FILES = "*_model_states.pt", "*_optim_states.pt"


@contextmanager
def _stand_ins():
    with patch.dict(sys.modules, _MODULES):
        yield


def load(file):
    with _stand_ins():
        return torch.load(file, weights_only=False)


def copy_of(case, folder):
    """The folder of the checkpoint's step."""
    shutil.copytree(checkpoint_of(case), folder / case)
    return next((folder / case).glob("global_step*"))


def rewrite(tag, pattern, change):
    """`change` alters what each matching file holds, in place."""
    files = list(tag.glob(pattern))
    assert files
    for file in files:
        change(saved := load(file))
        with _stand_ins():
            torch.save(saved, file)


def inner_optimizer(saved):
    wrapper = saved["optimizer_state_dict"]
    return wrapper.get("base_optimizer_state") or wrapper["optimizer_state_dict"]
