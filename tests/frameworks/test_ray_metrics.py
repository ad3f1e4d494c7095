"""A real job's figures, read from a real Ray's Prometheus endpoint.

It is here because the agent needs ray[default], with which every other test's Ray would take seconds longer to start.
"""

import math
import os
import secrets
import signal
import time
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.cli.calling import report
from tests.elastic.jobs import PATIENCE, RunningJob
from tests.elastic.training import trainer, wait_until

ODD = 'a "b"\n$中'
TOKEN = secrets.token_hex(32)


def scraped(url, job):
    time.sleep(0.2)
    request = Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
        families = list(text_string_to_metric_families(answer.read().decode()))
    found = {}
    for name, labels, value, *_ in (sample for family in families for sample in family.samples):
        if name.startswith("ray_waypost_") and labels["job_name"] == job:
            parts = [labels[key] for key in ("use", "event", "level", "source", "metric") if key in labels]
            found[name.removeprefix("ray_waypost_"), *parts] = value
    return found


def test_the_endpoint_has_the_figures_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("RAY_metrics_report_interval_ms", "1000")

    def disturb(job, step, moment):
        if moment == "forward":
            step.record(**{ODD: 7.0, "diverged": math.nan})
            if step.number == 1:
                step.record(loss=math.nan)
            if (job.worker, step.number) == (0, 3):
                wait_until(lambda: '"saved"' in next(tmp_path.glob("*.jsonl")).read_text())
                os.kill(os.getpid(), signal.SIGKILL)
            if step.number == 5:
                wait_until((tmp_path / "go").exists)

    with RunningJob(trainer(6, disturb), tmp_path, checkpoint=tmp_path / "root", save_every=2) as job:
        url = job.wait_for("started")["metrics_url"]
        assert urlsplit(url).hostname == "127.0.0.1"
        job.wait_for("step", step=4)
        job.wait_for("saved", step=4)
        page = report("report", job.log, "-o", tmp_path)

        # An export may come while the gauges are being set, so wait until all agree.
        def agreeing():
            found = scraped(url, job.name)
            same = all(found.get(key) == value for key, value in expected.items())
            return found if same and ("metrics", "diverged") in found else None

        expected = {(name,): page[name] for name in ("step", "saved_step", "saves", "recoveries", "redone_steps")}
        expected |= {(name, part): page[name][part] for name in ("failures", "checkpoints") for part in page[name]}
        expected |= {("seconds", use): page["seconds"][use] for use in ("start-up", "recovery")}
        expected |= {("metrics", "loss"): page["metrics"]["loss"]}
        try:
            found = job.until(agreeing)
        finally:
            (tmp_path / "go").touch()
        assert job.result().step == 6

    assert [found[name,] for name in ("step", "saved_step", "recoveries", "redone_steps", "workers")] == [5, 4, 1, 1, 1]
    assert (found["failures", "worker lost"], found["checkpoints", "root"], found["restores", "root"]) == (1, 2, 1)
    assert [found[name,] for name in ("vetoed_steps", "skipped_steps", "rollbacks", "worker_faults")] == [1, 1, 0, 0]
    assert found["metrics", 'a "b"\\n$\\u4e2d'] == 7
    assert math.isnan(found["metrics", "diverged"])
    assert all(found["seconds", use] > 0 for use in ("start-up", "training", "stall", "bad steps", "recovery"))
    labelled = {name for name, value in page.items() if isinstance(value, dict | float | int)}
    assert {name for name, *_ in found} == labelled - {"runs", "unreadable_lines"}
