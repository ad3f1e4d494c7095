"""The registry of this machine's jobs, through which commands find a running job and send it requests.

Each job has a folder that only its user can enter, with its event log and, while it runs, its address and secret.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from waypost.elastic.protocol.questions import Answer, AskSave, AskStop, Question
from waypost.elastic.report.log_files import EVENTS_FILE, jobs_folder
from waypost.errors import JobError, NotFoundError, PeerError, StorageError, UsageError, did_you_mean, some_of
from waypost.runtime.descriptors import File
from waypost.runtime.sockets import open_connection, receive, send

_CONTACT_FILE, _LOCK_FILE = "contact.json", "lock"
_MAX_ANSWER_BYTES = 64 << 20
_CONNECT_SECONDS = 30.0
# An ended job's folder is deleted once it is this old, unless it is among the newest.
KEPT_SECONDS, KEPT_JOBS = 7 * 24 * 3600, 20


class Contact(msgspec.Struct, frozen=True):
    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"Contact({self.host}:{self.port})"


def checked_name(name: str | None) -> str:
    if name is None:
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise UsageError(f"a job's name is made of letters, digits, '.', '_' and '-', not {name!r}")
    return name


@contextmanager
def claimed(name: str) -> Iterator[Path]:
    """Yield the job's folder, and hold its lock. The lock ends with the process, so it shows whether the job runs."""
    folder = jobs_folder() / name
    try:
        lock = _lock_folder(folder)
    except OSError as error:
        raise StorageError(f"cannot make {folder}: {error.strerror}; set WAYPOST_HOME to a writable folder") from None
    try:
        (folder / _CONTACT_FILE).unlink(missing_ok=True)  # left by a run that was killed
        _remove_old_jobs()
        yield folder
    finally:
        with suppress(OSError):
            os.utime(folder)
        lock.close()


@contextmanager
def announced(folder: Path, address: tuple[str, int], secret: bytes) -> Iterator[None]:
    """Publish the controller's address and secret in the job's folder for the length of the block."""
    draft = folder / f"{_CONTACT_FILE}.tmp"
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(msgspec.json.encode(Contact(*address, secret)))
    draft.replace(folder / _CONTACT_FILE)
    try:
        yield
    finally:
        (folder / _CONTACT_FILE).unlink(missing_ok=True)


def running_jobs() -> list[str]:
    names = []
    for contact in sorted(jobs_folder().glob(f"*/{_CONTACT_FILE}")):
        with suppress(OSError), File(contact.with_name(_LOCK_FILE), os.O_RDONLY) as lock:
            if not lock.try_lock(shared=True):
                names.append(contact.parent.name)
    return names


def choose_job(name: str | None, running: Sequence[str], where: str = "") -> str:
    if name is None and len(running) > 1:
        raise UsageError(f"several jobs are running{where} ({some_of(running)}); choose one with --job")
    if not running or name not in (None, *running):
        which = f"no job named {name}" if name else "no job"
        elsewhere = "; run this as the same user on the driver's machine, or give the cluster's --address"
        raise NotFoundError(f"{which} is running{where}{did_you_mean(name or '', running) or elsewhere * (not where)}")
    return name or running[0]


def ask(name: str, question: Question, timeout: float) -> dict[str, Any]:
    try:
        contact = msgspec.json.decode((jobs_folder() / name / _CONTACT_FILE).read_bytes(), type=Contact)
    except (OSError, msgspec.DecodeError) as error:
        raise PeerError(f"the job {name} does not answer: {error}") from None
    return ask_at(name, contact, question, timeout)


def ask_at(name: str, contact: Contact, question: Question, timeout: float) -> dict[str, Any]:
    host, port = contact.host, contact.port
    try:
        with open_connection((host, port), contact.secret, min(timeout, _CONNECT_SECONDS)) as connection:
            # When the time of a save or a stop is up, the driver still answers, with what the root has.
            connection.settimeout(timeout + _CONNECT_SECONDS * isinstance(question, AskSave | AskStop))
            send(connection, msgspec.msgpack.encode(question))
            answer = msgspec.msgpack.decode(receive(connection, _MAX_ANSWER_BYTES), type=Answer)
    except (OSError, PeerError, msgspec.DecodeError) as error:
        raise PeerError(f"the job {name} does not answer at {host}:{port}: {error}") from None
    if answer.error:
        raise JobError(f"job {name}: {answer.error}") if answer.is_failure else UsageError(answer.error)
    return answer.report


def _lock_folder(folder: Path) -> File:
    # Retry, since a command that tests the lock holds it for a moment, as does another job that removes the folder.
    for _ in range(10):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            lock = File(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
            if lock.try_lock() and os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()
        time.sleep(0.05)
    raise UsageError(f"a job named {folder.name} is running already; stop it, or give this one another name")


def _remove_old_jobs() -> None:
    ages = {}
    for path in jobs_folder().glob(f"*/{_LOCK_FILE}"):
        with suppress(OSError):
            touched = max(found.stat().st_mtime for found in (path.parent, *path.parent.glob(EVENTS_FILE)))
            ages[path.parent] = time.time() - touched
    for folder in sorted(ages, key=ages.__getitem__)[KEPT_JOBS:]:
        with suppress(OSError), File(folder / _LOCK_FILE, os.O_RDWR) as lock:
            if ages[folder] > KEPT_SECONDS and lock.try_lock():
                # Only waypost's own files are deleted. If there are others, the folder stays.
                for name in (EVENTS_FILE, _CONTACT_FILE, f"{_CONTACT_FILE}.tmp", _LOCK_FILE):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()
