"""The part that describes this machine, or says why nothing can run on it."""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from scripts.benchmarks.measure import CORES
from scripts.gpu_run.parts import REPOSITORY, record


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL).partition("\n")[0]
    return "unknown"


def _free_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields.get("MemAvailable", fields["MemFree"]).split()[0]) * 1024
    with suppress(OSError, ValueError):  # a container's limit, which is "max" if it has none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _refusal(kind: str) -> str | None:
    if missing := [name for name in ("torch", "pytest") if find_spec(name) is None]:
        return f"{sys.executable} lacks {' and '.join(missing)}; set PYTHON to an interpreter that has torch and pytest"
    if kind == "cuda" and not (torch := import_module("torch")).cuda.is_available():
        return f"torch {torch.__version__} finds no GPU; --device cpu or --device simulated rehearses without one"
    try:
        for name in ("tests.gpu.preload", "waypost.elastic.driver.driver"):
            import_module(name)
    except ImportError as error:
        return (
            f"waypost cannot be imported ({error}); install it, or pass --wheels a folder that "
            f"`scripts/test-gpu --download DIR --python {sys.version_info.major}.{sys.version_info.minor}` has made"
        )
    return None


def main(kind: str) -> None:
    if refusal := _refusal(kind):
        record(refusal=refusal)
        return
    import torch

    import waypost
    from scripts.benchmarks import gpu

    memory, shared = _free_memory(), shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    gpus, on_device = "none used", 0
    if kind == "cuda":
        on_device, total = torch.cuda.mem_get_info()
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, driver {driver}"
        gpus += f", {on_device / 1e9:.0f} of {total / 1e9:.0f} GB free"
        versions += f", CUDA {torch.version.cuda}"
        if torch.distributed.is_nccl_available():
            versions += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    blocks, notes = gpu.size_for(kind, on_device, shared, memory)
    commit = _output("git", "-C", str(REPOSITORY), "describe", "--always", "--dirty")
    facts = {
        "GPUs": gpus,
        "Machine": f"{platform.machine()}, Linux {platform.release()}, {CORES} cores, "
        f"{memory / 1e9:.0f} GB of memory and {shared / 1e9:.1f} GB of /dev/shm free",
        "Versions": f"waypost {waypost.__version__} (commit {commit}), {versions}",
    }
    record(kind=kind, facts=facts, blocks=blocks, notes=notes, is_full_size=kind == "cuda" and blocks == gpu.BLOCKS)


if __name__ == "__main__":
    main(sys.argv[1])
