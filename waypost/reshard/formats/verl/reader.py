"""Reading a verl run, one step of it, or one role of a step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, UsageError, some_of
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.side_files import CONFIG_FILE, as_file, config_file_of, find_config, side_files_in
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.formats.joined_ranks import ByRank, RankJoiner, agreed, read_ranks, shards_in
from waypost.reshard.formats.verl import layout as verl
from waypost.reshard.formats.verl.layout import CRITIC, FILES, ROLES, SCHEDULER, RoleLayout, RunLayout
from waypost.reshard.formats.verl.lora import add_adapter_config
from waypost.reshard.formats.verl.optimizer import read_optimizer
from waypost.reshard.model.arithmetic import replicated, same_bits, sample
from waypost.reshard.model.contents import GENERATORS, MODEL, OPTIMIZER, Contents, SavedOptimizer
from waypost.reshard.model.manifest_entries import to_manifest_form, with_parameter_names
from waypost.reshard.model.optimizer_states import bare_names, check_user_names, state_dict_of
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import SIDE_FOLDER, Path, name_of

_MAX_TIE_CANDIDATES = 64


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    folder = _step_folder(source.folder, options.step)
    roles = {role: folder.sub(role) for role in ROLES if role in folder.names()}
    path = folder.url.rstrip("/").split("/")
    if is_one_role := verl.has_rank_files(folder):
        # The SFT trainer saves into the step's own folder.
        roles = {
            "" if re.fullmatch(verl.STEP_FOLDER, path[-1]) else CRITIC if path[-1] == CRITIC else verl.ACTOR: folder
        }
    if not roles:
        _refuse_other_backend(folder)
    main = next(iter(roles))
    if options.model not in (None, MODEL):
        if (main := options.model or "") not in roles:
            raise NotFoundError(f"{folder.url} has no role {main!r}; it has {some_of(filter(None, roles)) or 'none'}")
        others, roles = [role for role in roles if role != main], {main: roles[main]}
    else:
        others = []
    check_user_names(options.parameter_names, [OPTIMIZER, verl.CRITIC_OPTIMIZER][: len(roles)], [OPTIMIZER], folder.url)
    run = RunLayout(main, {role: RoleLayout() for role in roles})
    contents = _read_role(roles[main], main, OPTIMIZER, run.roles[main], options)
    contents.url, contents.source_layout = folder.url, run
    contents.parameters |= {"wrap", "buffers", "parameters"}
    steps = filter(None, (re.fullmatch(verl.STEP_FOLDER, part) for part in path[-2 if is_one_role else -1 :]))
    contents.step = next((int(found[1]) for found in steps), options.step)
    if len(roles) > 1:
        _add_critic(contents, roles[CRITIC], run.roles[CRITIC], options)
    for role in others:
        contents.leave_behind(role, f"--model chooses the {main}")
    if is_one_role and main:
        contents.note(f"this is one role's folder; its step's folder also has {verl.LOADER_FILE} and any other role")
    else:
        _read_loaders(contents, folder, run)
    if any(any(role.generators) for role in run.roles.values()):
        contents.leave_behind(GENERATORS, "they are each rank's own, and only --to verl has a place for them")
    return contents


def _step_folder(folder: Folder, step: int | None) -> Folder:
    """The folder itself, or for a run that of the chosen step."""
    names = folder.names()
    if verl.TRACKER not in names or verl.has_rank_files(folder):
        return folder
    if step is None:
        if not re.fullmatch(r"[0-9]{1,18}", text := folder.text(verl.TRACKER).strip()):
            raise CorruptError(f"{folder.describe(verl.TRACKER)} names no step; choose one with --step")
        step = int(text)
    if f"global_step_{step}" not in names:
        steps = sorted(int(found[1]) for name in names if (found := re.fullmatch(verl.STEP_FOLDER, name)))
        raise NotFoundError(f"{folder.url} has no global_step_{step}; choose one of {some_of(steps)} with --step")
    return folder.sub(f"global_step_{step}")


def _refuse_other_backend(folder: Folder) -> None:
    for place in ("dist_ckpt", "model"):
        if place in folder.names():
            raise UnsupportedError(f"{folder.url} is of verl's Megatron backend; give the dist_ckpt folder inside it")
    raise NotFoundError(
        f"{folder.url} has no file named like model_world_size_N_rank_R.pt; verl removes those of older steps, and a "
        "save that was cut short lacks them"
    )


def _rank_files(folder: Folder, layout: RoleLayout) -> dict[str, list[str]]:
    """Every rank's file of each kind that was saved. Sets the world size, and the strategy if it is recorded."""
    matches = [found for name in folder.names() if (found := re.fullmatch(verl.RANK_FILE, name))]
    if not matches:
        _refuse_other_backend(folder)
    config = folder.json(verl.FSDP_CONFIG) if verl.FSDP_CONFIG in folder.names() else {}
    sizes = sorted({int(found[2]) for found in matches})
    if sizes[1:]:
        raise MismatchError(
            f"{folder.url} has files of the world sizes {some_of(sizes)}, so two saves went into it; move away those "
            "that are not wanted"
        )
    layout.world_size = size = sizes[0]
    if config.get("world_size", size) != size:
        recorded = str(config["world_size"])[:40]
        raise MismatchError(f"{folder.describe(verl.FSDP_CONFIG)} has the world size {recorded}, and the files {size}")
    layout.strategy = {"1": "fsdp", "2": "fsdp2"}.get(str(config.get("FSDP_version")))
    kinds = dict.fromkeys(["model", *(found[1] for found in matches)])
    files = {kind: [verl.rank_file(kind, size, rank) for rank in range(size)] for kind in kinds}
    expected, present = [name for names in files.values() for name in names], {found[0] for found in matches}
    if missing := [name for name in expected if name not in present]:
        raise CorruptError(f"{folder.url} lacks {some_of(missing, 4)}; if ranks saved to other nodes, copy them here")
    if strays := sorted(present - {*expected}):
        raise CorruptError(f"{folder.describe(strays[0])} is of no rank of {size}")
    return files


