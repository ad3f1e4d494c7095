"""Dataclasses, named tuples and enums in a state."""

import enum
import signal
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload

import waypost
from tests.checkpoint.training import Net, assert_resumes, assert_same
from waypost.elastic.worker.serialized_state import describe, fill_state
from waypost.elastic.worker.tracked import StepUndoLog, TrackedState
from waypost.universal_format import checksums


class Phase(enum.Enum):
    WARM = "warm"
    COOL = "cool"
    OPAQUE = object()


class Use(enum.IntFlag):
    TRAIN = 1
    TEST = 2


class Score(NamedTuple):
    step: int
    loss: object = 0.0


@dataclass(frozen=True, slots=True)
class Limits:
    low: float = 0.0
    high: float = 1.0


@dataclass
class Progress:
    count: int = 0
    phase: Phase = Phase.WARM
    limits: Limits = Limits()
    scores: list[Score] = field(default_factory=list)
    mean: torch.Tensor = field(default_factory=lambda: torch.zeros(2))

    def __post_init__(self):
        self.count *= 2
        self.seen = set()

    @cached_property
    def label(self):
        return f"step {self.count}"


def advanced():
    progress = Progress(3, Phase.OPAQUE, Limits(0.5, 2.0), [Score(1, 0.5), Score(2, torch.ones(2))], torch.ones(2))
    progress.seen.add(Phase.COOL)
    return progress


def assert_advanced(progress):
    expected = advanced()
    assert (progress.count, progress.phase, progress.limits, progress.seen) == (
        6,
        Phase.OPAQUE,
        Limits(0.5, 2),
        {Phase.COOL},
    )
    assert_same((progress.scores, progress.mean), (expected.scores, expected.mean))


def test_the_live_object_is_filled(tmp_path):
    waypost.save(tmp_path, {"progress": advanced(), "use": Use.TRAIN | Use.TEST, "by": {Phase.COOL: [Limits(1, 2)]}})
    progress = Progress()
    scores, mean, stale = progress.scores, progress.mean, progress.label
    state = {"progress": progress, "use": Use.TEST, "by": {}}
    waypost.load(tmp_path, into=state)
    assert state["progress"] is progress and progress.scores is scores and progress.mean is mean
    assert_advanced(progress)
    assert (stale, progress.label) == ("step 0", "step 6")
    assert_same((state["use"], state["by"]), (Use.TRAIN | Use.TEST, {Phase.COOL: [Limits(1, 2)]}))
    assert Progress().limits == Limits(), "the default, which all instances share, was overwritten"


def test_a_frozen_object_stays_if_only_its_tensors_and_modules_change(tmp_path):
    Parts = make_dataclass("Parts", ["model", "optimizer", "best"], frozen=True)

    def build():
        model = nn.Linear(2, 2)
        return Parts(model, torch.optim.Adam(model.parameters()), Score(0, torch.randn(2)))

    saved, live = build(), build()
    saved.model(torch.ones(2)).sum().backward()
    saved.optimizer.step()
    waypost.save(tmp_path, {"parts": saved})
    waypost.load(tmp_path, into=(state := {"parts": live}))
    assert state["parts"] is live
    for name in ("model", "optimizer"):
        assert_same(getattr(live, name).state_dict(), getattr(saved, name).state_dict())
    assert_same(live.best, saved.best)


def test_without_a_live_object_they_are_plain(tmp_path):
    waypost.save(tmp_path, {"progress": advanced(), "by": {Limits(1, 2): Phase.COOL}})
    fields = {"count": 6, "phase": "OPAQUE", "limits": {"low": 0.5, "high": 2.0}}
    fields |= {"scores": [(1, 0.5), (2, torch.ones(2))], "mean": torch.ones(2), "seen": {"cool"}}
    assert_same(waypost.load(tmp_path), {"progress": fields, "by": {(1, 2): "cool"}})


def test_a_list_that_begins_empty_gets_the_programs_own_classes(tmp_path):
    saved = {"history": [Limits(1, 2), Score(3, torch.ones(2))], "phases": {Phase.COOL: 1}, "best": advanced()}
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=(state := {"history": [], "phases": {}, "best": None}))
    assert_advanced(state.pop("best"))
    assert_same(state, {key: saved[key] for key in state})


@dataclass
class Finalised:
    def __del__(self):
        pass


