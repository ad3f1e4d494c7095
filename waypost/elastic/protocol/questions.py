"""What the commands ask a running job's driver, and its answer."""

from typing import Any

from waypost.elastic.protocol import Message


class AskStatus(Message, frozen=True):
    """From `waypost status`."""


class AskScale(Message, frozen=True):
    """From `waypost scale`. With no `least`, the minimum stays as it is, and `most` may not go below it."""

    most: int
    least: int | None = None


class AskDrain(Message, frozen=True):
    node: str  # a node's id or the start of one, its address or its host name


class AskUndrain(Message, frozen=True):
    node: str


class AskSave(Message, frozen=True):
    """From `waypost save`. It is answered once the root has the steps so far, or after `seconds`."""

    seconds: float


class AskStop(Message, frozen=True):
    """From `waypost stop`. It is answered once the job has ended, or after `seconds`."""

    seconds: float


class AskEvents(Message, frozen=True):
    """From `waypost report`: a part of this run's event log, from that byte on."""

    offset: int = 0


class Answer(Message, frozen=True):
    report: dict[str, Any] = {}
    error: str = ""
    is_failure: bool = False  # the error is the job's, and no fault of the question


Question = AskStatus | AskScale | AskDrain | AskUndrain | AskSave | AskStop | AskEvents
