"""`run`, `status`, `scale` and `drain`, with workers that are forked in place of Ray's actors."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.cli.calling import failure, invoke, report, rows
from tests.elastic import conftest
from tests.elastic.jobs import PATIENCE
from tests.elastic.open_ended import until_exists
from tests.elastic.training import assert_identical, trainer
from waypost import elastic
from waypost.elastic.driver import driver

forked, start, waypost_home = conftest.forked, conftest.start, conftest.waypost_home

_PROJECT = {
    "job.py": """
        import argparse, sys
        import sibling
        from parts.deep import late
        from tests.elastic.training import trainer

        parser = argparse.ArgumentParser()
        parser.add_argument("--steps", type=int, default=2)
        steps = parser.parse_known_args()[0].steps

        def train(job):
            weights = trainer(steps)(job)
            return {"argv": sys.argv[1:], "found": [sibling.NAME, late.name()], "bias": weights["4.bias"][0]}

        def broken(job):
            return sibling.divide(1, 0)

        def hidden(job):
            __import__("unnamed")

        if __name__ == "__main__":
            raise SystemExit("it was run as a script")
    """,
    "sibling.py": "NAME = 'sibling'\ndef divide(a, b):\n    return a / b  # [bold]\x1b[2J",
    "parts/deep/__init__.py": "",
    "parts/deep/late.py": "def name():\n    from . import inner\n    return inner.NAME",
    "parts/deep/inner.py": "NAME = 'inner'",
    "unnamed.py": "",
    "dynamic.py": "import unnamed_elsewhere\ntrain = None",
    "early.py": "import os\nSIZE = int(os.getenv('WORLD_SIZE', 1))\ndef train(job):\n    return os.environ['RANK']",
    "invalid.py": "def train(:",
}


@pytest.fixture
def project(tmp_path, forked, monkeypatch):
    """Its files are gone by the time a worker starts, as on a node that never had them."""
    folder, launch = tmp_path / "my project", forked.launch
    for name, text in _PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))

    def launch_elsewhere(*arguments):
        for path in [*folder.glob("*.py"), *folder.glob("parts")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        launch(*arguments)

    monkeypatch.setattr(forked, "launch", launch_elsewhere)
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("target", ["job.py:train", "job:train"])
def test_a_program_and_its_modules_reach_the_workers(project, target):
    arguments = ["--steps", "3", "--json", "[red]é $HOME", ""]
    result = invoke("run", target, "--workers", "2", "--deterministic", "--json", "--name", "a", "--", *arguments)
    found, expected = json.loads(result.stdout), elastic.run(trainer(3), deterministic=True).value["4.bias"][0]
    assert found["value"] == {"argv": arguments, "found": ["sibling", "inner"], "bias": float(expected)}
    assert (found["job"], found["step"]) == ("a", 3) and Path(found["event_log"]).exists()
    lines = result.stderr.splitlines()
    assert lines[:2] == ["waypost: job a is starting 2 worker(s)", "waypost: training on 2 worker(s) from step 0"]
    assert lines[2].startswith("waypost: step 0 loss=")


def test_a_quiet_run_says_only_how_it_ended(project):
    result = invoke("run", project / "job.py:train", "--quiet", "--name", "a")
    assert result.stderr == "" and result.stdout.startswith("job a finished at step 2; its event log is ")
    assert '\nit returned {"argv": [], ' in result.stdout


def test_in_restart_mode_a_world_size_that_is_read_on_import_is_refused(project):
    result = invoke("run", "early.py:train", "--mode", "restart", "--workers", "2", status=1)
    assert f"{project}/early.py:2 reads WORLD_SIZE on import, before there is one" in result.stderr


def test_a_failure_shows_its_first_traceback_once(project):
    result = invoke("run", "job.py:broken", status=1)
    assert result.stderr.count("Traceback") == 1 and "\x1b" not in result.stderr
    assert f'File "{project}/sibling.py", line 3, in divide\n    return a / b  # [bold]\\x1b[2J' in result.stderr
    assert result.stderr.splitlines()[-1].startswith("waypost: worker 0 ")
    assert "ZeroDivisionError: division by zero; it happened 3 times" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dynamic.py:train"], "No module named 'unnamed_elsewhere'; install it on every node"),
        (["job.py:hidden"], "No module named 'unnamed'; install it on every node"),
        (["job.py:steps"], "job.py has no function steps"),
        (["job.py:train", "--", "--steps", "many"], "job.py exited with 2 when imported; check its arguments"),
    ],
)
def test_a_program_that_cannot_start_fails_at_once(project, arguments, message):
    lines = invoke("run", *arguments, status=1).stderr.splitlines()
    assert message in lines[-1] and not any("worker 1" in line for line in lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "job.py"], "FILE.py:FUNCTION"),
        (["run", "job.py:"], "FILE.py:FUNCTION"),
        (["run", "jab.py:train"], "jab.py: No such file"),
        (["run", "parts/:train"], "Is a directory"),
        (["run", "no_such_module:train"], "there is no module"),
        (["run", "..:train"], "there is no module"),
        (["run", "job.py:trian"], "did you mean 'train'?"),
        (["run", "job:trian"], "did you mean 'train'?"),
        (["run", "invalid.py:train"], "is not valid Python"),
        (["run", "job.py:train", "--workers", "8:2"], "with the least first"),
        (["run", "job.py:train", "--sizes", "2,x"], "--sizes takes"),
        (["run", "job.py:train", "--resource", "disk"], "NAME=VALUE"),
        (["run", "job.py:train", "--resource", "disk=much"], "amount of disk"),
        (["run", "job.py:train", "--name", "../up"], "a job's name"),
        (["run", "job.py:train", "--checkpoint-option", "kepe=2"], "did you mean 'keep'?"),
        (["run", "job.py:train", "--env", "HUNTER2"], "--env number 1 is neither"),
        (["run", "job.py:train", "--env", "A B=1"], "letters, digits"),
        (["run", "job.py:train", "--working-dir", "nowhere"], "does not exist"),
        (["run", "job.py:train", "--working-dir", ".", "--checkpoint", "."], "cannot be the working directory"),
        (["run", "job.py:train", "--checkpoint", "runtime_resources/working_dir_files/_ray_pkg_0/run"], "Ray's copy"),
        (["run", "job.py:train", "--resume-step", "5"], "needs checkpoint="),
        (["run", "job.py:train", "--checkpoint", "root", "--resume-step", "last"], "must be a step"),
        (["status", "--address", "ray://127.0.0.1:1"], "its dashboard's URL"),
        (["scale", "two"], "workers must be a number"),
        (["scale", "0"], "from 1 to"),
        (["status", "--timeout", "0"], "positive"),
    ],
)
def test_wrong_usage(project, arguments, message):
    assert message in failure(*arguments, status=2)


def test_each_flag_reaches_run(project, monkeypatch):
    given = {}
    monkeypatch.setattr(driver, "run", lambda _, **options: given.update(options) or driver.Result(0, [], 0, Path()))
    numbers = ["spares", "save_every", "seed", "cpus", "gpus", "compare_every", "max_failures"]
    numbers += ["max_rollback", "snapshot_every", "replica_size"]
    numbers += [f"{kind}_timeout" for kind in ("heartbeat", "hang", "idle", "wait", "unblock")]
    expected = {name: number for number, name in enumerate(numbers, 11)}
    expected |= {name: name for name in ("workers", "mode", "checkpoint", "placement", "address", "name", "events")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in expected.items()]
    flags += ["--sizes=2,4", "--checkpoint-option=keep=5", "--resource=disk=0.5", "--deterministic", "--no-balance"]
    flags += ["--resume-step=7", "--working-dir=.", "--env=A=b=c", "--env=PATH"]
    invoke("run", "job.py:train", *flags, "--recovery=stale, checkfree+")
    expected |= {"resume_step": "7", "working_dir": ".", "env": {"A": "b=c", "PATH": os.environ["PATH"]}}
    expected |= {"recovery": ["stale", "checkfree+"]}
    expected |= {"sizes": [2, 4], "checkpoint_options": {"keep": 5}, "resources": {"disk": 0.5}}
    assert given == expected | {"deterministic": True, "balance": False}


@pytest.mark.parametrize("arguments", [["status"], ["scale", "2"], ["drain", "node"], ["status", "--job", "a"]])
def test_with_no_job(arguments):
    assert "is running; run this as the same user" in failure(*arguments)


def test_a_running_job_is_shown_scaled_and_drained(forked, start, tmp_path):
    forked.nodes = {"node-a": 2, "node-b": 2}
    job = start(until_exists(tmp_path / "enough"), workers=2, deterministic=True)
    job.wait_for("step", 3)
    shown = report("status")
    assert (shown["job"], shown["state"], shown["world_size"]) == (job.name, "training", 2)
    assert 3 <= shown["step"] <= len(job.events("step")) and 0 < shown["goodput"] <= 1
    assert [worker["pid"] for worker in shown["workers"]] == [job.pid_of(0), job.pid_of(1)]
    assert {"workers 2 training, 2 wanted", "if a node died no step lost", "saved nothing"} <= {*rows(invoke("status"))}

    assert "lower it too, as in 1:1" in failure("scale", 1, status=2)
    assert rows(invoke("scale", 3)) == [f"job {job.name} now wants 2 to 3 worker(s)"]
    job.wait_for("step", workers=3)
    assert "none of the job's nodes; their ids are node-a, node-b" in failure("drain", "node-c\x1b", status=2)
    assert "several of the job's nodes" in failure("drain", "127.0.0.1", status=2)
    assert rows(invoke("drain", "node-b")) == [f"job {job.name} is draining node node-b: worker(s) 1 will leave"]
    job.wait_for("worker retired", worker=1)
    assert report("scale", "1:1", "--job", job.name) == {"job": job.name, "min_workers": 1, "max_workers": 1}
    job.wait_for("step", workers=1)
    shown = report("status")
    assert shown["steps_lost_if_node_dies"] == {"node-a": shown["step"]}
    assert any(row.endswith("step(s) lost with node-a") for row in rows(invoke("status")))

    watching = "from waypost.cli import main\ntry:\n main()\nfinally:\n import sys\n"
    watching += " print(sorted({'torch', 'ray'} & {*sys.modules}))"
    command = [sys.executable, "-c", watching, "status", "--watch", "--json"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert [json.loads(watcher.stdout.readline())["job"] for _ in range(2)] == [job.name] * 2
        finally:
            (tmp_path / "enough").touch()
        assert watcher.wait(PATIENCE) == 0 and watcher.stdout.read().endswith("[]\n")
    result = job.result()
    assert not job.events("aborted")
    assert_identical(result.value, elastic.run(trainer(result.step), deterministic=True).value)


def test_one_of_several_jobs_must_be_chosen(forked, start):
    forked.nodes = {}
    with pytest.MonkeyPatch.context() as patch:
        jobs = [start(lambda job: None)]
        jobs[0].wait_for("started")
        (other := type(forked)(patch)).nodes = {}
        jobs.append(start(lambda job: None))
        jobs[1].wait_for("started")
    assert "choose one with --job" in failure("status", status=2)
    assert f"did you mean '{jobs[0].name}'?" in failure("status", "--job", jobs[0].name + "x")
    assert "0 pending" in rows(invoke("status", "--job", jobs[1].name))
    for cluster, job in zip((forked, other), jobs, strict=True):
        cluster.add_node("node", 1)
        job.result()
