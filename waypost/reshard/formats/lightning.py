"""Writes Lightning's .ckpt: one `torch.save` file that `Trainer.fit` continues and `load_from_checkpoint` loads.

For `DeepSpeedStrategy` it is a folder in DeepSpeed's universal form, with Lightning's dict as the client state.

`single_file` reads it. A fit that the adapter has saved holds most of Lightning's dict under `trainer/checkpoint`.
"""

import re
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from waypost.errors import CorruptError, UnsupportedError, UsageError
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.torch_writer import to_state_dict, torch_segments
from waypost.reshard.formats.deepspeed import writer as deepspeed
from waypost.reshard.formats.deepspeed.layout import ENGINE
from waypost.reshard.formats.stock.layouts import LAYOUTS
from waypost.reshard.formats.stock.training import check_whole
from waypost.reshard.model.contents import MODEL, OPTIMIZER, STEP, Contents
from waypost.reshard.model.dequantising import refuse_subclasses
from waypost.reshard.model.optimizer_states import is_optimizer, masters_key
from waypost.reshard.model.options import WriteOptions
from waypost.universal_format.manifest import GROUPS_KEY

# What waypost adds to Lightning's dict, for a fit that goes on from it at another size.
LOSS_DIVISOR, EPOCH_BATCHES = "waypost_loss_divisor", "waypost_epoch_batches"
_VERSION_KEY = "pytorch-lightning_version"
# For a source that Lightning did not train. Lightning migrates only the files of releases before this one.
_VERSION = "2.6.0"
_OTHER_LOOPS = ("validate_loop", "test_loop", "predict_loop")
_WEIGHTS = ("state_dict", "current_model_state")


def write(contents: Contents, options: WriteOptions) -> Output:
    if not contents.model:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r}; name the LightningModule's with --model")
    check_whole(contents)
    refuse_subclasses(contents.model, MODEL)
    for key, optimizer in contents.optimizers.items():
        refuse_subclasses(optimizer.slots, key)
    contents.parameters.add("layout")
    if (layout := options.settings.get("layout", "plain")) not in ("plain", "deepspeed"):
        raise UsageError(f"the layout of Lightning's checkpoint is plain or deepspeed, not {layout!r}")
    if layout == "plain" and any(ENGINE in optimizer.extra for optimizer in contents.optimizers.values()):
        contents.note("DeepSpeedStrategy continues no single file; --set layout=deepspeed writes a folder for it")
    try:
        if layout == "deepspeed":
            return _for_deepspeed(contents, options)
        checkpoint = _checkpoint_of(contents, options)
    except (LookupError, TypeError, AttributeError) as error:
        raise CorruptError(f"{contents.url} is malformed: what it holds of Lightning is not valid: {error!r}") from None
    return Output([OutputFile("", torch_segments(checkpoint))], single_file=True)


def _for_deepspeed(contents: Contents, options: WriteOptions) -> Output:
    if not contents.optimizers or contents.rest.get("lightning", {}).get("compiled"):
        raise UnsupportedError(f"{contents.url} has no optimizer, or is of a compiled module; leave out --set layout")
    checkpoint = _checkpoint_of(replace(contents, optimizers={}), options, for_deepspeed=True)
    client = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
    contents.note(f"the folder is for {LAYOUTS['deepspeed']}")
    return deepspeed.write(replace(contents, rest=client), WriteOptions("deepspeed"), tag="checkpoint")


def _checkpoint_of(contents: Contents, options: WriteOptions, *, for_deepspeed: bool = False) -> dict[Any, Any]:
    fit = contents.rest.get("trainer")
    is_fit = isinstance(fit, dict) and _VERSION_KEY in fit.get("checkpoint", ())
    if not is_fit and _VERSION_KEY not in contents.rest:
        used = rf"{MODEL}|lightning|({OPTIMIZER}|scheduler)_?\d*"
        contents.keep_only(lambda key: bool(re.fullmatch(used, key)), "Lightning's file has no place for it")
    described = contents.rest.get("lightning", {})
    tree = to_state_dict(contents, by_name=bool(described.get("by_name")), weights_only=False)
    optimizers = [key for key in _numbered(tree, OPTIMIZER) if is_optimizer(tree[key])]
    for key in optimizers:
        if tree.pop(masters_key(key), None) is not None:
            contents.leave_behind(masters_key(key), "torch's optimizers keep no master weights")
    parts = {
        "state_dict": tree.pop(MODEL),
        "optimizer_states": [_without_names(tree.pop(key)) for key in optimizers],
        "lr_schedulers": [tree.pop(key) for key in _numbered(tree, "scheduler")],
    }
    if not (optimizers or for_deepspeed):
        # Lightning then says that the file has only weights.
        del parts["optimizer_states"], parts["lr_schedulers"]
    own: dict[Any, Any]
    if is_fit:
        own = _of_fit(tree["trainer"], contents, for_deepspeed)
        if "state_dict" in own:
            cast = "; --dtype does not cast them" if options.dtype else ""
            contents.note(f"state_dict has the weights that on_save_checkpoint put there, such as an average{cast}")
    elif _VERSION_KEY in tree:
        own = {key: value for key, value in tree.items() if key != STEP}
    else:
        own = _counting_from(contents.step or 0)
    checkpoint: dict[Any, Any] = parts | tree.get("lightning", {}).get("entries", {}) | own
    for name in described.get("left_out", ()):
        contents.leave_behind(str(name), "it is an object, which is never saved; pass it to load_from_checkpoint")
    for key in _WEIGHTS:
        if key in checkpoint:
            checkpoint[key] = _as_compiled(checkpoint[key], described.get("compiled", ()))
    checkpoint["loops"] = {loop: {} for loop in _OTHER_LOOPS} | checkpoint.get("loops", {"fit_loop": {}})
    return checkpoint


