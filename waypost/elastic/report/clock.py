"""Where the time went. Every second of a run is booked once, to one use."""

USES = "training", "stall", "redone", "recovery", "rescaling", "start-up", "ending"
TRAINING, STALL, REDONE, RECOVERY, RESCALING, START_UP, ENDING = USES


class TimeAccount:
    """Books the job's running time to uses. `now` stands still between runs, and never goes back."""

    def __init__(self) -> None:
        self.now = self.booked = 0.0
        self.seconds = dict.fromkeys(USES, 0.0)
        self._wall: float | None = None
        self._pending_stall = 0.0  # stall seconds within the time that is not booked yet

    def read(self, wall: float) -> None:
        if self._wall is not None and wall > self._wall:
            self.now += wall - self._wall
        self._wall = wall

    def stop(self) -> None:
        self._wall, self._pending_stall = None, 0.0

    def book(self, use: str, until: float) -> None:
        """Book the time from the last booking up to `until` to `use`."""
        if (seconds := until - self.booked) <= 0:
            return
        if self._pending_stall:
            stall = min(self._pending_stall, seconds)
            self.seconds[STALL] += stall
            self._pending_stall, seconds = self._pending_stall - stall, seconds - stall
        self.seconds[use] += seconds
        self.booked = until

    def stall(self, seconds: float, within: str | None) -> None:
        """Book a save's stall. It is logged when the save ends, so its time may already be booked to `within`."""
        moved = min(seconds, self.seconds[within]) if within else 0.0
        if within:
            self.seconds[within] -= moved
            self.seconds[STALL] += moved
        self._pending_stall += seconds - moved

    def with_the_rest(self, use: str, wall: float | None) -> dict[str, float]:
        """The seconds by use, with the unbooked time up to `wall`, or the last reading, counted as `use`."""
        rest = self.now - self.booked + (0 if wall is None or self._wall is None else max(wall - self._wall, 0))
        stall = min(self._pending_stall, rest)
        return self.seconds | {use: self.seconds[use] + rest - stall, STALL: self.seconds[STALL] + stall}
