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


def is_compiled_only(optimizer: Optimizer) -> bool:
    """Whether `torch.compile`, whose steps still run their hooks, is the one that has made its groups capturable."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    is_compiled = all(hasattr(parameter, "_dynamo_static_input_type") for parameter in parameters)
    return is_compiled and not getattr(optimizer, "defaults", {}).get("capturable")


def overlaps_with_ddp(zero_redundancy_optimizer: Any) -> bool:
    return bool(zero_redundancy_optimizer._overlap_with_ddp)


def has_scheduler(optimizer: Optimizer) -> bool:
    """Whether a scheduler was made for it. Of torch's own, only ReduceLROnPlateau leaves no such mark."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    return getattr(scheduler, INNER_SCHEDULERS, ())


def without_annealing_function(state: Any) -> Any:
    """A scheduler's state. In torch 2.9 that of SWALR has a function, which its constructor has chosen."""
    if not isinstance(state, dict):
        return state
    kept = {key: value for key, value in state.items() if not (key == "anneal_func" and callable(value))}
    if INNER_SCHEDULERS in kept:
        kept[INNER_SCHEDULERS] = [*map(without_annealing_function, kept[INNER_SCHEDULERS])]
    return kept


@contextmanager
def shared_rates_kept(scheduler: Any) -> Iterator[None]:
    """Around `load_state_dict`. In torch 2.9, SequentialLR makes a tensor rate its parts' base rate too.

    The schedule then depends on their being one tensor, so a copy would send a resumed run down another.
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
    """Patch `clip_grad_norm_`, for the life of the process, so that it shows its parameters to `check` first.

    It looks this helper up at each call, however the program has imported it.
    """
    scale = require(clip_grad, "_clip_grads_with_norm_", "to notice clipping by a partial norm")

    def checked(parameters: Sequence[Tensor], *arguments: Any, **keywords: Any) -> None:
        check(parameters)
        scale(parameters, *arguments, **keywords)

    vars(clip_grad)["_clip_grads_with_norm_"] = checked
