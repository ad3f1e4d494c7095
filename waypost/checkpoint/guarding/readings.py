"""Measuring a step: the loss and gradient norm of all ranks, in one all-reduce."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from numbers import Real
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.state.placement import is_shard
from waypost.checkpoint.torch_compat.tensors import is_dtensor, local_of, sparse_parts
from waypost.errors import DeadlineError, PeerError, UsageError
from waypost.recovery.guard import Reading

Number = Tensor | float


def mean_of(name: str, value: Any) -> Number | None:
    """One number for what the program gave as `name`. It does not wait for the device."""
    if isinstance(value, list | tuple):
        # A pipeline's schedule fills a list with the microbatches' losses, and only on the last stage.
        means = [mean for item in value if (mean := mean_of(name, item)) is not None]
        return sum(means) / len(means) if means else None
    if isinstance(value, Tensor) and not value.is_complex():
        whole: Any = value.detach()
        return (whole.full_tensor() if is_dtensor(whole) else whole).double().mean() if whole.numel() else None
    if value is None or (isinstance(value, Real) and not isinstance(value, bool)):
        return None if value is None else float(value)
    raise UsageError(f"{name} must be a tensor, a number or None, not {type(value).__name__}")


def squared_norm(parameters: Iterable[Tensor], ranks: int) -> Number | None:
    """This rank's part of the gradients' squared norm, such that the mean over all `ranks` is the whole."""
    groups: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        shards = _shards_of(gradient) if is_dtensor(gradient) else ranks if is_shard(parameter) else 1
        local = local_of(gradient)
        local = sparse_parts(local)[1] if local.is_sparse else local
        groups[local.device, local.dtype, shards].append(local)
    squares = [_squares(tensors) * shards for (*_, shards), tensors in groups.items()]
    return torch.stack([one.to(squares[0].device) for one in squares]).sum() if squares else None


def _shards_of(gradient: Any) -> int:
    sizes = zip(gradient.placements, gradient.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if not placement.is_replicate())


def _squares(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].dtype is torch.float16:
        # The norm of finite gradients may be beyond this type's range.
        tensors = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]
    norm: Tensor = torch.nn.utils.get_total_norm(tensors)
    return norm.double().square()


def global_reading(
    engine: Engine, step: int, loss: Number | None, squares: Number | None, *, may_overflow: bool
) -> Reading:
    """Collective. The mean loss of the ranks that have one, and the norm. It is None after a scaler's overflow."""
    own = [0.0 if loss is None else loss, loss is not None, 0.0 if squares is None else squares, squares is not None]
    loss_sum, losses, squares_sum, norms, scalers, steps = _sum_over_ranks(engine, [*own, may_overflow, step])
    if steps != step * engine.size:
        raise UsageError(f"rank {engine.rank} is checking step {step} and others are not; all must call check alike")
    norm = math.sqrt(squares_sum / norms) if norms else None
    has_overflowed = norm is not None and scalers and not math.isfinite(norm)
    return Reading(loss_sum / losses if losses else None, None if has_overflowed else norm)


def _sum_over_ranks(engine: Engine, numbers: Sequence[Number]) -> list[float]:
    if engine.size == 1:
        return [float(number) for number in numbers]
    group, timeout = engine.options.group, engine.options.timeout
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    if device == "cpu":
        total = torch.tensor([float(number) for number in numbers], dtype=torch.float64, device=device)
    else:
        # The program may have put its tensors on a device that is not the current one.
        place = next((it.device for it in numbers if isinstance(it, Tensor) and it.device.type == device), device)
        parts = (
            it.to(place) if isinstance(it, Tensor) else torch.full((), it, dtype=torch.float64, device=place)
            for it in numbers
        )
        total = torch.stack(list(parts))
    began = monotonic()
    try:
        dist.all_reduce(total, group=group, async_op=True).wait(timedelta(seconds=timeout))
    except RuntimeError as error:
        if monotonic() - began < timeout:
            raise PeerError(f"while checking a step: {error}") from error
        raise DeadlineError(
            f"while checking a step: not all ranks have called check within {timeout:g} s. Every rank must, "
            "with no arguments if it has no loss; raise timeout= if one is only slow"
        ) from error
    return total.tolist()
