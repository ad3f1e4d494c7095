"""Sending state between workers, as a checkpoint's entries and one stream of bytes. The restore code applies it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from waypost.checkpoint.engine import Reads, catalog_of, fill_from
from waypost.checkpoint.state.placement import Placer, memory_of
from waypost.checkpoint.state.walk import StateWalk
from waypost.errors import MismatchError
from waypost.reshard.model.manifest_entries import FlatState
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.reshard.reader import FlatReader
from waypost.universal_format.manifest import DTYPES, Entry, TensorEntry, checked_entries
from waypost.universal_format.reader import RankView
from waypost.universal_format.transfer import ReadTarget, Transferred

_ALIGNMENT = 64
_TIMEOUT = 600.0


class SerializedState(NamedTuple):
    """An immutable copy of a state, as two tensors of bytes."""

    metadata: torch.Tensor
    data: torch.Tensor


class _StreamReader(FlatReader):
    """Reads the stream as a checkpoint. It skips `out_of_band` tensors on a GPU, and gives zeros for any on the CPU."""

    def __init__(self, flat: FlatState, out_of_band: Collection[str]) -> None:
        super().__init__(flat, "the other workers' state")
        self._skipped = {entry.name for entry in flat.tensor_entries if (entry.alias_of or entry.name) in out_of_band}

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        def transfer(threads: int | None) -> Transferred:
            read = [(name, to) for name, to in wanted if name not in self._skipped or isinstance(to.into, memoryview)]
            return FlatReader.prepare(self, view, read)(threads)

        return transfer if self._skipped else super().prepare(view, wanted)


def describe(state: dict[str, Any]) -> tuple[list[Entry], dict[str, Any], dict[str, torch.Tensor]]:
    """The state's entries as a checkpoint would list them and, by name, its plain values and its live tensors."""
    leaves = StateWalk(state, Placer()).leaves
    entries = [holding.entry for holding in catalog_of(leaves)[0]]
    named = {entry.name: leaf for entry, leaf in zip(entries, leaves, strict=True)}
    values = {name: leaf.value for name, leaf in named.items() if leaf.tensor is None}
    tensors = {e.name: tensor for e, _ in stream_offsets(entries)[0] if (tensor := named[e.name].tensor) is not None}
    return entries, values, tensors


def deserialize(serialized: SerializedState, state: dict[str, Any], *, is_part: bool = False) -> None:
    entries, values = msgspec.json.decode(bytes_of(serialized.metadata), type=tuple[list[Entry], dict[str, Any]])
    fill_state(state, entries, values, serialized.data.numpy(), is_part=is_part)


def fill_state(
    state: dict[str, Any],
    entries: list[Entry],
    values: dict[str, Any],
    data: Any,
    *,
    is_part: bool = False,
    out_of_band: Collection[str] = (),
    after_read: Callable[[Reads], None] = lambda _: None,
) -> None:
    """Fill `state` from the stream `data`. The tensors named in `out_of_band` are left for `after_read` to fill."""
    named = checked_entries(entries, values, "the state that a peer sent")
    tensors: dict[str, Tensor] = {}
    for entry, start in stream_offsets(entries, out_of_band)[0]:
        elements = data[start : start + entry.nbytes].view(f"V{DTYPES[entry.dtype].itemsize}")
        tensors[entry.name] = Constant(elements.reshape(entry.shape), entry.dtype)
    for entry in (e for e in named.values() if isinstance(e, TensorEntry) and e.name in out_of_band):
        zero = np.zeros((), f"V{DTYPES[entry.dtype].itemsize}")
        tensors[entry.name] = Constant(np.broadcast_to(zero, entry.shape), entry.dtype)
    tensors |= {n: tensors[e.alias_of] for n, e in named.items() if isinstance(e, TensorEntry) and e.alias_of}
    try:
        reader = _StreamReader(FlatState(named, values, tensors), out_of_band)
        fill_from(reader, state, _TIMEOUT, is_part=is_part, after_read=after_read)
    except MismatchError as error:
        raise MismatchError(f"this worker's state does not fit the other workers': {error}") from None


def bytes_of(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().to_dense()
    found = memory_of(dense, writable=False)
    if found is None:
        found = memory_of(torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense), writable=False)
    assert found is not None
    return found


def stream_offsets(entries: Sequence[Entry], skip: Collection[str] = ()) -> tuple[list[tuple[TensorEntry, int]], int]:
    """Where each tensor lies in the stream, and the stream's size."""
    offsets, size = [], 0
    for entry in entries:
        if isinstance(entry, TensorEntry) and entry.alias_of is None and entry.name not in skip:
            offsets.append((entry, size))
            size += entry.nbytes + -entry.nbytes % _ALIGNMENT
    return offsets, size
