"""Healing the tensors that are on a GPU, without a copy in main memory.

One source packs them into a small buffer on its device and broadcasts that, and each newcomer unpacks it into its own
tensors. A collective touches only that buffer, so no abort can write into a source's state.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch

from waypost.checkpoint.device import checksums
from waypost.checkpoint.torch_compat.tensors import foreach_copy_
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.group import Group
from waypost.elastic.worker.rollback import without_repeats
from waypost.errors import some_of
from waypost.universal_format.manifest import GROUPS_KEY, Entry, TensorEntry

CHUNK_BYTES = 64 << 20
_ALIGNMENT = 64


class _Piece(NamedTuple):
    """Whole rows of a tensor, and where they lie in the buffer."""

    name: str
    rows: slice
    start: int
    stop: int


def on_device(entries: Sequence[Entry], held: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of the `held` tensors that are healed here.

    An optimizer's options are not, since a restore needs their values before it knows where anything goes.
    """
    options = {e.alias_of or e.name for e in entries if isinstance(e, TensorEntry) and GROUPS_KEY in e.path}
    return {
        name: tensor
        for name, tensor in held.items()
        if tensor.is_cuda and tensor.layout is torch.strided and tensor.numel() and name not in options
    }


def broadcast(
    group: Group, root: int, entries: Sequence[TensorEntry], tensors: Mapping[str, Sequence[torch.Tensor]]
) -> None:
    """Collective. `tensors` are read on the root and filled on any other rank, which may give none.

    If it returns, every rank has come through without an abort, so none has been given garbage.
    """
    # Not before every newcomer has seen that its state fits.
    group.barrier()
    chunks = list(_chunks(entries))
    buffer = torch.empty(max(pieces[-1].stop for pieces in chunks), dtype=torch.uint8, device=group.device)
    for pieces in chunks:
        pairs = [_pair(tensor, piece, buffer) for piece in pieces for tensor in tensors.get(piece.name, ())]
        if group.rank == root:
            _copy([(packed, own) for own, packed in pairs])
        group.finish([group.broadcast(buffer[: pieces[-1].stop], root)])
        if group.rank != root:
            _copy([without_repeats(own, packed) for own, packed in pairs])
    group.barrier()


def check_arrived(digests: Mapping[str, int], tensors: Mapping[str, Sequence[torch.Tensor]]) -> None:
    """`digests` are the source's. A name with no tensor here is tied to another, which must then have its values."""
    named = [(name, tensor) for name, group in tensors.items() for tensor in group]
    found = checksums.digests([tensor for _, tensor in named])
    wrong = [name for (name, _), digest in zip(named, found, strict=True) if digest != digests[name]]
    present = {*found}
    if wrong := wrong + [name for name, digest in digests.items() if digest not in present and name not in tensors]:
        raise Abort(f"after healing, {some_of(wrong)} differ from the source's")


def _chunks(entries: Sequence[TensorEntry]) -> Iterator[list[_Piece]]:
    pieces: list[_Piece] = []
    for entry in entries:
        rows = prod(entry.shape[:1])
        row_bytes = entry.nbytes // rows
        for first in range(0, rows, step := max(CHUNK_BYTES // row_bytes, 1)):
            nbytes = min(step, rows - first) * row_bytes
            start = pieces[-1].stop + -pieces[-1].stop % _ALIGNMENT if pieces else 0
            if pieces and start + nbytes > CHUNK_BYTES:
                yield pieces
                pieces, start = [], 0
            pieces.append(_Piece(entry.name, slice(first, first + step), start, start + nbytes))
    yield pieces


def _pair(tensor: torch.Tensor, piece: _Piece, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The piece in the tensor, and in the buffer."""
    own = tensor.detach()[piece.rows] if tensor.ndim else tensor.detach()
    return own, buffer[piece.start : piece.stop].view(own.dtype).view(own.shape)


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    with torch.inference_mode():
        foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
