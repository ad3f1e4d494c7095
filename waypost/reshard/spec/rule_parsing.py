"""Parses and checks one rule of a spec."""

from collections.abc import Mapping, Sequence

from waypost.errors import UsageError, did_you_mean
from waypost.reshard.model.arithmetic import float_named
from waypost.reshard.spec.expressions import Expression
from waypost.reshard.spec.patterns import Pattern, constraints_in
from waypost.reshard.spec.schema import PLACEMENTS, REPLICATED, UNIQUE, FlatBuffer, Fuse, NumberSpec, Pad, Rule, Split
from waypost.reshard.spec.yaml_nodes import YamlNode
from waypost.universal_format.manifest import MAX_AXES

_TRANSFORMS = ("stack", "transpose", "fuse", "pad", "rotary", "cast", "flat")
RULE_KEYS = ("stored", "name", "when", "optional", "drop", "tie", *_TRANSFORMS)
_Fields = Mapping[str, YamlNode]
_MAX_NAMES = 64
_SPLIT_HINT = "write a split as {split: 0}, with the axis that it cuts"
_HINTS = {
    **dict.fromkeys(("from", "source", "src", "match", "pattern"), "`stored:` is what the layout calls the tensor"),
    **dict.fromkeys(("to", "target", "dst", "rename", "whole"), "`name:` is what the whole tensor is called"),
    **dict.fromkeys(("split", "shard", "axis", "dim", "sections"), "it goes under a rank axis, as in `tp: {split: 0}`"),
    **dict.fromkeys(("replicated", "averaged", "unique"), "it is the value of a rank axis, as in `tp: replicated`"),
    **dict.fromkeys(("tp", "pp", "dp", "ep", "vp"), "a rank axis must be a capture of `files:`, as in rank{tp}.pt"),
    **dict.fromkeys(("skip", "ignore", "delete"), "write `drop: true`"),
    "if": "did you mean 'when'?",
    "dtype": "write `cast: {stored: float16, whole: float32}`",
}


