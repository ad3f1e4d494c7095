"""The insides of optimizers, their schedulers and gradient scalers, and the patch to gradient clipping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from waypost.checkpoint.torch_compat.features import require

# Where SequentialLR and ChainedScheduler keep their parts, as an attribute and in `state_dict()`.
INNER_SCHEDULERS = "_schedulers"
# Where a GradScaler keeps its scale, once it has been used.
SCALE = "_scale"
_STATE_HOOKS = [
    f"_optimizer_{call}_{when}_hooks" for call in ("state_dict", "load_state_dict") for when in ("pre", "post")
]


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


def device_type_of(scaler: Any) -> str:
    device_type: str = scaler._device
    return device_type


def check_before_clipping(check: Callable[[Sequence[Tensor]], None]) -> None:
    """Patch `clip_grad_norm_`, for the life of the process, to call `check(parameters)` before it clips.

    The patch is to a helper that `clip_grad_norm_` looks up at each call, so it holds however that was imported.
    """
    scale = require(clip_grad, "_clip_grads_with_norm_", "to notice clipping by a partial norm")

    def checked(parameters: Sequence[Tensor], *arguments: Any, **keywords: Any) -> None:
        check(parameters)
        scale(parameters, *arguments, **keywords)

    vars(clip_grad)["_clip_grads_with_norm_"] = checked
