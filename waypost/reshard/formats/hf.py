"""Reading and writing a Hugging Face folder: the weight files, the config and tokenizer, and the Trainer's state."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder, SourceLocation, decode_json
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.output import Output, OutputFile, TensorSegment
from waypost.reshard.files.safetensors import read_safetensors, safetensors_segments
from waypost.reshard.files.side_files import CONFIG_FILE, find_config, json_bytes, quantisation_of, side_files_in
from waypost.reshard.files.state_dict_reader import model_of, sanitize, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.model.arithmetic import replicated
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.hf_config import LM_HEAD, check_fit, naming_advice, tied_embedding, use_hf_names, with_sizes
from waypost.reshard.model.optimizer_states import check_user_names, is_optimizer, optimizer_of
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.model.pretrained import HOW_TO_RECORD
from waypost.reshard.model.tensors import Tensor

_TRAINER_STATE, _OPTIMIZER_FILE, _SCHEDULER_FILE = "trainer_state.json", "optimizer.pt", "scheduler.pt"
_SCHEDULER = "scheduler"
_PER_EXPERT = ".block_sparse_moe."
_LOADABLE_DTYPES = ("float32", "bfloat16", "float16", "float64")
# Why a file is not read: the first pattern that matches gives the reason. Documents and images need none.
_UNREAD = (
    (r"(?i)\..*|__pycache__|(readme|licen[cs]e|notice|use_policy).*|.*\.(md|pdf|png|jpe?g|gif|svg)", None),
    (r".*\.py", "it is the model's own code, which is never run or carried over; copy it if you trust it"),
    (r"adapter_(model\..*|config\.json)", "a PEFT adapter is not merged into the model; give its file to convert it"),
    (
        r"(rng_state|scaler|training_args|(trainer|waypost)_state|optimizer|scheduler).*",
        "it is the Trainer's own state",
    ),
    (r"(?s).*", "it is none of the weights that were read, and no config or tokenizer file"),
)
_INDEX = ".index.json"
_SAFETENSORS = "model.safetensors"
# In the order in which transformers looks.
_WHOLE_FILES = (_SAFETENSORS, "pytorch_model.bin")
_SHARD = re.compile(r"((?:pytorch_)?model)-([0-9]{1,9})-of-([0-9]{1,9})\.(safetensors|bin)")


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    shards = _find_shards(folder := source.folder)
    kind = "safetensors" if shards.files[0].endswith(".safetensors") else ".bin"
    title = f"Hugging Face, {kind}" + (f", {len(shards.files)} shards" if shards.files[1:] else "")
    contents = Contents(title, folder.url, is_hf_model=True, may_omit_tied_head=True)
    contents.model = model_of(_read_shards(folder, shards), contents)
    contents.side_files = side_files_in(folder)
    find_config(contents, folder, options)
    use_hf_names(contents, contents.config)
    # The optimizer uses the parameter names of the transformers release that trained the model. Only the user's list
    # shows whether those are per expert, and so whether to fuse the experts before or after reading it.
    is_by_expert = any(_PER_EXPERT in name for name in options.names_for(OPTIMIZER) or ())
    fuses = options.spec is None and _is_mixtral(contents, contents.config) and _is_per_expert(contents)
    if fuses and not is_by_expert:
        contents = _convert_experts(contents, contents.config, fuse=True)
    taken = _read_trainer(contents, folder, options)
    if fuses and is_by_expert:
        contents = _convert_experts(contents, contents.config, fuse=True)
    used = {*shards.files, shards.index_file, *contents.side_files, *taken}
    unread: dict[str | None, list[str]] = {}
    for name in (name for name in folder.names() if name not in used):
        unread.setdefault(next(why for pattern, why in _UNREAD if re.fullmatch(pattern, name)), []).append(name)
    for why, names in unread.items():
        if why is not None:
            contents.leave_behind(some_of(names, 12), why)
    return contents


def write(contents: Contents, options: WriteOptions) -> Output:
    from waypost.reshard.formats.megatron.gpt import as_hf

    _keep_weights(contents)
    contents.replace_with(as_hf(contents, options.settings))
    config, text = _config_of(contents)
    is_quantised = quantisation_of(contents) is not None
    if _is_mixtral(contents, config) and _is_per_expert(contents):
        contents.replace_with(_convert_experts(contents, config, fuse=True))
    use_hf_names(contents, config)
    if config and not is_quantised:
        check_fit(contents, config)
        # A plain copy keeps whatever its config says.
        is_copy = text is not None and contents.is_hf_model and not options.dtype
        if not is_copy and (updated := _with_dtype(config, contents)) != config:
            config, text = updated, None
    if (embedding := tied_embedding(config, contents.model)) is not None:
        copies = [(name, contents.model[name]) for name in (embedding, LM_HEAD)]
        what = f"the weight that {CONFIG_FILE} ties (if it should not, set tie_word_embeddings to false there)"
        contents.model[embedding] = contents.model[LM_HEAD] = replicated(copies, what)
        contents.note(f"{LM_HEAD} is not in the files, since transformers ties it to {embedding} again")
    if _is_mixtral(contents, config):
        contents.replace_with(_convert_experts(contents, config, fuse=False))
    weights = {name: tensor for name, tensor in contents.weights.items() if embedding is None or name != LM_HEAD}
    if twice := [name for name in contents.ties() if embedding is None or name not in (LM_HEAD, embedding)]:
        contents.note(f"{some_of(twice)}: tied here, but not known to be tied by the config, so written as a copy")
    files, closing = lay_out_shards(weights, options.shard_bytes)
    others = {name: data for name, data in contents.side_files.items() if name != CONFIG_FILE}
    files += [OutputFile(name, [TensorSegment(data)]) for name, data in others.items()]
    if config or text:
        closing.append((CONFIG_FILE, text or json_bytes(config)))
    return Output.closed_by(files, closing, others)


def _read_trainer(contents: Contents, folder: Folder, options: ReadOptions) -> list[str]:
    """Read the Trainer's step, optimizer and scheduler. Returns the files of which everything was kept."""
    names, taken = folder.names(), []
    if _TRAINER_STATE in names:
        contents.step = step_in(folder.json(_TRAINER_STATE))
    if _OPTIMIZER_FILE in names:
        saved = sanitize(read_torch(folder, _OPTIMIZER_FILE), (OPTIMIZER,), contents)
        if is_optimizer(saved):
            check_user_names(options.parameter_names, [OPTIMIZER], [OPTIMIZER], folder.url)
            contents.optimizers[OPTIMIZER] = optimizer_of(saved, OPTIMIZER, contents, options.names_for(OPTIMIZER))
            taken.append(_OPTIMIZER_FILE)
    if _SCHEDULER_FILE in names:
        contents.rest[_SCHEDULER] = sanitize(read_torch(folder, _SCHEDULER_FILE), (_SCHEDULER,), contents)
        taken.append(_SCHEDULER_FILE)
    return taken


