"""The three things that a spec is written in: YAML, name patterns and expressions.

The YAML is only composed into nodes, so no tag can construct anything. Expressions have Python's syntax, but are
interpreted here and never run.
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from math import prod
from sys import intern
from typing import Any, NoReturn, Protocol

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from waypost.errors import SpecError, did_you_mean

MAX_NODES = 100_000
_MAX_DEPTH = 16
_MAX_VALUE_CHARACTERS = 4096
_QUOTE = "put a pattern in quotes if it starts with { or stands inside [ ] or { }"
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
Captures = dict[str, str | int]

_CAPTURE = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)(\.\.\.|:[^{}]*)?\}")
_MAX_CAPTURES = 8
_MAX_NAME_CHARACTERS = 1024
_MAX_ALTERNATIVES = 4096
MAX_CHARACTERS = 500
_MAX_LIST_ITEMS = 4096
CONSTANTS = {"true": True, "false": False, "null": None}


class YamlNode:
    """A YAML node whose accessors raise `SpecError` with its file and line. All nodes share one `budget` of items."""

    def __init__(self, raw: Any, file: str, budget: list[int], depth: int = 0) -> None:
        self._raw, self._file, self._budget, self._depth = raw, file, budget, depth
        self.where = f"{file}:{raw.start_mark.line + 1}"
        # Aliases let a few lines stand for millions of nodes.
        budget[0] -= 1 + len(raw.value) // 64
        if budget[0] < 0 or depth > _MAX_DEPTH:
            self.fail(f"a spec may have {MAX_NODES} items, nested {_MAX_DEPTH} deep; does an alias hold itself?")
        if not str(raw.tag).startswith("tag:yaml.org,2002:") or "python" in str(raw.tag):
            self.fail(f"a spec has no tags; remove {str(raw.tag)[:60]}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._raw, MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._raw, SequenceNode)

    @property
    def is_null(self) -> bool:
        return str(self._raw.tag).endswith(":null")

    def fail(self, message: str) -> NoReturn:
        raise SpecError(f"{self.where}: {message}")

    def text(self) -> str:
        if not isinstance(self._raw, ScalarNode):
            self.fail(f"a single value belongs here; {_QUOTE}")
        if self.is_null:
            self.fail("a value is missing; write one after the colon, or remove the line")
        text = str(self._raw.value).strip()
        if len(text) > _MAX_VALUE_CHARACTERS or text.encode(errors="ignore").decode() != text:
            self.fail(f"a value is at most {_MAX_VALUE_CHARACTERS} characters of valid Unicode")
        return text

    def flag(self) -> bool:
        if (text := self.text().lower()) not in _TRUTHS:
            self.fail(f"write true or false, not {text[:40]!r}")
        return _TRUTHS[text]

    def choice(self, options: Collection[str]) -> str:
        text = self.text()
        if text not in options and (text := text.lower()) not in options:
            self.fail(f"{text[:60]!r} is none of {', '.join(options)}{did_you_mean(text, options)}")
        return text

    def items(self) -> list["YamlNode"]:
        """The items of a list. A single value counts as a list of one."""
        return [self._child(raw) for raw in self._raw.value] if self.is_list else [self]

    def pairs(
        self, known: Collection[str] | None = None, hints: Mapping[str, str] | None = None
    ) -> dict[str, "YamlNode"]:
        """The items of a mapping, whose keys must be `known`. `hints` has advice for likely wrong keys."""
        if self.is_null:
            return {}
        if not self.is_mapping:
            keys = f", with the keys {', '.join(known)}" if known else ""
            hint = "remove the `-` or the [ ]" if self.is_list else "is a colon, or the space after it, missing?"
            self.fail(f"`key: value` lines belong here{keys}; {hint}")
        merged: dict[str, YamlNode] = {}
        own: dict[str, YamlNode] = {}
        for key, value in ((self._child(key), self._child(value)) for key, value in self._raw.value):
            if (name := key.text()) == "<<":
                for other in value.items():
                    merged = other.pairs(known) | merged
            elif name in own:
                key.fail(f"{name[:60]} is given twice; is a `-` missing before a new rule?")
            elif known is not None and name not in known:
                key.fail(f"{name[:60]!r} is not a key{_key_hint(name, known, hints or {})}")
            else:
                # The parser places an empty value at whatever comes next.
                value.where = key.where if value.is_null else value.where
                own[name] = value
        return merged | own

    def literal(self) -> Any:
        if self.is_list:
            return [item.literal() for item in self.items()]
        kind = str(self._raw.tag).rpartition(":")[2]
        if kind in ("null", "bool"):
            return None if self.is_null else self.flag()
        try:
            return int(self.text()) if kind == "int" else float(self.text()) if kind == "float" else self.text()
        except ValueError:
            self.fail(f"write {self.text()[:40]!r} as a plain decimal number, or put it in quotes")

    def _child(self, raw: Any) -> "YamlNode":
        return YamlNode(raw, self._file, self._budget, self._depth + 1)


def _key_hint(name: str, known: Collection[str], hints: Mapping[str, str]) -> str:
    if name in hints:
        return f"; {hints[name]}"
    if name.partition(":")[0] in known:
        return "; put a space after the colon"
    return did_you_mean(name, known) or f"; the keys here are {', '.join(known)}"


def compose(text: str, file: str) -> YamlNode:
    # Editors leave blanks at the ends of lines, and web pages put non-breaking spaces in the indentation.
    text = "\n".join(line.replace("\xa0", " ").rstrip(" \t") for line in text.split("\n"))
    text = re.sub(r"(?m)^```\w*$", "", text)  # copied from Markdown with its fence
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            documents = list(islice(YAML(typ="safe", pure=True).compose_all(text), 8))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = " ".join(str(getattr(error, "problem", None) or getattr(error, "reason", error)).split())
        raise SpecError(f"{file}:{line + 1}: this is not YAML ({problem[:200]}); {_hint(text, line)}") from None
    except (RecursionError, ValueError, AssertionError, OverflowError):
        raise SpecError(f"{file}:1: this is not YAML that a spec can be; is it nested very deeply?") from None
    roots = [root for root in (YamlNode(raw, file, [MAX_NODES]) for raw in documents) if not root.is_null]
    if not roots:
        raise SpecError(f"{file}:1: the spec is empty; it needs `rules:`")
    if roots[1:] or len(documents) == 8:
        roots[-1].fail("a spec is one YAML document; remove the `---` above this")
    return roots[0]


def _hint(text: str, line: int) -> str:
    found = "".join(text.split("\n")[line : line + 1])
    if "\t" in found:
        return "use spaces, not tabs"
    if ": *" in found:
        return 'a pattern has no *; write a capture such as "{x...}"'
    return _QUOTE if "{" in found else "check the indentation and the colons"


class Pattern:
    """A name such as `layers.{layer}.weight`. Captures in `numbers` match digits, and `free` matches anything."""

    def __init__(
        self, node: YamlNode, numbers: Collection[str], shared: Mapping[str, str] | None = None, free: str = ""
    ) -> None:
        self.text = node.text()
        self._parts = _CAPTURE.split(self.text)
        literals, self.names = self._parts[::3], self._parts[1::3]
        self.ending: str = literals[-1]
        if not self.text.isprintable() or re.search("[\u2018-\u201f]", self.text):
            node.fail(f"{self.text[:80]!a} has a curly quote or an invisible character; type it again")
        if not self.text or any(re.search(r"[{}*\\$]", literal) for literal in literals):
            node.fail(
                f"{self.text[:80]!r} is no pattern; a capture is {{x}} for one part of a name, {{x...}} for several, "
                "{x:a|b} for a choice, or {x:02} for a padded number"
            )
        # Each capture's constraint (`...`, `:a|b` or `:02`), from this pattern or from another of its rule (`shared`).
        self.kinds = {name: kind or (shared or {}).get(name, "") for name, kind in constraints_in(self.text).items()}
        self.kinds |= {free: "..."} if free in self.kinds else {}
        if len(self.kinds) < len(self.names) or len(self.names) > _MAX_CAPTURES or "" in literals[1:-1]:
            node.fail(f"a pattern has at most {_MAX_CAPTURES} captures, each once, with some text between them")
        if list(self.kinds.values()).count("...") > 1:
            node.fail("a pattern has at most one {x...}, since two could share a name in many ways")
        self._widths = {name: int(kind[1:]) for name, kind in self.kinds.items() if re.fullmatch(r":0\d", kind)}
        self._numbers = {*self._widths, *(name for name in self.names if name in numbers)}
        followed = list(zip(self.names, literals[1:], strict=True))
        alternatives = prod(self._alternatives(*one) for one in followed)
        if len(self.text) > _MAX_NAME_CHARACTERS or alternatives > _MAX_ALTERNATIVES:
            node.fail(f"a pattern has at most {_MAX_NAME_CHARACTERS} characters and {_MAX_ALTERNATIVES} ways to choose")
        for name in self.names:
            if name in self._numbers and not all(re.fullmatch("[0-9]{1,9}", one) for one in self._choices(name)):
                node.fail(f"{{{name}}} is a number, so its choices must be numbers; pad one as {{{name}:02}}")
        groups = [f"(?P<{name}>{self._expression(name, after)})" for name, after in followed]
        self._regex = re.compile("".join(re.escape(a) + b for a, b in zip(literals, [*groups, ""], strict=True)), re.S)
        # For `str.format`: the text before each capture, and the whole name.
        self._before, self._template = dict[str, str](), literals[0]
        for name, after in followed:
            self._before[name] = self._template
            self._template += (
                f"{{{name}:0>{self._widths[name]}}}{after}" if self._widths.get(name) else f"{{{name}}}{after}"
            )

    @property
    def is_open(self) -> bool:
        return "..." in self.kinds.values()

    def match(self, name: str) -> Captures | None:
        if len(name) > _MAX_NAME_CHARACTERS or (found := self._regex.fullmatch(name)) is None:
            return None
        captures: Captures = found.groupdict()
        for key in self._numbers:
            captures[key] = number = int(text := found[key])
            # The name must come back from its captures, or `layer01` and `layer1` would be the same.
            if (self._widths or text[0] == "0") and str(number).zfill(self._widths.get(key, 0)) != text:
                return None
        return captures

    def fill(self, captures: Mapping[str, str | int]) -> str:
        return self._template.format_map(captures)

    def numbers_in(self, captures: Captures) -> list[tuple[str, int]]:
        """Each number in the filled name, with the text before it."""
        values = ((before, captures[name]) for name, before in self._before.items())
        return [(intern(before.format_map(captures)), value) for before, value in values if type(value) is int]

    def _choices(self, name: str) -> list[str]:
        kind = self.kinds[name]
        has_choices = kind.startswith(":") and name not in self._widths
        return [choice.strip() for choice in kind[1:].split("|")] if has_choices else []

    def _alternatives(self, name: str, after: str) -> int:
        """How many alternatives the regular expression may try for this capture."""
        return len(self._choices(name)) or (9 if name in self._numbers and after[:1].isdecimal() else 1)

    def _expression(self, name: str, after: str) -> str:
        kind = self.kinds[name]
        if choices := self._choices(name):
            return "|".join(map(re.escape, choices))
        if name in self._numbers:
            return "[0-9]{1,9}"
        # Only the last capture between two dots may contain the character after it, which bounds backtracking.
        is_last = name == self.names[-1] or bool(re.search(r"[./]", after))
        return ".+" if kind == "..." else f"[^./{'' if is_last else re.escape(after[0])}]+"


def constraints_in(text: str) -> dict[str, str]:
    return {found[1]: found[2] or "" for found in _CAPTURE.finditer(text)}


class Values(Protocol):
    def __getitem__(self, name: str) -> Any: ...

    def knows(self, name: str) -> bool: ...


def _exact(a: Any, b: Any) -> Any:
    if type(a) is type(b) is int and a % b:
        raise ArithmeticError(f"{a} is not a multiple of {b}")
    return a // b if type(a) is type(b) is int else a / b


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _exact,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "round_up": lambda size, multiple: -(-operator.index(size) // multiple) * multiple,
    "min": min,
    "max": max,
    "len": len,
}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Subscript, ast.Call, ast.IfExp, ast.Compare, ast.BinOp),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, *_ARITHMETIC, *_COMPARISONS),
)


class Expression:
    def __init__(self, node: YamlNode, parameters: Collection[str], text: str | None = None) -> None:
        self.where, self.text = node.where, _text_of(node) if text is None else text
        try:
            if len(self.text) > MAX_CHARACTERS:
                node.fail(f"an expression has at most {MAX_CHARACTERS} characters")
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # which makes a doubtful literal a SyntaxError
                self._tree = ast.parse(" ".join(self.text.split("\n")), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            node.fail(f"{self.text[:80]!r} is no expression; write one like `heads * head_dim`, with no braces")
        parts = list(ast.walk(self._tree))
        if not all(map(_is_allowed, parts)):
            node.fail(
                f"{self.text[:80]!r} uses more than + - * / // %, comparisons, and, or, not, if-else, lists and the "
                f"functions known, {', '.join(_FUNCTIONS)}"
            )
        functions = {id(part.func) for part in parts if isinstance(part, ast.Call)}
        used = [part.id for part in parts if isinstance(part, ast.Name) and id(part) not in functions]
        self.names = [name for name in used if name not in CONSTANTS]
        for name in self.names:
            if name not in parameters:
                hint = did_you_mean(name, parameters) or "; declare it under `parameters:`, or quote text as \"'text'\""
                node.fail(f"{name[:60]!r} is not a parameter{hint}")

    def __repr__(self) -> str:
        return repr(self.text)

    def value(self, values: Values, *, as_bool: bool = False) -> Any:
        try:
            found = self._tree.value if type(self._tree) is ast.Constant else _evaluate(self._tree, values)
            return _truth(found) if as_bool else found
        except SpecError:
            raise
        except (ArithmeticError, TypeError, LookupError, ValueError, RecursionError) as error:
            self.fail(f"cannot be worked out: {str(error)[:200]}")

    def count(self, values: Values) -> int:
        """The value, which must be a positive integer."""
        return self._checked(self.value(values), 1)

    def counts(self, values: Values, least: int = 1) -> list[int]:
        found = self.value(values)
        return [self._checked(item, least) for item in (found if isinstance(found, list | tuple) else [found])]

    def is_known(self, values: Values) -> bool:
        return all(map(values.knows, self.names))

    def fail(self, message: str) -> NoReturn:
        raise SpecError(f"{self.where}: `{self.text}` {message}")

    def _checked(self, found: Any, least: int) -> int:
        if type(found) is not int or not least <= found < 1 << 56:
            self.fail(f"should be a whole number of at least {least}, and is {str(found)[:40]!r}")
        return found


def _text_of(node: YamlNode) -> str:
    if node.is_list:
        return f"[{', '.join(map(_text_of, node.items()))}]"
    if node.is_mapping:
        node.fail("an expression belongs here; write one like `heads * head_dim`, with no braces")
    return "null" if node.is_null else node.text()


def _is_allowed(part: ast.AST) -> bool:
    if isinstance(part, ast.Constant) and isinstance(part.value, str):
        return part.value.isprintable()
    if isinstance(part, ast.Constant):
        return part.value is None or (isinstance(part.value, int | float) and abs(part.value) < 1 << 62)
    if isinstance(part, ast.Call):
        name = part.func.id if isinstance(part.func, ast.Name) else ""
        return name in _FUNCTIONS or (name == "known" and len(part.args) == 1 and isinstance(part.args[0], ast.Name))
    return isinstance(part, _SYNTAX)


def _number(value: Any) -> Any:
    """Refuse all but numbers of a bounded size. Text or a list times a number could fill the memory."""
    if not isinstance(value, int | float) or abs(value) >= 1 << 62:
        raise TypeError(f"{str(value)[:40]!r} is no number of a usable size")
    return value


def _truth(value: Any) -> bool:
    if isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "0", "none", "null"):
        raise TypeError(f"{value!r} is text, which would count as true; give true or false")
    return bool(value)


def _bounded(items: list[Any]) -> list[Any]:
    """Limit the size of a nested list. Each parameter's default could hold the previous one many times."""
    left, count = [items], 0
    while left:
        if (count := count + len(found := left.pop())) > _MAX_LIST_ITEMS:
            raise ValueError(f"a list has at most {_MAX_LIST_ITEMS} items")
        left += (item for item in found if isinstance(item, list))
    return items


def _evaluate(tree: Any, values: Values) -> Any:
    def of(part: Any) -> Any:
        return _evaluate(part, values)

    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return CONSTANTS[name] if name in CONSTANTS else values[name]
        case ast.List(items):
            return _bounded([of(item) for item in items])
        case ast.Subscript(items, key):
            return of(items)[of(key)]
        case ast.Call(ast.Name("known"), [ast.Name(name)]):
            return name not in CONSTANTS and values.knows(name)
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*(of(item) if name == "len" else _number(of(item)) for item in arguments))
        case ast.IfExp(test, first, second):
            return of(first if _truth(of(test)) else second)
        case ast.BinOp(left, sign, right):
            return _ARITHMETIC[type(sign)](_number(of(left)), _number(of(right)))
        case ast.UnaryOp(sign, operand):
            return not _truth(of(operand)) if isinstance(sign, ast.Not) else -_number(of(operand))
        case ast.BoolOp(sign, operands):
            return (all if isinstance(sign, ast.And) else any)(_truth(of(item)) for item in operands)
    sides = [of(side) for side in (tree.left, *tree.comparators)]
    return all(_COMPARISONS[type(sign)](*sides[at : at + 2]) for at, sign in enumerate(tree.ops))
