"""Finds each tensor-parallel rank's model, and joins their shards as `universal_checkpoint_info` says they were cut.

One rank's model comes from its model file, from ZeRO-3's ranks, or from a pipeline's layer files.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, UnsupportedError, some_of
from waypost.reshard.files.file_tensors import checked_shape
from waypost.reshard.formats.deepspeed.layout import RankFile, TagFolder, open_rank, shapes_in, well_formed
from waypost.reshard.formats.deepspeed.partitions import check_layers, gathered
from waypost.reshard.model.arithmetic import average, cast, is_rounded, refuse_duplicates, replicated, same_bits, sample
from waypost.reshard.model.contents import MASTER, MODEL, Contents, SavedOptimizer
from waypost.reshard.model.tensors import Tensor, concat, join
from waypost.universal_format.boxes import Box, Shape, strides_of

_TIED = "tied_modules."
INFO = "universal_checkpoint_info"
_LITERAL = re.compile(r"\^((?:\w|\\\W)*)\$")
_MAX_NAME = 300

Shards = Sequence[tuple[str, Tensor]]


class RoundedMaster(NamedTuple):
    """A placeholder for a weight that is saved only as its master, to be cast to `dtype`."""

    parameter: str
    dtype: str


def trained_in(file: RankFile) -> list[str]:
    return [name for shapes in file.shapes() for name in shapes]


def training_dtype(file: RankFile) -> str:
    """The dtype that the run's config trains in, for a weight whose own dtype is not saved."""
    if any(file.setting(key, "enabled") is True for key in ("bf16", "bfloat16")):
        return "bfloat16"
    return "float16" if file.setting("fp16", "enabled") is True else "float32"


def whole_model(file: RankFile) -> dict[str, Any]:
    """The model in a model file of ZeRO-0, 1 or 2, with its ties restored."""
    with well_formed(file.where):
        model, trained = dict(file.saved["module"]), set(trained_in(file))
        for alias, owner in _shared_in(file).items():
            # DeepSpeed detects ties by address, which parameters with no elements also share.
            if alias not in trained and isinstance(model.get(owner), Tensor) and model[owner].numel:
                copies = [(name, model[name]) for name in (owner, alias) if isinstance(model.get(name), Tensor)]
                tied = replicated(copies, f"a tied weight of {file.where}")
                merged = {id(tensor) for _, tensor in copies}
                model = {name: tied if id(value) in merged else value for name, value in model.items()}
    return model


def zero3_model(files: Sequence[RankFile], contents: Contents) -> dict[str, Any]:
    """The model from each data-parallel rank's ZeRO-3 model file, in which parameters are only placeholders."""
    first = files[0]
    with well_formed(first.where):
        module, buffers = dict(first.saved["module"]), set(first.saved["buffer_names"])
        found: dict[str, Any] = {
            name: RoundedMaster(name, module[name].dtype if name in module else training_dtype(first))
            for name in trained_in(first)
        }
        for name, shape in shapes_in(first.saved.get("frozen_param_shapes") or {}, first.where).items():
            found[name] = gathered(tuple(_fragment(file, name, shape, len(files), first) for file in files), 0, shape)
        if first.saved.get("frozen_param_shapes"):
            refuse_duplicates({file.where: list(file.saved["frozen_param_fragments"].values()) for file in files})
        found |= {alias: found[owner] for alias, owner in _shared_in(first).items() if owner in found}
    # A module that its parent holds twice is not in `shared_params`, but both names lead to the same placeholders.
    meanings: dict[int, set[Any]] = {}
    for name in found.keys() & module.keys():
        meanings.setdefault(id(module[name]), set()).add(found[name])
    model = {}
    for name, value in module.items():
        # ZeRO-3's stand-in for a parameter is empty. Older releases gave it one element.
        is_placeholder = isinstance(value, Tensor) and value.shape in ((0,), (1,))
        if name in found:
            model[name] = found[name]
        elif name in buffers or not is_placeholder or str(name).endswith("_extra_state"):
            model[name] = value
        elif len(meanings.get(id(value), ())) == 1:
            model[name] = next(iter(meanings[id(value)]))
        else:
            why = "this release of DeepSpeed saved neither its values nor what it is tied to"
            contents.leave_behind(f"{MODEL}/{name}", why)
    if buffers and len(files) > 1:
        contents.note("the buffers are those of data-parallel rank 0")
    return model | {name: value for name, value in found.items() if name not in model}


