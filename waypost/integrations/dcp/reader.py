"""The storage reader. DCP says what is wanted, and waypost's own matching and reads fill it."""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from waypost.checkpoint.engine import checked_skip, load_values, patterns_matching
from waypost.checkpoint.state.containers import ABSENT, holds
from waypost.checkpoint.state.placement import TORCH_DTYPES
from waypost.checkpoint.state.tree import EntryNode, tree_of
from waypost.checkpoint.state.values import decode_value
from waypost.checkpoint.state.walk import NUMPY_ORIGIN
from waypost.checkpoint.torch_compat.dcp import flatten_state_dict
from waypost.errors import UnsupportedError, UsageError, some_of
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise
from waypost.universal_format.manifest import DESCRIPTION_KEY, Entry, Manifest, Path, TensorEntry, ValueEntry, name_of
from waypost.universal_format.objects import SavedObject, kind_of
from waypost.universal_format.reader import StoredReader
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import Url, open_storage

_log = logging.getLogger("waypost")
_NAMES_SENT = 16


class _GlobalPlanData(NamedTuple):
    """What DCP's coordinator, which alone sees every rank's plan, tells each rank."""

    world_size: int
    unread: dict[str, list[str]]  # by key of the state: some of the names under it that no rank asks for


class WithoutCheckpointId:
    """Refuses `checkpoint_id=` for the reader and the writer, which already know their checkpoint."""

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise UsageError(
                f"checkpoint_id={checkpoint_id!r} means nothing to waypost; give the root to Store, and the step to "
                "its writer() or reader()"
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


class Reader(WithoutCheckpointId, StorageReader):
    """The `storage_reader` for `dcp.load`. It also reads the model that a `Checkpointer` saved.

    Args:
        url: A run's root, or the folder of one checkpoint.
        step: Which checkpoint of the root to read. By default, the newest without NaN.
        strict: False only warns of values that are in the checkpoint but not in the state.
        skip: Names or patterns to leave as they are.
        cast: Convert between floating-point dtypes.
        timeout: Seconds that the store may go without progress.
        storage_options: For the store, as s3fs or fsspec takes them.

    Raises:
        UsageError: `step` is not a whole number.
        NotFoundError: There is no such checkpoint.

    Example:
        dcp.load({"model": model}, storage_reader=Reader("runs/a", step=500))
    """

    def __init__(
        self,
        url: Url,
        step: int | None = None,
        *,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if step is not None and (type(step) is not int or step < 0):
            raise UsageError(f"step must be a whole number of at least 0, not {step!r}")
        self._skip, self._strict, self._cast, self._timeout = checked_skip(skip), strict, cast, checked_timeout(timeout)
        # Open the checkpoint here, because DCP turns an error in `read_metadata` into an AssertionError.
        run, self._checkpoint = supervise(lambda: locate(open_storage(url, storage_options), step), self._timeout)
        self._newest_step = max((found.step or 0 for found in (run.current if run else ())), default=0)
        self._paths = _stored_items(self._checkpoint)
        self._skipped = {key for key, path in self._paths.items() if self._skip and patterns_matching(self._skip, path)}
        self.url, self.step = self._checkpoint.url, self._checkpoint.manifest.step
        self._rank = 0

    def read_metadata(self) -> Metadata:
        # Describe skipped tensors as bytes, or the planner would compare their shapes.
        described = {
            key: BytesStorageMetadata() if key in self._skipped else _describe(self._whole(path))
            for key, path in self._paths.items()
        }
        return Metadata(described, planner_data=dict(self._paths))

    def _whole(self, path: Path) -> Entry:
        """The entry at `path`, or for a quantised tensor one with the shape and dtype that the program sees."""
        entries, name = self._checkpoint.entries, name_of((*path, DESCRIPTION_KEY))
        if not isinstance(entries.get(name), ValueEntry):
            return entries[name_of(path)]
        saved = decode_value(self._checkpoint.manifest.values[name], name)
        return TensorEntry(path=path, dtype=saved["dtype"], shape=tuple(saved["shape"]))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs["rank"]

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=(self._checkpoint.checksum, self.url))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(opened := dict(plan.storage_data for plan in plans)) > 1:
            raise UsageError(f"the ranks have opened different checkpoints: {some_of(opened.values())}; give step=")
        wanted = {item.storage_index.fqn for plan in plans for item in plan.items}
        unread: dict[str, list[str]] = {}
        for key, path in self._paths.items():
            entry = self._checkpoint.entries[name_of(path)]
            is_empty = isinstance(entry, TensorEntry) and not entry.nbytes
            if key not in wanted and not is_empty and key not in self._skipped:
                unread.setdefault(str(path[0]), []).append(entry.name)
        shared = _GlobalPlanData(len(plans), {key: names[:_NAMES_SENT] for key, names in unread.items()})
        return [replace(plan, storage_data=shared) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        check_planner(planner, DefaultLoadPlanner)
        assert isinstance(planner, DefaultLoadPlanner)
        self._fill(planner.original_state_dict, {item.storage_index.fqn for item in plan.items}, plan.storage_data)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _fill(self, state: dict[str, Any], planned: set[str], shared: _GlobalPlanData) -> None:
        """Fill `state` by its own placements: DCP's planned boxes misplace some uneven shards of FSDP2 over TP."""
        items, paths = flatten_state_dict(state)
        faults, findings = [], []
        # The planner allows this, taking it for a checkpoint of an old DCP release, which stored whole dicts.
        if nested := sorted(planned - items.keys() - self._skipped):
            faults.append(f"{some_of(nested)}: one value in the checkpoint, but a dict or a list of them here")
        if unread := [name for key in state for name in shared.unread.get(str(key), ())]:
            findings.append(f"in the checkpoint but not in the state: {some_of(unread)}")
            if self._strict:
                advice = "build it before loading, name it in skip=, or pass strict=False to the reader"
                faults.append(f"{findings[0]}; DCP fills only what is there, so {advice}")
        # The planner has refused what is missing, unless it was told to allow that.
        wanted = {
            key: (self._paths[key], item if isinstance(item, torch.Tensor) or holds(item, kind_of) else ABSENT)
            for key, item in items.items()
            if key in self._paths and key not in self._skipped
        }
        rank, size, watch = self._rank, shared.world_size, partial(supervise, timeout=self._timeout)
        loaded = load_values(
            self._checkpoint, wanted, rank, size, skip=self._skip, cast=self._cast, faults=faults, watch=watch
        )
        for key, value in loaded.values.items():
            if value is not items[key]:
                _put_item(state, paths[key], value)
        if (notes := [*self._checkpoint.notes, *loaded.notes, *findings]) and self._rank == 0:
            _log.warning("%s", "\n  ".join([f"loaded {self.url}", *notes]))


def opened_by(reader: Reader) -> tuple[Manifest, int]:
    """For the Store: the manifest of the reader's checkpoint, and the run's newest step when it was opened."""
    return reader._checkpoint.manifest, reader._newest_step


def _describe(entry: Entry) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(entry, TensorEntry) or entry.origin == NUMPY_ORIGIN:
        return BytesStorageMetadata()
    size = torch.Size(entry.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(TORCH_DTYPES[entry.dtype]), size, [whole])


def _stored_items(reader: StoredReader) -> dict[str, Path]:
    """The path of each item in a checkpoint, by the key that DCP would give it."""

    def items_under(parent: EntryNode) -> Iterator[Path]:
        for node in parent.children.values():
            entry = node.entry
            value = isinstance(entry, ValueEntry) and decode_value(reader.manifest.values[entry.name], entry.name)
            is_item = type(value) is SavedObject or DESCRIPTION_KEY in node.children
            if entry is None or (isinstance(value, dict) and not is_item):
                yield from items_under(node)
            else:
                yield node.path

    paths: dict[str, Path] = {}
    for path in items_under(tree_of(reader.entries.values())):
        if paths.setdefault(key := ".".join(map(str, path)), path) != path:
            raise UnsupportedError(f"{reader.url} has two values that DCP would both call {key}; use waypost.load")
    return paths


def _put_item(state: Any, path: Path, value: Any) -> None:
    """Set the item at `path`. DCP's paths have every key as text, so its own setter would put "0" beside 0."""

    def key_in(container: Any, part: Any) -> Any:
        if not isinstance(container, Mapping) or part in container:
            return part
        return next(key for key in container if str(key) == part)

    for part in path[:-1]:
        state = state[key_in(state, part)]
    key = key_in(state, path[-1])
    state[key] = io.BytesIO(value) if isinstance(state[key], io.BytesIO) and isinstance(value, bytes) else value


def check_planner(planner: Any, default: type) -> None:
    if type(planner) is not default or not planner.flatten_state_dict:  # type: ignore[attr-defined]
        raise UsageError(
            f"waypost moves the data itself, and would bypass this {type(planner).__name__}; pass no planner, or a "
            f"{default.__name__} that flattens the state dict"
        )
