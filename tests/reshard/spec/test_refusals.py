"""Checkpoints that do not fit their spec, and would otherwise give wrong tensors of a plausible shape."""

from argparse import Namespace

import pytest
import torch

import waypost
from tests.reshard.spec.layouts import assert_equal, gathered, indexed, indexed_as, save, scattered, spec_in, trained
from waypost.errors import WaypostError

TP, PP = 'files: "r{tp}.pt"\n', 'files: "r{pp}.pt"\n'
SPLIT = TP + "rules: [{stored: w, tp: {split: 0}}]"
LAYERS = 'numbers: {l: }\nrules: [{stored: "l.{l}.{part}"}]'
STAGES = PP + 'parameters: {n: }\nnumbers: {l: {over: pp, count: n}}\nrules: [{stored: "l.{l}"}]'
W = indexed(w=(4, 2))["w"]


def having(*names, **rest):
    return trained(indexed_as(dict.fromkeys(names, (4, 2))), **rest)


def without(state, position, *slots):
    for slot in slots:
        del state["optimizer"]["state"][position][slot]
    return state


def with_slot(state, **slots):
    state["optimizer"]["state"][0] |= slots
    return state


def ranks(*states):
    return {f"r{rank}.pt": state for rank, state in enumerate(states) if state}


READING = {
    "no rule of .* matches extra": (SPLIT, ranks(having("w", "extra"), having("w"))),
    "nothing named like v": (TP + "rules: [{stored: w}, {stored: v}]", ranks(having("w"))),
    r"w is missing from .*r1\.pt": (SPLIT, ranks(having("w"), having())),
    r"r1\.pt is missing": (SPLIT, ranks(having("w"), None, having("w"))),
    r"r2\.pt is missing": (SPLIT, ranks(*[having("w", config={"tp": 3})] * 2)),
    "3 ranks cannot share": (TP + "rules: [{stored: w, tp: {split: 0, units: 4}}]", ranks(*[having("w")] * 3)),
    r"r01\.pt is not numbered as": (SPLIT, {"r0.pt": having("w"), "r01.pt": having("w")}),
    r"hold \[4, 2\]": (SPLIT, ranks(having("w"), trained({"w": W[:2]}))),
    "only tp rank 0, so that is an overlap": (TP + "rules: [{stored: w, tp: unique}]", ranks(*[having("w")] * 2)),
    "would both become w": ("rules: [{stored: a, name: w}, {stored: b, name: w}]", ranks(having("a", "b"))),
    "w should be the same": (TP + "rules: [{stored: w}]", ranks({"w": W, "tp": 2}, {"w": W + 1, "tp": 2})),
    "tied a should be the same": ("rules: [{stored: a}, {stored: b, tie: a}]", ranks(having("a", "b"))),
    "is from step 8": (SPLIT, ranks(having("w"), having("w", step=8))),
    "step should be the same": (SPLIT, ranks(having("w", tp=2), with_slot(having("w"), step=torch.tensor(8.0)))),
    "n is 2 in .* and 4 in": (STAGES, ranks(having("l.0", config={"n": 2}), having("l.0", config={"n": 4}))),
    "has no l 1": (LAYERS, ranks(having("l.0.a", "l.2.a"))),
    "for l 1, part b": (LAYERS, ranks(having("l.0.a", "l.0.b", "l.1.a"))),
    "for l 1, rest b.c": (LAYERS.replace("part", "rest..."), ranks(having("l.0.a", "l.0.b.c", "l.1.a"))),
    "has 2 of l, and `n` is 3": (STAGES, ranks(*[having("l.0", config={"n": 3})] * 2)),
    r"hold \[2, 1\] of l, which is not even": (STAGES, ranks(having("l.0", "l.1"), having("l.0"))),
    "for l 2, p b": (
        'numbers: {l: }\nrules: [{stored: "{p}", name: "l.{l}.{p}", stack: l}]',
        ranks({"a": W, "b": W[:2]}),
    ),
    "fused with b": ("rules: [{stored: [a, b], name: w}]", ranks(having("a"))),
    r"w/exp_avg is missing from .*r1\.pt": (SPLIT, ranks(having("w"), without(having("w"), 0, "exp_avg"))),
    "a/master is fused with b": ("rules: [{stored: [a, b], name: w}]", ranks(without(having("a", "b"), 1, "master"))),
    r"e\.1 of .* has no exp_avg": (
        'rules: [{stored: "e.{e}", name: w, stack: e}]',
        ranks(without(having("e.0", "e.1"), 1, "exp_avg")),
    ),
    "row has neither its parameter's shape": (SPLIT, ranks(*[with_slot(having("w"), row=W[:, 0])] * 2)),
    "different settings": ("rules: [{stored: [a, norm], name: w}]", ranks(having("a", "norm"))),
    "its tensors need 9": ("rules: [{stored: w, flat: {shapes: {a: [3, 3]}}}]", ranks({"w": W.flatten()})),
    "give --set n=VALUE": ("parameters: {n: }\nrules: [{stored: w, rotary: n}]", ranks(having("w"))),
    "'False' is text": ("parameters: {n: }\nrules: [{stored: w, when: n}]", ranks(having("w", config={"n": "False"}))),
    "has no tensor at net/{name}; it has model/w": (SPLIT + "\nweights: net/{name}", ranks(having("w"))),
    "more than 256 ranks": (SPLIT + "\nweights: m{vp}/{name}", ranks({"m999999999": {"w": W}})),
}


