"""Writing Megatron's `torch` format: one file for each rank, and last the tracker that makes it the latest."""

import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from waypost.errors import SpecError, UnsupportedError, UsageError
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.formats.megatron import gpt, layout
from waypost.reshard.formats.megatron.gpt import EMBEDDING, OUTPUT, built_in_spec, require_parameters
from waypost.reshard.formats.megatron.layout import ARGS, EXTRA_STATE, ITERATION, NAMED_OPTIMIZERS, RELEASE, VERSION
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents, SavedOptimizer
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.spec import ParameterValues, Spec, from_stored, scatter, to_stored
from waypost.universal_format.values import DTypeName

# The source's args that describe its parallel layout. They are dropped, as the spec does not replace them all.
_RANK_LAYOUT_ARGS = re.compile(
    r"(local_)?rank|world_size|.*_parallel_size|decoder_(first|last)_pipeline_num_layers|account_for_.*_split"
    r"|num_layers_in_.*_stage|num_virtual_stages_per_pipeline_rank|pipeline_model_parallel_layout"
)
# Keys of `infer_args` that are not among Megatron's own args.
_INTERNAL_ARGS = ("has_dense_mlp", "query_projection_size", "kv_projection_size")
_LINEAR = re.compile(r"(.*\.linear_(?:qkv|proj|fc1|fc2))\.weight0?")


