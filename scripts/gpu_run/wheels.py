"""The packages that waypost needs besides torch, for a machine with no network."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from scripts.gpu_run.parts import REPOSITORY

# No check uses parity.
_LEFT_OUT = "torch", "pyeclib"
_GLIBC = "2014", "_2_17", "_2_24", "_2_26", "_2_27", "_2_28"


def download(folder: Path, python: str, arch: str) -> None:
    if any(folder.glob("*.whl")):
        sys.exit(f"test-gpu: {folder} already has wheels, whose versions might mix with the new; name another folder")
    needs = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python}", *(f"--platform=manylinux{glibc}_{arch}" for glibc in _GLIBC)]
    if subprocess.call([*command, *(need for need in needs if re.split(r"[^\w.-]", need)[0] not in _LEFT_OUT)]):
        sys.exit("test-gpu: pip could not download the wheels")
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, for Python {python} on {arch}")


def unpack(folder: Path, target: Path) -> Path:
    """A wheel of a library needs only unzipping, so the machine need not have pip."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        sys.exit(f"test-gpu: {folder} has no wheels; make them with `scripts/test-gpu --download DIR`")
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
        except zipfile.BadZipFile as error:
            sys.exit(f"test-gpu: {wheel} is damaged ({error}); copy it again")
    return target
