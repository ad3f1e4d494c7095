"""A YAML document as nodes that know their line. It is only composed, so no tag can construct anything."""

import re
import warnings
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from waypost.errors import SpecError, did_you_mean

MAX_NODES = 100_000
_MAX_DEPTH = 16
_MAX_VALUE_CHARACTERS = 4096
_QUOTE = "put a pattern in quotes if it starts with { or stands inside [ ] or { }"
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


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
