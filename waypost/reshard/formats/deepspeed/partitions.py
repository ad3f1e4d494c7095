"""Undoing ZeRO: from the flat buffers of the data-parallel ranks to each parameter's master weights and moments."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.files.state_dict_reader import sanitize
from waypost.reshard.formats.deepspeed.layout import RankFile, check_agree, number_in, well_formed
from waypost.reshard.model.arithmetic import FLOATS, is_near, is_rounded, refuse_duplicates, step_tensor
from waypost.reshard.model.contents import MASTER, OPTIMIZER, STEP, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.tensors import Array, Tensor, Zeros, concat
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import GROUPS_KEY, Key

INNER = "optimizer_state_dict"
_MASTERS_1_2, _MASTERS_3 = "single_partition_of_fp32_groups", "fp32_flat_groups"
# A group is padded to a multiple of at most this many elements for each rank.
_ALIGNMENT = 8
_SAMPLED_PARAMETERS = 5


class ZeroPartition:
    """What one data-parallel rank saved of the optimizer."""

    def __init__(self, file: RankFile) -> None:
        self.file, self.where = file, file.where
        with well_formed(self.where):
            self.saved = saved = file.saved[INNER]
            if _MASTERS_1_2 not in saved and _MASTERS_3 not in saved:
                raise UnsupportedError(f"{self.where} has the ZeRO layout of DeepSpeed 0.3 or of a fork")
            self.stage = number_in(saved.get("zero_stage"))
            self.is_zero3 = _MASTERS_3 in saved
            self.masters: list[Tensor] = list(saved[_MASTERS_3 if self.is_zero3 else _MASTERS_1_2])
            if not all(isinstance(flat, Tensor) and len(flat.shape) == 1 for flat in self.masters):
                raise TypeError("its master weights are not flat tensors")
            base = saved[INNER if self.is_zero3 else "base_optimizer_state"]
            # An elastic checkpoint has a list of states, and no groups.
            states = dict(enumerate(base)) if isinstance(base, list) else base["state"]
            self.groups: list[dict[str, Any]] = [] if isinstance(base, list) else list(map(dict, base[GROUPS_KEY]))
            self.states = [dict(states.get(flat, {})) for flat in range(len(self.masters))]
            self.owners = owners_of(self.groups, len(self.masters))
            self.steps = [self._step(flat) for flat in range(len(self.masters))]

    def _step(self, flat: int) -> int | float | None:
        group = self.groups[self.owners[flat]] if self.groups else {STEP: self.saved.get("base_optimizer_state_step")}
        return number_in(self.states[flat].get(STEP, group.get(STEP) if self.states[flat] else None))

    def facts(self) -> dict[str, Any]:
        """Values that must be equal in all data-parallel ranks' files."""
        facts = {f"optimizer step (flat buffer {flat})": step for flat, step in enumerate(self.steps)}
        for index, group in enumerate(self.groups):
            facts |= {f"{key} (group {index})": group.get(key) for key in ("lr", "weight_decay", "eps")}
        return facts | {"ZeRO stage": self.stage, "flat buffer count": len(self.masters)} | self.file.run_facts()

    def check_ranks(self, model: RankFile, ranks: int) -> None:
        counts = self.saved.get("partition_count", ranks)
        for count in counts if isinstance(counts, list) else [counts]:
            check_agree([(model.where, {"data-parallel size": ranks}), (self.where, {"data-parallel size": count})])


def owners_of(groups: Sequence[Mapping[str, Any]], flats: int) -> list[int]:
    """The group of each flat buffer. ZeRO-3 cuts a large group into several."""
    listed = [(flat, index) for index, group in enumerate(groups) for flat in group["params"]]
    if groups and [flat for flat, _ in listed] != list(range(flats)):
        raise ValueError("its groups do not list its flat buffers")
    return [index for _, index in listed] if groups else list(range(flats))


