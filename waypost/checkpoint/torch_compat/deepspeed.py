"""The insides of DeepSpeed: its engines, the flat buffers of its optimizers, and the partitions of ZeRO-3.

Nothing here imports DeepSpeed, or calls a collective.
"""

import gc
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from waypost.checkpoint.torch_compat.flat_buffers import FlatBuffer, FlatOptimizer, Span
from waypost.checkpoint.torch_compat.optimizers import as_one_step
from waypost.checkpoint.torch_compat.tensors import storage_id
from waypost.errors import StateError
from waypost.universal_format.manifest import Path, name_of

# ZeRO-3 empties each parameter, and keeps the rank's partition of it under this name.
PARTITION = "ds_tensor"
_ENGINE_MODULE = "deepspeed.runtime.engine"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_ZERO3 = "DeepSpeedZeroOptimizer_Stage3"
# For each optimizer that lays a whole group end to end: its lists of parameters, of flat weights and of masters.
_BY_GROUP = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}
_UNFUSED = "FP16_UnfusedOptimizer"
# What an engine that does not train has in place of an optimizer.
_NO_OPTIMIZER = ("NoneType", "DeepSpeedZeRoOffload", "DummyOptim")

# The engines of this process, oldest first, and the ids of those that are in their optimizer's step.
_engines: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_stepping: set[int] = set()
# By engine: the backward passes since its last step.
_backward_passes: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_leaves_gradients_out = ContextVar("leaves_gradients_out", default=False)


def is_engine(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get(_ENGINE_MODULE), "DeepSpeedEngine", ()))


def engines() -> list[Any]:
    """This process's engines, newest first. A state may hold only an engine's module and its optimizer."""
    if (kind := getattr(sys.modules.get(_ENGINE_MODULE), "DeepSpeedEngine", None)) is None:
        return []
    _patch(kind)
    return list(_engines.values())[::-1]


def engine_of(optimizer: object) -> Any:
    """The engine that steps this optimizer, be it DeepSpeed's wrapper or the one inside. None if there is none."""
    return next((it for it in engines() if optimizer is it.optimizer or optimizer is _inner_of(it)), None)


def is_wrapper(value: object) -> bool:
    """Whether this is one of DeepSpeed's wrappers around a torch optimizer."""
    return isinstance(value, getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", ()))


def check_engine(engine: Any) -> None:
    """Refuse an engine whose state is out of reach, or differs between ranks in ways that nothing declares."""
    engines()
    _engines[id(engine)] = engine
    if why := _why_unsupported(engine):
        raise StateError(f"waypost cannot store a DeepSpeed engine {why}")


def _why_unsupported(engine: Any) -> str | None:
    optimizer, kind = engine.optimizer, type(engine.optimizer).__name__
    offloads = (engine.zero_offload_param(), engine.zero_offload_optimizer())
    if any(offload is not None and offload.device == "nvme" for offload in offloads):
        return 'that offloads to NVMe; set the offload device to "cpu"'
    if engine.pipeline_parallelism:
        return "of a PipelineModule; use ZeRO without a pipeline"
    if engine.has_moe_layers:
        return "with DeepSpeed's MoE layers, whose experts differ between ranks under one name"
    if engine.mp_world_size > 1 or getattr(engine, "autotp_size", int)() > 1:
        return "with tensor parallelism; use ZeRO alone"
    if engine.curriculum_learning_enabled() or engine.random_ltd_enabled():
        return "with curriculum learning or random-LTD; take data_efficiency out of its config"
    if is_wrapper(optimizer) and kind not in (*_BY_GROUP, _ZERO3, _UNFUSED, *_NO_OPTIMIZER):
        return f"with a {kind}; use ZeRO without that extension"
    if hasattr(optimizer, "backup_optimizer"):
        return "that offloads a part of its optimizer; set offload_optimizer's ratio to 1"
    if is_wrapper(optimizer) and any(group.get("use_muon") for group in getattr(optimizer, "param_groups", ())):
        return "with Muon, whose momentum ZeRO lays out in its own way"
    if any("grad" not in str(state) for state in getattr(optimizer, "offloaded_states", ())):
        return "after offload_states(); call reload_states() first"
    return None


def flat_optimizer(wrapper: Any) -> FlatOptimizer:
    kind = type(wrapper).__name__
    if kind in _BY_GROUP:
        buffers = _buffers_by_group(wrapper, *(getattr(wrapper, name) for name in _BY_GROUP[kind]))
    elif kind == _ZERO3:
        buffers = _zero3_buffers(wrapper)
    elif kind == _UNFUSED:
        buffers = (
            FlatBuffer(master, index, [(parameter, Span(tuple(master.shape), 0, master.numel(), 0))], True)
            for index, pair in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True))
            for parameter, master in zip(*pair, strict=True)
        )
    else:
        raise StateError(f"waypost cannot store DeepSpeed's {kind}")
    return FlatOptimizer(wrapper.optimizer, list(buffers))


