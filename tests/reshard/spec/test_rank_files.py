"""Where tensors lie in the ranks' files, and from any layout to any other."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

import waypost
from tests.reshard.spec.layouts import (
    SLOTS,
    assert_equal,
    assert_same_state,
    by_sections,
    gathered,
    indexed,
    indexed_as,
    interleaved,
    load_all,
    ranks,
    save,
    scattered,
    spec_in,
    trained,
)

TP = 'files: "r{tp}.pt"\n'
Q = indexed(q=(16, 3))["q"]


@pytest.mark.parametrize("held", [[[0, 2], [1, 3]], [[0, 2], [1, None]]])
def test_weights_and_slots_with_chunks_in_one_file(tmp_path, held):
    sizes = [int(held[pp][vp] is not None) for vp in range(2) for pp in range(2)]
    whole, files = indexed_as({f"l.{layer}.w": (2,) for layer in range(sum(sizes))}), {}
    spec = """
        files: "r{pp}.pt"
        weights: chunk{vp}/{name}
        slots: adam/{vp}/{name}/{slot}
        parameters: {sizes: {layout: true}}
        numbers: {layer: {over: [vp, pp], sizes: sizes}}
        rules: [{stored: "l.{layer}.w"}]
    """
    for pp, layers in enumerate(held):
        chunks = {vp: whole[f"l.{layer}.w"] for vp, layer in enumerate(layers) if layer is not None}
        slots = {vp: {"step": torch.tensor(7.0)} | {s: w * f for s, f in SLOTS.items()} for vp, w in chunks.items()}
        groups = [{"lr": 0.5, "weight_decay": 0.1, "params": ["l.0.w"]}, {"lr": 0.5, "weight_decay": 0.0, "params": []}]
        files[f"r{pp}.pt"] = {f"chunk{vp}": {"l.0.w": weight} for vp, weight in chunks.items()}
        files[f"r{pp}.pt"] |= {"adam": {str(vp): {"l.0.w": own} for vp, own in slots.items()}, "step": 7}
        files[f"r{pp}.pt"]["adam"]["param_groups"] = groups
    assert_same_state(gathered(tmp_path, spec, files, settings={"pp": 2})[0], trained(whole))
    for path, state in scattered(tmp_path, spec, trained(whole), pp=2, vp=2, sizes=sizes)[0].items():
        assert state.pop("config") == {"pp": 2, "vp": 2, "sizes": sizes}
        torch.testing.assert_close(
            state | {"adam": state["adam"] | {"param_groups": 0}},
            files[path] | {"adam": files[path]["adam"] | {"param_groups": 0}},
        )
        assert state["adam"]["param_groups"] == groups


@pytest.mark.parametrize("places", ["", "weights: model/{name}\nslots: optimizer/{name}/{slot}\n"])
def test_safetensors_rank_files(tmp_path, places):
    spec = spec_in(tmp_path, f'files: "r{{tp}}.safetensors"\n{places}rules: [{{stored: w, tp: {{split: 0}}}}]')
    (tmp_path / "in").mkdir()
    files = [{"model/w": part} | {f"optimizer/w/{s}": part * f for s, f in SLOTS.items()} for part in Q.chunk(2)]
    for rank, tensors in enumerate(files):
        save_file(tensors, tmp_path / "in" / f"r{rank}.safetensors")
    waypost.convert(tmp_path / "in", tmp_path / "whole.safetensors", to="safetensors", spec=spec, settings={"tp": 2})
    assert_equal(load_file(tmp_path / "whole.safetensors"), {n: torch.cat([f[n] for f in files]) for n in files[0]})

    save(tmp_path, {"whole.pt": trained({"w": Q})})
    waypost.convert(tmp_path / "whole.pt", tmp_path / "out", to="safetensors", spec=spec, to_settings={"tp": 2})
    for rank, tensors in enumerate(files):
        step = {"optimizer/w/step": torch.tensor(7.0)}
        assert_equal(load_file(tmp_path / "out" / f"r{rank}.safetensors"), tensors | step)
    waypost.convert(tmp_path / "out", tmp_path / "back.pt", to="torch", spec=spec)
    assert_same_state(torch.load(tmp_path / "back.pt"), trained({"w": Q}))
    (tmp_path / "out" / "r1.safetensors").unlink()
    with pytest.raises(waypost.WaypostError, match=r"r1\.safetensors is missing"):
        waypost.convert(tmp_path / "out", tmp_path / "half.pt", to="torch", spec=spec)


def numbered(state):
    for group in state["optimizer"]["param_groups"]:
        del group["param_names"]
    return state


@pytest.mark.parametrize("places", ["", "weights: model/{name}\n"])
def test_integer_ids_follow_only_once_they_are_named(tmp_path, places):
    whole = indexed(norm=(4,), w=(4, 2))
    spec = TP + places + 'rules: [{stored: "{x}", tp: {split: 0}}]'
    files = ranks(numbered(trained({name: t.chunk(2)[rank] for name, t in whole.items()}, tp=2)) for rank in range(2))
    for names in (["w", "norm"], {"r0.pt": ["w", "norm"], "r1.pt": [["w"], ["norm"]]}):
        assert_same_state(gathered(tmp_path, spec, files, parameter_names=names)[0], trained(whole))
    found, report = gathered(tmp_path, spec, files)
    assert "optimizer" not in found
    assert any("--parameter-names" in note for note in report.notes)
    for rank, state in enumerate(files.values()):
        kept = found["unmapped"][f"tp{rank}"]["optimizer"]
        torch.testing.assert_close(kept["state"], state["optimizer"]["state"])
    with pytest.raises(waypost.WaypostError, match=r"not in .*r1\.pt"):
        gathered(tmp_path, spec, files, parameter_names={"r0.pt": ["w", "norm"]})


MODEL_SPEC = """
    files: "{pp}/{tp}.pt"
    parameters: {vocab: , groups: , sizes: {layout: true}}
    numbers: {layer: {over: pp, sizes: sizes}}
    rules:
      - {stored: emb, pp: first, tp: {split: 0}, pad: {size: vocab, multiple: 2 * tp}}
      - stored: l.{layer}.qkv
        name: ["l.{layer}.q", "l.{layer}.k", "l.{layer}.v"]
        fuse: {sections: [2, 1, 1], groups: groups}
        tp: {split: 0, units: groups, uneven: front}
      - {stored: "l.{layer}.mlp", transpose: true, tp: {split: 1, sections: 2, uneven: front}}
      - {stored: "l.{layer}.norm"}
      - {stored: head, tie: emb, pp: last, tp: {split: 0}, pad: {size: vocab, multiple: 2 * tp}}