def _fragment(file: RankFile, name: str, shape: Sequence[int], ranks: int, first: RankFile) -> Tensor:
    with well_formed(file.where):
        fragment: Tensor = file.saved["frozen_param_fragments"][name].flatten()
        dtype = first.saved["frozen_param_fragments"][name].dtype
    if (fragment.dtype, fragment.numel) != (dtype, -(-prod(shape) // ranks)):
        raise MismatchError(
            f"{file.where} has {fragment} of the frozen {name[:200]} {list(shape)}, which is not one share of "
            f"{ranks}: it is from another run, or is quantised"
        )
    return fragment


def _shared_in(file: RankFile) -> dict[str, str]:
    """The map from each tied name to its owner. Older releases save a list of pairs."""
    return dict(file.saved.get("shared_params") or {})


def pipeline_model(
    tag: TagFolder, tp: int, stages: Sequence[RankFile], states: Sequence[SavedOptimizer], lenient: bool
) -> dict[str, Any]:
    """The model from the layer files, named as in a PipelineModule: `<layer>.<key>` and `tied_modules.<tie>.<key>`."""
    trained = dict.fromkeys(name for stage in stages for name in trained_in(stage))
    named = [*trained, *(name for stage in stages for name in stage.saved.get("buffer_names") or ())]
    own = {int(head) for name in named if (head := name.partition(".")[0]).isdecimal()}
    numbers = {layer for layer, _ in tag.layers} | (set() if tag.is_universal else own)
    layers = {number: open_rank(tag.folder, tag.take(tag.layer_file(number, tp))) for number in sorted(numbers)}
    if not lenient:
        check_layers(layers, {name: slots[MASTER] for state in states for name, slots in state.slots.items()})
    ties: dict[str, dict[str, Tensor]] = {}
    for name, slots in (item for state in states for item in state.slots.items()):
        if name.startswith(_TIED):
            tie, _, key = name.removeprefix(_TIED).partition(".")
            ties.setdefault(tie, {}).setdefault(key, slots[MASTER])
    copies: dict[str, list[tuple[str, Any]]] = {}
    for number, layer in layers.items():
        # Nothing records which layers are tied. A layer counts as tied if the optimizer does not name it and it has the
        # values of a tie.
        matches = [] if number in own else [tie for tie, masters in ties.items() if _holds(layer.saved, masters)]
        for key, value in layer.saved.items():
            name = f"{_TIED}{matches[0]}.{key}" if len(matches) == 1 else f"{number}.{key}"
            copies.setdefault(name, []).append((layer.where, value))
            if len(matches) == 1 and (master := ties[matches[0]].get(key)):
                copies[name].append(("its master weights", cast(master, value.dtype, name)))
    model = {key: replicated(one, key) if isinstance(one[0][1], Tensor) else one[0][1] for key, one in copies.items()}
    absent = [name for name in trained if name not in model]
    if not tag.is_universal and (lost := [name for name in absent if not name.startswith(_TIED)]):
        raise CorruptError(f"the layer files in {tag.folder.url} lack {some_of(lost, 4)}; they are from another run")
    return model | {name: RoundedMaster(name, training_dtype(stages[0])) for name in absent}


def _holds(saved: Mapping[Any, Any], masters: Mapping[str, Tensor]) -> bool:
    return all(isinstance(saved.get(key), Tensor) and is_rounded(saved[key], found) for key, found in masters.items())


class PatternTable:
    """Regular expressions from a file, each with a value. AutoTP writes one for each name, so literals go in a dict."""

    def __init__(self, patterns: Iterable[str] | Mapping[str, Any] | None, where: str) -> None:
        self._names: dict[str, Any] = {}
        self._others: list[tuple[re.Pattern[str], Any]] = []
        valued = patterns if isinstance(patterns, Mapping) else dict.fromkeys(patterns or (), True)
        for pattern, value in valued.items():
            if literal := _LITERAL.fullmatch(pattern):
                self._names[literal[1].replace("\\", "")] = value
                continue
            # Nested repetition can take exponential time to match.
            repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+{", "?|"))
            try:
                if repeats > 3 or choices > 8 or re.search(r"\)[*+{]", pattern):
                    raise re.error("it repeats too much")
                self._others.append((re.compile(pattern), value))
            except re.error as error:
                shown = pattern[:100]
                raise UnsupportedError(f"{where} has the pattern {shown!r}, which is refused: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._names or self._others)

    def get(self, name: str) -> Any:
        if name in self._names:
            return self._names[name]
        return next((value for pattern, value in self._others if pattern.match(name[:_MAX_NAME])), None)


class TensorParallelLayout:
    """How each parameter was sharded, from the model files of the first tensor-parallel rank of each stage."""

    def __init__(self, files: Sequence[RankFile]) -> None:
        self._where = where = files[0].where
        with well_formed(where):
            self._buffers = {name for file in files for name in file.saved.get("buffer_names") or ()}
            info = files[0].saved.get(INFO) or {}
            affine = info.get("affine_map") or {}
            if affine.get("version", 1) != 1:
                raise UnsupportedError(f"{where} describes tensor parallelism in a newer way; upgrade waypost")
            self._maps = PatternTable(affine.get("params"), where)
            self._refused = PatternTable(info.get("autotp_unsupported_parameter_patterns"), where)
            self._replicated = PatternTable(info.get("tp_replicated_parameter_patterns"), where)
            self._averaged = PatternTable(info.get("parameter_to_average_patterns"), where)
            self._rows = PatternTable(info.get("parameter_with_row_parallelism_patterns"), where)
            self._halved = PatternTable(info.get("parameter_with_2_sub_params_cat_dim_0"), where)
            self._widths = PatternTable(info.get("sub_param_shard_widths"), where)
            fused = info.get("parameter_with_sub_params") or ()
            self._fused = PatternTable({pattern: entry for entry in fused for pattern in entry["patterns"]}, where)

    def joined(self, name: str, shards: Shards, what: str) -> Tensor:
        """Join the shards of the parameter `name`, or of one of its slots. `what` names the tensor in errors."""
        tensors = [tensor for _, tensor in shards]
        with well_formed(self._where):
            if reason := self._refused.get(name):
                raise UnsupportedError(f"{self._where} says that {what} cannot be joined: {str(reason)[:200]}")
            if found := self._maps.get(name):
                return self._mapped(found, shards, what)
            if self._replicated.get(name) or name in self._buffers:
                return replicated(shards, what)
            if self._averaged.get(name):
                return average(shards, what)
            if self._halved.get(name):
                return _interleaved(tensors, 0, [[tensor.shape[0] // 2 for tensor in tensors]] * 2)
            if fused := self._fused.get(name):
                return _interleaved(tensors, fused["partition_dim"], self._section_widths(name, fused, tensors))
            if self._rows.get(name):
                return concat(tensors, 1)
            # A tensor that no pattern names is taken as sharded along axis 0, but only if the patterns look complete.
            if not (self._maps or self._rows) or not tensors[0].shape or _look_alike(tensors):
                raise UnsupportedError(
                    f"{self._where} is one of {len(shards)} tensor-parallel ranks, and nothing in it says how {what} "
                    "was cut; describe the model files with --spec, or save with universal_checkpoint_info"
                )
            return concat(tensors, 0)

    def _section_widths(self, name: str, fused: Mapping[str, Any], tensors: Sequence[Tensor]) -> list[list[int]]:
        """The width of each section of a fused tensor, on each rank."""
        if widths := self._widths.get(name):
            return [list(section) for section in widths]
        axis, ranks = fused["partition_dim"], len(tensors)
        sizes = fused["shape"][axis]
        if not isinstance(sizes, tuple | list):
            raise UnsupportedError(f"{self._where} does not record the sizes of the sections of {name}")
        return [[size // ranks] * ranks for size in sizes]

    def _mapped(self, found: Mapping[str, Any], shards: Shards, what: str) -> Tensor:
        """Join shards by an entry of `affine_map`, which says where each piece of each shard lies in the whole."""
        shape = checked_shape(found["logical_shape"], self._where)
        copies: dict[Box, list[tuple[str, Tensor]]] = {}
        for rank, (where, tensor) in enumerate(shards):
            held = found["ranks"][rank if rank in found["ranks"] else str(rank)]
            shard = tensor.reshape(checked_shape(held["shard_shape"], self._where))
            for piece in held["pieces"]:
                size = checked_shape(piece["shape"], self._where)
                if 0 in size:
                    continue
                whole, part = _box(size, shape, *piece["source"]), _box(size, shard.shape, *piece["dest"])
                if whole is None or part is None or piece.get("scale", 1) != 1:
                    raise UnsupportedError(f"{where} holds {what} scaled or reordered, which cannot be undone")
                copies.setdefault(whole, []).append((where, shard.part(part)))
        parts = [(box.offset, replicated(held, what)) for box, held in copies.items()]
        return join(shards[0][1].dtype, shape, parts, what)


def _box(size: Shape, shape: Shape, offset: int, strides: Sequence[int]) -> Box | None:
    """The box of a row-major tensor that a strided view covers, or None if the view is not a box."""
    if not len(size) == len(shape) == len(strides) or type(offset) is not int:
        return None
    corner = []
    for extent, stride, dense in zip(size, strides, strides_of(shape), strict=True):
        if extent > 1 and stride != dense:
            return None
        index, offset = divmod(offset, dense)
        corner.append(index)
    return box if (box := Box(tuple(corner), size)).lies_in(shape) else None


def _interleaved(tensors: Sequence[Tensor], axis: int, widths: Sequence[Sequence[int]]) -> Tensor:
    cut = [tensor.split(axis, [section[rank] for section in widths]) for rank, tensor in enumerate(tensors)]
    return concat([parts[section] for section in range(len(widths)) for parts in cut], axis)


def _look_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether samples of the shards are equal and not all zero, so that they may be replicas."""
    first = sample(tensors[0])
    return bool(first.any()) and all(same_bits(first, sample(other)) for other in tensors[1:])
