"""Checking a path or a URL that a user gives, so that what was meant for a store never goes to a local folder."""

import os
import re

from waypost.errors import UsageError

Url = str | os.PathLike[str]

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"
# What `pathlib`, `normpath` and `abspath` make of a URL: its scheme and colon become the name of a folder.
_SCHEME_AS_FOLDER = re.compile(rf"(?:^|/|::)({_SCHEME})::?(?=[/\\]|$)")


def location_of(url: Url) -> str:
    """A checkpoint's path or URL as a checked string."""
    text = _text_of(url)
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"a checkpoint's location must be a path or a URL, not {url!r}")
    if text.encode(errors="ignore").decode() != text:
        raise UsageError(f"a checkpoint's location must be valid UTF-8, and {text!r} is not")
    text = text.removeprefix("file://").removeprefix("local://")
    if not re.match(rf"(?:\w+::)*{_SCHEME}://", text):
        refuse_mangled_url(text)
    return text


def local_path(name: str, value: object, kind: str = "folder") -> str:
    """The option `name` as a checked string. It must be a folder or a file on this machine, and not a URL."""
    path = _text_of(value)
    if not isinstance(path, str) or not path or "://" in path or "\0" in path or _mangled_scheme(path):
        raise UsageError(f"{name} must be the path of a {kind} on this node, not {value!r}")
    return path


def refuse_mangled_url(path: str) -> None:
    """Raise if `path` is what is left of a URL that was handled as a path."""
    if scheme := _mangled_scheme(path):
        raise UsageError(
            f"{path} looks like a {scheme}:// URL that was handled as a path, as pathlib.Path and os.path.abspath do, "
            f"and would lead into a local folder named '{scheme}:'. Pass the URL as a str; if the local folder is "
            "meant, give it a name that does not end in a colon"
        )


def _text_of(value: object) -> object:
    if not isinstance(value, os.PathLike):
        return value
    # The path classes for cloud stores print as their URL, and `fspath` may give a local cache of theirs.
    return str(value) if re.match(rf"{_SCHEME}://", str(value)) else os.fspath(value)


def _mangled_scheme(path: str) -> str | None:
    for found in _SCHEME_AS_FOLDER.finditer(path):
        from fsspec.registry import known_implementations, registry

        # Accept an existing folder such as "mine:", but not "s3:", which an earlier mangled URL must have created.
        is_protocol = found[1].lower() in {*known_implementations, *registry}
        if is_protocol or not os.path.isdir(os.path.expanduser(path[: found.end()])):
            return found[1]
    return None