"""


def laid_out(whole, groups, tp, sizes):
    files, layers = {}, iter(range(sum(sizes)))
    rows = pad(whole["emb"], (0, 0, 0, -len(whole["emb"]) % (2 * tp))).chunk(tp)
    for pp, size in enumerate(sizes):
        models = [{"emb": rows[rank]} if pp == 0 else {} for rank in range(tp)]
        for at, layer in zip(range(size), layers, strict=False):
            qkv = interleaved([whole[f"l.{layer}.{part}"] for part in "qkv"], groups).unflatten(0, (groups, -1))
            mlp = by_sections(whole[f"l.{layer}.mlp"], len(whole[f"l.{layer}.mlp"]) // 2, lambda s: s.tensor_split(tp))
            for model, own, columns in zip(models, qkv.tensor_split(tp), mlp, strict=True):
                model |= {f"l.{at}.qkv": own.flatten(0, 1), f"l.{at}.mlp": columns.T}
                model[f"l.{at}.norm"] = whole[f"l.{layer}.norm"]
        for rank, model in enumerate(models):
            files[f"{pp}/{rank}.pt"] = model | ({"head": rows[rank]} if pp == len(sizes) - 1 else {})
    return files


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.data(), *[st.integers(1, most) for most in (4, 3, 9, 5)])
def test_any_layout_to_whole_to_any_other(tmp_path_factory, data, layers, groups, vocab, hidden):
    def layout():
        cuts = [0, *sorted(data.draw(st.lists(st.integers(0, layers), max_size=2))), layers]
        return data.draw(st.integers(1, 4)), [cuts[at + 1] - cuts[at] for at in range(len(cuts) - 1)]

    parts = {"q": (2 * groups, 2), "k": (groups, 2), "v": (groups, 2), "mlp": (2 * hidden, 3), "norm": (2,)}
    whole = indexed_as({"emb": (vocab, 2)} | {f"l.{at}.{p}": s for at in range(layers) for p, s in parts.items()})
    whole["head"], folder, config = whole["emb"], tmp_path_factory.mktemp("layouts"), {"vocab": vocab, "groups": groups}
    tp, sizes = layout()
    files = {
        path: trained(model, config=config, tp=tp, pp=len(sizes))
        for path, model in laid_out(whole, groups, tp, sizes).items()
    }
    found, _ = gathered(folder, MODEL_SPEC, files)
    assert_same_state(found, trained(whole))

    (tp, sizes), spec = layout(), spec_in(folder, MODEL_SPEC)
    wanted, source = laid_out(whole, groups, tp, sizes), save(folder / "a", files)
    to = {"tp": tp, "pp": len(sizes), "sizes": sizes}
    waypost.convert(source, folder / "b", to="torch", spec=spec, to_spec=spec, to_settings=to)
    for written in (load_all(folder / "b"), scattered(folder, MODEL_SPEC, found, **to)[0]):
        assert written.keys() == wanted.keys()
        for path, model in wanted.items():
            assert_same_state(written[path], trained(model))
