"""Every pattern of the language, in both directions and with an optimizer, against plain torch."""

from itertools import product

import pytest
import torch
from torch.nn.functional import pad

import waypost
from tests.reshard.spec.layouts import (
    assert_both_ways,
    assert_equal,
    assert_same_state,
    by_name,
    by_sections,
    gathered,
    indexed,
    indexed_as,
    interleaved,
    ranks,
    scattered,
    trained,
)

TP = 'files: "r{tp}.pt"\n'


def test_replicated_first_last_and_unique(tmp_path):
    whole = indexed(a=(2,), d=(), norm=(3,), b=(2, 2))
    spec = TP + "rules: [{stored: a, tp: first}, {stored: b, tp: last}, {stored: norm}, {stored: d, tp: unique}]"
    held = [("a", "d", "norm"), ("norm",), ("norm", "b")]
    assert_both_ways(tmp_path, spec, whole, ranks({name: whole[name] for name in names} for names in held), tp=3)


def test_unique_is_read_from_whichever_rank_has_it(tmp_path):
    whole = indexed(a=(2,), b=(3,))
    files = ranks([trained({"a": whole["a"]}), trained({"b": whole["b"]})])
    assert_same_state(
        gathered(tmp_path, TP + 'rules: [{stored: "{x}", tp: unique}]', files, settings={"tp": 2})[0], trained(whole)
    )


def test_averaged(tmp_path):
    spec, (a, b) = TP + "rules: [{stored: norm, tp: averaged}]", indexed(a=(4,), b=(4,)).values()
    found, _ = gathered(tmp_path, spec, ranks([trained({"norm": a}), trained({"norm": b})]), settings={"tp": 2})
    assert_same_state(found, trained({"norm": (a + b) / 2}))
    assert_both_ways(tmp_path, spec, {"norm": a}, ranks([{"norm": a}] * 2), tp=2)


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(
    ("how", "sizes"),
    [
        ("", [2, 2, 2]),
        (", uneven: front", [3, 2, 2]),
        (", uneven: front", [1, 1, 0]),
        (", uneven: chunk", [3, 3, 1]),
        (", uneven: chunk", [2, 2, 0]),
        (", uneven: any", [3, 3, 2]),
        (", sizes: [1, 0, 4]", [1, 0, 4]),
        (", units: 6", [4, 4, 4]),
        (", units: 4, uneven: front", [6, 3, 3]),
        (", units: 5, sizes: [1, 3, 1]", [2, 6, 2]),
    ],
)
def test_splits(tmp_path, axis, how, sizes):
    whole = indexed(w=tuple(sum(sizes) if at == axis else 2 + at for at in range(3)))
    spec = TP + f"rules: [{{stored: w, tp: {{split: {axis}{how}}}}}]"
    assert_both_ways(tmp_path, spec, whole, ranks({"w": part} for part in whole["w"].split(sizes, axis)), tp=3)


def test_any_reads_whatever_the_ranks_hold(tmp_path):
    whole = indexed(w=(7, 2))
    files = ranks(trained({"w": part}) for part in whole["w"].split([1, 0, 6]))
    found, _ = gathered(tmp_path, TP + "rules: [{stored: w, tp: {split: 0, uneven: any}}]", files, settings={"tp": 3})
    assert_same_state(found, trained(whole))


@pytest.mark.parametrize(("outer", "inner"), [("tp", "dp"), ("dp", "tp")])
@pytest.mark.parametrize("axis", [0, 1])
def test_two_rank_axes_cut_in_the_order_of_the_rule(tmp_path, outer, inner, axis):
    whole, degrees = indexed(w=(12, 5)), {"tp": 2, "dp": 3}
    rule = f"{{stored: w, {outer}: {{split: 0}}, {inner}: {{split: {axis}, uneven: front}}}}"
    stored = {
        "{tp}-{dp}.pt".format(**{outer: i, inner: j}): {"w": part}
        for i, rows in enumerate(whole["w"].chunk(degrees[outer]))
        for j, part in enumerate(rows.tensor_split(degrees[inner], axis))
    }
    assert_both_ways(tmp_path, f'files: "{{tp}}-{{dp}}.pt"\nrules: [{rule}]', whole, stored, **degrees)