def groups_of(
    saved: Sequence[Mapping[str, Any]], owners: Sequence[int], shapes: Sequence[Mapping[str, Shape]], contents: Contents
) -> list[ParamGroup]:
    groups: dict[int, ParamGroup] = {}
    for index, members in zip(owners, shapes, strict=True):
        if index not in groups:
            options = {key: value for key, value in (saved[index] if saved else {}).items() if key != "params"}
            groups[index] = ParamGroup(index, [], sanitize(options, (OPTIMIZER, GROUPS_KEY, index), contents))
        groups[index].parameters += members
    return list(groups.values())


def state_of(ranks: Sequence[ZeroPartition], model: RankFile, contents: Contents) -> SavedOptimizer:
    """Join the data-parallel ranks' partitions. If the moments cannot be split by parameter, only masters are kept."""
    first, shapes = ranks[0], model.shapes() or ranks[0].file.shapes()
    check_agree([(rank.where, rank.facts()) for rank in ranks])
    if not shapes or (not model.shapes() and len(shapes) != len(first.masters)):
        raise UnsupportedError(f"{model.where} does not say which parameters are in each of ZeRO's flat buffers")
    counts = [(model.where, len(shapes)), (first.where, len(first.masters))]
    check_agree([(where, {"flat buffer count": count}) for where, count in counts])
    if first.is_zero3:  # the other stages record where each rank's part lies
        refuse_duplicates({rank.where: rank.masters for rank in ranks})
    state = SavedOptimizer(groups=groups_of(first.groups, first.owners, shapes, contents))
    splitters = [_splitter(ranks, flat, members, model) for flat, members in enumerate(shapes)]
    for flat, cut in enumerate(splitters):
        state.slots |= {name: {MASTER: master} for name, master in cut([rank.masters[flat] for rank in ranks]).items()}
    try:
        moments = [_moments(ranks, flat, shapes[flat], cut) for flat, cut in enumerate(splitters)]
    except UnsupportedError as error:
        contents.leave_behind("the optimizer's state, but for its master weights", str(error))
        return state
    for found in moments:
        for name, slots in found.items():
            state.slots[name] = slots | state.slots[name]
    if not first.groups:
        contents.note("the optimizer's options, such as its learning rate, are not saved in an elastic checkpoint")
    if any(first.states) and not all(slots or not shapes[flat] for flat, slots in enumerate(first.states)):
        contents.note(f"{first.where} has no moments for some parameters, as older releases save a partial offload")
    return state


_Splitter = Callable[[Sequence[Tensor]], dict[str, Tensor]]


def _moments(ranks: Sequence[ZeroPartition], flat: int, shapes: Mapping[str, Shape], cut: _Splitter) -> dict[str, Any]:
    first, size = ranks[0], max(rank.masters[flat].numel for rank in ranks)
    step = first.steps[flat]
    slots: dict[str, dict[Key, Any]] = {name: {} if step is None else {STEP: step_tensor(step)} for name in shapes}
    if any(group.get("use_muon") for group in first.groups):
        raise UnsupportedError(f"{first.where} holds the state of Muon, which ZeRO lays out in its own way")
    check_agree([(rank.where, {"slots": ", ".join(sorted(map(str, rank.states[flat])))}) for rank in ranks])
    for slot in first.states[flat]:
        if slot == STEP or first.states[flat][slot] is None:
            continue
        parts = [rank.states[flat][slot] for rank in ranks]
        for rank, part in zip(ranks, parts, strict=True):
            # The last ranks may keep their padding on the moments and not on the masters.
            fits = isinstance(part, Tensor) and len(part.shape) == 1 and part.dtype in FLOATS
            if not fits or not rank.masters[flat].numel <= part.numel <= size + _ALIGNMENT * len(ranks):
                raise UnsupportedError(
                    f"{str(slot)[:100]} in {rank.where} is not one float for each element of the parameters, as in "
                    "a quantised or factored optimizer"
                )
        for name, tensor in cut(parts).items():
            slots[name][slot] = tensor
    return slots


