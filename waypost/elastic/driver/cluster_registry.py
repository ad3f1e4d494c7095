"""The registry of a cluster's jobs, in the key-value store of Ray's head, for commands on any machine.

A running job's record has its secret. Whoever can read it there, with Ray's token if the cluster has one, can also run
code on the cluster. A record counts as running only while Ray takes its driver for alive, so a killed job leaves
nothing that misleads. These calls use Ray's private names, and need no raylet on the caller's machine.
"""

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from waypost.elastic.driver import registry
from waypost.elastic.driver.registry import Contact
from waypost.elastic.protocol.questions import AskEvents, Question
from waypost.elastic.report import log_files
from waypost.elastic.report.log_files import Fetched, Source
from waypost.errors import NotFoundError, PeerError, UsageError, WaypostError, did_you_mean
from waypost.runtime.deadlines import BackgroundCall
from waypost.runtime.patching import environment
from waypost.runtime.ray_connection import ADDRESS_HINT, probe_address
from waypost.runtime.sockets import MALFORMED, open_connection

T = TypeVar("T")

_NAMESPACE, _JOBS, _EVENTS = b"waypost", b"jobs/", b"events/"
_PROBE_SECONDS, _START_SECONDS, _END_SECONDS = 5.0, 60.0, 5.0
# An ended job's event log stays on the head only if it is small. A longer one is in its root.
_MAX_LOG_BYTES, _MAX_COMPRESSED_BYTES = 16 << 20, 2 << 20


class _Record(msgspec.Struct, frozen=True):
    started: float
    driver: str  # Ray's id for the driver's job
    root: str | None
    contact: Contact | None  # None once the job has ended


class ClusterJobs:
    """The jobs of the cluster whose head is at `address`. Each look-up may take `timeout` seconds."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address, timeout

    def running(self) -> list[str]:
        return sorted(name for name, record in self.call(self.records).items() if record.contact)

    def ask(self, job: str | None, question: Question, timeout: float) -> dict[str, Any]:
        contacts = {name: record.contact for name, record in self.call(self.records).items() if record.contact}
        name = registry.choose_job(job, sorted(contacts), f" on the cluster at {self._address}")
        return registry.ask_at(name, contacts[name], question, timeout)

    def log_of(self, run: str | None) -> list[Source]:
        """The event log of the job with this name or root, or of the one that was started last."""
        records, root = self.call(self.records), log_files.logged_root(run)
        names = [name for name, record in records.items() if run is None or run == name or root == record.root]
        if not names:
            hint = did_you_mean(run or "", records)
            raise NotFoundError(f"the cluster at {self._address} knows of no job{f' {run}' if run else ''}{hint}")
        name = max(names, key=lambda name: (name == run, records[name].started))
        record, where = records[name], f"{name} at {self._address}"
        if record.contact:
            with suppress(WaypostError):  # the root has nearly all of it
                return [Fetched(where, list(self._parts_from_driver(name, record.contact)))]
        elif kept := self.call(lambda gcs: gcs.internal_kv_get(_EVENTS + name.encode(), _NAMESPACE, self._timeout)):
            return [Fetched(where, [kept])]
        if record.root and (stored := log_files.stored_runs(record.root, name)):
            return [*stored]
        elsewhere = f"; give this command where {record.root} can be read" if record.root else ""
        raise NotFoundError(f"the driver of job {name} is gone or silent, and its event log is not here{elsewhere}")

    def records(self, gcs: Any) -> dict[str, _Record]:
        """By name. Those of drivers that were killed lose their contact."""
        keys, records = gcs.internal_kv_keys(_JOBS, _NAMESPACE, self._timeout), {}
        for key, value in gcs.internal_kv_multi_get(keys, _NAMESPACE, self._timeout).items() if keys else ():
            with suppress(*MALFORMED):
                record = msgspec.msgpack.decode(value, type=_Record)
                is_gone = record.contact is not None and not self._is_alive(gcs, record.driver)
                records[key.removeprefix(_JOBS).decode()] = replace(record, contact=None) if is_gone else record
        return records

    def call(self, work: Callable[[Any], T]) -> T:
        """Call `work` with a client of the head's, which by itself would retry for minutes."""
        call = BackgroundCall(lambda: work(self._connect())).start("waypost-registry")
        try:
            if call.join(self._timeout):
                return call.result()
            reason = f"it has not answered in {self._timeout:g} s; if that is the dashboard, put http:// before it"
        except WaypostError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise PeerError(f"cannot ask Ray at {self._address} for its jobs: {reason}")

    def _connect(self) -> Any:
        if reason := probe_address(self._address, min(self._timeout, _PROBE_SECONDS)):
            raise ConnectionError(f"{reason}; {ADDRESS_HINT}, or the dashboard's URL")
        from ray._private import services
        from ray._raylet import GcsClient  # type: ignore[attr-defined,unused-ignore]

        if self._address != "auto":
            return GcsClient(address=self._address)
        with environment({"RAY_ADDRESS": "auto"}):
            return GcsClient(address=services.canonicalize_bootstrap_address_or_die("auto"))

    def _is_alive(self, gcs: Any, driver: str) -> bool:
        brief = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
        jobs = gcs.get_all_job_info(job_or_submission_id=driver, timeout=self._timeout, **brief)
        return any(not job.is_dead for job in jobs.values())

    def _parts_from_driver(self, name: str, contact: Contact) -> Iterator[bytes]:
        offset = 0
        while offset is not None:
            part = registry.ask_at(name, contact, AskEvents(offset), self._timeout)
            offset = part["next"]
            yield part["compressed"]


