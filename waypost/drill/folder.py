"""The layout of the drill's folder, and how a process finds it. `import waypost` imports this, so keep it light."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from waypost.errors import UsageError

VARIABLE = "WAYPOST_DRILL"
# The process name of `subreaper`. In its arguments, the drill's folder follows this name.
SUBREAPER_NAME = "waypost-reaper"
# The subfolder with the stand-ins for the program's roots, node memory and local disk.
LIVE = "live"
# The subfolder with a file for each root that is redirected. The file holds the root's location.
REDIRECTED = "redirected"
# The subfolder with an empty file for each location that was opened without being redirected.
OPENED = "opened"


def drill_folder() -> Path | None:
    """The folder of the drill that this process runs under, if it does."""
    if not (folder := os.environ.get(VARIABLE) or _folder_of_the_subreaper()):
        return None
    if not os.path.isdir(os.path.join(folder, REDIRECTED)):
        raise UsageError(f"{VARIABLE} names {folder}, where there is no drill; a drill runs on one machine")
    return Path(folder)


def _folder_of_the_subreaper() -> str | None:
    """Read the folder from the subreaper's arguments, since a launcher may give its ranks a new environment."""
    with suppress(psutil.Error, OSError, ValueError):
        pid = os.getppid()
        while pid > 1:
            if (process := psutil.Process(pid)).name() == SUBREAPER_NAME:
                arguments: list[str] = process.cmdline()
                return arguments[arguments.index(SUBREAPER_NAME) + 1]
            pid = process.ppid()
    return None