def _splitter(ranks: Sequence[ZeroPartition], flat: int, shapes: Mapping[str, Shape], model: RankFile) -> _Splitter:
    """A function that splits the ranks' parts of flat buffer number `flat` into one tensor for each parameter."""

    def check_sizes(parts: Sequence[Tensor], sizes: Sequence[Sequence[int]]) -> None:
        for rank, part, allowed in zip(ranks, parts, sizes, strict=True):
            if part.numel not in allowed or part.dtype != parts[0].dtype:
                raise MismatchError(
                    f"{rank.where} has a flat buffer of {part}, which does not fit the parameters in {model.where}: "
                    "they are from different runs; copy all files of one checkpoint again"
                )

    if ranks[0].is_zero3:
        shares = [-(-prod(shape) // len(ranks)) for shape in shapes.values()]

        def cut_each(parts: Sequence[Tensor]) -> dict[str, Tensor]:
            check_sizes(parts, [[sum(shares)]] * len(ranks))
            shared, starts = tuple(parts), zip(shapes, accumulate(shares, initial=0), strict=False)
            return {name: gathered(shared, at, shapes[name]) for name, at in starts}

        return cut_each
    spans, end = _spans(ranks[0], flat, shapes)
    size = _partition_size(ranks, flat, end)
    _check_mappings(ranks, flat, spans, size, model)

    def cut_group(parts: Sequence[Tensor]) -> dict[str, Tensor]:
        check_sizes(parts, [range(min(max(end - at * size, 0), size), size + 1) for at in range(len(ranks))])
        whole = concat(parts)
        return {name: whole.narrow(0, *span).reshape(shapes[name]) for name, span in spans.items()}

    return cut_group


def _spans(rank: ZeroPartition, flat: int, shapes: Mapping[str, Shape]) -> tuple[dict[str, tuple[int, int]], int]:
    """Under ZeRO-1 and 2, where each parameter lies in its group, and where the last gap ends."""
    spans, at = {}, 0
    with well_formed(rank.where):
        saved = rank.saved.get("param_alignment_paddings")
        for (name, shape), gap in zip(shapes.items(), saved[flat] if saved else [0] * len(shapes), strict=True):
            if type(gap) is not int or gap < 0:
                raise ValueError("a padding is no count")
            spans[name] = at, at + prod(shape)
            at += prod(shape) + gap
    return spans, at


def _partition_size(ranks: Sequence[ZeroPartition], flat: int, end: int) -> int:
    """Each rank's partition size: the first rank's if plausible, or else the usual one, so that its check fails."""
    least, size = -(-end // len(ranks)), ranks[0].masters[flat].numel
    # A rank that holds the whole group also holds its padding, which is cut from the masters.
    return size if least <= size < min(least + _ALIGNMENT, end) else least + least % 2


def _check_mappings(
    ranks: Sequence[ZeroPartition], flat: int, spans: Mapping[str, tuple[int, int]], size: int, model: RankFile
) -> None:
    """Raise if a rank's `param_slice_mappings` put a parameter elsewhere than the model file's shapes do."""
    # With round-robin gradients, many releases record the places that the parameters had before being reordered.
    if model.setting("zero_optimization", "round_robin_gradients"):
        return
    for at, rank in enumerate(ranks):
        with well_formed(rank.where):
            mappings = rank.saved.get("param_slice_mappings")
            for name, address in mappings[flat].items() if mappings else ():
                start, stop = (min(max(edge - at * size, 0), size) for edge in spans.get(name, (0, 0)))
                fields = address if isinstance(address, dict) else address.fields
                if fields["numel"] and (fields["start"], fields["numel"]) != (start, stop - start):
                    raise MismatchError(
                        f"{rank.where} does not hold {name[:200]} where {model.where} puts it: it is from another "
                        "rank or run; copy all files of one checkpoint again"
                    )


def check_masters(ranks: Sequence[ZeroPartition], model: RankFile, weights: Mapping[str, Any], lenient: bool) -> None:
    """Compare samples of the weights with their masters under ZeRO-1 and 2, to find a file of another run.

    `lenient` accepts weights that differ from the masters of all ranks alike.
    """
    # For each rank, the slices of the masters that it holds, each after the same slice of the weight.
    held: dict[str, list[tuple[Tensor, Tensor]]] = {rank.where: [] for rank in ranks}
    for flat, members in enumerate(model.shapes() or ranks[0].file.shapes()):
        spans, end = _spans(ranks[0], flat, members)
        size = _partition_size(ranks, flat, end)
        for name, (start, stop) in spans.items():
            weight = weights.get(name)
            if not isinstance(weight, Tensor) or weight.shape != members[name] or start == stop:
                continue
            for at in range(start // size, (stop - 1) // size + 1):
                first, last = max(start, at * size), min(stop, (at + 1) * size)
                master = ranks[at].masters[flat].narrow(0, first - at * size, last - at * size)
                held[ranks[at].where].append((weight.flatten().narrow(0, first - start, last - start), master))
    sampled = {where: pairs[:: -(-len(pairs) // _SAMPLED_PARAMETERS)] for where, pairs in held.items() if pairs}

    stale = _stale_files(sampled)
    if stale and len(stale) < len(sampled):
        raise MismatchError(
            f"the master weights in {stale[0]} are not those of the model in {model.where}: they are from different "
            "steps or runs; copy all files of one checkpoint again"
        )
    if stale and not lenient:
        raise MismatchError(
            f"the model in {model.where} is not that of the optimizer's master weights: it is from another step or "
            "run, or was changed after the last step; copy it again, or take the master weights with --master"
        )


def check_layers(layers: Mapping[int, RankFile], masters: Mapping[str, Tensor]) -> None:
    """Compare each layer file with the master weights, since it records neither its step nor its layer's number."""
    found: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for number, layer in layers.items():
        for key, weight in layer.saved.items():
            if isinstance(weight, Tensor) and weight.shape == getattr(masters.get(f"{number}.{key}"), "shape", None):
                found.setdefault(layer.where, []).append((weight, masters[f"{number}.{key}"]))
    if stale := _stale_files({where: [max(pairs, key=lambda pair: pair[0].numel)] for where, pairs in found.items()}):
        raise MismatchError(
            f"the layer in {stale[0]} is not that of the optimizer's master weights: it is from another step, run or "
            "layer, or was changed after the last step; copy it again, or take the master weights with --master"
        )


def _stale_files(samples: Mapping[str, Sequence[tuple[Tensor, Tensor]]]) -> list[str]:
    """The files in which most weights are not their masters rounded. If that is all files, being near will do."""
    for test in (is_rounded, is_near):
        stale = [where for where, pairs in samples.items() if 2 * sum(test(*pair) for pair in pairs) < len(pairs)]
        if len(stale) < len(samples):
            break
    return stale


def gathered(flats: tuple[Tensor, ...], start: int, shape: Shape) -> Tensor:
    """A ZeRO-3 parameter, of which each flat buffer has an equal share from `start` on."""
    return _Gathered(flats, start, prod(shape)).reshape(shape) if prod(shape) else Zeros(flats[0].dtype, shape)


class _Gathered(Tensor):
    """A lazy ZeRO-3 parameter. `concat` would make an object for each parameter, slot and rank: millions in all."""

    def __init__(self, flats: tuple[Tensor, ...], start: int, numel: int) -> None:
        super().__init__(flats[0].dtype, (numel,), flats)
        self._start, self._share = start, -(-numel // len(flats))

    def fill(self, box: Box, out: Array) -> None:
        done = 0
        while done < box.shape[0]:
            rank, skip = divmod(box.offset[0] + done, self._share)
            count = min(self._share - skip, box.shape[0] - done)
            self.inputs[rank].fill(Box((self._start + skip,), (count,)), out[done : done + count])
            done += count
