"""The checks that the ranks' files are of one run, and each in its own folder."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import MismatchError
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.samples import refuse_copies
from waypost.reshard.spec.following import alike

_OF_THE_RUN = (
    *("seed", "lr", "global_batch_size", "seq_length", "consumed_train_samples", "num_layers", "hidden_size"),
    *("ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "padded_vocab_size"),
    *("rotary_base", "rotary_interleaved", "norm_epsilon", "apply_layernorm_1p", "swiglu", "num_experts"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
)
_AGAIN = "copy all files of one checkpoint again"


def check_one_run(args_by_file: Mapping[str, Mapping[str, Any]]) -> None:
    """Stages share no tensor whose copies could be compared."""
    first: dict[str, tuple[str, Any]] = {}
    for url, args in args_by_file.items():
        for key in (key for key in _OF_THE_RUN if key in args):
            other, value = first.setdefault(key, (url, args[key]))
            if not alike(value, args[key]):
                raise MismatchError(
                    f"{url} has {key} {str(args[key])[:40]} and {other} has {str(value)[:40]}: they are from "
                    f"different runs; {_AGAIN}"
                )


def check_seats(files: Mapping[str, tuple[tuple[int, int, int], Mapping[str, Any]]], tp: int) -> None:
    """Each file with its seat along tp, pp and ep, and its args, which have the global rank of its writer.

    In both of Megatron's orders of the ranks, tp counts fastest, and with the other seats alike a later stage or a
    later share of the experts has a higher rank.
    """
    ranks = {seat: (url, args["rank"]) for url, (seat, args) in files.items() if type(args.get("rank")) is int}
    if len({rank for _, rank in ranks.values()}) < 2:  # a converter, which writes all files in one process
        return
    for seat, (url, rank) in ranks.items():
        if rank % tp != seat[0]:
            raise MismatchError(f"{url} was saved by rank {rank}, which is tensor-parallel rank {rank % tp}; {_AGAIN}")
        for before in ((seat[0], seat[1] - 1, seat[2]), (seat[0], seat[1], seat[2] - 1)):
            if before in ranks and ranks[before][1] >= rank:
                raise MismatchError(
                    f"{url} was saved by rank {rank} and {ranks[before][0]} by rank {ranks[before][1]}, so one is in "
                    f"another's folder; {_AGAIN}"
                )


def check_no_copies(ranks: Mapping[tuple[int, ...], Contents]) -> None:
    """Along tp only, since a model that was grown from a smaller one has layers or experts that are alike."""
    shards: dict[tuple[int, ...], dict[str, Contents]] = {}
    for seat, rank in ranks.items():
        shards.setdefault(seat[1:], {})[rank.url] = rank
    for group in shards.values():
        refuse_copies({url: list(rank.weights.values()) for url, rank in group.items()})
