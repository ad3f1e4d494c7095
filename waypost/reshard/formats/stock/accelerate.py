"""Writing a folder that `accelerator.load_state` reads, from a run of waypost's adapter or from `save_state`."""

from collections import OrderedDict
from typing import Any

from waypost.errors import UnsupportedError
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.safetensors import safetensors_segments
from waypost.reshard.formats.deepspeed.layout import ENGINE
from waypost.reshard.formats.peft.names import is_adapter_alone
from waypost.reshard.formats.peft.writer import output_of
from waypost.reshard.formats.stock.folder import name_at
from waypost.reshard.formats.stock.generators import take_generators
from waypost.reshard.formats.stock.layouts import deepspeed_files, fsdp_files, layout_of, state_of
from waypost.reshard.formats.stock.pretrained import files_of
from waypost.reshard.formats.stock.training import (
    check_exact,
    check_whole,
    numbered,
    position_in,
    take_stock_files,
    torch_file,
)
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor

_EXTRAS = "accelerator"


def write(contents: Contents, options: WriteOptions) -> Output:
    check_whole(contents)
    if not contents.model:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r} with weights; name the model's key with --model")
    if "trainer" in contents.stock_files and is_adapter_alone(contents.model):
        raise UnsupportedError(f"{contents.url} holds only a PEFT adapter, and load_state needs the whole model")
    layout, copied = layout_of(contents, options), take_stock_files(contents, options)
    generators = take_generators(contents) if copied is None else []
    keys = contents.state_keys()
    extras = found if isinstance(found := contents.rest.get(_EXTRAS), dict) else {}
    models, optimizers, schedulers, registered, loaders = (
        numbered(keys, stem) for stem in (MODEL, OPTIMIZER, "scheduler", "registered", "dataloader")
    )
    files = _model_files(contents, layout, models, optimizers)
    schedules = dict(enumerate(extras.get("schedules") or ()))
    for at, key in schedulers.items():
        files.append(torch_file(f"{key}.bin", _as_scripted(state_of(contents, key), schedules.get(at))))
    files += [torch_file(f"custom_checkpoint_{at}.pkl", state_of(contents, key)) for at, key in registered.items()]
    files += [torch_file(name_at("dl_state_dict", at, ".bin"), state_of(contents, key)) for at, key in loaders.items()]
    files += [torch_file("scaler.pt", state_of(contents, "scaler"))] if "scaler" in keys else []
    for rank, (python, numpy, cpu, cuda) in enumerate(generators):
        states = {"step": extras.get("step", 0), "random_state": python, "numpy_random_seed": numpy}
        states |= {"torch_manual_seed": cpu} | ({"torch_cuda_manual_seed": cuda} if cuda else {})
        files.append(torch_file(f"random_states_{rank}.pkl", states))
    _tell_position(contents, options, all(it.get("is_as_scripted", True) for it in schedules.values()))
    kinds = models, optimizers, schedulers, registered, loaders, numbered(keys if copied else (), "sampler")
    kept = {_EXTRAS, "scaler", *(key for kind in kinds for key in kind.values())}
    kept |= {ENGINE} if layout == "deepspeed" else set()
    contents.keep_only(kept.__contains__, "accelerator.load_state has no place for it")
    # What the save hooks wrote comes first, since the load hooks read it.
    carried = files_of(extras.get("files") or {}) if copied is None else copied | contents.side_files
    return output_of(contents, [file for file in files if file.path not in carried], [], carried)


def _model_files(
    contents: Contents, layout: str, models: dict[int, str], optimizers: dict[int, str]
) -> list[OutputFile]:
    if layout == "deepspeed":
        if len(models) > 1:
            raise UnsupportedError(f"{contents.url} has several models, and DeepSpeed's files are written for one")
        return deepspeed_files(contents, "pytorch_model")
    files, may_lack_ties = [], contents.may_omit_tied_head
    for kind, keys in ((MODEL, models), (OPTIMIZER, optimizers)):
        for number, key in keys.items():
            state = state_of(contents, key, by_name=layout != "plain")
            if layout != "plain":
                files += fsdp_files(contents, layout, number, kind, state)
            elif kind == MODEL and may_lack_ties and all(isinstance(it, Tensor) for it in state.values()):
                # `load_state` ties the weights again only in a safetensors file, which must have each of them once.
                firsts = {id(tensor): name for name, tensor in reversed(state.items())}
                once = {name: tensor for name, tensor in state.items() if firsts[id(tensor)] == name}
                files.append(OutputFile(f"{key}.safetensors", safetensors_segments(once)))
            elif kind == MODEL:
                # Unlike safetensors, torch's file holds ties and extra state.
                files.append(torch_file(f"pytorch_{key}.bin", OrderedDict(state)))
            else:
                files.append(torch_file(f"{key}.bin", state))
    return files


def _as_scripted(state: Any, schedule: dict[str, Any] | None) -> Any:
    """After a resize the run keeps its first schedule, and counts its steps. The script builds one for today's size."""
    if schedule is None or schedule["curves"] == schedule["script"][0] or "last_epoch" not in state:
        return state
    count = round(state["last_epoch"] * schedule["own_stride"] / schedule["stride"])
    return state | {"last_epoch": count, "_step_count": count + 1}


def _tell_position(contents: Contents, options: WriteOptions, has_scripted_rates: bool) -> None:
    position, data = position_in(contents), contents.rest.get("data")
    doubts = {
        "the run keeps the rates of another number of processes, which the script alone would not give": (
            not has_scripted_rates
        ),
        "the run was resized in this epoch, so no number of batches leads to its unread samples": (
            not position.get("is_exact", True)
        ),
        "the state of its stateful loader cannot be written, so the program must skip the batches itself": (
            isinstance(data, dict) and data.get("is_stateful")
        ),
    }
    check_exact(contents, options, [why for why, applies in doubts.items() if applies])
    if position:
        contents.note(
            f"load_state restores no position: the run is in epoch {position['epoch']}, of which "
            f"accelerator.skip_first_batches should skip {position['batches']}"
        )
