"""Reading a Trainer's `checkpoint-N`, or a folder of Accelerate's `save_state`, as one checkpoint.

The keys are those that waypost's adapters save under: `model`, `optimizer`, `scheduler`, `scaler` and `registered`,
and then `model_1` and so on.
"""

import re
from collections.abc import Iterable
from typing import Any

from waypost.errors import NotFoundError, did_you_mean, some_of
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.side_files import CONFIG_FILE, adapter_folders_in, find_config, side_files_in
from waypost.reshard.files.state_dict_reader import sanitize, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.formats.hf import reader as hf
from waypost.reshard.formats.peft.names import leave_base_alone
from waypost.reshard.formats.registry import DEEPSPEED, PEFT, format_in
from waypost.reshard.formats.stock.folder import (
    ARGUMENTS_FILE,
    FSDP_MODEL,
    STATE_FILE,
    StateFolder,
    counted_steps,
    name_at,
    step_in_name,
)
from waypost.reshard.formats.stock.generators import ACCELERATE_KEYS, TRAINER_KEYS, read_generators, trainer_file
from waypost.reshard.formats.stock.optimizers import read_optimizers
from waypost.reshard.model.contents import MODEL, OPTIMIZER, TRAINER_STATE, Contents
from waypost.reshard.model.options import ReadOptions

_INDEX = r"(?:_([1-9]\d{0,5}))?"
# The files that hold one object's `state_dict()`, by the stem of their key. The group is the object's index.
_OBJECTS = {
    "scheduler": rf"scheduler{_INDEX}\.(?:bin|pt)",
    "scaler": r"scaler()\.pt",
    "registered": r"custom_checkpoint_(\d{1,6})\.pkl",
    "dataloader": rf"dl_state_dict{_INDEX}\.bin",
    "sampler": rf"sampler{_INDEX}\.bin",
}
_RANDOM_STATES = r"random_states_(\d{1,6})\.pkl"
_GENERATORS = rf"{_RANDOM_STATES}|rng_state(_\d+)?\.pth"
_SETTINGS = (ARGUMENTS_FILE, "waypost_state.json", "entropy_ctrl_state.json")
_MODELS = rf"(?:{FSDP_MODEL}|pytorch_model|model)(?:_(\d{{1,6}}))?(?:_rank\d+)?(?:\.bin|\.safetensors)?"
_WEIGHTS = r"(pytorch_|adapter_)?model.*\.(safetensors|bin)(\.index\.json)?"
# They hold no state.
_IGNORED = r"\..*|README\.md|latest(_universal)?|zero_to_fp32\.py"


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    folder = StateFolder(source.folder)
    names = source.folder.names()
    is_trainer = not folder.count(_RANDOM_STATES) and any(
        name in (STATE_FILE, ARGUMENTS_FILE, "optimizer.pt") or name.startswith("rng_state") for name in names
    )
    patterns = re.compile("|".join([*_OBJECTS.values(), _GENERATORS]))
    small = [name for name in names if patterns.fullmatch(name) or name in (STATE_FILE, *_SETTINGS)]
    contents = _read_models_and_optimizers(folder, small, is_trainer, options)
    # A restore goes by this beginning when it passes over the Trainer's log.
    contents.format = f"{'Trainer' if is_trainer else 'Accelerate'}, {contents.format}"
    _read_objects(contents, folder)
    if is_trainer:
        _read_progress(contents, folder)
    else:
        files = [f"random_states_{rank}.pkl" for rank in range(folder.count(_RANDOM_STATES) or 1)]
        read_generators(contents, folder.files, files, ACCELERATE_KEYS)
    if contents.step is None:
        contents.step = _step_of(contents, folder)
    for name in filter(folder.has, _SETTINGS if is_trainer else (*_SETTINGS, STATE_FILE)):
        contents.leave_behind(name, "it holds the Trainer's settings")
    sizes = {name: source.folder.size(name) for name in small}
    contents.stock_files["trainer" if is_trainer else "accelerate"] = {
        name: StridedTensor(FileRange(source.folder, name, 0, size), "uint8", (size,)) for name, size in sizes.items()
    }
    return contents


def _read_models_and_optimizers(
    folder: StateFolder, small: list[str], is_trainer: bool, options: ReadOptions
) -> Contents:
    entries = {name_at(OPTIMIZER, at): entry for at, entry in _optimizer_entries(folder)}
    others = {at: entry for at in _indexes(folder, _MODELS) if at and (entry := folder.model_entry(at))}
    engines = {
        at: name for at in _indexes(folder, r"pytorch_model(?:_(\d{1,6}))?") if (name := folder.engine_folder(at))
    }
    taken = {*small, *engines.values()}
    taken.update(name for entry in (*entries.values(), *others.values()) for name in folder.files_of(entry))
    chosen = _chosen_model(options, {*others, *engines}, folder.files.url)

    def add_state(contents: Contents, _: Folder | None = None, __: ReadOptions | None = None) -> list[str]:
        models = {name_at(MODEL, at): folder.read_model(entry, contents) for at, entry in others.items()}
        states: dict[str, Any] = {}
        for at, name in engines.items():
            if at:
                models[name_at(MODEL, at)] = _further_engine(contents, folder.read_engine(name, options), at, states)
        read_optimizers(
            contents, folder, entries, states, {MODEL: contents.model} | models, chosen, is_trainer, options
        )
        return []

    rest = folder.without(taken)
    found = format_in(rest) or (PEFT if adapter_folders_in(rest) else None)
    if (engine := folder.engine_folder(0)) or found is DEEPSPEED:
        # The Trainer's `latest` names its engine's folder, and Accelerate's that of the last model.
        follows_latest = found is DEEPSPEED and 0 not in engines
        contents = DEEPSPEED.read(SourceLocation(rest if follows_latest or not engine else rest.sub(engine)), options)
        taken.add(contents.url.rpartition("/")[2])
        contents.layout, contents.url = "deepspeed", folder.files.url
    elif found is not None and not folder.is_fsdp:
        if found.name == "hf":
            return hf.read(SourceLocation(rest), options, add_state)
        add_state(contents := found.read(SourceLocation(rest), options))
        return contents
    else:
        contents = Contents("", folder.files.url)
        taken.update(_read_first_model(contents, folder, rest.names(), is_trainer))
    contents.side_files = side_files_in(folder.files)
    find_config(contents, folder.files, options)
    leave_base_alone(contents, options)
    add_state(contents)
    _leave_unread(contents, (name for name in folder.files.names() if name not in {*taken, *contents.side_files}))
    return contents


