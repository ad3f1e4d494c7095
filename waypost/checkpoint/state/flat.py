"""Optimizers that step flat buffers, as DeepSpeed's and FSDP1's do, presented as if they stepped each parameter.

Each slot of a buffer, such as Adam's `exp_avg`, becomes a view for each parameter, which says what part of the whole
it is. The views are made anew for each save, since holding them would keep memory that the program has offloaded.
"""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

import torch
from torch.optim import Optimizer

from waypost.checkpoint.markers import SHARD_ATTRIBUTE, PerRank
from waypost.checkpoint.state import statefuls
from waypost.checkpoint.state.placement import Placement, is_ordinary, part_of
from waypost.checkpoint.state.statefuls import LiveGroup, OptimizerState
from waypost.checkpoint.torch_compat import deepspeed, fsdp1, quantised
from waypost.checkpoint.torch_compat.flat_buffers import FlatBuffer, FlatOptimizer, Span
from waypost.errors import StateError
from waypost.reshard.model.contents import MASTER, STEP
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.manifest import Path, name_of
from waypost.universal_format.optimizer_groups import options_of

# Keys of an optimizer's extra state: a DeepSpeed engine's counters, and the slots that stay as the rank has them.
ENGINE, PARTITIONS = "deepspeed", "partitions"
SCHEDULER = "scheduler"
_EXACT_IN_FLOAT32 = 1 << 24


def is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer) or deepspeed.is_wrapper(value)


def flat_optimizer(optimizer: Any) -> FlatOptimizer | None:
    """The buffers of an optimizer, or None if it steps the model's own parameters."""
    if (engine := deepspeed.engine_of(optimizer)) is not None:
        deepspeed.check_engine(engine)
        optimizer = engine.optimizer
    return deepspeed.flat_optimizer(optimizer) if deepspeed.is_wrapper(optimizer) else fsdp1.flat_optimizer(optimizer)


def read_optimizer(optimizer: Any, path: Path) -> OptimizerState | None:
    """Like `statefuls.read_optimizer`, for any value of which `is_optimizer` holds."""
    if (flat := flat_optimizer(optimizer)) is None:
        return statefuls.read_optimizer(optimizer, path)
    groups = [LiveGroup([], options_of(group)) for group in flat.inner.param_groups]
    slots: dict[int, dict[Any, Any]] = {}
    # The blocks of a quantised optimizer, say, do not end where the parameters do. All ranks use the same optimizer.
    states = [flat.inner.state.get(buffer.tensor, {}) for buffer in flat.buffers]
    every = (slot for state in states for slot in state.values() if isinstance(slot, torch.Tensor))
    if (composite := next(filter(quantised.is_composite, every), None)) is not None:
        raise StateError(
            f"{name_of(path)} keeps a {type(composite).__name__} for a flat buffer of DeepSpeed or FSDP1, which a "
            "restore could not make; use another optimizer, or FSDP2"
        )
    is_divisible = all(map(_is_divisible, flat.buffers, states))
    for buffer, state in zip(flat.buffers, states, strict=True):
        groups[buffer.group].parameters.extend(parameter for parameter, _ in buffer.members)
        slots |= _split(buffer, state if is_divisible else {})
    kept = {"layout": layout_of(flat), "state": states}
    extra = {} if is_divisible else {PARTITIONS: PerRank(kept)}
    return OptimizerState(statefuls.kind_of(flat.inner), groups, slots, extra, flat=flat)


def engine_state(optimizer: Any, path: Path, listed: Collection[int]) -> dict[str, Any]:
    """The extra state of an optimizer that a DeepSpeed engine steps. `listed` are the ids of the state's objects."""
    if (engine := deepspeed.engine_of(optimizer)) is None:
        return {}
    if batches := deepspeed.accumulated_batches(engine):
        raise StateError(
            f"the DeepSpeed engine of {name_of(path)} has accumulated {batches} micro-batch(es) of its next step, "
            "whose gradients a resume would lose; save after the engine.step() that applies them"
        )
    counters = deepspeed.counters_of(engine)
    # A scheduler from the engine's config is one that the program never sees.
    if id(engine.lr_scheduler) not in listed and statefuls.as_stateful(engine.lr_scheduler) is not None:
        counters[SCHEDULER] = engine.lr_scheduler
    return {ENGINE: counters}


def view_of(tensor: torch.Tensor, span: Span) -> tuple[torch.Tensor, Placement]:
    """A parameter's part of a buffer or of one of its slots. The tensor must be detached."""
    return (tensor.detach(), Placement.whole(span.shape)) if tensor.ndim != 1 else part_of(tensor, span)


def layout_of(flat: FlatOptimizer) -> str:
    """Equal for two optimizers if their slots fit each other as they are."""
    spans = [(buffer.tensor.numel(), [tuple(span) for _, span in buffer.members]) for buffer in flat.buffers]
    return checksum_of(ascii(spans).encode())


def expected_bytes(flat: FlatOptimizer) -> int:
    """About how much of the masters and slots this rank saves."""
    groups, total = flat.inner.param_groups, 0
    for buffer in flat.buffers:
        slots = 2 if "betas" in groups[buffer.group] else bool(groups[buffer.group].get("momentum"))
        total += (slots * buffer.tensor.requires_grad + buffer.is_master) * buffer.tensor.nbytes
    return total


def _is_divisible(buffer: FlatBuffer, state: Mapping[Any, Any]) -> bool:
    """Whether each slot is one number, or one float for each element."""
    return all(
        slot is None
        or isinstance(slot, int | float)
        or (is_ordinary(slot) and (not slot.ndim or (slot.shape == buffer.tensor.shape and slot.is_floating_point())))
        for slot in state.values()
    )


def _split(buffer: FlatBuffer, state: Mapping[Any, Any]) -> dict[int, dict[Any, Any]]:
    slots: list[dict[Any, Any]] = [{} for _ in buffer.members]
    for key, slot in (*state.items(), *[(MASTER, buffer.tensor)] * buffer.is_master):
        if key == STEP and isinstance(slot, int | float):
            # As torch's optimizers keep it.
            slot = torch.tensor(slot, dtype=torch.float32 if slot <= _EXACT_IN_FLOAT32 else torch.float64, device="cpu")
        if not isinstance(slot, torch.Tensor):
            for found in slots:
                found[key] = slot
        elif key == STEP or slot.shape != buffer.tensor.shape:
            # Not one object, which a plain optimizer would get back as one and count up once for each parameter.
            for found, copy in zip(slots, slot.expand(len(slots)).clone().unbind(), strict=True):
                found[key] = copy
        else:
            detached = slot.detach()
            for found, (_, span) in zip(slots, buffer.members, strict=True):
                found[key], placement = view_of(detached, span)
                setattr(found[key], SHARD_ATTRIBUTE, placement)
    return {id(parameter): found for (parameter, _), found in zip(buffer.members, slots, strict=True)}


def holds_nothing(placement: Placement | None) -> bool:
    """Whether other ranks hold all of a flattened parameter. It gets no gradient here, and so no optimizer state."""
    return placement is not None and placement.start is not None and not placement.boxes and prod(placement.shape) > 0
