"""What the user has chosen that the controller's decisions depend on. Times are in seconds."""

from dataclasses import dataclass, field

from waypost.recovery import Policy as Recovery

LOOP, RESTART = "loop", "restart"
PACK, SPREAD = "pack", "spread"


@dataclass(frozen=True)
class Policy:
    least: int
    most: int
    spares: int = 0
    mode: str = LOOP
    # The valid world sizes; empty for all.
    sizes: tuple[int, ...] = ()
    # Whether workers fill one node before the next, or are spread over all.
    packs: bool = False
    # In restart mode: whether the job was given a root for its program to save to.
    program_saves: bool = False
    # Whether a loop has a root to save to, and every how many steps; None leaves that to the controller.
    saves: bool = False
    save_every: int | None = None
    compare_every: int | None = 100
    # Errors and hangs that may happen within an hour.
    max_failures: int = 3
    # Whether a straggler gets fewer microbatches, or is swapped for a spare.
    balance: bool = True
    heartbeat_timeout: float = 10.0
    # With no progress inside a step, and anywhere else: in set-up, the first step or an evaluation.
    hang_timeout: float = 300.0
    idle_timeout: float = 3600.0
    # Below the minimum of workers.
    wait_timeout: float = 3600.0
    # For a worker in restart mode to come out of the program once its group is gone.
    unblock_timeout: float = 15.0
    # For a pipeline: where lost layers may come from, and the steps between its snapshots.
    recovery: Recovery = field(default_factory=Recovery)
    snapshot_every: int | None = 25

    @property
    def has_root(self) -> bool:
        return self.saves or self.program_saves

    @property
    def takes_snapshots(self) -> bool:
        return self.snapshot_every is not None and self.recovery.uses_copies

    def size_for(self, available: int, least: int, most: int) -> int:
        """The largest valid world size, or 0."""
        limit = min(available, most)
        size = max((size for size in self.sizes if size <= limit), default=0) if self.sizes else limit
        return size if size >= least else 0
