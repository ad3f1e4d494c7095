import os
import subprocess
import sys
from pathlib import Path

# The first start snapshots and fails. At the second, rank 0's node has been replaced.
SCRIPT = """
import os, sys
import torch, torch.distributed as dist
import waypost

folder, start = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
os.environ["WAYPOST_NODE"] = "spare" if (rank, start) == (0, "second") else f"node-{rank}"
state = {"weight": waypost.sharded(torch.zeros(1000), (2000,), offset=(1000 * rank,))}
ckpt = waypost.Checkpointer(f"{folder}/run", state, staging_dir=f"{folder}/memory")
report = ckpt.restore()
if start == "first":
    state["weight"].fill_(rank + 1)
    ckpt.snapshot(7).wait()
    dist.barrier()
    os._exit(1)
with open(f"{folder}/rank-{rank}", "w") as file:
    print(report.step, report.level, state["weight"].unique().tolist(), file=file)
ckpt.close()
dist.destroy_process_group()
"""


def torchrun(folder, start):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [folder / "train.py", folder, start]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            _, errors = launcher.communicate()
        finally:
            launcher.terminate()  # unlike SIGKILL, this lets it end its ranks
    return launcher.returncode, errors


def test_a_node_is_replaced_under_torchrun_with_no_service(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    _, first = torchrun(tmp_path, "first")
    status, second = torchrun(tmp_path, "second")
    assert status == 0, second
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["7 peer [1.0]\n", "7 memory [2.0]\n"], first
