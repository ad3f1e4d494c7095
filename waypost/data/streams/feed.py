"""A position in a stream, and the batches that follow it."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.checkpoint.torch_compat.loaders import pinned
from waypost.data.collation import emptied, seed_generators
from waypost.data.feed import MAX_EPOCHS, Feed, Mark, WorkerOptions, cut_to, share_of
from waypost.data.streams import huggingface
from waypost.data.streams.lanes import Lane, default_lanes, look_ahead, size_of, slots_of
from waypost.data.streams.readers import Readers, Window
from waypost.data.streams.shards import Shards, ShardSource, StatefulSource, is_datasets_stream
from waypost.data.streams.stages import Packed, Pass, Shuffled, Stage, changed_data, checksum_of
from waypost.errors import MismatchError, UsageError

_log = logging.getLogger("waypost")
_DEFAULT_BUFFER = 1000


class StreamOptions(NamedTuple):
    global_batch: int
    shuffle: bool
    seed: int
    drop_last: bool
    shuffle_buffer: int | None
    pack: int | None
    lanes: int | None


class Ranks(NamedTuple):
    """The ranks that split each batch of a plain loop. Without `gather`, each must read all lanes."""

    rank: int
    world_size: int
    gather: Callable[[bytes], list[bytes]] | None


class _Report(NamedTuple):
    place: str  # stands for the stream and the position that the sender had
    lanes: dict[int, Lane]


class StreamFeed(Feed):
    """Lays each global batch out over the lanes, and reads only those that it is asked for.

    To lay a batch out, all ranks must know which lanes are about to end, and to save, where each lane stands. Whoever
    loads a lane's first or last sample in a batch reports both. These facts follow from the data alone, so two reports
    must agree, and a rank that lacks one finds them by reading the lane itself.
    """

    def __init__(
        self, stream: Any, options: StreamOptions, collate: Callable[[list[Any]], Any], workers: WorkerOptions
    ) -> None:
        super().__init__(options.global_batch)
        self._stream, self._options, self._collate, self._workers = stream, options, collate, workers
        stage = _stage_of(stream)
        described = hashlib.blake2b(repr(stage.describe()).encode(), digest_size=8).hexdigest()
        buffer = options.shuffle_buffer or (_DEFAULT_BUFFER if options.shuffle and not stage.buffer else 0)
        stage = Shuffled(stage, buffer) if buffer else stage
        stage = Packed(stage, options.pack) if options.pack else stage
        # One lane gives the stream's own order.
        lanes = options.lanes or (default_lanes(stage.shards) if stage.buffer else 1)
        if lanes > stage.shards:
            raise UsageError(
                f"DataLoader: lanes={lanes} needs as many shards, and this stream can be split into {stage.shards}; "
                "take, skip and with_indices make it one shard, and an interleaved stream has its smallest part's"
            )
        if lanes < workers.num_workers:
            _log.warning(
                "DataLoader: at most %d of num_workers=%d will run, one for each lane. A new run may set lanes= up to "
                "the stream's %d shard(s)",
                lanes,
                workers.num_workers,
                stage.shards,
            )
        self._identity = {
            "shards": stage.shards,
            "stream": described,
            "seed": options.seed,
            "shuffle": options.shuffle,
            "shuffle_buffer": stage.buffer,
            "pack": options.pack or 0,
            "lanes": lanes,
        }
        self._readers = Readers(
            stage, Pass(options.seed, 0, options.shuffle, options.shuffle, lanes, 0, lanes), workers
        )
        self._buffer = stage.buffer // lanes
        self._pins = workers.pin_memory and torch.accelerator.is_available()
        self._example: bytes | None = None  # any sample, to give an empty share its shapes
        self._slots: dict[int, range] | None = None  # of the next batch, once they are certain
        self._loaded: set[int] = set()  # the lanes that this rank reports on
        self._set_lanes([Lane()] * lanes)

    @property
    def lanes(self) -> int:
        return len(self._lanes)

    def size_in_epoch(self, ranks: Ranks | None = None) -> int:
        while self._slots is None:
            slots = slots_of(self._known, self.global_batch)
            unsure = {number: span for number, span in slots.items() if self._known[number].ahead < len(span)}
            if unsure:
                self._probe(unsure, size_of(slots), ranks)
            else:
                self._slots = slots
        size = size_of(self._slots)
        if self._options.drop_last and size < self.global_batch and not self.position:
            raise UsageError(
                f"DataLoader: drop_last leaves no batch of {self.global_batch} in a stream of {size} samples; "
                "lower global_batch or keep the last batch"
            )
        if not size and not self.position:
            raise UsageError("DataLoader: the stream is empty")
        return 0 if self._options.drop_last and size < self.global_batch else size

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self._set_lanes([Lane()] * self.lanes)
        self._readers.move(self.epoch, self._lanes)

    def take(self, ranks: Ranks) -> Any:
        """A rank's share of the next global batch, which is then moved past."""
        (batch,) = self.load([share_of(self.size_in_epoch(ranks), ranks.rank, ranks.world_size)])
        self.advance(ranks.gather(self.report()) if ranks.gather else ())
        return batch

    def load(self, spans: Sequence[range], *, ahead: bool = True) -> Iterator[Any]:
        size = self.size()
        assert self._slots is not None
        slots, spans = self._slots, [cut_to(span, size) for span in spans]
        used = [number for number, filled in slots.items() if any(_overlap(filled, span) for span in spans)]
        self._loaded |= _lanes_ending_in(slots, spans)
        windows = self._read({number: len(slots[number]) for number in used}, ahead)
        for span in spans:
            samples = []
            for number, window in windows.items():
                offset = self._lanes[number].taken - window.first - slots[number].start
                samples += [window.samples[offset + slot][0] for slot in _overlap(slots[number], span)]
            yield self._batch_of(samples, span.start)

    def preload(self, spans: Sequence[range]) -> Iterator[None]:
        for number, filled in (self._slots or {}).items():
            if not self._workers.num_workers and any(_overlap(filled, span) for span in spans):
                self._read({number: 2 * len(filled) + look_ahead(len(filled))}, ahead=False)
                yield

    def report(self) -> bytes:
        return self._encode(self._lanes_after(self._loaded))

    def advance(self, reports: Iterable[bytes]) -> None:
        size = self.size()
        assert self._slots is not None
        moved = self._decode(reports)
        moved |= self._lanes_after(self._slots.keys() - moved.keys())
        self.position += size
        self._set_lanes([moved.get(number, lane) for number, lane in enumerate(self._known)])
        self._readers.move(self.epoch, self._lanes)

    def skip_to(self, mark: Mark, ranks: Ranks | None = None) -> None:
        """A mark has no cursors, so the samples of its epoch up to it are read. Ranks that can talk share that work."""
        epoch, position = mark
        if epoch > self.epoch:
            self.begin_epoch(epoch)
            self._last_end = None
        whole = self.global_batch
        try:
            while self.mark() < mark:
                # Under another `global_batch` than the mark was made with, it may lie inside a batch.
                self._set_global_batch(min(whole, position - self.position))
                if not (size := self.size_in_epoch(ranks)):
                    break
                if ranks and ranks.gather:
                    share = share_of(size, ranks.rank, ranks.world_size)
                    self._loaded = _lanes_ending_in(self._slots or {}, [share])
                self.advance(ranks.gather(self.report()) if ranks and ranks.gather else ())
        finally:
            self._set_global_batch(whole)

    def samples(self, epoch: int, start: int, stop: int | None) -> list[Any]:
        """Read by a feed of its own, since this one must stay in step with those of the other ranks."""
        in_this_process = WorkerOptions(0, False, None, False, 0, None, None)
        other = StreamFeed(self._stream, self._options._replace(drop_last=False), list, in_this_process)
        if self.mark() <= (epoch, start):
            other.load_state_dict(self.state_dict())
        other.skip_to((epoch, 0))
        found: list[Any] = []
        # In whole batches, which decide how the lanes are mixed.
        while (stop is None or other.position < stop) and (size := other.size_in_epoch()):
            if other.position + size > start:
                wanted = range(max(0, start - other.position), size if stop is None else stop - other.position)
                found += next(other.load([wanted]))
            other.advance(())
        other.close()
        return found

    def close(self) -> None:
        self._readers.close()

    def identity(self) -> dict[str, Any]:
        return self._identity

    def state_dict(self) -> dict[str, Any]:
        # One string, so that the state has the same structure at every position.
        return super().state_dict() | {"cursors": msgspec.json.encode(self._lanes).decode()}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        super().check_state_dict(state)
        try:
            lanes = msgspec.json.decode(state["cursors"], type=list[Lane])
        except msgspec.DecodeError:
            lanes = []
        adds_up = len(lanes) == self.lanes and sum(lane.taken for lane in lanes) == state["position"]
        if not (adds_up and 0 <= state["epoch"] < MAX_EPOCHS and all(min(it.taken, it.ahead) >= 0 for it in lanes)):
            raise MismatchError(
                f"the saved data position (epoch {state['epoch']}, sample {state['position']}) does not agree with "
                "its cursors in the stream; restore another checkpoint"
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        before = self.state_dict()
        super().load_state_dict(state)
        # A rank that forgot the next batch's layout would probe, and wait for others that do not.
        if state != before:
            self._set_lanes(msgspec.json.decode(state["cursors"], type=list[Lane]))
            self._readers.jump(self.epoch, self._lanes)

    def _set_lanes(self, lanes: list[Lane]) -> None:
        self._lanes = lanes
        # With what probing has found. That is kept out of the state, which must not change until the batch is taken.
        self._known = list(lanes)
        self._slots = None
        self._loaded = set()

    def _set_global_batch(self, size: int) -> None:
        if size != self.global_batch:
            self.global_batch, self._slots, self._loaded = size, None, set()

    def _probe(self, unsure: dict[int, range], size: int, ranks: Ranks | None) -> None:
        """Find out whether these lanes can fill their slots. Ranks that can talk each look at their own."""
        gather = ranks.gather if ranks else None
        share = share_of(size, ranks.rank, ranks.world_size) if ranks and gather else range(size)
        counts = {number: len(span) for number, span in unsure.items() if span[-1] in share}
        found = {}
        for number, window in self._read(counts, ahead=False).items():
            lane = self._lanes[number]
            left = min(window.stop - lane.taken, counts[number])
            found[number] = lane._replace(ahead=left, ends=left < counts[number])
        for number, lane in (self._decode(gather(self._encode(found))) if gather else found).items():
            self._known[number] = lane

    def _lanes_after(self, numbers: Iterable[int]) -> dict[int, Lane]:
        """Where these lanes will stand after the next batch."""
        slots = self._slots or {}
        counts = {number: len(slots[number]) for number in numbers}
        windows = self._read({number: it + look_ahead(it) for number, it in counts.items()}, ahead=True)
        lanes = {}
        for number, window in windows.items():
            taken, wanted = self._lanes[number].taken + counts[number], look_ahead(counts[number])
            left = min(window.stop - taken, wanted)
            lanes[number] = Lane(taken, window.samples[taken - 1 - window.first][1], left, left < wanted)
        return lanes

    def _read(self, counts: dict[int, int], ahead: bool) -> dict[int, Window]:
        # Far enough ahead to refill a shuffle buffer while the loop goes on.
        stride = max(self._buffer // 2, *map(len, self._slots.values())) if ahead and self._slots else 0
        windows = self._readers.read(self.epoch, self._lanes, counts, stride)
        for number, window in windows.items():
            if window.ends and window.stop < self._known[number].taken + self._known[number].ahead:
                raise changed_data()
        return windows

    def _batch_of(self, samples: list[bytes], start: int) -> Any:
        if samples:
            self._example = samples[0]
            batch = self._collated(samples, start)
        else:
            if self._example is None:
                next(self.load([range(1)], ahead=False))
            assert self._example is not None
            # Collate functions cannot take an empty list.
            batch = emptied(self._collated([self._example], 0), self._collated([self._example] * 2, 0))
        return pinned(batch) if self._pins else batch

    def _collated(self, samples: list[bytes], start: int) -> Any:
        with generators_kept():
            seed_generators(f"collate {self._options.seed} {self.epoch} {self.position + start}")
            return self._collate([pickle.loads(sample) for sample in samples])

    def _place(self) -> str:
        is_probing = self._slots is None
        place = (self._identity, self.global_batch, self.epoch, self.position, is_probing)
        return hashlib.blake2b(repr(place).encode(), digest_size=4).hexdigest()

    def _encode(self, lanes: dict[int, Lane]) -> bytes:
        return msgspec.msgpack.encode(_Report(self._place(), lanes))

    def _decode(self, reports: Iterable[bytes]) -> dict[int, Lane]:
        lanes: dict[int, Lane] = {}
        place = self._place()
        for data in filter(None, reports):
            report = msgspec.msgpack.decode(data, type=_Report)
            if report.place != place:
                raise UsageError(
                    "DataLoader: the ranks are not at the same place in the same stream; give all of them the same "
                    "shards in the same order and the same arguments, and take every batch on all of them"
                )
            if any(checksum_of(lanes.setdefault(at, lane)) != checksum_of(lane) for at, lane in report.lanes.items()):
                raise UsageError(
                    "DataLoader: two ranks have read different samples at the same place in the stream; give each of "
                    "them the whole stream, not split by rank, and seed its random draws or use the global generators"
                )
        return lanes


def _lanes_ending_in(slots: Mapping[int, range], spans: Sequence[range]) -> set[int]:
    """The lanes whose first or last sample in the batch lies in one of the spans."""
    return {number for number, filled in slots.items() if any(filled[0] in it or filled[-1] in it for it in spans)}


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _stage_of(stream: Any) -> Stage:
    if isinstance(stream, Shards):
        return ShardSource(stream)
    if is_datasets_stream(stream):
        return huggingface.stage_of(stream)
    if isinstance(stream, Iterable) and as_stateful(stream) is not None:
        return StatefulSource(stream)
    raise UsageError(
        f"DataLoader needs a dataset with __len__ and __getitem__, or a stream that can go on from a saved position, "
        f"and a {type(stream).__name__} is neither; pass a stream of the datasets package or "
        "waypost.Shards(files, read), or give it state_dict and load_state_dict"
    )
