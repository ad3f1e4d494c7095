"""Where a conversion is written, so that until it is whole nothing there looks complete and nothing is lost.

The files are staged in a hidden folder. Once all are there, the old checkpoint's files are removed and the new ones
are moved into place. An object store has to copy them, so there a target with nothing to lose is written in place.
"""

import errno
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from waypost.errors import CorruptError, StorageError, UnsupportedError, UsageError, WaypostError
from waypost.reshard.execute.journal import PLAN_FILE, Begun, Journal, Stage
from waypost.reshard.execute.overwrite import check_replaceable, replaced_files
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.locations import is_file, parent_and_name
from waypost.reshard.files.output import Output
from waypost.reshard.formats.registry import is_marker
from waypost.runtime.deadlines import in_parallel, pause
from waypost.runtime.descriptors import File
from waypost.universal_format.manifest import UNFINISHED_FILE, WORK_FOLDER
from waypost.universal_format.storage import LocalStorage, open_storage
from waypost.universal_format.storage.base import PartStorage
from waypost.universal_format.storage.s3_upload import part_bytes

if TYPE_CHECKING:
    from waypost.universal_format.storage.s3 import S3Storage

_DRAFT = r"(.*)\.[0-9a-f]{32}\.tmp"
# NFS and FUSE keep a deleted file under such a name until it is closed.
_DELETED = r"\.(nfs|fuse_hidden)[0-9a-f]+"
_UNFINISHED_TEXT = b"waypost convert has not finished here. Run the same command again.\n"
_LOCK_FILE = "lock"
_THREADS = 8
_REMOVAL_TRIES, _REMOVAL_PAUSE_SECONDS = 20, 0.05


