"""Which model each optimizer of a stock folder steps, and what its parameters are called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from waypost.errors import UnsupportedError
from waypost.reshard.formats.peft.names import is_adapter_alone, take_live_names
from waypost.reshard.formats.stock.folder import StateFolder
from waypost.reshard.formats.stock.trainer_groups import names_in_trainers_groups
from waypost.reshard.model.containers import StateLevel
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents, SavedOptimizer
from waypost.reshard.model.manifest_entries import make_room_for_model, to_manifest_form, with_parameter_names
from waypost.reshard.model.optimizer_states import (
    bare_names,
    check_user_names,
    mark_own_masters,
    optimizer_of,
    saved_names,
)
from waypost.reshard.model.options import ReadOptions

Models = Mapping[str, dict[str, Any]]


def read_optimizers(
    contents: Contents,
    folder: StateFolder,
    entries: Mapping[str, str],
    of_engines: Mapping[str, SavedOptimizer],
    models: Models,
    chosen: str,
    is_trainer: bool,
    options: ReadOptions,
) -> None:
    """Put the `models`, and the optimizers whose files are `entries`, into `contents`. `chosen` becomes its model."""
    saved = {key: state for key, entry in entries.items() if (state := _state_dict(contents, folder, key, entry))}
    numbered = [key for key, state in saved.items() if not saved_names(state)]
    check_user_names(options.parameter_names, list(saved), numbered, contents.url)
    # Each optimizer, with the model that its names are of. None if each name begins with its model's key.
    found: dict[str, tuple[SavedOptimizer, str | None]] = {
        key: (one, key.replace(OPTIMIZER, MODEL)) for key, one in (contents.optimizers | dict(of_engines)).items()
    }
    for key, state in saved.items():
        given = options.names_for(key)
        is_unnamed = key in numbered and not (given or options.by_position or options.spec)
        if is_trainer and is_unnamed and (given := names_in_trainers_groups(state, contents, folder.known_arguments())):
            contents.note(f"{key} numbers its parameters; they are named by the Trainer's two groups and the shapes")
        if key == OPTIMIZER and is_adapter_alone(contents.model):
            take_live_names(contents, bare_names(saved_names(state) or given or ()).values())
            models = {**models, MODEL: contents.model}
        owner = _owner(key, saved_names(state) or given, models)
        weights = models[owner] if owner else {f"{k}/{name}": it for k in models for name, it in models[k].items()}
        found[key] = optimizer_of(state, key, replace(contents, model=weights), given), owner
    contents.model, contents.optimizers = models[chosen], {}
    contents.rest |= {key: StateLevel(model.items()) for key, model in models.items() if key != chosen and model}
    make_room_for_model(contents)
    # The key that each model has now.
    keys = {key: key for key in models} | {MODEL: "saved_model"} | {chosen: MODEL}
    for key, (optimizer, owner) in found.items():
        places = {name: (owner, name) if owner else name.partition("/")[::2] for name in optimizer.names}
        if optimizer.is_named and owner != chosen and all(model in keys for model, _ in places.values()):
            paths = {name: (keys[model], own) for name, (model, own) in places.items()}
            if any(model != MODEL for model, _ in paths.values()):
                full = {name: "/".join(path) for name, path in paths.items()}
                contents.rest[key] = to_manifest_form(_renamed(optimizer, full), {full[n]: paths[n] for n in paths})
                continue
            optimizer = _renamed(optimizer, {name: own for name, (_, own) in paths.items()})
        contents.optimizers[key] = optimizer
        if key in saved:
            mark_own_masters(contents.originals, key, optimizer)


def _state_dict(contents: Contents, folder: StateFolder, key: str, entry: str) -> dict[Any, Any] | None:
    """An optimizer that cannot be converted is left behind, so that the model still can be."""
    try:
        if (state := folder.read_optimizer(entry, contents)) is None:
            contents.leave_behind(key, f"{entry} is not laid out as the state of torch's optimizers is")
        return state
    except UnsupportedError as error:
        contents.leave_behind(key, str(error))
        return None


def _owner(key: str, names: Sequence[str] | None, models: Models) -> str | None:
    """The model that has all these parameters, preferring that of the optimizer's own index, as FSDP pairs them."""
    paired = key.replace(OPTIMIZER, MODEL)
    if len(models) == 1 and not (names and all(name.startswith(f"{MODEL}/") for name in names)):
        return MODEL
    if not names or all(name.partition("/")[0] in models for name in names):
        return None
    candidates = sorted(models, key=paired.__ne__)
    bare = {*bare_names(names).values()}
    return next((model for model in candidates if bare <= models[model].keys()), candidates[0])


def _renamed(optimizer: SavedOptimizer, names: Mapping[str, str]) -> SavedOptimizer:
    slots = {names[name]: found for name, found in optimizer.slots.items()}
    return replace(optimizer, slots=slots, groups=with_parameter_names(optimizer.groups, names))
