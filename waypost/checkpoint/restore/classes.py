"""Giving saved dataclasses, named tuples and enums their classes again.

A class is never imported for a checkpoint. It must be one that the live state shows: that of an object in it, or one in
the annotations of such an object's class. Failing that, it must be one that the program's own code has defined.
"""

import dataclasses
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, Flag, auto
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.restore.match_result import MatchResult
from waypost.checkpoint.state.containers import ABSENT, SCALARS, items_of
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.errors import some_of
from waypost.universal_format import objects
from waypost.universal_format.manifest import Path, name_of
from waypost.universal_format.objects import DATACLASS, ENUM, NAMED_TUPLE, SavedObject

_NAMESPACES = (Namespace, SimpleNamespace)


class IfUnknown(Enum):
    """What to do with a saved object or quantised tensor whose class the live state does not show."""

    REFUSE = auto()
    # Give the plain values that it is made of.
    SIMPLIFY = auto()
    # Leave it as a `SavedObject`, for a later `revive`.
    KEEP = auto()


class Classes:
    """The classes of one restore. Call `see` and `expect` during the match, `check` at its end, and `revive` last."""

    def __init__(self, result: MatchResult, if_unknown: IfUnknown) -> None:
        self._result, self.if_unknown = result, if_unknown
        # Most checkpoints have no object, so live values are searched only once a class is wanted.
        self._unsearched: list[Any] = []
        self._searched: dict[int, Any] = {}
        self._known: dict[tuple[str | None, str], set[type]] = {}
        self._expected: list[tuple[Any, Any, Path]] = []
        self._own_classes = cache(_own_classes)

    def see(self, live: Any) -> None:
        self._unsearched.append(live)

    def expect(self, saved: Any, live: Any, path: Path) -> None:
        self._expected.append((saved, live, path))

    def check(self) -> None:
        """Record a fault for each expected value that `revive` could not make."""
        while self._expected:
            self.revive(*self._expected.pop(0))

    def preview(self, saved: Any, live: Any, path: Path) -> Any:
        """Like `revive`, but in the middle of the match: what cannot be made yet is simplified, and no fault."""
        other = Classes(self._result.scratch(), IfUnknown.SIMPLIFY)
        other._unsearched, other._searched, other._known = self._unsearched, self._searched, self._known
        return other.revive(saved, live, path)

    def revive(self, saved: Any, live: Any, path: Path, as_key: bool = False) -> Any:
        """A copy of `saved` with new objects for its `SavedObject`s. `live` gives the fields that they lack."""
        saved = as_saved_object(saved, live)
        kind = type(saved)
        if kind in SCALARS or saved is live:
            return saved
        if kind in _NAMESPACES:
            return kind(**self.revive(vars(saved), vars(live) if type(live) is kind else ABSENT, path))
        if kind in (set, frozenset):
            return kind(self.revive(item, ABSENT, path, True) for item in saved)
        if kind not in (list, tuple, deque) and not isinstance(saved, dict):
            return saved
        present = items_of(live) if kind is not SavedObject or is_of_class(saved, live) else {}
        items = {
            self.revive(key, ABSENT, path, True): self.revive(item, present.get(key, ABSENT), (*path, key), as_key)
            for key, item in items_of(saved).items()
        }
        if not isinstance(saved, dict):
            return deque(items.values(), saved.maxlen) if kind is deque else kind(items.values())
        copy = saved.copy()
        copy.clear()
        for key, item in items.items():
            copy[key] = item
        return self.make(copy, live, path, as_key) if type(copy) is SavedObject else copy

    def make(self, saved: SavedObject, live: Any, path: Path, as_key: bool = False) -> Any:
        """A new object with the fields of `saved`, as they are."""
        found = {type(live)} if is_of_class(saved, live) else self._classes_named(saved.kind, saved.name)
        if not found and self.if_unknown is IfUnknown.REFUSE:
            found = self._own_classes(saved.kind, saved.name)
        if len(found) != 1:
            if self.if_unknown is IfUnknown.KEEP:
                return saved
            if self.if_unknown is IfUnknown.SIMPLIFY:
                return saved.plain(as_key=as_key)
            how_many = "several classes" if found else "no class"
            fault = (
                f"and the state and the program's own code show {how_many} of that name; let the state hold one before "
                "the restore, or annotate the attribute that holds it with its class"
            )
            return self._refuse(saved, path, fault)
        (cls,) = found
        if saved.kind == ENUM:
            return self._member(cls, saved, path)
        present = objects.fields_of(live) if type(live) is cls else {}
        declared = objects.field_names(cls)
        gained = [name for name in declared if name not in saved and (name in present or _is_argument(cls, name))]
        lost = [name for name in saved if name not in declared and name not in present and not hasattr(cls, name)]
        if gained and lost:
            return self._refuse(saved, path, f"with {some_of(lost)} where the class now has {some_of(gained)}")
        kept = {name: item for name, item in present.items() if type(getattr(cls, name, None)) is not cached_property}
        for name in gained:
            if name not in kept:
                kept[name] = _default_of(cls, name)
            if kept[name] is ABSENT:
                return self._refuse(saved, path, f"without the field {name}; give that a default")
            self._result.note("not in the checkpoint, so it keeps its present value", name_of((*path, name)))
        made = objects.instance_of(cls, kept | saved)
        for name in (name for name in lost if not hasattr(made, name)):
            self._result.note("in the checkpoint, but no longer a field", name_of((*path, name)))
        return made

    def _member(self, cls: Any, saved: SavedObject, path: Path) -> Any:
        name, value = saved.get("name"), saved.get("value")
        if type(name) is str and name in cls.__members__:
            return cls[name]
        if issubclass(cls, Flag) and type(value) is int:
            with suppress(ValueError):
                return cls(value)
        return self._refuse(saved, path, f"whose member {str(name)[:80]} no longer exists")

    def _refuse(self, saved: SavedObject, path: Path, why: str) -> SavedObject:
        what = f"the {saved.kind.replace('_', ' ')} {saved.name[:80]}"
        self._result.faults.append(f"{name_of(path)} is {what} in the checkpoint, {why}")
        return saved

    def _classes_named(self, kind: str, name: str) -> set[type]:
        while self._unsearched:
            value = self._unsearched.pop()
            if type(value) not in SCALARS and id(value) not in self._searched:
                self._searched[id(value)] = value
                self._unsearched += _shown_by(value)
                if isinstance(value, type) and (found := objects.kind_of_class(value)):
                    self._known.setdefault((found, value.__name__), set()).add(value)
        return self._known.get((kind, name), set())


