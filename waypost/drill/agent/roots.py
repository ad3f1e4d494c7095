"""Redirecting the roots that a drilled program writes to into the drill's folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from waypost.drill.folder import LIVE, OPENED, REDIRECTED
from waypost.errors import UsageError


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
        """Only a Checkpointer adds its root to the table, so any other writer would reach the real one."""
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
