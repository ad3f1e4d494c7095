"""The manifest: what a checkpoint holds, whatever the layout that wrote it."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from waypost.errors import CorruptError, UsageError
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import MAX_RECORD_BYTES, Checksum, Count

MANIFEST_FILE = "manifest.json"
# While a folder holds this, a conversion has yet to finish there.
UNFINISHED_FILE = ".waypost-unfinished"
WORK_FOLDER = ".waypost-work"
# Where a conversion to another format keeps Hugging Face's config and tokenizer files.
SIDE_FOLDER = "huggingface"
GROUPS_KEY = "param_groups"
EXTRA_KEY = "#extra"
# Beside the inner tensors of a quantised tensor: what kind of tensor they make up.
DESCRIPTION_KEY = "#tensor"
# The origin of the fp32 master weights that another framework's optimizer kept.
MASTER_ORIGIN = "master"
MAX_DEPTH = 64
MAX_AXES = 32

Key = str | int
Path = tuple[Key, ...]
StoredPath = Annotated[tuple[Key, ...], Meta(min_length=1, max_length=MAX_DEPTH)]
StoredShape = Annotated[tuple[Count, ...], Meta(max_length=MAX_AXES)]
RunId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class DType(NamedTuple):
    """An element type that can be stored. `DTYPES` lists them under torch's names."""

    itemsize: int
    # What a safetensors header calls it. Types that safetensors lacks go as integers of the same bytes.
    label: str
    labels_per_item: int = 1


