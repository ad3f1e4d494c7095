"""Sees every operator, decides which device its results are on, and runs it or queues it."""

import functools
import threading
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated.cuda.api import current_stream, generators
from tests.simulated.cuda.state import (
    CPU,
    UNDECIDED,
    Copy,
    address_of,
    cuda_error,
    gpu,
    index_of,
    is_off,
    place_of,
    put,
    real_device,
    storage_of,
    thread,
)

aten = torch.ops.aten

_READ_NO_VALUES = {"empty_like", "new_empty", "new_empty_strided", "zeros_like", "ones_like", "full_like", "new_zeros"}
_READ_NO_VALUES |= {"new_ones", "new_full"}
_LAUNCH_NOTHING = {"_unsafe_view", "is_same_size", "is_set_to", "_has_compatible_shallow_copy_type", "set_"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TELL_THE_HOST = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
_drawing = threading.RLock()


class _Kind(NamedTuple):
    name: str
    is_view: bool
    is_random: bool
    written: list  # the positions and names of the arguments that it writes to
    can_be_queued: bool


@functools.cache
def _kind(func):
    schema, name = func._schema, func._schema.name.partition("::")[2]
    written = [(at, one.name) for at, one in enumerate(schema.arguments) if one.alias_info and one.alias_info.is_write]
    allocates = any(not one.alias_info for one in schema.returns)
    is_random, resizes = torch.Tag.nondeterministic_seeded in func.tags, name.startswith("resize_")
    is_view = func.is_view or (torch.Tag.inplace_view in func.tags and not resizes)
    can_be_queued = bool(written) and not (allocates or is_random or resizes)
    return _Kind(name, is_view or name in _LAUNCH_NOTHING, is_random, written, can_be_queued)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for one in value for tensor in _tensors(one)] if isinstance(value, list | tuple) else []


def _as_of_now(value):
    """A kernel is given addresses and scalars, so it misses a later `tensor.data = ...` or change of a host scalar."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.dim() or index_of(value) is not None else value.clone()
    return [_as_of_now(one) for one in value] if isinstance(value, list | tuple) else value


def _enqueue(stream, func, args, kwargs):
    sizes = [(storage, storage.nbytes()) for storage in map(storage_of, _tensors([args, [*kwargs.values()]]))]

    def kernel():
        if all(storage.nbytes() >= nbytes for storage, nbytes in sizes):  # or else another stream freed one too soon
            with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():  # versions were counted
                func(*args, **kwargs)

    stream.queue.put(kernel)


def _is_pinned(host):
    """Whether a copy can go straight to or from this tensor."""
    if not host.permute(sorted(range(host.dim()), key=host.stride, reverse=True)).is_contiguous():
        return False  # torch goes through a pageable temporary
    start = address_of(host)
    ranges = gpu.pinned_ranges(start, host.nbytes)
    if ranges and not (ranges[0][0] <= start and start + host.nbytes <= ranges[0][1]):
        raise cuda_error("invalid argument")
    return bool(ranges)


def _copy(target, source, non_blocking=False):
    if UNDECIDED in (place_of(target), place_of(source)):
        undecided, other = (target, source) if place_of(target) is UNDECIDED else (source, target)
        put(storage_of(undecided), place_of(other))
    to, origin = index_of(target), index_of(source)
    if (to is None and origin is None) or real_device(target) != CPU or real_device(source) != CPU:
        return aten.copy_.default(target, source)
    gpu.check_launch()
    stream = current_stream(to if origin is None else origin)
    pair = [target.detach(), source.expand(target.shape)]
    if not target.numel():
        return target
    if to is not None and origin is not None:
        stream.wait_stream(current_stream(to))
        _enqueue(stream, aten.copy_.default, pair, {})
        current_stream(to).wait_stream(stream)
        return target
    host, on_device = (target, source) if to is None else (source, target)
    pinned = _is_pinned(host)
    if host.stride() != on_device.stride() and not on_device.is_contiguous():  # torch makes a temporary on the device
        gpu.allocate(stream.device_index, on_device.nbytes)
        gpu.allocate(stream.device_index, -on_device.nbytes)
    direction = "to_host" if to is None else "to_device"
    gpu.copies.append(Copy(direction, host.nbytes, pinned, stream, threading.current_thread().name))
    if non_blocking and not pinned and host is source:
        pair[1] = pair[1].clone()  # the driver has read pageable memory by the time it returns
    _enqueue(stream, aten.copy_.default, pair, {})
    if not non_blocking or (host is target and not pinned):
        stream.synchronize()
    return target


def _common_index(kind, args, tensors):
    """The device that an operator runs on."""
    index = next(index for index in map(index_of, tensors) if index is not None)
    if kind.name in _TAKE_HOST_INDICES:
        tensors = [args[0], *_tensors(args[2:])]
    for tensor in tensors:
        place = place_of(tensor)
        if place is UNDECIDED:
            put(storage_of(tensor), index)
        elif place != index and (place is not None or tensor.dim()):
            other = "cpu" if place is None else f"cuda:{place}"
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, cuda:{index} and "
                f"{other}! (in {kind.name})"
            )
    return index


def _draw(index, func, args, kwargs):
    """Run it with the device's generator in the place of the CPU's."""
    with _drawing:
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(generators[index].get_state())
        try:
            return func(*args, **kwargs)
        finally:
            generators[index].set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(before)


def _run(index, func, args, kwargs):
    result = _draw(index, func, args, kwargs) if _kind(func).is_random else func(*args, **kwargs)
    return _placed(result, index)


def _placed(result, place):
    for tensor in _tensors(result):
        if real_device(tensor) == CPU and torch._C._has_storage(tensor):
            put(storage_of(tensor), place)
    return result


def _communicate(func, args, kwargs, tensors):
    """gloo takes CUDA tensors in collectives, after the current stream's work, but not from one rank to another."""
    if _kind(func).name in ("send", "recv_", "recv_any_source_"):
        raise RuntimeError("gloo cannot send or receive a CUDA tensor: Bad address")
    index = next(index for index in map(index_of, tensors) if index is not None)
    current_stream(index).run()
    result = func(*args, **kwargs)
    return result if func.namespace == "c10d" else _placed(result, index)