def _buffers_by_group(wrapper: Any, groups: Any, flats: Any, masters: Any) -> Iterator[FlatBuffer]:
    for index, (parameters, flat, master) in enumerate(zip(groups, flats, masters, strict=True)):
        size, storage, members = master.numel(), storage_id(flat), []
        rank = distributed.get_rank(wrapper.real_dp_process_group[index]) if size < flat.numel() else 0
        first = flat.storage_offset() + rank * size
        # The parameters are views of the flat weights, which says where they are despite padding and reordering.
        for parameter in parameters:
            if storage_id(parameter) != storage:
                raise StateError("a parameter has been given other memory since deepspeed.initialize flattened it")
            span = Span.of(parameter.shape, parameter.numel(), first - parameter.storage_offset(), size)
            members.append((parameter, span))
        yield FlatBuffer(master, index, members, True)


def _zero3_buffers(wrapper: Any) -> Iterator[FlatBuffer]:
    for number, (parameters, master) in enumerate(
        zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
    ):
        members, offset, rank = [], 0, distributed.get_rank(parameters[0].ds_process_group)
        for parameter in parameters:
            size = parameter.ds_tensor.ds_numel
            members.append((parameter, Span.of(parameter.ds_shape, parameter.ds_numel, rank * size, size, offset)))
            offset += size
        # In fp32 the optimizer may step the partitions themselves.
        is_copy = storage_id(master) != storage_id(parameters[0].ds_tensor)
        yield FlatBuffer(master, wrapper.sub_group_to_group_id[number], members, is_copy)


def partition_of(parameter: Any, path: Path) -> tuple[Tensor, Span]:
    """This rank's partition of a ZeRO-3 parameter, and which part of the parameter that is."""
    partition = parameter.ds_tensor
    if partition.final_location == "nvme" or partition.dtype != parameter.dtype:
        how = "swapped to NVMe" if partition.final_location == "nvme" else "quantised by ZeRO++"
        raise StateError(f"{name_of(path)} is {how}, which waypost cannot store; turn that off in DeepSpeed's config")
    size, rank = partition.ds_numel, distributed.get_rank(parameter.ds_process_group)
    return partition, Span.of(parameter.ds_shape, parameter.ds_numel, rank * size, size)


def partitioned_parameters() -> Iterator[Tensor]:
    """The parameters of all ZeRO-3 engines."""
    modules = (engine.module for engine in engines() if engine.zero_optimization_partition_weights())
    return (parameter for module in modules for parameter in module.parameters() if hasattr(parameter, PARTITION))


