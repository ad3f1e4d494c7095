"""The drill's side inside the drilled program. `import waypost` installs it, and it works through hooks alone.

`roots` redirects the program's roots into the drill's folder. `recorder` records each checkpoint and holds the program
still for the kill. It imports torch, so it is imported only when a Checkpointer is made.
"""

from dataclasses import replace
from pathlib import Path

from waypost.checkpoint import hooks
from waypost.checkpoint.options import CheckpointerOptions
from waypost.drill.agent.roots import FileWatch, RootRedirect
from waypost.drill.folder import LIVE
from waypost.universal_format.storage import Url, location_of, redirect


def install(drill: Path) -> None:
    """Install the drill's hooks. They stay for the life of the process, since an audit hook cannot be removed."""
    roots = redirect.active = RootRedirect(drill)
    watch = FileWatch(roots)

    def intercept(url: Url, options: CheckpointerOptions) -> tuple[CheckpointerOptions, hooks.Observer]:
        from waypost.drill.agent.recorder import Recorder

        roots.add(location_of(url))
        local_dir = options.local_dir and str(drill / LIVE / "disk")
        options = replace(options, staging_dir=str(drill / LIVE / "memory"), local_dir=local_dir)
        return options, Recorder(drill, watch, options)

    hooks.registry.drill = intercept
