"""Non-persistent buffers, which a constructor computes, and a model that is built on the meta device therefore lacks.

They are no entries of a checkpoint. A rank's index keeps the small ones that do not change, and a restore uses those
only for a buffer that was left unfilled. Any other buffer keeps what the program has given it.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, is_ordinary
from waypost.checkpoint.state.statefuls import plain_names
from waypost.checkpoint.torch_compat import emptied
from waypost.checkpoint.torch_compat.modules import buffers_of, uncompiled
from waypost.universal_format.manifest import Path, name_of
from waypost.universal_format.rank_files import SavedBuffer
from waypost.universal_format.reader import CheckpointReader

_MAX_BYTES = 64 << 10
_MAX_TOTAL_BYTES = 128 << 10
# The usual names of tables of positions, which are never all zero on purpose.
_TABLES = ("inv_freq", "freqs_cis", "freqs", "position_ids")


class LiveBuffer(NamedTuple):
    path: Path
    owner: nn.Module
    name: str
    tensor: torch.Tensor


def _buffers_in(module: nn.Module, path: Path) -> Iterator[LiveBuffer]:
    for key, owner, name, tensor in emptied.non_persistent_buffers(module):
        if is_ordinary(tensor):
            yield LiveBuffer((*path, *plain_names(module, [key])), owner, name, tensor)


class BufferRecord:
    """What this rank's indexes say of the state's non-persistent buffers. Their values are read once, here."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._saved: dict[str, SavedBuffer] = {}
        # For each of those: its module, its name there, itself, and how often it had been written.
        self._sources: dict[str, tuple[weakref.ref[nn.Module], str, weakref.ref[torch.Tensor], int]] = {}
        modules = ((path, member) for path, member in members_of(state) if isinstance(member, nn.Module))
        buffers = [buffer for path, module in modules for buffer in _buffers_in(module, path)]
        room = _MAX_TOTAL_BYTES
        for path, owner, name, tensor in sorted(buffers, key=lambda buffer: buffer.tensor.nbytes):
            # Offloading frees a tensor's memory.
            if not tensor.untyped_storage().nbytes():
                continue
            data: bytes | None = b""
            if not _is_zero(tensor):
                data = _bytes_of(tensor).cpu().numpy().tobytes() if tensor.nbytes <= min(room, _MAX_BYTES) else None
                room -= len(data or b"")
            self._saved[name_of(path)] = SavedBuffer(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), data)
            self._sources[name_of(path)] = weakref.ref(owner), name, weakref.ref(tensor), emptied.writes_to(tensor)

    def unchanged(self) -> dict[str, SavedBuffer]:
        """The record for a save. A buffer that has changed is a cache or a counter, and is left out."""
        found = {}
        for key, (module, name, source, writes) in self._sources.items():
            buffers, tensor = buffers_of(owner) if (owner := module()) is not None else {}, source()
            is_in_place = tensor is not None and name in buffers and buffers[name] is tensor
            # DDP's broadcast of the buffers counts as a write at every step.
            if is_in_place and tensor is not None and (_is_table(name) or emptied.writes_to(tensor) == writes):
                found[key] = self._saved[key]
        return found


def saved_buffers(reader: CheckpointReader, rank: int, world_size: int) -> dict[str, SavedBuffer]:
    """The record for a rank. At another world size it has no values for a buffer that differed between ranks."""
    if (size := reader.manifest.world_size) == world_size:
        return reader.index_of_rank(rank).buffers
    found: dict[str, SavedBuffer] = {}
    # The first and the last rank differ along every axis of a mesh.
    for other in {0, min(1, size - 1), size - 1}:
        for name, saved in reader.index_of_rank(other).buffers.items():
            if found.setdefault(name, saved) != saved:
                found[name] = SavedBuffer(saved.dtype, saved.shape, None)
    return found


def unfilled_buffers(
    module: nn.Module, path: Path, record: Callable[[], Mapping[str, SavedBuffer]]
) -> Iterator[tuple[LiveBuffer, torch.Tensor | None]]:
    """Each buffer that `to_empty()` has left unfilled, with the values that the saved run had in it, if known."""
    if not (buffers := list(_buffers_in(module, path))):
        return
    # Initialising a weight counts as a write. This is the only trace of a `to_empty()` before waypost's import.
    is_uninitialised = not any(map(emptied.writes_to, module.parameters()))
    is_broadcast = isinstance(uncompiled(module), nn.parallel.DistributedDataParallel)
    # DDP's constructor has broadcast the buffers once.
    broadcasts = int(is_broadcast and bool(uncompiled(module).broadcast_buffers))
    for buffer in buffers:
        tensor, was_emptied = buffer.tensor, emptied.was_emptied(buffer.owner, buffer.name)
        if not (was_emptied or is_uninitialised) or not tensor.untyped_storage().nbytes():
            continue
        saved = record().get(name_of(buffer.path))
        saved = saved if saved is not None and saved.shape == tensor.shape else None
        values = _values_of(saved, tensor)
        # A model that was copied or loaded looks uninitialised too, and its zeros are a cache or a counter.
        is_zero = (was_emptied or buffer.name.endswith("inv_freq")) and _is_zero(tensor)
        if emptied.is_still_empty(buffer.owner, buffer.name, tensor, broadcasts, is_broadcast or values is not None):
            yield buffer, values
        elif _is_table(buffer.name) and tensor.numel() > 1:
            if is_zero or _is_garbage(tensor):
                yield buffer, values
        elif saved is not None and saved.data != b"":
            # Zeros may be meant, as in a cache, so without the saved values it takes more to refuse them.
            is_blank = is_zero and (values is not None or is_uninitialised or is_broadcast)
            if is_blank or (values is not None and _is_garbage(tensor) and not _is_garbage(values)):
                yield buffer, values


def _is_table(name: str) -> bool:
    return name.endswith(_TABLES) and "cache" not in name


def _values_of(saved: SavedBuffer | None, like: torch.Tensor) -> torch.Tensor | None:
    if saved is None or saved.data is None or (dtype := TORCH_DTYPES.get(saved.dtype)) is None:
        return None
    if not saved.data:
        return torch.zeros((), dtype=like.dtype, device="cpu")
    if len(saved.data) != prod(saved.shape) * dtype.itemsize:
        return None
    return torch.frombuffer(bytearray(saved.data), dtype=dtype).view(saved.shape)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)


def _is_zero(tensor: torch.Tensor) -> bool:
    return not _bytes_of(tensor).any()


def _is_garbage(tensor: torch.Tensor) -> bool:
    """Whether it holds NaN, or numbers as tiny or as huge as pointers and counts are when read as floats."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize < 2:
        return False
    sizes = tensor.detach().abs().float()
    return bool((sizes.isnan() | (sizes > 1e30) | ((sizes > 0) & (sizes < 1e-30))).any())
