"""How a command finds its job: on this machine, or on the cluster at an address."""

import os
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from waypost.elastic.driver import registry
from waypost.elastic.driver.cluster_registry import ClusterJobs
from waypost.elastic.driver.dashboard import DashboardJobs
from waypost.elastic.protocol.questions import Question
from waypost.elastic.report import log_files
from waypost.errors import NotFoundError, PeerError, UsageError

_LOOKUP_SECONDS = 30.0


def ask(job: str | None, address: str | None, question: Question, timeout: float) -> dict[str, Any]:
    """Without an `address`, the jobs on this machine count as well as those on the environment's cluster."""
    here = registry.running_jobs() if address in (None, "local") else []
    if job is None and here:
        there = []
        # A job whose head is lost can still be asked on its own machine.
        with suppress(PeerError, UsageError):
            there = cluster.running() if (cluster := _cluster_at(address, timeout)) else []
        job = registry.choose_job(None, sorted({*here, *there}))
    if job in here or (cluster := _cluster_at(address, timeout)) is None:
        return registry.ask(registry.choose_job(job, here), question, timeout)
    return cluster.ask(job, question, timeout)


def find_log(run: str | None, address: str | None, timeout: float) -> list[log_files.Source]:
    """A file, folder or root that can be read from here goes first, then a job on the cluster, then one here."""
    if run is not None and (not run or os.sep in run or os.path.exists(run)):
        try:
            return log_files.find_log(run)
        except NotFoundError:
            if not run or (address in (None, "local") and not _configured_address()):
                raise
    try:
        if cluster := _cluster_at(address, timeout):
            return cluster.log_of(run)
    except (NotFoundError, PeerError, UsageError):
        with suppress(NotFoundError):
            if address is None:
                return log_files.find_log(run)
        raise
    return log_files.find_log(run)


def _configured_address() -> str | None:
    return os.environ.get("RAY_ADDRESS") or os.environ.get("RAY_API_SERVER_ADDRESS")


def _cluster_at(address: str | None, timeout: float) -> ClusterJobs | DashboardJobs | None:
    if (address := _configured_address() if address is None else address) in (None, "local"):
        return None
    assert address is not None
    if find_spec("ray") is None:
        raise UsageError("asking a cluster needs Ray; install waypost with its ray extra, waypost[ray]")
    if address.startswith(("http://", "https://")):
        return DashboardJobs(address, min(timeout, _LOOKUP_SECONDS))
    if address != "auto" and ("://" in address or not address.rpartition(":")[2].isdecimal()):
        raise UsageError(f"an address is the HOST:PORT of Ray's head, its dashboard's URL or 'auto', not {address!r}")
    return ClusterJobs(address, min(timeout, _LOOKUP_SECONDS))
