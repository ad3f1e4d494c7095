"""A node store: where one node keeps the parts of one root's checkpoints, in a folder that only this user can enter.

    <base>/waypost-<uid>/<digest of the root>-<digest of the node>/<a folder per part>

A part's record is written last and removed first, so a folder that has one is whole. A file lock, which ends with its
process, tells whether a folder is in use; process ids would not, between containers. A folder whose process has ended
is an "orphan".
"""

import os
import re
import shutil
import stat
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from glob import escape, glob
from typing import TypeVar

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from waypost.checkpoint.levels.parts import PARITY_FILE, PART_FILE, Extent, ParityRecord, Part, PartLabel, StoredPart
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.errors import StorageError, WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.runtime.descriptors import File
from waypost.universal_format.checksums import MAX_RECORD_BYTES, seal, unseal
from waypost.universal_format.manifest import Identity
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.local import LocalStorage

S = TypeVar("S", bound=Struct)

_LOCK_FILE, _SEEN_COMMIT_FILE, _MOUNT_FILE = "lock", "witness.json", "anchor.json"


class _SeenCommit(Struct, frozen=True):
    """The newest commit that a folder's process saw. A root that is older than this has been replaced."""

    committed: Identity


class _RootMount(Struct, frozen=True):
    """The mount that the root was on when the folder was written, or "" for a root that is not local."""

    mount: str


class FolderLock:
    """The exclusive use of one folder of a node store, until `release` or `remove` is called or the process ends."""

    def __init__(self, node_store: "NodeStore", folder: str, lock: File) -> None:
        self.node_store, self.folder, self.path = node_store, folder, os.path.join(node_store.path, folder)
        # For files that must survive a loss of power. `node_store.storage` would not sync a recreated folder.
        self.storage = LocalStorage(self.path)
        # Unlocks the folder and leaves its files for the next process.
        self.release = weakref.finalize(self, lock.close)
        self.release.atexit = False
        self._seen_commit: Identity | None = None
        self._has_mount_file = False
        _locks.add(self)

    def put(self, file: str, contents: bytes | memoryview) -> Extent:
        """Write a file that need only outlive the process."""
        path = os.path.join(self.path, file)
        try:
            with open(f"{path}.tmp", "wb", opener=_private_opener) as draft:
                draft.write(contents)
            os.replace(f"{path}.tmp", path)
        except OSError as error:
            raise StorageError(f"writing {len(contents)} bytes to {path} failed: {error.strerror}") from None
        return Extent(file, 0, len(contents))

    def link(self, file: str, source: str) -> bool:
        """Give the folder a file that another one has, at no cost in space. False if the file system cannot."""
        try:
            os.link(source, os.path.join(self.path, file), follow_symlinks=False)
        except OSError:
            return False
        return True

    def record(self, record: Part | ParityRecord) -> None:
        """Write the record that makes the folder's part or parity count as whole."""
        if isinstance(record, Part) and not self._has_mount_file:
            root = record.label.root
            self.put(_MOUNT_FILE, seal(_RootMount("" if "://" in root else mount_id_of(root))))
            self._has_mount_file = True
        self.put(PART_FILE if isinstance(record, Part) else PARITY_FILE, seal(record))

    def record_seen_commit(self, committed: Identity) -> None:
        if committed != self._seen_commit and self.release.alive:
            self.put(_SEEN_COMMIT_FILE, seal(_SeenCommit(committed)))
            self._seen_commit = committed

    def empty(self, spare: Sequence[str] = ()) -> None:
        """Delete the part's record, and then all files but those in `spare`. Call this before overwriting any."""
        spare = [*spare, *[_SEEN_COMMIT_FILE] * bool(self._seen_commit), *[_MOUNT_FILE] * self._has_mount_file]
        with suppress(FileNotFoundError):
            for file in [PART_FILE, *os.listdir(self.path)]:
                if file not in (_LOCK_FILE, *spare):
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(self.path, file))

    def move_to(self, node_store: "NodeStore") -> None:
        """Move the folder's files to another node store. If that raises OSError, they stay where they are."""
        copy = node_store.new_folder()
        try:
            for file in sorted(os.listdir(self.path), key=lambda name: name == PART_FILE):
                with blocking_call(f"copying {self.path}/{file}"):
                    shutil.copy2(os.path.join(self.path, file), copy.path)
        except BaseException:
            copy.remove()
            raise
        copy.release()
        self.remove()

    def remove(self) -> None:
        """Delete the folder, and the node store's own if it is then empty."""
        if self.release.alive:
            self._seen_commit, self._has_mount_file = None, False
            with suppress(OSError):
                self.empty()
                # Last, because from then on another process can lock the folder and fill it.
                os.unlink(os.path.join(self.path, _LOCK_FILE))
                os.rmdir(self.path)
            self.release()
            for folder in (self.node_store.path, os.path.dirname(self.node_store.path)):
                with suppress(OSError):
                    os.rmdir(folder)


