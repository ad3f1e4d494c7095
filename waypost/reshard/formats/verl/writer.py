"""Writing a run that verl resumes at a given world size, and that its model merger reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, UsageError, some_of
from waypost.reshard.files.inputs import check_ranks
from waypost.reshard.files.output import Output, OutputFile, Segment, TensorSegment, files_on_demand
from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, json_bytes, keep_generated_config
from waypost.reshard.files.torch_writer import to_state_dict, torch_segments
from waypost.reshard.formats.hf.asking import NotDescribedError, ask_architecture
from waypost.reshard.formats.hf.names import architecture_of, shapes_of
from waypost.reshard.formats.stock.generators import take_generators
from waypost.reshard.formats.stock.pretrained import files_of
from waypost.reshard.formats.stock.training import torch_file
from waypost.reshard.formats.verl import layout as verl
from waypost.reshard.formats.verl import units
from waypost.reshard.formats.verl.layout import CRITIC, CRITIC_OPTIMIZER, FILES, RoleLayout, RunLayout
from waypost.reshard.formats.verl.lora import lora_file_of
from waypost.reshard.formats.verl.resharding import WEIGHTS_ALONE, ShardedRole
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import GENERATORS, MODEL, OPTIMIZER, STEP, Contents
from waypost.reshard.model.optimizer_states import is_module_state, same_options
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import GROUPS_KEY, SIDE_FOLDER

# Each setting's type, or its choices.
_SETTINGS: dict[str, Any] = {
    "world_size": int,
    "fsdp_size": int,
    "strategy": ("fsdp", "fsdp2"),
    "device": str,
    "device_mesh": bool,
    "use_orig_params": bool,
    "param_dtype": ("bfloat16", "float16", "float32"),
}


def write(contents: Contents, options: WriteOptions) -> Output:
    from waypost.reshard.formats.megatron.gpt import as_hf

    run = contents.source_layout if isinstance(contents.source_layout, RunLayout) else RunLayout()
    if not contents.weights:
        raise UnsupportedError(f"verl needs a model, and {contents.url} has none; name its key with --model")
    if not run.roles:
        contents.replace_with(as_hf(contents, options.settings))
        keep_generated_config(contents)
    contents.parameters |= {*_SETTINGS, "wrap", "parameters", STEP}
    _check_optimizers(contents, options)
    state = to_state_dict(contents, by_name=True, weights_only=True)
    scheduler_key = "lr_scheduler" if "lr_scheduler" in state else verl.SCHEDULER
    keys = {run.role: (MODEL, next(iter(contents.optimizers), OPTIMIZER), scheduler_key)}
    if run.role != CRITIC and is_module_state(state.get(CRITIC)):
        keys[CRITIC] = (CRITIC, CRITIC_OPTIMIZER, verl.CRITIC_SCHEDULER)
    top, files, layouts = f"global_step_{_step_of(contents, options.settings.get(STEP))}", [], {}
    for role, (model_key, optimizer_key, scheduler_key) in keys.items():
        model, optimizer, scheduler = state[model_key], state.get(optimizer_key), state.get(scheduler_key)
        settings = {name: value for name, value in options.settings.items() if name != "parameters" or role == run.role}
        if (source := run.roles.get(role)) and not {*(source.parameters or ())} <= model.keys():
            source = replace(source, parameters=None, wrapped=None)  # a spec has changed the model
        layout = layouts[role] = _layout_of(source, model, optimizer, contents, settings)
        if optimizer is None:
            contents.note("there is no optimizer to write, so resume with checkpoint.load_contents=[model,extra]")
        elif source is None or layout.parameters is not source.parameters:
            optimizer, scheduler = _as_one_group(optimizer, scheduler, model, layout, contents)
        if scheduler is not None and not (isinstance(scheduler, dict) and "lr_lambdas" in scheduler):
            contents.leave_behind(scheduler_key, "verl's scheduler is a LambdaLR, and this is of another class")
            scheduler = None
        if role not in run.roles and not options.only:
            layout.generators = _generators_of(contents)
        generators = [] if options.only else layout.generators
        files += _role_files(f"{top}/{role}".rstrip("/"), model, optimizer, scheduler, generators, layout)
        _note_generators(contents, generators, layout)
    files += _loader_files(top, state.get(verl.LOADER), layouts[run.role], run)
    if CONFIG_FILE not in contents.side_files:
        contents.note(f"the source has no {CONFIG_FILE}, which verl's model merger needs; add it with --config")
    # transformers would take a folder with an adapter's config for that adapter.
    contents.side_files = {name: data for name, data in contents.side_files.items() if name != ADAPTER_CONFIG_FILE}
    beside = {f"{SIDE_FOLDER}/{name}": data for name, data in contents.side_files.items()}
    beside |= {verl.LORA_FILE: lora} if (lora := lora_file_of(contents)) else {}
    carried = {f"{run.role}/{name}".lstrip("/"): data for name, data in beside.items()}
    carried |= files_of(held) if isinstance(held := contents.rest.get(FILES), dict) else {}
    files += [OutputFile(f"{top}/{name}", [TensorSegment(data)]) for name, data in carried.items()]
    if len({file.path for file in files}) < len(files):
        raise UnsupportedError(f"{FILES} in {contents.url} holds a file with the name of one that verl needs")
    written = {STEP, FILES, verl.LOADER, *(key for three in keys.values() for key in three)}
    for key in state.keys() - written - {*contents.state_keys()}:
        contents.leave_behind(str(key), "verl keeps no master weights; --master makes them the model's")
    contents.keep_only(written.__contains__, "verl's checkpoint has no place for it")
    closing = [(verl.TRACKER, top.rpartition("_")[2].encode())]
    return Output.closed_by(files, closing, [f"{top}/{name}" for name in carried])


def _check_optimizers(contents: Contents, options: WriteOptions) -> None:
    for name, why in contents.left_behind if not options.only else ():
        if name in (OPTIMIZER, CRITIC_OPTIMIZER):
            raise UnsupportedError(f"verl could not continue without {name}: {why}; {WEIGHTS_ALONE}")
    if len(contents.optimizers) > 1:
        raise UnsupportedError(
            f"verl has one optimizer, and {contents.url} has {some_of(contents.optimizers)}; choose with --only"
        )


def _step_of(contents: Contents, given: Any) -> int:
    if given is not None:
        if type(given) is not int or not 0 <= given < 10**18:
            raise UsageError(f"step must be a whole number, not {str(given)[:40]}")
        contents.step = given
    if contents.step is None and contents.optimizers:
        raise UsageError(
            f"verl resumes at the step in a folder's name, and {contents.url} has none; give --to-set step=N"
        )
    return contents.step or 0


def _layout_of(
    source: RoleLayout | None,
    model: Mapping[str, Any],
    optimizer: Mapping[Any, Any] | None,
    contents: Contents,
    settings: Mapping[str, Any],
) -> RoleLayout:
    """The source's layout with the user's settings, and with nothing that the files need left open."""
    given = {name: settings[name] for name in _SETTINGS if name in settings}
    for name, value in given.items():
        if not (value in kind if isinstance(kind := _SETTINGS[name], tuple) else type(value) is kind):
            expected = " or ".join(kind) if isinstance(kind, tuple) else f"of type {kind.__name__}"
            raise UsageError(f"{name} must be {expected}, not {str(value)[:40]}")
    layout = replace(source or RoleLayout(), **given)
    if layout.world_size is None or layout.world_size < 1:
        raise UsageError("say on how many ranks verl will load the files, with --to-set world_size=N")
    check_ranks("world_size", [layout.world_size])
    if not 0 < layout.fsdp_size < layout.world_size:
        layout.fsdp_size = -1
    if layout.world_size % layout.fsdp_size:
        raise UsageError(f"{layout.world_size} ranks are no multiple of the fsdp_size {layout.fsdp_size}; set another")
    if layout.strategy is None and optimizer is not None:
        raise UsageError("FSDP1 and FSDP2 save an optimizer differently; give --to-set strategy=fsdp or strategy=fsdp2")
    layout.strategy = layout.strategy or "fsdp2"
    layout.device_mesh |= layout.strategy == "fsdp2"
    if not layout.device_mesh and layout.fsdp_size > 1:
        raise UnsupportedError("hybrid sharding is written only with a mesh; set device_mesh=true or fsdp_size=-1")
    if layout.device is None and layout.device_mesh:
        contents.note("the DTensors are for a cuda mesh; for a job on other devices, give --to-set device=")
    if optimizer is not None:
        names = [name for group in optimizer[GROUPS_KEY] for name in group["params"]]
        if not all(isinstance(model.get(name), Tensor) for name in [*names, *optimizer["state"]]):
            raise UnsupportedError(
                f"the optimizer in {contents.url} does not name the model's parameters; name them with "
                f"--parameter-names, or FSDP1's wrapped modules with --set wrap=; or {WEIGHTS_ALONE}"
            )
    if layout.parameters is None or "parameters" in settings:
        layout.parameters = _parameters_of(model, optimizer, contents, settings.get("parameters"))
    if optimizer is not None:
        _complete_units(layout, source, contents, settings.get("wrap"))
    return layout


def _complete_units(layout: RoleLayout, source: RoleLayout | None, contents: Contents, wrap: Any) -> None:
    assert layout.parameters is not None
    is_flat = [one.strategy == "fsdp" and not one.use_orig_params for one in (layout, source or layout)]
    is_partial = all(map(verl.is_adapter, layout.parameters))
    if is_partial and (not layout.absent or is_flat[0] != is_flat[1]):
        raise UnsupportedError(
            f"{contents.url} has LoRA's weights alone, which do not show where the frozen ones lie in an optimizer of "
            f"another strategy; keep verl's own, or {WEIGHTS_ALONE}"
        )
    if layout.strategy == "fsdp2":
        return
    if wrap is not None and wrap != layout.wrap:
        layout.wrapped = units.by_patterns(layout.parameters, wrap) | units.lora_modules(layout.parameters)
    elif layout.wrapped is None:
        layout.wrapped = units.by_default(layout.parameters)
        wrapped = some_of(sorted(layout.wrapped), 3) or "no module"
        contents.note(f"FSDP1 is taken to wrap {wrapped}; if verl's wrap_policy differs, give --to-set wrap=")


def _parameters_of(
    model: Mapping[str, Any], optimizer: Mapping[Any, Any] | None, contents: Contents, given: Any
) -> list[str]:
    """The parameters in the live model's order, by which verl loads an optimizer, for a source that is not verl's."""
    weights = {name: value for name, value in model.items() if isinstance(value, Tensor)}
    groups = [group["params"] for group in optimizer[GROUPS_KEY]] if optimizer else []
    trained = {id(weights[name]): name for names in groups for name in names}
    if given is not None:
        names = verl.given_parameters(given, weights, contents.url)
        if lost := trained.keys() - {id(weights[name]) for name in names}:
            raise MismatchError(f"parameters lacks {some_of(sorted(map(trained.__getitem__, lost)), 3)}")
        return names
    # The order of the source's own names proves nothing: formats sort them, and specs make them rule by rule.
    try:
        if "model_type" not in contents.config:
            raise NotDescribedError(f"it has no {CONFIG_FILE}")
        config = contents.config
        live = ask_architecture(config, shapes_of(weights)) if optimizer else architecture_of(contents, config)
        if live.is_guess or live.shapes.keys() != weights.keys():
            raise NotDescribedError(f"its weights are not just those of a {live.name}")
    except NotDescribedError as error:
        if optimizer is None:
            return verl.likely_parameters(weights)
        raise UnsupportedError(
            f"verl loads an optimizer by the order of model.parameters(), which {contents.url} does not show: {error}; "
            "give --to-set parameters=FILE, a JSON list of the names of model.named_parameters()"
        ) from None
    return [name for name in live.shapes if name not in live.buffers]


def _as_one_group(
    optimizer: Mapping[Any, Any], scheduler: Any, model: Mapping[str, Any], layout: RoleLayout, contents: Contents
) -> tuple[dict[Any, Any], Any]:
    """The optimizer as verl builds it, with all parameters in one group, and its scheduler for that one group."""
    groups = optimizer[GROUPS_KEY]
    options = [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups]
    used = [at for at, group in enumerate(groups) if group["params"]]
    if not used or not all(same_options(options[at], options[used[0]]) for at in used):
        raise UnsupportedError(
            f"verl's optimizer has one group of parameters, and that of {contents.url} has "
            f"{'groups with different options' if used else 'none'}; {WEIGHTS_ALONE}"
        )
    names = units.distinct(layout.parameters or [], model)
    held = {id(model[name]): slots for name, slots in optimizer["state"].items()}
    state = {name: held[id(model[name])] for name in names if id(model[name]) in held}
    if isinstance(scheduler, dict):
        per_group = [key for key, value in scheduler.items() if isinstance(value, list) and len(value) == len(groups)]
        scheduler = scheduler | {key: [scheduler[key][used[0]]] for key in per_group}
    return {**optimizer, "state": state, GROUPS_KEY: [options[used[0]] | {"params": names}]}, scheduler


def _generators_of(contents: Contents) -> list[Any]:
    """The generators that a waypost run saved, in verl's form."""
    if not any(contents.generators_by_rank()):
        return []
    return [
        {"cpu": one.cpu, "numpy": one.numpy, "random": one.python} | ({"cuda": one.cuda[0]} if one.cuda else {})
        for one in take_generators(contents)
    ]


