"""The controller's inputs and outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from waypost.elastic.protocol.messages import FromWorker, Hello, ToWorker


class Heard(NamedTuple):
    worker: int
    message: Hello | FromWorker


class Lost(NamedTuple):
    worker: int
    why: str
    # It can never start, whichever node it is put on.
    fatal: bool = False


class Draining(NamedTuple):
    node: str


class Scale(NamedTuple):
    least: int
    most: int


class Stop(NamedTuple):
    """End at the next step boundary, once that is durable."""

    cause: str


class Ousted(NamedTuple):
    """The root is another's, so there is nothing more that the job could save."""

    why: str


class RootInDoubt(NamedTuple):
    """The driver could not write to the root. Only a worker's save can tell whether that matters."""


Event = Heard | Lost | Draining | Scale | Stop | Ousted | RootInDoubt


class Launch(NamedTuple):
    worker: int
    avoid: tuple[str, ...]


class Kill(NamedTuple):
    worker: int


class SetAside(NamedTuple):
    """It will never train, and lives on only so that no other worker is given its GPU."""

    worker: int


class Send(NamedTuple):
    workers: Sequence[int]
    message: ToWorker


class Log(NamedTuple):
    kind: str
    fields: dict[str, Any]
    # For the user's terminal.
    warning: str = ""


class End(NamedTuple):
    # Whose function has returned, by rank.
    finishers: Sequence[int] = ()
    error: str = ""
    traceback: str = ""
    # It was asked to stop.
    stopped: bool = False


Action = Launch | Kill | SetAside | Send | Log | End
