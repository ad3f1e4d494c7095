"""Reading and writing a Hugging Face folder: the weights, the config and tokenizer, and the Trainer's state."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder, decode_json
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.locations import SourceLocation
from waypost.reshard.files.output import Output
from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.files.segments import OutputFile, TensorSegment
from waypost.reshard.files.side_files import CONFIG_FILE, find_config, json_bytes, quantisation_of, side_files_in
from waypost.reshard.files.state_dict_reader import model_of, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.hf.shards import find_shards, lay_out_shards, read_shards
from waypost.reshard.model.arithmetic import replicated
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.hf_config import LM_HEAD, check_fit, naming_advice, tied_embedding, use_hf_names, with_sizes
from waypost.reshard.model.optimizer_states import check_user_names, is_optimizer, optimizer_of
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.model.tensors import Tensor

_TRAINER_STATE, _OPTIMIZER_FILE, _SCHEDULER_FILE = "trainer_state.json", "optimizer.pt", "scheduler.pt"
_SCHEDULER = "scheduler"
_PER_EXPERT = ".block_sparse_moe."
_LOADABLE_DTYPES = ("float32", "bfloat16", "float16", "float64")
_CONTEXT = "max_position_embeddings"
# Why a file is not read: the first pattern that matches gives the reason. Documents and images need none.
_UNREAD = (
    (r"(?i)\..*|__pycache__|(readme|licen[cs]e|notice|use_policy).*|.*\.(md|pdf|png|jpe?g|gif|svg)", None),
    (r".*\.py", "it is the model's own code, which is never run or carried over; copy it if you trust it"),
    (r"adapter_(model\..*|config\.json)", "a PEFT adapter is not merged into the model; give its file to convert it"),
    (r"(rng_state|scaler|training_args|trainer_state|optimizer|scheduler).*", "it is the Trainer's own state"),
    (r"(?s).*", "it is none of the weights that were read, and no config or tokenizer file"),
)


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    shards = find_shards(folder := source.folder)
    contents = Contents(shards.title, folder.url, is_hf_model=True, may_omit_tied_head=True)
    contents.model = model_of(read_shards(folder, shards), contents)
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
    _list_unread(contents, folder, {*shards.files, shards.index_file, *contents.side_files, *taken})
    return contents


def write(contents: Contents, options: WriteOptions) -> Output:
    from waypost.reshard.formats.megatron.architectures import as_hf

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
        _tie_head(contents, embedding)
    if _is_mixtral(contents, config):
        contents.replace_with(_convert_experts(contents, config, fuse=False))
    weights = {name: tensor for name, tensor in contents.weights.items() if embedding is None or name != LM_HEAD}
    if twice := [name for name in contents.ties() if embedding is None or name not in (LM_HEAD, embedding)]:
        contents.note(f"{some_of(twice)}: tied here, but not known to be tied by the config, so written as a copy")
    files, closing = lay_out_shards(weights, options.shard_bytes)
    files += [
        OutputFile(name, [TensorSegment(data)]) for name, data in contents.side_files.items() if name != CONFIG_FILE
    ]
    if config or text:
        closing.append((CONFIG_FILE, text or json_bytes(config)))
    return Output.closed_by(files, closing)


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


def _list_unread(contents: Contents, folder: Folder, used: Collection[str | None]) -> None:
    unread: dict[str | None, list[str]] = {}
    for name in folder.names():
        if name not in used:
            unread.setdefault(next(why for pattern, why in _UNREAD if re.fullmatch(pattern, name)), []).append(name)
    for why, names in unread.items():
        if why is not None:
            contents.leave_behind(some_of(names, 12), why)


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
    if any(".lora_A." in name for name in contents.model):
        raise UnsupportedError(
            f"{contents.url} holds a PEFT adapter, which transformers cannot load as a model; merge it with peft's "
            "merge_and_unload(), or convert --to safetensors"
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
            if key != _CONTEXT:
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


def _tie_head(contents: Contents, embedding: str) -> None:
    copies = [(name, contents.model[name]) for name in (embedding, LM_HEAD)]
    what = f"the weight that {CONFIG_FILE} ties (if it should not, set tie_word_embeddings to false there)"
    contents.model[embedding] = contents.model[LM_HEAD] = replicated(copies, what)
    contents.note(f"{LM_HEAD} is not in the files, since transformers ties it to {embedding} again")
