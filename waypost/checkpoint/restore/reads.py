"""The tensor reads of one restore: collected during the match, then planned, allocated and run."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from msgspec import Struct
from numpy.typing import NDArray

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.placement import TORCH_DTYPES, Placement, memory_of
from waypost.checkpoint.torch_compat.quantised import unwrapped
from waypost.checkpoint.torch_compat.tensors import address_of, copyable, local_of, negated_view
from waypost.runtime.deadlines import raise_if_abandoned
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.reader import CheckpointReader, RankView, stored_entry
from waypost.universal_format.transfer import ReadTarget, Transferred


class _ReadingThread(threading.local):
    """Gives each reading thread its own CUDA streams, so that one thread's copy runs while the others read."""

    def __init__(self) -> None:
        self.streams = streams.SideStreams()


_reading_thread = _ReadingThread()


class _TensorRead(Struct):
    entry: TensorEntry
    placement: Placement
    # The tensor to fill or, until that is needed, a function that allocates it.
    tensor: Any
    names: set[str]
    destinations: list[ReadTarget]

    def get(self) -> torch.Tensor:
        if not isinstance(self.tensor, torch.Tensor):
            self.tensor = self.tensor()
        tensor: torch.Tensor = self.tensor
        return tensor


class Reads:
    """Which entries to read into which tensors. No live tensor is changed before `run`."""

    def __init__(self, reader: CheckpointReader, view: RankView) -> None:
        self._reader, self._view = reader, view
        self._targets: list[_TensorRead] = []
        # The reads into live tensors by `_memory_key`, and those into new tensors by the entry that is stored.
        self._live: dict[object, _TensorRead] = {}
        self._shared: dict[object, _TensorRead] = {}
        # Second entries for a live tensor, which must equal the first. Only the first is read.
        self._ties: list[tuple[_TensorRead, TensorEntry]] = []
        self._transfer: Callable[[int | None], Transferred] | None = None
        self.bytes_read = self.excess_bytes = 0
        # Called with each tensor that `allocate` has made, before anything is read into it.
        self.on_new: Callable[[torch.Tensor], object] | None = None

    @property
    def overwrites(self) -> set[str]:
        """The names that `run` writes into the live state."""
        return {name for target in self._live.values() for name in target.names}

    def is_taken(self, local: torch.Tensor) -> bool:
        return _memory_key(local) in self._live

    def into(self, entry: TensorEntry, local: torch.Tensor, placement: Placement | None) -> None:
        """Read `entry` into a live tensor."""
        if self.into_unless_taken(entry, local, placement):
            return
        target = self._live[_memory_key(local)]
        target.names.add(entry.name)
        if stored_entry(self._view, entry.name) is not stored_entry(self._view, target.entry.name):
            self._ties.append((target, entry))

    def into_unless_taken(self, entry: TensorEntry, local: torch.Tensor, placement: Placement | None) -> bool:
        """Like `into`, but do nothing and return False if another entry is already read into this tensor."""
        if (key := _memory_key(local)) in self._live:
            return False
        if local.numel():
            self._live[key] = self._add(entry, placement, local)
        return True

    def fresh(
        self, entry: TensorEntry, placement: Placement | None, make: Callable[[], torch.Tensor], kind: object = None
    ) -> Callable[[], torch.Tensor]:
        """Read `entry` into a new tensor from `make`. Names that were saved tied share one, if `kind` is the same."""
        key = (entry.alias_of or entry.name, placement, kind)
        target = self._shared.get(key)
        if kind is None or target is None or entry.name in target.names:
            target = self._shared[key] = self._add(entry, placement, make)
        target.names.add(entry.name)
        return target.get

    def whole(self, entry: TensorEntry, device: torch.device | str = "cpu") -> Callable[[], torch.Tensor]:
        make = partial(torch.empty, entry.shape, dtype=TORCH_DTYPES[entry.dtype], device=device)
        return self.fresh(entry, None, make, str(device))

    def box(self, entry: TensorEntry, box: Box) -> Callable[[], torch.Tensor]:
        make = partial(torch.empty, box.shape, dtype=TORCH_DTYPES[entry.dtype], device="cpu")
        return self.fresh(entry, Placement(entry.shape, (box,) if box.volume else ()), make)

    def plan(self) -> None:
        """Read the indexes, which proves that the files hold as much data as will be allocated."""
        wanted = [(target.entry.name, place) for target in self._targets for place in target.destinations]
        self._transfer = self._reader.prepare(self._view, wanted)

    def broken_ties(self) -> list[tuple[str, str]]:
        """Pairs of names that are one tensor in the state and have different values in the checkpoint."""
        broken = []
        for target, other in self._ties:
            reads = Reads(self._reader, self._view)
            pairs = [(reads.box(target.entry, box), reads.box(other, box)) for box in target.placement.boxes]
            reads.plan()
            reads.run()
            if not all(torch.equal(_bytes_of(first()), _bytes_of(second())) for first, second in pairs):
                broken.append((target.entry.name, other.name))
        for group in _overlapping(list(self._live.values())):
            broken += self._overlap_conflicts(group)
        return broken

    def _overlap_conflicts(self, group: list[_TensorRead]) -> list[tuple[str, str]]:
        """Try the writes on a copy: views that overlap must each hold their saved values once all are written."""
        reads, live = Reads(self._reader, self._view), [target.get() for target in group]
        spans = [_span(tensor) for tensor in live]
        start = min(span[0] for span in spans) // 16 * 16
        nbytes = max(span[1] for span in spans) - start
        scratch = torch.empty(nbytes + -nbytes % 16, dtype=torch.uint8, device="cpu")
        saved = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in live]
        for target, values in zip(group, saved, strict=True):
            reads.into(target.entry, values, target.placement)
        reads.plan()
        reads.run()
        views = []
        for tensor, values, (address, _) in zip(live, saved, spans, strict=True):
            offset = (address - start) // tensor.itemsize
            view = scratch.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
            view = view.conj() if tensor.is_conj() else view
            views.append(negated_view(view) if tensor.is_neg() else view)
            _copy(views[-1], values)
        for position, (view, values) in enumerate(zip(views, saved, strict=True)):
            _copy(found := torch.empty_like(values), view)
            if not torch.equal(_bytes_of(found), _bytes_of(values)):
                other = group[position - 1 if position else 1 % len(group)].entry.name
                name = group[position].entry.name
                return [(name, other) if other != name else (f"the rows of {name}", "their repeats")]
        return []

    def allocate(self) -> None:
        """Make the new tensors. Call this on the training thread, whose device and modes they should have."""
        # Inference tensors could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            for target in self._targets:
                if self.on_new is not None and not isinstance(target.tensor, torch.Tensor):
                    self.on_new(target.get())
                _bind(target)
        live = [target.tensor for target in self._live.values()]
        # Autograd must notice the writes, as it would with copy_.
        torch.autograd.graph.increment_version([tensor for tensor in live if not tensor.is_inference()])
        # Autocast keeps its casts of weights whatever their version.
        torch.clear_autocast_cache()
        # The reading threads' streams would not wait for the kernels that are already queued.
        for device in {target.tensor.device for target in self._targets}:
            streams.synchronize(device)

    def tensors(self) -> list[tuple[TensorEntry, torch.Tensor]]:
        """After `allocate`: each tensor that `run` fills, with its entry."""
        return [(target.entry, target.get()) for target in self._targets]

    def run(self, threads: int | None = None) -> None:
        if any(place.into is None for target in self._targets for place in target.destinations):
            self.allocate()
        assert self._transfer is not None, "plan comes before run"
        self.bytes_read, self.excess_bytes = self._transfer(threads)

    def _add(self, entry: TensorEntry, placement: Placement | None, tensor: object) -> _TensorRead:
        placement = placement or Placement.whole(entry.shape)
        target = _TensorRead(entry, placement, tensor, {entry.name}, list(map(ReadTarget, placement.boxes)))
        self._targets.append(target)
        if (
            self._reader.manifest.shared
            and isinstance(tensor, torch.Tensor)
            and tensor.dtype is TORCH_DTYPES[entry.dtype]
        ):
            for destination, (box, origin) in zip(target.destinations, placement.origins(), strict=True):
                destination.present = partial(_present_bytes, tensor, placement, box, origin)
        return target


