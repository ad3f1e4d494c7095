"""`save` and `load`: one blocking call each, with no Checkpointer to keep."""

import logging
import threading
from argparse import Namespace
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, Unpack, overload

from waypost.checkpoint import hooks
from waypost.checkpoint.checkpointer import Checkpointer, open_here
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.opened import open as open_checkpoint
from waypost.checkpoint.reports import RestoreReport, SaveReport
from waypost.checkpoint.restore.attempt import Request
from waypost.checkpoint.restore.driver import Restore
from waypost.checkpoint.restore.start import first_seen, start_of
from waypost.checkpoint.save.claiming import Origin
from waypost.checkpoint.state.containers import is_object
from waypost.checkpoint.state.walk import checked_state
from waypost.errors import UsageError
from waypost.reshard.files.inputs import ForeignOptions, read_options
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.universal_format.storage import Url, open_storage


class _OneShot(Checkpointer):
    _trains = _is_drilled = False


def save(
    url: Url,
    state: Mapping[Any, Any],
    step: int | None = None,
    *,
    metrics: Mapping[str, Any] | None = None,
    pin: bool = False,
    **options: Any,
) -> SaveReport:
    """Add one checkpoint to the root at `url`, and return once it is committed. `options` are Checkpointer's.

    A Checkpointer of this process that writes to the same root is not fenced. If the state is its own, it makes the
    save. Any other state is kept beside its checkpoints, and is read only by naming the step.
    """
    storage = open_storage(url, options.get("storage_options"))
    writers = [found for found in open_here(storage) if found._has_written or found._restores]
    for writer in writers:
        is_alike = writer._ranks == (options.get("group"), options.get("local", False)) and _is_same(
            state, writer.state
        )
        if is_alike and threading.current_thread() is not writer._committer.callback_thread:
            return writer._session.saver.save(state, step, metrics, pin).wait()
    with _OneShot(url, state, **{"memory": False, "signals": (), **options, "eager": True}) as checkpointer:
        # In an elastic loop the job's writer may be another worker.
        if writers or (checkpointer._claimant.fencing_token is not None and hooks.launcher is None):
            checkpointer._claimant.start_from(Origin.SIDE)
        return checkpointer.save(step, metrics=metrics, pin=pin).wait()


@overload
def load(
    url: Url,
    *,
    into: None = None,
    step: int | None = None,
    rank: int | None = None,
    skip: str | Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    **foreign: Unpack[ForeignOptions],
) -> dict[Any, Any]: ...


@overload
def load(
    url: Url,
    *,
    into: MutableMapping[Any, Any],
    step: int | None = None,
    strict: bool = True,
    skip: str | Sequence[str] = (),
    cast: bool = False,
    generators: bool | None = None,
    group: Any = None,
    local: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    **foreign: Unpack[ForeignOptions],
) -> RestoreReport: ...


def load(
    url: Url,
    *,
    into: MutableMapping[Any, Any] | None = None,
    step: int | None = None,
    rank: int | None = None,
    strict: bool = True,
    skip: str | Sequence[str] = (),
    cast: bool = False,
    generators: bool | None = None,
    group: Any = None,
    local: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    **foreign: Unpack[ForeignOptions],
) -> dict[Any, Any] | RestoreReport:
    """Load one checkpoint: a root's newest, that of `step`, or the one of any format at `url`. Damage raises.

    Without `into` it returns nested dicts of whole CPU tensors and values, and is not collective. With `into` it
    fills that state in place on any layout, leaves out the keys that no rank's state has, and returns a report.
    """
    if into is None:
        if cast or generators:
            raise UsageError("cast= and generators= change what is restored into a state, and so need into=")
        with open_checkpoint(
            url, step=step, rank=rank, timeout=timeout, storage_options=storage_options, **foreign
        ) as opened:
            for note in opened.notes:
                logging.getLogger("waypost").warning("%s", note)
            everything: dict[Any, Any] = opened.load(skip=skip)
            return everything
    if rank is not None:
        raise UsageError("rank= chooses whose values load(url) returns; with into=, each rank gets its own")
    storage = open_storage(url, storage_options)
    reading = read_options(step=step if type(step) is int else None, storage_options=storage_options, **foreign)
    coordinator = Coordinator(group, local, checked_timeout(timeout))
    try:
        # A state that is in training has keys that the program did not set up.
        training = [found._start for found in open_here() if found._has_written and _shares_a_dict(into, found.state)]
        start = training[0] if training else start_of(checked_state(into))
        if start is not None:
            first_seen(root_digest(storage), start)
        request = Request(step, strict, skip, cast, generators, False, (url, reading), start=start)
        return Restore(coordinator, storage, None, into, request, "load").run()
    finally:
        coordinator.leave()


def _is_same(state: Any, other: Mapping[Any, Any]) -> bool:
    """Whether both have the same keys, and under them the very same modules, optimizers and other objects."""
    if not isinstance(state, Mapping) or state.keys() != other.keys():
        return False
    return all(value is other[key] or not (is_object(value) or is_object(other[key])) for key, value in state.items())


def _shares_a_dict(state: Any, other: Mapping[Any, Any]) -> bool:
    values = state.items() if isinstance(state, Mapping) else ()
    return any(
        value is other.get(key) and isinstance(value, dict | Namespace | SimpleNamespace) for key, value in values
    )
