"""Parses a spec's text into a `Spec`. Every mistake that shows without a checkpoint is found here."""

import keyword
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from waypost.errors import UsageError, did_you_mean
from waypost.reshard.files.inputs import built_in_specs, spec_text
from waypost.reshard.model.arithmetic import float_named
from waypost.reshard.model.options import SpecText
from waypost.reshard.spec import schema
from waypost.reshard.spec.schema import FlatBuffer, Fuse, NumberSpec, Pad, ParameterSpec, Rule, Spec, Split
from waypost.reshard.spec.syntax import CONSTANTS, Expression, Pattern, YamlNode, compose, constraints_in
from waypost.universal_format.manifest import MAX_AXES

_FILE_KEYS = ("files", "ranks", "weights", "slots")
_KEYS = ("about", "include", *_FILE_KEYS, "parameters", "numbers", "require", "config", "rules")
_PARAMETER_KEYS = ("from", "default", "assume", "layout", "fixed", "about")
_MAX_RULES, _MAX_PARAMETERS, _MAX_AXES, _MAX_COMPARISONS = 1000, 256, 8, 200
_HINTS = {
    **dict.fromkeys(("name", "description", "version"), "say what the spec is for with `about:`"),
    **dict.fromkeys(("tp", "pp", "dp", "ep"), "`files:` names the rank axes; the config or --set gives their size"),
    **dict.fromkeys(("params", "vars", "variables"), "did you mean 'parameters'?"),
    "stored": "a rule starts with `- ` and stands under `rules:`",
}
_TRANSFORMS = ("stack", "transpose", "flatten", "fuse", "pad", "rotary", "cast", "flat")
_RULE_KEYS = ("stored", "name", "when", "optional", "some_layers", "drop", "tie", "rotary_rows", *_TRANSFORMS)
_Fields = Mapping[str, YamlNode]
_MAX_NAMES = 64
_SPLIT_HINT = "write a split as {split: 0}, with the axis that it cuts"
_RULE_HINTS = {
    **dict.fromkeys(("from", "source", "src", "match", "pattern"), "`stored:` is what the layout calls the tensor"),
    **dict.fromkeys(("to", "target", "dst", "rename", "whole"), "`name:` is what the whole tensor is called"),
    **dict.fromkeys(("split", "shard", "axis", "dim", "sections"), "it goes under a rank axis, as in `tp: {split: 0}`"),
    **dict.fromkeys(("replicated", "averaged", "unique"), "it is the value of a rank axis, as in `tp: replicated`"),
    **dict.fromkeys(("tp", "pp", "dp", "ep", "vp"), "a rank axis must be a capture of `files:`, as in rank{tp}.pt"),
    **dict.fromkeys(("skip", "ignore", "delete"), "write `drop: true`"),
    "if": "did you mean 'when'?",
    "dtype": "write `cast: {stored: float16, whole: float32}`",
}


