"""`open`: looking into one checkpoint. Only what is asked for is read, and only reading imports torch."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any, Self, Unpack

from waypost.errors import NotFoundError, UsageError, did_you_mean, some_of
from waypost.reshard.files.inputs import ForeignOptions, read_options
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.reader import CheckpointReader, RankView
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import Url, open_storage

if TYPE_CHECKING:
    import torch

BoxLike = Box | tuple[Sequence[int], Sequence[int]] | tuple[slice, ...] | slice

_log = logging.getLogger("waypost")


class Checkpoint:
    """One committed checkpoint, from `waypost.open`. It holds no file open, so closing it is optional.

    Attributes:
        url: The checkpoint's folder.
        step: The step that it was saved with, or None.
        metrics: The metrics that it was saved with.
        world_size: How many ranks saved it.
        per_rank: The names whose values differ by rank.
        notes: How another framework's checkpoint was understood, and what of it is not read.

    Example:
        with waypost.open("runs/a") as checkpoint:
            for name in checkpoint.names():
                print(name, checkpoint.dtype(name), checkpoint.shape(name))
    """

    def __init__(self, reader: CheckpointReader, rank: int | None, timeout: float) -> None:
        manifest = reader.manifest
        if rank is not None and (type(rank) is not int or not 0 <= rank < manifest.world_size):
            raise UsageError(f"{reader.url} was saved by {manifest.world_size} rank(s), and has no rank {rank!r}")
        self.url, self.step, self.metrics = reader.url, manifest.step, dict(manifest.metrics)
        self.world_size, self.per_rank, self.notes = manifest.world_size, list(manifest.per_rank), list(reader.notes)
        self._reader, self._rank = reader, rank
        self._watch: Callable[[Callable[[], Any]], Any] = partial(supervise, timeout=timeout)
        self._view: RankView = self._watch(lambda: reader.view(rank or 0))

    def names(self) -> list[str]:
        """List the tensors.

        Returns:
            Their names, such as "model/embed.weight". Plain values are left out.
        """
        return [name for name, entry in self._view.entries.items() if isinstance(entry, TensorEntry)]

    def shape(self, name: str) -> Shape:
        """Look a tensor's shape up.

        Args:
            name: One of `names()`. Any other raises NotFoundError.

        Returns:
            Its global shape.
        """
        return self._tensor(name).shape

    def dtype(self, name: str) -> str:
        """Look a tensor's dtype up.

        Args:
            name: One of `names()`. Any other raises NotFoundError.

        Returns:
            Its name, such as "bfloat16".
        """
        return self._tensor(name).dtype

    def read(self, name: str, box: BoxLike | None = None) -> "torch.Tensor":
        """Read and verify a tensor, or a box of it.

        Args:
            name: One of `names()`.
            box: The part to read, as `(offset, shape)` or as slices. By default, all of it.

        Returns:
            A new tensor on the CPU.

        Raises:
            NotFoundError: There is no such tensor.
            UsageError: The box does not lie in the tensor.
            CorruptError: The data is damaged.
        """
        from waypost.checkpoint.restore.reads import Reads

        entry = self._tensor(name)
        reads = Reads(self._reader, self._view)
        tensor = reads.box(entry, _checked_box(box, entry))
        self._warn_per_rank([name])
        self._watch(reads.plan)
        self._watch(reads.run)
        return tensor()

    def load(self, name: str | None = None, *, skip: str | Sequence[str] = ()) -> Any:
        """Read everything, or all that is under one name.

        Args:
            name: A name such as "scheduler" or "model". By default, the whole checkpoint.
            skip: Names or patterns to leave out.

        Returns:
            The value, with whole CPU tensors, and with dicts for modules and optimizers.

        Raises:
            UsageError: `skip` names what is asked for.
            NotFoundError: There is no such name.
            CorruptError: The data is damaged.
        """
        from waypost.checkpoint.restore.driver import load_values
        from waypost.checkpoint.restore.match_result import checked_skip, patterns_matching
        from waypost.checkpoint.state.containers import ABSENT

        patterns = checked_skip(skip)
        paths = (entry.path[:n] for entry in self._view.entries.values() for n in range(1, len(entry.path) + 1))
        path = () if name is None else next((path for path in paths if "/".join(map(str, path)) == name), None)
        if path is None:
            raise self._no_such("name", str(name), list(self._view.entries))
        if patterns_matching(patterns, path):
            raise UsageError(f"{name} is asked for, but skip= names it")
        rank, size = (0, 1) if self._rank is None else (self._rank, self.world_size)
        loaded = self._watch(lambda: load_values(self._reader, {name: (path, ABSENT)}, rank, size, skip=patterns))
        self._warn_per_rank(loaded.result.used)
        return loaded.values[name]

    def close(self) -> None:
        """Do nothing, since no file is held open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tensor(self, name: str) -> TensorEntry:
        entry = self._view.entries.get(name) if isinstance(name, str) else None
        if entry is None:
            raise self._no_such("tensor", str(name), self.names())
        if not isinstance(entry, TensorEntry):
            raise NotFoundError(f"{name} is not a tensor; get it with load({name!r})")
        return entry

    def _no_such(self, kind: str, name: str, known: list[str]) -> NotFoundError:
        return NotFoundError(f"{self.url} has no {kind} {name!r}{did_you_mean(name, known)}")

    def _warn_per_rank(self, names: Iterable[str]) -> None:
        if self._rank is None and self.world_size > 1 and (differing := sorted({*names} & {*self.per_rank})):
            _log.warning("%s: saved per rank, and this is rank 0's; choose with rank=", some_of(differing))