@pytest.mark.parametrize("value", [Finalised(), CPUOffload(), signal.SIGINT])
def test_any_other_class_must_be_one_that_the_state_shows(tmp_path, value):
    waypost.save(tmp_path, {"weight": torch.ones(2), "history": [value, value]})
    state = {"weight": torch.zeros(2), "history": []}
    with pytest.raises(waypost.MismatchError, match=rf"history/0 is the \w+ {type(value).__name__}.*Nothing was"):
        waypost.load(tmp_path, into=state)
    assert not state["weight"].any()
    state["history"].append(value)
    waypost.load(tmp_path, into=state)
    assert state["history"] == [value, value]


def test_a_class_that_has_changed(tmp_path):
    def stats(*names, **values):
        return {"stats": make_dataclass("Stats", [(name, int, 0) for name in names], slots=True)(**values)}

    waypost.save(tmp_path, stats("a", "b", a=1, b=2) | {"phase": Phase.COOL})
    report = waypost.load(tmp_path, into=(state := stats("a", "b", "c", c=7)))
    assert (state["stats"].b, state["stats"].c) == (2, 7) and "stats/c" in str(report.notes)
    assert "stats/b" in str(waypost.load(tmp_path, into=stats("a")).notes)
    waypost.load(tmp_path, into=(state := stats("a", "b", b=9)), skip="stats/b")
    assert (state["stats"].a, state["stats"].b) == (1, 9)
    with pytest.raises(waypost.MismatchError, match="with b where the class now has renamed"):
        waypost.load(tmp_path, into=stats("a", "renamed"))
    with pytest.raises(waypost.MismatchError, match="COOL no longer exists"):
        waypost.load(tmp_path, into={"phase": enum.Enum("Phase", "WARM").WARM})


class Tracker:
    best: Score | None

    def __init__(self, progress, best=None):
        self.progress, self.best = progress, best

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_in_a_state_dict(tmp_path):
    waypost.save(tmp_path, {"tracker": Tracker(advanced(), Score(4))})
    waypost.load(tmp_path, into={"tracker": (tracker := Tracker(Progress()))})
    assert_advanced(tracker.progress)
    assert_same(tracker.best, Score(4))


def test_in_an_optimizers_options(tmp_path):
    def build():
        model = Net()
        group = {"params": model.parameters(), "phase": Phase.WARM, "limits": Limits()}
        optimizer = torch.optim.Adam([group], betas=Score(0.9, 0.99))
        optimizer.register_step_post_hook(
            lambda *_: optimizer.param_groups[0].update(phase=Phase.COOL, limits=Limits(2))
        )
        return {"model": model, "optimizer": optimizer}

    assert_resumes(tmp_path, build)


def test_a_reader_without_the_feature_refuses_by_name(tmp_path, monkeypatch):
    waypost.save(tmp_path / "new", {"phase": Phase.WARM})
    waypost.save(tmp_path / "old", {"text": '{"$":"object"', "dict": {"$": "object"}})
    monkeypatch.setattr(checksums, "KNOWN_FEATURES", frozenset({"zarr"}))
    assert waypost.load(tmp_path / "old")["dict"] == {"$": "object"}
    with pytest.raises(waypost.FormatVersionError, match="'objects'"):
        waypost.load(tmp_path / "new")


@pytest.mark.parametrize("to", ["sharded", "zarr", "safetensors", "torch", "dcp"])
def test_they_survive_a_conversion(tmp_path, to):
    saved = {"model": nn.Linear(2, 2), "plain": (Phase.COOL, Limits(1, 2), Score(3)), "progress": advanced()}
    is_native = to not in ("torch", "dcp")
    waypost.save(tmp_path / "run", {key: value for key, value in saved.items() if is_native or key != "progress"})
    waypost.convert(tmp_path / "run", out := tmp_path / "out", to=to)
    state = {"plain": (Phase.WARM, Limits(), Score(0))} | ({"progress": Progress()} if is_native else {})
    waypost.load(out, into=state)
    assert_same(state["plain"], saved["plain"])
    if is_native:
        assert_advanced(state["progress"])


def test_a_worker_is_healed_and_a_step_undone():
    entries, values, tensors = describe({"progress": advanced()})
    data = torch.cat([torch.cat([it.view(torch.uint8), torch.zeros(56, dtype=torch.uint8)]) for it in tensors.values()])
    state = {"progress": Progress()}
    fill_state(state, entries, values, data.numpy())
    assert_advanced(state["progress"])
    state["tracker"] = Tracker(advanced())
    undo = StepUndoLog(state, TrackedState(state))
    for progress in (state["progress"], state["tracker"].progress):
        progress.count, progress.phase = 7, Phase.WARM
        progress.mean += 1
        progress.scores.clear()
    assert undo.restore() == 0
    assert_advanced(state["progress"])
    assert_advanced(state["tracker"].progress)