def write(contents: Contents, options: WriteOptions) -> Output:
    if not contents.model:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r} for Megatron's ranks; name it with --model")
    spec, settings = built_in_spec("megatron"), {"tp": 1, "pp": 1, "vp": 1, "ep": 1, **options.settings}
    for name in ("tp", "pp", "vp", "ep"):
        if type(settings[name]) is not int or settings[name] < 1:
            raise UsageError(f"{name} must be a whole number of at least 1, not {settings[name]!r}")
    _drop_unwritable(contents)
    contents.replace_with(gpt.as_megatron(contents, settings))
    if contents.config_error:
        raise SpecError(contents.config_error)
    inferred = gpt.infer_args(contents)
    args = _kept_args(contents) | contents.generated_config
    args |= {key: value for key, value in inferred.items() if key not in _INTERNAL_ARGS}
    contents.config = contents.config | inferred
    values = ParameterValues(spec, contents.config, settings, writing=True)
    _check(spec, values, contents)
    _fit_vocabulary(contents, values["padded_vocab"])
    ranks = scatter(spec, contents, {**settings, "padded_vocab": values["padded_vocab"]})
    args |= ranks[0, 0, 0, 0].generated_config
    dtype = contents.model[EMBEDDING].dtype
    args |= {"params_dtype": DTypeName(dtype), "bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    if values.knows("layers_per_stage"):
        sizes = values["layers_per_stage"]
        stages = "|".join("t" * size for size in (sizes if isinstance(sizes, list | tuple) else [sizes]))
        args["pipeline_model_parallel_layout"] = f"E{stages}L"
    if isinstance(args.get("window_size"), list):
        args["window_size"] = tuple(args["window_size"])
    contents.rest |= {ARGS: Namespace(**args), VERSION: layout.FIRST_VERSION, ITERATION: contents.step or 0}
    _add_notes(contents, values)
    # Megatron refuses iteration 0, so that is written as a release.
    latest = str(contents.step or RELEASE)
    files = _files(contents, ranks, values, layout.iteration_folder(contents.step) if contents.step else RELEASE)
    return Output.closed_by(files, [(layout.TRACKER, latest.encode())])


def _drop_unwritable(contents: Contents) -> None:
    for key in [key for key, optimizer in contents.optimizers.items() if not optimizer.is_named]:
        del contents.optimizers[key]
        contents.leave_behind(key, "it cannot be cut without its parameters' names; give --parameter-names")
    for name in list(contents.rest):
        if name in (UNMAPPED, *layout.RANK_LOCAL_KEYS):
            contents.leave_behind(str(name), "it belongs to the ranks of another layout")
        elif name == NAMED_OPTIMIZERS or re.fullmatch(rf"{MODEL}\d*", str(name)):
            contents.leave_behind(str(name), "Megatron's files use that key for something else")
        else:
            continue
        del contents.rest[name]
    contents.model = layout.without_extra_state(contents.model, contents)


def _kept_args(contents: Contents) -> dict[str, Any]:
    # The args are kept even with `--only model`, since they say what the weights mean.
    args = layout.fields_of(contents.rest.get(ARGS, contents.config.get(ARGS)))
    contents.left_behind[:] = [left for left in contents.left_behind if left.name != ARGS]
    if objects := [key for key, value in args.items() if isinstance(value, dict) and "class" in value]:
        why = "objects of classes are never written; Megatron sets them"
        contents.leave_behind(f"{ARGS}/{{{','.join(objects)}}}", why)
    return {key: value for key, value in args.items() if key not in objects and not _RANK_LAYOUT_ARGS.fullmatch(key)}


def _check(spec: Spec, values: ParameterValues, contents: Contents) -> None:
    needed = ["heads"] * (values["tp"] > 1) + ["vocab"] * (not values.knows("padded_vocab"))
    require_parameters(spec, values, needed, contents.url)
    padded, rows = values["padded_vocab"], values["saved_rows"]
    vocab = values["vocab"] if values.knows("vocab") else min(rows, padded) if values.given("padded_vocab") else 1
    if type(padded) is not int or type(vocab) is not int or not 0 < vocab <= min(rows, padded):
        raise UsageError(f"a vocabulary of {vocab} does not fit the {rows} rows of {contents.url}, or {padded} rows")
    if padded < rows:
        require_parameters(spec, values, ["vocab"], contents.url)
    if values["transformer_engine"] and values["dense"] and values.knows("experts"):
        raise UnsupportedError("Transformer Engine's names are not written where only some layers have experts")
    if values["grouped_experts"] and not values["transformer_engine"]:
        raise UsageError("grouped_experts are Transformer Engine's, so set transformer_engine too")


def _fit_vocabulary(contents: Contents, padded: int) -> None:
    """Resize the embedding to `padded` rows. Padding rows are trained like any other, so as many as fit are kept."""
    if (rows := contents.model[EMBEDDING].shape[0]) != padded:
        sizes = {"fewer_rows": min(rows, padded), "more_rows": max(rows, padded)}
        resize = from_stored if rows > padded else to_stored
        contents.replace_with(resize(built_in_spec("megatron-vocabulary"), contents, sizes))
        contents.note(f"the vocabulary is padded to {padded} rows in place of {rows}, as Megatron does at this tp")


def _add_notes(contents: Contents, values: ParameterValues) -> None:
    if not values["transformer_engine"]:
        advice = "--to-set transformer_engine=true gives Transformer Engine's"
        contents.note(f"the names are for --transformer-impl local; {advice}")
    if not values.knows("divisible_by"):
        rows = values["padded_vocab"]
        contents.note(
            f"the source does not say how its vocabulary was padded; for Megatron to make the same {rows} rows, start "
            f"it with --make-vocab-size-divisible-by {rows // values['tp']}"
        )
    if values.knows("groups") and values["tp"] > values["groups"]:
        contents.note("tp is above the number of key-value heads, which older releases of megatron-core refuse")
    if contents.optimizers:
        contents.note(
            f"the optimizer's state is written by name under {NAMED_OPTIMIZERS}, which waypost reads back and "
            "Megatron's own optimizer does not load; start Megatron with --no-load-optim --no-load-rng"
        )


def _files(
    contents: Contents, ranks: Mapping[tuple[int, ...], Contents], values: ParameterValues, folder: str
) -> list[OutputFile]:
    tp, pp, vp, ep = (values[axis] for axis in ("tp", "pp", "vp", "ep"))
    shared = {key: value for key, value in contents.rest.items() if not next(tensors_in(value), None)}
    files: list[OutputFile] = []
    for coords in product(range(tp), range(pp), range(ep)):
        state, named = dict(shared if files else contents.rest), {}
        # Number the ranks as Megatron does, so that a reader can detect a file in the wrong folder.
        state[ARGS] = Namespace(**vars(contents.rest[ARGS]), rank=coords[0] + tp * (coords[2] + ep * coords[1]))
        for position, key in enumerate(layout.chunk_keys(vp)):
            chunk = ranks[coords[0], coords[1], position, coords[2]]
            state[key] = _with_extra_state(chunk.model, values["transformer_engine"])
            # A tied output layer's optimizer state is stored with the embedding.
            copy = None if values["untied"] else OUTPUT
            named[key] = {name: _by_name(optimizer, copy) for name, optimizer in chunk.optimizers.items()}
        if contents.optimizers:
            state[NAMED_OPTIMIZERS] = named
        path = f"{folder}/{layout.rank_folder(coords, pp, ep)}/{layout.RANK_FILE}"
        files.append(OutputFile(path, torch_segments(state)))
    return files


def _with_extra_state(model: Mapping[str, Any], transformer_engine: bool) -> dict[str, Any]:
    modules = [found[1] for found in map(_LINEAR.fullmatch, model) if found]
    if transformer_engine:
        modules += [name.replace("linear_qkv", "core_attention") for name in modules if name.endswith("linear_qkv")]
    if "decoder.final_layernorm.weight" in model:
        modules.append(OUTPUT.removesuffix(".weight"))
    return OrderedDict({**model, **{f"{module}.{EXTRA_STATE}": None for module in modules}})


def _by_name(optimizer: SavedOptimizer, without: str | None) -> dict[str, Any]:
    groups = [replace(one, parameters=[name for name in one.parameters if name != without]) for one in optimizer.groups]
    state = {name: slots for name, slots in optimizer.slots.items() if name != without}
    return {"state": state, "groups": [dict(vars(group)) for group in groups], "extra": optimizer.extra}
