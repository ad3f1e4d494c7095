"""Choosing the releases that go together, and installing them."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
PYTHONS = ["3.11", "3.12", "3.13"]
ADAPTERS = ["transformers", "accelerate", "lightning", "ray"]
# Between the oldest adapters, which go with the oldest torch, and the pinned ones, which go with all others.
_MIDDLE_ADAPTERS = {"2.11": {"transformers": "5.17.0", "accelerate": "1.15.0", "lightning": "2.6.4", "ray": "2.56.1"}}
# Each release of the key has its own narrow range for these, so their pins go when its pin does.
_FOLLOWERS = {"torch": ["sympy", "mpmath"], "transformers": ["huggingface_hub", "tokenizers"]}


class Plan(NamedTuple):
    torch: str
    python: str
    # Releases in place of those of requirements.txt.
    adapters: dict[str, str]


def floor_of(package: str) -> str:
    """The oldest release that pyproject.toml allows."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in project["optional-dependencies"].values() for line in extra)]
    return min((found[1] for line in lines if (found := re.match(rf"{package}>=([\d.]+)", line))), key=_numbers)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


class Installer:
    """It uses uv, which unpacks a CUDA build of torch several times as fast as pip. All goes into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._uv = shutil.which("uv") or self._install_uv()

    def plans(self, wanted: list[str]) -> list[Plan]:
        """With nothing wanted, one for each series of torch from the oldest to the newest."""
        oldest, newest = self._resolve(f"=={floor_of('torch')}.*"), self._resolve("")
        named = {"oldest": oldest, "newest": newest}
        releases = [named.get(it) or self._resolve(f"=={it}.*" if it == _series(it) else f"=={it}") for it in wanted]
        if not wanted:
            releases = [newest]
            while _numbers(releases[0]) > _numbers(oldest):
                releases.insert(0, self._resolve(f"<{_series(releases[0])}"))

        def plan(release: str) -> Plan:
            if _series(release) == _series(oldest):
                return Plan(release, PYTHONS[0], {name: floor_of(name) for name in ADAPTERS})
            if _series(release) == _series(newest):
                return Plan(release, PYTHONS[-1], {})
            python = PYTHONS[(_numbers(release)[1] - 1) % len(PYTHONS)]
            return Plan(release, python, _MIDDLE_ADAPTERS.get(_series(release), {}))

        return [plan(release) for release in dict.fromkeys(releases)]

    def install(self, plan: Plan) -> Path:
        """A new environment, which the caller deletes."""
        venv, chosen = self._folder / f"torch-{plan.torch}", {"torch": plan.torch, **plan.adapters}
        self._run_uv("venv", "--python", self._python(plan.python), str(venv))
        unpinned = {*chosen, *(follower for name in chosen for follower in _FOLLOWERS.get(name, ()))}
        pins = (REPOSITORY / "requirements.txt").read_text().splitlines()
        pins = [pin for pin in pins if pin.partition("==")[0] not in unpinned]
        constraints = venv / "constraints.txt"
        constraints.write_text("\n".join([*pins, *(f"{name}=={release}" for name, release in chosen.items())]))
        # Wheels only, which shows that nothing needs a compiler.
        options = ["--python", str(venv), "--only-binary", ":all:", "--constraint", str(constraints)]
        self._run_uv("pip", "install", *options, "--editable", f"{REPOSITORY}[test]")
        return venv

    def _resolve(self, specifier: str) -> str:
        """The newest release of torch in that range that has a wheel for this machine."""
        options = ["--no-deps", "--no-header", "--only-binary", ":all:", "--python-version", PYTHONS[-1]]
        found = self._run_uv("pip", "compile", *options, "--python", sys.executable, "-", stdin=f"torch{specifier}")
        return found.split()[0].removeprefix("torch==")

    def _python(self, version: str) -> str:
        """An installed one, or else one from conda-forge, or else the bare version, which uv then downloads."""
        with suppress(OSError, subprocess.CalledProcessError):
            # pyenv's stand-in on PATH runs only the release that is selected.
            command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
            environment = os.environ | {"PYENV_VERSION": version}
            return subprocess.check_output(command, env=environment, text=True, stderr=subprocess.DEVNULL).strip()
        if not shutil.which("micromamba"):
            return version
        if not (prefix := self._folder / f"python-{version}").exists():
            options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge"]
            subprocess.run(["micromamba", "create", *options, f"python={version}"], check=True)
        return str(prefix / "bin" / "python")

    def _install_uv(self) -> str:
        venv = self._folder / "uv"
        subprocess.run([sys.executable, "-m", "venv", str(venv)], check=True)
        pins = str(REPOSITORY / "requirements.txt")
        subprocess.run([str(venv / "bin" / "pip"), "install", "--quiet", "--constraint", pins, "uv"], check=True)
        return str(venv / "bin" / "uv")

    def _run_uv(self, *arguments: str, stdin: str = "") -> str:
        # A cache would keep 6 GB for each release, so there is one only for those who name it.
        cache = [] if "UV_CACHE_DIR" in os.environ else ["--no-cache"]
        environment = {"UV_HTTP_TIMEOUT": "300"} | dict(os.environ)
        command = [self._uv, "--quiet", *cache, *arguments]
        return subprocess.check_output(command, input=stdin, env=environment, text=True)
