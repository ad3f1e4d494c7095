"""The insides of optimizers, schedulers and gradient scalers, and hooks around steps and gradient clipping."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from waypost.checkpoint.torch_compat import require

# Where SequentialLR and ChainedScheduler keep their parts, as an attribute and in `state_dict()`.
INNER_SCHEDULERS = "_schedulers"
# Where a GradScaler keeps its scale, once it has been used.
SCALE = "_scale"
_STATE_HOOKS = [f"_optimizer_{load}state_dict_{when}_hooks" for load in ("", "load_") for when in ("pre", "post")]
Hook = Callable[[Optimizer], None]

# What is called before and after each `GradScaler.step` and DeepSpeed step, by the id of its handle.
_scaler_hooks: OrderedDict[int, tuple[Hook, Hook]] = OrderedDict()
# The ids of the optimizers that are within `as_one_step`.
_in_larger_step: set[int] = set()
# The GradScalers that have scaled a loss since `take_used_scalers` was last called.
_used_scalers: WeakSet[torch.amp.GradScaler] = WeakSet()


def has_state_hooks(optimizer: Optimizer) -> bool:
    # A wrapper that never calls `Optimizer.__init__` has no such tables, and so can have no hooks.
    return any(getattr(optimizer, name, None) for name in _STATE_HOOKS)


def is_capturable_by_compile(optimizer: Optimizer) -> bool:
    """Whether the groups are capturable only because `torch.compile` made them so. Its steps still run hooks."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    is_compiled = all(hasattr(parameter, "_dynamo_static_input_type") for parameter in parameters)
    return is_compiled and not getattr(optimizer, "defaults", {}).get("capturable")


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return bool(zero_redundancy_optimizer._overlap_with_ddp)


def is_in_backward() -> bool:
    """Whether the caller is a hook of a backward pass, as an optimizer's step may be."""
    return bool(torch._C._current_graph_task_id() != -1)


def has_scheduler(optimizer: Optimizer) -> bool:
    """Whether an LR scheduler was made for the optimizer. Of torch's own, only ReduceLROnPlateau goes unnoticed."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    return getattr(scheduler, INNER_SCHEDULERS, ())


def without_annealing_function(state: Any) -> Any:
    """A scheduler's state without the function that SWALR has in it in torch 2.9. Its constructor sets that again."""
    if not isinstance(state, dict):
        return state
    kept = {key: value for key, value in state.items() if not (key == "anneal_func" and callable(value))}
    if INNER_SCHEDULERS in kept:
        kept[INNER_SCHEDULERS] = [*map(without_annealing_function, kept[INNER_SCHEDULERS])]
    return kept


@contextmanager
def shared_rates_kept(scheduler: Any) -> Iterator[None]:
    """Around a scheduler's `load_state_dict`, keep base rates that are the optimizer's own `lr` tensor.

    In torch 2.9, SequentialLR shares that tensor with its inner schedulers. The schedule depends on the sharing, so a
    loaded copy would give a resumed run other learning rates.
    """
    shared = [
        (inner, name, number, rate)
        for inner in inner_schedulers(scheduler)
        for name in ("base_lrs", "_last_lr")
        for number, rate in enumerate(getattr(inner, name, ()))
        if isinstance(rate, Tensor) and rate is inner.optimizer.param_groups[number]["lr"]
    ]
    yield
    for inner, name, number, rate in shared:
        getattr(inner, name)[number] = rate


def milestones_of(scheduler: object) -> Sequence[int] | None:
    """The steps at which a SequentialLR changes over. None for other schedulers."""
    return getattr(scheduler, "_milestones", None)


def is_mid_step(scaler: Any) -> bool:
    """Whether a GradScaler has unscaled or stepped since its last `update()`."""
    return bool(scaler._per_optimizer_states)


def take_used_scalers() -> list[torch.amp.GradScaler]:
    """The GradScalers that have scaled a loss since the last call. The program need not have put them in its state."""
    used = [*_used_scalers]
    _used_scalers.clear()
    return used


