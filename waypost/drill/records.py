"""The records that a drill and its program exchange, as files in the drill's folder."""

import os
import uuid
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

ORDERS_FILE = "orders.json"
# In the folder of each run: the records of its checkpoints and restores, and a root with a copy of every checkpoint.
SEEN, RESTORED, COPIES = "seen", "restored", "copies"
# The run that follows the kill.
RESUMED = "resumed"

VariableKind = Literal["scheduler", "optimizer", "module", "object", "loader", "tensors"]


class RunOrders(Struct, frozen=True):
    """What the drill tells the program about the present run."""

    run: str  # the folder of this run
    stop_after: int  # after so many checkpoints the program waits to be killed
    # The step at which the run before was killed. Saving that step again does not count as a checkpoint.
    resumes: int | None
    with_sums: bool  # whether variables are to be compared within a tolerance, for which digests are of no use
    timeout: float


class Variable(Struct, frozen=True):
    """Something that the program holds outside its state."""

    name: str
    where: str  # the file and the function
    kind: str
    role: VariableKind
    digest: str
    exact_digest: str  # a digest that leaves out the elements of floating-point tensors
    # Of those elements: how many, their sum, and the sum of their magnitudes. None unless asked for and finite.
    sums: tuple[int, float, float] | None
    # The name of another variable that holds all its tensors, as a model holds those of a list of its parameters.
    within: str | None = None


class RankRecord(Struct, frozen=True):
    """One rank's record of one checkpoint."""

    number: int
    counted: int  # its number among those that count towards `stop_after`
    step: int | None
    rank: int
    ranks: int
    root: str
    copy: str
    variables: list[Variable]
    healthy: bool


class RestoreRecord(Struct, frozen=True):
    root: str
    found: bool
    level: str | None


def orders_in(drill: Path) -> RunOrders:
    return msgspec.json.decode((drill / ORDERS_FILE).read_bytes(), type=RunOrders)


def post(folder: Path, record: RankRecord | RestoreRecord) -> None:
    path = folder / uuid.uuid4().hex
    path.write_bytes(msgspec.json.encode(record))
    os.replace(path, path.with_suffix(".json"))