def with_partitioned(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Put ZeRO-3's parameters back where an override of `state_dict` has detached them, which leaves them empty."""
    if _ENGINE_MODULE not in sys.modules:
        return state
    empty = [key for key, value in state.items() if type(value) is Tensor and value.shape == (0,)]
    named = dict(module.named_parameters(remove_duplicate=False)) if empty else {}
    partitioned = {key: parameter for key, parameter in named.items() if hasattr(parameter, PARTITION)}
    state.update({key: partitioned[key] for key in empty if key in partitioned})
    unknown = [key for key in empty if key not in partitioned]
    if unknown and not set(map(id, partitioned.values())) <= set(map(id, state.values())):
        raise StateError(
            f"the state_dict of a {type(module).__name__} renames and detaches parameters that ZeRO-3 has partitioned, "
            f"so {unknown[0]} would be stored empty; pass keep_vars on in that method"
        )
    return state


def drop_gathered(owners: Iterable[Any], tensors: Iterable[Any]) -> None:
    """Free ZeRO-3's gathered copies of these engines' parameters and these tensors, which a forward pass would use."""
    for engine in owners:
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        getattr(offload, "partition_all_parameters", lambda: None)()
    for parameter in tensors:
        if hasattr(parameter, PARTITION):
            parameter.partition()
            parameter.ds_secondary_tensor = None


def relink(engine: Any) -> None:
    """Point `safe_get_full_optimizer_state` at the optimizer's present state."""
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()


def keeps_steps_as_numbers(optimizer: Optimizer) -> bool:
    return any(kind.__module__.startswith(("deepspeed.", "apex.")) for kind in type(optimizer).__mro__)


def has_masters(engine: Any) -> bool:
    """False also for an engine that is no longer used, since a later one has flattened its parameters again."""
    wrapper = engine.optimizer
    if not (is_wrapper(wrapper) and isinstance(_inner_of(engine), Optimizer)):
        return False
    groups, flats = (getattr(wrapper, name, ()) for name in _BY_GROUP.get(type(wrapper).__name__, ("", ""))[:2])
    return all(storage_id(group[0]) == storage_id(flat) for group, flat in zip(groups, flats, strict=True) if group)


def has_half_weights(engine: Any) -> bool:
    return bool(engine.fp16_enabled() or engine.bfloat16_enabled())


def accumulated_batches(engine: Any) -> int:
    """How many micro-batches have gradients that no step has applied yet."""
    if id(engine) in _stepping or _leaves_gradients_out.get():
        return 0
    is_counting = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    if not is_counting or engine._is_gradient_accumulation_boundary is not None:
        # The program says when to step, and need not call `step` in between.
        return _backward_passes.get(engine, 0)
    return int(engine.micro_steps % engine.gradient_accumulation_steps())


@contextmanager
def gradients_left_out() -> Iterator[None]:
    """In this block a save goes ahead without the accumulated gradients, as a trainer's own does at the data's end."""
    token = _leaves_gradients_out.set(True)
    try:
        yield
    finally:
        _leaves_gradients_out.reset(token)


def counters_of(engine: Any) -> dict[str, Any]:
    """The engine's counters and loss scale, under the names that DeepSpeed's own checkpoints have for them."""
    counters: dict[str, Any] = {name: getattr(engine, name) for name in _COUNTERS}
    if (scaler := _dynamic_scaler(engine)) is not None:
        counters["loss_scaler"] = {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)}
    if (scaler := _autocast_scaler(engine)) is not None:
        counters["grad_scaler"] = scaler.state_dict()
    return counters


def load_counters(engine: Any, saved: Mapping[str, Any]) -> None:
    """Only `global_steps` must be there."""
    steps, accumulation = saved["global_steps"], engine.gradient_accumulation_steps()
    engine.global_steps, engine.skipped_steps = steps, saved.get("skipped_steps", 0)
    engine.global_samples = saved.get("global_samples", steps * engine.train_batch_size())
    # The engine steps whenever this is a multiple, also at another accumulation than the saved one.
    micro_steps = saved.get("micro_steps", steps * accumulation)
    engine.micro_steps = steps * accumulation if micro_steps % accumulation else micro_steps
    if (scaler := _dynamic_scaler(engine)) is not None:
        fields = saved.get("loss_scaler") or ({"cur_scale": saved["loss_scale"]} if "loss_scale" in saved else {})
        vars(scaler).update({name: fields[name] for name in _SCALER_FIELDS if name in fields})
    if (scaler := _autocast_scaler(engine)) is not None and saved.get("grad_scaler"):
        scaler.load_state_dict(saved["grad_scaler"])