@pytest.mark.parametrize(
    ("how", "sections"),
    [("sections: 2", [4, 4]), ("sections: [4, 1, 1]", [8, 2, 2]), ("sections: 2, uneven: front", [5, 5])],
)
def test_sections_are_split_each_by_itself(tmp_path, how, sections):
    whole = indexed(w=(3, sum(sections)))
    parts = by_sections(whole["w"], sections, lambda section: section.tensor_split(2, 1), 1)
    spec = TP + f"rules: [{{stored: w, tp: {{split: 1, {how}}}}}]"
    assert_both_ways(tmp_path, spec, whole, ranks({"w": part} for part in parts), tp=2)


def test_grouped_query_attention(tmp_path):
    whole = indexed(q=(24, 3), k=(8, 3), v=(8, 3))
    spec = """
        files: "r{tp}.pt"
        parameters: {heads: [num_heads, n_head], groups: attention.groups}
        rules:
          - stored: qkv
            name: [q, k, v]
            fuse: {sections: [heads / groups, 1, 1], groups: groups}
            tp: {split: 0, units: groups}
    """
    stored = ranks({"qkv": part} for part in interleaved(whole.values(), 4).chunk(2))
    assert_both_ways(tmp_path, spec, whole, stored, {"n_head": 12, "attention": {"groups": 4}}, tp=2)


