import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import waypost

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def roots(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # a gigabyte per checkpoint, and pytest keeps its folders


def finetune(world_size, root, *options):
    """The losses that one run prints, by step."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [REPOSITORY / "examples/finetune_distilgpt2.py", root, *options]
    command += ["--steps=4", "--global-batch=3", "--length=16", "--dropout=0"]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            printed, _ = torchrun.communicate()
        finally:
            torchrun.terminate()  # unlike SIGKILL, this lets it end its ranks
    assert torchrun.returncode == 0, printed
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss (\S+)$", printed, re.MULTILINE)}


@pytest.mark.timeout(900)  # the first run downloads the model
def test_a_run_stopped_on_two_ranks_continues_on_one(roots):
    control = finetune(1, roots / "control")
    before = finetune(2, roots / "run", "--stop-at=2")
    after = finetune(1, roots / "run")

    assert (list(before), list(after)) == ([1, 2], [3, 4])
    assert before | after == pytest.approx(control, abs=1e-4)
    with waypost.open(roots / "run") as checkpoint:
        assert checkpoint.step == 4
