"""Where the event logs are kept, and how they name a root. The driver writes by these rules, and reports search."""

import os
from pathlib import Path

from waypost.redaction import without_secrets
from waypost.universal_format.storage import local_path, location_of

EVENTS_FILE = "events.jsonl"


def jobs_folder() -> Path:
    if home := os.environ.get("WAYPOST_HOME"):
        return Path(local_path("WAYPOST_HOME", home)).expanduser().absolute() / "jobs"
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "waypost" / "jobs"


def logged_root(root: str | None) -> str | None:
    """One spelling for each root, by which its jobs are found. A URL's password and query may be secrets."""
    if root is None:
        return None
    if "://" not in (text := location_of(root)):
        return os.path.realpath(os.path.expanduser(text))
    return without_secrets(text).rstrip("/")