_locks = weakref.WeakSet[FolderLock]()


class NodeStore:
    """The folders that one node keeps for one root, on one `level`: in memory or on disk."""

    def __init__(self, level: str, path: str) -> None:
        self.level, self.path = level, path
        self.base = os.path.dirname(os.path.dirname(path))
        self.storage = LocalStorage(path)
        # The checkpoints of which `adopt` found orphans, and the folders that it locked.
        self.inherited: set[Identity] = set()
        self._adopted: dict[str, FolderLock] = {}

    @classmethod
    def of(cls, level: str, base: str, root: Storage, node: str | None) -> "NodeStore":
        """With no `node`, the path is the same even after the host is renamed, as a restarted container is."""
        return cls(level, os.path.join(_user_folder(base), f"{root_digest(root)}-{_digest(node) if node else 'host'}"))

    def new_folder(self) -> FolderLock:
        """Make and lock a new folder. Raises OSError."""
        for tries_left in range(8, -1, -1):
            folder = uuid.uuid4().hex
            try:
                os.makedirs(self.base, exist_ok=True)
                for path in (os.path.dirname(self.path), self.path, os.path.join(self.path, folder)):
                    with suppress(FileExistsError):
                        os.mkdir(path, 0o700)
                    _check_private(path)
                if locked := self._lock(folder):
                    return locked
            except FileNotFoundError:  # another process has just removed the empty node store
                if not tries_left:
                    raise
        raise OSError(0, f"other processes keep removing {self.path}")

    def orphans(
        self, wanted: Callable[[Part | None], bool], is_preferred: Callable[[str], bool] = bool
    ) -> Iterator[tuple[FolderLock, Part | None]]:
        """Lock and yield each orphan whose part (None if incomplete) is `wanted`, with `is_preferred` paths first."""
        for folder in sorted(self.folders(), key=lambda name: not is_preferred(os.path.join(self.path, name))):
            try:
                if not wanted(self.part_in(folder)):
                    continue
                locked = self._adopted.pop(folder, None) or self._lock(folder)
            except OSError:
                continue
            if locked is not None and wanted(part := self.part_in(folder)):
                yield locked, part
            elif locked is not None:
                locked.release()

    def take(self, folder: str, label: PartLabel | None) -> FolderLock | None:
        """Lock `folder`, if it is an orphan and still holds the part with this label."""
        locked = self._lock(folder)
        if locked is not None and (part.label if (part := self.part_in(folder)) else None) != label:
            locked.release()
            return None
        return locked

    def adopt(self, identities: Collection[Identity]) -> None:
        """Lock these checkpoints' orphans until `release_adopted`, so that other processes leave them alone."""
        self.inherited |= {held.part.label.identity for held in self.held() if not held.alive}
        for locked, _ in self.orphans(lambda part: part is not None and part.label.identity in identities):
            self._adopted[locked.folder] = locked

    def release_adopted(self) -> None:
        adopted, self._adopted = self._adopted, {}
        for locked in adopted.values():
            locked.release()

    def seen_commits(self) -> list[tuple[Identity, Identity]]:
        """Each part's identity, with the newest commit that its process saw."""
        found = ((self.part_in(name), self._read(name, _SEEN_COMMIT_FILE, _SeenCommit)) for name in self.folders())
        return [(part.label.identity, seen.committed) for part, seen in found if part and seen]

    def held(self, number: int = 0) -> list[StoredPart]:
        """The whole parts here. `number` is this store's index among its node's stores."""
        found = []
        for folder in self.folders():
            if (part := self.part_in(folder)) is not None:
                parity = self._read(folder, PARITY_FILE, ParityRecord)
                shards = parity.shards if parity and parity.identity == part.label.identity else []
                alive = folder not in self._adopted and self.is_in_use(folder)
                found.append(StoredPart(number, self.level, folder, part, shards, alive))
        return found

    def folders(self) -> list[str]:
        try:
            _check_private(os.path.dirname(self.path))
            _check_private(self.path)
            with os.scandir(self.path) as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            return sorted(name for name in names if re.fullmatch("[0-9a-f]{32}", name))
        except OSError:
            return []

    def part_in(self, folder: str) -> Part | None:
        return self._read(folder, PART_FILE, Part)

    def is_in_use(self, folder: str) -> bool:
        with suppress(OSError), File(os.path.join(self.path, folder, _LOCK_FILE), os.O_RDONLY) as lock:
            return not lock.try_lock(shared=True)
        return False

    def root_mount_in(self, folder: str) -> str:
        """The root's mount, as the process that wrote `folder` saw it."""
        found = self._read(folder, _MOUNT_FILE, _RootMount)
        return found.mount if found else ""

    def nbytes_of(self, folder: str) -> int:
        """A file that several folders link to counts for its share in each."""
        try:
            files = [entry.stat() for entry in os.scandir(os.path.join(self.path, folder))]
        except OSError:
            return 0
        return sum(file.st_size // max(file.st_nlink, 1) for file in files)

    def folder_with(self, file: str) -> str | None:
        """A folder whose whole part has this shared file."""
        found = (folder for folder in self.folders() if os.path.exists(os.path.join(self.path, folder, file)))
        return next((folder for folder in found if self.part_in(folder) is not None), None)

    def _read(self, folder: str, file: str, kind: type[S]) -> S | None:
        """None if the record is missing or damaged. Either is just a lost copy, as only the root must be durable."""
        try:
            return unseal(self.storage.read(f"{folder}/{file}", MAX_RECORD_BYTES), kind, file)
        except TimeoutError:
            raise
        except WaypostError:
            return None

    def _lock(self, folder: str) -> FolderLock | None:
        path = os.path.join(self.path, folder, _LOCK_FILE)
        lock = File(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            # The file that was opened is gone if its last holder has just removed the folder.
            if lock.try_lock() and os.path.samestat(os.stat(path), os.fstat(lock.fileno())):
                return FolderLock(self, folder, lock)
        except FileNotFoundError:
            pass
        except OSError:
            lock.close()
            raise
        lock.close()
        return None


def mount_id_of(root: str) -> str:
    """Identifies the mount that a local root is on. Containers can share /dev/shm, but not what a path means."""
    path = os.path.realpath(root)
    while not os.path.ismount(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    with suppress(OSError):
        status = os.stat(path)
        return f"{status.st_dev}:{status.st_ino}"
    return ""


def bases(staging_dir: str, local_dir: str | None) -> list[tuple[str, str]]:
    """The level and base folder of each of a node's stores: for staging, for when that is full, and the disk."""
    return [(MEMORY, staging_dir), (DISK, tempfile.gettempdir()), *([(DISK, local_dir)] if local_dir else [])]


def node_stores_here(staging_dir: str, local_dir: str | None, root: Storage | None = None) -> list[NodeStore]:
    """This user's node stores on this machine, under any node name, for one root or for all."""
    pattern = f"{root_digest(root) if root else '*'}-*"
    found = {
        path: NodeStore(level, path)
        for level, base in reversed(bases(staging_dir, local_dir))
        for path in glob(os.path.join(escape(_user_folder(base)), pattern))
    }
    return list(found.values())[::-1]


def check_user_folder(base: str) -> None:
    """Raise PermissionError if node stores under `base` would be refused."""
    with suppress(FileNotFoundError):
        _check_private(_user_folder(base))


def _user_folder(base: str) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(base)), f"waypost-{os.geteuid()}")


def root_digest(root: Storage) -> str:
    """A short name that is the same for every spelling of one root."""
    if isinstance(root, LocalStorage):
        return _digest(os.path.realpath(root.url))
    scheme, _, rest = root.url.partition("://")
    if scheme.lower() in ("s3", "s3a"):
        return _digest("s3://" + "/".join(filter(None, rest.split("/"))))
    return _digest(root.url.rstrip("/"))


def _digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="surrogatepass"))


def _private_opener(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _check_private(path: str) -> None:
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(0, f"{path} is not a private folder of this user")


def _release_locks() -> None:
    for locked in list(_locks):
        locked.release()


# A forked child must not take its parent's folders for its own, and remove them.
os.register_at_fork(after_in_child=_release_locks)