class RuleParser:
    def __init__(self, ranks: Sequence[str], numbers: Mapping[str, NumberSpec], parameters: Sequence[str]) -> None:
        self._ranks, self._numbers, self._parameters = ranks, numbers, parameters

    def parse(self, node: YamlNode) -> Rule:
        fields = node.pairs([*RULE_KEYS, *self._ranks], _HINTS)
        if "stored" not in fields:
            node.fail("a rule needs `stored:`, the pattern of what the layout calls the tensor")
        stack = _stack(fields["stack"]) if "stack" in fields else {}
        rule = self._named(node, fields, list(stack))
        rule.when, rule.stack = self._expression(fields, "when"), stack
        rule.drop = "drop" in fields and fields["drop"].flag()
        lenient = rule.drop or rule.tie is not None or any(pattern.is_open for pattern in rule.stored)
        rule.optional = fields["optional"].flag() if "optional" in fields else lenient
        rule.may_have_gaps = rule.optional and "optional" in fields
        if "transpose" in fields:
            rule.transpose = _transpose(fields["transpose"])
        if "fuse" in fields or len(rule.stored) > 1 or len(rule.whole) > 1:
            rule.fuse = None if rule.drop else self._fuse(fields.get("fuse"), rule)
        rule.pad = self._pad(fields["pad"]) if "pad" in fields else None
        rule.rotary = self._expression(fields, "rotary")
        rule.cast = _cast(fields["cast"]) if "cast" in fields else (None, None)
        rule.flat = self._flat(fields["flat"]) if "flat" in fields else None
        self._check_combination(node, fields, rule)
        self._add_placements(fields, rule)
        return rule

    def _named(self, node: YamlNode, fields: _Fields, stacked: list[str]) -> Rule:
        sides = [fields["stored"], fields.get("name", fields["stored"])]
        nodes = [[] if side.is_null else side.items() for side in sides]
        if max(map(len, nodes)) > _MAX_NAMES:
            node.fail(f"a rule lists at most {_MAX_NAMES} names; use a capture and `stack`")
        texts = [one.text() for side in nodes for one in side]
        # A capture's constraint holds in all of the rule's patterns, except for padding with zeros.
        shared = {k: kind for text in texts for k, kind in constraints_in(text).items() if kind and kind[:2] != ":0"}
        for key, kind in (pair for text in texts for pair in constraints_in(text).items()):
            if kind and kind[:2] != ":0" and kind != shared[key]:
                node.fail(f"{{{key}}} stands for the same text on both sides; to change it, write a rule for each")
        padded = [key for text in texts for key, kind in constraints_in(text).items() if kind[:2] == ":0"]
        numbers = [*self._numbers, *stacked, *padded]
        stored, whole = ([Pattern(one, numbers, shared) for one in side] for side in nodes)
        if "flat" in fields and "name" not in fields:
            whole = []
        tie = Pattern(fields["tie"], numbers, shared) if "tie" in fields else None
        rule = Rule(node.where, stored, whole, tie=tie)
        if not (stored and whole) and "flat" not in fields and not (tie and (stored or whole)):
            node.fail("only a rule with `tie:` may have null for `stored` or for `name`")
        if "flat" not in fields and not ("drop" in fields and fields["drop"].flag()):
            self._check_captures(node, fields, rule, stacked)
        return rule

    def _check_captures(self, node: YamlNode, fields: _Fields, rule: Rule, stacked: list[str]) -> None:
        stored, whole = ({key for pattern in side for key in pattern.names} for side in (rule.stored, rule.whole))
        for side, keys in ((rule.stored, stored), (rule.whole, whole)):
            if any({*pattern.names} != keys for pattern in side) or len({p.text for p in side}) < len(side):
                node.fail("the patterns of one list must differ, and have the same captures")
        if rule.tie and {*rule.tie.names} != stored | whole:
            fields["tie"].fail("`tie:` must have the same captures as the rule's other patterns")
        for key in sorted(stored ^ whole if rule.stored and rule.whole else ()):
            if key not in stacked:
                hint = did_you_mean(key, (stored ^ whole) - {key}) or f"; if it counts a stack, add `stack: {key}`"
                fields.get("name", node).fail(f"{{{key}}} is on only one side of the rule{hint}")
        rule.stored_is_stacked = bool(stacked) and {*stacked} <= whole - stored
        if stacked and not rule.stored_is_stacked and not {*stacked} <= stored - whole:
            fields["stack"].fail(
                "a stacked capture stands in `stored` or in `name`, and not in the side that is a stack"
            )

    def _check_combination(self, node: YamlNode, fields: _Fields, rule: Rule) -> None:
        used = [key for key in _TRANSFORMS if key in fields]
        if rule.drop and (used or rule.tie):
            node.fail("a rule that drops does nothing else; remove `drop` or the rest")
        if rule.flat and (rule.tie or rule.fuse or {*used} - {"flat", "cast"} or not rule.stored):
            node.fail("`flat` takes one stored name, and goes only with `cast` and the placements")
        if rule.flat and rule.stored[0].names:
            fields["stored"].fail("a flat buffer has no captures; write one rule for each")
        if rule.tie and (rule.fuse or rule.stack):
            node.fail("a tied tensor has one name on each side, and is no stack")
        if rule.tie and not rule.stored and used:
            fields[used[0]].fail(f"nothing is stored for `{used[0]}` to act on; a tie is its owner as that is")
        if len(rule.stored) > 1 and len(rule.whole) > 1 and not rule.drop:
            node.fail("only one of `stored` and `name` may be a list; write one rule for each tensor")

    def _add_placements(self, fields: _Fields, rule: Rule) -> None:
        captured = [key for pattern in rule.stored[:1] for key in pattern.names if key in self._numbers]
        for key in captured:
            for axis in self._numbers[key].over:
                if axis in fields or axis in rule.placements:
                    fields.get(axis, fields["stored"]).fail(f"{{{key}}} already decides the {axis} rank; remove this")
                rule.placements[axis] = UNIQUE
        for key, at in rule.stack.items() if rule.stored_is_stacked else ():
            for axis in self._numbers[key].over if key in self._numbers else ():
                if axis not in fields and axis not in rule.placements:
                    fields["stack"].fail(f"say how the {axis} ranks share this stack, as in `{axis}: {{split: {at}}}`")
        rule.placements |= {axis: self._placement(node) for axis, node in fields.items() if axis in self._ranks}
        rule.placements |= {axis: REPLICATED for axis in self._ranks if axis not in rule.placements}

    def _placement(self, node: YamlNode) -> str | Split:
        if not node.is_mapping:
            if node.text().startswith(("split", "shard", "frag", "col", "row")) or node.text().isdecimal():
                node.fail(_SPLIT_HINT)
            return node.choice(PLACEMENTS)
        hints = dict.fromkeys(("axis", "dim", "shard"), _SPLIT_HINT)
        fields = node.pairs(("split", "sections", "units", "sizes", "uneven"), hints)
        if "split" not in fields or fields.keys() >= {"sizes", "uneven"}:
            node.fail("a split needs `split:` with its axis, and takes `sizes` or `uneven` but not both")
        uneven = fields["uneven"].choice(("front", "chunk", "any")) if "uneven" in fields else None
        sections, units, sizes = (self._expression(fields, key) for key in ("sections", "units", "sizes"))
        return Split(_axis(fields["split"]), sections, units, sizes, uneven)

    def _fuse(self, node: YamlNode | None, rule: Rule) -> Fuse:
        fields = node.pairs(("axis", "sections", "groups")) if node else {}
        if node and len(rule.stored) == len(rule.whole) == 1 and "sections" not in fields:
            node.fail("between two single names, `fuse` needs `sections`; or make `stored` or `name` a list")
        return Fuse(_axis(fields.get("axis")), self._expression(fields, "sections"), self._expression(fields, "groups"))

    def _pad(self, node: YamlNode) -> Pad:
        fields = node.pairs(("axis", "size", "to", "multiple"))
        if len(fields.keys() & {"to", "multiple"}) != 1:
            node.fail("`pad` needs one of `to` and `multiple`, as in {size: vocab, multiple: 128 * tp}")
        size, to, multiple = (self._expression(fields, key) for key in ("size", "to", "multiple"))
        return Pad(_axis(fields.get("axis")), size, to, multiple)

    def _flat(self, node: YamlNode) -> FlatBuffer:
        fields = node.pairs(("shapes", "align", "multiple", "each"))
        if "shapes" not in fields:
            node.fail("`flat` needs `shapes`: each name with its shape, in order, or a parameter that holds these")
        shapes: Expression | dict[str, Expression]
        if fields["shapes"].is_mapping:
            shapes = {name: Expression(shape, self._parameters) for name, shape in fields["shapes"].pairs().items()}
        else:
            shapes = Expression(fields["shapes"], self._parameters)
        return FlatBuffer(shapes, *(self._expression(fields, key) for key in ("align", "multiple", "each")))

    def _expression(self, fields: _Fields, key: str) -> Expression | None:
        return Expression(fields[key], self._parameters) if key in fields else None


