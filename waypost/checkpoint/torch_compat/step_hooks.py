"""Hooks around the step of every optimizer in the process."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

Hook = Callable[[torch.optim.Optimizer], None]

# What is called before and after each `GradScaler.step`, by the id of its handle.
_scaler_hooks: OrderedDict[int, tuple[Hook, Hook]] = OrderedDict()


def around_steps(before: Hook, after: Hook) -> list[RemovableHandle]:
    """Call `before` ahead of each optimizer step's writes, and `after` once it is done. Neither is ever compiled.

    A step that a GradScaler skips counts too, because the program goes on as after any other, and may update an EMA.
    So under a scaler each hook may be called twice for one step.
    """
    # `torch.compiler.disable` imports the compiler at once, which would cost a program with no optimizer over a second.
    uncompiled: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
    plain_before = uncompiled(lambda optimizer: before(optimizer))
    stepped: WeakSet[torch.optim.Optimizer] = WeakSet()

    def pre_hook(optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Lightning runs forward and backward in the closure, so `before` is put off until that returns. Only torch's
        # own optimizers are known to write nothing before they call the closure.
        if keywords.get("closure") is None or not type(optimizer).step.__module__.startswith("torch.optim."):
            return before(optimizer)

        def closure() -> Any:
            loss = keywords["closure"]()
            plain_before(optimizer)
            return loss

        return arguments, keywords | {"closure": closure}

    def post_hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        stepped.add(optimizer)
        after(optimizer)

    def after_scaler(optimizer: torch.optim.Optimizer) -> None:
        # Until a step has really run, the weights and their averages stand still, and the optimizer has no state.
        if optimizer in stepped:
            after(optimizer)

    _patch_scaler()
    for_scalers = RemovableHandle(_scaler_hooks)
    _scaler_hooks[for_scalers.id] = plain_before, uncompiled(after_scaler)
    return [
        register_optimizer_step_pre_hook(uncompiled(pre_hook)),
        register_optimizer_step_post_hook(uncompiled(post_hook)),
        for_scalers,
    ]


@cache
def _patch_scaler() -> None:
    """Patch `GradScaler.step`, which has no hooks of its own, to call `_scaler_hooks`."""
    real = torch.amp.GradScaler.step

    @wraps(real)
    def step(self: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
        # A disabled scaler skips no step, and may be given a closure that should overlap with staging.
        hooks = list(_scaler_hooks.values()) if self.is_enabled() else []
        for before, _ in hooks:
            before(optimizer)
        result = real(self, optimizer, *arguments, **keywords)
        for _, after in hooks:
            after(optimizer)
        return result

    torch.amp.GradScaler.step = step  # type: ignore[method-assign]