def _dispatch(func, args, kwargs):
    kind = _kind(func)
    if kind.is_view:
        return func(*args, **kwargs)
    if func is aten.copy_.default:
        return _copy(*args, **kwargs)
    if func is aten._foreach_copy_.default:
        for target, source in zip(args[0], args[1], strict=True):
            _copy(target, source, *args[2:], **kwargs)
        return None
    tensors = _tensors([args, [*kwargs.values()]])
    if thread.in_factory is not False and (not tensors or "device" in kwargs or kind.name.endswith("_like")):
        place = thread.in_factory
        if place is not None and "empty" not in kind.name:
            gpu.check_launch()
        return func(*args, **kwargs) if place is None else _run(place, func, args, kwargs)
    places = set(map(place_of, tensors))
    if places <= {None, UNDECIDED}:
        result = func(*args, **kwargs)
        return result if None in places else _placed(result, UNDECIDED)
    if "c10d" in func.namespace:
        return _communicate(func, args, kwargs, tensors)
    index = _common_index(kind, args, tensors)
    gpu.check_launch()
    stream = current_stream(index)
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in kind.written]
    if any(place_of(tensor) is None for tensor in _tensors(written)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {kind.name} writes to one on the cpu")
    # An `out=` that is empty gets its shape from the operator.
    if kind.can_be_queued and all(tensor.numel() for tensor in _tensors(written)):
        _enqueue(stream, func, _as_of_now(args), {name: _as_of_now(value) for name, value in kwargs.items()})
        returns = len(func._schema.returns)
        return None if not returns else written[0] if returns == 1 else tuple(written)
    if kind.name in _TELL_THE_HOST:
        stream.synchronize()
    elif kind.name not in _READ_NO_VALUES:
        stream.run()
    return _run(index, func, args, kwargs)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch wraps the method below in something that imports its compiler

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_off() or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        if any(one not in (torch.Tensor, torch.nn.Parameter) for one in types):
            return NotImplemented  # a DTensor comes back here with its local tensor
        if _is_composite(func):  # these arrive whole only under `inference_mode`
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        thread.off = True
        try:
            return _dispatch(func, args, kwargs or {})
        finally:
            thread.off = False


@functools.cache
def _is_composite(func):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


# Popping the only reference to a mode crashes some releases.
_pushed = threading.local()


def _push_a_mode():
    _pushed.mode = _Mode()
    torch._C._push_on_torch_dispatch_stack(_pushed.mode)


def install():
    real = threading.Thread._bootstrap_inner

    def bootstrap(self):
        _push_a_mode()
        try:
            real(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = bootstrap
    _push_a_mode()
