"""`save` and `load`: one blocking call each, with no Checkpointer to keep."""

import logging
from argparse import Namespace
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, Unpack, overload

from waypost.checkpoint import hooks
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.engine import Engine, Role, open_engines
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.opened import open as open_checkpoint
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveReport
from waypost.checkpoint.restore.collective import CollectiveRestore
from waypost.checkpoint.restore.driver import RestoreRequest
from waypost.checkpoint.state.containers import is_object
from waypost.checkpoint.state.start import first_seen, start_of
from waypost.checkpoint.state.walk import checked_state
from waypost.errors import UsageError
from waypost.reshard.files.inputs import ForeignOptions, read_options
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.universal_format.storage import Url, open_storage


def save(
    url: Url,
    state: Mapping[Any, Any],
    step: int | None = None,
    *,
    metrics: Mapping[str, Any] | None = None,
    pin: bool = False,
    **options: Any,
) -> SaveReport:
    """Add one checkpoint to the root at `url`, and return once it is committed. It is collective.

    A Checkpointer of this process that writes to the same root is not fenced. If the state is its own, it makes the
    save. Any other state is kept beside its checkpoints, and is read only by naming the step.

    Args:
        url: The run's root.
        state: A dict of modules, optimizers, objects with `state_dict`, tensors and plain values.
        step: The step to record.
        metrics: Numbers to record by name, such as the one that `keep_best` goes by.
        pin: Keep the checkpoint whatever `keep` says.
        **options: Those of `Checkpointer`, with `memory=False` and `signals=()` as defaults.

    Returns:
        The `SaveReport`.

    Raises:
        StateError: The state holds something that cannot be stored.
        StorageError: The store refused or failed a write.

    Example:
        waypost.save("runs/a", {"model": model, "optimizer": optimizer}, step=1000)
    """
    chosen = CheckpointerOptions(**{"memory": False, "signals": (), **options, "eager": True})
    storage = open_storage(url, chosen.storage_options)
    writers = [engine for engine in open_engines(storage) if engine.has_written or engine.has_restored]
    for writer in writers:
        has_same_ranks = (writer.options.group, writer.options.local) == (chosen.group, chosen.local)
        if has_same_ranks and _is_same(state, writer.state) and not writer.in_on_commit:
            return writer.save_other(state, step, metrics, pin).wait()
    with Engine(url, state, chosen, Role.ONE_SHOT) as engine:
        # In an elastic loop the job's writer may be another worker.
        if writers or (engine.url in hooks.registry.job_roots and not hooks.registry.program_saves):
            engine.write_beside()
        return engine.save(step, metrics=metrics, pin=pin).wait()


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
    """Load one checkpoint, as new values or into a state. It reads only the root, and never falls back past damage.

    Args:
        url: A run's root, which means its newest finite checkpoint, or one checkpoint of any format.
        into: A state to fill in place, on any layout. The call is then collective, and leaves out the top-level keys
            that no rank's state has.
        step: Load the root's checkpoint of this step instead.
        rank: Without `into`: whose copy of per-rank values to return.
        strict: Refuse names that only the checkpoint or only the state has.
        skip: Names or patterns to leave out.
        cast: Convert between floating-point dtypes.
        generators: Whether to restore the global random generators. By default, only along with the whole state.
        group: The process group of the ranks that take part. By default, all ranks.
        local: True for this rank alone.
        timeout: Seconds that the store or another rank may go without progress.
        storage_options: For the store, as s3fs or fsspec takes them.
        **foreign: For another framework's checkpoint: `spec`, `settings`, `parameter_names`, `model`, `config`,
            `master` and `crc`, as for `waypost.convert`.

    Returns:
        With `into`, a `RestoreReport`. Without, nested dicts of whole CPU tensors and plain values.

    Raises:
        UsageError: `cast` or `generators` is given without `into`, or `rank` with it.
        NotFoundError: There is no such checkpoint.
        MismatchError: The checkpoint does not fit `into`.
        CorruptError: The checkpoint is damaged.

    Example:
        weights = waypost.load("runs/a")["model"]
        waypost.load("runs/a", into={"model": model}, step=1000)
    """
    if into is None:
        if cast or generators:
            raise UsageError("cast= and generators= change what is restored into a state, and so need into=")
        opened = open_checkpoint(url, step=step, rank=rank, timeout=timeout, storage_options=storage_options, **foreign)
        for note in opened.notes:
            logging.getLogger("waypost").warning("%s", note)
        everything: dict[Any, Any] = opened.load(skip=skip)
        return everything
    if rank is not None:
        raise UsageError("rank= chooses whose values load(url) returns; with into=, each rank gets its own")
    storage = open_storage(url, storage_options)
    reading = read_options(step=step if type(step) is int else None, storage_options=storage_options, **foreign)
    coordinator = Coordinator(group, local, checked_timeout(timeout), hooks.registry.launcher)
    try:
        # A state in mid-training may have gained keys, so take its initial keys from the engine that saves it.
        training = [found.start for found in open_engines() if found.has_written and _shares_a_dict(into, found.state)]
        start = training[0] if training else start_of(checked_state(into))
        if start is not None:
            first_seen(root_digest(storage), start)
        request = RestoreRequest(step, strict, skip, cast, generators, False, (url, reading), start=start)
        return CollectiveRestore(coordinator, storage, None, into, request, "load").run()
    finally:
        coordinator.leave()


def _is_same(state: Any, other: Mapping[Any, Any]) -> bool:
    """Whether both have the same keys, and under them the very same modules, optimizers and other objects."""
    if not isinstance(state, Mapping) or state.keys() != other.keys():
        return False
    return all(value is other[key] or not (is_object(value) or is_object(other[key])) for key, value in state.items())


def _shares_a_dict(state: Any, other: Mapping[Any, Any]) -> bool:
    items = state.items() if isinstance(state, Mapping) else ()
    return any(item is other.get(key) and isinstance(item, dict | Namespace | SimpleNamespace) for key, item in items)
