"""Checking what `run` is given, so that a mistake is named before anything starts."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from waypost.checkpoint.options import count
from waypost.elastic.protocol.config import LOOP, PACK, RESTART, SPREAD, JobPolicy
from waypost.errors import UsageError, did_you_mean
from waypost.recovery import Policy as Recovery
from waypost.runtime.deadlines import checked_timeout
from waypost.universal_format.storage import local_path

MAX_WORKERS = 100_000
_MAX_AMOUNT = 1e14
Sizes = Iterable[int] | Callable[[int], bool] | None
# The Checkpointer's options that mean something for one writer of a replicated state.
_CHECKPOINT_OPTIONS = (
    *("keep", "keep_every", "keep_best", "best_mode", "best_count"),
    *("timeout", "eager", "storage_options", "single_writer"),
)


def bounds_of(workers: Any) -> tuple[int, int]:
    """The least and the most workers, from a number, a pair, or text such as 2:8."""
    parts: Any = workers.split(":") if isinstance(workers, str) else workers
    parts = list(parts) if isinstance(parts, list | tuple) else [parts]
    if isinstance(workers, str):
        parts = [int(part) if part.strip().isdecimal() and len(part) < 20 else part for part in parts]
    if len(parts) not in (1, 2) or not all(type(part) is int for part in parts):
        raise UsageError(f"workers must be a number, or the least and the most, not {workers!r}")
    if not 1 <= parts[0] <= parts[-1] <= MAX_WORKERS:
        raise UsageError(f"workers must be from 1 to {MAX_WORKERS}, with the least first, not {workers!r}")
    return parts[0], parts[-1]


def policy_of(
    workers: Any, sizes: Sizes, mode: str, timeouts: dict[str, float], has_root: bool, **rest: Any
) -> JobPolicy:
    least, most = bounds_of(workers)
    if mode not in (LOOP, RESTART):
        raise UsageError(f"mode must be {LOOP!r} or {RESTART!r}, not {mode!r}")
    for name in ("spares", "max_failures"):
        if type(rest[name]) is not int or not 0 <= rest[name] <= MAX_WORKERS:
            raise UsageError(f"{name} must be a whole number of at least 0, not {rest[name]!r}")
    for name in ("save_every", "compare_every", "snapshot_every"):
        if rest[name] is not None:
            count(name, rest[name])
    if rest["save_every"] and mode == RESTART:
        raise UsageError("save_every is for mode='loop'; in restart mode the program's Checkpointer saves")
    if rest["recovery"] != Recovery() and mode == RESTART:
        raise UsageError("recovery= and max_rollback= are for job.pipeline(), which needs mode='loop'")
    if rest["save_every"] and not has_root:
        raise UsageError("save_every needs checkpoint=, the root to save to")
    rest["sharded"] = rest.get("replica_size") is not None
    rest["replica_size"] = replica_size = count("replica_size", rest["replica_size"]) if rest["sharded"] else 1
    if rest["sharded"]:
        _check_sharded(mode, rest["recovery"])
        check_whole_replicas(least, most, replica_size)
    valid = _sizes_of(sizes, most, replica_size)
    rest |= {name: float(checked_timeout(seconds, name)) for name, seconds in timeouts.items()}
    rest |= {"saves": has_root and mode == LOOP, "program_saves": has_root and mode == RESTART}
    policy = JobPolicy(least, most, mode=mode, sizes=valid, **rest)
    if sizes is not None and not (valid and policy.size_for(most, least, most)):
        raise UsageError(f"sizes allows no world size from {least} to {most}")
    return policy


def _check_sharded(mode: str, recovery: Recovery) -> None:
    if mode == RESTART:
        raise UsageError("replica_size= is for mode='loop'; in restart mode the program makes its own device mesh")
    if recovery != Recovery():
        raise UsageError("recovery= and max_rollback= are for job.pipeline(), which cannot have replica_size=")


def check_whole_replicas(least: int, most: int, replica_size: int) -> None:
    for bound in (least, most):
        if bound % replica_size:
            raise UsageError(
                f"workers counts workers, not replicas, and {bound} is no multiple of replica_size={replica_size}"
            )


def _sizes_of(sizes: Sizes, most: int, replica_size: int) -> tuple[int, ...]:
    if callable(sizes):
        # Go beyond `most`, since `waypost scale` may raise it.
        return tuple(size for size in range(replica_size, min(4 * most, MAX_WORKERS) + 1, replica_size) if sizes(size))
    if sizes is not None and (isinstance(sizes, str) or not isinstance(sizes, Iterable)):
        raise UsageError(f"sizes must be a list of world sizes, or a function that accepts one, not {sizes!r}")
    valid = tuple(sorted({count("each of sizes", size) for size in sizes or ()}))
    if odd := [size for size in valid if size % replica_size]:
        raise UsageError(f"sizes counts workers, and {odd[0]} is no multiple of replica_size={replica_size}")
    return valid


def resources_of(cpus: float, gpus: float, custom: Mapping[str, float] | None) -> dict[str, float]:
    is_valid = isinstance(custom, Mapping) and all(isinstance(n, str) and n not in ("", "CPU", "GPU") for n in custom)
    if custom is not None and not is_valid:
        raise UsageError("resources must map Ray's custom resources to amounts; cpus= and gpus= give the others")
    resources = {"CPU": cpus, "GPU": gpus, **(custom or {})}
    for name, amount in resources.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < _MAX_AMOUNT:
            raise UsageError(f"a worker's amount of {name} must be a number of at least 0, not {amount!r}")
    if gpus > 1 and gpus % 1:
        raise UsageError(f"gpus must be a share of one GPU or a whole number, not {gpus!r}")
    return resources


def packs(placement: Any, gpus: float, replica_size: int | None = None) -> bool:
    """Whether to pack workers onto nodes: by default for GPUs and sharded replicas, which talk faster inside one."""
    if placement not in (None, PACK, SPREAD):
        raise UsageError(f"placement must be {PACK!r} or {SPREAD!r}, not {placement!r}")
    return bool(gpus) or replica_size is not None if placement is None else placement == PACK


def address_of(address: Any) -> str | None:
    if address is not None and not (isinstance(address, str) and address.strip()):
        raise UsageError(f"address must be the HOST:PORT of Ray's head, 'auto' or 'local', not {address!r}")
    return address


def log_path_of(events: Any) -> Path | None:
    return None if events is None else Path(os.path.expanduser(local_path("events", events, "file"))).absolute()


def checkpoint_options_of(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f"checkpoint_options must map the Checkpointer's options to values, not {options!r}")
    for name in options or ():
        if name not in _CHECKPOINT_OPTIONS:
            hint = did_you_mean(str(name), _CHECKPOINT_OPTIONS) or f"; they are {', '.join(_CHECKPOINT_OPTIONS)}"
            raise UsageError(f"{name!r} is none of the checkpoint_options{hint}")
    return {"keep": 3, **(options or {})}