def open(
    url: Url,
    *,
    step: int | None = None,
    rank: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    **foreign: Unpack[ForeignOptions],
) -> Checkpoint:
    """Open a checkpoint to look into it. No tensor is read until it is asked for.

    Args:
        url: A run's root, which means its newest finite checkpoint, or one checkpoint of any format.
        step: Open the root's checkpoint of this step instead.
        rank: Whose copy of per-rank values to read. By default rank 0's, with a warning.
        timeout: Seconds that the store may go without progress.
        storage_options: For the store, as s3fs or fsspec takes them.
        **foreign: How to read another framework's checkpoint, as for `waypost.load`.

    Returns:
        The `Checkpoint`.

    Raises:
        NotFoundError: There is no such checkpoint.
        CorruptError: Its manifest is damaged.

    Example:
        rows = waypost.open("runs/a", step=1000).read("model/embed.weight", slice(0, 16))
    """
    reading = read_options(step=step, storage_options=storage_options, **foreign)

    def open_reader() -> CheckpointReader:
        if is_foreign(url, reading):
            return ForeignReader(url, reading)
        return locate(open_storage(url, storage_options), step)[1]

    return Checkpoint(supervise(open_reader, checked_timeout(timeout)), rank, timeout)


def _checked_box(box: Any, entry: TensorEntry) -> Box:
    if box is None:
        return Box.whole(entry.shape)
    parts: Any = (box,) if isinstance(box, slice) else box
    try:
        if all(isinstance(part, slice) and part.step in (None, 1) for part in parts) and len(parts) <= len(entry.shape):
            padded = (*parts, *[slice(None)] * (len(entry.shape) - len(parts)))
            spans = [range(*part.indices(size)) for part, size in zip(padded, entry.shape, strict=True)]
            return Box(tuple(span.start for span in spans), tuple(map(len, spans)))
        found = Box(*(tuple(map(index, part)) for part in parts))
    except TypeError:
        raise UsageError(f"a box is (offset, shape) or slices with no step, not {box!r}") from None
    if not found.lies_in(entry.shape):
        raise UsageError(f"{box!r} does not lie in {entry.name}, whose shape is {list(entry.shape)}")
    return found
