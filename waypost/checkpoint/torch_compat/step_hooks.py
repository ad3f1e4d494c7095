"""Hooks around the step of every optimizer in the process."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Hook = Callable[[torch.optim.Optimizer], None]


def around_steps(before: Hook, after: Hook) -> list[RemovableHandle]:
    """The hooks run as plain Python even if the step is compiled."""
    # The public form imports the compiler at once, which would cost a program with no optimizer over a second.
    uncompiled: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
    return [
        register_optimizer_step_pre_hook(uncompiled(lambda optimizer, *_: before(optimizer))),
        register_optimizer_step_post_hook(uncompiled(lambda optimizer, *_: after(optimizer))),
    ]
