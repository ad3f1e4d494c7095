"""The weight files of a Hugging Face folder, and their index."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from waypost.errors import CorruptError, NotFoundError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.output import OutputFile
from waypost.reshard.files.safetensors import keep_metadata, read_safetensors, safetensors_segments, take_metadata
from waypost.reshard.files.side_files import json_bytes, library_of
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.hf.rank_files import rank_files, refuse_rank_file
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Tensor

_INDEX = ".index.json"
# In the order in which the loaders look. The last two are diffusers'.
_WHOLE_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
_STEM, _SUFFIX = r"(?P<stem>(?:(?:diffusion_)?pytorch_)?model)", r"\.(?P<suffix>safetensors|bin)"
# A variant, such as fp16, has stood in either of two places in the names of shards and indexes.
_VARIANT, _LATE_VARIANT = r"(?:\.(?P<variant>\w+))?", r"(?:\.(?P<late>\w+))?"
_WHOLE = re.compile(_STEM + _VARIANT + _SUFFIX)
_SHARD = re.compile(rf"{_STEM}{_VARIANT}-(?P<number>[0-9]{{1,9}})-of-(?P<total>[0-9]{{1,9}}){_LATE_VARIANT}{_SUFFIX}")
_INDEX_FILE = re.compile(rf"{_STEM}{_SUFFIX}{_VARIANT}\.index{_LATE_VARIANT}\.json")


class ShardFiles(NamedTuple):
    files: list[str]
    index_file: str | None = None
    # The index's map from each tensor's name to its file.
    weight_map: Mapping[str, str] = {}
    # Each file has one rank's parts of the tensors, which `join_rank_files` puts together.
    are_of_ranks: bool = False


def find_shards(folder: Folder, file: str | None = None) -> ShardFiles:
    """The files of the weights. Of several variants it is the plain one, unless `file` is that of another."""
    kinds = (_WHOLE, _INDEX_FILE, _SHARD)
    found = [match for name in folder.names() for kind in kinds if (match := kind.fullmatch(name))]
    variants = sorted({_variant_of(match) for match in found if file in (None, match[0])})
    if variants[1:] and "" not in variants:
        choices = some_of(match[0] for match in found if match.re is not _SHARD)
        raise NotFoundError(f"{folder.url} has the variants {some_of(variants)}; give the file of one: {choices}")
    for whole in _WHOLE_FILES:
        named = [one for one in found if f"{one['stem']}.{one['suffix']}" == whole and _variant_of(one) == variants[0]]
        if first := next((one[0] for one in named if one.re is _WHOLE), None):
            return ShardFiles([first])
        if first := next((one[0] for one in named if one.re is _INDEX_FILE), None):
            return _indexed(folder, first)
        if named:
            return ShardFiles(_counted(folder, named))
    if files := rank_files(folder):
        return ShardFiles(files, are_of_ranks=True)
    raise NotFoundError(f"{folder.url} has no {' or '.join(_WHOLE_FILES[:3])}, and no shards of one")


def read_shards(folder: Folder, shards: ShardFiles, contents: Contents | None = None) -> dict[Any, Any]:
    """The state dict, as the files hold it. The metadata of their headers goes to `contents`."""
    saved: dict[Any, Any] = {}
    weight_map: dict[Any, str] = {}
    for file in shards.files:
        is_safetensors = file.endswith(".safetensors")
        held, metadata = read_safetensors(folder, file) if is_safetensors else (read_torch(folder, file), {})
        refuse_rank_file(metadata, folder, file)
        if contents is not None:
            keep_metadata(contents, metadata)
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


def lay_out_shards(
    weights: Mapping[str, Tensor], shard_bytes: int, contents: Contents | None = None
) -> tuple[list[OutputFile], list[tuple[str, bytes]]]:
    """The weight files, and their index if there are several. A tensor larger than a shard gets a file to itself.

    With `contents`, the files have the names that its config's library looks for, and its metadata in their headers.
    """
    library, metadata = (library_of(contents.config), take_metadata(contents)) if contents else (None, {})
    stem = "diffusion_pytorch_model" if library == "diffusers" else "model"
    shards: list[dict[str, Tensor]] = [{}]
    room = shard_bytes
    for name, tensor in weights.items():
        if shards[-1] and tensor.nbytes > room and library != "timm":  # timm reads no shards
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        return [OutputFile(f"{stem}.safetensors", safetensors_segments(weights, metadata))], []
    named = {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = [OutputFile(file, safetensors_segments(shard, metadata)) for file, shard in named.items()]
    return files, [(f"{stem}.safetensors{_INDEX}", json_bytes(index))]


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
    digits, total = named[0].group("number", "total")
    numbers = {int(found["number"]) for found in named}
    if (gap := next(number for number in range(1, len(numbers) + 2) if number not in numbers)) <= int(total):
        missing = folder.describe(files[0].replace(f"-{digits}-of-", f"-{gap:0{len(digits)}}-of-"))
        raise CorruptError(f"{missing} is missing; copy or download it again")
    return files


def _set_of(shard: re.Match[str]) -> tuple[str, ...]:
    """What the names of one save's shards have in common: stem, count, suffix and variant."""
    return (*shard.group("stem", "total", "suffix"), _variant_of(shard))


def _variant_of(name: re.Match[str]) -> str:
    return name["variant"] or name.groupdict().get("late") or ""