def _axis(node: YamlNode | None) -> int:
    if node is None:
        return 0
    if node.text() not in map(str, range(MAX_AXES)):
        node.fail(f"an axis is a number from 0, not {node.text()[:40]!r}")
    return int(node.text())


def _stack(node: YamlNode) -> dict[str, int]:
    if node.is_mapping:
        axes = {key: _axis(axis) for key, axis in node.pairs().items()}
    else:
        axes = {item.text(): axis for axis, item in enumerate(node.items())}
    if len(set(axes.values())) < len(axes):
        node.fail("each stacked capture needs an axis of its own")
    return dict(sorted(axes.items(), key=lambda item: item[1]))


def _transpose(node: YamlNode) -> list[int] | None:
    if not node.is_list:
        return [1, 0] if node.flag() else None
    axes = [_axis(item) for item in node.items()]
    if sorted(axes) != list(range(len(axes))):
        node.fail("list every axis once, as in [0, 2, 1], or write true for a matrix")
    return axes


def _cast(node: YamlNode) -> tuple[str | None, str | None]:
    if not node.is_mapping:
        node.fail("say which side has which dtype, as in {stored: float16, whole: float32}")
    fields = node.pairs(("stored", "whole"))
    try:
        stored, whole = (float_named(fields[side].text()) if side in fields else None for side in ("stored", "whole"))
    except UsageError as error:
        node.fail(str(error).removeprefix(f"{node.where}: "))
    return stored, whole