class Destination(ABC):
    """Making one changes nothing."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, single_file: bool) -> None:
        self._itself, self._options = open_storage(url, options), options
        self.url = self._itself.url.rstrip("/") or "/"
        above = parent_and_name(self.url)
        if single_file and above is None:
            raise UsageError(f"{self.url} cannot be the name of a file")
        # Of a target that is one file; the home is then the folder that it is in.
        self.name = above[1] if single_file and above else None
        home = open_storage(above[0], options) if self.name and above else self._itself
        if not isinstance(home, PartStorage):
            raise UsageError(f"{self.url} is neither a local path nor on S3; convert to one of those, and copy it")
        self.home = home
        self.work = f".{self.name}{WORK_FOLDER}" if self.name else WORK_FOLDER

    def check(self, overwrite: bool, output: Output) -> list[str]:
        """Raise unless `output` may be written here. Returns the files of a folder that it will replace."""
        file = is_file(Folder(self._itself))
        names = [] if file else self._present()
        if file and not self.name:
            raise UsageError(f"{self.url} is a file, and this format is a folder")
        if self.name and (names or os.path.isdir(self.url)):
            raise UsageError(f"{self.url} is a folder, and this format is one file; give the file's name")
        if not (file or names):
            return []
        if (begun := self.journal().begun) and (self._has_changed_folder(begun) or self._is_installed(begun)):
            return []
        if self.name:
            check_replaceable(Folder(self.home), self.name)
        replaced = replaced_files(self.home, output) if names else []
        if not overwrite:
            what = "the checkpoint's own files" if names else "it"
            raise StorageError(f"{self.url} already exists; pass --overwrite to replace {what}")
        return replaced

    def journal(self) -> Journal:
        return Journal(self.home, self.work)

    def staging(self, begun: Begun) -> PartStorage:
        """Where the tasks write."""
        if begun.in_place:
            return self.home
        storage = open_storage(self.home.describe(self._staged(begun)), self._options)
        assert isinstance(storage, PartStorage)
        return storage

    def locked(self) -> AbstractContextManager[None]:
        """Keeps a second conversion out, where the store can. Elsewhere the journal stops one of the two."""
        return nullcontext()

    def prepare(self, journal: Journal, output: Output) -> None:
        """Before the first task of a conversion that does not carry on from another."""
        if not self.name and not self._present():
            self._mark_unfinished()

    def is_void(self, begun: Begun) -> bool:
        """Whether what a journal tells of has since been finished or changed, so that nothing can be carried on."""
        if begun.in_place:
            return begun.stage > Stage.CLAIMED and not self.name and not self._is_unfinished()
        if begun.stage == Stage.CLEARED and not self._is_unfinished():
            return not self._is_installed(begun)
        staging, may_be_moved = self.staging(begun), self._may_be_moved(begun)
        return not all(_has(staging, *f) or (may_be_moved and _has(self.home, *f)) for f in begun.stamps.items())

    def is_installing(self, begun: Begun) -> bool:
        """Whether the old checkpoint may be partly gone, which makes the staged one the only whole one."""
        return begun.replaced is not None and self._is_unfinished()

    def seal(self, journal: Journal, paths: Collection[str], last: str) -> None:
        """Once every one of `paths` is written. `last` is the one that readers go by."""
        assert journal.begun
        if not journal.begun.in_place:
            journal.update(stage=Stage.STAGED, stamps=_stamps(self.staging(journal.begun), paths), last=last)

    def install(self, journal: Journal, output: Output) -> None:
        assert journal.begun
        journal.check_is_ours()
        if not journal.begun.in_place:
            if not self.name and journal.begun.stage < Stage.CLEARED:
                self._clear(journal, output)
            self._move_into_place(journal)
        self._unmark()
        self._remove_work()

    def discard(self, journal: Journal) -> None:
        """Remove what a conversion that will not be carried on has written, and nothing else."""
        begun = journal.begun
        assert begun
        staging = self.staging(begun)
        for path, token in begun.tokens.items():
            with suppress(WaypostError):
                staging.abort_parts(path, token)
        ours = {self.work, *begun.names}
        self.home.abort_writes("", lambda path: _top(path) in ours or path in begun.stamps)
        if self._is_unfinished():
            if begun.in_place:
                for name in sorted(begun.names, key=lambda name: not is_marker(name)):
                    self.home.remove(name)
            elif begun.stage == Stage.CLEARED:
                self._remove_files(begun.stamps)
            # What remains of a checkpoint that was partly removed must not be read.
            if begun.in_place or begun.stage == Stage.CLEARED or not self._present():
                self._unmark()
        self._remove_work()

    @abstractmethod
    def drop_drafts(self, staging: PartStorage, paths: Collection[str]) -> None:
        """Remove the unfinished copies of these files. A run that was killed may not have recorded them all."""

    @abstractmethod
    def _move(self, staged: str, path: str) -> None: ...

    @abstractmethod
    def _remove_if_empty(self, folder: str) -> None: ...

    @abstractmethod
    def _remove_work(self) -> None: ...

    def _clear(self, journal: Journal, output: Output) -> None:
        assert journal.begun
        # Once some of the old files are gone the others cannot be recognised, so all are recorded first.
        if not self.is_installing(journal.begun):
            journal.update(replaced=replaced_files(self.home, output) if self._present() else [])
            self._mark_unfinished()
        self._remove_files(journal.begun.replaced or ())
        journal.update(stage=Stage.CLEARED)

    def _move_into_place(self, journal: Journal) -> None:
        begun = journal.begun
        assert begun

        def move(path: str) -> None:
            if self.home.exists(staged := f"{self._staged(begun)}/{path}"):
                self._move(staged, path)

        markers = [path for path in begun.stamps if is_marker(path) or path == begun.last]
        in_parallel((partial(move, path) for path in begun.stamps if path not in markers), _THREADS)
        for path in sorted(markers, key=begun.last.__eq__):
            move(path)

    def _remove_files(self, paths: Collection[str]) -> None:
        for path in (path for path in paths if is_marker(_top(path))):
            self.home.remove_file(path)
        in_parallel((partial(self.home.remove_file, path) for path in paths if not is_marker(_top(path))), _THREADS)
        folders = {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}
        for depth in sorted({folder.count("/") for folder in folders}, reverse=True):
            in_parallel((partial(self._remove_if_empty, one) for one in folders if one.count("/") == depth), _THREADS)

    def _staged(self, begun: Begun) -> str:
        """Each conversion has its own, so one that was taken over cannot write into the files of the next."""
        return f"{self.work}/new-{begun.nonce[:8]}"

    def _has_changed_folder(self, begun: Begun) -> bool:
        return self.is_installing(begun) or (begun.in_place and self._is_unfinished())

    def _may_be_moved(self, begun: Begun) -> bool:
        return begun.stage == (Stage.STAGED if self.name else Stage.CLEARED)

    def _is_installed(self, begun: Begun) -> bool:
        """Whether a conversion got as far as having only its own records to remove."""
        return self._may_be_moved(begun) and all(_has(self.home, *file) for file in begun.stamps.items())

    def _present(self) -> list[str]:
        names = (name for name in Folder(self._itself).names() if not re.fullmatch(_DELETED, name))
        return [name for name in names if name not in (WORK_FOLDER, UNFINISHED_FILE, "lost+found")]

    def _is_unfinished(self) -> bool:
        return not self.name and UNFINISHED_FILE in Folder(self.home).names()

    def _mark_unfinished(self) -> None:
        self.home.write(UNFINISHED_FILE, memoryview(_UNFINISHED_TEXT))

    def _unmark(self) -> None:
        if not self.name:
            self.home.remove_file(UNFINISHED_FILE)


def destination_at(url: str, options: Mapping[str, Any] | None, single_file: bool) -> Destination:
    kind = _OnDisk if isinstance(open_storage(url, options), LocalStorage) else _InStore
    return kind(url, options, single_file)


class _OnDisk(Destination):
    home: LocalStorage

    def __init__(self, url: str, options: Mapping[str, Any] | None, single_file: bool) -> None:
        super().__init__(url, options, single_file)
        self._made_home = not os.path.exists(self.home.url)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            os.makedirs(self.home.describe(self.work), exist_ok=True)
            lock = File(self.home.describe(f"{self.work}/{_LOCK_FILE}"), os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise StorageError(f"writing {self.url} failed: {error.strerror}") from error
        is_ours = True
        try:
            with suppress(OSError):  # Some cluster file systems have no locks.
                is_ours = lock.try_lock()
            if not is_ours:
                raise StorageError(f"another conversion is writing {self.url} right now")
            yield
        finally:
            # NFS and FUSE cannot remove a folder while a file in it is open.
            lock.close()
            if is_ours:
                self._tidy()

    def prepare(self, journal: Journal, output: Output) -> None:
        # Finding this out at the end would be too late, since the old checkpoint is removed before the first rename.
        self.home.write(probe := f"{self.work}/probe", memoryview(b""))
        try:
            os.replace(self.home.describe(probe), self.home.describe(f"{probe}d"))
        except OSError as error:
            raise UnsupportedError(
                f"files cannot be renamed in {self.home.url} ({error.strerror}), which a conversion needs; if it is a "
                "mounted bucket, give its s3:// URL, or convert to a disk and copy the result"
            ) from error
        super().prepare(journal, output)

    def drop_drafts(self, staging: PartStorage, paths: Collection[str]) -> None:
        for folder in {posixpath.dirname(path) for path in paths}:
            for found in (posixpath.join(folder, name) for name in staging.list(folder)):
                if (draft := re.fullmatch(_DRAFT, found, re.DOTALL)) and draft[1] in paths:
                    staging.remove(found)

    def _move(self, staged: str, path: str) -> None:
        self.home.rename(staged, path)

    def _remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.home.describe(folder))

    def _remove_work(self) -> None:
        """All but the lock, which is still held. The plan goes last, so that a rerun knows to finish this."""
        for name in sorted(self._work_names(), key=PLAN_FILE.__eq__):
            if name != _LOCK_FILE:
                _remove_when_closed(partial(self.home.remove, f"{self.work}/{name}"))

    def _work_names(self) -> list[str]:
        return [name for name in os.listdir(self.home.describe(self.work)) if not re.fullmatch(_DELETED, name)]

    def _tidy(self) -> None:
        """A conversion that has finished, or was refused or given up, leaves no folder of its own."""
        with suppress(OSError):
            if self._work_names() == [_LOCK_FILE]:
                os.unlink(self.home.describe(f"{self.work}/{_LOCK_FILE}"))
                _remove_when_closed(partial(os.rmdir, self.home.describe(self.work)))
        if self._made_home:
            self._remove_if_empty("")


class _InStore(Destination):
    home: "S3Storage"
    # A conversion that this one has discarded may still be running, and may write in place before it notices.
    _took_over = False

    def prepare(self, journal: Journal, output: Output) -> None:
        # A single file needs no staging, since completing its upload replaces the old one in one step.
        if self.name or not (self._present() or self._took_over):
            journal.update(in_place=True, names=sorted({_top(path) for path in output.paths}))
        else:
            # If the store or the credentials allow no copy or no deletion, that must show while the old one is whole.
            self.home.write(probe := f"{self.work}/probe", memoryview(b"probe"))
            self.home.copy(probe, f"{probe}d")
            self.home.remove_file(probe)
        super().prepare(journal, output)

    def discard(self, journal: Journal) -> None:
        self._took_over = True
        super().discard(journal)

    def drop_drafts(self, staging: PartStorage, paths: Collection[str]) -> None:
        if paths:
            staging.abort_writes("", paths.__contains__)

    def _move_into_place(self, journal: Journal) -> None:
        super()._move_into_place(journal)
        begun = journal.begun
        assert begun
        self.drop_drafts(self.home, {path for path, (size, _) in begun.stamps.items() if size > part_bytes(0)})
        # A copy may have another ETag. The originals stay until these are recorded, so each file is always known.
        journal.update(stamps=_stamps(self.home, begun.stamps))

    def _move(self, staged: str, path: str) -> None:
        self.home.copy(staged, path)

    def _remove_if_empty(self, folder: str) -> None:
        """Some stores keep folders, and list an empty one until it is deleted by name."""
        if not self.home.list(folder):
            self.home.remove(folder)

    def _remove_work(self) -> None:
        self.home.remove(self.work)


def _remove_when_closed(remove: Callable[[], None]) -> None:
    """FUSE and NFS let go of a closed file a moment later. What they still hold after that is left, and is ignored."""
    for _ in range(_REMOVAL_TRIES):
        try:
            return remove()
        except (OSError, StorageError) as error:
            if getattr(error.__cause__ or error, "errno", None) not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
                raise
        pause(_REMOVAL_PAUSE_SECONDS, always=True)


def _stamps(storage: PartStorage, paths: Collection[str]) -> dict[str, tuple[int, str]]:
    return dict(zip(paths, in_parallel((partial(storage.stamp, path) for path in paths), _THREADS), strict=True))


def _has(storage: PartStorage, path: str, stamp: tuple[int, str]) -> bool:
    """A file keeps its stamp when it is renamed."""
    try:
        return storage.stamp(path) == stamp
    except CorruptError:
        return False


def _top(path: str) -> str:
    return path.partition("/")[0]