def has_unscaled(scaler: Any) -> bool:
    """Whether a GradScaler has unscaled the gradients of any optimizer since its last `update()`."""
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def allow_update(scaler: Any) -> None:
    """Let `update()` pass although the scaler has not stepped, by a finding of no overflow for no optimizer."""
    nothing = scaler.scale(torch.zeros((), device=device_type_of(scaler)))
    scaler._per_optimizer_states[id(scaler)]["found_inf_per_device"] = {nothing.device: nothing}


def forget_step(scaler: Any) -> None:
    """Make a GradScaler ready for the next step, as `update()` does, and leave its scale alone."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def device_type_of(scaler: Any) -> str:
    device_type: str = scaler._device
    return device_type


def check_before_clipping(check: Callable[[Sequence[Tensor]], None]) -> None:
    """Patch `clip_grad_norm_`, for the life of the process, to call `check(parameters)` before it clips."""
    # `clip_grad_norm_` looks this helper up at each call, so the patch holds however the program imported it.
    scale = require(clip_grad, "_clip_grads_with_norm_", "to notice clipping by a partial norm")

    def checked(parameters: Sequence[Tensor], *arguments: Any, **keywords: Any) -> None:
        check(parameters)
        scale(parameters, *arguments, **keywords)

    vars(clip_grad)["_clip_grads_with_norm_"] = checked


def around_steps(before: Hook, after: Hook) -> list[RemovableHandle]:
    """Call `before` ahead of each optimizer step's writes, and `after` once it is done. Neither is ever compiled.

    A step that a GradScaler skips counts too, because the program goes on as after any other, and may update an EMA.
    So under a scaler each hook may be called twice for one step.
    """
    before, after = _outside_larger_steps(before), _outside_larger_steps(after)
    # `torch.compiler.disable` imports the compiler at once, which would cost a program with no optimizer over a second.
    uncompiled: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable
    plain_before = uncompiled(lambda optimizer: before(optimizer))
    stepped: WeakSet[Optimizer] = WeakSet()

    def pre_hook(optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Lightning runs forward and backward in the closure, so `before` is put off until that returns. Only torch's
        # own optimizers are known to write nothing before they call the closure.
        if keywords.get("closure") is None or not type(optimizer).step.__module__.startswith("torch.optim."):
            return before(optimizer)

        def closure() -> Any:
            loss = keywords["closure"]()
            plain_before(optimizer)
            return loss

        return arguments, keywords | {"closure": closure}

    def post_hook(optimizer: Optimizer, *_: Any) -> None:
        stepped.add(optimizer)
        after(optimizer)

    def after_scaler(optimizer: Optimizer) -> None:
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


@contextmanager
def as_one_step(optimizer: Optimizer) -> Iterator[None]:
    """Call the hooks of `around_steps` around this block, and not around the optimizer's steps within it."""
    hooks = list(_scaler_hooks.values())
    for before, _ in hooks:
        before(optimizer)
    _in_larger_step.add(id(optimizer))
    try:
        yield
    finally:
        _in_larger_step.discard(id(optimizer))
    for _, after in hooks:
        after(optimizer)


def _outside_larger_steps(hook: Hook) -> Hook:
    return lambda optimizer: None if id(optimizer) in _in_larger_step else hook(optimizer)


@cache
def _patch_scaler() -> None:
    """Patch `GradScaler.step`, which has no hooks of its own, to call `_scaler_hooks`, and `scale` to note its use."""
    real, real_scale = torch.amp.GradScaler.step, torch.amp.GradScaler.scale

    @wraps(real_scale)
    def scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _used_scalers.add(self)
        return real_scale(self, outputs)

    @wraps(real)
    def step(self: torch.amp.GradScaler, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        # A disabled scaler skips no step, and may be given a closure that should overlap with staging.
        hooks = list(_scaler_hooks.values()) if self.is_enabled() else []
        for before, _ in hooks:
            before(optimizer)
        result = real(self, optimizer, *arguments, **keywords)
        for _, after in hooks:
            after(optimizer)
        return result

    torch.amp.GradScaler.step, torch.amp.GradScaler.scale = step, scale  # type: ignore[method-assign]
