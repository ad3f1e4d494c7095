"""A higher learning rate for repaired layers."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

LR_BOOST = 1.1


class Boost:
    """Steps some of an optimizer's parameters at `factor` times their group's learning rate.

    The boosted parameters have groups of their own only inside `step()`. So a scheduler neither wipes the boost out nor
    compounds it, and it is not in the optimizer's state dict. Discard an optimizer whose `step` has raised.

    Args:
        optimizer: The optimizer, which gets a hook before and after its step.
        factor: What the learning rate is multiplied by.

    Example:
        boost = recovery.Boost(optimizer)
        boost.add(layers[2].parameters())
    """

    def __init__(self, optimizer: "Optimizer", factor: float = LR_BOOST) -> None:
        self._factor = factor
        self._boosted: dict[int, Tensor] = {}
        self._original_groups: list[dict[str, Any]] | None = None
        self._depth = 0
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)

    def add(self, parameters: Iterable["Tensor"]) -> None:
        """Boost more parameters, until `clear`.

        Args:
            parameters: Parameters of the optimizer. One that is added twice is boosted once.
        """
        self._boosted |= {id(parameter): parameter for parameter in parameters}

    def clear(self) -> None:
        """Stop boosting all parameters."""
        self._boosted = {}

    def _split(self, optimizer: "Optimizer", *_: Any) -> None:
        # A subclass's step may call its parent's, and with it the hooks.
        self._depth += 1
        if self._original_groups is not None or not self._boosted:
            return
        self._original_groups, optimizer.param_groups = optimizer.param_groups, []
        for group in self._original_groups:
            for is_boosted, lr in ((False, group["lr"]), (True, group["lr"] * self._factor)):
                members = [p for p in group["params"] if (id(p) in self._boosted) == is_boosted]
                optimizer.param_groups.append(group | {"params": members, "lr": lr})

    def _join(self, optimizer: "Optimizer", *_: Any) -> None:
        self._depth -= 1
        if self._original_groups is None or self._depth:
            return
        # Some optimizers count their steps in the group.
        for group, stepped in zip(self._original_groups, optimizer.param_groups[::2], strict=True):
            group.update(stepped | {"params": group["params"]})
        optimizer.param_groups, self._original_groups = self._original_groups, None
