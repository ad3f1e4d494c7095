"""The controller's inputs and outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from waypost.elastic.protocol.messages import FromWorker, Hello, ToWorker


class Heard(NamedTuple):
    worker: int
    message: Hello | FromWorker


class Placed(NamedTuple):
    """The cluster has room for a worker that was asked for, so its process is about to start."""

    worker: int


class Lost(NamedTuple):
    """A worker's process or connection has ended."""

    worker: int
    why: str
    fatal: bool = False  # it could not be started at all


class PulseFelt(NamedTuple):
    """The answer to `FeelPulse`: the worker's process runs, though a call may hold its GIL."""

    worker: int


class Draining(NamedTuple):
    """Ray or the user is taking this node away."""

    node: str


class Undrain(NamedTuple):
    """The user gives back a node that was drained or kept out."""

    node: str


class SaveRequested(NamedTuple):
    """The user wants the steps so far in the root. A `SaveAnswered` with the same number follows."""

    request: int


class Scale(NamedTuple):
    least: int
    most: int


class Stop(NamedTuple):
    """Save at the next step boundary, and end the job."""

    cause: str


class RootTakenOver(NamedTuple):
    """Another job has taken the root, so this one can save nothing more."""

    why: str


class RootWriteFailed(NamedTuple):
    """The driver could not write to the root. Only a worker's save can tell whether that matters."""


Event = (
    Heard
    | Placed
    | Lost
    | PulseFelt
    | Draining
    | Undrain
    | SaveRequested
    | Scale
    | Stop
    | RootTakenOver
    | RootWriteFailed
)


class LaunchWorker(NamedTuple):
    worker: int
    avoid: tuple[str, ...]  # the nodes that it must not be put on


class KillWorker(NamedTuple):
    worker: int


class SetAside(NamedTuple):
    """The worker will never train, and lives on only so that no other is given its GPU."""

    worker: int


class FeelPulse(NamedTuple):
    workers: Sequence[int]


class Send(NamedTuple):
    workers: Sequence[int]
    message: ToWorker


class Log(NamedTuple):
    kind: str
    fields: dict[str, Any]
    warning: str = ""  # for the user's terminal


class SaveAnswered(NamedTuple):
    request: int
    error: str = ""


class End(NamedTuple):
    finishers: Sequence[int] = ()  # the workers whose function has returned, by rank
    error: str = ""
    traceback: str = ""
    stopped: bool = False  # the job was asked to stop


Action = LaunchWorker | KillWorker | SetAside | FeelPulse | Send | Log | SaveAnswered | End
