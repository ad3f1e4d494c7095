"""What the driver gives to Ray's gauges. tests/frameworks/test_ray_metrics.py reads them from a real agent."""

from contextlib import closing

import pytest
import ray
from ray.util.metrics import Gauge

from tests.elastic.clusters import eventually
from waypost.elastic.driver import metrics
from waypost.elastic.driver.event_log import EventLog
from waypost.elastic.report.figures import Figures


@pytest.fixture(autouse=True)
def as_if_on_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(metrics, "_PUBLISH_SECONDS", 0.01)


def test_an_outage_is_published_while_nothing_is_logged(tmp_path, monkeypatch):
    found = {}
    monkeypatch.setattr(
        Gauge, "set", lambda gauge, value, tags: found.update({(gauge.info["name"], *tags.values()): value})
    )
    with closing(EventLog(tmp_path / "log")) as log, closing(metrics.Metrics()) as published:
        log.listener = published.add
        log.write("started", {"job": "a"})
        log.write("formed", {"workers": [0, 1], "purpose": "train"})
        log.write("step", {"step": 0, "metrics": {"loss\n": 2.0}})
        log.write("worker lost", {"step": 1, "worker": 1})
        first = eventually(lambda: found.get(("waypost_seconds", "a", "recovery")))
        eventually(lambda: found["waypost_seconds", "a", "recovery"] > first)
    assert (found["waypost_workers", "a"], found["waypost_failures", "a", "worker lost"]) == (1, 1)
    assert found["waypost_metrics", "a", "loss\\n"] == 2
    assert ("waypost_saved_step", "a") not in found
    assert {*metrics.GAUGES} == Figures().record().keys() - {"job", "mode", "outcome", "runs"}


@pytest.mark.parametrize(("owner", "name"), [(Gauge, "set"), (Figures, "add")])
def test_a_fault_in_the_metrics_costs_one_warning(monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with closing(metrics.Metrics()) as published:
        published.add({"time": 1.0, "event": "started", "job": "a"})
        eventually(lambda: caplog.messages)
        published.add({"time": 2.0, "event": "step"})
    [warning] = caplog.messages
    assert "without Ray's metrics: ZeroDivisionError" in warning
