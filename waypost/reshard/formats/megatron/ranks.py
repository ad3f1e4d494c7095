"""Reading Megatron's `torch` format, which has one file for each rank."""

import re
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, SpecError, UnsupportedError
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import model_of, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.megatron import layout
from waypost.reshard.formats.megatron.gpt import OUTPUT, built_in_spec, infer_mlp_args, refuse_variants
from waypost.reshard.formats.megatron.layout import ARGS, ITERATION, NAMED_OPTIMIZERS, RANK_FILE
from waypost.reshard.model.contents import MODEL, OPTIMIZER, UNMAPPED, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.sample_checks import refuse_duplicates
from waypost.reshard.spec import ParameterValues, gather
from waypost.reshard.spec.param_state import equal_values
from waypost.runtime.deadlines import in_parallel

FOLDER = r"mp_rank_\d+(_\d+)*"
_DISTRIBUTED_OPTIMIZER = "distrib_optim.pt"
_RUN_ARGS = (
    *("seed", "lr", "global_batch_size", "seq_length", "consumed_train_samples", "num_layers", "hidden_size"),
    *("ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "padded_vocab_size"),
    *("rotary_base", "rotary_interleaved", "norm_epsilon", "apply_layernorm_1p", "swiglu", "num_experts"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
)
_COPY_AGAIN = "copy all files of one checkpoint again"


class _SavedRank(NamedTuple):
    # The model chunks, of which an interleaved pipeline has several on each rank.
    chunks: list[Contents]
    rest: dict[Any, Any]


def read(folder: Folder, options: ReadOptions) -> Contents:
    spec, whole = built_in_spec("megatron"), Contents("", folder.url, reader_specs=("megatron",))
    names = [name for name in folder.names() if re.fullmatch(FOLDER, name)]
    first = _read_file(folder.sub(names[0]), whole)
    whole.config = layout.config_of(first.rest)
    tp, pp, ep = _degrees(ParameterValues(spec, whole.config, options.settings, writing=False), first.chunks[0].url)
    rank_coords = _rank_coords(folder, names, tp, pp, ep)
    others = (partial(_read_file, folder.sub(name), Contents("", "")) for name in names[1:])
    files = dict(zip(names, [first, *in_parallel(others, folder.storage.read_threads)], strict=True))
    states = {file.chunks[0].url: (rank_coords[name], layout.config_of(file.rest)) for name, file in files.items()}
    _check_one_run({url: args for url, (_, args) in states.items()})
    _check_rank_order(states, tp)
    ranks: dict[tuple[int, ...], Contents] = {
        (rank_coords[name][0], rank_coords[name][1], position, rank_coords[name][2]): chunk
        for name, file in files.items()
        for position, chunk in enumerate(file.chunks)
    }
    weights = {name: weight for chunk in ranks.values() for name, weight in chunk.weights.items()}
    whole.config |= infer_mlp_args(weights, folder.url) | {
        "transformer_engine": any(".layer_norm_" in name for name in weights),
        "grouped_experts": any(name.endswith(".weight0") for name in weights),
    }
    if pp == 1 or OUTPUT not in weights:
        whole.config["untie_embeddings_and_output_weights"] = OUTPUT in weights
    degrees = {"TP": tp, "PP": pp, "VP": len(first.chunks), "EP": ep}
    whole.format = "Megatron, " + " x ".join(f"{axis} {n}" for axis, n in degrees.items() if n > 1 or axis == "TP")
    _check_no_copies(ranks)
    contents = gather(spec, ranks, options.settings, whole)
    _keep_rest(contents, {name: file.rest for name, file in files.items()})
    if any(_DISTRIBUTED_OPTIMIZER in folder.sub(name).names() for name in names):
        why = "the distributed optimizer's flat buffers do not name their parameters; a torch_dist checkpoint can"
        contents.leave_behind(_DISTRIBUTED_OPTIMIZER, why)
    return contents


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
            raise CorruptError(
                f"{folder.describe(f'{name}/{RANK_FILE}')} is missing; gather the files of all {tp * pp * ep} ranks"
            )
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
        chunk = Contents("", where, step=step_in({ITERATION: rest.get(ITERATION)}))
        chunk.model = layout.without_extra_state(model_of(saved[key], Contents("", where)), chunk)
        refuse_variants(chunk.model, layout.config_of(rest), where)
        chunk.optimizers = _named_optimizers(named, key, where)
        chunks.append(chunk)
    layout.check_version(rest.get(layout.VERSION), where)
    return _SavedRank(chunks, rest)


def _named_optimizers(named: Any, chunk: str, where: str) -> dict[str, SavedOptimizer]:
    try:
        return {
            str(key): SavedOptimizer(
                {str(name): dict(slots) for name, slots in saved["state"].items()},
                [
                    ParamGroup(
                        int(group["index"]), list(map(str, group["parameters"])), dict(group["options"]), group["kind"]
                    )
                    for group in saved["groups"]
                ],
                dict(saved["extra"]),
            )
            for key, saved in named.get(chunk, {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise CorruptError(f"{where} is malformed: its {NAMED_OPTIMIZERS} are not as waypost writes them") from None


def _keep_rest(contents: Contents, rests: Mapping[str, dict[Any, Any]]) -> None:
    """Keep what the ranks agree on once, and the rest by rank. The first rank's args stand for all."""
    first, *others = rests.values()
    for key, value in first.items():
        agreed = key == ARGS or all(equal_values(value, other[key]) for other in others if key in other)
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
            raise MismatchError(
                f"{url} was saved by rank {rank}, which is tensor-parallel rank {rank % tp}; {_COPY_AGAIN}"
            )
        for before in ((coords[0], coords[1] - 1, coords[2]), (coords[0], coords[1], coords[2] - 1)):
            if before in ranks and ranks[before][1] >= rank:
                raise MismatchError(
                    f"{url} was saved by rank {rank} and {ranks[before][0]} by rank {ranks[before][1]}, so one is in "
                    f"another's folder; {_COPY_AGAIN}"
                )


def _check_no_copies(ranks: Mapping[tuple[int, ...], Contents]) -> None:
    """Raise if two tp ranks hold the same values. Only tp counts, as a grown model repeats layers and experts."""
    shards: dict[tuple[int, ...], dict[str, Contents]] = {}
    for coords, rank in ranks.items():
        shards.setdefault(coords[1:], {})[rank.url] = rank
    for group in shards.values():
        refuse_duplicates({url: list(rank.weights.values()) for url, rank in group.items()})