@pytest.mark.parametrize("message", READING)
def test_reading(tmp_path, message):
    with pytest.raises(WaypostError, match=message):
        gathered(tmp_path, *READING[message])


WRITING = {
    "no rule of .* matches extra": (SPLIT, having("w", "extra"), {}),
    "3 ranks cannot share evenly": (SPLIT, having("w"), {"tp": 3}),
    "3 of l cannot be dealt evenly": (STAGES, having("l.0", "l.1", "l.2"), {"pp": 2}),
    "for l 1, part b": (LAYERS, having("l.0.a", "l.0.b", "l.1.a"), {}),
    r"e\.1 of .* has no exp_avg": (
        'rules: [{stored: w, name: "e.{e}", stack: e}]',
        without(having("e.0", "e.1"), 1, "exp_avg"),
        {},
    ),
    "number 1 is missing": ('rules: [{stored: w, name: "e.{e}", stack: e}]', having("e.0", "e.2"), {}),
    "tied to typo": ("rules: [{stored: w}, {stored: b, name: null, tie: typo}]", having("w"), {}),
    "w is tied to w": ("rules: [{stored: null, name: w, tie: w}]", having("w"), {}),
    "none of the tensors of f": ("rules: [{stored: w}, {stored: f, flat: {shapes: {a: 2}}}]", having("w"), {}),
    "would not read back": ('rules: [{stored: w, name: v, optional: true}, {stored: "{x}"}]', having("w"), {}),
    "should have 3": ("rules: [{stored: w, pad: {size: 3, to: 8}}]", having("w"), {}),
    "elements of padding": ("rules: [{stored: w, pad: {to: 1000000000000}}]", having("w"), {}),
    "1 to 65536 ranks": ("files: r{dp}.pt\nrules: [{stored: w}]", having("w"), {"dp": 10**9}),
    "the most is 65536": (SPLIT, having("w"), {"tp": 10**9}),
    "did you mean 'tp'": (SPLIT, having("w"), {"tpp": 2}),
}


@pytest.mark.parametrize("message", WRITING)
def test_writing(tmp_path, message):
    spec, state, settings = WRITING[message]
    with pytest.raises(WaypostError, match=message):
        scattered(tmp_path, spec, state, **settings)
    assert not list(tmp_path.glob("out*"))


def test_one_replica_may_keep_the_slots(tmp_path):
    found, _ = gathered(
        tmp_path,
        TP + "rules: [{stored: w}]",
        ranks(without(having("w"), 0, "exp_avg"), having("w")),
        settings={"tp": 2},
    )
    assert torch.equal(found["optimizer"]["state"][0]["exp_avg"], 2 * W)


def test_layers_may_differ_where_the_spec_says_so(tmp_path):
    state = having("l.0.a", "l.0.b", "l.1.a")
    found, report = gathered(tmp_path, LAYERS.replace('"}', '", optional: true}'), ranks(state))
    assert_equal(found["model"], state["model"])
    assert any("for l 1, part b" in note for note in report.notes)
    found, _ = gathered(tmp_path, LAYERS.replace("[", "[{stored: l.1.b, drop: true}, "), ranks(state))
    assert_equal(found["model"], state["model"])


