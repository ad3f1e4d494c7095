"""`ls` shows the levels that hold each step, and `gc` removes what nobody will come back for."""

import shutil
import subprocess
import sys

import pytest

import waypost
from tests.checkpoint.faults import LocalRoot, state_at, steps_in
from tests.checkpoint.levels.test_finishing import stage_and_die
from tests.checkpoint.node_stores import advance, advance_and_die, folders_of, restart, run_until_killed
from tests.cli.calling import invoke, report, rows
from tests.cli.test_commands import REPOSITORY


@pytest.fixture
def root(tmp_path):
    return LocalRoot(tmp_path)


def test_ls_shows_the_levels_of_each_step(root, tmp_path):
    run_until_killed(2, advance_and_die, root.url, [1, 2, 3], [2], local_dir=tmp_path / "disk")
    found = report("ls", root.url, "--local-dir", tmp_path / "disk")
    assert [(c["step"], c["levels"]) for c in found["checkpoints"]] == [(2, {"memory": 2, "disk": 2, "root": 2})]
    assert [(c["step"], c["levels"]) for c in found["snapshots"]] == [(3, {"memory": 2})]
    assert rows(invoke("ls", root.url))[-1] == "3 1 3 2 memory snapshot"


def test_gc_removes_dead_snapshots_without_importing_torch(root):
    run_until_killed(0, advance_and_die, root.url, [1, 2])
    assert len(report("gc", root.url, "--dry-run")["removed"]) == len(folders_of(root.url)) == 2
    command = [sys.executable, "-X", "importtime", "-m", "waypost.cli", "gc", root.url]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "removed step 2, rank 0" in done.stdout
    assert folders_of(root.url) == []


def test_gc_leaves_a_running_job_alone_even_by_force(root):
    with waypost.Checkpointer(root.url, state_at(0)) as job:
        advance(job, [1])
        found = report("gc", root.url, "--force")
        assert (found["removed"], [kept["why"] for kept in found["kept"]]) == ([], ["its job is running"])
        assert job.restore().step == 1


@pytest.mark.parametrize("then", ["restart", "force", "delete the root"])
def test_gc_keeps_a_save_that_the_root_is_owed(root, then):
    run_until_killed(0, stage_and_die, root, snapshots=[3])
    assert [kept["step"] for kept in report("gc", root.url)["kept"]] == [2]
    if then == "restart":
        assert (restart(0, root.url).step, steps_in(root)) == (2, [1, 2])
        invoke("gc", root.url)
    elif then == "force":
        invoke("gc", root.url, "--force")
    else:
        shutil.rmtree(root.url)
        invoke("gc", root.url)
    assert folders_of(root.url) == []
