"""The files of a model and its optimizer, which the Trainer and Accelerate look for by how the model is sharded."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

from waypost.errors import UnsupportedError, UsageError, did_you_mean
from waypost.reshard.files.output import Digests, Output, OutputFile
from waypost.reshard.files.torch_writer import to_state_dict
from waypost.reshard.formats.dcp import writer as dcp
from waypost.reshard.formats.deepspeed import writer as deepspeed
from waypost.reshard.formats.deepspeed.layout import ENGINE, SCHEDULER
from waypost.reshard.formats.stock.trainer_groups import NO_DECAY
from waypost.reshard.formats.stock.training import numbered, torch_file
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.dequantising import refuse_subclasses
from waypost.reshard.model.manifest_entries import from_manifest_form
from waypost.reshard.model.optimizer_states import is_optimizer, masters_key
from waypost.reshard.model.options import WriteOptions
from waypost.universal_format.manifest import GROUPS_KEY

# Each layout, and the runs that load it.
LAYOUTS = {
    "plain": "one process or DDP",
    "fsdp_full": "FSDP2 with FULL_STATE_DICT",
    "fsdp1_full": "FSDP1 with FULL_STATE_DICT",
    "fsdp_sharded": "FSDP with SHARDED_STATE_DICT",
    "deepspeed": 'DeepSpeed with "checkpoint": {"load_universal": true} in its config',
}
_SETTING, _ORDER = "layout", "order"


def layout_of(contents: Contents, options: WriteOptions) -> str:
    """The layout that the run itself had, unless the user sets another."""
    contents.parameters.add(_SETTING)
    layout = str(options.settings.get(_SETTING, contents.layout))
    if layout not in LAYOUTS:
        raise UsageError(f"the {_SETTING} {layout!r} is none of {', '.join(LAYOUTS)}{did_you_mean(layout, LAYOUTS)}")
    for optimizer in contents.optimizers.values():
        deepspeed.take_engine_state(contents, optimizer)
    if layout.startswith("fsdp"):
        _check_named(contents)
    elif layout == "plain" and contents.stock_files and contents.layout != "plain":
        _settle_order(contents, options)
    if layout != "plain":
        contents.note(f"the files are for {LAYOUTS[layout]}; --set {_SETTING}=plain writes them for {LAYOUTS['plain']}")
    return layout


def _check_named(contents: Contents) -> None:
    for key in (key for key, optimizer in contents.optimizers.items() if not optimizer.is_named):
        raise UnsupportedError(
            f"FSDP loads an optimizer's state by name, and {key} in {contents.url} only numbers its parameters; give "
            "--parameter-names a JSON list of the names, group after group"
        )


def _settle_order(contents: Contents, options: WriteOptions) -> None:
    """A plain optimizer loads by position, and FSDP1's flat parameters list theirs in another order than the model."""
    contents.parameters.add(_ORDER)
    if (order := options.settings.get(_ORDER)) not in (None, "model", "saved"):
        raise UsageError(f"the {_ORDER} of an optimizer's parameters is model or saved, not {order!r}")
    if order == "saved" or not contents.layout.startswith("fsdp"):
        return
    for key in numbered(contents.state_keys(), OPTIMIZER).values():
        model = contents.model if key in contents.optimizers else contents.rest.get(key.replace(OPTIMIZER, MODEL), {})
        optimizer = contents.optimizers.get(key) or from_manifest_form(contents.rest[key])
        groups = [group.parameters for group in optimizer.groups] if optimizer else []
        if options.format == "trainer" and groups[1:] == [[]] and any(map(NO_DECAY.search, groups[0])):
            raise UnsupportedError(
                f"{key} in {contents.url} has its norms and biases in the group with weight decay, as under FSDP1 "
                "without use_orig_params, and a plain Trainer would not load that. If the script builds such groups "
                f"itself, give --set {_ORDER}=saved"
            )
        places = {name: at for at, name in enumerate(model)}
        for group in optimizer.groups if optimizer and places.keys() >= {*optimizer.names} else ():
            if (ordered := sorted(group.parameters, key=places.__getitem__)) == group.parameters:
                continue
            if order is None:
                raise UnsupportedError(
                    f"{key} in {contents.url} lists its parameters in another order than the model, and without FSDP "
                    f"it is loaded by position. If the script chooses that order, give --set {_ORDER}=saved; if it is "
                    f"that of FSDP1's flat parameters, --set {_ORDER}=model"
                )
            group.parameters = ordered
        if optimizer and key in contents.rest and places.keys() >= {*optimizer.names}:
            # The writers need only its order, and no longer which model it is of.
            del contents.rest[key]
            contents.optimizers[key] = optimizer


def only(contents: Contents, *keys: str) -> Contents:
    """A view of some keys. Its notes and what it leaves behind are those of `contents`."""
    optimizers = {key: contents.optimizers[key] for key in keys if key in contents.optimizers}
    rest: dict[Any, Any] = {key: contents.rest[key] for key in keys if key in contents.rest}
    return replace(contents, optimizers=optimizers, rest=rest, step=None)


def state_of(contents: Contents, key: str, *, by_name: bool = False) -> Any:
    """What the object under `key` gave as its `state_dict()`."""
    view = only(contents, key)
    held = view.model if key == MODEL else view.optimizers[key].slots if key in view.optimizers else view.rest[key]
    refuse_subclasses(held, key)
    tree = to_state_dict(view, by_name=by_name, weights_only=True)
    if masters_key(key) in tree:
        contents.leave_behind(masters_key(key), "torch's optimizers keep no master weights")
    if is_optimizer(state := tree[key]):
        # torch would keep the names in the live groups, and then refuse a further group that has none.
        state[GROUPS_KEY] = [{k: v for k, v in group.items() if k != "param_names"} for group in state[GROUPS_KEY]]
    return state


def fsdp_files(contents: Contents, layout: str, number: int, kind: str, state: Any) -> list[OutputFile]:
    """The state dict of the model or the optimizer (`kind`) of that number, as Accelerate saves it under FSDP."""
    stem = "pytorch_model_fsdp" if kind == MODEL else OPTIMIZER
    if layout.endswith("_full"):
        value = OrderedDict(state) if kind == MODEL else state
        return [torch_file(f"{stem}_{number}.bin" if number else f"{stem}.bin", value)]
    view = replace(only(contents), model={}, rest={kind: state}, parameters=set())
    return _inside(f"{stem}_{number}/", dcp.write(view, WriteOptions("dcp")))


def deepspeed_files(contents: Contents, tag: str | None = None) -> list[OutputFile]:
    """The model, the optimizer and the scheduler in DeepSpeed's universal form, in a folder `tag` if that is given."""
    if OPTIMIZER not in contents.optimizers:
        raise UnsupportedError(f"{contents.url} has no optimizer that DeepSpeed could load; --set {_SETTING}=plain")
    view = replace(only(contents, OPTIMIZER, SCHEDULER, ENGINE), step=contents.step)
    output = deepspeed.write(view, WriteOptions("deepspeed"))
    if tag is None:
        return _inside("", output)
    return [OutputFile(f"{tag}/{file.path.partition('/')[2]}", file.segments) for file in output.files]


def _inside(folder: str, output: Output) -> list[OutputFile]:
    closing = [OutputFile(path, [data]) for path, data in output.closing(Digests({}, {}))]
    return [OutputFile(folder + file.path, file.segments) for file in output.files + closing]