def is_of_class(saved: SavedObject, live: Any) -> bool:
    return type(live).__name__ == saved.name and objects.kind_of(live) == saved.kind


def as_saved_object(saved: Any, live: Any, children: Any = ()) -> Any:
    """Undo `SavedObject.plain` where `live` shows how, as after a conversion. `children` are more keys of a dict."""
    if type(saved) is SavedObject or (kind := objects.kind_of(live)) is None or saved is live:
        return saved
    cls, fields = type(live), None
    if kind == ENUM:
        members = (it for it in cls.__members__.values() if type(it.value) is type(saved) and type(saved) in SCALARS)
        fields = next(({"name": it.name} for it in members if it.value == saved), None)
    elif kind == DATACLASS and type(saved) is dict and {*saved, *children} == objects.fields_of(live).keys():
        fields = saved
    elif kind == NAMED_TUPLE and type(saved) is tuple and len(saved) == len(live) and not children:
        fields = dict(zip(objects.field_names(cls), saved, strict=True))
    return saved if fields is None else SavedObject(kind, cls.__name__, fields)


def _shown_by(value: Any) -> Iterator[Any]:
    """The values in a value, its class, and the classes in a class's annotations."""
    if isinstance(value, type):
        try:
            yield from get_type_hints(value).values()
        except Exception:  # an annotation is text that names something local, or only imported for type checkers
            yield from getattr(value, "__annotations__", {}).values()
    elif get_origin(value) is not None:
        yield from (get_origin(value), *get_args(value))
    elif isinstance(value, PerRank | RankIndependent):
        yield value.value
    elif type(value) in _NAMESPACES:
        yield vars(value)
    else:
        if isinstance(value, dict | set | frozenset):
            yield from value
        yield from items_of(value).values()
        if objects.kind_of(value) or as_stateful(value) is not None:
            yield type(value)


def _own_classes(kind: str, name: str) -> set[type]:
    """The program's classes of that name, for a list that begins empty. A checkpoint cannot choose a library's."""
    classes: list[type] = [object]
    seen = {id(object)}
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        fresh = [it for it in children if id(it) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
    named = (cls for cls in classes if cls.__name__ == name and objects.kind_of_class(cls) == kind)
    # `__del__` would run with the checkpoint's values, also after a refusal.
    found = {cls for cls in named if _is_own(cls.__module__) and not hasattr(cls, "__del__")}
    # A notebook's earlier definitions linger, and so does the class that `slots=True` has replaced.
    return set(filter(_is_current, found)) or found


def _is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    is_library = not file or is_installed or module.startswith("waypost.")
    return module == "__main__" or not is_library


def _is_current(cls: type) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


def _is_argument(cls: Any, name: str) -> bool:
    return issubclass(cls, tuple) or cls.__dataclass_fields__[name].init or _default_of(cls, name) is not ABSENT


def _default_of(cls: Any, name: str) -> Any:
    if issubclass(cls, tuple):
        return objects.defaults_of(cls).get(name, ABSENT)
    field = cls.__dataclass_fields__[name]
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return ABSENT if field.default is dataclasses.MISSING else field.default