def _note_generators(contents: Contents, generators: Sequence[Any], layout: RoleLayout) -> None:
    if not any(generators):
        return
    contents.left_behind[:] = [left for left in contents.left_behind if left.name != GENERATORS]
    if len(generators) != layout.world_size:
        contents.note("a rank that the source had keeps its random generators, and a new rank starts from its own seed")


def _role_files(
    folder: str, model: Mapping[str, Any], optimizer: Any, scheduler: Any, generators: Sequence[Any], layout: RoleLayout
) -> list[OutputFile]:
    assert layout.world_size
    role, files, makers = ShardedRole(model, optimizer, layout), [], {}
    kinds = {"model": role.model_of} | ({} if optimizer is None else {"optim": role.optimizer_of})

    def segments_of(saved_by: Callable[[int], Any], rank: int) -> list[Segment]:
        return torch_segments(saved_by(rank))

    for rank in range(layout.world_size):
        extra = {"lr_scheduler": scheduler}
        if rank < len(generators) and isinstance(rng := generators[rank], dict):
            extra["rng"] = rng | {"numpy": _without_tensors(rng.get("numpy"))}
        files.append(torch_file(f"{folder}/{verl.rank_file('extra_state', layout.world_size, rank)}", extra))
        for kind, saved_by in kinds.items():
            makers[f"{folder}/{verl.rank_file(kind, layout.world_size, rank)}"] = partial(segments_of, saved_by, rank)
    files += files_on_demand(makers, [tensor for _, tensor in tensors_in([model, optimizer])])
    config = {"FSDP_version": 1 if layout.strategy == "fsdp" else 2, "world_size": layout.world_size}
    return [*files, OutputFile(f"{folder}/{verl.FSDP_CONFIG}", [json_bytes(config)])]


def _without_tensors(state: Any) -> Any:
    """NumPy's generator state with its array, which was read as a tensor, as a list."""
    if not isinstance(state, tuple):
        return state
    return tuple(part.read().tolist() if isinstance(part, Tensor) else part for part in state)


def _loader_files(top: str, loader: Any, layout: RoleLayout, run: RunLayout) -> list[OutputFile]:
    """The SFT trainer's loaders. The global batch stays the same, so each new rank skips its share of the samples."""
    if loader is None:
        return []
    assert layout.world_size
    count, left = divmod(layout.world_size, run.ranks_per_loader)
    try:
        if left:
            raise ValueError(f"the run's sequence-parallel size, {run.ranks_per_loader}, does not divide it")
        own = verl.with_samples(loader, 1, count)
    except ValueError as error:
        raise UnsupportedError(f"the data cannot be continued at world size {layout.world_size}: {error}") from None
    return [torch_file(f"{top}/data_{rank}.pt", own) for rank in range(count)]
