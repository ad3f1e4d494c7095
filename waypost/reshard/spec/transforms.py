"""What a rule does to a tensor, in both directions: its transforms and flat buffers."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from waypost.errors import MismatchError, some_of
from waypost.reshard.model.tensors import Tensor, concat, stack
from waypost.reshard.spec.schema import FlatBuffer, Rule
from waypost.reshard.spec.syntax import Expression, Values
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import MAX_AXES

# The values of a rule's stacked captures, in the order of their axes.
StackIndex = tuple[int, ...]
# The tensors on one side of a rule, by the index of their pattern and their place in a stack; a stack itself has ().
SideTensors = dict[tuple[int, StackIndex], Tensor]

MAX_PIECES = 1 << 16
_MAX_PADDING_ELEMENTS = 1 << 30


def to_whole(rule: Rule, stored: list[Tensor], values: Values, what: str) -> list[Tensor]:
    pieces = stored
    if rule.transpose or rule.flatten:
        pieces = [_axes_joined(rule, _transposed(tensor, rule.transpose, what), values, what) for tensor in stored]
    if rule.fuse and len(stored) == 1:
        pieces = _cut(rule, pieces[0], values, what, interleaved=True)
    if rule.pad or rule.rotary:
        pieces = _rotated(
            rule, [_stripped(rule, piece, values, what) for piece in pieces], values, what, to_halves=True
        )
    if rule.fuse and len(rule.whole) == 1:
        return [_fused(rule, pieces, values, what, interleaved=len(stored) > 1)]
    return pieces


def to_stored(rule: Rule, whole: list[Tensor], values: Values, what: str) -> list[Tensor]:
    pieces = whole
    if rule.fuse and len(whole) == 1:
        pieces = _cut(rule, whole[0], values, what, interleaved=len(rule.stored) > 1)
    if rule.pad or rule.rotary:
        pieces = [_padded(rule, piece, values, what) for piece in _rotated(rule, pieces, values, what, to_halves=False)]
    if rule.fuse and len(rule.stored) == 1:
        pieces = [_fused(rule, pieces, values, what, interleaved=True)]
    if not (rule.transpose or rule.flatten):
        return pieces
    back = rule.transpose and [rule.transpose.index(axis) for axis in range(len(rule.transpose))]
    return [_transposed(_axis_cut(rule, piece, values, what), back, what) for piece in pieces]


def unstacked(tensor: Tensor, axes: Sequence[int], what: str) -> dict[StackIndex, Tensor]:
    items: dict[StackIndex, Tensor] = {(): tensor}
    for axis in reversed(axes):
        if not 0 < length_of(tensor, axis, what) * len(items) <= MAX_PIECES:
            raise MismatchError(f"{what} is {tensor}, and a stack has from 1 to {MAX_PIECES} items")
        items = {(at, *index): item for index, many in items.items() for at, item in enumerate(many.unstack(axis))}
    return dict(sorted(items.items()))


def stacked(items: Mapping[StackIndex, Tensor], axes: Sequence[int], what: str) -> Tensor:
    counts = [max(numbers) + 1 for numbers in zip(*items, strict=True)]
    if prod(counts) != len(items):
        gap = next(index for index in product(*(range(min(n, len(items) + 1)) for n in counts)) if index not in items)
        raise MismatchError(f"{what} cannot be stacked, since number {some_of(gap)} is missing, which leaves a gap")
    for axis, count in zip(axes, counts, strict=True):
        if not axis <= len((item := next(iter(items.values()))).shape) < MAX_AXES:
            raise MismatchError(f"{what} is {item}, which cannot be stacked on axis {axis}")
        rests = dict.fromkeys(index[1:] for index in items)
        items = {rest: stack([items[at, *rest] for at in range(count)], axis) for rest in rests}
    return items[()]


def flat_shapes(flat: FlatBuffer, values: Values) -> dict[str, Shape]:
    if isinstance(flat.shapes, dict):
        for shape in flat.shapes.values():
            if not _is_shape(shape.counts(values, 0)):
                shape.fail("is too large for a shape")
        return {name: tuple(shape.counts(values, 0)) for name, shape in flat.shapes.items()}
    found: Any = flat.shapes.value(values)
    if not isinstance(found, Mapping) or not found or not all(type(n) is str and _is_shape(found[n]) for n in found):
        flat.shapes.fail("should map each name to its shape")
    return {name: tuple(shape) for name, shape in found.items()}


def _is_shape(shape: Any) -> bool:
    is_list = isinstance(shape, list | tuple) and len(shape) <= MAX_AXES
    return is_list and all(type(n) is int and n >= 0 for n in shape) and prod(max(n, 1) for n in shape) < 1 << 56


def unflattened(flat: FlatBuffer, buffer: Tensor, values: Values, what: str) -> dict[str, Tensor]:
    shapes = flat_shapes(flat, values)
    ranks, align, multiple = _flat_numbers(flat, values)
    widths = [_round_up(-(-prod(shape) // ranks), align) for shape in shapes.values()]
    total = sum(widths) * ranks
    # Some writers leave the end's padding out.
    if len(buffer.shape) != 1 or buffer.numel not in (total, _round_up(total, multiple)) or buffer.numel % ranks:
        raise MismatchError(f"{what} is {buffer}, and its tensors need {_round_up(total, multiple)} with their padding")
    rows = buffer.reshape((ranks, buffer.numel // ranks)).narrow(1, 0, sum(widths))
    return {
        name: held.narrow(1, 0, -(-prod(shape) // ranks)).flatten().narrow(0, 0, prod(shape)).reshape(shape)
        for (name, shape), held in zip(shapes.items(), rows.split(1, widths), strict=True)
    }


def flattened(flat: FlatBuffer, members: Mapping[str, Tensor], values: Values, what: str) -> Tensor:
    ranks, align, multiple = _flat_numbers(flat, values)
    columns = []
    for name, shape in flat_shapes(flat, values).items():
        if name not in members or members[name].shape != shape:
            raise MismatchError(f"{what} needs {name} of shape {list(shape)}, and has {members.get(name, 'none')}")
        width = -(-prod(shape) // ranks)
        columns.append(members[name].flatten().pad(0, width * ranks).reshape((ranks, width)))
    rows = concat([column.pad(1, _round_up(column.shape[1], align)) for column in columns], 1)
    if (total := _round_up(rows.numel, multiple)) % ranks:
        raise MismatchError(f"{what} is padded to {total} elements, which {ranks} ranks cannot share evenly")
    _check_padding(total - sum(member.numel for member in members.values()), what)
    return rows.pad(1, total // ranks).flatten()


def length_of(tensor: Tensor, axis: int, what: str) -> int:
    if axis >= len(tensor.shape):
        raise MismatchError(f"{what} is {tensor}, which has no axis {axis}")
    return tensor.shape[axis]


def proportions(sections: Expression | None, values: Values, default: int = 1) -> list[int]:
    """The relative sizes of the sections. A single number stands for that many equal sections."""
    if sections is None:
        return [1] * default
    if isinstance(sections.value(values), (list, tuple)):
        return sections.counts(values) or [1]
    if (count := sections.count(values)) > MAX_PIECES:
        sections.fail(f"is more than {MAX_PIECES} sections")
    return [1] * count


def shares_of(length: int, ratios: Sequence[int], what: str) -> list[int]:
    total = sum(ratios)
    shares = [length * ratio // total for ratio in ratios]
    if sum(shares) != length:
        raise MismatchError(f"{length} of {what} cannot be cut in the proportions {some_of(ratios)}")
    return shares


def _check_padding(elements: int, what: str) -> None:
    if elements > _MAX_PADDING_ELEMENTS:
        raise MismatchError(f"{what} would get {elements} elements of padding; the most is {_MAX_PADDING_ELEMENTS}")


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _flat_numbers(flat: FlatBuffer, values: Values) -> list[int]:
    return [number.count(values) if number else 1 for number in (flat.each, flat.align, flat.multiple)]


def _transposed(tensor: Tensor, axes: list[int] | None, what: str) -> Tensor:
    if axes and len(axes) != len(tensor.shape):
        raise MismatchError(f"{what} is {tensor}, and the rule transposes {len(axes)} axes")
    return tensor.permute(axes) if axes else tensor


def _with_axis(tensor: Tensor, axis: int, sizes: Sequence[int], count: int = 1) -> Tensor:
    """Reshape the `count` axes from `axis` on into `sizes`."""
    return tensor.reshape((*tensor.shape[:axis], *sizes, *tensor.shape[axis + count :]))


def _axes_joined(rule: Rule, tensor: Tensor, values: Values, what: str) -> Tensor:
    if rule.flatten is None:
        return tensor
    axis, size = rule.flatten.axis, rule.flatten.size.count(values)
    if length_of(tensor, axis, what) != size:
        raise MismatchError(f"{what} is {tensor}, and should have {size} on axis {axis}")
    return _with_axis(tensor, axis, [size * length_of(tensor, axis + 1, what)], 2)


def _axis_cut(rule: Rule, tensor: Tensor, values: Values, what: str) -> Tensor:
    if rule.flatten is None:
        return tensor
    if len(tensor.shape) >= MAX_AXES:
        raise MismatchError(f"{what} is {tensor}, and cannot get another axis")
    return _grouped(tensor, rule.flatten.axis, rule.flatten.size.count(values), what)


def _fusion(rule: Rule, values: Values, interleaved: bool) -> tuple[int, list[int], int]:
    assert rule.fuse
    axis, sections, groups = rule.fuse
    ratios = proportions(sections, values, names := max(len(rule.stored), len(rule.whole)))
    if sections and names not in (1, len(ratios)):
        sections.fail(f"gives {len(ratios)} sections for {names} names")
    return axis, ratios, groups.count(values) if groups and interleaved else 1


def _grouped(tensor: Tensor, axis: int, groups: int, what: str) -> Tensor:
    if (length := length_of(tensor, axis, what)) % groups:
        raise MismatchError(f"{length} on axis {axis} of {what} are not {groups} equal groups")
    return _with_axis(tensor, axis, (groups, length // groups))


def _cut(rule: Rule, fused: Tensor, values: Values, what: str, interleaved: bool) -> list[Tensor]:
    axis, ratios, groups = _fusion(rule, values, interleaved)
    if groups == 1:
        return fused.split(axis, shares_of(length_of(fused, axis, what), ratios, what))
    grouped = _grouped(fused, axis, groups, what)
    sizes = shares_of(grouped.shape[axis + 1], ratios, what)
    return [_with_axis(part, axis, [groups * part.shape[axis + 1]], 2) for part in grouped.split(axis + 1, sizes)]


def _fused(rule: Rule, pieces: list[Tensor], values: Values, what: str, interleaved: bool) -> Tensor:
    axis, ratios, groups = _fusion(rule, values, interleaved)
    lengths = [length_of(piece, axis, what) for piece in pieces]
    shares, total = sum(ratios), sum(lengths)
    if [length * shares for length in lengths] != [total * ratio for ratio in ratios]:
        raise MismatchError(f"the sections of {what} are {lengths}, and the rule's proportions {some_of(ratios)}")
    if groups == 1:
        return concat(pieces, axis)
    return _with_axis(concat([_grouped(p, axis, groups, what) for p in pieces], axis + 1), axis, [sum(lengths)], 2)


def _stripped(rule: Rule, tensor: Tensor, values: Values, what: str) -> Tensor:
    if rule.pad is None or rule.pad.size is None:
        return tensor
    if (size := rule.pad.size.count(values)) > length_of(tensor, rule.pad.axis, what):
        raise MismatchError(f"{what} is {tensor}, and should have at least {size} ({rule.pad.size.text})")
    return tensor.narrow(rule.pad.axis, 0, size)


def _padded(rule: Rule, tensor: Tensor, values: Values, what: str) -> Tensor:
    if rule.pad is None:
        return tensor
    axis, size, to, multiple = rule.pad
    length = length_of(tensor, axis, what)
    if size and size.is_known(values) and size.count(values) != length:
        raise MismatchError(f"{what} is {tensor}, and should have {size.count(values)} ({size.text})")
    padded = to.count(values) if to else _round_up(length, multiple.count(values) if multiple else 1)
    if padded < length:
        raise MismatchError(f"{what} is {tensor}, and cannot be padded to {padded}")
    _check_padding((padded - length) * max(tensor.numel // max(length, 1), 1), what)
    return tensor.pad(axis, padded)


def _rotated(rule: Rule, pieces: list[Tensor], values: Values, what: str, to_halves: bool) -> list[Tensor]:
    """Reorder each head's rows between interleaved rotary pairs (stored) and two halves (whole)."""
    if rule.rotary is None:
        return pieces
    found = rule.rotary.value(values)
    counts = found if isinstance(found, list) else [found] * len(pieces)
    if len(counts) != len(pieces) or not all(n is None or (type(n) is int and n > 0) for n in counts):
        rule.rotary.fail(f"should give a number of heads, or null, for each of {len(pieces)} section(s)")
    rotated = []
    for piece, heads in zip(pieces, counts, strict=True):
        if heads is not None:
            size, remainder = divmod(rows := length_of(piece, 0, what), heads)
            turned = rule.rotary_rows.count(values) if rule.rotary_rows else size
            if remainder or turned % 2 or turned > size:
                each = f"at least {turned} rows, with an even number rotary" if rule.rotary_rows else "an even size"
                raise MismatchError(f"the {rows} rows of {what} are not {heads} heads of {each}")
            plain, rotary = _with_axis(piece, 0, (heads, size)).split(1, [size - turned, turned])
            cut = _with_axis(rotary, 1, (turned // 2, 2) if to_halves else (2, turned // 2))
            rotary = cut.permute([0, 2, 1, *range(3, len(cut.shape))]).reshape(rotary.shape)
            piece = concat([plain, rotary], 1).reshape(piece.shape)
        rotated.append(piece)
    return rotated


def apply_all(rule: Rule, inputs: SideTensors, values: Values, what: str, *, reading: bool) -> SideTensors:
    """Apply all of a rule's transforms, from stored to whole if `reading`, and else from whole to stored."""
    if not rule.transforms:
        return inputs
    side, axes = rule.stored if reading else rule.named, list(rule.stack.values())
    unstacks = bool(axes) and rule.stored_is_stacked == reading
    items: dict[StackIndex, dict[int, Tensor]] = {}
    for (which, index), tensor in inputs.items():
        for at, item in (unstacked(tensor, axes, what) if unstacks else {index: tensor}).items():
            items.setdefault(at, {})[which] = item
    made: dict[int, dict[StackIndex, Tensor]] = {}
    for index, found in items.items():
        if len(found) < len(side):
            lacking = next(pattern.text for which, pattern in enumerate(side) if which not in found)
            raise MismatchError(f"{what} is fused with {lacking}, which is missing and leaves a gap")
        pieces = (to_whole if reading else to_stored)(rule, [found[at] for at in range(len(side))], values, what)
        for which, piece in enumerate(pieces):
            made.setdefault(which, {})[index] = piece
    if axes and not unstacks:
        return {(which, ()): stacked(found, axes, what) for which, found in made.items()}
    return {(which, index): made[which][index] for index in items for which in made}
