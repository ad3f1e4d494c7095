"""A short text that tells one dataset from another, and is the same for the same data on any machine."""

import os
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from xxhash import xxh3_64, xxh3_64_hexdigest

from waypost.checkpoint.state.generators import GENERATOR_TYPES
from waypost.data.replay import LoaderState, RngSnapshot, stream_stages_of
from waypost.runtime.deadlines import DEFAULT_TIMEOUT

# A fingerprint covers the length and only this many items, since reading all could take as long as an epoch.
_ITEMS_IN_MEMORY, _ITEMS_LOADED = 1024, 32
_MAX_ELEMENTS = 1 << 14
_MAX_DEPTH = 5
_FILE_BYTES = 4096
# A sequence up to this long is taken for a record, such as (inputs, label), whose parts are fields of their own.
_RECORD_LENGTH = 8


def fingerprint(dataset: Any, loader: Any = None) -> str:
    """Describe a dataset. Items are read as `loader` reads them, in a worker if it has any. No generator advances."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        # Reading a stream may use it up, so its attributes identify it.
        made_from = {name: value for name, value in _public_attributes(dataset).items() if name != "epoch"}
        made_from |= _hub_origin(dataset)
        return f"a stream with digest {_short_digest(_digests([made_from]))}"
    digests: dict[str, str] = {}
    if type(dataset) in (list, tuple, TensorDataset):
        digests = _digests([dataset[index] for index in _evenly_spaced(len(dataset), _ITEMS_IN_MEMORY)])
    else:
        # A dataset may take other keys than positions. If it is simply broken, training will say so.
        with suppress(Exception):
            digests = _loaded_digests(dataset, loader)
    return f"{len(dataset)} samples with digest {_short_digest(digests)}"


def _hub_origin(stream: Any) -> dict[str, Any]:
    """The name, seeds and shards of a stream of the `datasets` package, which has no public attributes."""
    if not (stages := stream_stages_of(stream)):
        return {}
    arguments = [value for stage in stages for value in getattr(stage, "kwargs", {}).values()]
    shards = [shard for value in arguments if isinstance(value, list) for shard in value]
    return {
        "name": f"{stream.info.dataset_name} {stream.config_name} {stream.split} {stream.num_shards}",
        "seeds": [str(stage.generator.bit_generator.state) for stage in stages if hasattr(stage, "generator")],
        # A URL of the Hub names a commit, which changes with any file of the repository.
        "files": [it.rpartition("/")[2] if "://" in it else it for it in shards if isinstance(it, str)],
        "sizes": [len(shard) for shard in shards if isinstance(shard, Sized) and not isinstance(shard, str)],
    }


def _loaded_digests(dataset: Any, loader: Any) -> dict[str, str]:
    """Digest the fields on which two reads agree. The others are augmented by a generator that cannot be seeded."""
    indices = _evenly_spaced(len(dataset), _ITEMS_LOADED)
    workers = {}
    if getattr(loader, "num_workers", 0):
        # A dataset may open its files at the first read, and workers must not inherit those.
        workers = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")}
        workers |= {"num_workers": 1, "timeout": DEFAULT_TIMEOUT}
    # The first batch is only there to seed the generators for the second.
    batches = [indices[:1], indices, indices]
    reader = DataLoader(dataset, batch_sampler=batches, collate_fn=_digest_and_seed, **workers)
    before = RngSnapshot.now(own := LoaderState(reader))
    try:
        _, first, second = reader
    finally:
        before.restore(own)
    return {field: digest for field, digest in first.items() if second.get(field) == digest}


def _digest_and_seed(items: Any) -> dict[str, str]:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    return _digests(items if isinstance(items, list) else [items])


def _digests(items: list[Any]) -> dict[str, str]:
    fields: defaultdict[str, _FieldDigest] = defaultdict(_FieldDigest)
    for item in items:
        _visit(item, "", fields, _MAX_DEPTH)
    return {name: field.digest() for name, field in fields.items()}


class _FieldDigest:
    """The digest of one field. Floats may differ in their last bits by machine, so it rounds their weighted sum."""

    def __init__(self) -> None:
        self._exact, self._sum, self._floats = xxh3_64(), 0.0, 0

    def add_text(self, text: str | bytes) -> None:
        self._exact.update(text.encode(errors="replace") if isinstance(text, str) else text)

    def add_numbers(self, numbers: Any) -> None:
        if numbers.dtype.kind != "f":
            self._exact.update(numbers.astype(np.int64).tobytes())
            return
        weights = np.cos(np.arange(self._floats, self._floats + len(numbers), dtype=np.float64))
        self._sum += float(np.nan_to_num(numbers.astype(np.float64), posinf=1.0, neginf=-1.0) @ weights)
        self._floats += len(numbers)

    def digest(self) -> str:
        return f"{self._exact.hexdigest()} {self._sum:.2e}"


def _visit(value: Any, field: str, fields: defaultdict[str, _FieldDigest], depth: int) -> None:
    if isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value) and os.path.exists(value)):
        fields[field].add_text(_path_identity(value))
    elif isinstance(value, str | bytes):
        fields[field].add_text(value)
    elif (numbers := _numbers(value)) is not None:
        fields[field].add_numbers(numbers)
    elif not depth:
        return
    elif isinstance(value, Mapping):
        keys = sorted(key for key in value if isinstance(key, str))
        for index in _evenly_spaced(len(keys), _ITEMS_IN_MEMORY):
            _visit(value[keys[index]], f"{field}/{keys[index]}", fields, depth - 1)
    elif isinstance(value, Sequence):
        for index in _evenly_spaced(len(value), _ITEMS_LOADED):
            _visit(value[index], f"{field}/{index if len(value) <= _RECORD_LENGTH else ''}", fields, depth - 1)
    elif public := _public_attributes(value):
        _visit(public, field, fields, depth - 1)


def _path_identity(path: Any) -> str | bytes:
    """A file's size and start, or a folder's name, because each job may copy the data to a folder of its own."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return b"%d %b" % (os.path.getsize(path), file.read(_FILE_BYTES))
    return os.fsdecode(os.path.basename(os.path.normpath(path)))


def _numbers(value: Any) -> Any:
    """Evenly spaced elements of a number, a list of numbers, an array, an image or a tensor. None for all else."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_complex() or value.is_meta:
            return None
        flat = value.detach().reshape(-1)[:: value.numel() // _MAX_ELEMENTS + 1].cpu()
        return (flat.double() if flat.is_floating_point() else flat).numpy()
    if isinstance(value, list) and len(value) > _RECORD_LENGTH:
        value = value[:: len(value) // _MAX_ELEMENTS + 1]
        if not all(isinstance(item, int | float) for item in value):
            return None
    elif not (isinstance(value, int | float) or hasattr(value, "__array_interface__")):
        return None
    array = np.asarray(value)
    return array.flat[:: array.size // _MAX_ELEMENTS + 1] if array.dtype.kind in "biuf" else None


def _public_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, GENERATOR_TYPES) or callable(value):
        return {}
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _evenly_spaced(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced positions, with the first and the last."""
    return list(range(length)) if length <= count else [at * (length - 1) // (count - 1) for at in range(count)]


def _short_digest(digests: dict[str, str]) -> str:
    return xxh3_64_hexdigest(repr(sorted(digests.items())).encode())[:8]
