"""Names with captures, which are both matched and filled in."""

import re
from collections.abc import Collection, Mapping
from math import prod

from waypost.reshard.spec.yaml_nodes import YamlNode

Captures = dict[str, str | int]

_CAPTURE = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)(\.\.\.|:[^{}]*)?\}")
_MAX_CAPTURES = 8
_MAX_NAME_CHARACTERS = 1024
_MAX_ALTERNATIVES = 4096


class Pattern:
    """A name such as `layers.{layer}.weight`. Captures in `numbers` match digits, and those in `free` anything."""

    def __init__(
        self,
        node: YamlNode,
        numbers: Collection[str],
        shared: Mapping[str, str] | None = None,
        free: Collection[str] = (),
    ) -> None:
        self.text = node.text()
        self._parts = _CAPTURE.split(self.text)
        literals, self.names = self._parts[::3], self._parts[1::3]
        if not self.text.isprintable() or re.search("[\u2018-\u201f]", self.text):
            node.fail(f"{self.text[:80]!a} has a curly quote or an invisible character; type it again")
        if not self.text or any(re.search(r"[{}*\\$]", literal) for literal in literals):
            node.fail(
                f"{self.text[:80]!r} is no pattern; a capture is {{x}} for one part of a name, {{x...}} for several, "
                "{x:a|b} for a choice, or {x:02} for a padded number"
            )
        # Each capture's constraint (`...`, `:a|b` or `:02`), from this pattern or from another of its rule (`shared`).
        self.kinds = {name: kind or (shared or {}).get(name, "") for name, kind in constraints_in(self.text).items()}
        self.kinds |= {name: "..." for name in free if name in self.kinds}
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
        groups = [f"({self._expression(name, after)})" for name, after in followed]
        self._regex = re.compile("".join(re.escape(a) + b for a, b in zip(literals, [*groups, ""], strict=True)), re.S)

    @property
    def is_open(self) -> bool:
        return "..." in self.kinds.values()

    def match(self, name: str) -> Captures | None:
        if len(name) > _MAX_NAME_CHARACTERS or (found := self._regex.fullmatch(name)) is None:
            return None
        pairs = zip(self.names, found.groups(), strict=True)
        captures: Captures = {key: int(value) if key in self._numbers else value for key, value in pairs}
        # The name must come back from its captures, or `layer01` and `layer1` would be the same.
        return captures if not self._numbers or self.fill(captures) == name else None

    def fill(self, captures: Mapping[str, str | int]) -> str:
        values = [str(captures[name]).zfill(self._widths.get(name, 0)) for name in self.names]
        return "".join(literal + value for literal, value in zip(self._parts[::3], [*values, ""], strict=True))

    def numbers_in(self, captures: Captures) -> list[tuple[str, int]]:
        """Each number in the filled name, with the text before it."""
        found, before = [], ""
        for literal, name in zip(self._parts[::3], self.names, strict=False):
            before += literal
            if isinstance(value := captures[name], int):
                found.append((before, value))
            before += str(value)
        return found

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
