"""Replacing an attribute or environment variables for the length of a `with` block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object, *, create: bool = False) -> Iterator[None]:
    """Set an attribute of a module, class or instance, and restore it afterwards.

    An attribute that `owner` only inherited is inherited again afterwards. A missing one raises AttributeError,
    unless `create` is set.
    """
    own = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    visible = getattr(owner, name, _ABSENT) if create else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is not _ABSENT:
            setattr(owner, name, own)
        else:
            delattr(owner, name)
            if visible is not _ABSENT and not hasattr(owner, name):  # it is kept in a slot, or by a proxy
                setattr(owner, name, visible)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
