"""Checkpoints that are one file: what `torch.save` writes, and safetensors.

waypost describes ties, plain values and optimizer groups in the metadata of a safetensors file that it writes.
"""

from typing import Any

import msgspec

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.safetensors import (
    is_safetensors,
    keep_metadata,
    read_safetensors,
    safetensors_segments,
    take_metadata,
)
from waypost.reshard.files.state_dict_reader import fill_from_state_dict, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.torch_writer import to_state_dict, torch_segments
from waypost.reshard.formats.hf.rank_files import refuse_rank_file
from waypost.reshard.model.arithmetic import replicated
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents, SavedOptimizer
from waypost.reshard.model.manifest_entries import fill_from_entries, flatten
from waypost.reshard.model.optimizer_states import name_numbered
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.checksums import Count
from waypost.universal_format.manifest import MAX_DEPTH, Entry, Lineage, TensorEntry, checked_entries

_KEY = "waypost"
_VERSION = 1


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    """Read either kind of file, telling which it is from its first bytes."""
    folder, file = source
    assert file
    head = folder.read(file, 0, min(folder.size(file), 32))
    if is_safetensors(head) or (file.endswith(".safetensors") and not head.startswith(b"PK")):
        return _read_safetensors(folder, file, options)
    saved = read_torch(folder, file)
    is_lightning = isinstance(saved, dict) and "pytorch-lightning_version" in saved
    contents = Contents("Lightning" if is_lightning else "torch.save", folder.describe(file))
    fill_from_state_dict(contents, saved, options)
    return contents


def write_torch(contents: Contents, options: WriteOptions) -> Output:
    tree = to_state_dict(contents, by_name=False, weights_only=True)
    is_bare = options.only and not contents.optimizers and not contents.rest
    return Output([OutputFile("", torch_segments(tree[MODEL] if is_bare else tree))], single_file=True)


class _Version(msgspec.Struct):
    version: int


class _Description(_Version):
    """What waypost stores in a safetensors file's metadata."""

    step: Count | None
    entries: list[Entry]
    values: dict[str, Any]
    metrics: dict[str, float] = {}
    lineage: Lineage = Lineage()


def write_safetensors(contents: Contents, options: WriteOptions) -> Output:
    metadata = take_metadata(contents)
    is_bare = contents.state_keys() == [MODEL] and contents.model.keys() == contents.weights.keys()
    if metadata and is_bare and contents.step is None and not contents.ties():
        # The loader that reads this metadata looks the tensors up by their own names.
        return Output([OutputFile("", safetensors_segments(contents.weights, metadata))], single_file=True)
    flat = flatten(contents)
    entries = list(flat.entries.values())
    described = _Description(_VERSION, contents.step, entries, flat.values, contents.metrics, contents.lineage)
    segments = safetensors_segments(flat.tensors, metadata | {_KEY: msgspec.json.encode(described).decode()})
    return Output([OutputFile("", segments)], single_file=True)


def _read_safetensors(folder: Folder, file: str, options: ReadOptions) -> Contents:
    contents = Contents("safetensors", folder.describe(file), may_omit_tied_head=True)
    tensors, metadata = read_safetensors(folder, file)
    refuse_rank_file(metadata, folder, file)
    keep_metadata(contents, metadata)
    if _KEY in metadata:
        if _fill_as_described(contents, metadata[_KEY], tensors, options):
            name_numbered(contents, options)
            return contents
        contents.note(
            "its tensors have changed since waypost wrote it, so the ties and values in its header are unused"
        )
    if any(name.startswith((f"{MODEL}/", f"{OPTIMIZER}/")) for name in tensors):
        _fill_from_names(contents, tensors, options)
    else:
        fill_from_state_dict(contents, tensors, options)
    return contents


def _fill_as_described(contents: Contents, text: str, tensors: dict[str, Tensor], options: ReadOptions) -> bool:
    """Fill the contents from waypost's metadata, `text`. Returns False if the tensors no longer match it."""
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) != _VERSION:
            raise UnsupportedError(f"{contents.url} is of version {version}, which a newer waypost wrote; upgrade")
        described = msgspec.json.decode(text, type=_Description)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CorruptError(f"{contents.url} has malformed waypost metadata: {str(error)[:200]}") from None
    entries = checked_entries(described.entries, described.values, contents.url)
    listed = {name: entry for name, entry in entries.items() if isinstance(entry, TensorEntry)}
    if {n: (e.dtype, e.shape) for n, e in listed.items()} != {n: (t.dtype, t.shape) for n, t in tensors.items()}:
        return False
    copies: dict[str, list[tuple[str, Tensor]]] = {}
    for name, entry in listed.items():
        copies.setdefault(entry.alias_of or name, []).append((name, tensors[name]))
    owned = {owner: replicated(tied, f"the tied tensor of {contents.url}") for owner, tied in copies.items()}
    contents.step, contents.metrics, contents.lineage = described.step, described.metrics, described.lineage
    fill_from_entries(contents, entries.values(), described.values, owned.__getitem__, options.model or MODEL)
    return True


def _fill_from_names(contents: Contents, tensors: dict[str, Tensor], options: ReadOptions) -> None:
    """Fill the contents from names such as `model/...` and `optimizer/...`, for a file with no usable metadata."""
    entries = []
    for name, tensor in tensors.items():
        path = tuple(name.split("/", 1 if name.startswith(f"{MODEL}/") else MAX_DEPTH // 2))
        entries.append(TensorEntry(path=path, dtype=tensor.dtype, shape=tensor.shape))
    fill_from_entries(contents, entries, {}, tensors.__getitem__, options.model or MODEL)
    contents.originals, contents.step = {}, step_in(contents.rest)
    found = contents.rest.get(OPTIMIZER)
    if isinstance(found, dict) and all(name in contents.model and isinstance(s, dict) for name, s in found.items()):
        contents.optimizers[OPTIMIZER] = SavedOptimizer({n: dict(s) for n, s in contents.rest.pop(OPTIMIZER).items()})
        contents.note(f"the file has the slots of {OPTIMIZER}, but not its groups or their options")
