"""A 405B Llama with AdamW, saved on 4,096 ranks and restored on 3,072, with no tensor data.

Every rank takes part in every round, through a real store. Some are played in full by a `Checkpointer`: rank 0, a
restoring rank of each stage, and all that those depend on. Each of the others echoes a played rank of its stage, with
its own boxes. Copying, hashing and reading the tensors are left out, and so are the levels besides the root.
"""

import os
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from msgspec.structs import replace

import waypost
from scripts.benchmarks.measure import Stopwatch, judge, show
from scripts.benchmarks.scale_crowd import Allocations, Crowd
from scripts.benchmarks.scale_llama import Llama, Mesh, holders_of, parameters, state_of, untouched
from waypost.checkpoint.coordination.coordinator import Coordinator, _pack
from waypost.checkpoint.save.scheduler import StageThreads
from waypost.runtime.memory import collector_paused
from waypost.universal_format.layout import FEW_HOLDERS
from waypost.universal_format.storage.local import LocalStorage

_MB = 1e6


class Cost(NamedTuple):
    # For rank 0, and the most for any other: what its meter read, and its bytes through the store.
    work: tuple[float, float]
    nbytes: tuple[int, int]
    store_requests: int
    store_seconds: float
    # By the played rank that read most.
    indexes_read: int


class _SparseStorage(LocalStorage):
    """Its data files are holes."""

    def __init__(self, root: Path, **_: Any) -> None:
        super().__init__(str(root))
        self.indexes_read: set[str] = set()

    def write(self, path: str, contents: memoryview, *ready: Any) -> None:
        if not path.endswith(".safetensors"):
            return super().write(path, contents, *ready)
        os.makedirs(os.path.dirname(self.describe(path)), exist_ok=True)
        with open(self.describe(path), "xb") as file:
            file.truncate(len(contents))

    def read(self, path: str, *limit: Any) -> bytes:
        self.indexes_read.update([path] * ("/index-" in path))
        return super().read(path, *limit)


