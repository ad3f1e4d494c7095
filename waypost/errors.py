"""Every error that waypost raises on purpose."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import islice
from typing import Any

from waypost.redaction import safe_cause, safe_line, safe_text


class ErrorCode(Enum):
    """A cause that code acts on and that the error's class does not tell. It travels between ranks with the class."""

    # Another job has taken the root from this one, for good.
    TAKEN_OVER = auto()
    NO_EXCLUSIVE_CREATE = auto()
    # A value that belongs to one rank, such as a loader's position, does not fit.
    PER_RANK_MISMATCH = auto()


class WaypostError(Exception):
    """The base of every error that waypost raises. The message says what went wrong, where, and what to do.

    It never holds a URL's password or token, nor a control code from a name in a checkpoint. A collective call raises
    the same error on every rank.

    Example:
        try:
            weights = waypost.load("runs/a", step=500)
        except waypost.NotFoundError:
            weights = waypost.load("runs/a")
        except waypost.WaypostError as error:
            sys.exit(f"cannot load the weights: {error}")
    """

    def __init__(self, *args: object, code: ErrorCode | None = None) -> None:
        super().__init__(*(safe_text(arg) if isinstance(arg, str) else arg for arg in args))
        self.code = code


class UsageError(WaypostError, ValueError):
    """An argument or a call that cannot be right."""


class StateError(WaypostError):
    """The state holds something that cannot be stored, or its shards and replicas do not add up."""


class TornError(StateError):
    """A tensor on a device was written while it was being saved. That checkpoint is dropped.

    Later saves block until they have copied the state. Call `Checkpointer.fence` before such a write.
    """


class MismatchError(WaypostError):
    """The checkpoint does not fit the state it is restored into."""


class NotFoundError(WaypostError):
    """There is no such checkpoint, step or name."""


class CorruptError(WaypostError):
    """Stored bytes are missing, damaged or malformed."""


class FormatVersionError(WaypostError):
    """The checkpoint needs a newer release of waypost."""


class UnsupportedError(WaypostError):
    """The checkpoint is a variant that cannot be converted, or the target format cannot hold it."""


class SpecError(UsageError):
    """A spec has a mistake, or lacks a parameter."""


class StorageError(WaypostError):
    """The store refused or failed an operation."""


class UnusableStoreError(StorageError):
    """The store cannot work as it is set up, so trying again later would not help."""


class FencedError(WaypostError):
    """A newer writer has claimed the root, so this one can never commit again."""


class DeadlineError(WaypostError, TimeoutError):
    """A store or another rank made no progress in time."""


class PeerError(WaypostError):
    """Another rank left, or the ranks can no longer reach each other."""


class RecoveryError(WaypostError):
    """Layers are lost, and no permitted source has them."""


class DivergenceError(WaypostError):
    """The training has diverged, and rolling back has not helped."""


class JobError(WaypostError):
    """An elastic job has given up. `events` is its event log."""

    events: Sequence[dict[str, Any]] = ()


class JobStoppedError(JobError):
    """An elastic job was told to stop before its end. The same command resumes it."""


def reworded(error: WaypostError, message: str) -> WaypostError:
    """An error with another message, but with the same public class and code."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    copy: WaypostError = kind(message, code=error.code)
    return copy


def encode_error(error: WaypostError) -> bytes:
    """For another process: the public class, the code and the message."""
    kind, code = type(reworded(error, "")).__name__, error.code.name if error.code else "-"
    return f"{kind} {code} {error}".encode(errors="replace")


def decode_error(data: bytes) -> WaypostError:
    name, code, message = data.decode().split(" ", 2)
    kind = globals().get(name)
    kind = kind if isinstance(kind, type) and issubclass(kind, WaypostError) else WaypostError
    return kind(message, code=ErrorCode.__members__.get(code))


def as_waypost_error(error: BaseException) -> WaypostError:
    """`error` itself if it is one of ours; otherwise one of ours with `error` as its cause."""
    if isinstance(error, WaypostError):
        return error
    wrapped = WaypostError(f"{type(error).__name__}: {error}")
    wrapped.__cause__ = safe_cause(error)
    return wrapped


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """A list that is short enough for a message."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(map(safe_line, shown[:limit])) + rest


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message that suggests the closest of `known`; empty if none is close."""
    from difflib import get_close_matches

    close = get_close_matches(name[:500], list(islice(known, 5000)), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
