"""Recording what transformers does to the weights as it loads and saves a model, on tensors that have no elements."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from importlib.util import find_spec
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from waypost.errors import UnsupportedError
from waypost.reshard.model.rearrangement import Rearrangement, Step
from waypost.reshard.model.tensors import Tensor, Zeros
from waypost.universal_format.boxes import Shape


class _Recorder:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.recorded = Rearrangement(list(shapes))
        # The steps are also applied to these stand-ins, which gives each result's shape.
        self.tensors: list[Tensor] = [Zeros("float32", shape) for shape in shapes.values()]
        self.inputs = {name: _Traced(self, at) for at, name in enumerate(shapes)}

    def add(self, kind: Any, inputs: Sequence["_Traced"], *numbers: int) -> "_Traced":
        step = Step(kind, [tensor.position for tensor in inputs], numbers)
        self.tensors.append(Zeros("float32", step.apply([self.tensors[at] for at in step.inputs]).shape))
        self.recorded.steps.append(step)
        return _Traced(self, len(self.tensors) - 1)

    def put(self, outputs: Mapping[str, Any]) -> None:
        for name, made in outputs.items():
            tensor = made[0] if isinstance(made, list) else made
            if not isinstance(tensor, _Traced):
                raise UnsupportedError(f"transformers computes {name}")
            self.recorded.outputs[name] = tensor.position


class _Traced(torch.Tensor):
    """Records each operation that moves elements, and refuses any other."""

    recorder: _Recorder
    position: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, recorder: _Recorder, position: int) -> "_Traced":
        tensor = torch.Tensor._make_wrapper_subclass(cls, recorder.tensors[position].shape)
        tensor.recorder, tensor.position = recorder, position
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        name = func.overloadpacket.__name__
        if name in ("cat", "stack"):
            axis = (rest[0] if rest else 0) % (first[0].ndim + (name == "stack"))
            return first[0].recorder.add("concat" if name == "cat" else "stack", first, axis)
        if (operation := getattr(first, f"_record_{name.lstrip('_')}", None)) is None:
            raise UnsupportedError(f"transformers converts the weights with {func}")
        return operation(*rest)

    def _record_view(self, shape: Sequence[int]) -> "_Traced":
        sizes = [self.numel() // -prod(shape) if size == -1 else size for size in shape]
        return self.recorder.add("reshape", [self], *sizes)

    def _record_alias(self) -> "_Traced":
        return _Traced(self.recorder, self.position)

    # A cast is passed over, since the tensors keep the dtype that they were saved in.
    _record_clone = _record_detach = _record_to_copy = _record_alias
    _record_unsafe_view = _record_view

    def _record_squeeze(self, axis: int | None = None) -> "_Traced":
        axes = range(self.ndim) if axis is None else [axis % self.ndim]
        return self._record_view([size for at, size in enumerate(self.shape) if size != 1 or at not in axes])

    def _record_unsqueeze(self, axis: int) -> "_Traced":
        axis %= self.ndim + 1
        return self._record_view([*self.shape[:axis], 1, *self.shape[axis:]])

    def _record_permute(self, axes: Sequence[int]) -> "_Traced":
        return self.recorder.add("permute", [self], *(axis % self.ndim for axis in axes))

    def _record_transpose(self, first: int, second: int) -> "_Traced":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self._record_permute(axes)

    def _record_slice(self, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> "_Traced":
        if step != 1:
            raise UnsupportedError("transformers converts the weights with a slice that has gaps")
        return self.recorder.add("narrow", [self], axis % self.ndim, *slice(start, stop).indices(self.shape[axis])[:2])

    def _record_split_with_sizes(self, sizes: Sequence[int], axis: int = 0) -> list["_Traced"]:
        if sum(sizes) != self.shape[axis]:
            raise UnsupportedError(f"transformers would split {self.shape[axis]} rows into {list(sizes)}")
        return [self._record_slice(axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def _record_split(self, size: int, axis: int = 0) -> list["_Traced"]:
        return [self._record_slice(axis, start, start + size) for start in range(0, self.shape[axis], size)]

    def _record_unbind(self, axis: int = 0) -> list["_Traced"]:
        return [item._record_squeeze(axis) for item in self._record_split(1, axis)]

    def _record_index(self, indices: Sequence[torch.Tensor | None]) -> "_Traced":
        ((axis, wanted),) = ((axis, wanted) for axis, wanted in enumerate(indices) if wanted is not None)
        items = [self._record_slice(axis, at, at + 1 or None) for at in wanted.tolist()]
        return self.recorder.add("concat", items, axis)

    def _record_new_zeros(self, shape: Sequence[int]) -> "_Traced":
        return self.recorder.add("zeros", [self], *shape)


def has_conversions() -> bool:
    """Before transformers 5, a model has the names that its files have."""
    return find_spec("transformers.core_model_loading") is not None


def is_stored_as_it_is(model: Any) -> bool:
    if not has_conversions():
        return True
    from transformers.conversion_mapping import get_model_conversion_mapping

    # A change of prefix only lets the model read older files.
    return all(type(one).__name__ == "PrefixChange" for one in get_model_conversion_mapping(model, add_legacy=False))


def trace_saving(model: Any) -> Rearrangement:
    """From all of the model's tensors to those of `save_pretrained`, were it to leave none out."""
    from transformers.core_model_loading import revert_weight_conversion

    recorder = _Recorder({name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})
    recorder.put(revert_weight_conversion(model, dict(recorder.inputs)))
    return recorder.recorded


def trace_loading(
    model: Any, shapes: Mapping[str, Shape], live: Mapping[str, Any], parameter: Callable[[str], Any]
) -> Rearrangement:
    """From tensors of these names and shapes to those of the model, as `from_pretrained` would take them.

    The model may be wrapped or sharded. So `live` has its names, and what `parameter` gives has the whole shape.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    renamings = [one for one in transforms if not isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    recorder, gathering = _Recorder(shapes), {}
    # Experts are stacked in the order in which they are gathered.
    for name in sorted(shapes, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters)
        if target not in live:
            target, pattern = rename_source_key(name, renamings, converters, prefix, live)
        if target not in live and name in live:
            target, pattern = name, None
        if target not in live or target in recorder.recorded.outputs:
            continue
        if pattern is None:
            recorder.put({target: recorder.inputs[name]})
            continue
        if target not in gathering:
            gathering[target] = deepcopy(by_pattern[pattern])
        gathering[target].add_tensor(target, name, pattern, recorder.inputs[name])
    unsharded = SimpleNamespace(get_parameter=parameter, config=model.config)
    for target, converter in gathering.items():
        # What cannot be converted keeps its names, so the model is seen to lack the result.
        with suppress(Exception):
            recorder.put(converter.convert(target, model=unsharded, config=model.config))
    return recorder.recorded