def _read_first_model(contents: Contents, folder: StateFolder, unread: list[str], is_trainer: bool) -> list[str]:
    """Fill in the model and the layout, and return the names that were read."""
    if (entry := folder.model_entry(0)) is None:
        if is_trainer or all(re.fullmatch(_IGNORED, name) or name == CONFIG_FILE for name in unread):
            raise NotFoundError(f"{contents.url} has a run's state and no weights; copy the folder whole")
        contents.format = "with no model's file"
        contents.leave_behind(MODEL, "a save hook has written the weights in its own way; give their file or folder")
        return []
    contents.model = folder.read_model(entry, contents)
    if entry.startswith(FSDP_MODEL):
        is_full = entry == f"{FSDP_MODEL}.bin"
        contents.layout = "fsdp_full" if is_full else "fsdp_sharded"
        contents.format = f"FSDP with {'FULL' if is_full else 'SHARDED'}_STATE_DICT"
    else:
        contents.may_omit_tied_head = entry.endswith(".safetensors")
        contents.format = "safetensors" if contents.may_omit_tied_head else ".bin"
    return folder.files_of(entry)


def _further_engine(contents: Contents, engine: Contents, index: int, states: dict[str, Any]) -> dict[str, Any]:
    """Take over what the DeepSpeed engine of a later model holds. Returns its weights, and adds its optimizer."""
    states |= {name_at(key, index): optimizer for key, optimizer in engine.optimizers.items()}
    contents.rest |= {name_at(str(key), index): value for key, value in engine.rest.items()}
    for name, why in engine.left_behind:
        contents.leave_behind(name_at(name, index) if name == OPTIMIZER else name, why)
    for note in engine.notes:
        contents.note(note)
    return engine.model


def _chosen_model(options: ReadOptions, indexes: Iterable[int], url: str) -> str:
    keys = [name_at(MODEL, index) for index in sorted({0, *indexes})]
    if (chosen := options.model or MODEL) not in keys:
        raise NotFoundError(f"{url} has no key {chosen!r}{did_you_mean(chosen, keys)}")
    return chosen


def _indexes(folder: StateFolder, pattern: str) -> list[int]:
    found = filter(None, map(re.compile(pattern).fullmatch, folder.files.names()))
    return sorted({int(name[1] or 0) for name in found})


def _optimizer_entries(folder: StateFolder) -> list[tuple[int, str]]:
    indexes = _indexes(folder, rf"{OPTIMIZER}(?:_(\d{{1,6}}))?(?:_rank\d+)?(?:\.bin|\.pt)?")
    return [(index, entry) for index in indexes if (entry := folder.optimizer_entry(index))]


def _leave_unread(contents: Contents, names: Iterable[str]) -> None:
    unread = [name for name in names if not re.fullmatch(_IGNORED, name)]
    if copies := [name for name in unread if re.fullmatch(_WEIGHTS, name) and contents.model]:
        contents.leave_behind(some_of(copies, 12), "the model was read from the files that the run resumes from")
    if others := [name for name in unread if name not in copies]:
        contents.leave_behind(some_of(others, 12), "it is no part of the state that the framework itself saves")


def _read_objects(contents: Contents, folder: StateFolder) -> None:
    for stem, pattern in _OBJECTS.items():
        for found in filter(None, map(re.compile(pattern).fullmatch, folder.files.names())):
            key, saved = name_at(stem, int(found[1] or 0)), read_torch(folder.files, found[0])
            if stem == "sampler" and isinstance(saved, OpaqueObject):
                # The sampler is pickled whole, with its data set. These two decide its order.
                saved = {name: saved.fields.get(name) for name in ("initial_seed", "epoch")}
            contents.rest[key] = sanitize(saved, (key,), contents)


def _read_progress(contents: Contents, folder: StateFolder) -> None:
    if folder.has(STATE_FILE):
        state = folder.files.json(STATE_FILE)
        contents.rest[TRAINER_STATE] = sanitize(state, (TRAINER_STATE,), contents)
        contents.step = step_in(state) if contents.step is None else contents.step
    ranks = min(folder.trainer_ranks(folder.known_arguments()), 1 << 20)
    read_generators(contents, folder.files, [trainer_file(rank, ranks) for rank in range(ranks)], TRAINER_KEYS)


def _step_of(contents: Contents, folder: StateFolder) -> int | None:
    """Accelerate records no step. A scaler skips some, which the optimizer then does not count."""
    optimizer = None if "scaler" in contents.rest else contents.optimizers.get(OPTIMIZER)
    counted = counted_steps(optimizer) if optimizer else None
    return step_in_name(folder.files.url.rstrip("/").rpartition("/")[2]) if counted is None else counted
