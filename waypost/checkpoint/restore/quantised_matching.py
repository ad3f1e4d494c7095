"""Matching quantised tensors. The live tensor is filled, and must be of the saved kind and have the saved settings."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch

from waypost.checkpoint.restore.match_result import MatchResult
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.state.composites import take_apart
from waypost.checkpoint.state.placement import Placement, Placer
from waypost.checkpoint.state.tree import EntryNode
from waypost.checkpoint.state.walk import Scope
from waypost.checkpoint.torch_compat.quantised import HEADER, QuantisedWeight, float_attributes
from waypost.errors import CorruptError, some_of
from waypost.universal_format.manifest import DESCRIPTION_KEY, Path, TensorEntry, ValueEntry, name_of

_OFFSET = "nested_offset"
_MAX_HEADER_BYTES = 1 << 16


class _Fits(Protocol):
    def __call__(self, entry: TensorEntry, local: torch.Tensor, placement: Placement | None) -> bool: ...


class QuantisedMatch:
    """Matches the composites and the bitsandbytes weights of one restore. Call `finish` at the end of the match."""

    def __init__(self, result: MatchResult, reads: Reads, placer: Placer) -> None:
        self._result, self._reads, self._placer = result, reads, placer
        self._headers: list[tuple[TensorEntry, QuantisedWeight]] = []
        # What gives the live tensors their saved numbers, once all has been read.
        self._setters: list[Callable[[], object]] = []

    def description(self, node: EntryNode) -> dict[str, Any]:
        """The description of a saved composite."""
        entry = node.children[DESCRIPTION_KEY].entry
        saved = self._result.value_of(entry) if isinstance(entry, ValueEntry) else None
        if not (type(saved) is dict and type(saved.get("kind")) is str and type(saved.get("settings")) is dict):
            raise CorruptError(f"the checkpoint is malformed: {name_of(node.path)} does not say what tensor it is")
        return saved

    def refuse(self, node: EntryNode, scope: Scope, why: str) -> None:
        """Record why the saved composite cannot be restored."""
        self._result.used.update(entry.name for entry in node.entries())
        self._result.has_per_rank_fault |= scope.own
        kind = self.description(node)["kind"][:80]
        self._result.faults.append(f"{name_of(node.path)} is a tensor of class {kind} in the checkpoint, {why}")

    def refuse_layout(self, node: EntryNode, scope: Scope) -> None:
        self._result.has_per_rank_fault = True
        advice = f"resume with {self._result.reader.manifest.world_size} rank(s) and the same sharding"
        self.refuse(node, scope, f"whose blocks cannot be cut into the shards that the ranks have now; {advice}")

    def composite(
        self, node: EntryNode, live: torch.Tensor, scope: Scope, fits: _Fits, held: Placement | None = None
    ) -> None:
        """Read a saved composite into `live`. `held` places a slot that is not a DTensor like its parameter."""
        saved = self.description(node)
        local, placement = self._placer.locate(live, node.path, scope.own)
        per_rank = saved.get("per_rank") is True
        now, parts = take_apart(self._placer, live, local, placement or held, node.path, per_rank)
        if now["per_rank"] != per_rank or now.get("boxes") != saved.get("boxes"):
            return self.refuse_layout(node, scope)
        if now["kind"] != saved["kind"]:
            return self.refuse(node, scope, f"and of class {now['kind']} here; quantise as the saved run did")
        if now["shape"] != saved.get("shape"):
            return self.refuse(node, scope, f"of shape {saved.get('shape')}, and has {now['shape']} here")
        # A float is a scale or an offset, and so part of the value.
        for key, attribute in float_attributes(local).items():
            if type(number := saved["settings"].get(key)) is float:
                self._setters.append(partial(setattr, local, attribute, number))
                now["settings"][key] = number
        if differing := list(_differences(saved["settings"], now["settings"])):
            return self.refuse(node, scope, f"with other settings: {some_of(differing)}")
        children = {key: child.entry for key, child in node.children.items() if child.entry is not None}
        # Where ranks have different kinds of tensor, the tree has the parts of all.
        entries = {
            key: it for key, it in children.items() if not it.partial or self._result.was_held(node.children[key])
        }
        if other := sorted(map(str, entries.keys() ^ {DESCRIPTION_KEY, *parts})):
            return self.refuse(node, scope, f"and only one of it and the live one has {some_of(other)}")
        for entry in filter(None, (node.entry, *entries.values())):
            self._result.take(entry, scope)
        for name, (part, where) in parts.items():
            if not isinstance(entry := entries[name], TensorEntry):
                raise CorruptError(f"the checkpoint is malformed: {entry.name} is not a tensor")
            if fits(entry, part, where):
                self._reads.into(entry, part, where)

    def weight(
        self, module: EntryNode, names: Mapping[str, str], live: QuantisedWeight, scope: Scope, fits: _Fits
    ) -> None:
        """Read what a weight of bitsandbytes is decoded with. `names` has the stored name of each of its keys."""
        result, name = self._result, names[live.key]
        keys = [*live.parts, *(live.header or ())[:1]]
        paths: dict[Any, Path] = {key: (*module.path, names[key]) for key in (live.key, *keys)}
        nodes = {key: module.children.get(names[key]) for key in keys}
        # The weight means nothing without the others, so they are restored or left together.
        if skipped := [key for key, path in paths.items() if result.is_skipped(path)]:
            if live.key not in skipped:
                result.faults.append(f"{name_of(paths[skipped[0]])} can be skipped only along with its weight")
            for key, node in nodes.items():
                result.skip(paths[key], node, "skip= names its weight")
        elif name not in module.children:
            return
        elif live.header is not None and not any(str(key).startswith(f"{name}.") for key in module.children):
            # Earlier releases stored no scales for a weight that FSDP2 had sharded.
            result.note("saved without its scales, which keep their present values", name_of(paths[live.key]))
        elif lacking := [key for key, node in nodes.items() if not (node and isinstance(node.entry, TensorEntry))]:
            what = lacking[-1].rpartition(HEADER)[2].removeprefix(f"{live.key}.")
            result.faults.append(f"{name_of(paths[live.key])} is quantised with {what} here, and not in the checkpoint")
        else:
            for key, node in nodes.items():
                assert node is not None and isinstance(node.entry, TensorEntry)
                result.take(node.entry, scope)
                if key not in live.parts:
                    self._headers.append((node.entry, live))
                elif fits(node.entry, live.parts[key], None):
                    self._reads.into(node.entry, live.parts[key], None)

    def finish(self, watch: Callable[[Callable[[], Any]], Any]) -> None:
        """Compare the settings of the 4-bit weights, which are stored as tensors. `watch` gives reads a deadline."""
        if not self._headers:
            return
        if huge := [entry.name for entry, _ in self._headers if entry.nbytes > _MAX_HEADER_BYTES]:
            raise CorruptError(f"the checkpoint is malformed: {huge[0]} is too large for a weight's settings")
        reads = Reads(self._result.reader, self._result.view)
        tensors = [reads.whole(entry) for entry, _ in self._headers]
        watch(reads.plan)
        watch(reads.run)
        for (entry, live), tensor in zip(self._headers, tensors, strict=True):
            assert live.header is not None
            saved, now = _settings_in(tensor(), entry.name), _settings_in(live.header[1], entry.name)
            offset = saved.pop(_OFFSET, None)
            if differing := list(_differences(saved, now)):
                name = entry.name.partition(HEADER)[0]
                self._result.faults.append(f"{name} was quantised with other settings: {some_of(differing)}")
            elif live.offset is not None:
                if type(offset) is not float:
                    raise CorruptError(f"the checkpoint is malformed: {entry.name} has no {_OFFSET}")
                self._setters.append(partial(_fill, live.offset, offset))

    def apply(self) -> None:
        for setter in self._setters:
            setter()


def _fill(tensor: torch.Tensor, number: float) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.fill_(number)


def _settings_in(header: torch.Tensor, name: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        if type(settings := json.loads(bytes(header.tolist()))) is dict:
            return settings
    raise CorruptError(f"the checkpoint is malformed: {name} does not hold a weight's settings")


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """A setting that only one side has is one that another release of the library has added."""
    for key in (key for key in saved if key in now):
        if type(saved[key]) is dict and type(now[key]) is dict:
            yield from (f"{key}.{text}" for text in _differences(saved[key], now[key]))
        elif saved[key] != now[key]:
            yield f"{key} was {str(saved[key])[:80]} and is {str(now[key])[:80]}"
