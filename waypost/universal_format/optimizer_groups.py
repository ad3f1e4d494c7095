"""How a manifest stores one parameter group of an optimizer, at `<optimizer>/param_groups/<key>`."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from waypost.universal_format.checksums import checksum_of


class GroupRecord(Struct, frozen=True):
    """A stored parameter group. A save and a conversion write the same record."""

    # The group's position in `optimizer.param_groups`.
    index: int
    # The optimizer's class name, if it is one of torch's.
    kind: str | None
    # Full names, or "#<position>" for a parameter that belongs to no saved module.
    parameters: list[str]
    options: dict[str, Any]
    # The shapes of the numbered parameters, which have no entry of their own to compare with.
    shapes: dict[str, list[int]] = {}
    # The source format numbered the parameters, and their shapes do not tell them apart.
    is_ambiguous: bool = False

    @property
    def key(self) -> str:
        """Ranks with the same parameters in a group give it the same key, and pipeline stages different ones."""
        return f"{self.index}-{checksum_of('/'.join(self.parameters).encode(errors='surrogatepass'))}"

    def encode(self, *, keep_empty_shapes: bool = False) -> dict[str, Any]:
        """The value to store. Options are not copied, so that tensors among them can become entries."""
        stored = {"index": self.index, "type": self.kind, "params": self.parameters, "options": self.options}
        if self.shapes or keep_empty_shapes:
            stored["shapes"] = self.shapes
        if self.is_ambiguous:
            stored["ambiguous"] = True
        return stored

    @classmethod
    def decode(cls, stored: Any) -> "GroupRecord":
        """The reverse of `encode`. Raises TypeError, KeyError or ValueError if `stored` is no such record."""
        required = stored["index"], stored["type"], list(stored["params"]), dict(stored["options"])
        return cls(*required, dict(stored.get("shapes", {})), stored.get("ambiguous") is True)


def options_of(param_group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters in one of torch's `param_groups`, without its lists of parameters."""
    return {key: value for key, value in param_group.items() if key not in ("params", "param_names")}
