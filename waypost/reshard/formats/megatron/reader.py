"""Reading a Megatron checkpoint: find the iteration, read it in either format, and check it against its args.

The `torch` format has one file for each rank. `torch_dist` has DCP's files, and `common.pt` for plain values.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.state_dict_reader import model_of, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.dcp.reader import read_items
from waypost.reshard.formats.megatron import gpt, layout, modules, shapes
from waypost.reshard.formats.megatron.layout import (
    BACKENDS_FILE,
    COMMON_FILE,
    NAMED_OPTIMIZERS,
    RANK_FILE,
    RELEASE,
    TRACKER,
    config_of,
)
from waypost.reshard.formats.megatron.shapes import EMBEDDING, OUTPUT
from waypost.reshard.model.arithmetic import refuse_duplicates
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, UNMAPPED, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.optimizer_states import bare_names
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import ParameterValues, from_stored, gather
from waypost.reshard.spec.gather_scatter import ranks_along
from waypost.reshard.spec.param_state import equal_values
from waypost.runtime.deadlines import in_parallel

# Where the args and the tensors differ in one of these, files are missing or mixed.
_CHECKED = ("hidden_size", "num_experts", "moe_shared_expert_intermediate_size")
_CHECKED_IF_HELD = {"ffn_hidden_size", "moe_ffn_hidden_size", *shapes.LATENT_ARGS}
_UNTIED = "untie_embeddings_and_output_weights"
_RANK_FOLDER = r"mp_rank_\d+(_\d+)*"
_DISTRIBUTED_OPTIMIZER = "distrib_optim.pt"
_RUN_ARGS = (
    *("seed", "lr", "global_batch_size", "seq_length", "consumed_train_samples", "num_layers", "hidden_size"),
    *("ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "padded_vocab_size"),
    *("rotary_base", "rotary_interleaved", "norm_epsilon", "apply_layernorm_1p", "swiglu", "num_experts"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
)
_COPY_AGAIN = "copy all files of one checkpoint again"
_PREDICTION = re.compile(r"(.*\.)?mtp\.layers\..*", re.S)
_OPTIMIZER_KEY = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state\.(\w+)\.(.*)|.*)", re.S)
_SLOTS = {"fp32_param": MASTER, "param": MASTER}


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    folder = _iteration_in(source.folder, options.step) if TRACKER in source.folder.names() else source.folder
    has_ranks = any(re.fullmatch(_RANK_FOLDER, name) for name in folder.names())
    contents = _read_rank_files(folder, options) if has_ranks else _read_torch_dist(folder, options)
    contents = modules.with_norms_apart(contents)
    inferred, args = shapes.infer_args(contents), config_of(contents.rest)
    for key in (*_CHECKED, *sorted(inferred.keys() & _CHECKED_IF_HELD)):
        if key in args and args[key] != (inferred.get(key) or 0):
            raise MismatchError(
                f"the args of {folder.url} have {key} {str(args[key])[:40]}, and its tensors "
                f"{inferred.get(key, 'none')}; {_COPY_AGAIN}"
            )
    # A tensor that every layer lacks shows only in the args.
    for key in ("add_bias_linear", "add_qkv_bias", "qk_layernorm", "moe_router_enable_expert_bias"):
        if args.get(key) is True and inferred.get(key) is False:
            raise MismatchError(f"the args of {folder.url} have {key}, and it lacks those tensors")
    if args.get(_UNTIED) and not inferred[_UNTIED]:
        raise MismatchError(f"the args of {folder.url} say that it is untied, and it has no {OUTPUT}")
    contents.config |= inferred
    if folder.url.endswith(f"/{RELEASE}") and not contents.step:
        contents.step = None
    return contents


def _iteration_in(folder: Folder, step: int | None) -> Folder:
    text = folder.text(TRACKER).strip() if step is None else str(step)
    if not re.fullmatch(rf"[0-9]{{1,18}}|{RELEASE}", text):
        raise CorruptError(f"{folder.describe(TRACKER)} should hold an iteration or `{RELEASE}`, not {text[:40]!r}")
    if not (found := folder.sub(name := RELEASE if text == RELEASE else layout.iteration_folder(int(text)))).names():
        saved = some_of(name for name in folder.names() if name.startswith(("iter_", RELEASE)))
        asked = f"{TRACKER} names it" if step is None else f"step {step} is asked for"
        raise NotFoundError(f"{folder.describe(name)} is missing or empty, and {asked}; there is {saved or 'no other'}")
    return found


class _SavedRank(NamedTuple):
    # The model chunks, of which an interleaved pipeline has several on each rank.
    chunks: list[Contents]
    rest: dict[Any, Any]


def _read_rank_files(folder: Folder, options: ReadOptions) -> Contents:
    spec, whole = gpt.built_in_spec("megatron"), Contents("", folder.url, reader_specs=("megatron",))
    names = [name for name in folder.names() if re.fullmatch(_RANK_FOLDER, name)]
    first = _read_file(folder.sub(names[0]), whole)
    whole.config = config_of(first.rest)
    tp, pp, ep = _degrees(ParameterValues(spec, whole.config, options.settings, writing=False), first.chunks[0].url)
    rank_coords = _rank_coords(folder, names, tp, pp, ep)
    others = (partial(_read_file, folder.sub(name), Contents("", "")) for name in names[1:])
    files = dict(zip(names, [first, *in_parallel(others, folder.storage.read_threads)], strict=True))
    states = {file.chunks[0].url: (rank_coords[name], config_of(file.rest)) for name, file in files.items()}
    _check_one_run({url: args for url, (_, args) in states.items()})
    _check_rank_order(states, tp)
    ranks: dict[tuple[int, ...], Contents] = {
        (rank_coords[name][0], rank_coords[name][1], position, rank_coords[name][2]): chunk
        for name, file in files.items()
        for position, chunk in enumerate(file.chunks)
    }
    for (_, stage, position, _), chunk in ranks.items():
        if _leaves_prediction_behind(chunk.model, chunk):
            # Those layers need the embedding, so their stage has a copy of it.
            copied = "embedding." if stage or position else "mtp."
            chunk.model = {name: value for name, value in chunk.model.items() if not name.startswith(("mtp.", copied))}
    weights = {name: weight for chunk in ranks.values() for name, weight in chunk.weights.items()}
    whole.config |= shapes.infer_rank_args(weights, folder.url)
    whole.config["grouped_experts"] = any(name.endswith(".weight0") for name in weights)
    if routers := [weight for name, weight in weights.items() if name.endswith(".router.weight") and weight.shape]:
        whole.config.setdefault("num_experts", routers[0].shape[0])
    if whole.config["multi_latent_attention"]:
        whole.config["whole_down_projections"] = shapes.has_whole_down_projections(weights, whole.config, folder.url)
    if pp == 1 or OUTPUT not in weights:
        whole.config["untie_embeddings_and_output_weights"] = OUTPUT in weights
    degrees = {"TP": tp, "PP": pp, "VP": len(first.chunks), "EP": ep}
    whole.format = "Megatron, " + " x ".join(f"{axis} {n}" for axis, n in degrees.items() if n > 1 or axis == "TP")
    for files_along_tp in ranks_along(ranks, 0):  # only tp counts, as a grown model repeats layers and experts
        refuse_duplicates(files_along_tp)
    contents = gather(spec, ranks, options.settings, whole)
    _keep_rest(contents, {name: file.rest for name, file in files.items()})
    for rank in (rank for rank in map(folder.sub, names) if _DISTRIBUTED_OPTIMIZER in rank.names()):
        rank.size(_DISTRIBUTED_OPTIMIZER)  # which marks the file as seen, so that it is not listed a second time
        why = "the distributed optimizer's flat buffers do not name their parameters; a torch_dist checkpoint can"
        contents.leave_behind(_DISTRIBUTED_OPTIMIZER, why)
    return contents


def _leaves_prediction_behind(names: Iterable[str], contents: Contents) -> bool:
    if found := any(map(_PREDICTION.fullmatch, names)):
        why = "they are multi-token prediction layers, which no logit depends on and no built-in spec has"
        contents.leave_behind(f"{MODEL}/mtp.*", why)
    return found


def _degrees(values: ParameterValues, where: str) -> tuple[int, int, int]:
    """tp, pp and ep from the args. Folder names show neither a missing last rank, nor whether a number is pp or ep."""
    if unknown := [axis for axis in ("tp", "pp") if not values.knows(axis)]:
        hint = " ".join(f"--set {axis}=N" for axis in unknown)
        raise SpecError(f"{where} has no args that say how many ranks saved it; give {hint}")
    tp, pp, ep = (values[axis] if values.knows(axis) else 1 for axis in ("tp", "pp", "ep"))
    if not all(type(degree) is int and degree > 0 for degree in (tp, pp, ep)):
        found = ", ".join(str(degree)[:20] for degree in (tp, pp, ep))
        raise CorruptError(f"the numbers of ranks for {where} are not whole numbers above 0: tp, pp and ep are {found}")
    return tp, pp, ep


def _rank_coords(folder: Folder, names: list[str], tp: int, pp: int, ep: int) -> dict[str, tuple[int, int, int]]:
    rank_coords, most = {}, len(names) + 1
    for coords in product(range(min(tp, most)), range(min(pp, most)), range(min(ep, most))):
        if (name := layout.rank_folder(coords, pp, ep)) not in names:
            where = folder.describe(f"{name}/{RANK_FILE}")
            raise CorruptError(f"{where} is missing; gather the files of all {tp * pp * ep} ranks")
        rank_coords[name] = coords
    if strays := [name for name in names if name not in rank_coords]:
        raise CorruptError(f"{folder.describe(strays[0])} is no rank of TP {tp} x PP {pp}, so it is from another save")
    return rank_coords


def _read_file(folder: Folder, whole: Contents) -> _SavedRank:
    where = folder.describe(RANK_FILE)
    if RANK_FILE not in folder.names():
        if "model_rng.pt" in folder.names():
            raise UnsupportedError(f"{folder.describe('model_rng.pt')} is a legacy file; save it with today's Megatron")
        raise CorruptError(f"{where} is missing; gather the files of every rank")
    saved = read_torch(folder, RANK_FILE)
    keys = [key for key in saved if re.fullmatch(rf"{MODEL}\d*", str(key))] if isinstance(saved, dict) else []
    if not keys or {*keys} != {*(keys := layout.chunk_keys(len(keys)))}:
        raise CorruptError(f"{where} has no `model`, or `model0` and onward, so it is not a file that Megatron wrote")
    rest = layout.plain_state({key: value for key, value in saved.items() if key not in keys}, where, whole)
    named, chunks = rest.pop(NAMED_OPTIMIZERS, {}), []
    for key in keys:
        chunk = Contents("", where, step=step_in({layout.ITERATION: rest.get(layout.ITERATION)}))
        chunk.model = layout.without_extra_state(model_of(saved[key], Contents("", where)), chunk)
        shapes.refuse_variants(chunk.model, config_of(rest), where)
        chunk.optimizers = _named_optimizers(named, key, where)
        chunks.append(chunk)
    layout.check_version(rest.get(layout.VERSION), where)
    return _SavedRank(chunks, rest)


def _named_optimizers(named: Any, chunk: str, where: str) -> dict[str, SavedOptimizer]:
    try:
        optimizers = {}
        for key, saved in named.get(chunk, {}).items():
            slots = {str(name): dict(found) for name, found in saved["state"].items()}
            optimizers[str(key)] = optimizer = SavedOptimizer(slots, [], dict(saved["extra"]))
            for group in saved["groups"]:
                names = list(map(str, group["parameters"]))
                optimizer.groups.append(ParamGroup(int(group["index"]), names, dict(group["options"]), group["kind"]))
        return optimizers
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise CorruptError(f"{where} is malformed: its {NAMED_OPTIMIZERS} are not as waypost writes them") from None


def _keep_rest(contents: Contents, rests: Mapping[str, dict[Any, Any]]) -> None:
    """Keep what the ranks agree on once, and the rest by rank. The first rank's args stand for all."""
    first, *others = rests.values()
    for key, value in first.items():
        agreed = key == layout.ARGS or all(equal_values(value, other[key]) for other in others if key in other)
        if agreed and key not in (*layout.RANK_LOCAL_KEYS, UNMAPPED, *contents.optimizers):
            contents.rest[key] = value
    for name, rest in rests.items():
        own = {key: value for key, value in rest.items() if key not in contents.rest and value is not None}
        if own:
            contents.rest.setdefault(UNMAPPED, {})[name] = own
        for key in own:
            why = "numbers its parameters, rank by rank" if key == OPTIMIZER else "belongs to the ranks that saved it"
            contents.note(f"Megatron's {str(key)[:100]} {why}, so each rank's is kept as it is in {UNMAPPED}")


