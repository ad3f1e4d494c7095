"""Joining the shards of tensor-parallel ranks, as `universal_checkpoint_info` says they were cut."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from waypost.errors import UnsupportedError
from waypost.reshard.files.file_tensors import checked_shape
from waypost.reshard.formats.deepspeed.ranks import RankFile, well_formed
from waypost.reshard.model.arithmetic import average, replicated, same_bits
from waypost.reshard.model.sample_checks import sample
from waypost.reshard.model.tensors import Tensor, concat, join
from waypost.universal_format.boxes import Box, Shape, strides_of

INFO = "universal_checkpoint_info"
_LITERAL = re.compile(r"\^((?:\w|\\\W)*)\$")
_MAX_NAME = 300

Shards = Sequence[tuple[str, Tensor]]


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
                raise UnsupportedError(
                    f"{where} has the pattern {pattern[:100]!r}, which is refused: {error}"
                ) from None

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
            # A tensor that no pattern names is sharded along axis 0. That is assumed only if the patterns look
            # complete.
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
        return join(
            shards[0][1].dtype, shape, [(box.offset, replicated(held, what)) for box, held in copies.items()], what
        )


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