def _is_mixtral(contents: Contents, config: dict[str, Any]) -> bool:
    return config.get("model_type") == "mixtral" and "auto_map" not in config and quantisation_of(contents) is None


def _is_per_expert(contents: Contents) -> bool:
    return any(_PER_EXPERT in name for name in contents.model)


def _convert_experts(contents: Contents, config: dict[str, Any], *, fuse: bool) -> Contents:
    """Convert Mixtral's experts from one tensor each to the stacks of transformers 5 (`fuse`), or back."""
    from waypost.reshard.spec import from_stored, parse_spec, to_stored

    spec, before = parse_spec(spec_text("mixtral")), replace(contents, config=config, parameters=set())
    after = (from_stored if fuse else to_stored)(spec, before, {})
    if fuse:
        experts = config.get("num_local_experts")
        for name, stack in after.weights.items():
            if ".mlp.experts." in name and experts not in (None, stack.shape[0]):
                raise MismatchError(f"{contents.url} has {stack.shape[0]} experts for {name}, and its config {experts}")
    return replace(after, config=contents.config, parameters=contents.parameters)


def _keep_weights(contents: Contents) -> None:
    if not contents.weights:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r} with weights; name the model's key with --model")
    if any(".lora_A." in name or ".base_layer." in name for name in contents.model):
        raise UnsupportedError(
            f"{contents.url} holds a PEFT adapter without the settings that merge it. {HOW_TO_RECORD}; or merge it "
            "with peft's merge_and_unload()"
        )
    contents.keep_only(MODEL.__eq__, "a Hugging Face model holds only weights")
    for name in [name for name, value in contents.model.items() if not isinstance(value, Tensor)]:
        if contents.model.pop(name) is not None:
            contents.leave_behind(f"{MODEL}/{name}", "it is no tensor")


