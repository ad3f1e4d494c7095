"""Where the time went. Every second of a run is booked once, to one use."""

TRAINING, STALL, REDONE, RECOVERY, RESCALING, START_UP, ENDING = USES = (
    "training",
    "stall",
    "redone",
    "recovery",
    "rescaling",
    "start-up",
    "ending",
)


class Clock:
    """It shows the seconds for which the job has run. It stands still between runs, and never goes back."""

    def __init__(self) -> None:
        self.now = self.booked = 0.0
        self.seconds = dict.fromkeys(USES, 0.0)
        self._wall: float | None = None
        # A stall that lies in the time which is not booked yet.
        self._owed = 0.0

    def read(self, wall: float) -> None:
        if self._wall is not None and wall > self._wall:
            self.now += wall - self._wall
        self._wall = wall

    def stop(self) -> None:
        self._wall, self._owed = None, 0.0

    def book(self, use: str, until: float) -> None:
        if (seconds := until - self.booked) <= 0:
            return
        if self._owed:
            stall = min(self._owed, seconds)
            self.seconds[STALL] += stall
            self._owed, seconds = self._owed - stall, seconds - stall
        self.seconds[use] += seconds
        self.booked = until

    def stall(self, seconds: float, within: str | None) -> None:
        """A save tells of its stall when it is done, by when that time may have been booked to the use `within`."""
        moved = min(seconds, self.seconds[within]) if within else 0.0
        if within:
            self.seconds[within] -= moved
            self.seconds[STALL] += moved
        self._owed += seconds - moved

    def with_the_rest(self, use: str, wall: float | None) -> dict[str, float]:
        """As if all were booked, up to `wall` or the last reading."""
        rest = self.now - self.booked + (0 if wall is None or self._wall is None else max(wall - self._wall, 0))
        stall = min(self._owed, rest)
        return self.seconds | {use: self.seconds[use] + rest - stall, STALL: self.seconds[STALL] + stall}
