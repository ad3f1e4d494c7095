"""Writing Megatron's `torch` format, one file for each rank, and what `torch_dist` shares with it, such as the args."""

import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError, UsageError
from waypost.reshard.files.output import Output, OutputFile, Segment
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.formats.megatron import gpt, layout, modules, shapes
from waypost.reshard.formats.megatron.gpt import built_in_spec, require_parameters
from waypost.reshard.formats.megatron.layout import ARGS, EXTRA_STATE, ITERATION, NAMED_OPTIMIZERS, RELEASE, VERSION
from waypost.reshard.formats.megatron.shapes import EMBEDDING, OUTPUT
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents, SavedOptimizer
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.spec import ParameterValues, Spec, from_stored, scatter, to_stored
from waypost.reshard.spec.matching import RankPlacement
from waypost.universal_format.values import DTypeName

# The source's args that describe its parallel layout or its multi-token prediction layers. Neither is carried over.
_RANK_LAYOUT_ARGS = re.compile(
    r"(local_)?rank|world_size|.*_parallel_size|decoder_(first|last)_pipeline_num_layers|account_for_.*_split"
    r"|num_layers_in_.*_stage|num_virtual_stages_per_pipeline_rank|pipeline_model_parallel_layout|mtp_num_layers"
    r"|hetereogenous_dist_checkpoint"
)
# Keys of `infer_args` that are not among Megatron's own args.
_INTERNAL_ARGS = ("dense_layers", "query_projection_size", "kv_projection_size")
_SIZE_ARGS = (
    *("dense_layers", "hidden_size", "ffn_hidden_size", "num_experts", "moe_ffn_hidden_size"),
    *("moe_shared_expert_intermediate_size", *shapes.LATENT_ARGS),
)
_PIECE_BYTES = 4096


def write(contents: Contents, options: WriteOptions) -> Output:
    values, settings = prepare(contents, options, "torch")
    named = modules.with_norms_fused(contents) if values["transformer_engine"] else contents
    ranks = scatter(built_in_spec("megatron"), named, settings)
    files = _files(contents, ranks, values)
    return Output.closed_by(files, [tracker_of(contents)])


def prepare(contents: Contents, options: WriteOptions, ckpt_format: str) -> tuple[ParameterValues, dict[str, Any]]:
    """Give `contents` Megatron's names, vocabulary and args. Returns the values and settings of the spec `megatron`."""
    if not contents.model:
        raise UnsupportedError(f"{contents.url} has no key {MODEL!r} for Megatron's ranks; name it with --model")
    spec, settings = built_in_spec("megatron"), {"tp": 1, "pp": 1, "vp": 1, "ep": 1, **options.settings}
    for name in ("tp", "pp", "vp", "ep"):
        if type(settings[name]) is not int or settings[name] < 1:
            raise UsageError(f"{name} must be a whole number of at least 1, not {settings[name]!r}")
    _drop_unwritable(contents)
    contents.replace_with(modules.with_norms_apart(gpt.as_megatron(contents, settings)))
    if contents.config_error:
        raise SpecError(contents.config_error)
    inferred = shapes.infer_args(contents)
    _check_config(contents, inferred)
    args = _kept_args(contents) | contents.generated_config | inferred
    contents.config = contents.config | inferred
    values = ParameterValues(spec, contents.config, settings, writing=True)
    _check(spec, values, contents)
    _fit_vocabulary(contents, values["padded_vocab"])
    values.require()
    stages = RankPlacement(spec, spec.numbers["layer"], [settings[axis] for axis in spec.ranks])
    stages.places("layer", values["layers"], values)  # raises if the stages cannot share the layers
    values.record_in(described := Contents("", contents.url), "stored")
    contents.parameters |= described.parameters
    args |= described.generated_config | {"ckpt_format": ckpt_format, "use_dist_ckpt": ckpt_format != "torch"}
    dtype = contents.model[EMBEDDING].dtype
    args |= {"params_dtype": DTypeName(dtype), "bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    if values.knows("layers_per_stage"):
        sizes = values["layers_per_stage"]
        layers = "|".join("t" * size for size in (sizes if isinstance(sizes, list | tuple) else [sizes]))
        args["pipeline_model_parallel_layout"] = f"E{layers}L"
    if isinstance(args.get("window_size"), list):
        args["window_size"] = tuple(args["window_size"])
    saved = Namespace(**{key: value for key, value in args.items() if key not in _INTERNAL_ARGS})
    contents.rest |= {ARGS: saved, VERSION: layout.FIRST_VERSION, ITERATION: contents.step or 0}
    _add_notes(contents, values)
    return values, {**settings, "padded_vocab": values["padded_vocab"]}


def folder_of(contents: Contents) -> str:
    """Megatron refuses iteration 0, so that is written as a release."""
    return layout.iteration_folder(contents.step) if contents.step else RELEASE


def tracker_of(contents: Contents) -> tuple[str, bytes]:
    return layout.TRACKER, str(contents.step or RELEASE).encode()


def _check_config(contents: Contents, inferred: Mapping[str, Any]) -> None:
    """Raise if the args that a spec made of a config.json are not those of the tensors."""
    for key in (key for key in _SIZE_ARGS if key in contents.generated_config):
        made, held = contents.generated_config[key], inferred.get(key)
        if made != held and (key in inferred or key == "moe_shared_expert_intermediate_size"):
            raise MismatchError(
                f"by the config of {contents.url} Megatron's {key} is {str(made)[:80]}, and by its tensors "
                f"{str(held)[:80]}; check --config"
            )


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
        limit = ", whose attention in megatron-core 0.16 cannot be latent" if values["latent"] else ""
        contents.note(f"the names are for --transformer-impl local{limit}; {advice}")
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
            "the optimizer's state is written by name, which waypost reads back and "
            "Megatron's own optimizer does not load; start Megatron with --no-load-optim --no-load-rng"
        )


