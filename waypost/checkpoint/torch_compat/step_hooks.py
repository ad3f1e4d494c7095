"""Hooks around the step of every optimizer in the process."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Hook = Callable[[torch.optim.Optimizer], None]


def around_steps(before: Hook, after: Hook) -> list[RemovableHandle]:
    """`before` runs ahead of the step's writes. The hooks run as plain Python even if the step is compiled."""
    # The public form imports the compiler at once, which would cost a program with no optimizer over a second.
    uncompiled: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
    after_closure = uncompiled(lambda optimizer: before(optimizer))

    def pre_hook(optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Lightning runs both passes in the closure. Only torch's own steps are known to write nothing ahead of it.
        if keywords.get("closure") is None or not type(optimizer).step.__module__.startswith("torch.optim."):
            return before(optimizer)

        def closure() -> Any:
            loss = keywords["closure"]()
            after_closure(optimizer)
            return loss

        return arguments, keywords | {"closure": closure}

    return [
        register_optimizer_step_pre_hook(uncompiled(pre_hook)),
        register_optimizer_step_post_hook(uncompiled(lambda optimizer, *_: after(optimizer))),
    ]
