"""The tensors that a restore will fill. Nothing is allocated or written until `run`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from numpy.typing import NDArray

from waypost.checkpoint.placement import TORCH_DTYPES, Placement, address_of, is_dtensor, memory_of
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.deadlines import check_wanted
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.reader import RankView, ShardedReader, stored_entry
from waypost.universal_format.transfer import Copy, Destination, run_copies


@dataclass
class _Target:
    entry: TensorEntry
    placement: Placement
    make: Callable[[], torch.Tensor]
    names: set[str]
    tensor: torch.Tensor | None = None
    destinations: list[Destination] = field(default_factory=list)

    def get(self) -> torch.Tensor:
        if self.tensor is None:
            self.tensor = self.make()
        return self.tensor


class Reads:
    def __init__(self, reader: ShardedReader, view: RankView) -> None:
        self._reader, self._view = reader, view
        self._targets: list[_Target] = []
        self._live: dict[object, _Target] = {}
        self._shared: dict[object, _Target] = {}
        self._ties: list[tuple[_Target, TensorEntry]] = []
        self._copies: list[Copy] = []
        self.bytes_read = self.excess_bytes = 0

    @property
    def overwrites(self) -> set[str]:
        """The names that `run` writes into the live state."""
        return {name for target in self._live.values() for name in target.names}

    def is_taken(self, local: torch.Tensor) -> bool:
        return _memory_key(local) in self._live

    def into(self, entry: TensorEntry, local: torch.Tensor, placement: Placement | None) -> None:
        if not local.numel():
            return
        if (target := self._live.get(key := _memory_key(local))) is None:
            self._live[key] = self._add(entry, placement, lambda: local)
            return
        target.names.add(entry.name)
        if stored_entry(self._view, entry.name) is not stored_entry(self._view, target.entry.name):
            self._ties.append((target, entry))

    def fresh(
        self, entry: TensorEntry, placement: Placement | None, make: Callable[[], torch.Tensor], kind: object = None
    ) -> Callable[[], torch.Tensor]:
        """Names that were tied when saved get one tensor between them, if they ask for the same `kind`."""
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
        """Reads the tables and indexes, and so proves that the files hold as much as will be allocated."""
        wanted = [(target.entry.name, place) for target in self._targets for place in target.destinations]
        self._copies = self._reader.plan(self._view, wanted)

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
        for cluster in _overlapping(list(self._live.values())):
            broken += self._clashes(cluster)
        return broken

    def _clashes(self, cluster: list[_Target]) -> list[tuple[str, str]]:
        """Rehearse on spare memory: views that overlap must all hold their saved values once all are written."""
        reads, live = Reads(self._reader, self._view), [target.get() for target in cluster]
        spans = [_span(tensor) for tensor in live]
        start = min(span[0] for span in spans) // 16 * 16
        spare = torch.empty(-(-(max(span[1] for span in spans) - start) // 16) * 16, dtype=torch.uint8, device="cpu")
        saved = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in live]
        for target, values in zip(cluster, saved, strict=True):
            reads.into(target.entry, values, target.placement)
        reads.plan()
        reads.run()
        views = []
        for tensor, values, (address, _) in zip(live, saved, spans, strict=True):
            view = spare.view(tensor.dtype).as_strided(
                tensor.shape, tensor.stride(), (address - start) // tensor.itemsize
            )
            view = view.conj() if tensor.is_conj() else view
            views.append(view._neg_view() if tensor.is_neg() else view)
            _copy(views[-1], values)
        for position, (view, values) in enumerate(zip(views, saved, strict=True)):
            _copy(found := torch.empty_like(values), view)
            if not torch.equal(_bytes_of(found), _bytes_of(values)):
                other = cluster[position - 1 if position else 1 % len(cluster)].entry.name
                name = cluster[position].entry.name
                return [(name, other) if other != name else (f"the rows of {name}", "their repeats")]
        return []

    def allocate(self) -> None:
        """On the training thread, whose device and modes the new tensors should have."""
        # Inference tensors could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            for target in self._targets:
                _bind(target)
        live = [target.get() for target in self._live.values()]
        # Autograd must notice, as it would have with copy_.
        torch.autograd.graph.increment_version([tensor for tensor in live if not tensor.is_inference()])
        for device in {tensor.device for target in self._targets if (tensor := target.get()).is_cuda}:
            torch.cuda.synchronize(device)

    def run(self, threads: int | None = None) -> None:
        if any(place.into is None for target in self._targets for place in target.destinations):
            self.allocate()
        self.bytes_read = run_copies(self._reader.storage, self._copies, threads)
        wanted = sum(copy.part.volume * (copy.piece.nbytes // copy.piece.box.volume) for copy in self._copies)
        self.excess_bytes = self.bytes_read - wanted

    def _add(self, entry: TensorEntry, placement: Placement | None, make: Callable[[], torch.Tensor]) -> _Target:
        target = _Target(entry, placement or Placement.whole(entry.shape), make, {entry.name})
        target.destinations = [Destination(box) for box in target.placement.boxes]
        self._targets.append(target)
        return target


def _memory_key(local: torch.Tensor) -> object:
    return address_of(local), local.device, local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses between which its elements lie."""
    start = address_of(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlapping(targets: list[_Target]) -> list[list[_Target]]:
    """Groups of live tensors that may share elements with each other or, being expanded, with themselves."""
    clusters: list[list[_Target]] = []
    reach = (-2, 0)
    places = [(tensor.get_device(), *_span(tensor)) for tensor in map(_Target.get, targets)]
    for (device, start, end), target in sorted(zip(places, targets, strict=True), key=itemgetter(0)):
        if (device, start) >= reach:
            clusters.append([])
        clusters[-1].append(target)
        reach = max(reach, (device, end))
    return [cluster for cluster in clusters if len(cluster) > 1 or _repeated_axes(cluster[0].get())]


def _repeated_axes(tensor: torch.Tensor) -> list[int]:
    strides = tensor.stride()
    return [axis for axis, size in enumerate(tensor.shape) if size > 1 and not strides[axis]] if 0 in strides else []


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    for axis in _repeated_axes(tensor):
        tensor, values = tensor.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    if tensor.dtype is values.dtype is torch.float4_e2m1fn_x2:  # torch cannot transpose it
        tensor, values = tensor.view(torch.uint8), values.view(torch.uint8)
    tensor.copy_(values)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _bind(target: _Target) -> None:
    tensor: Any = target.get()
    local, dtype = tensor._local_tensor if is_dtensor(tensor) else tensor, TORCH_DTYPES[target.entry.dtype]
    several = len(target.destinations) > 1
    parts = [local[box.slices(origin)] for box, origin in target.placement.origins()] if several else [local]
    for part, destination in zip(parts, target.destinations, strict=False):
        memory = memory_of(part, writable=True) if part.dtype is dtype else None
        if memory is None:
            # Ends any copy-on-write sharing now, before several threads write at once.
            part.data_ptr()
        destination.into = memory or partial(_deliver, part.detach(), destination.box.offset, dtype)


def _deliver(tensor: torch.Tensor, origin: Shape, dtype: torch.dtype, part: Box, elements: NDArray[Any]) -> None:
    check_wanted()
    with torch.inference_mode():
        _copy(tensor[part.slices(origin)], torch.from_numpy(elements).view(dtype))
