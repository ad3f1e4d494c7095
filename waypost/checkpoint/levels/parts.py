"""The records that say what a folder on a shelf holds. The files that they describe are those of the format."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from waypost.universal_format.checksums import FORMAT_VERSION, Checksum, Count
from waypost.universal_format.manifest import Identity

PART_FILE = "part.json"
PARITY_FILE = "parity.json"

FileName = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,63}(\.[a-z]{1,16})?\Z")]


class Extent(Struct, frozen=True, array_like=True):
    file: FileName
    start: Count
    nbytes: Count

    def cut(self, skip: int, nbytes: int) -> "Extent":
        return Extent(self.file, self.start + skip, nbytes)


class Label(Struct, frozen=True, kw_only=True):
    """Which checkpoint a part belongs to, and whose part it is."""

    root: str
    identity: Identity
    # The nonce of its writer. A root that is put back from a backup hands out the same epochs again.
    writer: str = ""
    step: Count | None
    world_size: Annotated[int, Meta(ge=1, le=1 << 24)]
    rank: Count
    # It was a save, and so is owed to the root.
    saved: bool
    pin: bool = False
    # Only rank 0's part has the manifest.
    manifest: Checksum | None = None
    # False if the state holds NaN or Inf. Only rank 0's part knows.
    healthy: bool = True


class Replica(Struct, frozen=True, array_like=True):
    """Bytes of a checkpoint's file that ranks on other nodes hold too, and mirror under `key`."""

    extent: Extent
    key: str


class Part(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    label: Label
    # Where in the folder each of the checkpoint's files lies.
    files: dict[FileName, Extent]
    # In the order of the file.
    replicas: list[Replica] = []
    # Where in the folder lie the replicas that other ranks write.
    mirrors: dict[str, Extent] = {}


class Member(Struct, frozen=True):
    """One chunk of a stripe: these bytes of that part's files, then zeros."""

    part: Part
    extents: list[Extent]


class Shard(Struct, frozen=True):
    """Parity number `index` of the `m` over `members`, among which None is all zeros."""

    extent: Extent
    index: Annotated[int, Meta(ge=0, le=1)]
    m: Annotated[int, Meta(ge=1, le=2)]
    members: Annotated[list[Member | None], Meta(min_length=1, max_length=32)]
    # It is their XOR, and not Reed-Solomon.
    xor: bool = False


class Parity(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    identity: Identity
    shards: list[Shard]


class Held(Struct, frozen=True):
    """A part as one node has it."""

    node_store: int
    level: str
    folder: FileName
    part: Part
    shards: list[Shard]
    # The process that wrote it is still running.
    alive: bool


class Window(NamedTuple):
    """An extent, and where it begins in a run of extents."""

    at: int
    extent: Extent


def rank_of(file: str) -> int:
    """Whose part a file of a checkpoint is in."""
    match = re.fullmatch(r"[a-z]+-([0-9]+)\.[a-z]+", file)
    return int(match[1]) if match else 0


def unmirrored(part: Part, safe: Collection[str]) -> list[Extent]:
    """The bytes of a part's files that need parity: all but the replicas whose keys are `safe`."""
    extents = []
    for file, place in part.files.items():
        at = 0
        for replica in part.replicas:
            if replica.extent.file == file and replica.key in safe:
                extents.append(Extent(file, at, replica.extent.start - at))
                at = replica.extent.start + replica.extent.nbytes
        extents.append(Extent(file, at, place.nbytes - at))
    return [extent for extent in extents if extent.nbytes]


def window_of(extents: Sequence[Extent], start: int, stop: int) -> Iterator[Window]:
    """The bytes from `start` to `stop` of `extents` laid end to end."""
    at = 0
    for extent in extents:
        first, last = max(start, at), min(stop, at + extent.nbytes)
        if first < last:
            yield Window(first, extent.cut(first - at, last - first))
        at += extent.nbytes
        if at >= stop:
            return


def slice_buffers(buffers: Sequence[memoryview], start: int, nbytes: int) -> list[memoryview]:
    """`nbytes` from `start` on of `buffers` laid end to end."""
    views = []
    for buffer in buffers:
        if start < len(buffer) and nbytes:
            views.append(buffer[start : start + nbytes])
            nbytes -= len(views[-1])
        start = max(0, start - len(buffer))
    return views