def _config_of(contents: Contents) -> tuple[dict[str, Any], bytes | None]:
    """The config to write, which may be empty, and its original bytes if it comes from a file."""
    made = contents.generated_config if "model_type" in contents.generated_config else {}
    if (file := contents.side_files.get(CONFIG_FILE)) is not None:
        text = file.read().tobytes()
        if not isinstance(config := decode_json(text, f"the {CONFIG_FILE} of {contents.url}"), dict):
            raise CorruptError(f"the {CONFIG_FILE} of {contents.url} is malformed: it should hold a JSON object")
        _compare(config, made, contents)
        # transformers reads neither a BOM nor UTF-16.
        return config, text if text.lstrip().startswith(b"{") else None
    if contents.config_error:
        raise SpecError(f"{contents.config_error}; or give the model's {CONFIG_FILE} with --config")
    if not made:
        advice = naming_advice(contents.model)
        contents.note(
            f"the source has no {CONFIG_FILE}, and from_pretrained needs one: convert with --config FILE_OR_FOLDER, "
            f"which adds it and the tokenizer beside it{f'; {advice}' if advice else ''}"
        )
    return with_sizes(made, contents.weights), None


def _compare(config: dict[str, Any], made: dict[str, Any], contents: Contents) -> None:
    """Refuse a config file that contradicts the spec. Only the context length may differ, as it changes no logit."""
    for key, value in made.items():
        if isinstance(value, int | float) and config.get(key) not in (None, value):
            differs = f"{CONFIG_FILE} has {key} {str(config[key])[:40]}, and the spec {value}"
            if key != "max_position_embeddings":
                raise MismatchError(f"{differs}; give a --config and --set that agree")
            contents.note(f"{differs}; the file's is kept")


