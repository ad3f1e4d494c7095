"""Writing DeepSpeed's universal form, which ZeRO-1, 2 and 3 load at any world size."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.torch_writer import PickleInstance, torch_segments
from waypost.reshard.formats.deepspeed import layout
from waypost.reshard.formats.deepspeed.layout import ENGINE, ENGINE_KEYS, STEPS, RankFile, model_file, number_in
from waypost.reshard.formats.deepspeed.partitions import INNER
from waypost.reshard.formats.deepspeed.unpartitioned import COMMON_FILE, MASTER_FILE, PARAM
from waypost.reshard.formats.deepspeed.weights import INFO
from waypost.reshard.model.arithmetic import FLOATS, cast, is_near, step_tensor
from waypost.reshard.model.contents import MASTER, MODEL, STEP, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.optimizer_states import merged_groups
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor, Zeros
from waypost.universal_format.manifest import GROUPS_KEY
from waypost.universal_format.values import Size

# The DeepSpeed release whose layout is written. DeepSpeed refuses a checkpoint that names none.
_RELEASE, _UNIVERSAL_VERSION = "0.20.3", 0.4
_SCALER_CLASS = "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"
_ADAM_SLOTS = {"exp_avg", "exp_avg_sq"}
_WEIGHTS_ALONE = "to convert the weights alone, add --only model"


def write(contents: Contents, options: WriteOptions, tag: str | None = None) -> Output:
    weights = contents.weights
    if not weights:
        raise UnsupportedError(f"DeepSpeed needs a model, and {contents.url} has none; name its key with --model")
    optimizer = _the_optimizer(contents)
    groups = [group for group in merged_groups(optimizer) if group.parameters]
    masters = _masters(contents, optimizer)
    saved = {name: {MASTER_FILE: {PARAM: master}} for name, master in masters.items()}
    steps = [_add_moments(saved, group, optimizer, contents) for group in groups]
    if any(len(files) > 1 for files in saved.values()):
        common = {COMMON_FILE: _common_state(groups, steps, contents)}
    else:
        common, groups = {}, []
        contents.note(
            "there is no optimizer state to write, so DeepSpeed must load it with load_module_only=True or "
            "load_optimizer_states=False"
        )
    if RankFile(contents.url, dict(_engine_state(contents))).setting("zero_optimization", "round_robin_gradients"):
        contents.note("resume without round_robin_gradients, with which DeepSpeed's universal loader mixes weights up")
    step = contents.step if contents.step is not None else int(next(filter(None, steps), 0))
    tag = tag or f"global_step{step}_universal"
    files = {f"{_folder_name(name)}/{kind}.pt": value for name, held in saved.items() for kind, value in held.items()}
    files = {f"{layout.UNIVERSAL_FOLDER}/{path}": value for path, value in (files | common).items()}
    files |= _model_files(contents, groups, step, tag)
    laid_out = [OutputFile(f"{tag}/{path}", torch_segments(value)) for path, value in files.items()]
    return Output.closed_by(laid_out, [(layout.LATEST_UNIVERSAL, tag.encode())])


def _the_optimizer(contents: Contents) -> SavedOptimizer:
    if len(contents.optimizers) > 1:
        raise UnsupportedError(
            f"DeepSpeed has one optimizer, and {contents.url} has {some_of(contents.optimizers)}; keep one of them "
            f"with --only {MODEL} --only {next(iter(contents.optimizers))}"
        )
    for key, optimizer in contents.optimizers.items():
        if not optimizer.is_named:
            raise UnsupportedError(
                f"DeepSpeed needs the names of the parameters of {key}, which {contents.url} only numbers; list them "
                f"with --parameter-names, or {_WEIGHTS_ALONE}"
            )
        names = [name for group in optimizer.groups for name in group.parameters]
        if unknown := {*optimizer.names} - contents.weights.keys():
            raise MismatchError(f"{key} in {contents.url} has {some_of(sorted(unknown), 4)}, which the model lacks")
        if loose := optimizer.slots.keys() - {*names}:
            raise UnsupportedError(f"no group of {key} has {some_of(sorted(loose), 4)}; {_WEIGHTS_ALONE}")
        take_engine_state(contents, optimizer)
        if optimizer.extra:
            contents.leave_behind(f"{some_of(optimizer.extra)} of {key}", "DeepSpeed keeps only slots and groups")
            optimizer.extra = {}
        return optimizer
    return SavedOptimizer()


def take_engine_state(contents: Contents, optimizer: SavedOptimizer) -> None:
    """Move the counters and the scheduler, which a live engine saves in its optimizer, to keys of their own."""
    if not isinstance(live := optimizer.extra.get(ENGINE), dict):
        return
    optimizer.extra = {key: value for key, value in optimizer.extra.items() if key != ENGINE}
    contents.rest.setdefault(ENGINE, {key: live[key] for key in ENGINE_KEYS if key in live})
    if live.get(layout.SCHEDULER) is not None:
        contents.rest.setdefault(layout.SCHEDULER, live[layout.SCHEDULER])
    if live.get(layout.LOSS_SCALER) or live.get("grad_scaler"):
        contents.leave_behind("the loss scale", "it is saved without its settings, and the next run finds it anew")


def _masters(contents: Contents, optimizer: SavedOptimizer) -> dict[str, Tensor]:
    """A master for every float under every name. Only the live model knows its parameters, and a tie's owner."""
    weights, masters = contents.weights, {}
    known = {id(weights[name]): slots[MASTER] for name, slots in optimizer.slots.items() if MASTER in slots}
    for name, weight in weights.items():
        if weight.dtype in FLOATS:
            masters[name] = _as_float32(known.get(id(weight), weight), weight, f"the master of {name}", contents)
            # DeepSpeed resumes from the masters alone, so stale ones would undo all training since.
            if id(weight) in known and not is_near(weight, masters[name]):
                raise MismatchError(
                    f"{name} in {contents.url} is not its master weight rounded, so one of them is stale; take the "
                    f"masters with --master, or {_WEIGHTS_ALONE}"
                )
    return masters


