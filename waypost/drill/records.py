"""The files by which a drill and its program talk, in the drill's folder."""

import os
import uuid
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

ORDERS_FILE = "orders.json"
# In the folder of each run: the `Seen` and `Restored` records, and a root with a copy of every checkpoint.
SEEN, RESTORED, COPIES = "seen", "restored", "copies"
# The run that follows the kill.
RESUMED = "resumed"

Role = Literal["scheduler", "optimizer", "module", "object", "loader", "tensors"]


class Orders(Struct, frozen=True):
    # The folder of this run.
    run: str
    # After so many checkpoints the program stands still.
    stop_after: int
    # The step at which the run before was killed. To save it once more is no progress.
    resumes: int | None
    # Whether variables are to be compared within a tolerance, for which digests are of no use.
    with_sums: bool
    timeout: float


class Variable(Struct, frozen=True):
    """Something that the program holds outside its state."""

    name: str
    # The file and the function.
    where: str
    kind: str
    role: Role
    # Of all of it, and of all but the elements of its floating-point tensors.
    digest: str
    exact_digest: str
    # Of those elements: how many, their sum, and the sum of their magnitudes. None unless asked for and finite.
    sums: tuple[int, float, float] | None
    # The name of another that holds all its tensors, as a model does those of a loop over its parameters.
    within: str | None = None


class Seen(Struct, frozen=True):
    """One rank's record of one checkpoint."""

    number: int
    # Its number among those that count towards `stop_after`.
    counted: int
    step: int | None
    rank: int
    ranks: int
    root: str
    copy: str
    variables: list[Variable]
    healthy: bool


class Restored(Struct, frozen=True):
    root: str
    found: bool
    level: str | None


def orders_in(drill: Path) -> Orders:
    return msgspec.json.decode((drill / ORDERS_FILE).read_bytes(), type=Orders)


def post(folder: Path, record: Seen | Restored) -> None:
    path = folder / uuid.uuid4().hex
    path.write_bytes(msgspec.json.encode(record))
    os.replace(path, path.with_suffix(".json"))
