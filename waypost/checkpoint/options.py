"""A Checkpointer's options as one record, and the checks that name a mistake in them before anything starts."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from waypost.checkpoint.reports import SaveReport
from waypost.errors import UsageError
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.runtime.signals import DEFAULT_SIGNALS
from waypost.universal_format.storage import Url, local_path

DEFAULT_FOLDER = "/dev/shm"

ReplicaCheck = Literal["sample", "always", "never"]


@dataclass(frozen=True)
class Advice:
    """How a restore's messages spell the ways out. An adapter gives its own, since its user calls no Checkpointer."""

    # Each has a `{}`, for a step and for a path.
    go_to_step: str = "restore(step={})"
    go_on_from: str = "waypost.load({}, into=state)"
    start_anew: str = "claim(fresh=True)"
    # What to add after `go_on_from`, for a run that is to continue from there.
    until_saved: str = " in place of restore() until the first save"


DIRECT_ADVICE = Advice()


@dataclass(kw_only=True)
class CheckpointerOptions:
    """`Checkpointer` says what each means. `signals` and `redundancy` are checked where they are used."""

    keep: int | None = None
    keep_every: int | None = None
    keep_best: str | None = None
    best_mode: str = "min"
    best_count: int = 1
    on_commit: Callable[[SaveReport], object] | None = None
    group: Any = None
    local: bool = False
    timeout: float = DEFAULT_TIMEOUT
    slots: int = 2
    eager: bool = False
    check_replicas: ReplicaCheck = "sample"
    staging_dir: Url = DEFAULT_FOLDER
    storage_options: Mapping[str, Any] | None = None
    single_writer: bool = False
    memory: bool = True
    memory_keep: int = 1
    redundancy: tuple[int, int] | None = (4, 1)
    node: str | int | None = None
    local_dir: Url | None = None
    local_keep: int = 2
    local_every: int | None = None
    signals: Iterable[int] = DEFAULT_SIGNALS
    grace: float | None = None
    mtbf: float | None = None

    def __post_init__(self) -> None:
        for name in ("slots", "memory_keep", "local_keep"):
            count(name, getattr(self, name))
        if self.check_replicas not in get_args(ReplicaCheck):
            raise UsageError(f"check_replicas must be one of {get_args(ReplicaCheck)}, not {self.check_replicas!r}")
        if self.on_commit is not None and not callable(self.on_commit):
            raise UsageError(f"on_commit must be a function that takes a SaveReport, not {self.on_commit!r}")
        if self.local_every is not None:
            if self.local_dir is None:
                raise UsageError("local_every needs local_dir=, the folder on each node's own disk")
            count("local_every", self.local_every)
        self.staging_dir = local_path("staging_dir", self.staging_dir)
        self.local_dir = None if self.local_dir is None else local_path("local_dir", self.local_dir)
        self.grace, self.mtbf = seconds("grace", self.grace), seconds("mtbf", self.mtbf)
        checked_timeout(self.timeout)
        checked_node(self.node)
        for name, value in (("keep", self.keep), ("keep_every", self.keep_every)):
            if value is not None:
                count(name, value)
        count("best_count", self.best_count)
        if self.keep_best is not None and not isinstance(self.keep_best, str):
            raise UsageError(f"keep_best must be the name of a metric, not {self.keep_best!r}")
        if self.best_mode not in ("min", "max"):
            raise UsageError(f'best_mode must be "min" or "max", not {self.best_mode!r}')
        if self.keep is None and (self.keep_every is not None or self.keep_best is not None):
            raise UsageError("keep_every and keep_best need keep=, without which every checkpoint is kept")


def count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
    return value


def seconds(name: str, value: Any) -> float | None:
    return None if value is None else float(checked_timeout(value, name))


def checked_node(value: Any) -> str | None:
    if value is None:
        return os.environ.get("WAYPOST_NODE") or None
    if type(value) not in (str, int) or value == "":
        raise UsageError(f"node must be a name or a number, not {value!r}")
    return str(value)
