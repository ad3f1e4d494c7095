"""Checking a Checkpointer's options, so that a mistake is named before anything starts."""

import os
from typing import Any

from waypost.errors import UsageError
from waypost.runtime.deadlines import checked_timeout
from waypost.universal_format.storage import local_path


def count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
    return value


def seconds(name: str, value: Any) -> float | None:
    return None if value is None else float(checked_timeout(value, name))


def folder(name: str, value: Any) -> str:
    return local_path(name, value)


def node(value: Any) -> str | None:
    if value is None:
        return os.environ.get("WAYPOST_NODE") or None
    if type(value) not in (str, int) or value == "":
        raise UsageError(f"node must be a name or a number, not {value!r}")
    return str(value)