def _files(contents: Contents, ranks: Mapping[tuple[int, ...], Contents], values: ParameterValues) -> list[OutputFile]:
    tp, pp, vp, ep = (values[axis] for axis in ("tp", "pp", "vp", "ep"))
    shared = {key: value for key, value in contents.rest.items() if not next(tensors_in(value), None)}
    files: list[OutputFile] = []
    pieces: dict[bytes, bytes] = {}
    for coords in product(range(tp), range(pp), range(ep)):
        state, named = dict(shared if files else contents.rest), {}
        # Number the ranks as Megatron does, so that a reader can detect a file in the wrong folder.
        state[ARGS] = Namespace(**vars(contents.rest[ARGS]), rank=coords[0] + tp * (coords[2] + ep * coords[1]))
        for position, key in enumerate(layout.chunk_keys(vp)):
            chunk = ranks[coords[0], coords[1], position, coords[2]]
            state[key] = _with_extra_state(chunk.model, values["transformer_engine"])
            # A tied output layer's optimizer state is stored with the embedding.
            copy = None if values["untied"] else OUTPUT
            named[key] = {name: by_name(optimizer, copy) for name, optimizer in chunk.optimizers.items()}
        if contents.optimizers:
            state[NAMED_OPTIMIZERS] = named
        path = f"{folder_of(contents)}/{layout.rank_folder(coords, pp, ep)}/{layout.RANK_FILE}"
        files.append(OutputFile(path, list(_sharing(pieces, torch_segments(state)))))
    return files


def _sharing(pieces: dict[bytes, bytes], segments: Iterable[Segment]) -> Iterator[Segment]:
    """Keep equal bytes once. The pickles and headers of a stage's files differ only where they number the rank."""
    for segment in segments:
        if isinstance(segment, bytes):
            cut = (segment[at : at + _PIECE_BYTES] for at in range(0, len(segment), _PIECE_BYTES))
            yield from (pieces.setdefault(piece, piece) for piece in cut)
        else:
            yield segment


def _with_extra_state(model: Mapping[str, Any], transformer_engine: bool) -> dict[str, Any]:
    having = modules.modules_with_extra_state(model, transformer_engine)
    if transformer_engine:
        having += [name.replace("linear_proj", "core_attention") for name in having if name.endswith("linear_proj")]
    if "decoder.final_layernorm.weight" in model:
        having.append(OUTPUT.removesuffix(".weight"))
    return OrderedDict({**model, **{f"{module}.{EXTRA_STATE}": None for module in having}})


def by_name(optimizer: SavedOptimizer, without: str | None = None) -> dict[str, Any]:
    groups = [replace(one, parameters=[name for name in one.parameters if name != without]) for one in optimizer.groups]
    state = {name: slots for name, slots in optimizer.slots.items() if name != without}
    return {"state": state, "groups": [dict(vars(group)) for group in groups], "extra": optimizer.extra}
