"""Reading saved slots straight into the flat buffers of DeepSpeed or FSDP1, and restoring an engine's counters."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from waypost.checkpoint.restore.matching import ON_CPU, Build, MatchContext, Matcher
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.state import statefuls
from waypost.checkpoint.state.containers import ABSENT
from waypost.checkpoint.state.flat import ENGINE, PARTITIONS, SCHEDULER, flat_optimizer, layout_of, view_of
from waypost.checkpoint.state.placement import TORCH_DTYPES, Placement, is_ordinary
from waypost.checkpoint.state.tree import EntryNode
from waypost.checkpoint.torch_compat import deepspeed
from waypost.checkpoint.torch_compat.flat_buffers import FlatBuffer, FlatOptimizer, Span
from waypost.errors import CorruptError
from waypost.reshard.model.contents import MASTER, STEP
from waypost.universal_format.manifest import EXTRA_KEY, MASTER_ORIGIN, Entry, TensorEntry, name_of

# Where the reader of DeepSpeed's own files puts the engine's step count.
_GLOBAL_STEPS = "global_steps"
# Once a beta to the power of the step count is below this, Adam's updates no longer depend on the count.
_NEGLIGIBLE = 1e-4


class SavedSlots(NamedTuple):
    """What the checkpoint has of a parameter that is to be restored."""

    node: EntryNode
    weight: Entry | None


class FlatMatch:
    """Matches the slots of one optimizer. A parameter that `saved`, which goes by id, lacks keeps its present state."""

    def __init__(
        self, matcher: Matcher, flat: FlatOptimizer, saved: Mapping[int, SavedSlots], context: MatchContext
    ) -> None:
        self._matcher, self._result, self._flat, self._context = matcher, matcher.result, flat, context
        self._saved = saved
        # For each buffer: the options of its group, and the saved step counts of its members.
        self._steps: list[tuple[dict[str, Any], list[TensorEntry]]] = []

    def plan(
        self, node: EntryNode, watch: Callable[[Build], Any]
    ) -> Callable[[list[dict[str, Any]], dict[str, Any]], None]:
        """Returns what to call after the reads, with the options of each group and the optimizer's extra state."""
        flat = self._flat
        self._check_layout(node)
        makers = [self._buffer(buffer) for buffer in flat.buffers]
        self._check_steps(watch)

        def load(options: list[dict[str, Any]], extra: dict[str, Any]) -> None:
            states = [{key: make() for key, make in found.items()} for found in makers]
            if PARTITIONS in extra:
                kept = extra[PARTITIONS]
                states = getattr(kept, "value", kept)["state"]
            for buffer, state in zip(flat.buffers, states, strict=True):
                flat.inner.state.pop(buffer.tensor, None)
                if state:
                    flat.inner.state[buffer.tensor] = state
            for group, saved in zip(flat.inner.param_groups, options, strict=True):
                group.update(saved)

        return load

    def _check_layout(self, optimizer: EntryNode) -> None:
        node = optimizer.find((EXTRA_KEY, PARTITIONS, "layout"))
        if node is None or node.entry is None or self._result.is_skipped(node.path):
            return
        if isinstance(node.entry, TensorEntry) or self._result.value_of(node.entry) != layout_of(self._flat):
            self._result.has_per_rank_fault = True
            self._result.faults.append(
                f"{name_of(optimizer.path)} has quantised or factored state, which fits only the partitions that "
                "it was saved from; resume with the same world size and sharding"
            )

    def _check_steps(self, watch: Callable[[Build], Any]) -> None:
        """Refuse to give a parameter the step count of others, where that would change the size of its updates."""
        if not self._steps:
            return
        reads = Reads(self._result.reader, self._result.view)
        wanted = [(options, {it.name: reads.whole(it) for it in entries}) for options, entries in self._steps]
        watch(reads.plan)
        watch(reads.run)
        for options, found in wanted:
            (least, behind), (most, ahead) = (
                pick((float(get()), name) for name, get in found.items()) for pick in (min, max)
            )
            if least < most and float(max(options.get("betas", (1,)))) ** max(least, 0) > _NEGLIGIBLE:
                self._result.faults.append(
                    f"{behind} is {least:.0f} and {ahead} is {most:.0f}, but DeepSpeed or FSDP1 keeps one count for "
                    "both; go on with DDP or FSDP2, which keep one for each parameter"
                )
                return

    def _buffer(self, buffer: FlatBuffer) -> dict[Any, Build]:
        live = self._flat.inner.state.get(buffer.tensor, {})
        # By slot, the members that have it. `kept` has those whose present values stay.
        found: dict[Any, list[tuple[Span, EntryNode, SavedSlots]]] = {}
        kept: dict[Any, set[Span]] = {key: set() for key in live}
        for parameter, span in buffer.members:
            if (saved := self._saved.get(id(parameter))) is None:
                for spans in kept.values():
                    spans.add(span)
                continue
            for key, child in saved.node.children.items():
                if self._result.is_skipped(child.path):
                    self._result.skip(child.path, child)
                    kept.setdefault(key, set()).add(span)
                elif isinstance(child.entry, TensorEntry) and child.entry.origin == MASTER_ORIGIN:
                    self._master(buffer, span, child.entry)
                else:
                    found.setdefault(key, []).append((span, child, saved))
        makers: dict[Any, Build] = {key: partial(live.get, key) for key in live if kept[key]}
        for key, members in found.items():
            # The slots of a scalar parameter all have its shape, so the other members decide.
            span, child, _ = max(members, key=lambda member: len(member[0].shape))
            if key != STEP and isinstance(child.entry, TensorEntry) and (child.entry.shape or not span.shape):
                makers[key] = self._elementwise(buffer, members, live.get(key), kept.get(key, set()))
            else:
                makers[key] = self._shared(buffer, key, [child for _, child, _ in members])
        return makers

    def _master(self, buffer: FlatBuffer, span: Span, entry: TensorEntry) -> None:
        self._result.take(entry, self._context.scope)
        if buffer.is_master and self._fits(entry, span):
            self._matcher.reads.into(entry, *view_of(buffer.tensor.detach(), span))

    def _elementwise(
        self, buffer: FlatBuffer, members: list[tuple[Span, EntryNode, SavedSlots]], live: Any, kept: set[Span]
    ) -> Build:
        dtype = self._dtype_of(buffer, *members[0][1:])
        in_place = is_ordinary(live) and (live.shape, live.dtype) == (buffer.tensor.shape, dtype)
        # Made only once the match has been accepted, and read into directly, so that no slot is in memory twice.
        get = cache(lambda: live if in_place else torch.zeros_like(buffer.tensor.detach(), dtype=dtype))
        for span, child, _ in members:
            if not isinstance(entry := child.entry, TensorEntry):
                self._result.faults.append(f"{name_of(child.path)} is not a tensor, as it is for other parameters")
                continue
            self._result.take(entry, self._context.scope)
            if not (self._fits(entry, span) and span.count):
                continue
            if in_place:
                self._matcher.reads.into(entry, *view_of(live.detach(), span))
            else:
                placement = view_of(buffer.tensor.detach(), span)[1]
                self._matcher.reads.fresh(entry, placement, partial(_part, get, span))
        # A buffer has one step count, so a parameter that never had a gradient gets moments of zero, as under ZeRO.
        unsaved = {span for _, span in buffer.members} - kept - {span for span, _, _ in members}

        def build() -> torch.Tensor:
            for span in unsaved:
                _part(get, span).zero_()
            return get()

        return build

    def _dtype_of(self, buffer: FlatBuffer, slot: EntryNode, saved: SavedSlots) -> torch.dtype:
        """A slot that had the dtype of what its optimizer stepped has that of what this one steps."""
        assert isinstance(slot.entry, TensorEntry)
        master = saved.node.children.get(MASTER)
        stepped = master.entry if master is not None else saved.weight
        follows = not isinstance(stepped, TensorEntry) or stepped.dtype == slot.entry.dtype
        return buffer.tensor.dtype if follows else TORCH_DTYPES[slot.entry.dtype]

    def _fits(self, entry: TensorEntry, span: Span) -> bool:
        if entry.shape != span.shape or not TORCH_DTYPES[entry.dtype].is_floating_point:
            self._result.faults.append(
                f"{entry.name} is {entry.dtype} {list(entry.shape)}, and the flat buffers of DeepSpeed and FSDP1 take "
                f"one float for each element of a parameter, here {list(span.shape)}"
            )
            return False
        return True

    def _shared(self, buffer: FlatBuffer, key: Any, nodes: list[EntryNode]) -> Build:
        """A slot such as the step count, which the buffer has once."""
        context = self._context._replace(device=buffer.tensor.device)
        makers = [self._matcher.match(node, ABSENT, node.path, context) for node in nodes]
        if key != STEP:
            return makers[0]
        inner = self._flat.inner
        options = inner.param_groups[buffer.group]
        counts = [node.entry for node in nodes if isinstance(node.entry, TensorEntry) and not node.entry.shape]
        if counts[1:]:
            self._steps.append((options, counts))
        device = buffer.tensor.device if options.get("fused") or options.get("capturable") else "cpu"

        def build() -> Any:
            step = max((make() for make in makers), key=float)
            if deepspeed.keeps_steps_as_numbers(inner):
                return int(step)
            if not isinstance(step, torch.Tensor):
                return torch.tensor(float(step), device=device)
            return step.to(device, copy=True)

        return build


