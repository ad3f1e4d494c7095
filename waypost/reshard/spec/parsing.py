"""Parses a spec's text into a `Spec`. Every mistake that shows without a checkpoint is found here."""

import keyword
from collections import deque
from functools import lru_cache
from typing import Any

from waypost.reshard.files.inputs import built_in_specs, spec_text
from waypost.reshard.model.options import SpecText
from waypost.reshard.spec.expressions import CONSTANTS, Expression
from waypost.reshard.spec.patterns import Pattern, constraints_in
from waypost.reshard.spec.rule_parsing import RULE_KEYS, RuleParser
from waypost.reshard.spec.schema import IfKnown, NumberSpec, ParameterSpec, Requirement, Rule, Spec
from waypost.reshard.spec.yaml_nodes import YamlNode, compose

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


@lru_cache(maxsize=16)
def parse_spec(source: SpecText) -> Spec:
    root = compose(source.text, source.where)
    parts = _parts(root)
    top = parts[0]
    if "rules" not in top or not top["rules"].is_list or not top["rules"].items():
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
    parser = RuleParser(ranks, numbers, names)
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
        if axis in (*RULE_KEYS, "slot") or not _is_name(axis):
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
    pattern = Pattern(top[key], ranks, free=["name"])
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


def _requirement(node: YamlNode, names: list[str]) -> Requirement:
    fields = node.pairs(("that", "otherwise"))
    if len(fields) < 2:
        node.fail("a requirement has `that:`, an expression, and `otherwise:`, what to tell the user")
    return Requirement(Expression(fields["that"], names), fields["otherwise"].text())


def _config(node: YamlNode, names: list[str]) -> Any:
    if node.is_mapping:
        return {key: _config(item, names) for key, item in node.pairs().items()}
    value = node.literal()
    if isinstance(value, str) and value.startswith("=?"):
        return IfKnown(Expression(node, names, value[2:].strip()))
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
            for earlier, other in previous:
                if all(other.match(sample) is not None for sample in samples) and not _is_narrower(earlier, pattern):
                    node.fail(f"no name can reach this rule, since the one at {earlier.where} takes it; move it up")
        previous.extend((rule, pattern) for pattern in rule.stored if rule.when is None)


def _is_narrower(earlier: Rule, pattern: Pattern) -> bool:
    """Whether `earlier` matched the samples only because they are digits, while `pattern` takes words too."""
    worded = pattern.fill(dict.fromkeys(pattern.names, "word"))
    return pattern.match(worded) is not None and all(other.match(worded) is None for other in earlier.stored)
