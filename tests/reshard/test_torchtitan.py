"""The spec torchtitan-llama, against a reference model that rotates adjacent rows as complex numbers."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.nn import functional

import waypost
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.hf_cases import TOKENS, assert_loads_as, is_tied, json_in, loaded, named, randomised, tiny
from waypost.errors import MismatchError, SpecError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SPEC = "torchtitan-llama"
VOCABULARY, WIDTH, HIDDEN, HEADS, GROUPS, HEAD_WIDTH, THETA, EPS = 61, 32, 37, 4, 2, 8, 500.0, 1e-5
SETTINGS = {"n_heads": HEADS, "n_kv_heads": GROUPS, "rope_theta": THETA, "norm_eps": EPS, "use_scaled_rope": False}


def linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Block(nn.Module):
    def __init__(self, qkv):
        super().__init__()
        narrow, self.qkv = GROUPS * HEAD_WIDTH, qkv
        apart = linears(wq=(WIDTH, WIDTH), wk=(WIDTH, narrow), wv=(WIDTH, narrow))
        fused = linears(wqkv=(WIDTH, WIDTH + 2 * narrow))
        self.attention = linears(wo=(WIDTH, WIDTH))
        self.attention.update(apart if qkv == "attention" else {"qkv_linear": fused if qkv == "fused" else apart})
        self.feed_forward = linears(w1=(WIDTH, HIDDEN), w2=(HIDDEN, WIDTH), w3=(WIDTH, HIDDEN))
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH, EPS), nn.RMSNorm(WIDTH, EPS)

    def heads_of(self, x):
        holder = self.attention if self.qkv == "attention" else self.attention.qkv_linear
        if self.qkv == "fused":
            groups = holder.wqkv(x).unflatten(-1, (GROUPS, -1, HEAD_WIDTH))
            return groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        return [holder[name](x).unflatten(-1, (-1, HEAD_WIDTH)) for name in ("wq", "wk", "wv")]

    def forward(self, x, turns):
        q, k, v = self.heads_of(self.attention_norm(x))
        q, k = (torch.view_as_real(torch.complex(t[..., ::2], t[..., 1::2]) * turns).flatten(2) for t in (q, k))
        q, k, v = (t.transpose(0, 1) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.attention.wo(mixed.transpose(0, 1).flatten(1))
        mlp, normed = self.feed_forward, self.ffn_norm(x)
        return x + mlp.w2(functional.silu(mlp.w1(normed)) * mlp.w3(normed))


class Titan(nn.Module):
    def __init__(self, qkv="attention", head="output", tied=False, slowed=None):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block(qkv) for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH, EPS), head
        self.add_module(head, nn.Linear(WIDTH, VOCABULARY, bias=False))
        if tied:
            self.get_submodule(head).weight = self.tok_embeddings.weight
        rates = THETA ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        angles = torch.outer(torch.arange(TOKENS.shape[1]), slowed(rates) if slowed else rates)
        self.register_buffer("freqs_cis", torch.exp(1j * angles))
        randomised(self)

    def forward(self, tokens):
        x = self.tok_embeddings(tokens[0])
        for layer in self.layers:
            x = layer(x, self.freqs_cis[:, None])
        return self.get_submodule(self.head)(self.norm(x))[None]


def assert_same_logits(titan, model):
    torch.testing.assert_close(model(TOKENS).logits, titan(TOKENS), atol=1e-4, rtol=1e-4)


def saved(titan, tmp_path):
    dcp.save(titan.state_dict(), checkpoint_id=tmp_path / "dcp")
    return tmp_path / "dcp"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("qkv", "head"), [("attention", "output"), ("qkv_linear", "lm_head"), ("fused", "lm_head")])
def test_transformers_gives_the_same_logits_and_the_way_back_is_exact(qkv, head, tied, tmp_path):
    titan = Titan(qkv, head, tied)

    report = waypost.convert(saved(titan, tmp_path), tmp_path / "hf", to="hf", spec=SPEC, settings=SETTINGS)

    assert_same_logits(titan, model := loaded(tmp_path / "hf"))
    assert is_tied(model) == tied
    assert "model/freqs_cis" in [left.name for left in report.left_behind]
    waypost.convert(tmp_path / "hf", tmp_path / "back", to="dcp", spec=SPEC, settings={"qkv": qkv, "head": head})
    expected = {name: tensor for name, tensor in named(titan).items() if name != "model/freqs_cis"}
    assert tensors_of(tmp_path / "back").keys() == expected.keys()
    assert_same_bits(tensors_of(tmp_path / "back"), expected)


def test_a_model_of_transformers_runs_as_titan(tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": HEADS, "head_dim": HEAD_WIDTH}
    model = tiny("llama", **sizes, rope_theta=THETA, rms_norm_eps=EPS)
    model.save_pretrained(tmp_path / "hf")
    waypost.convert(tmp_path / "hf", tmp_path / "titan.pt", to="torch", spec=SPEC, only="model")
    titan = Titan()
    titan.load_state_dict(torch.load(tmp_path / "titan.pt") | {"freqs_cis": titan.freqs_cis})
    assert_same_logits(titan, model)

    dcp_folder = saved(titan, tmp_path)
    waypost.convert(dcp_folder, tmp_path / "again", to="hf", spec=SPEC, config=tmp_path / "hf")
    assert_loads_as(tmp_path / "again", model)
    with pytest.raises(MismatchError, match="--spec torchtitan-llama"):
        waypost.convert(dcp_folder, tmp_path / "no", to="hf", config=tmp_path / "hf")
    with pytest.raises(MismatchError, match=r"config\.json has rms_norm_eps 1e-05, and the spec 0\.1"):
        waypost.convert(
            dcp_folder, tmp_path / "no", to="hf", spec=SPEC, config=tmp_path / "hf", settings={"norm_eps": 0.1}
        )
    with pytest.raises(MismatchError, match="n_kv_heads is set to 1, and by the checkpoint it is 2"):
        waypost.convert(
            dcp_folder, tmp_path / "no", to="hf", spec=SPEC, config=tmp_path / "hf", settings={"n_kv_heads": 1}
        )


def test_metas_params_json_and_scaled_rotary(tmp_path):
    def slowed(rates):
        kept = ((rates * 64 / (2 * torch.pi) - 1) / (4 - 1)).clamp(0, 1)
        return rates * (kept + (1 - kept) / 8)

    torch.save((titan := Titan(slowed=slowed)).state_dict(), source := tmp_path / "consolidated.00.pth")
    params = SETTINGS | {"dim": WIDTH, "n_layers": 2, "vocab_size": -1, "multiple_of": 1, "use_scaled_rope": True}
    (tmp_path / "params.json").write_text(json.dumps(params))
    options = {"to": "hf", "spec": SPEC, "config": tmp_path}
    with pytest.raises(SpecError, match="--set scaling_factor="):
        waypost.convert(source, tmp_path / "hf", **options)
    settings = {"scaling_factor": 8, "original_max_position_embeddings": 64}
    waypost.convert(source, tmp_path / "hf", settings=settings, **options)
    assert_same_logits(titan, loaded(tmp_path / "hf"))
    assert json_in(tmp_path / "hf/config.json")["vocab_size"] == VOCABULARY
    scaling = contents_of(source, spec=SPEC, config=tmp_path / "hf").config["rope_scaling"]
    assert scaling == json_in(tmp_path / "hf/config.json")["rope_scaling"]


def test_training_carries_on_in_transformers_with_the_optimizers_state(tmp_path):
    def train(optimizer, logits):
        optimizer.zero_grad()
        functional.cross_entropy(logits[0], TOKENS[0].roll(-1)).backward()
        optimizer.step()

    optimizer = torch.optim.AdamW((titan := Titan()).parameters(), lr=0.01, eps=1e-5)
    train(optimizer, titan(TOKENS))
    flat = get_optimizer_state_dict(titan, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    state = titan.state_dict() | {"optimizer": flat, "train_state": {"step": torch.tensor(1)}}
    dcp.save(state, checkpoint_id=tmp_path / "step-1")

    report = waypost.convert(tmp_path / "step-1", tmp_path / "zarr", to="zarr", spec=SPEC, settings=SETTINGS)
    waypost.convert(tmp_path / "zarr", tmp_path / "hf", to="hf")
    resumed = torch.optim.AdamW((model := loaded(tmp_path / "hf")).parameters())
    waypost.load(tmp_path / "zarr", into={"model": model, "optimizer": resumed})
    train(optimizer, titan(TOKENS))
    train(resumed, model(TOKENS).logits)

    assert report.step == 1
    assert_same_logits(titan, model)


@pytest.mark.parametrize("unknown", [name for name in SETTINGS if name != "n_kv_heads"])
def test_what_the_files_do_not_say_is_asked_for(unknown, tmp_path):
    settings = {name: value for name, value in SETTINGS.items() if name != unknown}
    with pytest.raises(SpecError, match=f"--set {unknown}="):
        waypost.convert(saved(Titan(), tmp_path), tmp_path / "hf", to="hf", spec=SPEC, settings=settings)


def test_a_wrong_count_of_heads_is_refused_where_the_shapes_show_it(tmp_path):
    with pytest.raises(MismatchError, match="k_proj"):
        waypost.convert(
            saved(Titan(), tmp_path), tmp_path / "hf", to="hf", spec=SPEC, settings=SETTINGS | {"n_kv_heads": HEADS}
        )


def test_another_architecture_with_llamas_names_is_refused(tmp_path):
    tiny("gemma").save_pretrained(tmp_path / "hf")
    with pytest.raises(UnsupportedError, match="model_type is not llama"):
        waypost.convert(tmp_path / "hf", tmp_path / "dcp", to="dcp", spec=SPEC)