def _as_float32(slot: Any, weight: Tensor, what: str, contents: Contents) -> Tensor:
    if not isinstance(slot, Tensor) or slot.shape != weight.shape or slot.dtype not in FLOATS:
        raise UnsupportedError(
            f"{what} is not one float for each element of the parameter, so ZeRO cannot cut it; {_WEIGHTS_ALONE}"
        )
    if slot.dtype == "float64":
        contents.note("float64 is rounded to float32, in which DeepSpeed keeps master weights and moments")
    return cast(slot, "float32", what)


def _add_moments(
    saved: dict[str, Any], group: ParamGroup, optimizer: SavedOptimizer, contents: Contents
) -> float | None:
    """Add a group's slots to `saved`, and return its step. ZeRO steps a group as one tensor, so all must match."""
    held = {name: optimizer.slots.get(name, {}) for name in group.parameters}
    kinds = dict.fromkeys(kind for slots in held.values() for kind, value in slots.items() if value is not None)
    kinds.pop(MASTER, None)
    steps = {number_in(slots[STEP]): name for name, slots in held.items() if slots.get(STEP) is not None}
    if len(steps) > 1:
        (one, first), (other, second) = list(steps.items())[:2]
        raise UnsupportedError(
            f"DeepSpeed counts the steps of a group together, but {first} has had {one} and {second} {other}; "
            f"{_WEIGHTS_ALONE}"
        )
    step = next(iter(steps), None)
    if invalid := [kind for kind in kinds if kind == MASTER_FILE or not re.fullmatch(r"\w{1,200}", str(kind))]:
        slot_name = str(invalid[0])[:100]
        raise UnsupportedError(f"the optimizer's slot {slot_name!r} cannot be a file's name; {_WEIGHTS_ALONE}")
    for name, slots in held.items():
        weight = contents.model[name]
        if name not in saved:  # it is not a float, so it has no master
            raise UnsupportedError(f"the parameter {name} is {weight.dtype}, and ZeRO cuts floats; {_WEIGHTS_ALONE}")
        for kind in kinds:
            if kind == STEP:
                saved[name][STEP] = _step_value(step, group)
                continue
            if (slot := slots.get(kind)) is None:
                contents.note("parameters that the optimizer has never stepped get moments of zero")
                slot = Zeros("float32", weight.shape)
            if getattr(slot, "dtype", None) in ("bfloat16", "float16"):
                contents.note("the moments are widened to float32, in which DeepSpeed keeps them")
            saved[name][kind] = {PARAM: _as_float32(slot, weight, f"{kind} of {name}", contents)}
    if kinds and kinds.keys() - {STEP} != _ADAM_SLOTS:
        contents.note("ZeRO-3 restores only Adam's two moments, so resume this optimizer under ZeRO-1 or 2")
    return step


def _step_value(step: float | None, group: ParamGroup) -> Any:
    """DeepSpeed's own optimizers, which have `bias_correction`, count in an int; torch's need a tensor."""
    return step if step is None or "bias_correction" in group.options else step_tensor(step)