class _InlineStages(StageThreads):
    """The stages run one after the other, on the thread that saves."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._queue: deque[Callable[[], None]] = deque()

    def submit(self, name: str, task: Callable[[], None]) -> None:
        self._queue.append(task)
        if len(self._queue) == 1:
            while self._queue:
                self._queue[0]()
                self._queue.popleft()


class _RecordingCoordinator(Coordinator):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.said: list[tuple[str, Any]] = []

    def gather_decide(self, topic: str, doing: str, offer: Any, decide: Any, types: Any = (Any, Any)) -> Any:
        def overheard() -> Any:
            self.said.append((topic, value := offer()))
            return value

        return super().gather_decide(topic, doing, overheard, decide, types)


class _Echo(Coordinator):
    def take_part(self, topic: str, offer: Any) -> Iterator[None]:
        """As `gather_decide` does, but it yields where that would wait."""
        self._put_offer(topic, _pack(offer))
        yield
        while not self._kv.has([f"{self._session}/{topic}/reply/{self.rank}"]):
            yield
        self._take_reply(topic, "echoing")


class Job:
    """`voices` has for each stage the played rank that the others echo."""

    def __init__(self, root: Path, model: Llama, mesh: Mesh, played: Collection[int], voices: Sequence[int]) -> None:
        self._root, self._model, self._mesh, self._voices = root, model, mesh, voices
        self._crowd = Crowd(mesh.size)
        self._states = {rank: state_of(model, mesh, rank) for rank in played}
        self._storages = {rank: _SparseStorage(root) for rank in played}
        self._checkpointers: dict[int, waypost.Checkpointer] = {}
        self._peers: dict[int, _RecordingCoordinator] = {}
        self._echoes: dict[int, _Echo] = {}

    def __enter__(self) -> "Job":
        self._run(self._open, {})
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._run(lambda rank: self._checkpointers[rank].close(), {})

    def cost(self, call: Callable[[waypost.Checkpointer], object], meter: Callable[[], Any], ranks: Any) -> Cost:
        """Of a collective call. `ranks` are the played ones that get a meter."""
        crowd, meters = self._crowd, {rank: meter() for rank in sorted({0, *ranks})}
        self._run(lambda rank: call(self._checkpointers[rank]), meters)
        first, *others = (meter.total for meter in meters.values())
        nbytes = crowd.nbytes.pop(0), max(crowd.nbytes.values())
        indexes = max(len(storage.indexes_read) for storage in self._storages.values())
        return Cost((first, max(others)), nbytes, crowd.requests.total(), crowd.store_seconds, indexes)

    def _open(self, rank: int) -> None:
        node, group = self._mesh.node_of(rank)[0], self._crowd.group()
        self._checkpointers[rank] = waypost.Checkpointer(
            self._root, self._states[rank], group=group, node=node, eager=True, memory=False, signals=()
        )

    def _meet(self, *arguments: Any) -> Coordinator:
        return self._peers.setdefault(self._crowd.rank, _RecordingCoordinator(*arguments))

    def _run(self, play: Callable[[int], object], meters: dict[int, Any]) -> None:
        done: set[int] = set()

        def work(rank: int) -> None:
            play(rank)
            done.add(rank)

        for peers in self._peers.values():
            peers.said.clear()
        echoes = {rank: self._echo(rank, done) for rank in range(self._mesh.size) if rank not in self._states}
        with self._hollow(), collector_paused():
            self._crowd.run(work, echoes, meters)

    def _echo(self, rank: int, done: set[int]) -> Iterator[None]:
        if rank not in self._echoes:
            self._echoes[rank] = _Echo(self._crowd.group(), False, 600)
        voice, rounds = self._voices[self._mesh.stage_of(rank)], 0
        while rounds < len(said := self._peers[voice].said) or voice not in done:
            if rounds < len(said):
                topic, offer = said[rounds]
                yield from self._echoes[rank].take_part(topic, self._as_own(offer, rank))
                rounds += 1
            else:
                yield

    def _as_own(self, offer: Any, rank: int) -> Any:
        mesh = self._mesh
        if isinstance(getattr(offer, "node", None), str):
            return replace(offer, node=str(mesh.node_of(rank)[0]))
        if getattr(offer, "holdings", None) is None:
            return offer
        cuts = dict.fromkeys(parameters(self._model, mesh.stage_of(rank), mesh.pipeline).values())
        assert len(cuts) == len(offer.holdings.geometries), "the voice has one box for two cuts"
        geometries = [(box,) if (box := mesh.box(cut, rank)).volume else () for cut in cuts]
        return replace(offer, holdings=replace(offer.holdings, geometries=geometries))

    @contextmanager
    def _hollow(self) -> Iterator[None]:
        stand_ins = {
            "checkpoint.engine.session.Coordinator": self._meet,
            "checkpoint.save.scheduler.StageThreads": _InlineStages,
            "checkpoint.engine.session.open_storage": lambda *_, **__: self._storages[self._crowd.rank],
            "checkpoint.coordination.preemption.Preemption._watch": lambda _: None,
            "checkpoint.save.slots.slot._map": lambda nbytes, *_: untouched(nbytes),
            "checkpoint.save.stager.stage": lambda frozen, plan, slot, watermark: watermark.raise_to(plan.nbytes),
            "checkpoint.save.finalizer.non_finite": lambda *_: {},
            "checkpoint.restore.reads.Reads.run": lambda *_: None,
            "universal_format.rank_files.block_checksums": lambda data, block: array("Q", [0]) * -(-len(data) // block),
        }
        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(mock.patch(f"waypost.{name}", stand_in))
            yield


def saves(root: Path, model: Llama, mesh: Mesh, meter: Callable[[], Any], read: Iterable[int] = ()) -> list[Cost]:
    """The first and a later one. The files of the ranks in `read` are among those that are written."""
    # A stage compares its optimizers' steps with those of its first few ranks, and a node its norms with its first's.
    voices = [mesh.node_of(ranks[FEW_HOLDERS])[-1] for ranks in mesh.stages]
    needed = {*voices, *read, *(rank for ranks in mesh.stages for rank in ranks[:FEW_HOLDERS])}
    with Job(root, model, mesh, needed | {mesh.node_of(rank)[0] for rank in needed}, voices) as job:
        metered = [*voices, *(ranks[0] for ranks in mesh.stages)]
        return [job.cost(lambda one, step=step: one.save(step).wait(), meter, metered) for step in (1, 2)]


def restores(root: Path, model: Llama, mesh: Mesh, *meters: Callable[[], Any]) -> list[Cost]:
    def restore(checkpointer: waypost.Checkpointer) -> None:
        assert checkpointer.restore().step == 2

    with Job(root, model, mesh, {0, *_readers(mesh)}, _readers(mesh)) as job:
        return [job.cost(restore, meter, _readers(mesh)) for meter in meters]


def ranks_read(model: Llama, saving: Mesh, restoring: Mesh) -> set[int]:
    """A rank takes its generators from the one of its own number."""
    readers = [0, *_readers(restoring)]
    holders = {holder for rank in readers for holder in holders_of(model, saving, restoring, rank)}
    return holders | {rank for rank in readers if rank < saving.size}


def _readers(mesh: Mesh) -> list[int]:
    return [mesh.node_of(ranks[0])[-1] for ranks in mesh.stages]


def run(folder: Path, model: Llama, saving: Mesh, restoring: Mesh) -> None:
    print(f"scale: {saving} to {restoring}", flush=True)
    root = folder / "timed"
    times = saves(root, model, saving, Stopwatch, ranks_read(model, saving, restoring))
    manifest, tensors = next(root.rglob("manifest.json")).stat().st_size, len(waypost.open(root).names())
    show("the manifest", manifest / _MB, "MB", f"{tensors:,} tensors")
    memory = saves(folder / "traced", model, saving, Allocations)
    _show("the first save", times[0], memory[0])
    _show("a later save, with its commit", times[1], memory[1], 2)
    time, allocated = restores(root, model, restoring, Stopwatch, Allocations)
    _show("a restore, short of reading tensors", time, allocated, 1, 200)
    show("  indexes that a rank reads", time.indexes_read, "")


def _show(label: str, time: Cost, memory: Cost, seconds: float | None = None, megabytes: float | None = None) -> None:
    print(f"  {label}")
    for who, at in (("rank 0", 0), ("any other", 1)):
        judge(f"  {who}: time", time.work[at], "s", seconds)
        judge("    memory", memory.work[at] / _MB, "MB", megabytes)
        show("    through the store", time.nbytes[at] / 1e3, "kB")
    show("  the store's processor time", time.store_seconds, "s", f"{time.store_requests:,} requests")
