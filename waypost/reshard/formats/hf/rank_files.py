"""The files that the ranks write with DCP's `HuggingFaceStorageWriter(save_distributed=True)`, before consolidation.

Each header has the offsets of its shards, but neither the full shapes nor the number of ranks. So a lost last rank
leaves no gap, and torch's own reader then returns tensors that are too short. Unless an uneven tensor, the model's
config or the user rules that out, the contents are `unconfirmed`, and no conversion takes them.
"""

import re
from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

import msgspec

from waypost.errors import CorruptError, MismatchError, UnsupportedError, UsageError, some_of
from waypost.reshard.files.file_tensors import checked_shape
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.safetensors import read_safetensors
from waypost.reshard.files.side_files import quantisation_of
from waypost.reshard.formats.hf.asking import NotDescribedError
from waypost.reshard.formats.hf.exporting import check_fit
from waypost.reshard.formats.hf.names import architecture_of
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor, join
from waypost.universal_format.boxes import Shape

# Where the ranks write if the files are to be consolidated afterwards.
SUBFOLDER = "sharded"
_NAME = re.compile(r"(?:sharded/)?shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"
_SETTING = "files"


class _Offsets(msgspec.Struct):
    saved_offsets: list[int]


class _Shard(NamedTuple):
    # Both count from 1. `part` is the number that `fqn_to_index_mapping` gives the tensor.
    rank: int
    part: int
    offset: Shape
    tensor: Tensor


def rank_files(folder: Folder) -> list[str]:
    """The ranks' files in the folder, or else in its `sharded` subfolder."""
    own = list(filter(_NAME.fullmatch, folder.names()))
    if own or SUBFOLDER not in folder.names():
        return own
    return [f"{SUBFOLDER}/{name}" for name in folder.sub(SUBFOLDER).names() if _NAME.fullmatch(name)]


def refuse_rank_file(metadata: Mapping[str, str], folder: Folder, file: str) -> None:
    """Refuse one rank's file, whose shards have the names of whole tensors."""
    where = folder.describe(file)
    offsets = _offsets_in(metadata, where)
    if offsets and re.match(r"shard-\d+-", file):
        raise UnsupportedError(f"{where} holds one rank's parts of tensors; give the folder that has every rank's file")
    if any(map(any, offsets.values())):
        raise UnsupportedError(
            f"{where} holds one rank's parts of tensors; give the folder that has every rank's file under the name "
            "that HuggingFaceStorageWriter gave it. Without save_distributed=True, the ranks write over each other"
        )


def join_rank_files(folder: Folder, files: list[str], contents: Contents, options: ReadOptions) -> dict[str, Tensor]:
    """The whole state dict. Raises if anything shows that a file is lost."""
    numbers = {file: tuple(map(int, found.groups())) for file in files if (found := _NAME.fullmatch(file))}
    if len(counts := {count for _, _, count in numbers.values()}) > 1:
        raise CorruptError(f"{folder.url} has the files of several saves ({some_of(files, 4)}); keep one set")
    shards: dict[str, list[_Shard]] = {}
    for file, (rank, part, _) in numbers.items():
        tensors, metadata = read_safetensors(folder, file)
        offsets = _offsets_in(metadata, folder.describe(file))
        for name, tensor in tensors.items():
            if name not in offsets or len(offsets[name]) != len(tensor.shape):
                raise CorruptError(f"{folder.describe(file)} is malformed: it does not say where {name[:200]} lies")
            shards.setdefault(name, []).append(_Shard(rank, part, offsets[name], tensor))
    joined = {name: _joined(name, held, folder.url) for name, held in shards.items()}

    contents.parameters.add(_SETTING)
    if (written := options.settings.get(_SETTING)) is None:
        if sign := next(_signs_of_loss(shards, counts.pop()), None):
            raise CorruptError(
                f"{folder.url} seems to have lost a file: {sign}; gather the files of every rank. If the save wrote "
                f"no other file, say how many it wrote with --set {_SETTING}=N"
            )
        if not _shows_last_rank(shards, ranks := max(rank for rank, _, _ in numbers.values())):
            contents.unconfirmed = (
                f"the files are of {ranks} rank(s), and nothing in them shows that no later rank's are lost; give the "
                f"model's config with --config, or say how many files the save wrote with --set {_SETTING}=N"
            )
    elif type(written) is not int:
        raise UsageError(f"{_SETTING} must be the number of files that the ranks wrote, not {written!r}")
    elif written != len(files):
        raise CorruptError(f"{folder.url} has {len(files)} of the ranks' files, and --set {_SETTING} says {written}")
    return joined


def check_sizes(contents: Contents, options: ReadOptions) -> None:
    """Hold the joined tensors to the model's config, which shows a lost last rank where the files cannot."""
    if "model_type" in contents.config and options.spec is None and quantisation_of(contents) is None:
        try:
            if not (architecture := architecture_of(contents, contents.config)).is_guess and options.live is None:
                check_fit(contents, contents.config, architecture)
                contents.unconfirmed = None
        except NotDescribedError:
            return
        except MismatchError as error:
            raise MismatchError(f"{error}. If that is right, the last rank's files are missing") from None


def _offsets_in(metadata: Mapping[str, str], where: str) -> dict[str, Shape]:
    try:
        found = msgspec.json.decode(metadata.get(_OFFSETS, "{}"), type=dict[str, _Offsets])
    except (msgspec.DecodeError, RecursionError):
        raise CorruptError(f"{where} is malformed: its {_OFFSETS} is unreadable") from None
    return {name: checked_shape(one.saved_offsets, where, multiplied=False) for name, one in found.items()}


def _joined(name: str, shards: list[_Shard], where: str) -> Tensor:
    first = shards[0].tensor
    if any(len(shard.offset) != len(first.shape) for shard in shards):
        raise CorruptError(f"the shards of {name[:200]} in {where} differ in their axes, so they are of several saves")
    # An empty shard counts too: it lies at the tensor's end, and so shows how long that is.
    ends = [[start + size for start, size in zip(it.offset, it.tensor.shape, strict=True)] for it in shards]
    shape = checked_shape([max(axis) for axis in zip(*ends, strict=True)], where)
    try:
        return join(first.dtype, shape, [(shard.offset, shard.tensor) for shard in shards], name[:200])
    except MismatchError as error:
        raise CorruptError(f"{where} lacks a rank's file, or has some of another save: {error}") from None


def _shows_last_rank(shards: Mapping[str, list[_Shard]], ranks: int) -> bool:
    """Whether the rows are cut as by a 1-D mesh of `ranks`, and some tensor's as by no larger one."""
    cut = [held for held in shards.values() if held[1:]]
    if any(any(shard.offset[1:]) for held in cut for shard in held):
        return False
    for held in cut:
        rows = [shard.tensor.shape[0] for shard in sorted(held, key=lambda shard: shard.rank) if shard.tensor.shape]
        # Each rank gets ceil(rows / ranks) until they run out, so a short shard is the tensor's end.
        if len(rows) == ranks and rows[-1] < rows[0] == ceil(sum(rows) / ranks) > ceil(sum(rows) / (ranks + 1)):
            return True
    return False


def _signs_of_loss(shards: Mapping[str, list[_Shard]], parts: int) -> Iterator[str]:
    """What a whole save shows only in rare cases, as when it has fewer tensors than replicas."""
    ranks = {shard.rank for held in shards.values() for shard in held}
    by_part: dict[int, list[list[_Shard]]] = {}
    for held in shards.values():
        by_part.setdefault(held[0].part, []).append(held)
    for what, present, count in (("shard", ranks, max(ranks, default=1)), ("model", by_part.keys(), parts)):
        if (gap := next(number for number in range(1, len(present) + 2) if number not in present)) <= count:
            yield f"no name has {what}-{gap:05}"
    for name, held in shards.items():
        # A mesh cuts a tensor into a number of shards that divides its size. Of several empty ones, one is written.
        if all(shard.tensor.numel for shard in held) and len(ranks) % len(held):
            yield f"{name[:200]} has {len(held)} shards, into which no mesh of {len(ranks)} ranks cuts a tensor"
    most = max(map(len, shards.values()), default=1)
    for part, tensors in by_part.items() if most > 1 else ():
        absent = ranks - {shard.rank for held in tensors for shard in held}
        # Replicas and pipeline stages write only some of the parts, but then no tensor there is a shard short.
        counts = [len(held) for held in tensors if held[0].tensor.shape and all(it.tensor.numel for it in held)]
        if absent and max(counts, default=0) == most - 1:
            yield f"the tensors of model-{part:05} have a shard fewer than others, and shard-{max(absent):05} lacks it"
