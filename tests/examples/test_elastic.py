"""The elastic examples through a kill, on forked workers, and the command that the KubeRay manifest runs."""

import os
import runpy
import shlex
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typer.testing import CliRunner

import waypost
from tests.elastic.forked import ForkedCluster
from waypost import elastic
from waypost.cli.commands import app
from waypost.elastic.driver import driver

EXAMPLES = Path(__file__).parents[2] / "examples"
KILL_AT = 20


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """Runs an example's `main` on two workers, of which the first gets SIGKILL. Gives the events of a kind."""
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))
    ForkedCluster(monkeypatch)
    results = []

    def doomed(train, job):
        steps = count()
        if job.worker == 0:
            register_optimizer_step_pre_hook(
                lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == KILL_AT else None
            )
        return train(job)

    def run_doomed(train, **options):
        results.append(driver.run(partial(doomed, train), **options))
        return results[0]

    def events(kind):
        return [event for event in results[0].events if event["event"] == kind]

    def run(example, steps):
        monkeypatch.setattr(elastic, "run", run_doomed)
        monkeypatch.setattr(sys, "argv", [example, str(tmp_path / "run"), f"--steps={steps}", "--workers", "2", "2"])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        assert [event["worker"] for event in events("worker lost")] == [0]
        return events

    return run


def test_the_loop_loses_no_step_and_learns(killed, tmp_path, capsys):
    events = killed("elastic_loop.py", steps=120)
    assert [event["step"] for event in events("step")] == list(range(120))
    assert events("healed")[-1]["worker"] == 2
    accuracies = [event["fields"]["accuracy"] for event in events("user")]
    saved = waypost.load(tmp_path / "run")
    assert saved["best"] == max(accuracies) > 0.9
    assert saved["scheduler"]["last_epoch"] == 120
    assert f"best accuracy {max(accuracies):.1%}" in capsys.readouterr().out


def test_fsdp_restores_from_memory_and_trains_what_one_process_does(killed, tmp_path):
    restored = killed("elastic_fsdp.py", steps=30)("restored")[-1]
    assert 0 < restored["step"] <= KILL_AT
    assert restored["level"] == "memory"

    torch.manual_seed(0)
    loader = waypost.DataLoader(torch.randn(4096, 16), global_batch=64)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    for _, batch in zip(range(30), loader.endless(), strict=False):
        (model(batch) - batch.sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(waypost.load(tmp_path / "run")["model"], dict(model.state_dict()))


def test_the_rayjob_runs_the_loop_on_as_many_workers_as_it_has_pods(tmp_path, monkeypatch):
    manifest = YAML(typ="safe").load(EXAMPLES / "rayjob.yaml")
    assert (manifest["apiVersion"], manifest["kind"]) == ("ray.io/v1", "RayJob")
    calls = []

    def run(train, **options):
        calls.append((train, options))
        return elastic.Result(None, [], 0, tmp_path)

    monkeypatch.setattr(driver, "run", run)
    program, *arguments = shlex.split(manifest["spec"]["entrypoint"])
    result = CliRunner().invoke(app, [argument.replace("/app", str(EXAMPLES)) for argument in arguments])
    assert (program, result.exit_code) == ("waypost", 0), result.output
    [(train, options)] = calls
    [group] = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (train.module, train.function) == ("elastic_loop", "train")
    assert options["workers"] == f"{group['minReplicas']}:{group['maxReplicas']}"
    assert options["checkpoint"].startswith("s3://")
    head, worker = manifest["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"], group["template"]["spec"]
    assert options["gpus"] == int(worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    # The driver lists the root, and the workers write to it.
    assert head["serviceAccountName"] == worker["serviceAccountName"]
    variables = {variable["name"]: variable["value"] for variable in head["containers"][0]["env"]}
    assert int(variables["RAY_JOB_STOP_WAIT_TIME_S"]) >= 60