DTYPES: dict[str, DType] = {
    "bool": DType(1, "BOOL"),
    "uint8": DType(1, "U8"),
    "uint16": DType(2, "U16"),
    "uint32": DType(4, "U32"),
    "uint64": DType(8, "U64"),
    "int8": DType(1, "I8"),
    "int16": DType(2, "I16"),
    "int32": DType(4, "I32"),
    "int64": DType(8, "I64"),
    "float16": DType(2, "F16"),
    "bfloat16": DType(2, "BF16"),
    "float32": DType(4, "F32"),
    "float64": DType(8, "F64"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e4m3fnuz": DType(1, "U8"),
    "float8_e5m2fnuz": DType(1, "U8"),
    "float8_e8m0fnu": DType(1, "U8"),
    "float4_e2m1fn_x2": DType(1, "U8"),
    "complex32": DType(4, "F16", 2),
    "complex64": DType(8, "C64"),
    "complex128": DType(16, "F64", 2),
}


def name_of(path: Path) -> str:
    try:
        # Several times faster, and few paths hold a number.
        return "/".join(path)  # type: ignore[arg-type]
    except TypeError:
        return "/".join(map(str, path))


class Identity(Struct, frozen=True, order=True):
    """Identifies one save. The checkpoints of a run are ordered by epoch and counter, never by step or time."""

    run: RunId
    epoch: Count
    counter: Count


def order_of(identity: Identity) -> tuple[int, int]:
    return identity.epoch, identity.counter


class _BaseEntry(Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="kind"):
    path: StoredPath
    # The name of the parameter that this optimizer slot belongs to.
    parameter: str | None = None
    # Some ranks that held the parent container did not hold this entry.
    partial: bool = False
    # False if the entry may differ between ranks and some rank did not hold it, and so has no copy to restore.
    everywhere: bool = True
    # Where ranks differ, one rank's copy may serve at another world size.
    portable: bool = False

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_listed_by_holders(self) -> bool:
        """Whether the index of each rank that held the entry says so."""
        return self.partial or not self.everywhere


class ValueEntry(_BaseEntry, frozen=True, kw_only=True, tag="value"):
    """Something that is not a tensor; the value itself is in `values`."""

    # The class of the torch scheduler whose state it is.
    origin: str | None = None


class TensorEntry(_BaseEntry, frozen=True, kw_only=True, tag="tensor"):
    dtype: str
    shape: StoredShape
    # At most one of these two; neither if the tensor is empty or a rank's own.
    tiling: Count | None = None
    alias_of: str | None = None
    # What it was in the program: the kind of device, or "numpy".
    origin: str = "cpu"
    # For a DTensor outside any module or optimizer: the name of a parameter with the same placements, or "".
    like: str | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    def owner_in(self, entries: Mapping[str, "Entry"]) -> "TensorEntry | None":
        """The entry that has this one's bytes: itself, or for an alias the stored tensor like it, if there is one."""
        if self.alias_of is None:
            return self
        if not isinstance(owner := entries.get(self.alias_of), TensorEntry):
            return None
        return owner if (owner.alias_of, owner.dtype, owner.shape) == (None, self.dtype, self.shape) else None

    def check_box(self, box: Box) -> None:
        if not box.lies_in(self.shape):
            wanted = f"a box at {list(box.offset)} of shape {list(box.shape)}"
            raise UsageError(f"{wanted} does not lie in {self.name} {list(self.shape)}")


Entry = TensorEntry | ValueEntry


class TilingPlace(Struct, frozen=True, array_like=True):
    """The byte range of one table in the tilings file."""

    start: Count
    size: Annotated[int, Meta(ge=0, le=MAX_RECORD_BYTES)]
    checksum: Checksum


class InitialSetup(Struct, frozen=True):
    """How the program had set the state up, before it trained or restored."""

    # The keys of the state and of its nested dicts, at the run's latest start.
    keys: tuple[str, ...] = ()
    # The optimizers' options as text, at the run's first start.
    options: dict[str, str] = {}


class Lineage(Struct, frozen=True):
    parent: Identity | None = None
    # The inexact recoveries that this state has been through, and the latest vetoes, skips and rollbacks.
    events: tuple[dict[str, Any], ...] = ()
    start: InitialSetup | None = None
    # What the guard against bad steps knows of the run, as `recovery.guard` writes it.
    guard: dict[str, Any] = {}


class Manifest(Struct, frozen=True, kw_only=True):
    version: Annotated[int, Meta(ge=1)]
    features: tuple[str, ...] = ()
    identity: Identity
    step: Count | None
    created: str
    producer: dict[str, str] = {}
    lineage: Lineage = Lineage()
    metrics: dict[str, float] = {}
    # Some of the tensors that have diverged to NaN or infinity, if any have.
    non_finite: list[str] = []
    # Which of "nan", "inf" and "-inf" each tensor holds on purpose. None if the writer did not look.
    never_finite: dict[str, list[str]] | None = None
    # It was saved only so that the run could roll back to it.
    temporary: bool = False
    nbytes: Count
    # The origins of the shared files that its indexes name, and how much of `nbytes` lies in those files.
    shared: list[str] = []
    shared_bytes: Count = 0
    entries: list[Entry]
    values: dict[str, Any]
    per_rank: list[str]
    tilings: list[TilingPlace]
    indexes: Annotated[list[Checksum], Meta(min_length=1)]

    @property
    def world_size(self) -> int:
        return len(self.indexes)

    @property
    def is_of_first_release(self) -> bool:
        """The first release reported a mask's infinities as divergence, and did not mark attempts as uncommitted."""
        return self.never_finite is None


def checked_entries(entries: Iterable[Entry], values: dict[str, Any], where: str) -> dict[str, Entry]:
    """Validate entries that were read from `where`, and return them by name."""
    named: dict[str, Entry] = {}
    for entry in entries:
        name = entry.name
        fault = "is listed twice" if name in named else _fault_of(entry, name, values)
        if fault:
            raise CorruptError(f"{where} is malformed: {name[:200]!r} {fault}")
        named[name] = entry
    for name, entry in named.items():
        if isinstance(entry, TensorEntry) and entry.owner_in(named) is None:
            raise CorruptError(f"{where} is malformed: {name[:200]!r} is an alias of no stored tensor like it")
    return named


def _fault_of(entry: Entry, name: str, values: dict[str, Any]) -> str | None:
    if isinstance(entry, ValueEntry):
        return None if name in values else "has no value"
    if entry.dtype not in DTYPES:
        return f"has the unknown dtype {entry.dtype[:40]!r}"
    if prod(filter(None, entry.shape)) >= 1 << 56:
        return f"has the absurd shape {list(entry.shape)}"
    return None