@lru_cache(maxsize=16)
def parse_spec(source: SpecText) -> Spec:
    root = compose(source.text, source.where)
    parts = _parts(root)
    top = parts[0]
    has_own_rules = "rules" in top and top["rules"].is_list and top["rules"].items()
    if not has_own_rules and ("rules" in top or "include" not in top):
        top.get("rules", root).fail("a spec needs `rules:`, with a `- stored: ...` for each kind of tensor")
    ranks, declared, listed = _ranks(top), _merged(parts, "parameters"), _joined(parts, "rules")
    if len(declared) > _MAX_PARAMETERS or len(listed) > _MAX_RULES or len(ranks) > _MAX_AXES:
        root.fail(f"a spec has at most {_MAX_RULES} rules, {_MAX_PARAMETERS} parameters and {_MAX_AXES} rank axes")
    names = [*ranks, *(name for name in declared if name not in ranks)]
    parameters = {axis: ParameterSpec(root.where, [axis], f"the number of {axis} ranks", layout=True) for axis in ranks}
    parameters |= {name: _parameter(name, node, names, name in ranks) for name, node in declared.items()}
    _check_no_cycle(parameters, declared)
    counted = _merged(parts, "numbers")
    numbers = {name: _number(node, names, ranks) for name, node in counted.items()}
    parser = _RuleParser(ranks, numbers, names)
    rules = [parser.parse(node) for node in listed]
    _check_reachable(listed, rules)
    for name in numbers.keys() - {key for rule in rules for side in rule.stored + rule.whole for key in side.names}:
        counted[name].fail(f"no rule has the capture {{{name}}}; give it the name that the patterns use")
    configs = [part["config"].pairs(("stored", "whole")) for part in parts if "config" in part]
    sides = {side: _merged(configs, side) for config in configs for side in config}
    return Spec(
        where=source.where,
        about=top["about"].text() if "about" in top else "",
        ranks=ranks,
        files=Pattern(top["files"], ranks) if "files" in top else None,
        weights=_location_pattern(top, "weights", ranks, ["name"]),
        slots=_location_pattern(top, "slots", ranks, ["name", "slot"]),
        parameters=parameters,
        numbers=numbers,
        requirements=[_requirement(node, names) for node in _joined(parts, "require")],
        config={side: {k: _config(v, names) for k, v in keys.items()} for side, keys in sides.items()},
        rules=rules,
    )


def _parts(root: YamlNode) -> list[dict[str, YamlNode]]:
    """The top-level keys of the spec, then those of each included spec. Only built-in ones can be, so this ends."""
    top = root.pairs(_KEYS, _HINTS)
    if "include" not in top:
        return [top]
    included = spec_text(top["include"].choice(built_in_specs()))
    return [top, *_parts(compose(included.text, included.where))]


def _merged(parts: list[dict[str, YamlNode]], key: str) -> dict[str, YamlNode]:
    return {name: node for part in reversed(parts) if key in part for name, node in part[key].pairs().items()}


def _joined(parts: list[dict[str, YamlNode]], key: str) -> list[YamlNode]:
    return [node for part in parts if key in part for node in part[key].items()]


def _ranks(top: dict[str, YamlNode]) -> list[str]:
    """The rank axes, in the order of `ranks:`, or else as the patterns of `files:` and `weights:` name them."""
    found = {axis: top[key] for key in ("files", "weights") if key in top for axis in constraints_in(top[key].text())}
    found.pop("name", None)
    if "ranks" in top:
        if top["ranks"].is_mapping:
            top["ranks"].fail("list only the axes, as in [tp, pp]; the files show how many ranks each has")
        listed = {node.text(): node for node in top["ranks"].items()}
        if "files" in top and listed.keys() != found.keys():
            top["ranks"].fail(f"`files:` has the rank axes {', '.join(found) or 'none'}; list those, or drop `ranks:`")
        found = listed
    for axis, node in found.items():
        if axis in (*_RULE_KEYS, "slot") or not _is_name(axis):
            node.fail(f"{axis!r} cannot name a rank axis; call it tp, pp, dp or the like")
    if "files" in top:
        path = top["files"].text()
        if path.startswith("/") or {"..", ".", ""} & {*path.split("/")} or "name" in constraints_in(path):
            top["files"].fail("`files:` is a path within the checkpoint's folder, such as stage{pp}/rank{tp}.pt")
    return list(found)


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in CONSTANTS


def _location_pattern(top: dict[str, YamlNode], key: str, ranks: list[str], needed: list[str]) -> Pattern | None:
    if key not in top:
        return None
    pattern = Pattern(top[key], ranks, free="name")
    if "files" not in top or "weights" not in top:
        top[key].fail("`weights:` needs `files:`, and `slots:` needs both")
    inner = {*constraints_in(top["weights"].text())} - {"name"}
    if {*pattern.names} != {*needed, *inner}:
        example = "model/{name}" if key == "weights" else "optimizer/state/{name}/{slot}"
        top[key].fail(f"`{key}:` needs the captures {', '.join([*needed, *inner])} and no others, as in {example}")
    return pattern


