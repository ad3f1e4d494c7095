"""The weight files of a Hugging Face folder, and their index."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from waypost.errors import CorruptError, NotFoundError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.output import OutputFile
from waypost.reshard.files.safetensors import read_safetensors, safetensors_segments
from waypost.reshard.files.side_files import json_bytes
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.hf.rank_files import rank_files, refuse_rank_file
from waypost.reshard.model.tensors import Tensor

_INDEX = ".index.json"
_SAFETENSORS = "model.safetensors"
# In the order in which transformers looks.
_WHOLE_FILES = (_SAFETENSORS, "pytorch_model.bin")
_SHARD = re.compile(r"((?:pytorch_)?model)-([0-9]{1,9})-of-([0-9]{1,9})\.(safetensors|bin)")


class ShardFiles(NamedTuple):
    files: list[str]
    index_file: str | None = None
    # The index's map from each tensor's name to its file.
    weight_map: Mapping[str, str] = {}
    # Each file has one rank's parts of the tensors, which `join_rank_files` puts together.
    are_of_ranks: bool = False


def find_shards(folder: Folder) -> ShardFiles:
    for whole in _WHOLE_FILES:
        if whole in folder.names():
            return ShardFiles([whole])
        if whole + _INDEX in folder.names():
            return _indexed(folder, whole + _INDEX)
        named = [found for found in map(_SHARD.fullmatch, folder.names()) if found and whole.endswith(found[4])]
        if named:
            return ShardFiles(_counted(folder, named))
    if files := rank_files(folder):
        return ShardFiles(files, are_of_ranks=True)
    raise NotFoundError(f"{folder.url} has no {' or '.join(_WHOLE_FILES)}, and no shards of one")


def read_shards(folder: Folder, shards: ShardFiles) -> dict[Any, Any]:
    """The state dict, as the files hold it."""
    saved: dict[Any, Any] = {}
    weight_map: dict[Any, str] = {}
    for file in shards.files:
        is_safetensors = file.endswith(".safetensors")
        held, metadata = read_safetensors(folder, file) if is_safetensors else (read_torch(folder, file), {})
        refuse_rank_file(metadata, folder, file)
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


def _indexed(folder: Folder, index: str) -> ShardFiles:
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
    return ShardFiles(files, index, weight_map)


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
