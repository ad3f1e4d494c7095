"""`working_dir=` and `env=`: what a job adds to Ray's runtime environment."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from waypost.errors import UsageError
from waypost.universal_format.storage import Url

# The driver reads and writes the root too, so it needs the variables that lead to the store.
_STORE_PREFIXES = "AWS_", "AZURE_", "FSSPEC_", "GOOGLE_"


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    """No error shows a value, which may be a secret."""
    if env is not None and not isinstance(env, Mapping):
        raise UsageError("env must map the names of environment variables to their values")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError("the name of an environment variable is made of letters, digits and '_'")
        if not isinstance(value, str) or "\0" in value:
            raise UsageError(f"the value of the environment variable {name} must be text")
    return dict(env or {})


def store_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_STORE_PREFIXES)}


def local_folder(working_dir: Url) -> str | None:
    """The real path of a working directory; None if it is an archive or a URL, which Ray unpacks."""
    if not isinstance(working_dir, str | os.PathLike) or not (text := os.fspath(working_dir)):
        raise UsageError(f"working_dir must be a folder, or an archive's path or URL, not {working_dir!r}")
    if "://" in text:
        return None
    if not os.path.exists(path := os.path.realpath(os.path.expanduser(text))):
        raise UsageError(f"the working directory {path} does not exist")
    return path if os.path.isdir(path) else None


def uploading(working_dir: Url | None, outputs: Iterable[Url | None]) -> dict[str, Any]:
    """The runtime environment that sends `working_dir` to the nodes, without those of the job's `outputs` in it."""
    if working_dir is None:
        return {}
    if (folder := local_folder(working_dir)) is None:
        return {"working_dir": os.path.expanduser(working_dir)}
    excludes = set()
    for output in (os.fspath(output) for output in outputs if output and "://" not in os.fspath(output)):
        if os.path.realpath(output) == folder:
            raise UsageError(f"the job writes to {folder} itself, so it cannot be the working directory")
        # Ray follows links, so an output is in the folder if any of its ancestors is.
        for path in (Path(output), *Path(output).parents):
            if os.path.realpath(path) == folder:
                excludes.add(Path(output).relative_to(path))
        if (real := Path(os.path.realpath(output))).is_relative_to(folder):
            excludes.add(real.relative_to(folder))
    # These are patterns as in .gitignore.
    patterns = sorted("/" + re.sub(r"([][*?\\ ])", r"\\\1", str(path)) for path in excludes)
    return {"working_dir": folder, "excludes": patterns}