def _parameter(name: str, node: YamlNode, names: list[str], is_axis: bool) -> ParameterSpec:
    if not _is_name(name):
        node.fail(f"{name[:60]!r} cannot name a parameter; use letters, digits and _")
    if not node.is_mapping and not node.is_null and not all(type(item.literal()) is str for item in node.items()):
        node.fail(f"this lists the keys of the config that give {name}; for a value write `{name}: {{default: ...}}`")
    fields = node.pairs(_PARAMETER_KEYS) if node.is_mapping or node.is_null else {"from": node}
    if "default" in fields and "assume" in fields:
        fields["assume"].fail("give `default` or `assume`, not both")
    if "from" in fields and not fields["from"].items():
        fields["from"].fail(f"list the keys of the config that give {name}, or remove this")
    default = fields.get("default") or fields.get("assume")
    return ParameterSpec(
        where=node.where,
        keys=[item.text() for item in fields["from"].items()] if "from" in fields else [name],
        about=fields["about"].text() if "about" in fields else "",
        default=Expression(default, names) if default else None,
        assumed="assume" in fields,
        layout=is_axis or ("layout" in fields and fields["layout"].flag()),
        fixed="fixed" in fields and fields["fixed"].flag(),
    )


def _check_no_cycle(parameters: dict[str, ParameterSpec], nodes: dict[str, YamlNode]) -> None:
    left = {name: set(found.default.names if found.default else ()) for name, found in parameters.items()}
    while free := {name for name, needs in left.items() if not needs & left.keys()}:
        left = {name: needs for name, needs in left.items() if name not in free}
    for name in left:
        nodes[name].fail(f"the default of {name} goes round in a circle; give one of {', '.join(left)} another")


def _number(node: YamlNode, names: list[str], ranks: list[str]) -> NumberSpec:
    fields = node.pairs(("count", "over", "sizes", "local")) if node.is_mapping or node.is_null else {"count": node}
    if "over" in fields and not ranks:
        fields["over"].fail("the spec has no ranks; add `files:` with a capture for each rank axis")
    over = tuple(item.choice(ranks) for item in fields["over"].items()) if "over" in fields else ()
    if len(set(over)) < len(over) or (not over and fields.keys() & {"sizes", "local"}):
        node.fail("`sizes` and `local` need `over`, which lists each rank axis once")
    count, sizes = (Expression(fields[key], names) if key in fields else None for key in ("count", "sizes"))
    return NumberSpec(node.where, count, over, sizes, "local" not in fields or fields["local"].flag())


def _requirement(node: YamlNode, names: list[str]) -> schema.Requirement:
    fields = node.pairs(("that", "otherwise"))
    if len(fields) < 2:
        node.fail("a requirement has `that:`, an expression, and `otherwise:`, what to tell the user")
    return schema.Requirement(Expression(fields["that"], names), fields["otherwise"].text())


def _config(node: YamlNode, names: list[str]) -> Any:
    if node.is_mapping:
        return {key: _config(item, names) for key, item in node.pairs().items()}
    value = node.literal()
    if isinstance(value, str) and value.startswith("=?"):
        return schema.IfKnown(Expression(node, names, value[2:].strip()))
    return Expression(node, names, value[1:].strip()) if isinstance(value, str) and value.startswith("=") else value


def _check_reachable(nodes: list[YamlNode], rules: list[Rule]) -> None:
    """The first rule that matches wins, so refuse a general rule that hides a later, more specific one."""
    previous: deque[tuple[Rule, Pattern]] = deque(maxlen=_MAX_COMPARISONS)
    for node, rule in zip(nodes, rules, strict=True):
        for pattern in rule.stored[:4]:
            samples = [pattern.fill(dict.fromkeys(pattern.names, value)) for value in (0, 7654321)]
            samples += [pattern.fill(dict.fromkeys(pattern.names, "x.y"))] * pattern.is_open
            if not all(pattern.match(sample) is not None for sample in samples[:2]):
                continue  # the pattern has choices, which the samples do not fit
            word = pattern.fill(dict.fromkeys(pattern.names, "word"))
            for earlier, other in previous:
                if any(other.match(sample) is None for sample in samples):
                    continue
                # The earlier rule may have matched only because the samples are digits, while this takes words too.
                if pattern.match(word) is None or any(one.match(word) is not None for one in earlier.stored):
                    node.fail(f"no name can reach this rule, since the one at {earlier.where} takes it; move it up")
        previous.extend((rule, pattern) for pattern in rule.stored if rule.when is None)


