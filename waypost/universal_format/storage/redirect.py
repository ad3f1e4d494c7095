"""The hook by which `waypost drill` keeps a program from writing to its real root."""

from typing import Protocol


class Redirect(Protocol):
    def resolve(self, location: str) -> str:
        """The location that `open_storage` opens in place of this one."""

    def check_may_claim(self, url: str) -> None:
        """Raise if this process must not become the writer of that root."""


# None unless this process runs under a drill.
active: Redirect | None = None