def _common_state(groups: Sequence[ParamGroup], steps: Sequence[float | None], contents: Contents) -> dict[str, Any]:
    # ZeRO-3 gives every group the options of the first, so there it gets only those that all have alike.
    shared = {key: value for key, value in groups[0].options.items() if all(key in one.options for one in groups)}
    alike = {key: value for key, value in shared.items() if all(_is_equal(value, one.options[key]) for one in groups)}
    if differing := sorted({key for group in groups for key in group.options} - alike.keys(), key=str):
        contents.note(f"under ZeRO-3 the groups keep the {some_of(differing)} that the resuming script gives them")
    if len(groups) > 1:
        contents.note(
            "under ZeRO-3 DeepSpeed gives all groups one step tensor, which each would advance; after load_checkpoint, "
            'give each state of engine.optimizer.optimizer a copy of its "step"'
        )
    if len(set(steps)) > 1:
        contents.note("the groups have had different numbers of steps, and ZeRO-3 gives them all that of the first")
    inner = {
        "state": {at: {STEP: _step_value(step, groups[at])} for at, step in enumerate(steps) if step is not None},
        GROUPS_KEY: [alike | {"params": [at]} for at in range(len(groups))],
    }
    packed = [group.options | {"params": [at]} for at, group in enumerate(groups)]
    common: dict[str, Any] = {"ds_version": _RELEASE, GROUPS_KEY: packed, INNER: inner}
    scaler = _engine_state(contents).get(layout.LOSS_SCALER)
    if isinstance(scaler, dict) and any(weight.dtype == "float16" for weight in contents.weights.values()):
        common |= {layout.LOSS_SCALER: PickleInstance(_SCALER_CLASS, scaler), "dynamic_loss_scale": True}
    elif scaler is not None:
        contents.leave_behind("the loss scale", "the model is not float16")
    return common


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and first.numel == 1:
        return number_in(first) == number_in(second)
    return bool(first == second)


def _engine_state(contents: Contents) -> Mapping[Any, Any]:
    return found if isinstance(found := contents.rest.get(ENGINE), dict) else {}


def _model_files(contents: Contents, groups: Sequence[ParamGroup], step: int, tag: str) -> dict[str, Any]:
    """The model file for ZeRO-1 and 2, and the one for ZeRO-3, which has another name and gives only the buffers."""
    weights, engine = contents.weights, _engine_state(contents)
    trained = {id(weights[name]) for group in groups for name in group.parameters}
    untrained = {name: value for name, value in contents.model.items() if id(value) not in trained}
    if frozen := [name for name in untrained if name in weights and weights[name].dtype in FLOATS and trained]:
        contents.note(
            f"DeepSpeed restores no frozen parameter from a universal checkpoint; if any of {some_of(frozen, 3)} is "
            f'one, load "module" of {tag}/{model_file(0)} into the model before deepspeed.initialize'
        )
    state = {
        "optimizer": None,
        "param_shapes": [{name: Size(weights[name].shape) for name in group.parameters} for group in groups],
        "shared_params": contents.ties(),
        "skipped_steps": 0,
        STEPS: step,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _RELEASE,
        INFO: {"universal_checkpoint_version": _UNIVERSAL_VERSION},
    }
    state |= {key: engine[key] for key in ENGINE_KEYS if key in engine} | _scheduler_and_client(contents)
    return {
        model_file(0): {"module": OrderedDict(contents.model), **state},
        model_file(0, 0): {"module": OrderedDict(untrained), **state},
    }


def _scheduler_and_client(contents: Contents) -> dict[Any, Any]:
    rest = {key: value for key, value in contents.rest.items() if key != STEPS}
    if _engine_state(contents):
        del rest[ENGINE]
    if isinstance(listed := rest.get("lr_schedulers"), list) and len(listed) == 1:  # Lightning's
        rest.setdefault("lr_scheduler", listed[0])
    scheduler = rest.pop("lr_scheduler" if "lr_scheduler" in rest else layout.SCHEDULER, None)
    for key in [key for key in rest if key in (*layout.LAYOUT_KEYS, *ENGINE_KEYS)]:
        contents.leave_behind(str(key), "DeepSpeed has its own key of that name")
        del rest[key], contents.rest[key]
    return {"lr_scheduler": scheduler, **rest}


def _folder_name(name: str) -> str:
    encoded = name.encode(errors="ignore")
    if name in ("", ".", "..", COMMON_FILE) or re.search(r"[/\0]", name) or encoded.decode() != name or encoded[255:]:
        raise UnsupportedError(f"DeepSpeed names a folder after each parameter, and {name[:200]!r} cannot be one")
    return name
