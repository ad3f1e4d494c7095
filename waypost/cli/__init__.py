"""The `waypost` command, as docs/commands.md states it. Only `demo` imports torch, and only when it is run.

`commands` parses arguments and sets the exit status, `reports` asks the store, `levels` this machine's
shelves, and `display` prints for people.
"""

from waypost.cli.commands import app


def main() -> None:
    app(prog_name="waypost")
