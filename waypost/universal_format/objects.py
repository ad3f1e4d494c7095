"""Dataclasses, named tuples and enums, taken apart into fields. A checkpoint has their class only as a name."""

from dataclasses import fields as dataclass_fields
from enum import Enum
from typing import Any

DATACLASS, NAMED_TUPLE, ENUM = KINDS = "dataclass", "named_tuple", "enum"
# Dataclasses that say something about a value, and are not stored themselves.
MARKERS: list[type] = []
_FIELDS = "_fields"


class SavedObject(dict[str, Any]):
    """The fields of an object as a checkpoint has them. Those of an enum are `name` and, if it is plain, `value`."""

    def __init__(self, kind: str, name: str, fields: Any = ()) -> None:
        super().__init__(fields)
        self.kind, self.name = kind, name

    def __hash__(self) -> int:  # type: ignore[override]
        # The object may have been a key, or in a set.
        return hash((self.name, repr(self)))

    def copy(self) -> "SavedObject":
        return SavedObject(self.kind, self.name, self)

    def plain(self, *, as_key: bool = False) -> Any:
        """What stands for the object where its class is not at hand: a dict, a tuple, or the enum's value."""
        if self.kind == ENUM:
            return self.get("value", self.get("name"))
        return dict(self) if self.kind == DATACLASS and not as_key else tuple(self.values())


def kind_of_class(cls: type) -> str | None:
    if issubclass(cls, Enum):
        return ENUM
    if issubclass(cls, tuple):
        return NAMED_TUPLE if hasattr(cls, _FIELDS) else None
    # One that derives from a dict or a tensor has contents besides its fields.
    if hasattr(cls, "__dataclass_fields__") and cls.__new__ is object.__new__ and not issubclass(cls, (*MARKERS,)):
        return DATACLASS
    return None


def kind_of(value: Any) -> str | None:
    """One of `KINDS`, or None. An object that has `state_dict` and `load_state_dict` is stored through those."""
    kind = kind_of_class(type(value))
    if kind is None or all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")):
        return None
    return None if kind == NAMED_TUPLE and getattr(value, "__dict__", None) else kind


def has_fields(value: Any) -> bool:
    return kind_of(value) in (DATACLASS, NAMED_TUPLE)


def field_names(cls: Any) -> list[str]:
    return list(getattr(cls, _FIELDS)) if issubclass(cls, tuple) else [field.name for field in dataclass_fields(cls)]


def defaults_of(named_tuple: Any) -> dict[str, Any]:
    return dict(getattr(named_tuple, "_field_defaults", {}))


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a named tuple or a dataclass, with any other attributes, such as those of `__post_init__`."""
    names = field_names(type(value))
    if isinstance(value, tuple):
        return dict(zip(names, value, strict=True))
    others = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("__")}
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | others


def is_mutable(value: Any) -> bool:
    return kind_of(value) == DATACLASS and not value.__dataclass_params__.frozen


def instance_of(cls: Any, fields: dict[str, Any]) -> Any:
    """A named tuple or dataclass with these fields. No constructor runs, since it has had its effect on them."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[name] for name in field_names(cls)])
    set_fields(made := object.__new__(cls), fields)
    return made


def set_fields(value: Any, fields: dict[str, Any]) -> None:
    """Give a dataclass exactly these attributes."""
    declared, attributes = set(field_names(type(value))), getattr(value, "__dict__", {})
    for name in [name for name in attributes if name not in fields and not name.startswith("__")]:
        del attributes[name]
    for name, item in fields.items():
        if name in declared:
            object.__setattr__(value, name, item)
        elif not name.startswith("__"):
            attributes[name] = item
