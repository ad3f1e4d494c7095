"""The attributes, methods and factories of tensors that name a device. C++ must never hear of CUDA."""

import functools

import torch
from torch.utils._device import DeviceContext, _device_constructors

from tests.simulated.cuda.api import current_stream
from tests.simulated.cuda.state import (
    CPU,
    allocation_of,
    gpu,
    index_of,
    interception_off,
    is_off,
    put,
    real_device,
    storage_of,
    thread,
)

Base = torch._C.TensorBase

_FACTORIES = "empty empty_strided empty_permuted zeros ones full arange linspace logspace eye scalar_tensor"
_FACTORIES += " rand randn randint randperm normal tril_indices triu_indices"
_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_NEW = "new_empty new_empty_strided new_zeros new_ones new_full"


def _index(tensor):
    return None if thread.off else index_of(tensor)


def _device(tensor):
    index = _index(tensor)
    return real_device(tensor) if index is None else torch.device("cuda", index)


def _split(device):
    """The device to tell torch, and the index of the simulated one, if it is one."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (CPU, gpu.resolve(device)) if device.type == "cuda" else (device, None)


def _default_device():
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), CPU)


def _pinned(tensor):
    if _index(tensor) is not None:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    gpu.pin(storage_of(tensor))
    return tensor


def _factory(real, follows_argument=False):
    @functools.wraps(real)
    def make(*args, device=None, pin_memory=False, **kwargs):
        given = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
        if device is None and given and (follows_argument or "out" in kwargs or real.__name__ == "normal"):
            index = _index(given[0])
        else:
            kwargs["device"], index = _split(_default_device() if device is None else device)
        if is_off():
            return real(*args, **kwargs)
        before, thread.in_factory = thread.in_factory, index
        try:
            result = real(*args, **kwargs)
        finally:
            thread.in_factory = before
        return _pinned(result) if pin_memory else result

    return make


def _from_data(real):
    """`torch.tensor` and its kin, which fill in their result unseen by any mode."""

    @functools.wraps(real)
    def make(data, *args, device=None, pin_memory=False, **kwargs):
        if device is None:
            device = data.device if isinstance(data, torch.Tensor) else _default_device()
        told, index = _split(device)
        if isinstance(data, list | tuple):
            for one in data:
                if isinstance(one, torch.Tensor):
                    _catch_up(one)
        result = real(data, *args, device=told, **kwargs)
        if isinstance(data, torch.Tensor) and _index(data) is not None and result is not data:
            put(storage_of(result), _index(data))
        if _index(result) != index:
            result = (
                _to(result.detach(), device).requires_grad_() if kwargs.get("requires_grad") else _to(result, device)
            )
        return _pinned(result) if pin_memory else result

    return make


def _new_tensor(self, data, *, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **kwargs)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device, dtype, non_blocking, memory_format):
        context.origin = tensor.device, tensor.dtype
        return _move(tensor, device, dtype, non_blocking, memory_format)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.origin), None, None, None, None


def _move(tensor, device, dtype, non_blocking, memory_format):
    result = torch.empty_like(tensor, device=device, dtype=dtype, memory_format=memory_format or torch.preserve_format)
    if non_blocking and device == CPU:
        _pinned(getattr(result, "_local_tensor", result))
    return result.copy_(tensor, non_blocking=non_blocking)


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (torch.device("cuda", args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    told, index = (real_device(self), _index(self)) if device is None else _split(device)
    if is_off() or index == _index(self) or told != CPU:
        return Base.to(self, told, dtype, non_blocking, copy, memory_format=memory_format)
    move = _Move.apply if self.requires_grad and torch.is_grad_enabled() else _move
    return move(self, device, dtype, non_blocking, memory_format)


def _cuda(self, device=None, non_blocking=False, **kwargs):
    return _to(self, torch.device("cuda", gpu.resolve(device)), non_blocking=non_blocking, **kwargs)


def _numpy(self, *, force=False):
    if _index(self) is not None and not force:
        raise TypeError(
            f"can't convert {self.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return Base.numpy(self.detach().cpu() if force else self, force=force)


def _is_pinned(self, device=None):
    return real_device(self) == CPU and bool(gpu.pinned_ranges(torch._C._data_address(self), 1))


def _pin_memory(self, device=None):
    return self if self.is_pinned() else _pinned(self.clone())


def _catch_up(tensor):
    if _index(tensor) is not None:
        current_stream(_index(tensor)).synchronize()


def _reading_memory(real):
    @functools.wraps(real)
    def read(self, *args, **kwargs):
        _catch_up(self)
        return real(self, *args, **kwargs)

    return read


def _repr(real):
    def describe(self, **kwargs):
        if _index(self) is None or hasattr(self, "_local_tensor"):
            return real(self, **kwargs)
        _catch_up(self)
        with interception_off():
            text = real(self, **kwargs)
        return f"{text[:-1]}, device='{self.device}')"

    return describe


def _storage_index(storage):
    return None if thread.off or isinstance(allocation_of(storage), str | None) else allocation_of(storage).index


def _resize_storage(self, nbytes):
    index = _storage_index(self)
    if index is not None and self.nbytes():
        current_stream(index).run()
    torch._C.StorageBase.resize_(self, nbytes)
    if allocation_of(self) is not None:
        put(self, index)
    return self


def _clone_storage(self):
    index = _storage_index(self)
    if index is not None:
        current_stream(index).run()
    with interception_off():
        clone = torch.UntypedStorage(self.nbytes(), device=self.device).copy_(self)
    put(clone, index)
    return clone


def _make_wrapper_subclass(cls, *args, device=None, **kwargs):
    return Base._make_wrapper_subclass(cls, *args, device=None if device is None else _split(device)[0], **kwargs)


def _grouping(real):
    """A fused optimizer moves its scaler's tensors to the device that names a group, and C++ would say the CPU."""

    def group(*args, **kwargs):
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in real(*args, **kwargs).items()}

    return group


def install():
    _device_constructors()  # cached from here on, with the functions that `with torch.device(...)` will meet
    for name in _FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in _LIKE.split():
        setattr(torch, name, _factory(getattr(torch, name), follows_argument=True))
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _from_data(getattr(torch, name)))
    members = {
        **{name: _factory(getattr(Base, name), follows_argument=True) for name in _NEW.split()},
        "device": property(_device),
        "is_cuda": property(lambda self: self.device.type == "cuda"),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "get_device": lambda self: -1 if _index(self) is None else _index(self),
        "new_tensor": _new_tensor,
        "to": _to,
        "cuda": _cuda,
        "cpu": lambda self, **kwargs: _to(self, CPU, **kwargs),
        "type_as": lambda self, other: _to(self, other),
        "numpy": _numpy,
        "is_pinned": _is_pinned,
        "pin_memory": _pin_memory,
        "record_stream": lambda self, stream: None,
        "tolist": _reading_memory(Base.tolist),
        "__reduce_ex__": _reading_memory(torch.Tensor.__reduce_ex__),
        "__repr__": _repr(torch.Tensor.__repr__),
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }
    for name, member in members.items():
        setattr(torch.Tensor, name, member)
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.clone = _clone_storage
    torch._C._group_tensors_by_device_and_dtype = _grouping(torch._C._group_tensors_by_device_and_dtype)
