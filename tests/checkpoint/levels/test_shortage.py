"""Too little shared memory or headroom is announced with the bytes needed, and never ends in SIGBUS."""

import json
import logging
import re
import resource
import tempfile

import pytest
import torch

import waypost
from tests.checkpoint.faults import run_script, state_at
from tests.ranks import run_ranks
from waypost.runtime import memory

MIB = 1 << 20

# Only a process with one thread can enter a user namespace, so this comes before torch.
MOUNTING = """
import ctypes, os, sys
libc, uid, gid = ctypes.CDLL(None), os.getuid(), os.getgid()
if libc.unshare(0x10020000):  # CLONE_NEWUSER | CLONE_NEWNS
    sys.exit(77)
try:
    for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
except OSError:
    sys.exit(77)
for name, size in ("shm", 1), ("shm-for-one", 6), ("temp-full", 1):
    if libc.mount(b"tmpfs", f"{sys.argv[1]}/{name}".encode(), b"tmpfs", 0, f"size={size}m".encode()):
        sys.exit(77)
import json
from tests.checkpoint.levels.test_shortage import snapshot_four_mib as run
print(json.dumps([run(0, sys.argv[1], *case.split()) for case in sys.argv[2:]]))
"""


def snapshot_four_mib(rank, base, shm, temp, file_limit=None):
    warnings, tempfile.tempdir = [], f"{base}/{temp}"
    logging.getLogger("waypost").filters = [lambda record: warnings.append(record.getMessage())]
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    state = {"weight": torch.zeros(MIB)}
    with waypost.Checkpointer(f"memory://{shm}/{temp}", state, staging_dir=f"{base}/{shm}") as checkpointer:
        levels = []
        for step in range(1, 5):
            state["weight"].fill_(step)
            levels.append("+".join((checkpointer.save if step == 4 else checkpointer.snapshot)(step).wait().levels))
        state["weight"].zero_()
        assert checkpointer.restore().step == state["weight"].mean() == 4
    return levels, "\n".join(warnings)


def test_small_shared_memory_falls_back_to_files_or_to_saves_alone(tmp_path):
    for name in ("shm", "shm-for-one", "temp", "temp-full"):
        (tmp_path / name).mkdir()
    result = run_script(MOUNTING, str(tmp_path), "shm temp", "shm-for-one temp-full", "shm temp-full")
    if result.returncode == 77:  # mounting is not permitted here
        (nowhere,) = run_ranks(0, snapshot_four_mib, tmp_path, "shm", "temp-full", MIB)
    else:
        assert result.returncode == 0, result.stderr
        to_files, only_one, nowhere = json.loads(result.stdout)
        assert to_files[0] == ["disk", "disk", "disk", "disk+root"]
        assert f"falls back to files in {tmp_path}/temp" in to_files[1]
        assert only_one[0] == ["memory", "", "", "root"]
        assert "snapshots are skipped" in only_one[1]
    assert nowhere[0] == ["", "", "", "root"]
    assert "snapshots are skipped" in nowhere[1]
    assert int(re.search(r"needs at least (\d+) bytes", nowhere[1])[1]) >= 4 * MIB


@pytest.fixture(params=["v1", "v2"])
def full_cgroup(request, tmp_path, monkeypatch):
    """The limit is on the parent of this process's group, and leaves 1,000 bytes."""
    files = {}
    if request.param == "v2":
        files |= {"proc/self/cgroup": "0::/pod/job", "cgroup/pod/job/memory.max": "max"}
        files |= {"cgroup/pod/memory.max": "9000000", "cgroup/pod/memory.current": "8999500"}
        files |= {"cgroup/pod/memory.stat": "active_file 200\ninactive_file 300"}
    else:
        files |= {"proc/self/cgroup": "5:cpu:/\n4:memory:/pod/job"}
        files |= {"cgroup/memory/pod/memory.limit_in_bytes": "9000000"}
        files |= {"cgroup/memory/pod/memory.usage_in_bytes": "8999500"}
        files |= {"cgroup/memory/pod/memory.stat": "total_active_file 200\ntotal_inactive_file 300"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")


def test_without_headroom_staging_moves_to_files(run_root, full_cgroup, caplog):
    with waypost.Checkpointer(run_root.url, state_at(1)) as checkpointer:
        assert checkpointer.snapshot(1).wait().levels == ("disk",)
        assert checkpointer.save(1).wait().levels == ("disk", "root")
    assert re.search(r"needs at least \d+ bytes.*only 1000 bytes are left of the cgroup's limit.*files in", caplog.text)


def test_with_room_nowhere_a_save_fails_with_the_bytes_needed(run_root, full_cgroup):
    with pytest.raises(waypost.StateError, match=r"needs \d+ bytes.*only 1000 bytes are left"):
        waypost.save(run_root.url, state_at(1), 1, memory=False)
