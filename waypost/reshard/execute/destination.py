"""The target of a conversion. Until the result is whole, the target never looks complete and loses no old data.

The files are staged in a hidden work folder. Once all are there, the old checkpoint's files are removed and the new
ones are moved into place. An object store can only copy, so there a target with nothing to lose is written in place.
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
from waypost.reshard.execute.journal import PLAN_FILE, ConversionStage, Journal, JournalState
from waypost.reshard.execute.overwrite import check_replaceable, replaced_files
from waypost.reshard.files.folder import Folder, is_file, parent_and_name
from waypost.reshard.files.output import Output
from waypost.reshard.formats.registry import is_marker
from waypost.runtime.deadlines import in_parallel, pause
from waypost.runtime.descriptors import File
from waypost.universal_format.manifest import UNFINISHED_FILE, WORK_FOLDER
from waypost.universal_format.storage import LocalStorage, open_storage
from waypost.universal_format.storage.base import PartStorage, part_bytes

if TYPE_CHECKING:
    from waypost.universal_format.storage.s3 import S3Storage

_TEMP_FILE = r"(.*)\.[0-9a-f]{32}\.tmp"
# NFS and FUSE keep a deleted file under such a name until it is closed.
_DELETED = r"\.(nfs|fuse_hidden)[0-9a-f]+"
_UNFINISHED_TEXT = b"waypost convert has not finished here. Run the same command again.\n"
_LOCK_FILE = "lock"
_THREADS = 8
_REMOVAL_TRIES, _REMOVAL_PAUSE_SECONDS = 20, 0.05


class OutputDestination(ABC):
    """Stages, installs or discards a conversion's files at one URL. Constructing it changes nothing there."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, single_file: bool) -> None:
        self._at_url, self._options = open_storage(url, options), options
        self.url = self._at_url.url.rstrip("/") or "/"
        above = parent_and_name(self.url)
        if single_file and above is None:
            raise UsageError(f"{self.url} cannot be the name of a file")
        # Set if the target is a single file. `storage` is then the folder that holds it.
        self.file_name = above[1] if single_file and above else None
        storage = open_storage(above[0], options) if self.file_name and above else self._at_url
        if not isinstance(storage, PartStorage):
            raise UsageError(f"{self.url} is neither a local path nor on S3; convert to one of those, and copy it")
        self.storage = storage
        self.work_folder = f".{self.file_name}{WORK_FOLDER}" if self.file_name else WORK_FOLDER

    def check(self, overwrite: bool, output: Output) -> list[str]:
        """Raise unless `output` may be written here. Returns the files in the target folder that it will replace."""
        file = is_file(Folder(self._at_url))
        names = [] if file else self._existing_names()
        if file and not self.file_name:
            raise UsageError(f"{self.url} is a file, and this format is a folder")
        if self.file_name and (names or os.path.isdir(self.url)):
            raise UsageError(f"{self.url} is a folder, and this format is one file; give the file's name")
        if not (file or names):
            return []
        state = self.journal().state
        if self.is_installing(state) or (state.in_place and self._is_unfinished()) or self._is_installed(state):
            return []
        if self.file_name:
            check_replaceable(Folder(self.storage), self.file_name)
        replaced = replaced_files(self.storage, output) if names else []
        if not overwrite:
            what = "the checkpoint's own files" if names else "it"
            raise StorageError(f"{self.url} already exists; pass --overwrite to replace {what}")
        return replaced

    def journal(self) -> Journal:
        return Journal(self.storage, self.work_folder)

    def staging(self, state: JournalState) -> PartStorage:
        """The storage that the tasks write to."""
        if state.in_place:
            return self.storage
        storage = open_storage(self.storage.describe(self._staged(state)), self._options)
        assert isinstance(storage, PartStorage)
        return storage

    def locked(self) -> AbstractContextManager[None]:
        """Lock out a second conversion, if the store has locks. Otherwise the journal's owner check stops one."""
        return nullcontext()

    def prepare(self, journal: Journal, output: Output) -> None:
        """Get the target ready for the first task. A resumed conversion skips this."""
        if not self.file_name and not self._existing_names():
            self._mark_unfinished()

    def is_stale(self, state: JournalState) -> bool:
        """Whether the files that the journal describes were since completed or changed, so it cannot be resumed."""
        if state.in_place:
            return state.stage > ConversionStage.CLAIMED and not self.file_name and not self._is_unfinished()
        if state.stage == ConversionStage.CLEARED and not self._is_unfinished():
            return not self._is_installed(state)
        staging, may_be_moved = self.staging(state), self._may_be_moved(state)
        return not all(_has(staging, *f) or (may_be_moved and _has(self.storage, *f)) for f in state.stamps.items())

    def is_installing(self, state: JournalState) -> bool:
        """Whether the old checkpoint may be partly gone, which makes the staged one the only whole one."""
        return state.replaced is not None and self._is_unfinished()

    def record_staged(self, journal: Journal, paths: Collection[str], last: str) -> None:
        """Record that all `paths` are written. `last` is the file that makes the checkpoint look complete."""
        if not journal.state.in_place:
            journal.update(stage=ConversionStage.STAGED, stamps=_stamps(self.staging(journal.state), paths), last=last)

    def install(self, journal: Journal, output: Output) -> None:
        """Replace the old checkpoint with the staged files, then remove the work folder. Safe to repeat."""
        journal.check_owner()
        if not journal.state.in_place:
            if not self.file_name and journal.state.stage < ConversionStage.CLEARED:
                self._clear(journal, output)
            self._move_into_place(journal)
        self._unmark()
        self._remove_work()

    def discard(self, journal: Journal) -> None:
        """Remove what an abandoned conversion has written, and nothing else."""
        state = journal.state
        staging = self.staging(state)
        for path, token in state.tokens.items():
            with suppress(WaypostError):
                staging.abort_parts(path, token)
        ours = {self.work_folder, *state.names}
        self.storage.abort_writes("", lambda path: _top(path) in ours or path in state.stamps)
        if self._is_unfinished():
            if state.in_place:
                for name in sorted(state.names, key=lambda name: not is_marker(name)):
                    self.storage.remove(name)
            elif state.stage == ConversionStage.CLEARED:
                self._remove_files(state.stamps)
            # What remains of a checkpoint that was partly removed must not be read.
            if state.in_place or state.stage == ConversionStage.CLEARED or not self._existing_names():
                self._unmark()
        self._remove_work()

    @abstractmethod
    def remove_temp_files(self, staging: PartStorage, paths: Collection[str]) -> None:
        """Remove the unfinished copies of these files. A run that was killed may not have recorded them all."""

    @abstractmethod
    def _move(self, staged: str, path: str) -> None: ...

    @abstractmethod
    def _remove_if_empty(self, folder: str) -> None: ...

    @abstractmethod
    def _remove_work(self) -> None: ...

    def _clear(self, journal: Journal, output: Output) -> None:
        # Once some of the old files are gone the others cannot be recognised, so all are recorded first.
        if not self.is_installing(journal.state):
            journal.update(replaced=replaced_files(self.storage, output) if self._existing_names() else [])
            self._mark_unfinished()
        self._remove_files(journal.state.replaced or ())
        journal.update(stage=ConversionStage.CLEARED)

    def _move_into_place(self, journal: Journal) -> None:
        state = journal.state

        def move(path: str) -> None:
            if self.storage.exists(staged := f"{self._staged(state)}/{path}"):
                self._move(staged, path)

        markers = [path for path in state.stamps if is_marker(path) or path == state.last]
        in_parallel((partial(move, path) for path in state.stamps if path not in markers), _THREADS)
        for path in sorted(markers, key=state.last.__eq__):
            move(path)

    def _remove_files(self, paths: Collection[str]) -> None:
        for path in (path for path in paths if is_marker(_top(path))):
            self.storage.remove_file(path)
        in_parallel((partial(self.storage.remove_file, path) for path in paths if not is_marker(_top(path))), _THREADS)
        folders = {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}
        for depth in sorted({folder.count("/") for folder in folders}, reverse=True):
            in_parallel((partial(self._remove_if_empty, one) for one in folders if one.count("/") == depth), _THREADS)

    def _staged(self, state: JournalState) -> str:
        """The staging folder. Each conversion has its own, so one that was taken over cannot spoil the next."""
        return f"{self.work_folder}/new-{state.nonce[:8]}"

    def _may_be_moved(self, state: JournalState) -> bool:
        return state.stage == (ConversionStage.STAGED if self.file_name else ConversionStage.CLEARED)

    def _is_installed(self, state: JournalState) -> bool:
        """Whether all new files are in place, so that only the work folder is left to remove."""
        return self._may_be_moved(state) and all(_has(self.storage, *file) for file in state.stamps.items())

    def _existing_names(self) -> list[str]:
        names = (name for name in Folder(self._at_url).names() if not re.fullmatch(_DELETED, name))
        return [name for name in names if name not in (WORK_FOLDER, UNFINISHED_FILE, "lost+found")]

    def _is_unfinished(self) -> bool:
        return not self.file_name and UNFINISHED_FILE in Folder(self.storage).names()

    def _mark_unfinished(self) -> None:
        self.storage.write(UNFINISHED_FILE, memoryview(_UNFINISHED_TEXT))

    def _unmark(self) -> None:
        if not self.file_name:
            self.storage.remove_file(UNFINISHED_FILE)