def _check_one_run(args_by_file: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise if the files' args are of different runs. Stages share no tensor whose copies could show that."""
    first: dict[str, tuple[str, Any]] = {}
    for url, args in args_by_file.items():
        for key in (key for key in _RUN_ARGS if key in args):
            other, value = first.setdefault(key, (url, args[key]))
            if not equal_values(value, args[key]):
                raise MismatchError(
                    f"{url} has {key} {str(args[key])[:40]} and {other} has {str(value)[:40]}: they are from "
                    f"different runs; {_COPY_AGAIN}"
                )


def _check_rank_order(files: Mapping[str, tuple[tuple[int, int, int], Mapping[str, Any]]], tp: int) -> None:
    """Raise if a file is in another rank's folder, going by the global rank in its args.

    In both of Megatron's rank orders tp counts fastest, and with the other coordinates equal, a later stage or a later
    share of the experts has a higher rank.
    """
    ranks = {coords: (url, args["rank"]) for url, (coords, args) in files.items() if type(args.get("rank")) is int}
    if len({rank for _, rank in ranks.values()}) < 2:  # a converter, which writes all files in one process
        return
    for coords, (url, rank) in ranks.items():
        if rank % tp != coords[0]:
            own = rank % tp
            raise MismatchError(f"{url} was saved by rank {rank}, which is tensor-parallel rank {own}; {_COPY_AGAIN}")
        for before in ((coords[0], coords[1] - 1, coords[2]), (coords[0], coords[1], coords[2] - 1)):
            if before in ranks and ranks[before][1] >= rank:
                raise MismatchError(
                    f"{url} was saved by rank {rank} and {ranks[before][0]} by rank {ranks[before][1]}, so one is in "
                    f"another's folder; {_COPY_AGAIN}"
                )


def _read_torch_dist(folder: Folder, options: ReadOptions) -> Contents:
    if BACKENDS_FILE not in folder.names():
        raise UnsupportedError(
            f"{folder.url} has neither mp_rank_* folders nor {BACKENDS_FILE}: its save never finished, or it has "
            "another --ckpt-format than torch and torch_dist"
        )
    if (backend := folder.json(BACKENDS_FILE).get("sharded_backend")) != "torch_dist":
        advice = "load it with Megatron and save it as torch_dist"
        raise UnsupportedError(f"{folder.describe(BACKENDS_FILE)} names the backend {str(backend)[:40]}; {advice}")
    items, _ = read_items(folder)
    contents = Contents("Megatron torch_dist", folder.url, reader_specs=("megatron", "megatron-torch-dist"))
    where = folder.describe(COMMON_FILE)
    if COMMON_FILE not in folder.names():
        raise CorruptError(f"{where} is missing; copy the whole folder")
    common = layout.plain_state(read_torch(folder, COMMON_FILE), where, contents)
    layout.check_version(common.get(layout.VERSION, layout.FIRST_VERSION), where)
    contents.config, contents.step = config_of(common), step_in(common)
    items = layout.without_extra_state(items, contents)
    if _leaves_prediction_behind(items, contents):
        items = {key: item for key, item in items.items() if not _PREDICTION.fullmatch(key)}
    weights = {key: item for key, item in items.items() if isinstance(item, Tensor) and not _OPTIMIZER_KEY.match(key)}
    names = bare_names(list(weights))
    contents.model = {names[key]: weight for key, weight in weights.items()}
    shapes.refuse_variants(contents.model, contents.config, folder.url)
    if EMBEDDING not in contents.model:
        raise UnsupportedError(f"{folder.url} has {some_of(weights, 3)} and no {EMBEDDING}, so it is no Megatron GPT")
    others = {key: item for key, item in items.items() if key not in weights}
    contents.optimizers = _named_optimizers(common.pop(NAMED_OPTIMIZERS, {}), MODEL, where)
    _take_slots(contents, others, names)
    contents.config["stacked_layers"] = not any(re.match(r"decoder\.layers\.\d", name) for name in contents.model)
    settings = {name: value for name, value in options.settings.items() if name != "stacked_layers"}
    contents = from_stored(gpt.built_in_spec("megatron-torch-dist"), contents, settings)
    unmapped = layout.plain_state(others, folder.url, contents)
    unmapped |= {key: common.pop(key) for key in (*layout.RANK_LOCAL_KEYS, UNMAPPED) if key in common}
    contents.rest = common | ({UNMAPPED: unmapped} if unmapped else {})
    _add_notes(contents, unmapped)
    return contents


def _take_slots(contents: Contents, items: dict[str, Any], names: dict[str, str]) -> None:
    """Move the optimizer's slots from `items` to the contents: all or none, so that no optimizer is left partial."""
    found = {key: match for key in items if (match := _OPTIMIZER_KEY.fullmatch(key)) and match[1]}
    optimizer = SavedOptimizer()
    for key, match in found.items():
        weight, slots = contents.model.get(name := names.get(match[2], "")), optimizer.slots
        slot = _SLOTS.get(match[1], match[1])
        if weight is None or getattr(items[key], "shape", None) != weight.shape or slot in slots.get(name, ()):
            return
        slots.setdefault(name, {})[slot] = items[key]
    for name, own in optimizer.slots.items():
        contents.optimizers.setdefault(OPTIMIZER, SavedOptimizer()).slots.setdefault(name, {}).update(own)
    for key in found:
        del items[key]


def _add_notes(contents: Contents, unmapped: dict[Any, Any]) -> None:
    flat = [key for key in unmapped if _OPTIMIZER_KEY.match(str(key))]
    if flat and not contents.optimizers:
        contents.note(
            f"the distributed optimizer's state is in flat buffers, as with dp_reshardable, and is kept as it is in "
            f"{UNMAPPED}; it is converted if Megatron saves it with --dist-ckpt-optim-fully-reshardable"
        )
    elif flat or OPTIMIZER in unmapped:
        contents.note(
            f"the files do not say which parameter is in which of the optimizer's groups, so those and its step "
            f"count are kept in {UNMAPPED}"
        )
    if others := {str(key).partition("/")[0] for key in unmapped if key not in (*flat, OPTIMIZER)}:
        contents.note(f"what belongs to the ranks that saved it is kept in {UNMAPPED}: {some_of(sorted(others))}")