def _with_dtype(config: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """The config with the weights' dtype, since `from_pretrained` casts the weights to the config's."""
    counts: Counter[str] = Counter()
    for tensor in contents.weights.values():
        counts[tensor.dtype] += tensor.numel
    dtype = counts.most_common(1)[0][0]
    if dtype not in _LOADABLE_DTYPES:
        return config

    def updated(level: dict[str, Any]) -> dict[str, Any]:
        inner = {key: updated(v) for key, v in level.items() if key.endswith("_config") and isinstance(v, dict)}
        return level | inner | {key: dtype for key in ("dtype", "torch_dtype") if level.get(key) is not None}

    is_made = CONFIG_FILE not in contents.side_files
    return updated(config) | ({"dtype": dtype} if is_made else {})


class _ShardFiles(NamedTuple):
    files: list[str]
    index_file: str | None = None
    # The index's map from each tensor's name to its file.
    weight_map: Mapping[str, str] = {}


def _find_shards(folder: Folder) -> _ShardFiles:
    for whole in _WHOLE_FILES:
        if whole in folder.names():
            return _ShardFiles([whole])
        if whole + _INDEX in folder.names():
            return _indexed(folder, whole + _INDEX)
        named = [found for found in map(_SHARD.fullmatch, folder.names()) if found and whole.endswith(found[4])]
        if named:
            return _ShardFiles(_counted(folder, named))
    raise NotFoundError(f"{folder.url} has no {' or '.join(_WHOLE_FILES)}, and no shards of one")


def _read_shards(folder: Folder, shards: _ShardFiles) -> dict[Any, Any]:
    """The state dict, as the files hold it."""
    saved: dict[Any, Any] = {}
    weight_map: dict[Any, str] = {}
    for file in shards.files:
        held = read_safetensors(folder, file)[0] if file.endswith(".safetensors") else read_torch(folder, file)
        if not isinstance(held, dict) or not all(type(name) is str for name in held):
            raise CorruptError(f"{folder.describe(file)} holds no state dict")
        for name in held:
            if (other := weight_map.setdefault(name, file)) != file:
                raise CorruptError(f"{folder.describe(file)} and {other} both hold {name[:200]}, so they are no set")
        saved |= held
    if shards.index_file is not None and weight_map != shards.weight_map:
        index = shards.weight_map
        name = next(name for name in (*index, *weight_map) if weight_map.get(name) != index.get(name))
        listed, found = shards.weight_map.get(name), weight_map.get(name)
        says = f"puts {name[:200]} in {listed}, which lacks it" if listed else f"lacks {name[:200]}, which {found} has"
        raise CorruptError(f"{folder.describe(shards.index_file)} {says}; get the index and the shards from one save")
    return saved


def lay_out_shards(weights: Mapping[str, Tensor], shard_bytes: int) -> tuple[list[OutputFile], list[tuple[str, bytes]]]:
    """The weight files, and their index if there are several. A tensor larger than a shard gets a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    room = shard_bytes
    for name, tensor in weights.items():
        if shards[-1] and tensor.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return [OutputFile(_SAFETENSORS, safetensors_segments(weights))], []
    named = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = [OutputFile(file, safetensors_segments(shard)) for file, shard in named.items()]
    return files, [(_SAFETENSORS + _INDEX, json_bytes(index))]


def _indexed(folder: Folder, index: str) -> _ShardFiles:
    where, weight_map = folder.describe(index), folder.json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(type(file) is str for file in weight_map.values()):
        raise CorruptError(f"{where} is malformed: it needs a weight_map from each name to its file")
    files, present = sorted(set(weight_map.values())), set(folder.names())
    for file in files:
        try:
            folder.path_of(file)
        except CorruptError:
            raise CorruptError(f"{where} names {file[:200]!r}, which is no file inside its folder") from None
        if "/" not in file and file not in present:
            raise CorruptError(f"{folder.describe(file)} is missing, and {index} lists it; copy or download it again")
    sets = {_set_of(found) for found in map(_SHARD.fullmatch, files) if found}
    for file in sorted(present - {*files}):
        if (found := _SHARD.fullmatch(file)) and _set_of(found) in sets:
            raise CorruptError(f"{where} lists nothing in {file}; get the index and the shards from one save")
    return _ShardFiles(files, index, weight_map)


def _counted(folder: Folder, named: list[re.Match[str]]) -> list[str]:
    """The shards of a folder with no index, checked against the count in their names."""
    files = [found[0] for found in named]
    if len({_set_of(found) for found in named}) > 1:
        raise CorruptError(f"{folder.url} has no index, and shards of several saves ({some_of(files)}); keep one set")
    stem, digits, total, suffix = named[0].groups()
    numbers = {int(found[2]) for found in named}
    if (gap := next(number for number in range(1, len(numbers) + 2) if number not in numbers)) <= int(total):
        missing = folder.describe(f"{stem}-{gap:0{len(digits)}}-of-{total}.{suffix}")
        raise CorruptError(f"{missing} is missing; copy or download it again")
    return files


def _set_of(shard: re.Match[str]) -> tuple[str, ...]:
    """What the names of one save's shards have in common: stem, count and suffix."""
    return shard.group(1, 3, 4)