def destination_at(url: str, options: Mapping[str, Any] | None, single_file: bool) -> OutputDestination:
    kind = _LocalDestination if isinstance(open_storage(url, options), LocalStorage) else _S3Destination
    return kind(url, options, single_file)


class _LocalDestination(OutputDestination):
    storage: LocalStorage

    def __init__(self, url: str, options: Mapping[str, Any] | None, single_file: bool) -> None:
        super().__init__(url, options, single_file)
        self._created_folder = not os.path.exists(self.storage.url)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            os.makedirs(self.storage.describe(self.work_folder), exist_ok=True)
            lock = File(self.storage.describe(f"{self.work_folder}/{_LOCK_FILE}"), os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise StorageError(f"writing {self.url} failed: {error.strerror}") from error
        has_lock = True
        try:
            with suppress(OSError):  # Some cluster file systems have no locks.
                has_lock = lock.try_lock()
            if not has_lock:
                raise StorageError(f"another conversion is writing {self.url} right now")
            yield
        finally:
            # NFS and FUSE cannot remove a folder while a file in it is open.
            lock.close()
            if has_lock:
                self._clean_up()

    def prepare(self, journal: Journal, output: Output) -> None:
        # Check now that renames work, since `install` removes the old checkpoint before its first rename.
        self.storage.write(probe := f"{self.work_folder}/probe", memoryview(b""))
        try:
            os.replace(self.storage.describe(probe), self.storage.describe(f"{probe}d"))
        except OSError as error:
            raise UnsupportedError(
                f"files cannot be renamed in {self.storage.url} ({error.strerror}), which a conversion needs; if it "
                "is a mounted bucket, give its s3:// URL, or convert to a disk and copy the result"
            ) from error
        super().prepare(journal, output)

    def remove_temp_files(self, staging: PartStorage, paths: Collection[str]) -> None:
        for folder in {posixpath.dirname(path) for path in paths}:
            for found in (posixpath.join(folder, name) for name in staging.list(folder)):
                if (temp := re.fullmatch(_TEMP_FILE, found, re.DOTALL)) and temp[1] in paths:
                    staging.remove(found)

    def _move(self, staged: str, path: str) -> None:
        self.storage.rename(staged, path)

    def _remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.storage.describe(folder))

    def _remove_work(self) -> None:
        """Remove all but the lock, which is still held. The plan goes last, so a rerun knows to finish the job."""
        for name in sorted(self._work_names(), key=PLAN_FILE.__eq__):
            if name != _LOCK_FILE:
                _remove_when_closed(partial(self.storage.remove, f"{self.work_folder}/{name}"))

    def _work_names(self) -> list[str]:
        names = os.listdir(self.storage.describe(self.work_folder))
        return [name for name in names if not re.fullmatch(_DELETED, name)]

    def _clean_up(self) -> None:
        """Remove the work folder if only the lock is left in it, and the target folder if it is new and empty."""
        with suppress(OSError):
            if self._work_names() == [_LOCK_FILE]:
                os.unlink(self.storage.describe(f"{self.work_folder}/{_LOCK_FILE}"))
                _remove_when_closed(partial(os.rmdir, self.storage.describe(self.work_folder)))
        if self._created_folder:
            self._remove_if_empty("")


