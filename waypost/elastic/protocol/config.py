"""A job's options: those that the controller decides by, and all that a worker's process is started with."""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from waypost.recovery.guard import Guard
from waypost.recovery.policy import Policy as Recovery

LOOP, RESTART = "loop", "restart"
PACK, SPREAD = "pack", "spread"


@dataclass(frozen=True)
class JobPolicy:
    """The options of `elastic.run` that the controller's decisions depend on. Times are in seconds."""

    least: int  # the minimum number of workers that train
    most: int  # the maximum
    spares: int = 0
    mode: str = LOOP
    sharded: bool = False  # whether workers are assembled into replicas, as they are even with `replica_size=1`
    replica_size: int = 1  # how many workers share one replica of a loop's state
    sizes: tuple[int, ...] = ()  # the valid world sizes; empty for all
    packs: bool = False  # whether workers fill one node before the next, or are spread over all
    owns_gpus: bool = False  # whether each worker has GPUs that no other shares
    program_saves: bool = False  # in restart mode: whether the job was given a root for its program to save to
    saves: bool = False  # whether a loop has a root to save to
    save_every: int | None = None  # in steps; None leaves the timing to the controller
    resume_step: int | None = None  # the step that the first restore must find
    has_resumed_before: bool = False  # an earlier run went back to that step, so a later one will do
    compare_every: int | None = 100
    guard: Guard | None = field(default_factory=Guard)  # None if a loop's steps are not judged
    max_failures: int = 3  # how many errors and hangs may happen within an hour
    balance: bool = True  # whether a straggler gets fewer microbatches, or is swapped for a spare
    heartbeat_timeout: float = 10.0
    hang_timeout: float = 300.0  # how long a worker may make no progress inside a step
    idle_timeout: float = 3600.0  # the same anywhere else: in set-up, the first step or an evaluation
    wait_timeout: float = 3600.0  # how long the job waits while it has fewer than `least` workers
    unblock_timeout: float = 15.0  # how long a worker may take to leave a broken replica, or restart mode's group
    # Where a pipeline's lost layers may come from, and the steps between snapshots of those or of sharded replicas.
    recovery: Recovery = field(default_factory=Recovery)
    snapshot_every: int | None = 25

    @property
    def has_root(self) -> bool:
        return self.saves or self.program_saves

    @property
    def orphan_timeout(self) -> float:
        """How long a worker may outlive its driver: time to get to the end of an evaluation, and then to save."""
        return self.idle_timeout + self.hang_timeout

    @property
    def takes_snapshots(self) -> bool:
        return self.snapshot_every is not None and self.recovery.uses_copies

    def size_for(self, available: int, least: int, most: int) -> int:
        """The largest valid world size from `least` to `most` that `available` workers can fill, or 0."""
        limit = min(available, most) // self.replica_size * self.replica_size
        size = max((size for size in self.sizes if size <= limit), default=0) if self.sizes else limit
        return size if size >= least else 0


@dataclass(frozen=True)
class WorkerConfig:
    policy: JobPolicy
    function: bytes  # the user's function, left pickled until the heartbeat runs, since loading it may take long
    controller: tuple[str, int]
    secret: bytes = field(repr=False)
    module_paths: list[str]  # the driver's sys.path; a worker adds the entries that exist on its node
    cpus: float
    gpus: float
    seed: int
    deterministic: bool
    checkpoint: str | None
    checkpoint_options: dict[str, Any] = field(repr=False)
    # The worker's device, such as "cuda:1". With GPUs, it is filled in once the worker's node is known.
    device: str = "cpu"
    env: dict[str, str] = field(default_factory=dict, repr=False)  # the variables that Ray is to set for it
    job: str = field(default_factory=lambda: uuid4().hex)  # identifies this run of the job in its root's log