class _RuleParser:
    def __init__(self, ranks: Sequence[str], numbers: Mapping[str, NumberSpec], parameters: Sequence[str]) -> None:
        self._ranks, self._numbers, self._parameters = ranks, numbers, parameters

    def parse(self, node: YamlNode) -> Rule:
        fields = node.pairs([*_RULE_KEYS, *self._ranks], _RULE_HINTS)
        if "stored" not in fields:
            node.fail("a rule needs `stored:`, the pattern of what the layout calls the tensor")
        stack = _stack(fields["stack"]) if "stack" in fields else {}
        rule = self._named(node, fields, list(stack))
        rule.when, rule.stack = self._expression(fields, "when"), stack
        rule.drop = "drop" in fields and fields["drop"].flag()
        lenient = rule.drop or rule.tie is not None or any(pattern.is_open for pattern in rule.stored)
        rule.optional = fields["optional"].flag() if "optional" in fields else lenient
        rule.may_have_gaps = rule.optional and "optional" in fields
        rule.some_layers = "some_layers" in fields and fields["some_layers"].flag()
        if "transpose" in fields:
            rule.transpose = _transpose(fields["transpose"])
        rule.flatten = self._flatten(fields["flatten"]) if "flatten" in fields else None
        if "fuse" in fields or len(rule.stored) > 1 or len(rule.whole) > 1:
            rule.fuse = None if rule.drop else self._fuse(fields.get("fuse"), rule)
        rule.pad = self._pad(fields["pad"]) if "pad" in fields else None
        rule.rotary, rule.rotary_rows = self._expression(fields, "rotary"), self._expression(fields, "rotary_rows")
        if rule.rotary_rows and not rule.rotary:
            fields["rotary_rows"].fail("`rotary_rows:` needs `rotary:`, the number of heads")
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
                rule.placements[axis] = schema.UNIQUE
        for key, at in rule.stack.items() if rule.stored_is_stacked else ():
            for axis in self._numbers[key].over if key in self._numbers else ():
                if axis not in fields and axis not in rule.placements:
                    fields["stack"].fail(f"say how the {axis} ranks share this stack, as in `{axis}: {{split: {at}}}`")
        rule.placements |= {axis: self._placement(node) for axis, node in fields.items() if axis in self._ranks}
        rule.placements |= {axis: schema.REPLICATED for axis in self._ranks if axis not in rule.placements}

    def _placement(self, node: YamlNode) -> str | Split:
        if not node.is_mapping:
            if node.text().startswith(("split", "shard", "frag", "col", "row")) or node.text().isdecimal():
                node.fail(_SPLIT_HINT)
            return node.choice(schema.PLACEMENTS)
        hints = dict.fromkeys(("axis", "dim", "shard"), _SPLIT_HINT)
        fields = node.pairs(("split", "sections", "units", "sizes", "uneven"), hints)
        if "split" not in fields or fields.keys() >= {"sizes", "uneven"}:
            node.fail("a split needs `split:` with its axis, and takes `sizes` or `uneven` but not both")
        uneven = fields["uneven"].choice(("front", "chunk", "any")) if "uneven" in fields else None
        sections, units, sizes = (self._expression(fields, key) for key in ("sections", "units", "sizes"))
        return Split(_axis(fields["split"]), sections, units, sizes, uneven)

    def _flatten(self, node: YamlNode) -> schema.Flatten:
        if "size" not in (fields := node.pairs(("axis", "size"))):
            node.fail("`flatten` needs `size`, the length of the first of the two stored axes")
        return schema.Flatten(_axis(fields.get("axis")), Expression(fields["size"], self._parameters))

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
