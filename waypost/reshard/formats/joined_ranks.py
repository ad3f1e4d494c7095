"""Joins the files in which each rank saved its DTensors or ShardedTensors, by the placements that these carry."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.rank_shards import RankShard
from waypost.reshard.files.read_ahead import small_read_threads
from waypost.reshard.files.state_dict_reader import fill_from_state_dict, sanitize
from waypost.reshard.files.torch_pickle import RankShardError
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.model.arithmetic import replicated
from waypost.reshard.model.containers import items_in, tensors_in, with_items
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor, join
from waypost.reshard.spec.param_state import equal_values
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import GROUPS_KEY, Path, name_of

# Each rank's file, as messages name it, with what it holds at some place.
ByRank = Sequence[tuple[str, Any]]

_BATCH_STATISTICS = r"(.*\.)?(running_mean|running_var|num_batches_tracked)"
_COUNTERS = r"(global_)?steps?|iteration|iter_num|last_epoch"
_MAX_GENERATOR_BYTES = 8192
_RANK_FILE = re.compile(r"(.*?)[._-]?(?<![a-z])(?:rank|shard)[._-]?(\d{1,9})(.*)\.(?:pt|pth|ckpt|bin)")


def read_ranks(folder: Folder, files: Sequence[str], contents: Contents, path: Path = ()) -> list[tuple[str, Any]]:
    """What each file holds, as plain data with `RankShard`s in it."""

    def read_one(file: str, like: Any = None) -> Any:
        return _sharing(sanitize(read_torch(folder, file, shards=True), path, contents), like)

    first = read_one(files[0])
    others = in_parallel((partial(read_one, file, first) for file in files[1:]), small_read_threads(folder.storage))
    return list(zip(map(folder.describe, files), [first, *others], strict=True))


def _sharing(value: Any, like: Any) -> Any:
    """`value` with the keys and equal step counters of another rank's, which else take as much memory as shards."""
    if type(value) not in (dict, OrderedDict) or not isinstance(like, dict) or list(value) != list(like):
        return value
    items = {key: _sharing(value[key], other) for key, other in like.items()}
    if "step" in items and equal_values(items["step"], like["step"]):
        items["step"] = like["step"]
    return type(value)(items)


def shards_in(value: Any) -> list[RankShard]:
    return [tensor for _, tensor in tensors_in(value) if isinstance(tensor, RankShard)]


def holds_shards(folder: Folder, file: str) -> bool:
    """Whether a file has DTensors or ShardedTensors. One that cannot be read is left for its reader to explain."""
    try:
        read_torch(folder, file)
    except (CorruptError, UnsupportedError) as error:
        return isinstance(error, RankShardError)
    return False


def files_by_key(names: Sequence[str]) -> dict[str, list[str]]:
    """The files that are named after a rank, in the ranks' order, by the rest of their name: `model` or `optim`."""
    files: dict[str, list[str]] = {}
    for found in sorted(filter(None, map(_RANK_FILE.fullmatch, names)), key=lambda found: int(found[2])):
        files.setdefault((found[1] + found[3]).strip("._-"), []).append(found[0])
    return files


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    files = files_by_key(source.folder.names())
    if options.step is not None:
        files = {
            key: names for key, names in files.items() if re.search(rf"(?<!\d)0*{options.step}(?!\d)", key)
        } or files
    if len({tuple(re.findall(r"\d+", key)) for key in files}) > 1:
        raise NotFoundError(f"{source.folder.url} holds several checkpoints ({some_of(files)}); choose with --step")
    return read_files(
        source.folder, {re.sub(r"[._-]?(step)?[._-]?\d+", "", key): names for key, names in files.items()}, options
    )


def read_files(folder: Folder, files: Mapping[str, Sequence[str]], options: ReadOptions) -> Contents:
    """Read one state from the ranks' files. If each rank saved several, `files` has the state's key for each kind."""
    contents, state = Contents("", folder.url), {}
    for key, names in files.items():
        ranks = read_ranks(folder, names, contents)
        needed = max([*(prod(shard.place.shape) for shard in shards_in(ranks[0][1])), *map(len, files.values())])
        if needed > len(names):
            raise CorruptError(f"{folder.url} has only {some_of(names)}, and {needed} ranks saved it")
        state[key] = RankJoiner(contents).join(ranks, (key,) if len(files) > 1 else ())
    contents.format = f"torch.save of distributed tensors, {max(map(len, files.values()))} ranks"
    fill_from_state_dict(contents, state if len(files) > 1 else state.popitem()[1], options)
    return contents


