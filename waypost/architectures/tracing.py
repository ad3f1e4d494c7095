"""Recording what transformers does to the weights as it loads and saves a model, on tensors that have no elements."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from waypost.errors import UnsupportedError
from waypost.reshard.model.rearrangement import Rearrangement, Step
from waypost.reshard.model.tensors import Zeros
from waypost.universal_format.boxes import Shape


class Trace:
    """A rearrangement as it is being recorded."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.recorded = Rearrangement(list(shapes))
        # By position.
        self.shapes = list(shapes.values())
        # Those of transformers' conversions that a load has made use of.
        self.conversions: list[Any] = []

    def output_shapes(self) -> dict[str, Shape]:
        return {name: self.shapes[at] for name, at in self.recorded.outputs.items()}

    def add(self, kind: Any, inputs: Sequence["_Traced"], *numbers: int) -> "_Traced":
        positions = tuple(tensor.position for tensor in inputs)
        # This comes first, since it raises for tensors that do not fit, and the trace goes on after that.
        self.shapes.append(_shape_after(kind, tuple(self.shapes[at] for at in positions), numbers))
        self.recorded.steps.append(Step(kind, positions, numbers))
        return _Traced(self, len(self.shapes) - 1)

    def put(self, outputs: Mapping[str, Any]) -> None:
        for name, made in outputs.items():
            tensor = made[0] if isinstance(made, list) else made
            if not isinstance(tensor, _Traced):
                raise UnsupportedError(f"transformers computes {name}")
            if self.recorded.outputs.setdefault(name, tensor.position) != tensor.position:
                raise UnsupportedError(f"transformers would make {name} twice")


@lru_cache(1024)
def _shape_after(kind: Any, shapes: tuple[Shape, ...], numbers: tuple[int, ...]) -> Shape:
    return Step(kind, (), numbers).apply([Zeros("float32", shape) for shape in shapes]).shape


class _Traced(torch.Tensor):
    """Records each operation that moves elements, and refuses any other."""

    owner: Trace
    position: int

    def __new__(cls, trace: Trace, position: int) -> "_Traced":
        tensor = torch.empty((), device="cpu").expand(trace.shapes[position]).as_subclass(cls)
        tensor.owner, tensor.position = trace, position
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        name = func.overloadpacket.__name__
        if name in ("cat", "stack"):
            axis = (rest[0] if rest else 0) % (first[0].ndim + (name == "stack"))
            return first[0].owner.add("concat" if name == "cat" else "stack", first, axis)
        if (operation := getattr(first, f"_record_{name.lstrip('_')}", None)) is None:
            raise UnsupportedError(f"transformers converts the weights with {func}")
        return operation(*rest)

    def _record_view(self, shape: Sequence[int]) -> "_Traced":
        sizes = [self.numel() // -prod(shape) if size == -1 else size for size in shape]
        return self.owner.add("reshape", [self], *sizes)

    def _record_alias(self) -> "_Traced":
        return _Traced(self.owner, self.position)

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
        return self.owner.add("permute", [self], *(axis % self.ndim for axis in axes))

    def _record_transpose(self, first: int, second: int) -> "_Traced":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self._record_permute(axes)

    def _record_slice(self, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> "_Traced":
        if step != 1:
            raise UnsupportedError("transformers converts the weights with a slice that has gaps")
        return self.owner.add("narrow", [self], axis % self.ndim, *slice(start, stop).indices(self.shape[axis])[:2])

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
        return self.owner.add("concat", items, axis)

    def _record_new_zeros(self, shape: Sequence[int]) -> "_Traced":
        return self.owner.add("zeros", [self], *shape)


def has_conversions() -> bool:
    """Before transformers 5, a model has the names that its files have, unless it is multimodal."""
    return find_spec("transformers.core_model_loading") is not None


def is_stored_as_it_is(model: Any) -> bool:
    if not has_conversions():
        return not getattr(model, "_checkpoint_conversion_mapping", None)
    from transformers.conversion_mapping import get_model_conversion_mapping

    # A change of prefix only lets the model read older files.
    return all(type(one).__name__ == "PrefixChange" for one in get_model_conversion_mapping(model, add_legacy=False))


def trace_saving(model: Any, after: Trace | None = None) -> Trace:
    """From all of the model's tensors to those of `save_pretrained`, were it to leave none out.

    A model undoes the conversions of the load that it comes `after`, and a new one undoes its type's usual ones.
    """
    from transformers.core_model_loading import revert_weight_conversion

    model._weight_conversions = after.conversions if after else None
    trace = Trace({name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})
    # One layer's experts at a time, since a large model's come to 100,000 tensors.
    groups: dict[str, dict[str, _Traced]] = {}
    for at, name in enumerate(trace.recorded.inputs):
        layer = re.match(r".*?\.\d+\.(?=.*experts\.)", name)
        groups.setdefault(layer[0] if layer else "", {})[name] = _Traced(trace, at)
    for group in groups.values():
        trace.put(revert_weight_conversion(model, group))
    return trace


def trace_loading(
    model: Any, shapes: Mapping[str, Shape], live: Mapping[str, Any], parameter: Callable[[str], Any]
) -> Trace:
    """From tensors of these names and shapes to those of the model, as `from_pretrained` would take them.

    The model may be wrapped or sharded. So `live` has its names, and what `parameter` gives has the whole shape.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    renamings = [one for one in transforms if not isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    trace = Trace(shapes)
    gathered: dict[str, list[tuple[str, str, int]]] = {}
    # Experts are stacked in the order in which they are gathered.
    for at, name in sorted(enumerate(shapes), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(9), item[1])):
        target, pattern = rename_source_key(name, renamings, converters)
        if target not in live:
            target, pattern = rename_source_key(name, renamings, converters, prefix, live)
        if target not in live and name in live:
            target, pattern = name, None
        if target in live and pattern is None:
            trace.recorded.outputs.setdefault(target, at)
        elif target in live:
            gathered.setdefault(target, []).append((name, pattern, at))
    trace.conversions = [one for one in transforms if getattr(one, "_was_used", True)]
    unsharded = SimpleNamespace(get_parameter=parameter, config=model.config)
    for target, sources in gathered.items():
        converter = deepcopy(by_pattern[sources[0][1]])
        for name, pattern, at in sources:
            converter.add_tensor(target, name, pattern, _Traced(trace, at))
        # What cannot be converted keeps its names, so the model is seen to lack the result.
        with suppress(Exception):
            trace.put(converter.convert(target, model=unsharded, config=model.config))
    return trace