class _S3Destination(OutputDestination):
    storage: "S3Storage"
    # Set after discarding another conversion, which may still be running and writing in place until it notices.
    _took_over = False

    def prepare(self, journal: Journal, output: Output) -> None:
        # A single file needs no staging, since completing its upload replaces the old one in one step.
        if self.file_name or not (self._existing_names() or self._took_over):
            journal.update(in_place=True, names=sorted({_top(path) for path in output.paths}))
        else:
            # Check that copying and deleting are allowed while the old checkpoint is still whole.
            self.storage.write(probe := f"{self.work_folder}/probe", memoryview(b"probe"))
            self.storage.copy(probe, f"{probe}d")
            self.storage.remove_file(probe)
        super().prepare(journal, output)

    def discard(self, journal: Journal) -> None:
        self._took_over = True
        super().discard(journal)

    def remove_temp_files(self, staging: PartStorage, paths: Collection[str]) -> None:
        if paths:
            staging.abort_writes("", paths.__contains__)

    def _move_into_place(self, journal: Journal) -> None:
        super()._move_into_place(journal)
        state = journal.state
        self.remove_temp_files(self.storage, {path for path, (size, _) in state.stamps.items() if size > part_bytes(0)})
        # A copy may get another ETag. The staged files stay until the new stamps are recorded, so that a rerun can
        # always recognise each file.
        journal.update(stamps=_stamps(self.storage, state.stamps))

    def _move(self, staged: str, path: str) -> None:
        self.storage.copy(staged, path)

    def _remove_if_empty(self, folder: str) -> None:
        """Some stores keep folders, and list an empty one until it is deleted by name."""
        if not self.storage.list(folder):
            self.storage.remove(folder)

    def _remove_work(self) -> None:
        self.storage.remove(self.work_folder)


def _remove_when_closed(remove: Callable[[], None]) -> None:
    """Retry `remove`, as FUSE and NFS release a closed file a moment late. If they never do, leave the file."""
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
    """Whether the file is there with this stamp, which a rename does not change."""
    try:
        return storage.stamp(path) == stamp
    except CorruptError:
        return False


def _top(path: str) -> str:
    return path.partition("/")[0]
