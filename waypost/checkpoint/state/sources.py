"""The data sources in a state, such as `waypost.DataLoader`, which a rollback moves past the steps it leaves out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from waypost.checkpoint.state.containers import members_of
from waypost.universal_format.manifest import name_of


@runtime_checkable
class DataSource(Protocol):
    """A position in the data that can be noted in a few integers, and moved forward to later."""

    def mark(self) -> Sequence[int]:
        """The position. It costs nothing, is equal on all ranks, and holds after a restart at any world size."""

    def skip_to(self, mark: Sequence[int]) -> None:
        """Move forward to `mark`, or stay if it is not ahead. All ranks must call it."""

    def describe_since(self, mark: Sequence[int]) -> str:
        """Which samples have been handed out since `mark`, for a log. It is empty if none have."""


def sources_in(state: Mapping[Any, Any]) -> dict[str, DataSource]:
    """The state's data sources by name. It walks the state, so keep the result."""
    # By the type, since an object with a `__getattr__` may claim to have any method.
    return {name_of(path): member for path, member in members_of(state) if issubclass(type(member), DataSource)}
