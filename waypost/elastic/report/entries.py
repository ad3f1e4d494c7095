"""The fields of an event that reports use, with their types checked once. Any other field is passed over."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]


class Entry(Struct, gc=False):
    time: Annotated[float, Meta(ge=0, le=1e11)]
    event: str
    step: Count = 0
    message: str = ""
    job: str = ""
    mode: str = ""
    replica_size: Count | None = None
    root: str | None = None
    outcome: str = ""
    error: str | float = ""  # of a failed audit, its size
    why: str = ""
    traceback: str = ""
    stack: str = ""
    worker: Count | None = None
    rank: Count | None = None
    replica: Count | None = None
    host: str = ""
    # By the kind of event: a count, the workers' numbers, or those by stage.
    workers: Count | list[Count | list[Count]] = 0
    least: Count = 0
    most: Count = 0
    purpose: str = ""
    to: Count = 0
    cause: str | None = None
    tries: Count = 1
    samples: str | None = None
    left_out: tuple[Count, Count] | None = None  # the first step, and the one after the last
    # How many workers an audit has compared.
    exact: Count = 0
    inexact: Count = 0
    seconds: Amount | None = None
    stall_seconds: Amount = 0.0
    level: str | None = None
    levels: list[str] | None = None  # none in the logs of earlier releases
    methods: list[str] = []
    ratio: Amount = 0.0
    metrics: dict[str, Any] = {}
    name: str = ""
    fields: dict[str, Any] = {}


_decode = msgspec.json.Decoder(Entry).decode


def entry_of(event: Mapping[str, Any]) -> Entry | None:
    try:
        return msgspec.convert(event, Entry)
    except ValueError:
        return None


def entry_in(line: bytes) -> Entry | None:
    """The entry in a line of the log; None if the line is torn, or is no event."""
    with suppress(ValueError, RecursionError):
        return _decode(line)
    # Python writes what msgspec refuses: NaN in a list, and the lone surrogates of a file name that is not UTF-8.
    with suppress(ValueError, RecursionError):
        return entry_of(json.loads(line))
    return None


def number_in(value: object) -> float | None:
    """A logged value as a number, or None. NaN and infinity are logged as text."""
    if type(value) is float:
        return value
    if (type(value) is int and abs(value) < 1e300) or value in ("nan", "inf", "-inf"):
        return float(value)
    return None