def test_the_number_of_ranks_is_asked_for_unless_a_lost_last_one_would_show(tmp_path):
    with pytest.raises(WaypostError, match=r"files of 2 tp rank.*--set tp=N"):
        gathered(tmp_path, SPLIT, ranks(having("w"), having("w")))
    with pytest.raises(WaypostError, match=r"r2\.pt is missing"):
        gathered(tmp_path, SPLIT, ranks(having("w"), having("w")), settings={"tp": 3})
    stages = 'files: "r{pp}.pt"\nparameters: {n: }\nnumbers: {l: {over: pp, count: n}}\nrules:\n  - {stored: "l.{l}"}\n'
    with pytest.raises(WaypostError, match="--set pp=N"):
        gathered(tmp_path, stages, ranks(having("l.0"), having("l.0")))
    for spec, states in (
        (stages, [having("l.0", n=2), having("l.0", n=2)]),
        (stages + "  - {stored: head, pp: last}", [having("l.0"), having("l.0", "head")]),
    ):
        assert "l.1" in gathered(tmp_path, spec, ranks(*states))[0]["model"]
        with pytest.raises(WaypostError, match=r"is a file missing|nothing named like head"):
            gathered(tmp_path, spec, ranks(states[0]))


def test_what_cannot_be_checked_is_said(tmp_path):
    _, report = gathered(tmp_path, "rules: [{stored: w, transpose: true}]", ranks(having("w")))
    assert any("fit both sides" in note for note in report.notes)
    _, report = scattered(tmp_path, "rules: [{stored: a}, {stored: b, transpose: true}]", trained({"a": W, "b": W}))
    assert any("b is tied to a, and becomes a tensor of its own" in note for note in report.notes)


def test_a_rule_for_all_the_rest_does_not_hide_the_direction(tmp_path):
    spec = 'rules: [{stored: s, name: w, transpose: true, optional: true}, {stored: "{rest...}"}]'
    assert_equal(gathered(tmp_path, spec, ranks({"w": W, "b": W + 1}))[0]["model"], {"s": W.T, "b": W + 1})
    assert_equal(gathered(tmp_path, spec, ranks({"s": W, "b": W + 1}))[0]["model"], {"w": W.T, "b": W + 1})


def test_a_ranks_file_is_not_taken_for_whole_tensors(tmp_path):
    spec = spec_in(tmp_path, SPLIT.replace("r{tp}", "rank{tp}/state"))
    save(tmp_path / "in", {f"rank{rank}/state.pt": having("w") for rank in range(2)})
    for part in ("rank0", "rank0/state.pt"):
        with pytest.raises(WaypostError, match=r"one rank's file .* give the folder .*in,"):
            waypost.convert(tmp_path / "in" / part, tmp_path / "out", to="torch", spec=spec)


def test_the_order_within_a_group_is_kept(tmp_path):
    state = having("c", "a", "b")
    state["model"] = dict(sorted(state["model"].items()))
    found, _ = gathered(tmp_path, 'rules: [{stored: "{x}", name: "net.{x}"}]', ranks(state))
    assert found["optimizer"]["param_groups"][0]["param_names"] == ["net.c", "net.a", "net.b"]
    torch.testing.assert_close(found["optimizer"]["state"], state["optimizer"]["state"])


def test_no_config_keeps_the_old_layout(tmp_path):
    spec = """
        files: "r{pp}.pt"
        parameters: {pp: [stages, parallel.pp], sizes: {from: parallel.sizes, layout: true}}
        numbers: {l: {over: pp, sizes: sizes}}
        rules: [{stored: "l.{l}"}]
    """
    old = {"args": Namespace(stages=2, parallel={"pp": 2, "sizes": [2, 1]}, seed=5)}
    whole, _ = gathered(tmp_path, spec, ranks(having("l.0", "l.1", **old), having("l.0", **old)))
    assert whole["args"] == {"stages": 1, "parallel": {"pp": 1, "sizes": None}, "seed": 5}
    written, _ = scattered(tmp_path, spec, having("l.0", "l.1", "l.2", **old), pp=3)
    assert written["r2.pt"]["args"] == {"stages": 3, "parallel": {"pp": 3, "sizes": None}, "seed": 5}
