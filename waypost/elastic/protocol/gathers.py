"""The messages of `job.sum` and `job.gather`. A worker gets one answer to each request, so no queue can grow."""

from waypost.elastic.protocol import Message

CHUNK_BYTES = 1 << 20
MAX_BYTES = 1 << 30  # of all the values of one call, which pass through the driver's memory

# Where a worker is in its loop: a generation, a step, and one of these stages. Places compare in the program's order.
Place = tuple[int, int, int]
# In the body of the step before, once that is committed; in the step's own body before `with step:`; and from there on.
AFTER_COMMIT, BEFORE_STEP, IN_STEP = range(3)
STAGES_PER_TRY = 2  # a step that the guard has done again in its generation goes through the last two once more
AFTER_LOOP: Place = (1 << 62, 0, 0)
RETURNED: Place = (1 << 62, 1, 0)
# A place, and how many calls the worker has made there before.
Call = tuple[Place, int]


class Gather(Message, frozen=True):
    """The worker has come to a call, and asks for work or for the result."""

    call: Call
    adds: bool
    items: int
    signature: str  # describes the call's arguments, which must be the same on all workers
    replica: int


class GatherUpload(Message, frozen=True):
    """A chunk of the value of the worker's task. The last one asks for more work, or for the result."""

    call: Call
    data: bytes
    is_last: bool


class GatherFetch(Message, frozen=True):
    """Asks for the next chunk of what `GatherData` has begun to send."""

    call: Call
    is_result: bool
    offset: int


class Passed(Message, frozen=True):
    """The worker will make no call that comes before this place. A vote says that too."""

    place: Place


class GatherTask(Message, frozen=True):
    """Run the function on these items. All workers of a replica get the same task."""

    start: int
    stop: int


class GatherData(Message, frozen=True):
    """A chunk of the result; or of the list of all tasks' sums, which the worker is to add up as its next task."""

    is_result: bool
    data: bytes
    size: int  # of all chunks together


class GatherRefused(Message, frozen=True):
    error: str


Request = Gather | GatherUpload | GatherFetch | Passed
Reply = GatherTask | GatherData | GatherRefused
