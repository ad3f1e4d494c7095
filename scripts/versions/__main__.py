"""Installs each environment while the one before it is tested, and ends with the table."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from scripts.versions.environments import ADAPTERS, REPOSITORY, Installer
from scripts.versions.subset import AREAS, area_of

HEADER = ["torch", "Python", "transformers", "Accelerate", "Lightning", "Ray", *AREAS, "Minutes"]
_DESCRIBE = f"""
import importlib.metadata as metadata, platform
print(metadata.version("torch"), platform.python_version(), *map(metadata.version, {ADAPTERS}))
"""


def run_subset(venv: Path) -> tuple[list[str], bool]:
    """A cell for each area, and whether all went well."""
    environment = os.environ | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    # uv compiles nothing, so each process would otherwise compile all that it imports of torch.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # The adapters' ranks come from a fork server that has imported the frameworks, so they get a pytest of their own.
    others = [test for area, tests in AREAS.items() if area != "Adapters" for test in tests]
    batches = [["-n3", "--dist=loadfile", "--no-loadscope-reorder", *others], AREAS["Adapters"]]

    def run(number: int) -> bool:
        options = ["-q", "--tb=short", "--disable-warnings", "--durations=5", "-p", "no:cacheprovider"]
        files = [f"--junitxml={venv}/{number}.xml"]
        command = [str(venv / "bin" / "python"), "-m", "pytest", *options, *files, *batches[number]]
        done = subprocess.run(command, cwd=REPOSITORY, env=environment, stdout=subprocess.PIPE, text=True)
        print(done.stdout, file=sys.stderr)
        return done.returncode == 0

    with ThreadPoolExecutor() as pool:
        ended_well = all(list(pool.map(run, range(len(batches)))))
    counts: dict[str | None, Counter[str]] = {area: Counter() for area in (*AREAS, None)}
    for report in venv.glob("*.xml"):
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            outcome = "FAILED" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
            counts[area_of(case.get("classname") or case.get("name", ""))][outcome] += 1
    cells = [", ".join(f"{count} {outcome}" for outcome, count in sorted(counts[area].items())) for area in AREAS]
    return [cell or "NOT RUN" for cell in cells], ended_well and all(counts[area]["passed"] for area in AREAS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test-versions")
    parser.add_argument("torch", nargs="*", help="oldest, newest, a series such as 2.11, or a release; by default all")
    wanted, rows, is_good = parser.parse_args().torch, [], True
    with tempfile.TemporaryDirectory(prefix="waypost-versions-") as folder, ThreadPoolExecutor(1) as background:
        installer = Installer(Path(folder))
        plans = installer.plans(wanted)
        coming = background.submit(installer.install, plans[0])
        for plan, following in zip(plans, [*plans[1:], None], strict=True):
            print(f"torch {plan.torch} on Python {plan.python}", file=sys.stderr)
            began, installing = time.monotonic(), coming
            if following:
                coming = background.submit(installer.install, following)
            try:
                venv = installing.result()
            except subprocess.CalledProcessError:
                rows.append([plan.torch, plan.python, *["-"] * len(ADAPTERS), *["NOT INSTALLED"] * len(AREAS), "-"])
                is_good = False
                continue
            releases = subprocess.check_output([venv / "bin" / "python", "-c", _DESCRIBE], text=True).split()
            cells, passed = run_subset(venv)
            shutil.rmtree(venv)
            rows.append([*releases, *cells, f"{(time.monotonic() - began) / 60:.1f}"])
            is_good &= passed
    for row in (HEADER, ["---"] * len(HEADER), *rows):
        print(f"| {' | '.join(row)} |")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
