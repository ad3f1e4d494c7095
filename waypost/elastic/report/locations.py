"""Where the event logs are kept, and how they name a root. The driver writes by these rules, and reports search."""

import os

from waypost.redaction import without_secrets
from waypost.universal_format.storage import location_of


def logged_root(root: str | None) -> str | None:
    """One spelling for each root, by which its jobs are found. A URL's password and query may be secrets."""
    if root is None:
        return None
    if "://" not in (text := location_of(root)):
        return os.path.realpath(os.path.expanduser(text))
    return without_secrets(text).rstrip("/")