def _numbered(tree: dict[Any, Any], stem: str) -> list[str]:
    found = (re.fullmatch(rf"{stem}_?(\d{{0,6}})", str(key)) for key in tree)
    return [key for _, key in sorted((int(match[1] or 0), match[0]) for match in found if match)]


def _without_names(optimizer: dict[str, Any]) -> dict[str, Any]:
    """torch would keep the names in the live groups, and then refuse a further group that has none."""
    groups = [{key: value for key, value in group.items() if key != "param_names"} for group in optimizer[GROUPS_KEY]]
    return optimizer | {GROUPS_KEY: groups}


def _of_fit(fit: dict[str, Any], contents: Contents, for_deepspeed: bool) -> dict[str, Any]:
    """Lightning's dict as the adapter saved it, with the loop as Lightning's own resume expects it."""
    checkpoint: dict[str, Any] = fit["checkpoint"]
    loop, data = checkpoint["loops"]["fit_loop"], fit["data"]
    epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    is_amid_epoch = epochs["started"] > epochs["processed"]
    if is_amid_epoch:
        checkpoint[EPOCH_BATCHES] = data["batches"]
    else:
        # Under max_steps Lightning would take the last epoch's count for the next one's.
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
    # Of the loaders that keep a position, only waypost's has moved on to the next epoch when one has ended.
    if "loader" in data and (is_amid_epoch or data["kind"] == "DataLoader"):
        loop["state_dict"]["combined_loader"] = [data["loader"]]
    elif is_amid_epoch and not batches["is_last_batch"]:
        contents.note(
            f"it is {batches['current']['completed']} batches into an epoch, and Lightning takes the rest of that "
            "epoch from the start of the loader; a checkpoint from the end of an epoch has no such gap"
        )
    accumulation = data.get("position", {}).get("accumulation", 1)
    # Under DeepSpeed, Lightning divides the loss by the accumulation a second time.
    if (factor := checkpoint.get(LOSS_DIVISOR, 1) / (accumulation if for_deepspeed else 1)) != 1:
        contents.note(
            f"stock Lightning's gradients will be {factor:g} times this run's, as DeepSpeed scales them by the "
            f"accumulation; multiply the loss by {1 / factor:g} to go on exactly"
        )
    if fit.get("unfinished"):
        contents.note("it was saved before a validation, which Lightning's own resume skips")
    if fit.get("sums") or fit.get("torchmetrics"):
        contents.leave_behind("the epoch's running metrics", "Lightning's file has no place for them")
    return checkpoint


def _counting_from(step: int) -> dict[str, Any]:
    """The least that makes Lightning's `global_step` go on from `step`."""

    def progress(*names: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(names, step), "current": dict.fromkeys(names, 0)}

    steps = progress("ready", "completed")
    fit_loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": progress("ready", "started", "completed")}
        },
    }
    return {"epoch": 0, "global_step": step, _VERSION_KEY: _VERSION, "loops": {"fit_loop": fit_loop}}


def _as_compiled(weights: dict[str, Any], compiled: list[str]) -> dict[str, Any]:
    """The weights under the names that they have in a module whose `compiled` parts went through `torch.compile`."""

    def renamed(name: str) -> str:
        for part in sorted(compiled, key=len, reverse=True) if "._orig_mod." not in name else ():
            if name.startswith(f"{part}."):
                name = f"{part}._orig_mod{name.removeprefix(part)}"
        return name

    return OrderedDict((renamed(name), value) for name, value in weights.items())
