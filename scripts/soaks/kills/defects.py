"""Mistakes to build into the product on purpose. A job that meets no fault hides each, and the soak must not."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from waypost.checkpoint.engine.session import Session
from waypost.checkpoint.reports import ROOT
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.support.admission import KeptJobs
from waypost.runtime import descriptors
from waypost.universal_format import run_log
from waypost.universal_format.log_records import CheckpointRecord
from waypost.universal_format.run_listing import RunListing, read_run

Defect = AbstractContextManager[Any]


def _before(owner: object, name: str, mistake: Callable[..., object]) -> Defect:
    real = getattr(owner, name)

    def call(*args: Any) -> Any:
        mistake(*args)
        return real(*args)

    return mock.patch.object(owner, name, call)


def _early_acknowledgement() -> Defect:
    real = Committer._round

    def acknowledge_first(committer: Committer, request: Any, *rest: Any) -> Any:
        request.promise.reach(ROOT)
        return real(committer, request, *rest)

    return mock.patch.object(Committer, "_round", acknowledge_first)


def _early_retention() -> Defect:
    def make_room(writer: run_log.EpochWriter, checkpoint: CheckpointRecord, retain: run_log.Retain) -> None:
        run = read_run(writer._storage)
        kept = run.pinned | {found.folder for found in retain([*run.checkpoints, checkpoint])}
        for folder in {found.folder for found in run.checkpoints} - kept:
            run_log.remove_attempt(writer._storage, folder)

    return _before(run_log.EpochWriter, "commit", make_room)


def _only_own_attempts_swept() -> Defect:
    real = run_log._is_settled
    return mock.patch.object(run_log, "_is_settled", lambda at, log: real(at, log) and f"-e{log.epoch}-" in at)


def _references_ignored() -> Defect:
    """Only the newest checkpoint keeps its shared files."""
    real = run_log.unused_shared_files

    def unused(run: RunListing, names: list[str]) -> list[str]:
        return real(dataclasses.replace(run, checkpoints=run.checkpoints[-1:], pinned=frozenset()), names)

    return mock.patch.object(run_log, "unused_shared_files", unused)


DEFECTS: dict[str, Callable[[], Defect]] = {
    "early-acknowledgement": _early_acknowledgement,
    "early-retention": _early_retention,
    "overwritten-snapshot": lambda: mock.patch.object(KeptJobs, "add"),
    "no-parity": lambda: mock.patch.object(Finalizer, "_pull_parity", return_value=None),
    "no-finishing": lambda: mock.patch.object(SaveScheduler, "finish"),
    "inherited-sockets": lambda: mock.patch.object(descriptors._sockets, "add"),
    "no-commit-at-close": lambda: mock.patch.object(Session, "_commit_last", return_value=True),
    "shared-files-swept-early": _references_ignored,
    "litter": _only_own_attempts_swept,
}
