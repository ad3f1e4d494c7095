"""Redirects the roots that a drilled program writes to into the drill's folder, and guards the real ones."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from waypost.drill import records
from waypost.drill.folder import LIVE, OPENED, REDIRECTED
from waypost.errors import UsageError

_PART_OF_A_RUN = re.compile(r"/log/[0-9]{18}\.json$|/checkpoints/step-\w+-e[0-9]+-c[0-9]+-[0-9a-f]{8}/")


@dataclass(frozen=True)
class RootRedirect:
    """The drill's storage hook. Its table is in the drill's folder, so it holds in every process and every run."""

    drill: Path

    def add(self, location: str) -> None:
        if not self._is_inside(name := _canonical(location)):
            # Never truncated, since another rank may be reading it.
            with open(os.open(self.drill / REDIRECTED / _digest(name), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(os.fsencode(name))

    def stand_ins(self) -> dict[str, str]:
        """The folder that stands in for each redirected root."""
        files = (self.drill / REDIRECTED).iterdir()
        return {os.fsdecode(file.read_bytes()): str(self.drill / LIVE / file.name) for file in files}

    def resolve(self, location: str) -> str:
        """The stand-in of a redirected root or one of its checkpoints. Other locations, such as base weights, stay."""
        if self._is_inside(name := _canonical(location)):
            return location
        inside = re.fullmatch(r"(.*)/(checkpoints/step-.*)", name)
        root, rest = (inside[1], inside[2]) if inside else (name, "")
        if (self.drill / REDIRECTED / _digest(root)).exists():
            return str(self.drill / LIVE / _digest(root) / rest)
        (self.drill / OPENED / _digest(root)).touch()
        return location

    def check_may_claim(self, url: str) -> None:
        """Refuse a write to a real root. Only a Checkpointer adds its root to the table of redirects."""
        if not self._is_inside(_canonical(url)):
            raise UsageError(f"under waypost drill only a Checkpointer or waypost.save may write to {url}")

    def _is_inside(self, name: str) -> bool:
        return name.startswith(f"{self.drill}/")


def _canonical(location: str) -> str:
    if "://" not in location:
        return os.path.realpath(os.path.expanduser(location))
    return re.sub(r"(?<![:/])/+", "/", location.replace("s3a://", "s3://")).rstrip("/")


def _digest(name: str) -> str:
    return xxh3_128_hexdigest(name.encode(errors="surrogatepass"))


class FileWatch:
    """Watches what the program does to its root with `shutil` and `os.path`, which the redirect does not cover."""

    def __init__(self, roots: RootRedirect) -> None:
        self._roots, self._stat = roots, os.stat
        # True from the restart until the program has restored its checkpoint.
        self.is_restarting = records.orders_in(roots.drill).run == records.RESUMED
        sys.addaudithook(self._audit)
        if self.is_restarting:
            os.stat = self._stat_after_restart
            for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                functions.add(os.stat)

    def _stat_after_restart(self, path: Any, **options: Any) -> os.stat_result:
        """`os.stat`, but a missing root gives its stand-in. Scripts test for their root to tell a restart."""
        try:
            return self._stat(path, **options)
        except FileNotFoundError:
            if self.is_restarting and options.get("dir_fd") is None:
                for stand_in in self._stand_ins(path):
                    return self._stat(stand_in)
            raise

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Catch a script that clears its output folder: it would delete the real run, yet resume from the drill's."""
        if event != "shutil.rmtree" or arguments[1] is not None:
            return
        folder = os.path.realpath(os.fsdecode(arguments[0]))
        if Path(folder).is_relative_to(self._roots.drill):
            return
        if self.is_restarting and (stand_ins := list(self._stand_ins(folder))):
            # In case the script swallows the error.
            for stand_in in stand_ins:
                shutil.rmtree(stand_in, ignore_errors=True)
            raise UsageError(f"at its second start the script deletes {folder}, and with it its checkpoints")
        paths = (f"{above}/{name}" for above, _, files in os.walk(folder) for name in files)
        if any(map(_PART_OF_A_RUN.search, paths)):
            raise UsageError(f"the script deletes {folder}, which has a real run's files; the drill has prevented it")

    def _stand_ins(self, path: Any) -> Iterator[str]:
        """The stand-ins that an earlier run has made for the roots at or under `path`."""
        place = os.path.realpath(os.fsdecode(path))
        for root, stand_in in self._roots.stand_ins().items():
            if Path(root).is_relative_to(place) and os.path.lexists(stand_in):
                yield stand_in