def pairs(weight, heads):
    """Row by row: each head's row i, and then its row i + half."""
    size = len(weight) // heads
    return weight[[head * size + i + h for head in range(heads) for i in range(size // 2) for h in (0, size // 2)]]


Q, K, V = (QKV := indexed(q=(16, 3), k=(8, 3), v=(8, 3))).values()
CUBE = indexed(w=(2, 3, 4))["w"]
ITEMS = indexed_as({f"l.{layer}.e.{expert}": (4, 5) for layer in range(2) for expert in range(3)})
BLOCK = torch.stack(list(ITEMS.values())).reshape(2, 3, 4, 5)
ONE_RANK = {
    "rename": ('{stored: "net.{x...}", name: "{x}.w"}', {"a.b.w": Q, "c.w": K}, {"net.a.b": Q, "net.c": K}),
    "padded number": ('{stored: "l{n:02}", name: "l.{n}"}', {"l.0": Q, "l.11": K}, {"l00": Q, "l11": K}),
    "split across names": (
        "{stored: w, name: [q, k, v], fuse: {sections: [2, 1, 1]}}",
        QKV,
        {"w": torch.cat([Q, K, V])},
    ),
    "fuse across names": ("{stored: [k, v], name: w, fuse: {axis: 1}}", {"w": torch.cat([K, V], 1)}, {"k": K, "v": V}),
    "fuse by groups": (
        "{stored: [q, k, v], name: w, fuse: {sections: [2, 1, 1], groups: 2}}",
        {"w": interleaved([Q, K, V], 2)},
        QKV,
    ),
    "groups within one name": (
        "{stored: w, fuse: {sections: [2, 1, 1], groups: 4}}",
        {"w": torch.cat([Q, K, V])},
        {"w": interleaved([Q, K, V], 4)},
    ),
    "transpose": ("{stored: w, transpose: true}", {"w": Q}, {"w": Q.T}),
    "permute": ("{stored: w, transpose: [2, 0, 1]}", {"w": CUBE.permute(2, 0, 1)}, {"w": CUBE}),
    "rotary": ("{stored: w, rotary: 2}", {"w": Q}, {"w": pairs(Q, 2)}),
    "rotary bias": ("{stored: w, rotary: 2}", {"w": Q[:, 0]}, {"w": pairs(Q[:, 0], 2)}),
    "every step": (
        "{stored: w, name: [q, k, v], transpose: true, fuse: {sections: [2, 1, 1], groups: 2}, rotary: [2, 2, null]}",
        QKV,
        {"w": interleaved([pairs(Q, 2), pairs(K, 2), V], 2).T},
    ),
    "pad to": ("{stored: w, pad: {axis: 1, size: 3, to: 5}}", {"w": Q}, {"w": pad(Q, (0, 2))}),
    "pad each section": (
        "{stored: w, name: [k, v], pad: {size: 8, multiple: 5}}",
        {"k": K, "v": V},
        {"w": torch.cat([pad(K, (0, 0, 0, 2)), pad(V, (0, 0, 0, 2))])},
    ),
    "stored stack": ('{stored: w, name: "l.{l}.e.{e}", stack: [l, e]}', ITEMS, {"w": BLOCK}),
    "whole stack": ('{stored: "l.{l}.e.{e}", name: w, stack: [l, e]}', {"w": BLOCK}, ITEMS),
    "stack on later axes": (
        '{stored: w, name: "l.{l}.e.{e}", stack: {l: 3, e: 1}}',
        ITEMS,
        {"w": BLOCK.permute(2, 1, 3, 0)},
    ),
    "stack of transposes": (
        '{stored: "w{l}", name: "l.{l}.e.{e}", stack: e, transpose: true}',
        ITEMS,
        {f"w{layer}": BLOCK[layer].mT for layer in range(2)},
    ),
}


@pytest.mark.parametrize("case", ONE_RANK)
def test_transforms(tmp_path, case):
    rule, whole, stored = ONE_RANK[case]
    assert_both_ways(tmp_path, f"rules: [{rule}]", whole, {"one.pt": stored})


def test_a_padded_vocabulary(tmp_path):
    whole = indexed(emb=(9, 2))
    spec = TP + "parameters: {vocab: }\nrules: [{stored: emb, tp: {split: 0}, pad: {size: vocab, multiple: 4 * tp}}]"
    stored = ranks({"emb": part} for part in pad(whole["emb"], (0, 0, 0, 7)).chunk(2))
    assert_both_ways(tmp_path, spec, whole, stored, tp=2, vocab=9)


def padded(tensor, multiple):
    return pad(tensor.flatten(), (0, -tensor.numel() % multiple))


FLAT = indexed(a=(2, 5), b=(), c=(7,))
SHAPES = {name: list(tensor.shape) for name, tensor in FLAT.items()}
BUFFERS = {
    "": torch.cat([padded(t, 1) for t in FLAT.values()]).chunk(3),
    ", multiple: 4 * tp": padded(torch.cat([padded(t, 1) for t in FLAT.values()]), 12).chunk(3),
    ", align: 4, multiple: 9": padded(torch.cat([padded(t, 4) for t in FLAT.values()]), 9).chunk(3),
    ", each: tp": [torch.cat([padded(t, 3).chunk(3)[rank] for t in FLAT.values()]) for rank in range(3)],
    ", each: tp, align: 2": [torch.cat([padded(padded(t, 3).chunk(3)[r], 2) for t in FLAT.values()]) for r in range(3)],
}


def flat_spec(shapes, how):
    rule = f"{{stored: flat, tp: {{split: 0}}, flat: {{shapes: {shapes}{how}}}}}"
    return TP + f"parameters: {{shapes: }}\nrules: [{rule}]"


@pytest.mark.parametrize("how", BUFFERS)
@pytest.mark.parametrize("shapes", ["{a: [2, 5], b: [], c: 7}", "shapes"])
def test_flat_partitions(tmp_path, how, shapes):
    stored = ranks({"flat": part} for part in BUFFERS[how])
    config = {"shapes": {name: torch.Size(shape) for name, shape in SHAPES.items()}}
    assert_both_ways(tmp_path, flat_spec(shapes, how), FLAT, stored, config, tp=3)


def test_the_shapes_of_a_flat_buffer_are_recorded(tmp_path):
    written, _ = scattered(tmp_path, flat_spec("shapes", ", each: tp"), trained(FLAT), tp=3)
    for state, part in zip(written.values(), BUFFERS[", each: tp"], strict=True):
        assert_same_state(state, trained({"flat": part}))
        assert list(state["config"]["shapes"].items()) == list(SHAPES.items())
    spec = "parameters: {shapes: }\nrules: [{stored: flat, flat: {shapes: shapes}}]"
    written, _ = scattered(tmp_path, spec, trained(FLAT))
    assert_same_state(gathered(tmp_path, spec, written)[0], trained(FLAT))


def layers_of(count):
    return indexed_as({f"l.{layer}.{part}": (2,) for layer in range(count) for part in ("w", "norm")})


def stage(whole, layers, local=True):
    return {
        f"l.{at if local else layer}.{part}": whole[f"l.{layer}.{part}"]
        for at, layer in enumerate(layers)
        for part in ("w", "norm")
    }


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("stages", [[[0, 1], [2, 3]], [[0], [1, 2, 3], [4, 5]], [[0, 1], [], [2]], [[], [0]]])
def test_pipeline_stages(tmp_path, local, stages):
    whole, sizes = layers_of(sum(map(len, stages))), list(map(len, stages))
    spec = f"""
        files: "r{{pp}}.pt"
        parameters: {{sizes: {{layout: true}}}}
        numbers: {{layer: {{over: pp, sizes: sizes, local: {local}}}}}
        rules: [{{stored: "l.{{layer}}.{{part}}"}}]
    """
    stored = ranks(stage(whole, layers, local) for layers in stages)
    uneven = {"sizes": sizes} if len(set(sizes)) > 1 else {}
    _, written = assert_both_ways(tmp_path, spec, whole, stored, pp=len(stages), **uneven)
    found, _ = gathered(tmp_path, spec, written)
    assert_same_state(found, trained(whole))
    assert "unmapped" not in found


def test_an_interleaved_pipeline(tmp_path):
    whole = layers_of(8)
    spec = 'files: "{pp}-{vp}.pt"\nnumbers: {layer: {over: [vp, pp]}}\nrules: [{stored: "l.{layer}.{part}"}]'
    held = {"0-0.pt": [0, 1], "1-0.pt": [2, 3], "0-1.pt": [4, 5], "1-1.pt": [6, 7]}
    assert_both_ways(tmp_path, spec, whole, {path: stage(whole, at) for path, at in held.items()}, pp=2, vp=2)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_experts_over_ranks_within_stages(tmp_path, is_stacked):
    parts = [*(f"e.{expert}" for expert in range(4)), "norm"]
    whole = indexed_as({f"l.{layer}.{part}": (2, 3) for layer in range(4) for part in parts})
    experts = '"l.{layer}.e", name: "l.{layer}.e.{e}", stack: e, ep: {split: 0}' if is_stacked else '"l.{layer}.e.{e}"'
    spec = 'files: "{pp}-{ep}.pt"\nnumbers: {layer: {over: pp}, e: {over: ep}}\n'
    spec += f'rules: [{{stored: {experts}}}, {{stored: "l.{{layer}}.norm"}}]'
    stored = {}
    for pp, ep, layer in product(range(2), repeat=3):
        own = {f"l.{layer}.e.{at}": whole[f"l.{2 * pp + layer}.e.{2 * ep + at}"] for at in range(2)}
        own = {f"l.{layer}.e": torch.stack([*own.values()])} if is_stacked else own
        stored.setdefault(f"{pp}-{ep}.pt", {}).update(own, **{f"l.{layer}.norm": whole[f"l.{2 * pp + layer}.norm"]})
    assert_both_ways(tmp_path, spec, whole, stored, pp=2, ep=2)


def test_a_whole_stack_of_layers_is_distributed_to_stages(tmp_path):
    layers = layers_of(4)
    whole = {part: torch.stack([layers[f"l.{at}.{part}"] for at in range(4)]) for part in ("w", "norm")}
    spec = 'files: "r{pp}.pt"\nnumbers: {l: {over: pp}}\nrules: [{stored: "l.{l}.{p}", name: "{p}", stack: l}]'
    _, written = assert_both_ways(tmp_path, spec, whole, ranks([stage(layers, [0, 1]), stage(layers, [2, 3])]), pp=2)
    assert list(written["r1.pt"]["model"]) == ["l.0.w", "l.0.norm", "l.1.w", "l.1.norm"]


TIES = {"both": "stored: out, name: head", "whole": "stored: null, name: head", "stored": "stored: out, name: null"}


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("side", TIES)
def test_ties(tmp_path, side, pp):
    spec = 'files: "{tp}-{pp}.pt"\nrules:\n- {stored: emb, tp: {split: 0}, pp: first}\n'
    spec += f"- {{{TIES[side]}, tie: emb, tp: {{split: 0}}, pp: last}}"
    stored = {f"{tp}-{stage}.pt": {} for tp in range(2) for stage in range(pp)}
    for tp, part in enumerate(Q.chunk(2)):
        stored[f"{tp}-0.pt"]["emb"] = part
        stored[f"{tp}-{pp - 1}.pt"] |= {} if side == "whole" else {"out": part}
    assert_both_ways(tmp_path, spec, {"emb": Q} | ({} if side == "stored" else {"head": Q}), stored, tp=2, pp=pp)


def test_rules_that_treat_tied_tensors_alike_keep_the_tie(tmp_path):
    spec = TP + "rules:\n" + "".join(f"- {{stored: {n}, transpose: true, tp: {{split: 1}}}}\n" for n in ("emb", "head"))
    stored = ranks({"emb": part, "head": part} for part in Q.T.chunk(2, 1))
    assert_both_ways(tmp_path, spec, {"emb": Q, "head": Q}, stored, tp=2)


def test_cast_leaves_the_slots_their_dtype(tmp_path):
    spec = "rules: [{stored: w, cast: {stored: bf16, whole: float32}}]"
    assert_both_ways(tmp_path, spec, {"w": Q}, {"one.pt": {"w": Q.bfloat16()}})
    written, _ = scattered(tmp_path, spec, trained({"w": Q / 7}))
    assert_equal(written["one.pt"]["model"], {"w": (Q / 7).bfloat16()})
    assert_equal(by_name(written["one.pt"])[0], by_name(trained({"w": Q / 7}))[0])


def test_drop_is_in_the_report(tmp_path):
    spec, state = 'rules: [{stored: "{x}.cache", drop: true}, {stored: w}]', trained({"a.cache": K, "w": Q})
    (found, read), (written, wrote) = gathered(tmp_path, spec, {"one.pt": state}), scattered(tmp_path, spec, state)
    for result, report in ((found, read), (written["one.pt"], wrote)):
        assert_same_state(result, trained({"w": Q}))
        assert [left.name for left in report.left_behind] == ["model/a.cache"]


@pytest.mark.parametrize("flipped", [True, False])
def test_when(tmp_path, flipped):
    spec = (
        "parameters: {flipped: }\nrules: [{stored: s, name: w, when: flipped, transpose: true}, {stored: s, name: w}]"
    )
    assert_both_ways(tmp_path, spec, {"w": Q}, {"one.pt": {"s": Q.T if flipped else Q}}, flipped=flipped)


def test_require_and_config(tmp_path):
    spec = """
        files: "r{tp}.pt"
        parameters: {heads: , size: {assume: 4}, unknown: }
        require: [{that: heads % tp == 0, otherwise: the ranks must share the heads}]
        config: {stored: {kind: toy, width: = heads * size, maybe: =? unknown, more: {list: [1, a]}}}
        rules: [{stored: w, tp: {split: 0}}]
    """
    written, report = scattered(tmp_path, spec, trained({"w": Q}), tp=2, heads=6)
    assert written["r1.pt"]["config"] == {"tp": 2, "heads": 6, "kind": "toy", "width": 24, "more": {"list": [1, "a"]}}
    assert any("size, so it is taken as 4" in note for note in report.notes)
    with pytest.raises(waypost.WaypostError, match=r"yaml:3: the ranks must share the heads"):
        scattered(tmp_path, spec, trained({"w": Q}), tp=4, heads=6)
