"""Mutated specs give a result or a clear error, and planning grows with the number of tensors and no faster."""

import cProfile
import os
import random
import re
from collections import Counter

import numpy as np
import pytest

from waypost.errors import WaypostError
from waypost.reshard.model.contents import Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.options import SpecText
from waypost.reshard.model.tensors import Constant
from waypost.reshard.spec import gather, parse_spec, scatter

ROUNDS = int(os.environ.get("WAYPOST_FUZZ_ROUNDS", "100"))

SPEC = """\
files: r{tp}-{pp}.pt
parameters: {n: {default: 2}, sizes: {layout: true}, shapes: , tied: {assume: true}}
numbers: {l: {over: pp, sizes: sizes}, e: {count: n}}
require: [{that: n % tp == 0, otherwise: never}]
config: {whole: {a: = n * 2, b: =? sizes}}
rules:
- {stored: emb, pp: first, tp: {split: 0}, pad: {size: 5, multiple: 2 * tp}, cast: {stored: fp64}}
- {stored: out, name: null, tie: emb, when: tied, pp: last, tp: {split: 0}, pad: {size: 5, to: 8}, cast: {stored: fp64}}
- {stored: "l.{l}.qk", name: ["l.{l}.q", "l.{l}.k"], fuse: {sections: [1, 1], groups: n}, rotary: [n, null]}
- {stored: "l.{l}.e", name: "l.{l}.e.{e}", stack: e, transpose: true, tp: {split: 2, sections: 2, uneven: chunk}}
- {stored: "l.{l}.{x:a|b}", tp: averaged}
- {stored: flat, name: "f.{x...}", pp: unique, flat: {shapes: shapes, each: tp, align: 2}, tp: {split: 0, units: n}}
"""
_TOKEN = r"""\w+|"[^"\n]*"|\W"""
_ODD = [
    *("0", "1", "3", "-1", "65537", "999999999", "2147483648 * 1073741824", "1e400", "0x10", ".nan", "1 / 0", "~"),
    *("null", "true", "[]", "{}", "[0, 1]", "[[1]]", "''", "&a [*a]", "*a", "!!set", "\0", "\ud7ff", '"\\ud800"'),
    *("any", "front", "sizes", "drop", "optional", "local", "stack", "flat", "tie", "known(n)", '"{l}"', '"{x...}"'),
]


def mutated(rng):
    tokens = re.findall(_TOKEN, SPEC)
    words = [at for at, token in enumerate(tokens) if len(token) > 1 or token.isalnum()]
    keys = [at for at in words if tokens[at + 1] == ":"]
    values = [at for at in words if at not in keys]
    for _ in range(rng.choice([1, 1, 2, 3])):
        kind = rng.choice([keys, values, values, values, range(len(tokens))])
        others = [tokens[at] for at in kind]
        tokens[rng.choice(kind)] = rng.choice(rng.choice([others, _ODD, ["", *"0123"]]))
    return "".join(tokens)


def model_of(layers):
    shapes = {"emb": (5, 2), "f.a": (3,), "f.b.c": (2, 2)}
    parts = {"q": (4, 2), "k": (4, 2), "e.0": (6, 3), "e.1": (6, 3), "a": (2,), "b": ()}
    shapes |= {f"l.{layer}.{part}": shape for layer in range(layers) for part, shape in parts.items()}
    model = {name: Constant(np.ones(shape, "float32")) for name, shape in shapes.items()}
    slots = {name: {"m": weight, "step": Constant(np.array(1.0))} for name, weight in model.items()}
    return Contents("test", "whole", model, {"optimizer": SavedOptimizer(slots, [ParamGroup(0, list(model), {})])})


def read_back(spec, ranks):
    return gather(spec, ranks, {}, Contents("test", "ranks", config=ranks[min(ranks)].generated_config))


def read_small_ones(spec, ranks):
    assert all(t.read().shape == t.shape for t in read_back(spec, ranks).weights.values() if t.numel < 1000)


def attempt(text, outcomes, stage, *arguments):
    try:
        result = stage(*arguments)
    except WaypostError as error:
        outcomes[stage, "refused"] += 1
        assert "\n" not in str(error), text
        return None
    except Exception as error:
        raise AssertionError(text) from error
    outcomes[stage, "passed"] += 1
    return result


def test_mutated_specs_give_a_result_or_a_clear_error():
    rng, outcomes, settings = random.Random(ROUNDS), Counter(), {"tp": 2, "pp": 2}
    stored = scatter(parse_spec(SpecText("sound", SPEC)), model_of(2), settings)
    for text in (mutated(rng) for _ in range(ROUNDS)):
        spec = attempt(text, outcomes, parse_spec, SpecText("mutated", text))
        if spec and (ranks := attempt(text, outcomes, scatter, spec, model_of(2), settings)):
            attempt(text, outcomes, read_small_ones, spec, ranks)
        if spec and len(spec.ranks) == 2:
            attempt(text, outcomes, read_small_ones, spec, stored)
    assert len(outcomes) == 6  # each stage has both passed and refused


def test_defaults_cannot_multiply_a_list():
    chain = ", ".join(f"p{at + 1}: {{default: '[{f'p{at}, ' * 9}]'}}" for at in range(30))
    text = f"parameters: {{p0: {{default: 1}}, {chain}}}\nrules: [{{stored: '{{x...}}', when: p30 == p29}}]"
    with pytest.raises(WaypostError, match="at most 4096 items"):
        scatter(parse_spec(SpecText("bomb", text)), model_of(1), {})


def test_planning_takes_work_in_proportion_to_the_layers():
    spec = parse_spec(SpecText("sound", SPEC))

    def calls(layers):
        with cProfile.Profile() as profile:
            assert len(read_back(spec, scatter(spec, model_of(layers), {"tp": 2, "pp": 2})).model) == 6 * layers + 3
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(64) < 8.2 * calls(8)
