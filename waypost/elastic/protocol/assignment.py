"""What a worker is started with."""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from waypost.elastic.protocol.policy import Policy


@dataclass(frozen=True)
class Assignment:
    policy: Policy
    # The user's function. It stays pickled until the worker's heartbeat runs, since loading it may take long.
    function: bytes
    controller: tuple[str, int]
    secret: bytes = field(repr=False)
    # Where the driver finds its modules. Those that exist on the worker's node count there too.
    module_paths: list[str]
    cpus: float
    gpus: float
    seed: int
    deterministic: bool
    checkpoint: str | None
    checkpoint_options: dict[str, Any] = field(repr=False)
    # The worker's own device, such as "cuda:1". Whatever starts a worker that has GPUs fills it in on that node.
    device: str = "cpu"
    # What tells this run of the job from any other in its root's log.
    job: str = field(default_factory=lambda: uuid4().hex)