def _read_role(folder: Folder, role: str, key: str, layout: RoleLayout, options: ReadOptions) -> Contents:
    """One role's model, scheduler, side files and optimizer, which has the given key."""
    files, contents = _rank_files(folder, layout), Contents("", folder.url)
    find_config(contents, folder, options)
    _read_model(contents, read_ranks(folder, files["model"], contents, (MODEL,)), layout, options.settings)
    if options.config is None:
        _name_value_model(contents)
    if "extra_state" in files:
        _read_extra(contents, read_ranks(folder, files["extra_state"], contents), layout)
    if "optim" in files:
        try:
            saved = read_ranks(folder, files["optim"], contents, (key,))
            contents.optimizers[key] = read_optimizer(saved, key, contents, layout, options)
        except UnsupportedError as error:
            contents.leave_behind(key, str(error))
    # Only the state's own model can be exported, so the critic beside it just carries its file.
    if verl.LORA_FILE in folder.names() and not (
        key == OPTIMIZER and add_adapter_config(contents, folder.json(verl.LORA_FILE))
    ):
        contents.rest[FILES] = {f"{role}/{verl.LORA_FILE}".lstrip("/"): _bytes_of(folder, verl.LORA_FILE)}
    version = {"fsdp": "FSDP1", "fsdp2": "FSDP2", None: "FSDP"}[layout.strategy]
    hybrid = f", fsdp_size {layout.fsdp_size}" if layout.fsdp_size > 0 else ""
    contents.format = f"verl {version}, world size {layout.world_size}{hybrid}"
    return contents


def _read_model(contents: Contents, ranks: ByRank, layout: RoleLayout, settings: Mapping[str, Any]) -> None:
    if (buffers := settings.get("buffers")) not in (None, "rank0"):
        raise UsageError(f"buffers can only be set to rank0, not {str(buffers)[:40]}")
    _read_mesh(ranks, layout)
    joined = RankJoiner(contents, buffers_of_rank_zero=bool(buffers)).join(ranks, (MODEL,))
    contents.model = model_of(joined, contents)
    names = bare_names(list(map(str, joined)))
    sharded = [names[str(name)] for name, value in ranks[0][1].items() if shards_in(value)]
    layout.parameters = sharded or verl.likely_parameters(contents.weights)
    if layout.strategy != "fsdp2":
        _restore_ties(contents, layout.parameters)
    if not sharded and "parameters" in settings:
        layout.parameters = verl.given_parameters(settings["parameters"], contents.weights, contents.url)


def _read_mesh(ranks: ByRank, layout: RoleLayout) -> None:
    """Record the mesh. FSDP1's flat pieces do not say whose they are, so each file must be of the rank in its name."""
    for rank, (where, saved) in enumerate(ranks):
        if not isinstance(saved, dict):
            raise CorruptError(f"{where} holds no state dict")
        if not (shards := shards_in(saved)):
            continue
        place = shards[0].place
        if prod(place.shape) > len(ranks) or (place.device and prod(place.shape) < len(ranks)):
            raise MismatchError(f"{where} was saved by one of {prod(place.shape)} ranks, not of {len(ranks)}")
        if place.coordinate[-1] != rank % place.shape[-1]:
            raise MismatchError(f"{where} holds shard {place.coordinate[-1]}, so it is another rank's file, renamed")
        layout.fsdp_size = place.shape[-1] if place.shape[-1] < len(ranks) else -1
        layout.device, layout.device_mesh = place.device, place.device is not None
    if not shards_in(ranks[0][1]) and ranks[1:]:
        layout.fsdp_size = 1  # FSDP1 then saves whole tensors