class RankJoiner:
    """Makes one state from those of all ranks. What is one tensor under two names in every rank stays one."""

    def __init__(self, contents: Contents, *, buffers_of_rank_zero: bool = False) -> None:
        self._contents, self._buffers_of_rank_zero = contents, buffers_of_rank_zero
        self._joined: dict[tuple[Any, ...], Tensor] = {}

    def join(self, ranks: ByRank, path: Path) -> Any:
        where, first = ranks[0]
        if any(isinstance(value, RankShard) for _, value in ranks):
            return self._shards(ranks, name_of(path))
        if isinstance(first, Tensor) and all(isinstance(value, Tensor) for _, value in ranks):
            return self._copies(ranks, path)
        if not isinstance(first, dict) and not any(shards_in(value) for _, value in ranks):
            return self._value(ranks, path)
        items = [(other, dict(items_in(value))) for other, value in ranks]
        keys = items[0][1].keys()
        for other, held in items:
            if odd := held.keys() ^ keys:
                raise MismatchError(
                    f"only one of {where} and {other} has {some_of(sorted(name_of((*path, key)) for key in odd))}; "
                    "they may be of different runs"
                )
        return with_items(first, {key: self.join([(w, held[key]) for w, held in items], (*path, key)) for key in keys})

    def _shards(self, ranks: ByRank, name: str) -> Tensor:
        where, first = next(one for one in ranks if isinstance(one[1], RankShard))
        copies: dict[Box, list[tuple[str, Tensor]]] = {}
        for other, shard in ranks:
            if not isinstance(shard, RankShard) or (shard.dtype, shard.shape) != (first.dtype, first.shape):
                raise MismatchError(f"{name} is a distributed {first} in {where}, and not in {other}")
            if shard.place.shape != first.place.shape:
                meshes = f"{list(first.place.shape)} ranks in {where} and on {list(shard.place.shape)} in {other}"
                raise MismatchError(f"{name} lies on {meshes}, so they are not of one run")
            for offset, piece in zip(shard.offsets, shard.pieces, strict=True):
                copies.setdefault(Box(offset, piece.shape), []).append((other, piece))
        key = (first.shape, *(part for _, shard in ranks for part in (shard.offsets, *shard.pieces)))
        if key not in self._joined or not copies:
            parts = [(box.offset, replicated(held, f"a shard of {name}")) for box, held in copies.items()]
            self._joined[key] = join(first.dtype, first.shape, parts, f"{name} in {self._contents.url}")
        return self._joined[key]

    def _copies(self, ranks: ByRank, path: Path) -> Any:
        first, name = ranks[0][1], str(path[-1]) if path else ""
        if self._buffers_of_rank_zero or re.fullmatch(_BATCH_STATISTICS, name):
            if not all(equal_values(first, value) for _, value in ranks):
                self._contents.note(
                    "of buffers that each rank updates by itself, such as BatchNorm's, rank 0's is taken"
                )
            return first
        is_generator = first.dtype == "uint8" and first.nbytes <= _MAX_GENERATOR_BYTES
        # A module's entries have dotted names. Elsewhere a scalar or a generator's state may be a rank's own.
        if "." not in name and (is_generator or not first.shape):
            return self._value(ranks, path)
        if (key := tuple(id(value) for _, value in ranks)) not in self._joined:
            self._joined[key] = replicated(ranks, f"{name_of(path)}, which is no DTensor or ShardedTensor,")
        return self._joined[key]

    def _value(self, ranks: ByRank, path: Path) -> Any:
        if GROUPS_KEY in path or (path and re.fullmatch(_COUNTERS, str(path[-1]))):
            return agreed(ranks, name_of(path))
        if all(equal_values(ranks[0][1], value) for _, value in ranks):
            return ranks[0][1]
        self._contents.note(f"{name_of(path)} differs between the ranks, so it is a list with each file's value")
        return [value for _, value in ranks]


def agreed(ranks: ByRank, name: str) -> Any:
    """A small value that every rank of one step saves alike."""
    where, first = ranks[0]
    for other, value in ranks:
        if not equal_values(first, value):
            raise MismatchError(f"{name} differs between {where} and {other}, so they are of different steps or runs")
    return first