def _memory_key(local: torch.Tensor) -> object:
    return address_of(local), local.device, local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first address of the tensor's elements, and the one after the last."""
    start = address_of(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlapping(targets: list[_TensorRead]) -> list[list[_TensorRead]]:
    """Groups of live tensors that may share elements with each other or, being expanded, with themselves."""
    on_device: defaultdict[int, list[tuple[int, int, _TensorRead]]] = defaultdict(list)
    for target in targets:
        on_device[target.tensor.get_device()].append((*_span(target.tensor), target))
    groups: list[list[_TensorRead]] = []
    for places in on_device.values():
        reach = -1
        for start, end, target in sorted(places, key=itemgetter(0, 1)):
            if start >= reach:
                groups.append([])
            groups[-1].append(target)
            reach = max(reach, end)
    return [group for group in groups if len(group) > 1 or _repeated_axes(group[0].tensor)]


def _repeated_axes(tensor: torch.Tensor) -> list[int]:
    if tensor.is_contiguous():
        return []
    return [axis for axis, size in enumerate(tensor.shape) if size > 1 and not tensor.stride(axis)]


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    for axis in _repeated_axes(tensor):
        tensor, values = tensor.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    if tensor.dtype is values.dtype:
        tensor, values = copyable(tensor), copyable(values)
    tensor.copy_(values)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _present_bytes(tensor: torch.Tensor, placement: Placement, box: Box, origin: Shape, part: Box) -> memoryview:
    """Of a `part` of one of the boxes of a live tensor."""
    held = local_of(tensor).detach()[placement.index_of(box, origin)].view(box.shape)
    _copy(copy := torch.empty(part.shape, dtype=held.dtype, device="cpu"), held[part.slices(box.offset)])
    return memory_of(copy, writable=False) or memoryview(b"")


def _bind(target: _TensorRead) -> None:
    """Point each destination at its part of the tensor."""
    tensor: Any = target.get()
    local, dtype = unwrapped(local_of(tensor)), TORCH_DTYPES[target.entry.dtype]
    placement = target.placement
    if len(target.destinations) == 1 and placement.start is None:
        _bind_box(target.destinations[0], local, dtype)
        return
    for destination, (box, origin) in zip(target.destinations, placement.origins(), strict=True):
        _bind_box(destination, local[placement.index_of(box, origin)].view(box.shape), dtype)


def _bind_box(destination: ReadTarget, part: torch.Tensor, dtype: torch.dtype) -> None:
    memory = memory_of(part, writable=True) if part.dtype is dtype else None
    if memory is None:
        # Ends any copy-on-write sharing now, before several threads write at once.
        part.data_ptr()
    destination.into = memory or partial(_deliver, part.detach(), destination.box.offset, dtype)
    if part.is_cuda:
        destination.scratch = lambda nbytes: streams.host_buffer(nbytes, part.device).numpy().data


def _deliver(tensor: torch.Tensor, origin: Shape, dtype: torch.dtype, part: Box, elements: NDArray[Any]) -> None:
    raise_if_abandoned()
    with torch.inference_mode(), _reading_thread.streams.on(tensor.device):
        _copy(tensor[part.slices(origin)], torch.from_numpy(elements).view(dtype))
        # A copy that converts or scatters ends with a kernel, which no stream of the program's would wait for.
        streams.wait(streams.record_events([tensor.device]))
