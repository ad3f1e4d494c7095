"""State between workers: a checkpoint's entries, with shards or one stream of bytes. The restore code applies it."""

from collections.abc import Callable, Mapping, Sequence
from operator import sub
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from waypost.checkpoint.engine import catalog_of, fill_from
from waypost.checkpoint.state.placement import Placement, Placer, memory_of
from waypost.checkpoint.state.walk import StateWalk
from waypost.errors import MismatchError, some_of
from waypost.reshard.model.manifest_entries import FlatState
from waypost.reshard.model.tensors import Array, Constant, Tensor
from waypost.reshard.reader import FlatReader
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DTYPES, Entry, TensorEntry, checked_entries
from waypost.universal_format.reader import RankView
from waypost.universal_format.transfer import ReadTarget, Transferred

_ALIGNMENT = 64
_TIMEOUT = 600.0


class SerializedState(NamedTuple):
    """An immutable copy of a state, as two tensors of bytes."""

    metadata: torch.Tensor
    data: torch.Tensor


class Shard(Tensor):
    """A tensor of which this worker has the boxes of `placement`, in `local`."""

    def __init__(self, entry: TensorEntry, local: torch.Tensor, placement: Placement) -> None:
        super().__init__(entry.dtype, entry.shape)
        self.local, self.placement = local, placement

    @property
    def is_in_order(self) -> bool:
        """Whether `bytes_of` gives the live memory, and not a copy."""
        return len(self.placement.boxes) == 1 and memory_of(self.local, writable=False) is not None

    def bytes_of(self, box: Box) -> memoryview:
        """A row-major run of one of the boxes."""
        if box.volume == self.local.numel():
            return bytes_of(self.local)
        origin = next(origin for held, origin in self.placement.origins() if is_inside(box, held))
        return bytes_of(self.local[self.placement.index_of(box, origin)])

    def fill(self, box: Box, out: Array) -> None:
        out[...] = np.frombuffer(self.bytes_of(box), self.raw).reshape(box.shape)


def is_inside(box: Box, outer: Box) -> bool:
    return box == outer or Box(tuple(map(sub, box.offset, outer.offset)), box.shape).lies_in(outer.shape)


def shards_of(state: dict[str, Any]) -> tuple[list[Entry], dict[str, Any], dict[str, Shard]]:
    """The state's entries as a checkpoint would list them and, by name, its plain values and its tensors' shards.

    A tied tensor has a shard only under its first name. The shards share the state's memory, and hold nothing else.
    """
    leaves = StateWalk(state, Placer()).leaves
    entries, values, shards = [holding.entry for holding in catalog_of(leaves)[0]], {}, {}
    for entry, leaf in zip(entries, leaves, strict=True):
        if leaf.tensor is None:
            values[entry.name] = leaf.value
        elif isinstance(entry, TensorEntry) and entry.alias_of is None:
            shards[entry.name] = Shard(entry, leaf.tensor.detach(), leaf.placement or Placement.whole(entry.shape))
    return entries, values, shards


def describe(state: dict[str, Any]) -> tuple[list[Entry], dict[str, Any], dict[str, torch.Tensor]]:
    """Like `shards_of`, for a state whose tensors are all whole."""
    entries, values, shards = shards_of(state)
    return entries, values, {name: shard.local for name, shard in shards.items()}


def deserialize(serialized: SerializedState, state: dict[str, Any], *, is_part: bool = False) -> None:
    entries, values = msgspec.json.decode(bytes_of(serialized.metadata), type=tuple[list[Entry], dict[str, Any]])
    fill_state(state, entries, values, serialized.data.numpy(), is_part=is_part)


def fill_state(
    state: dict[str, Any], entries: list[Entry], values: dict[str, Any], data: Any, *, is_part: bool = False
) -> None:
    """Fill `state` from the stream `data`."""
    tensors: dict[str, Tensor] = {}
    for entry, start in stream_offsets(entries)[0]:
        elements = data[start : start + entry.nbytes].view(f"V{DTYPES[entry.dtype].itemsize}")
        tensors[entry.name] = Constant(elements.reshape(entry.shape), entry.dtype)
    PeerReader(entries, values, tensors).fill(state, is_part=is_part)


class PeerReader(FlatReader):
    """Reads a worker's state as a checkpoint. Of a tensor that is named in `boxes`, only those can be read."""

    def __init__(
        self,
        entries: list[Entry],
        values: dict[str, Any],
        tensors: Mapping[str, Tensor],
        boxes: Mapping[str, Sequence[Box]] | None = None,
    ) -> None:
        named = checked_entries(entries, values, "the state that a peer sent")
        # For every name of a tensor, the first.
        self._stored = {name: e.alias_of or name for name, e in named.items() if isinstance(e, TensorEntry)}
        self._boxes = boxes or {}
        by_name = {name: tensors[first] for name, first in self._stored.items() if first in tensors}
        super().__init__(FlatState(named, values, by_name), "the other workers' state")

    def fill(self, state: dict[str, Any], **options: Any) -> None:
        """Restore `state`, with the `options` of `fill_from`."""
        try:
            fill_from(self, state, _TIMEOUT, **options)
        except MismatchError as error:
            raise MismatchError(f"this worker's state does not fit the other workers': {error}") from None

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        self._check_held(wanted)
        return super().prepare(view, wanted)

    def _check_held(self, wanted: Sequence[tuple[str, ReadTarget]]) -> None:
        for name, target in wanted:
            held = self._boxes.get(self._stored[name])
            if held is not None and not any(is_inside(target.box, box) for box in held):
                raise MismatchError(
                    f"it needs {target.box} of {name}, and they hold {some_of([*map(str, held)]) or 'none of it'}; "
                    "shard every replica alike, and make each tracked DTensor before job.steps()"
                )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().to_dense()
    found = memory_of(dense, writable=False)
    if found is None:
        found = memory_of(torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense), writable=False)
    assert found is not None
    return found


def stream_offsets(entries: Sequence[Entry]) -> tuple[list[tuple[TensorEntry, int]], int]:
    """Where each tensor lies in the stream, and the stream's size."""
    offsets, size = [], 0
    for entry in entries:
        if isinstance(entry, TensorEntry) and entry.alias_of is None:
            offsets.append((entry, size))
            size += entry.nbytes + -entry.nbytes % _ALIGNMENT
    return offsets, size
