"""Looking up a private name that a release of torch may have dropped."""

from typing import Any

import torch

from waypost.errors import UnsupportedError


def missing(name: str, purpose: str) -> UnsupportedError:
    return UnsupportedError(
        f"torch {torch.__version__} has no {name}, which waypost needs {purpose}; "
        "use a release of torch that docs/versions.md lists, or a newer waypost"
    )


def require(owner: Any, name: str, purpose: str) -> Any:
    """`getattr`, with an error that says what cannot be done without it. `purpose` begins with "to"."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}", purpose) from None
