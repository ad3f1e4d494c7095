"""Each release of the real TorchTitan, on two ranks, continues what transformers trained, and the other way round."""

import pytest
import torch
from safetensors.torch import save_file

import waypost
from tests.frameworks.torchtitan_ranks import describe_flavors, load_and_train, train_and_save
from tests.ranks import run_ranks
from tests.reshard import torchtitan_cases as cases
from tests.reshard.hf_cases import TOKENS, loaded, tiny
from tests.reshard.torchtitan_cases import assert_close, options_for
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.spec import ParameterValues, parse_spec

ALL = [(release, name) for release in cases.RELEASES for name in cases.models_of(release)]
# The optimizer of the swiglu override is not written, and transformers has no averaged weights to give.
WRITTEN = [(release, name) for release, name in ALL if "swiglu" not in name and "ema" not in name]


def same_model(name):
    """transformers' model with the settings of the tiny one of TorchTitan's."""
    rope = {"rope_type": "default", "rope_theta": cases.THETA}
    options = {"intermediate_size": cases.HIDDEN, "tie_word_embeddings": "tied" in name}
    if "llama" in name:
        rope |= {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        rope |= {"original_max_position_embeddings": 8192}
        return tiny("llama", **options, rope_parameters=rope, rms_norm_eps=1e-5, max_position_embeddings=131072)
    options |= {"head_dim": cases.QWEN_HEAD_WIDTH, "rope_parameters": rope}
    if "moe" not in name:
        return tiny("qwen3", **options)
    experts = {"num_experts": cases.EXPERTS, "num_experts_per_tok": cases.TOP_K, "norm_topk_prob": True}
    return tiny("qwen3_moe", **options, **experts, moe_intermediate_size=cases.EXPERT_HIDDEN)


class Release:
    """All of a release's runs share two sets of ranks, since importing it takes longer than the rest."""

    def __init__(self, release, folder):
        self.folder, self.trained, jobs = folder, {}, {}
        self.logits = run_ranks(2, train_and_save, release, cases.models_of(release), folder, timeout=140)[0]
        for name in (name for one, name in WRITTEN if one == release):
            jobs |= self._export(name, {"release": release, "fuse_qkv": "unfused" not in name})
        self.results = run_ranks(2, load_and_train, release, jobs, timeout=140)[0]

    def _export(self, name, settings):
        model, out, step = same_model(name), self.folder / "out" / name, f"step-{cases.STEP}"
        optimizer = torch.optim.AdamW(model.named_parameters(), **cases.ADAMW)
        for _ in range(cases.STEP):
            cases.train(optimizer, model(TOKENS).logits)
        model.save_pretrained(out / "hf")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out / "state.pt")
        logits = model(TOKENS).logits
        cases.train(optimizer, logits)
        self.trained[name] = model, logits

        options = {"to": "torchtitan", "to_settings": settings}
        waypost.convert(out / "hf", out / "seed/step-0", **options)
        waypost.convert(out / "state.pt", out / "run" / step, config=out / "hf", **options)
        waypost.convert(self.folder / name / step, out / "own", to="sharded", **options_for(name))
        waypost.convert(out / "own", out / "back" / step, **options)
        return {
            (name, "seed"): (name, out / "seed", {}),
            (name, "initial"): (name, out / "empty", {"initial_load_path": str(out / "run" / step)}),
            (name, "run"): (name, out / "run", {"exclude_from_loading": ["dataloader"]}),
            (name, "back"): (name, out / "back", {}),
        }


@pytest.fixture(scope="module")
def of(tmp_path_factory):
    made = {}

    def release_named(release):
        if release not in made:
            made[release] = Release(release, tmp_path_factory.mktemp(release))
        return made[release]

    return release_named


@pytest.mark.parametrize(("release", "name"), [case for case in ALL if "balanced" not in case[1]])
def test_transformers_continues_what_torchtitan_trained(of, release, name, tmp_path):
    cases.assert_carries_on(of(release).folder / name / f"step-{cases.STEP}", name, of(release).logits, tmp_path)


@pytest.mark.parametrize(("release", "name"), WRITTEN)
def test_torchtitan_loads_a_model_of_transformers(of, release, name):
    for how in ("seed", "initial"):
        found = of(release).results[name, how]
        assert_close(found["logits"], of(release).trained[name][1])
        assert found["step"] == 0


@pytest.mark.parametrize(("release", "name"), WRITTEN)
def test_torchtitan_continues_what_transformers_trained(of, release, name, tmp_path):
    found, (model, logits) = of(release).results[name, "run"], of(release).trained[name]
    assert_close(found["logits"], logits)
    assert found["step"] == found["last_epoch"] == cases.STEP
    model.config.save_pretrained(tmp_path)
    save_file(found["next"], tmp_path / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(loaded(tmp_path).state_dict(), model.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("release", "name"), WRITTEN)
def test_a_run_resumes_exactly_after_a_stay_in_another_format(of, release, name):
    assert torch.equal(of(release).results[name, "back"]["next_logits"], of(release).logits[f"{name}/next"])


@pytest.mark.parametrize("release", cases.RELEASES)
def test_a_flavor_stands_for_the_releases_own_settings(release):
    flavors = run_ranks(1, describe_flavors, release)[0]
    assert len(flavors) >= 13
    for (family, flavor), (shown, expected) in flavors.items():
        settings = shown | {"flavor": flavor, "ffn": "fused" if release >= "0.4" else "split"}
        values = ParameterValues(parse_spec(spec_text(f"torchtitan-{family}")), {}, settings, writing=False)
        values.require()
        if flavor == "235B-A22B":
            assert not values.knows("rope_theta")
            del expected["rope_theta"]
        assert {name: values[name] for name in expected} == expected, flavor
