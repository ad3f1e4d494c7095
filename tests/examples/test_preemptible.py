"""The preemptible example, under a real torchrun and under the Slurm script with stand-ins for Slurm's programs."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.checkpoint.faults import LocalRoot, steps_in
from tests.services.ports import reserved_ports

REPOSITORY = Path(__file__).parents[2]
EXAMPLE, SCRIPT = REPOSITORY / "examples/preemptible.py", REPOSITORY / "examples/slurm_requeue.sh"

ON_A_STALLED_ROOT = f"""
import runpy, sys
from pathlib import Path
from tests.checkpoint.faults import LocalRoot
with LocalRoot(Path(sys.argv[1]).parent).stalled("write", "checkpoints/") as gate:
    gate.open = lambda: None
    runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""

# Like the real one, it forwards SIGUSR1 and gives the highest status of its tasks.
SRUN = f"""#!{sys.executable}
import os, signal, subprocess, sys
tasks = []
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
signal.signal(signal.SIGTERM, lambda *_: None)
for rank in range(int(os.environ["SLURM_NTASKS"])):
    place = dict(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
    tasks.append(subprocess.Popen(sys.argv[1:], env=os.environ | place))
sys.exit(max(128 - code if code < 0 else code for code in [task.wait() for task in tasks]))
"""


@contextlib.contextmanager
def running(command, **environment):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"} | environment
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # unlike SIGKILL, this lets torchrun end its ranks


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return
    pytest.fail("".join(lines))


def torchrun(world_size, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return running([*command, *arguments], TORCH_ELASTIC_SHUTDOWN_TIMEOUT="100")


def test_memory_keeps_what_the_root_is_too_slow_for_and_the_next_start_finishes_it(tmp_path):
    root = LocalRoot(tmp_path)
    (tmp_path / "stalled.py").write_text(ON_A_STALLED_ROOT)
    arguments = [root.url, f"--staging-dir={tmp_path}", "--steps=1000000", "--save-every=1000000"]
    with torchrun(2, tmp_path / "stalled.py", *arguments, "--grace=6") as launcher:
        read_until(launcher, "no checkpoint found")
        launcher.terminate()
        printed = launcher.stdout.read()
        assert launcher.wait() == 1
    # Once in the log, and once as `ckpt.preemption`.
    steps = re.findall(r"SIGTERM: step (\d+) is kept in memory; the next start", printed)
    assert len(steps) == 2, printed
    assert f"step {steps[0]} has reached memory" in printed
    assert steps_in(root) == []

    step = int(steps[0])
    with torchrun(1, EXAMPLE, *arguments, f"--steps={step + 1}") as launcher:
        printed = launcher.stdout.read()
        assert launcher.wait() == 0, printed
    assert f"restored step {step} from memory" in printed
    assert steps_in(root) == [step, step + 1]


@pytest.fixture
def sbatch(tmp_path):
    """Starts the script. What it asks of scontrol is added to its output."""
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "asked scontrol to $*"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o700)
    with reserved_ports(1) as (port,):
        job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURMD_NODENAME": "127.0.0.1", "MASTER_PORT": str(port)}
        yield lambda *command: running([SCRIPT, *command], PATH=f"{tmp_path}:{os.environ['PATH']}", **job)


def test_a_warned_job_saves_and_requeues_itself(sbatch, tmp_path):
    root = LocalRoot(tmp_path)
    options = [f"--staging-dir={tmp_path}", "--steps=1000000", "--save-every=1000000", "--grace=100"]
    with sbatch(sys.executable, EXAMPLE, root.url, *options) as job:
        read_until(job, "no checkpoint found")
        job.send_signal(signal.SIGUSR1)
        printed = job.stdout.read()
        assert job.wait() == 75, printed
    [step] = steps_in(root)
    assert f"SIGUSR1: step {step} is kept in memory, root" in printed
    assert printed.endswith("asked scontrol to requeue 7\n")


def test_the_ranks_get_the_cores_that_the_job_has(sbatch, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    with sbatch("printenv", "SRUN_CPUS_PER_TASK") as job:
        assert (job.stdout.read().split(), job.wait()) == (["8", "8"], 0)


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True)])
def test_an_unwarned_job_is_requeued_only_if_it_asks(sbatch, status, requeued):
    with sbatch("sh", "-c", f"exit {status}") as job:
        assert ("asked scontrol" in job.stdout.read(), job.wait()) == (requeued, status)


@pytest.mark.parametrize(("number", "status", "requeued"), [(signal.SIGUSR1, 138, True), (signal.SIGTERM, 75, False)])
def test_a_job_warned_during_start_up_is_requeued_and_a_cancelled_one_is_not(sbatch, number, status, requeued):
    with sbatch("sh", "-c", "trap 'exit 75' TERM; echo ready; while :; do sleep 0.05; done") as job:
        for _ in range(2):
            read_until(job, "ready")
        os.killpg(job.pid, number)
        assert ("asked scontrol" in job.stdout.read(), job.wait()) == (requeued, status)


def test_the_status_is_kept_when_srun_ends_just_as_the_signal_comes(sbatch, tmp_path):
    # With no ranks to wait for, this srun is often gone before the script has seen the same signal.
    (tmp_path / "srun").write_text("#!/bin/sh\necho ready\nexec sleep 100\n")
    statuses = set()
    for _ in range(100):
        with sbatch() as job:
            read_until(job, "ready")
            time.sleep(0.01)  # for the script to start waiting
            os.killpg(job.pid, signal.SIGUSR1)
            statuses.add(job.wait())
    assert statuses == {128 + signal.SIGUSR1}