def _part(get: Callable[[], torch.Tensor], span: Span) -> torch.Tensor:
    return view_of(get().detach(), span)[0]


def match_engine(matcher: Matcher, optimizer: Any, node: EntryNode) -> Callable[[Any], None]:
    """Returns what to call after the optimizer is loaded, with the `ENGINE` item of its extra state or None."""
    if (engine := deepspeed.engine_of(optimizer)) is None:
        return lambda saved: None
    result, name = matcher.result, name_of((*node.path, EXTRA_KEY, ENGINE))
    is_skipped = result.is_skipped((*node.path, EXTRA_KEY, ENGINE))
    # DeepSpeed's own files have the counters at the top. Other checkpoints have none, and their step stands in.
    tops = {key: top for key in (ENGINE, _GLOBAL_STEPS) if (top := result.root.children.get(key)) is not None}
    tops = tops if len(tops) == 2 and not any(result.is_skipped(top.path) for top in tops.values()) else {}
    foreign = {key: matcher.match(top, ABSENT, top.path, ON_CPU) for key, top in tops.items()}
    step = result.reader.manifest.step

    def load(saved: Any) -> None:
        deepspeed.relink(engine)
        if is_skipped:
            return
        if saved is None and foreign and isinstance(counters := foreign[ENGINE](), dict):
            saved = counters | {_GLOBAL_STEPS: foreign[_GLOBAL_STEPS]()}
        saved = saved or {_GLOBAL_STEPS: _steps_of(engine, step)}
        if not (isinstance(saved, dict) and type(saved.get(_GLOBAL_STEPS)) is int):
            raise CorruptError(f"the checkpoint is malformed: {name} has no step count")
        deepspeed.load_counters(engine, saved)
        if SCHEDULER in saved and (scheduler := statefuls.as_stateful(engine.lr_scheduler)) is not None:
            statefuls.check_stateful(scheduler, scheduler.state_dict(), saved[SCHEDULER], complete=True)
            statefuls.load_stateful(scheduler, saved[SCHEDULER], f"{name}/{SCHEDULER}")

    return load


