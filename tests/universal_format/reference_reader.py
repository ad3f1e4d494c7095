"""A reader that follows docs/format.md and uses none of waypost, so that the page and the code check each other."""

import base64
import json
import re
import struct
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

PAGE = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
DTYPES = {name: (int(size), label) for name, size, label in re.findall(r"^\| `(\w+)` \| (\d+) \| `(\w+)`", PAGE, re.M)}


def unseal(path, expected=None):
    data = path.read_bytes()
    assert data[:31] == b'{"checksum":"%s",' % xxh3_64_hexdigest(data[31:]).encode()
    record = json.loads(data)
    assert expected in (None, record["checksum"])
    assert record.get("version", 1) == 1 and not record.get("features")
    return record


def by_name(entries):
    return {"/".join(map(str, entry["path"])): entry for entry in entries}


class Newest:
    """The newest checkpoint of a root. Tensors come as arrays of opaque items."""

    def __init__(self, root):
        slot = max(path for path in (root / "log").iterdir() if re.fullmatch(r"\d{18}\.json", path.name))
        record = unseal(slot)
        assert record["slot"] == int(slot.stem)
        listed = record["checkpoints"][-1]
        self.folder = root / "checkpoints" / listed["folder"]
        self.manifest = unseal(self.folder / "manifest.json", listed["manifest"])

    def index(self, rank):
        return unseal(self.folder / f"index-{rank:05d}.json", self.manifest["indexes"][rank])

    def entries(self, rank=0):
        return by_name(self.manifest["entries"]) | by_name(self.index(rank).get("entries", []))

    def value(self, name, rank=0):
        return (self.manifest["values"] | self.index(rank).get("values", {}))[name]

    def tensor(self, name, rank=0):
        entries = self.entries(rank)
        name = entries[name].get("alias_of") or name
        entry = entries[name]
        shape, axes = entry["shape"], len(entry["shape"])
        tensor = np.zeros(shape, f"V{DTYPES[entry['dtype']][0]}")
        if 0 in shape:
            return tensor
        own = entry.get("tiling") is None
        for holder, *box in [(rank, *[0] * axes, *shape)] if own else self._table(entry["tiling"], axes):
            offset, extent = box[:axes], box[axes:]
            data = self._piece(holder, own, [name, offset, extent])
            where = [slice(start, start + size) for start, size in zip(offset, extent, strict=True)]
            tensor[(*where, ...)] = np.frombuffer(data, tensor.dtype).reshape(extent)
        return tensor

    def _table(self, number, axes):
        start, size, checksum = self.manifest["tilings"][number]
        table = (self.folder / "tilings.bin").read_bytes()[start : start + size]
        assert xxh3_64_hexdigest(table) == checksum
        return struct.iter_unpack(f"<{1 + 2 * axes}q", table)

    def _piece(self, rank, own, wanted):
        for file in self.index(rank)["files"]:
            contents, start = (self.folder / file["name"]).read_bytes(), file["header_bytes"]
            assert start % 64 == 0 and xxh3_64_hexdigest(contents[:start]) == file["header_checksum"]
            checksums = struct.iter_unpack("<Q", base64.b64decode(file["checksums"]))
            for *piece, nbytes, block in file["pieces"]:
                data, start = contents[start : start + nbytes], start + nbytes
                for at in range(0, nbytes, block):
                    assert (xxh3_64_intdigest(data[at : at + block]),) == next(checksums)
                if file["own"] == own and piece == wanted:
                    return data
        raise LookupError(wanted)
