"""Writes and reads checkpoints of NumPy arrays with the format's own modules, playing every rank in turn."""

import json
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import seal_of
from waypost.universal_format.layout import CatalogItem, Sharing, plan_layout, shares
from waypost.universal_format.log_records import CheckpointRecord, attempt_folder, attempt_path
from waypost.universal_format.manifest import DTYPES, Identity, Lineage, TensorEntry, ValueEntry
from waypost.universal_format.rank_files import DataFile, RankIndex, index_file
from waypost.universal_format.run_log import EpochWriter
from waypost.universal_format.storage import open_storage
from waypost.universal_format.storage.base import always_ready
from waypost.universal_format.transfer import ReadTarget, run_copies
from waypost.universal_format.writer import ManifestWriter, seal_within_limit

WEIGHT = np.arange(48, dtype=np.float32).reshape(8, 6)


def keep_all(checkpoints):
    return checkpoints


def keep_last(count):
    return lambda checkpoints: checkpoints[-count:]


def split(shape, count, axis=0):
    """One box per rank; some are empty if there are more ranks than rows."""
    return [
        [Box.whole(shape).cut(axis, shape[axis] * i // count, shape[axis] * (i + 1) // count)] for i in range(count)
    ]


def boxes_to_write(catalog, geometries, assignment):
    """One rank's share of the shared tensors."""
    for holding, task in zip(catalog, assignment.tasks, strict=True):
        entry = holding.entry
        if task is None or not isinstance(entry, TensorEntry):
            continue
        held = (Box.whole(entry.shape),) if holding.geometry is None else geometries[holding.geometry]
        for box, role in zip(held, assignment.roles[task.family], strict=True):
            for position, part in shares(entry, holding.sharing, box, task.turn, role.holders):
                if position == role.position:
                    yield entry, part


def write_attempt(
    storage,
    identity,
    step,
    tensors,
    *,
    ranks=1,
    boxes=None,
    dtypes=None,
    aliases=None,
    own=None,
    values=None,
    metrics=None,
    parent=None,
):
    """Write all but the commit. `boxes[name][rank]` lists a rank's boxes, and `own[name][rank]` is its own array."""
    boxes, dtypes, own, values = boxes or {}, dtypes or {}, own or {}, values or {}
    tensors = tensors | {name: arrays[0] for name, arrays in own.items()}

    def entry(name, array, alias_of=None):
        dtype = dtypes.get(name, array.dtype.name)
        return TensorEntry(path=tuple(name.split("/")), dtype=dtype, shape=array.shape, alias_of=alias_of)

    numbers = {name: number for number, name in enumerate(boxes)}
    catalog = [
        *(
            CatalogItem(entry(n, a), Sharing.OWN if n in own else Sharing.EQUAL, numbers.get(n))
            for n, a in tensors.items()
        ),
        *(CatalogItem(entry(n, tensors[to], to), Sharing.EQUAL, numbers.get(to)) for n, to in (aliases or {}).items()),
        *(CatalogItem(ValueEntry(path=tuple(name.split("/"))), Sharing.COMPARED, None) for name in values),
    ]
    geometries = [[tuple(held[rank]) for held in boxes.values()] for rank in range(ranks)]
    layout = plan_layout([catalog], [(0, geometry) for geometry in geometries])

    folder = attempt_folder(identity, step)
    path, indexes = attempt_path(folder), []
    for rank in range(ranks):
        shared = list(boxes_to_write(catalog, geometries[rank], layout.assignments[rank]))
        files = [_write_file(storage, path, f"data-{rank:05d}.safetensors", shared, tensors)]
        mine = {name: arrays[rank] for name, arrays in own.items()}
        entries = [entry(name, array) for name, array in mine.items()]
        if mine:
            whole = [(found, Box.whole(found.shape)) for found in entries]
            files.append(_write_file(storage, path, f"own-{rank:05d}.safetensors", whole, mine, own=True))
        index = seal_within_limit(RankIndex(rank=rank, files=files, entries=entries))
        storage.write(f"{path}/{index_file(rank)}", memoryview(index))
        indexes.append(seal_of(index))
    encoded = ManifestWriter(layout, {"tests": "1"}).encode(
        identity=identity,
        step=step,
        lineage=Lineage(parent),
        metrics=metrics or {},
        values=values,
        differing=(),
        indexes=indexes,
    )
    encoded.write(storage, path)
    return CheckpointRecord.of(folder, encoded.manifest, encoded.checksum)


def _write_file(storage, path, name, boxes, arrays, own=False):
    file = DataFile(name, boxes, own=own)
    contents = bytearray(file.header).ljust(file.nbytes)
    for (entry, box), start in zip(boxes, file.starts, strict=True):
        data = arrays[entry.name][(*box.slices(), ...)].tobytes()
        contents[start : start + len(data)] = data
    storage.write(f"{path}/{name}", memoryview(contents))
    return file.hash(memoryview(contents), always_ready)


class Job:
    """One writer of a root. By default it saves `w`, which is WEIGHT plus the step."""

    def __init__(self, root):
        self.storage = open_storage(root)
        self.writer, self.counter = EpochWriter(self.storage), 0

    def attempt(self, step, tensors=None, **options):
        self.counter += 1
        identity = Identity(self.writer.run, self.writer.epoch, self.counter)
        tensors = {"w": WEIGHT + (step or 0)} if tensors is None else tensors
        return write_attempt(self.storage, identity, step, tensors, **options)

    def save(self, step, tensors=None, *, retain=keep_all, **options):
        checkpoint = self.attempt(step, tensors, **options)
        self.writer.commit(checkpoint, retain)
        return checkpoint


def read(reader, name, box=None, rank=0):
    """A tensor or a box of it; as opaque items if NumPy lacks its dtype."""
    view = reader.view(rank)
    entry = view.entries[name]
    destination = ReadTarget(box or Box.whole(entry.shape))
    copies = reader.plan(view, [(name, destination)])
    itemsize = DTYPES[entry.dtype].itemsize
    destination.into = memoryview(bytearray(b"\xa5") * (destination.box.volume * itemsize))
    run_copies(reader.storage, copies)
    dtype = getattr(np, entry.dtype, f"V{itemsize}")
    return np.frombuffer(destination.into, dtype).reshape(destination.box.shape)


def flip_bit(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


def reseal(path, change):
    """Rewrite a record under a correct checksum, and return that. `change` edits it, or returns its new text."""
    record = json.loads(Path(path).read_bytes())
    del record["checksum"]
    text = change(record)
    body = (text if isinstance(text, str) else json.dumps(record)).encode()[1:]
    checksum = xxh3_64_hexdigest(body)
    Path(path).write_bytes(b'{"checksum":"' + checksum.encode() + b'",' + body)
    return checksum