def _steps_of(engine: Any, default: int | None) -> int:
    return int(max((state[STEP] for state in engine.optimizer.state.values() if STEP in state), default=default or 0))


def follow_weights(matcher: Matcher) -> None:
    """Call it last. Whatever DeepSpeed keeps of a restored weight is made to agree with it.

    That is ZeRO-3's gathered copy, and a master that was not restored, which the next step would write to the model.
    """
    tensors, entries, reads = matcher.tensors, matcher.result.view.entries, matcher.reads
    owners = [it for it in deepspeed.engines() if any(id(parameter) in tensors for parameter in it.module.parameters())]
    deepspeed.drop_gathered(owners, (tensor for tensor, _, _ in tensors.values()))
    for engine in owners:
        deepspeed.check_engine(engine)
        flat = flat_optimizer(engine.optimizer) if deepspeed.has_masters(engine) else None
        for buffer in flat.buffers if flat is not None else ():
            for parameter, span in buffer.members:
                if not (buffer.is_master and span.count and id(parameter) in tensors):
                    continue
                paths = tensors[id(parameter)][2]
                saved = (entries.get(name_of(path)) for path in paths if not matcher.result.is_skipped(path))
                entry = next((it for it in saved if isinstance(it, TensorEntry) and it.shape == span.shape), None)
                if entry is not None:
                    master: tuple[torch.Tensor, Placement] = view_of(buffer.tensor.detach(), span)
                    reads.into_unless_taken(matcher.precision.source_of(entry, master[0]), *master)
