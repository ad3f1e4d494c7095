"""Fills the live model, optimizer and other objects from a stock folder, on any number of ranks."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch.optim import Optimizer

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.device import streams
from waypost.checkpoint.reports import ROOT, RestoreReport
from waypost.checkpoint.state import statefuls
from waypost.checkpoint.state.generators import restore_generators, seed_new_rank
from waypost.checkpoint.torch_compat.tensors import is_dtensor
from waypost.errors import CorruptError, MismatchError, WaypostError, reworded, some_of
from waypost.integrations.stock.folder import StockFolder
from waypost.integrations.stock.names import LiveNames
from waypost.reshard.formats.stock.folder import name_at
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, Contents
from waypost.reshard.model.manifest_entries import flatten
from waypost.reshard.model.optimizer_states import is_optimizer
from waypost.reshard.reader import FlatReader

_SCHEDULER = "scheduler"


@dataclass
class Wanted:
    """What to take from a folder.

    `objects` are under the keys that the adapters save them by: model, optimizer, scheduler, scaler and registered,
    and then model_1 and so on. `is_sharded` says that FSDP or DeepSpeed has prepared them.
    """

    objects: Mapping[str, Any]
    is_sharded: bool
    skip: Sequence[str] = ()
    strict: bool = True

    def skips(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.skip)

    def of(self, kind: str) -> Iterator[tuple[str, int, Any]]:
        """The key, index and object of each one of a kind that is not skipped."""
        for key, live in self.objects.items():
            if (found := re.fullmatch(rf"{kind}(?:_(\d+))?", key)) and not self.skips(key):
                yield key, int(found[1] or 0), live

    def small_files(self, folder: StockFolder) -> dict[str, str]:
        """By key, the file of each object that is neither a model nor an optimizer."""
        files = {key: "scaler.pt" for key, _, _ in self.of("scaler")}
        files |= {key: f"custom_checkpoint_{index}.pkl" for key, index, _ in self.of("registered")}
        for key, index, _ in self.of(_SCHEDULER):
            names = [name_at(_SCHEDULER, index, suffix) for suffix in (".bin", ".pt")]
            engine = folder.deepspeed(index)
            if any(map(folder.has, names)) or not (engine and _SCHEDULER in engine.rest):
                files[key] = next(filter(folder.has, names), names[folder.has("trainer_state.json")])
        return files


def check_whole(folder: StockFolder, wanted: Wanted, *, with_weights: bool = True) -> None:
    """Raise CorruptError unless the folder has all that is wanted. No tensor is read."""
    for key, index, _ in wanted.of(MODEL) if with_weights else ():
        if folder.weights(index) is None and not folder.adapters():
            raise CorruptError(f"{folder.path} has no weights of {key}")
    for _, index, _ in wanted.of(OPTIMIZER):
        folder.check_optimizer(index)
    for key, file in wanted.small_files(folder).items():
        # A run may have begun to use fp16 since.
        if key != "scaler" or folder.has(file):
            folder.check(file)


@dataclass
class _Plan:
    # Each state that waypost's own restore fills, with what it is filled from and the model's names.
    by_name: list[tuple[dict[str, Any], Contents, LiveNames]] = field(default_factory=list)
    # By key, what is given to an object's `load_state_dict`.
    state_dicts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def load_folder(
    checkpointer: Checkpointer, folder: StockFolder, wanted: Wanted, check: Callable[[], None] = lambda: None
) -> RestoreReport:
    """Collective. Fill the wanted objects. `check` runs on every rank before anything is changed."""
    engine, plan, began, outcome = engine_of(checkpointer), _Plan(), monotonic(), "Nothing was changed"

    def prepare() -> None:
        check()
        _plan(plan, folder, wanted)

    def apply() -> None:
        for key, state in plan.state_dicts.items():
            statefuls.load_stateful(wanted.objects[key], state, key)

    try:
        engine.check_on_every_rank("reading it", prepare)
        # Only a pattern that goes below a top-level key is left to match.
        skip = [pattern for pattern in wanted.skip if pattern.startswith((f"{MODEL}/", f"{OPTIMIZER}/", "*"))]
        for state, contents, names in plan.by_name:
            reader = FlatReader(flatten(contents), contents.url, folder.files.storage.read_threads, contents)
            fill = engine.match_foreign(reader, state, skip, partial(_check_names, names, wanted.strict, plan.notes))
            outcome = "The state is partly overwritten; rebuild it"
            fill()
        engine.check_on_every_rank("applying it", apply)
    except WaypostError as error:
        raise reworded(error, f"cannot load {folder.path}: {error}. {outcome}") from error.__cause__
    seconds = monotonic() - began
    return RestoreReport(
        found=True, url=str(folder.path), committed=True, level=ROOT, notes=plan.notes, seconds=seconds
    )


def _plan(plan: _Plan, folder: StockFolder, wanted: Wanted) -> None:
    for key, file in wanted.small_files(folder).items():
        if key == "scaler" and not folder.has(file):
            plan.notes.append("the gradient scaler begins anew: the folder has none")
            continue
        saved = plan.state_dicts[key] = folder.load(file)
        if key.startswith(_SCHEDULER):
            live = wanted.objects[key]
            try:
                statefuls.check_stateful(live, live.state_dict(), saved, complete=True)
            except MismatchError as error:
                raise MismatchError(f"{key} does not fit: {error}") from None
    parts = {index: _model_part(folder, index, model) for _, index, model in wanted.of(MODEL)}
    for key, index, optimizer in wanted.of(OPTIMIZER):
        own = folder.optimizer_file(index)
        if own and not (wanted.is_sharded or folder.is_sharded(index) or _has_dtensors(optimizer)):
            # The optimizer's own loading also knows low-bit and factored state.
            plan.state_dicts[key] = _checked_optimizer(folder.load(own), optimizer, key)
            continue
        if index not in parts:
            raise MismatchError(f"{key} is sharded, and can be loaded only together with {name_at(MODEL, index)}")
        state, contents, names = parts[index]
        state[OPTIMIZER], contents.optimizers[OPTIMIZER] = optimizer, folder.optimizer(index)
        if (engine := folder.deepspeed(index)) is not None:
            contents.rest |= engine.rest
            _take_masters(contents, names)
    for key, index, scheduler in wanted.of(_SCHEDULER):
        if key not in plan.state_dicts and index in parts:
            parts[index][0][_SCHEDULER] = scheduler
    plan.by_name += parts.values()


def _model_part(folder: StockFolder, index: int, model: Any) -> tuple[dict[str, Any], Contents, LiveNames]:
    names, weights = LiveNames(model), folder.weights(index)
    if weights is not None:
        weights = names.of_model(weights)
    elif adapters := folder.adapters():
        if not names.adapters:
            raise MismatchError("it holds only a PEFT adapter, and the model has none; give the model its adapter")
        weights = {key: it for name, saved in adapters.items() for key, it in names.of_adapter(saved, name).items()}
    else:
        raise CorruptError(f"it has no weights of {name_at(MODEL, index)}")
    return {MODEL: model}, Contents("", str(folder.path), names.with_ties(weights)), names


def _take_masters(contents: Contents, names: LiveNames) -> None:
    """Give a parameter that is now in fp32 its master weights, and not their rounded copy."""
    masters = {
        id(contents.model[name]): slots[MASTER]
        for name, slots in contents.optimizers[OPTIMIZER].slots.items()
        if MASTER in slots and name in contents.model and getattr(names.tensors.get(name), "dtype", 0) is torch.float32
    }
    contents.model = {name: masters.get(id(weight), weight) for name, weight in contents.model.items()}


def _has_dtensors(optimizer: Optimizer) -> bool:
    return any(is_dtensor(parameter) for group in optimizer.param_groups for parameter in group["params"])


def _checked_optimizer(saved: Any, optimizer: Optimizer, key: str) -> Any:
    """`load_state_dict` goes by position, and would take the state of other parameters or another optimizer."""
    if not is_optimizer(saved):
        return saved
    groups = saved["param_groups"], optimizer.param_groups
    then, now = ([len(group["params"]) for group in it] for it in groups)
    if then != now:
        raise MismatchError(f"{key} had groups of {then} parameters, and now has groups of {now}")
    for before, live in zip(*groups, strict=True):
        if before.keys() - live.keys() - {"initial_lr"} and (lacking := live.keys() - before.keys() - {"param_names"}):
            raise MismatchError(f"{key} was another kind of optimizer, with no {some_of(sorted(lacking))}")
        for number, parameter in zip(before["params"], live["params"], strict=True):
            slots = saved["state"].get(number, {})
            shapes = [
                list(slots[name].shape) for name in ("exp_avg", "momentum_buffer") if torch.is_tensor(slots.get(name))
            ]
            if shapes and shapes[0] != list(parameter.shape):
                raise MismatchError(f"parameter {number} of {key} had shape {shapes[0]}, and has {[*parameter.shape]}")
    return saved


def _check_names(names: LiveNames, strict: bool, notes: list[str], missing: list[str], unexpected: list[str]) -> None:
    prefix = f"{MODEL}/"
    missing = [it for it in missing if not (it.startswith(prefix) and names.may_be_absent(it.removeprefix(prefix)))]
    # Some files hold buffers that are in no `state_dict()`.
    unexpected = [name for name in unexpected if name.removeprefix(prefix) not in names.tensors]
    problems = [f"it lacks {some_of(missing)}"] if missing else []
    problems += [f"it has {some_of(unexpected)}, for which there is no place"] if unexpected else []
    if problems and strict:
        raise MismatchError("; ".join([*problems, "build the model and optimizer as the run that saved it did"]))
    notes += problems


def set_generators(saved: Mapping[str, Any], keys: Sequence[str], step: int, rank: int, ranks: int) -> list[str]:
    """Set the global generators from a rank's file, and return notes. `keys` are Python's, NumPy's, torch's and CUDA's.

    A rank beyond the `ranks` that saved passes rank 0's file, and gets a stream of its own.
    """
    python, numpy, cpu, cuda = map(saved.get, keys)
    if python is None or numpy is None or not isinstance(cpu, torch.Tensor):
        return ["the random generators were not restored: their file is not as the framework writes it"]
    states = {"python": python, "numpy": numpy, "torch": cpu.numpy().tobytes()}
    if rank >= ranks:
        seed_new_rank(states, f"{step}/{rank}")
        return []
    if isinstance(cuda, list):
        # It has every device of the node.
        index = device.index if (device := streams.current_device()) else 0
        cuda = cuda[min(index, len(cuda) - 1)] if cuda else None
    return restore_generators(states if cuda is None else states | {"cuda": cuda.numpy().tobytes()})
