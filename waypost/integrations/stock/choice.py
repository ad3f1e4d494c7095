"""Decides whether a run goes on from a stock folder or from its root."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.reports import RestoreReport
from waypost.errors import CorruptError, NotFoundError
from waypost.integrations.stock.folder import StockFolder

FOLDERS = "folders"
_log = logging.getLogger("waypost")
# The end of an archive of torch's has the checksums of all that is in it.
_DIGESTED_BYTES = 1 << 16


class Found(NamedTuple):
    """A stock folder, which may not be whole."""

    path: str
    # None if the folder does not tell.
    step: int | None
    # Tells it from other folders, wherever it is moved to.
    digest: str
    modified: float

    @classmethod
    def at(cls, path: Path, step: int | None, *telling: str) -> "Found":
        """`telling` names files that differ between any two saves. The first is among the last to be written."""
        digest, times = xxh3_64(os.fsencode(path.name)), []
        for name in telling:
            with suppress(OSError), open(path / name, "rb") as file:
                times.append((stat := (path / name).stat()).st_mtime)
                file.seek(max(stat.st_size - _DIGESTED_BYTES, 0))
                digest.update(file.read())
        return cls(str(path.absolute()), step, digest.hexdigest(), times[0] if times else 0.0)


class FolderHistory:
    """What a run knows of stock folders. It is saved as the item `FOLDERS` of the state's `key`.

    A higher step alone does not make a folder the newer: the run may have begun anew beside it, or been rolled back.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        # The digests of the folders that were there at any start of the run, and of the one that it last went on from.
        self._seen: set[str] = set()
        self._origin: str | None = None
        self._origin_path: str | None = None
        # The step and path of the best checkpoint, if that is a stock folder.
        self.best: tuple[int, str] | None = None
        # Whether a newer folder may be this run's own, or lacks a part of its state. The root is then the better.
        self.prefers_root = False

    def state_dict(self) -> dict[str, Any]:
        origin = {"origin": self._origin, "origin_path": self._origin_path}
        return {"seen": tuple(sorted(self._seen)), **origin, "best": self.best, "prefers_root": self.prefers_root}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._seen |= set(state["seen"])
            self._origin, self._origin_path, self.best = state["origin"], state["origin_path"], state["best"]
            self.prefers_root |= state["prefers_root"]

    def note(self, folders: Iterable[Found]) -> None:
        """No later start of this run takes these for new."""
        self._seen |= {found.digest for found in folders}

    def look(self, checkpointer: Checkpointer, find: Callable[[], Iterable[Found]]) -> list[Found]:
        """Collective. Note the folders that rank 0 finds, and return them newest first."""
        listed = engine_of(checkpointer).decide_on_rank_zero(
            "looking for the framework's checkpoints", lambda: [*find()]
        )
        folders = [Found(*found) for found in listed]
        self.note(folders)
        return sorted(folders, key=lambda it: (it.step or 0, it.modified, len(it.path), it.path), reverse=True)

    def went_on_from(self, found: Found) -> None:
        self._seen.add(found.digest)
        self._origin, self._origin_path = found.digest, found.path

    def has_gone_on(self, checkpointer: Checkpointer, path: Path) -> bool:
        """Collective. Whether the root's run went on from a folder at or in `path`, which may be deleted by now."""
        origin = self._in_root(checkpointer).get("origin_path")
        return origin is not None and Path(origin).is_relative_to(path.absolute())

    def newer(
        self, checkpointer: Checkpointer, folders: list[Found], check: Callable[[StockFolder], None], advice: str
    ) -> Found | None:
        """Collective. The newest whole one of `folders`, unless the root's run is as far or has passed it over."""
        if not folders:
            return None
        if (newest := engine_of(checkpointer).peek(self._key, FOLDERS)) is None:
            return _first_whole(checkpointer, folders, check, advice)
        manifest, saved = newest
        if saved is not None:
            folders = [found for found in folders if found.digest not in saved["seen"]]
        else:
            folders = [it for it in folders if it.modified > datetime.fromisoformat(manifest.created).timestamp()]
        if not (folders := [found for found in folders if (found.step or 0) > (manifest.step or 0)]):
            return None
        if not (self.prefers_root or (saved and saved["prefers_root"])):
            with suppress(_NoneWholeError):
                return _first_whole(checkpointer, folders, check, "")
        elif engine_of(checkpointer).rank == 0:
            _log.warning("%s has a later step than the root; name it to go on from it", folders[0].path)
        return None

    def asked_for(
        self, checkpointer: Checkpointer, folders: list[Found], check: Callable[[StockFolder], None], advice: str
    ) -> Found | None:
        """Collective. The newest whole one of `folders`, unless the root's run has already gone on from it.

        Scripts name their last stock folder at every start, and would otherwise lose all work since at each restart.
        """
        engine, origin = engine_of(checkpointer), self._in_root(checkpointer).get("origin")
        at = next((at for at, found in enumerate(folders) if found.digest == origin), None)
        if at is None:
            return _first_whole(checkpointer, folders, check, advice)
        with suppress(_NoneWholeError):
            return _first_whole(checkpointer, folders[:at], check, "")
        if engine.rank == 0:
            instead = "To go on from that folder once more, name another root"
            _log.warning("%s has already gone on from %s, and is resumed. %s", engine.url, folders[at].path, instead)
        return None

    def _in_root(self, checkpointer: Checkpointer) -> dict[str, Any]:
        with suppress(NotFoundError, CorruptError):
            if (newest := engine_of(checkpointer).peek(self._key, FOLDERS)) and newest[1]:
                return dict(newest[1])
        return {}


def announce(checkpointer: Checkpointer, report: RestoreReport) -> RestoreReport:
    """Print the line that a restore prints, and let `stats` and a launcher know where the run goes on."""
    engine = engine_of(checkpointer)
    engine.note_loaded(report)
    if engine.rank == 0:
        lines = [f"going on from step {report.step} in {report.url}; later saves go to {engine.url}", *report.notes]
        _log.warning("%s", "\n  ".join(lines))
    return report


class _NoneWholeError(NotFoundError):
    pass


def _first_whole(
    checkpointer: Checkpointer, folders: list[Found], check: Callable[[StockFolder], None], advice: str
) -> Found:
    engine, faults = engine_of(checkpointer), []
    for found in folders:
        try:
            engine.check_on_every_rank("checking a folder", partial(_check, check, found.path))
        except CorruptError as error:
            faults.append(str(error))
            if engine.rank == 0:
                _log.warning("passing over %s: %s", found.path, error)
        else:
            return found
    raise _NoneWholeError(f"there is no whole checkpoint to go on from: {'; '.join(faults[:3])}. {advice}")


def _check(check: Callable[[StockFolder], None], path: str) -> None:
    if not Path(path).is_dir():
        raise NotFoundError(f"{path} is not on every node; copy it there, or put it where all ranks reach it")
    check(StockFolder(path))
