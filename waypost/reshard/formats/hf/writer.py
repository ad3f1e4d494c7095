"""Writing a Hugging Face folder: the weights, the config and the tokenizer."""

import re
from collections import Counter
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, UnsupportedError
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.output import Output, OutputFile, TensorSegment
from waypost.reshard.files.side_files import CONFIG_FILE, json_bytes, quantisation_of
from waypost.reshard.formats.hf.exporting import stored_model
from waypost.reshard.formats.hf.shards import lay_out_shards
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.families import Config
from waypost.reshard.model.hf_config import TORCHTITAN_EMBEDDING, naming_advice, with_sizes
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.pretrained import HOW_TO_RECORD
from waypost.reshard.model.tensors import Tensor

# peft's layers, and the prompts that it keeps beside the model. Other adapters show as tensors that the model lacks.
_OF_ADAPTER = re.compile(r"\.(lora_A|base_layer|modules_to_save)\.|prompt_encoder\.\w+\.embedding\.weight$")
_LOADABLE_DTYPES = ("float32", "bfloat16", "float16", "float64")


def write(contents: Contents, options: WriteOptions) -> Output:
    from waypost.reshard.formats.megatron.gpt import as_hf

    _keep_weights(contents)
    contents.replace_with(as_hf(contents, options.settings))
    given, text = _config_of(contents)
    weights, config = stored_model(contents, given, options.settings)
    # A plain copy keeps whatever its config says.
    is_copy = text is not None and contents.is_hf_model and not options.dtype
    if config and not is_copy and not quantisation_of(contents):
        config = _with_dtype(config, contents)
    # The report lists what the files hold, and the tied names that they leave out.
    written = set(map(id, weights.values()))
    contents.model = weights | {
        name: contents.model[name] for name in contents.ties() if id(contents.model[name]) in written
    }
    files, closing = lay_out_shards(weights, options.shard_bytes, contents)
    others = {name: data for name, data in contents.side_files.items() if name != CONFIG_FILE}
    files += [OutputFile(name, [TensorSegment(data)]) for name, data in others.items()]
    if config or text:
        closing.append((CONFIG_FILE, text if text and config == given else json_bytes(config)))
    return Output.closed_by(files, closing, others)


def _keep_weights(contents: Contents) -> None:
    if not contents.weights:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r} with weights; name the model's key with --model")
    if any(map(_OF_ADAPTER.search, contents.model)):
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
        if TORCHTITAN_EMBEDDING in contents.model:
            raise MismatchError(f"{contents.url} would load as random weights: {advice}")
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


def _with_dtype(config: Config, contents: Contents) -> Config:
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
    return updated(dict(config)) | ({"dtype": dtype} if is_made else {})
