"""Expressions over a spec's parameters. They have Python's syntax, but are interpreted here and never run."""

import ast
import operator
import warnings
from collections.abc import Callable, Collection
from typing import Any, NoReturn, Protocol

from waypost.errors import SpecError, did_you_mean
from waypost.reshard.spec.yaml_nodes import YamlNode

MAX_CHARACTERS = 500
_MAX_LIST_ITEMS = 4096
CONSTANTS = {"true": True, "false": False, "null": None}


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
        calls = [part for part in parts if isinstance(part, ast.Call)]
        if not all(map(_is_allowed, parts)) or not all(map(_is_known_call, calls)):
            node.fail(
                f"{self.text[:80]!r} uses more than + - * / // %, comparisons, and, or, not, if-else, lists and the "
                f"functions known, {', '.join(_FUNCTIONS)}"
            )
        functions = {id(call.func) for call in calls}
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
            found = _evaluate(self._tree, values)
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
    return isinstance(part, _SYNTAX)


def _is_known_call(call: ast.Call) -> bool:
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    return name in _FUNCTIONS or (name == "known" and len(call.args) == 1 and isinstance(call.args[0], ast.Name))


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
