"""Every private name of torch that waypost uses, and every patch that it makes to torch.

Each module detects what the installed release offers. Where something is missing it takes a slower path that gives the
same result, or raises an error that names what is missing.
"""

from typing import Any

from waypost.errors import UnsupportedError


def missing(name: str, purpose: str) -> UnsupportedError:
    import torch  # `import waypost` imports this package, and must not import torch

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