def _restore_ties(contents: Contents, parameters: Sequence[str]) -> None:
    """FSDP1 saves a copy under each name of a tied weight. Unless the config denies it, equal embeddings are one."""
    text = contents.config.get("text_config")
    flags = [config.get("tie_word_embeddings") for config in (contents.config, text) if isinstance(config, dict)]
    if False in flags and True not in flags:
        return
    weights = contents.weights
    outside = [name for name in parameters if len(weights[name].shape) == 2 and not re.search(r"(^|\.)\d+\.", name)]
    groups: list[list[str]] = []
    for name in [name for name in outside if not verl.is_adapter(name)][:_MAX_TIE_CANDIDATES]:
        if group := next((group for group in groups if _look_alike(weights[group[0]], weights[name])), None):
            group.append(name)
        else:
            groups.append([name])
    for group in groups:
        tied = replicated([(name, weights[name]) for name in group], f"the tied weight of {contents.url}")
        contents.model |= dict.fromkeys(group, tied)


def _look_alike(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape) or not first.numel:
        return False
    return first is second or bool((some := sample(first)).any() and same_bits(some, sample(second)))


def _name_value_model(contents: Contents) -> None:
    """verl saves a critic's config with the class of the language model from which the critic was made."""
    named = contents.config.get("architectures")
    if "score.weight" in contents.model and isinstance(named, list) and named and str(named[0]).endswith("ForCausalLM"):
        config = config_file_of(contents) | {
            "architectures": [str(named[0]).replace("CausalLM", "TokenClassification")]
        }
        contents.config, contents.side_files[CONFIG_FILE] = contents.config | config, as_file(config)


def _read_extra(contents: Contents, ranks: ByRank, layout: RoleLayout) -> None:
    if strays := [where for where, saved in ranks if not isinstance(saved, dict)]:
        raise CorruptError(f"{strays[0]} holds no dict")
    if (scheduler := agreed([(at, saved.get("lr_scheduler")) for at, saved in ranks], "the scheduler")) is not None:
        contents.rest[SCHEDULER] = scheduler
    layout.generators = [saved.get("rng") for _, saved in ranks]
    for name in ranks[0][1].keys() - {"lr_scheduler", "rng"}:
        contents.leave_behind(
            f"{name} of {ranks[0][0]}", "verl itself saves only the scheduler and the generators there"
        )


def _add_critic(contents: Contents, folder: Folder, layout: RoleLayout, options: ReadOptions) -> None:
    """Put the critic beside the actor, which is the model. A list of names, and --config, are the actor's."""
    names = options.parameter_names if isinstance(options.parameter_names, dict) else None
    settings = {name: value for name, value in options.settings.items() if name != "parameters"}
    own = replace(options, config=None, parameter_names=names, settings=settings)
    critic = _read_role(folder, CRITIC, verl.CRITIC_OPTIMIZER, layout, own)
    contents.rest[CRITIC] = critic.model
    for key, optimizer in critic.optimizers.items():
        contents.rest[key] = _of_critic(optimizer) if optimizer.is_named else state_dict_of(optimizer)
    if SCHEDULER in critic.rest:
        contents.rest[verl.CRITIC_SCHEDULER] = critic.rest[SCHEDULER]
    sides = side_files_in(folder.sub(SIDE_FOLDER)) or critic.side_files
    files = {f"{CRITIC}/{SIDE_FOLDER}/{name}": data for name, data in sides.items()} | critic.rest.get(FILES, {})
    if files:
        contents.rest.setdefault(FILES, {}).update(files)
    contents.left_behind += critic.left_behind
    for note in critic.notes:
        contents.note(note)


def _of_critic(optimizer: SavedOptimizer) -> Any:
    full = {name: name_of((CRITIC, name)) for name in optimizer.names}
    slots = {full[name]: held for name, held in optimizer.slots.items()}
    paths: dict[str, Path] = {place: (CRITIC, name) for name, place in full.items()}
    return to_manifest_form(SavedOptimizer(slots, with_parameter_names(optimizer.groups, full), optimizer.extra), paths)


def _read_loaders(contents: Contents, folder: Folder, run: RunLayout) -> None:
    if verl.LOADER_FILE in folder.names():
        contents.rest.setdefault(FILES, {})[verl.LOADER_FILE] = _bytes_of(folder, verl.LOADER_FILE)
    if run.role or not (count := sum(bool(re.fullmatch(verl.RANK_LOADER_FILE, name)) for name in folder.names())):
        return
    world_size, files = run.roles[run.role].world_size or 1, [f"data_{rank}.pt" for rank in range(count)]
    if world_size % count or not {*files} <= {*folder.names()}:
        raise CorruptError(
            f"{folder.url} has {count} files named like data_R.pt for {world_size} ranks; one is missing"
        )
    # Every rank has read as many samples. The state keeps the sum, which is the same at any world size.
    loaders = read_ranks(folder, files, contents, (verl.LOADER,))
    contents.rest[verl.LOADER] = verl.with_samples(loaders[0][1], count, 1)
    run.ranks_per_loader = world_size // count


def _bytes_of(folder: Folder, name: str) -> Tensor:
    return StridedTensor(FileRange(folder, name, 0, folder.size(name)), "uint8", (folder.size(name),))
