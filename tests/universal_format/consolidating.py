"""Writing the consolidated form, as a converter does."""

import numpy as np

from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DTYPES, Lineage, TensorEntry
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage
from waypost.universal_format.transfer import ReadTarget
from waypost.universal_format.zarr_writer import ZarrWriter, bands

RAW = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
CLOSING = {"values": {}, "step": 7, "metrics": {}, "lineage": Lineage(), "producer": {}, "generators": {}}


def write_entries(url, entries, elements_of, **closing):
    storage, writer, digests = open_storage(url), ZarrWriter(entries), {}
    for entry in entries:
        for band in bands(entry) if isinstance(entry, TensorEntry) else ():
            files, digest = writer.encode_band(entry, band, elements_of(entry, band))
            digests.setdefault(entry.name, []).append(digest)
            for path, contents in files:
                storage.write(path, contents)
    for path, contents in writer.closing_files(digests=digests, **CLOSING | closing):
        storage.write(path, memoryview(contents))
    return url


def write_zarr(url, tensors, dtypes=None, aliases=None):
    aliases = aliases or {}
    tensors = tensors | {name: tensors[owner] for name, owner in aliases.items()}
    dtypes = {name: array.dtype.name for name, array in tensors.items()} | (dtypes or {})
    entries = [
        TensorEntry(path=(name,), dtype=dtypes[name], shape=array.shape, alias_of=aliases.get(name))
        for name, array in tensors.items()
    ]
    raw = {name: array.view(RAW[array.itemsize]) for name, array in tensors.items()}
    return write_entries(url, entries, lambda entry, band: raw[entry.name][(*band.slices(), ...)].copy())


def consolidate(source, url):
    reader = reader_of(source)
    view, manifest = reader.view(), reader.manifest
    closing = {"values": view.values, "step": manifest.step, "metrics": manifest.metrics}
    closing |= {"producer": manifest.producer, "generators": reader.index_of_rank(0).generators}
    return write_entries(
        url, [*view.entries.values()], lambda entry, band: read(reader, entry.name, band)[0], **closing
    )


def reader_of(url):
    return locate(open_storage(url))[1]


def read(reader, name, box=None):
    """The raw elements, and what it took to read them."""
    entry = reader.entries[name]
    destination = ReadTarget(box or Box.whole(entry.shape))
    transfer = reader.prepare(reader.view(), [(name, destination)])
    found = np.empty(destination.box.shape, RAW[DTYPES[entry.dtype].itemsize])
    destination.into = found.reshape(-1).view(np.uint8).data
    return found, transfer(None)