@contextmanager
def announced(name: str, contact: Contact, root: str | None, log: Path) -> Iterator[None]:
    """List the job on the cluster that this process has joined, for the length of the block."""
    import ray

    context = ray.get_runtime_context()
    address, key, events = context.gcs_address, _JOBS + name.encode(), _EVENTS + name.encode()
    record, jobs = _Record(time.time(), context.get_job_id(), root, contact), ClusterJobs(address, _START_SECONDS)

    def begin(gcs: Any) -> None:
        records = jobs.records(gcs)
        if name in records and _answers(records[name].contact):
            raise UsageError(f"a job named {name} runs on this cluster already; stop it, or give this one another name")
        ended = sorted(
            (other for other in records if not records[other].contact), key=lambda one: -records[one].started
        )
        for other in (name, *ended[registry.KEPT_JOBS :]):
            for prefix in (_JOBS, _EVENTS):
                gcs.internal_kv_del(prefix + other.encode(), False, _NAMESPACE, _START_SECONDS)
        gcs.internal_kv_put(key, msgspec.msgpack.encode(record), True, _NAMESPACE, _START_SECONDS)

    def end(gcs: Any) -> None:
        # A job that found this one silent may have taken the name.
        if gcs.internal_kv_get(key, _NAMESPACE, _END_SECONDS) == msgspec.msgpack.encode(record):
            if kept := _compressed(log):
                gcs.internal_kv_put(events, kept, True, _NAMESPACE, _END_SECONDS)
            ended = msgspec.msgpack.encode(replace(record, contact=None))
            gcs.internal_kv_put(key, ended, True, _NAMESPACE, _END_SECONDS)

    try:
        jobs.call(begin)
    except PeerError as error:
        logging.getLogger("waypost").warning("commands will find the job only on this machine: %s", error)
    try:
        yield
    finally:
        with suppress(PeerError):  # Ray's head is lost, and the record with it
            ClusterJobs(address, _END_SECONDS).call(end)


def _answers(contact: Contact | None) -> bool:
    """Ray takes a while to find that a driver's machine is gone, and the same command must resume at once."""
    with suppress(OSError, PeerError):
        if contact is not None:
            open_connection((contact.host, contact.port), contact.secret, _PROBE_SECONDS).close()
            return True
    return False


def _compressed(log: Path) -> bytes:
    with suppress(OSError):
        if log.is_file() and log.stat().st_size <= _MAX_LOG_BYTES:
            data = zlib.compress(log.read_bytes(), 1)
            return data if len(data) <= _MAX_COMPRESSED_BYTES else b""
    return b""
