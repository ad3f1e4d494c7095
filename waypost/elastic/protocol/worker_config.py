"""The configuration that the driver sends to each worker's process when it starts."""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from waypost.elastic.protocol.policy import JobPolicy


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
    job: str = field(default_factory=lambda: uuid4().hex)  # identifies this run of the job in its root's log
