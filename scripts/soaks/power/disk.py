"""What a disk may hold after losing power, by the least that POSIX promises.

A sync of a file keeps its contents, and not its name. A sync of a folder keeps its names, and not its own name or any
contents. Of all else, each change to a folder is kept or lost on its own, and a file may be cut short or have holes.
"""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from scripts.soaks.saving.journal import Event

_SECTOR_BYTES = 512

# Each path's contents, or None for a folder, which comes before what is in it.
Image = tuple[tuple[str, bytes | None], ...]


@dataclass(eq=False)
class _File:
    now: bytes = b""
    synced: bytes = b""


@dataclass(eq=False)
class _Folder:
    now: dict[str, "_File | _Folder"] = field(default_factory=dict)
    synced: dict[str, "_File | _Folder"] = field(default_factory=dict)
    # One for each call since the sync, so that a rename is atomic. None removes a name.
    changes: list[dict[str, "_File | _Folder | None"]] = field(default_factory=list)


class Disk:
    def __init__(self) -> None:
        self._top = _Folder()
        # The files and folders that have a name, by inode. The inode of a deleted one may be used again.
        self._inodes: dict[int, _File | _Folder] = {}
        self._contents: dict[str, bytes] = {}

    def follow(self, call: Event) -> None:
        self._contents |= {digest: base64.b64decode(text) for digest, text in call["contents"].items()}
        seen = {int(inode): node for inode, node in call["nodes"].items()}
        known = self._inodes | {call["top"]: self._top}
        self._inodes = {i: known.get(i) or (_File() if isinstance(n, str) else _Folder()) for i, n in seen.items()}
        for inode, node in self._inodes.items():
            if isinstance(node, _File):
                node.now = self._contents[seen[inode]]
                continue
            now = {name: self._inodes[number] for name, number in seen[inode].items()}
            if change := {name: now.get(name) for name in now | node.now if now.get(name) is not node.now.get(name)}:
                node.changes.append(change)
            node.now = now
        match self._inodes.get(call["synced"]):
            case _File() as file:
                file.synced = file.now
            case _Folder() as folder:
                folder.synced, folder.changes = folder.now, []

    def after_power_loss(self, kept: float, random: Random) -> Image:
        """Each thing that is not synced survives with the chance `kept`."""
        image: list[tuple[str, bytes | None]] = []

        def visit(folder: _Folder, prefix: str) -> None:
            names: dict[str, _File | _Folder | None] = dict(folder.synced)
            for change in folder.changes:
                names |= change if random.random() < kept else {}
            for name, node in sorted(names.items()):
                if isinstance(node, _Folder):
                    image.append((prefix + name, None))
                    visit(node, f"{prefix}{name}/")
                elif node is not None:
                    image.append((prefix + name, _torn(node, kept, random)))

        visit(self._top, "")
        return tuple(image)


def lay_out(image: Image, folder: Path) -> None:
    for path, contents in image:
        if contents is None:
            (folder / path).mkdir(0o700)
        else:
            (folder / path).write_bytes(contents)


def _torn(file: _File, kept: float, random: Random) -> bytes:
    if file.now == file.synced or not kept:
        return file.synced
    if random.random() < kept:
        return file.now
    size = random.choice([len(file.synced), len(file.now), random.randint(0, len(file.now))])
    old, new = (contents.ljust(size, b"\0") for contents in (file.synced, file.now))
    sectors = (
        (new if random.random() < kept else old)[at : at + _SECTOR_BYTES] for at in range(0, size, _SECTOR_BYTES)
    )
    return b"".join(sectors)[:size]