def last_step(engine: Any) -> tuple[float | None, bool]:
    """The gradient norm of the engine's last step if it has one, and whether that step overflowed a scale that adapts.

    The norm is not finite if the engine has dropped the update for its gradients. Some set-ups apply such an update.
    """
    if getattr(engine.optimizer, "overflow", False):
        scaler = _dynamic_scaler(engine)
        return math.inf, scaler is not None and scaler.cur_scale > getattr(scaler, "min_scale", 1)
    norm = engine.get_global_grad_norm()
    # DeepSpeed gives -1 for a norm that is not finite.
    return None if norm is None else math.nan if norm < 0 else float(norm), False


def _dynamic_scaler(engine: Any) -> Any:
    """What holds a loss scale that changes. A fixed one belongs to the config."""
    optimizer = engine.optimizer
    holder = getattr(optimizer, "loss_scale_config", optimizer)
    return getattr(optimizer, "loss_scaler", holder) if getattr(holder, "dynamic_loss_scale", False) else None


def _autocast_scaler(engine: Any) -> Any:
    return getattr(engine.optimizer, "torch_autocast_gradscaler", None) or vars(engine).get(
        "torch_autocast_z0_gradscaler"
    )


def _inner_of(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", None) if is_wrapper(engine.optimizer) else engine.optimizer


@cache
def _patch(kind: Any) -> None:
    """Find the engines that exist, and patch the class to tell of later ones, of gradients and of steps."""
    initialise, take_step, zero_grad = kind.__init__, kind._take_model_step, kind.zero_grad
    # Releases that have this also allow a plain `loss.backward()`.
    ending = "_backward_epilogue" if hasattr(kind, "_backward_epilogue") else "backward"
    end_backward = getattr(kind, ending)

    @wraps(initialise)
    def __init__(engine: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(engine, *arguments, **keywords)
        _engines[id(engine)] = engine

    @wraps(take_step)
    def _take_model_step(engine: Any, *arguments: Any, **keywords: Any) -> Any:
        # The inner optimizer steps once for each buffer, or not at all, and the weights are written after that.
        _engines[id(engine)] = engine
        _stepping.add(id(engine))
        try:
            with as_one_step(_inner_of(engine)):
                return take_step(engine, *arguments, **keywords)
        finally:
            _stepping.discard(id(engine))
            _backward_passes.pop(engine, None)

    @wraps(end_backward)
    def count_backward(engine: Any, *arguments: Any, **keywords: Any) -> Any:
        _backward_passes[engine] = _backward_passes.get(engine, 0) + 1
        return end_backward(engine, *arguments, **keywords)

    @wraps(zero_grad)
    def drop_gradients(engine: Any) -> None:
        _backward_passes.pop(engine, None)
        zero_grad(engine)

    setattr(kind, ending, count_backward)
    kind.zero_grad = drop_gradients
    kind.__init__, kind._take_model_step = __init__, _take_model_step
    for found in gc.get_referrers(kind, *kind.__subclasses__()):
        if issubclass(type(found), kind) and "lr_scheduler" in vars(found):
            _engines[id(found)] = found
    backend = sys.modules["deepspeed.comm.torch"].TorchBackend
    backend.all_gather = _with_own_input(backend.all_gather, "tensor")
    backend.all_gather_into_tensor = _with_own_input(backend.all_gather_into_tensor, "input_tensor")


def _with_own_input(gather: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Have a gather send a copy of a CPU partition that a save holds.

    gloo asks for writable memory, on several threads at once, and each would copy all of the rank's weights.
    """

    @wraps(gather)
    def call(*arguments: Any, **keywords: Any) -> Any:
        tensor = keywords.get(name)
        if tensor is not None and tensor.is_cpu and torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
            keywords[name] = tensor.clone()
        return gather(*arguments, **keywords)

    return call
