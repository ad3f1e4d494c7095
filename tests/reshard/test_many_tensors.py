"""Models of very many small tensors: how many reads, calls and bytes of memory their conversion takes."""

import gc
import threading
import tracemalloc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import waypost
from tests.reshard.cases import assert_same_bits, contents_of
from tests.reshard.conversions import ONE_THREAD, small_parts
from waypost.errors import CorruptError, MismatchError
from waypost.reshard.diff import compare
from waypost.reshard.execute.plan import ConversionRequest, make_plan
from waypost.reshard.files import filling
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.universal_format.storage import LocalStorage
from waypost.universal_format.storage.s3 import S3Storage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STACKS = """
rules:
  - stored: ["{layer}.experts.{e}.gate", "{layer}.experts.{e}.up"]
    name: "{layer}.gate_up"
    stack: e
  - stored: "{layer}.experts.{e}.down"
    name: "{layer}.down"
    stack: e
"""
RANKS = """
files: tp{tp}_ep{ep}.pt
parameters: {experts: {}}
numbers:
  e: {count: experts, over: ep}
rules:
  - {stored: "{layer}.experts.{e}.down", tp: {split: 1}}
  - {stored: "{layer}.experts.{e}.{kind:gate|up}", tp: {split: 0}}
"""


def experts(count, layers=2, rows=4):
    generator = torch.Generator().manual_seed(0)
    return {
        f"{layer}.experts.{e}.{kind}": torch.rand(rows, 6, generator=generator)
        for layer in range(layers)
        for e in range(count)
        for kind in ("gate", "up", "down")
    }


def stacked(weights, count, layers=2):
    def stack(layer, kind):
        return torch.stack([weights[f"{layer}.experts.{e}.{kind}"] for e in range(count)])

    made = {f"{at}.gate_up": torch.cat([stack(at, "gate"), stack(at, "up")], 1) for at in range(layers)}
    return made | {f"{at}.down": stack(at, "down") for at in range(layers)}


def written(path):
    return {name.removeprefix("model/"): tensor for name, tensor in load_file(path).items()}


def saved_as(kind, weights, path):
    if kind == "safetensors":
        save_file(weights, path)
    elif kind == "torch":
        torch.save(weights, path)
    elif kind == "dcp":
        dcp.save({"model": weights}, checkpoint_id=path, no_dist=True)
    else:
        waypost.save(path, {"model": weights})
    return path


@pytest.fixture
def stacks(tmp_path):
    (path := tmp_path / "stacks.yaml").write_text(STACKS)
    return path


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a local file."""
    sizes, read_into = [], LocalStorage.read_into

    def counting(storage, path, start, buffers):
        sizes.append(sum(map(len, buffers)))
        read_into(storage, path, start, buffers)

    monkeypatch.setattr(LocalStorage, "read_into", counting)
    return sizes


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp", "sharded"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_experts_are_stacked_and_unstacked_with_a_few_reads(tmp_path, stacks, reads, kind, dtype):
    apart = experts(100)
    together = stacked(apart, 100)
    for way, source, expected in (("spec", apart, together), ("to_spec", together, apart)):
        path = saved_as(kind, source, tmp_path / way)
        reads.clear()
        waypost.convert(path, out := tmp_path / f"{way}.out", to="safetensors", dtype=dtype, **{way: stacks})
        assert len(reads) < 50
        assert_same_bits(written(out), {name: one.half() if dtype else one for name, one in expected.items()})


def test_load_and_diff_take_a_few_reads(tmp_path, reads):
    apart = experts(100)
    first = saved_as("torch", apart, tmp_path / "a.pt")
    second = saved_as("safetensors", apart | {"1.experts.57.up": torch.zeros(4, 6)}, tmp_path / "b.safetensors")
    into = {name: torch.zeros_like(tensor) for name, tensor in apart.items()}
    waypost.load(first, into={"model": into})
    assert_same_bits(into, apart)
    found = compare(contents_of(first), contents_of(second), (), None)
    assert (found.identical, [one.name for one in found.differences]) == (599, ["model/1.experts.57.up"])
    assert len(reads) < 50


def test_a_stack_larger_than_what_is_read_ahead_is_read_once(tmp_path, stacks, reads, monkeypatch):
    small_parts(monkeypatch, 1 << 18)
    monkeypatch.setattr(filling, "AHEAD_BYTES", 1 << 16)
    monkeypatch.setattr(filling, "_MIN_CUT_BYTES", 1 << 13)
    apart = experts(100, rows=100)
    source = saved_as("torch", apart, tmp_path / "in.pt")
    waypost.convert(source, tmp_path / "out", to="safetensors", spec=stacks)
    assert_same_bits(written(tmp_path / "out"), stacked(apart, 100))
    assert len(reads) < len(apart) / 4
    assert sum(reads) < 2.5 * source.stat().st_size  # a request reads past the other matrices of its experts


def test_damage_is_found_in_a_small_tensor_of_which_each_rank_takes_a_part(tmp_path):
    (spec := tmp_path / "ranks.yaml").write_text(RANKS)
    apart = experts(4)
    data = bytearray(saved_as("torch", apart, source := tmp_path / "in.pt").read_bytes())
    data[data.index(apart["1.experts.2.up"].numpy().tobytes()) + 90] ^= 1
    source.write_bytes(data)
    with pytest.raises(CorruptError, match="CRC"):
        waypost.convert(source, tmp_path / "out", to="torch", to_spec=spec, to_settings={"tp": 2, "experts": 4})


def test_an_expert_comes_from_its_own_file_after_a_stack_and_a_cast(tmp_path, stacks):
    (spec := tmp_path / "ranks.yaml").write_text(
        STACKS.replace("rules:", "files: ep{ep}.pt\nparameters: {n: {}}\nnumbers: {e: {count: n, over: ep}}\nrules:")
    )
    (folder := tmp_path / "ranks").mkdir()
    for rank in range(2):
        torch.save({name: one + rank for name, one in experts(2).items()}, folder / f"ep{rank}.pt")
    options = {"spec": spec, "to_spec": stacks, "settings": {"n": 4}, "dtype": "float16", "dry_run": True}
    report = waypost.convert(folder, tmp_path / "out", to="safetensors", **options)
    sources = {one.name: one.sources for one in report.tensors}
    assert (sources["model/1.experts.1.up"], sources["model/1.experts.2.up"]) == (["ep0.pt"], ["ep1.pt"])


def with_adam(weights):
    state = {
        name: {"step": torch.tensor(3.0), "exp_avg": one + 1, "exp_avg_sq": one + 2} for name, one in weights.items()
    }
    return {"model": weights, "optimizer": {"state": state, "param_groups": [{"params": list(weights), "lr": 0.1}]}}


def test_steps_that_are_stacked_and_unstacked_must_agree(tmp_path, stacks):
    torch.save(state := with_adam(experts(5)), tmp_path / "in.pt")
    waypost.convert(tmp_path / "in.pt", tmp_path / "out.pt", to="torch", spec=stacks, to_spec=stacks)
    steps = [slots["step"] for slots in torch.load(tmp_path / "out.pt")["optimizer"]["state"].values()]
    assert [step.item() for step in steps] == [3] * 30
    assert len({step.data_ptr() for step in steps}) == 30
    state["optimizer"]["state"]["1.experts.3.up"]["step"] += 1
    torch.save(state, tmp_path / "in.pt")
    with pytest.raises(MismatchError, match="should be the same"):
        waypost.convert(tmp_path / "in.pt", tmp_path / "other.pt", to="torch", spec=stacks, to_spec=stacks)


def calls_of(work):
    """How many functions, of Python or of C, `work` calls on the threads that it starts."""
    calls = [0]

    def count(frame, event, argument):
        calls[0] += event in ("call", "c_call")

    threading.setprofile(count)
    try:
        work()
    finally:
        threading.setprofile(None)
    return calls[0]


@pytest.mark.parametrize("to", ["safetensors", "torch", "dcp", "sharded"])
def test_the_work_grows_in_proportion_to_the_experts(tmp_path, stacks, to):
    def calls_for(count):
        torch.save(with_adam(experts(count, layers=1)), source := tmp_path / f"{count}.pt")
        options = {"spec": stacks, "to_spec": stacks, "dtype": "float16", "memory": ONE_THREAD}
        return calls_of(lambda: waypost.convert(source, tmp_path / f"{count}.out", to=to, **options))

    _, few, more, most = map(calls_for, (2, 10, 40, 70))  # the first one imports
    assert most - more < 1.05 * (more - few)


@pytest.mark.parametrize("to", ["safetensors", "torch", "dcp"])
def test_a_plan_takes_little_memory_for_each_tensor(tmp_path, stacks, to):
    source = saved_as("safetensors", apart := experts(500), tmp_path / "in.safetensors")
    spec = spec_text(stacks)
    request = ConversionRequest(str(source), str(tmp_path / "out"), ReadOptions(spec=spec), WriteOptions(to, spec))
    make_plan(request)
    tracemalloc.start()
    try:
        make_plan(request)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2500 * len(apart)  # which is 225 MB for 90,000


def test_the_garbage_collector_is_left_as_it_was(tmp_path):
    source, frozen = saved_as("safetensors", experts(1), tmp_path / "in"), gc.get_freeze_count()
    waypost.convert(source, tmp_path / "out", to="torch")
    with pytest.raises(waypost.WaypostError, match="already exists"):
        waypost.convert(source, tmp_path / "out", to="torch")
    assert gc.isenabled()
    assert gc.get_freeze_count() <= frozen


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_from_s3_close_tensors_share_a_request(tmp_path, stacks, s3_server, s3_root, monkeypatch, kind):
    apart, requests, read_into = experts(100), [], S3Storage.read_into
    data = saved_as(kind, apart, tmp_path / "in").read_bytes()
    s3_server.client.put_object(Bucket=s3_server.bucket, Key=s3_server.key_of(f"{s3_root}/in"), Body=data)
    monkeypatch.setattr(S3Storage, "read_into", lambda *arguments: requests.append(1) or read_into(*arguments))
    waypost.convert(f"{s3_root}/in", tmp_path / "out", to="safetensors", spec=stacks)
    assert_same_bits(written(tmp_path / "out"), stacked(apart, 100))
    assert len(requests) < 20


def test_from_s3_distant_tensors_are_requested_at_once(tmp_path, s3_server, s3_root, monkeypatch):
    weights = {f"{at}.{kind}": torch.rand(size) for at in range(8) for kind, size in (("a", 1001), ("b", 80_000))}
    data = saved_as("safetensors", weights, tmp_path / "in").read_bytes()
    s3_server.client.put_object(Bucket=s3_server.bucket, Key=s3_server.key_of(f"{s3_root}/in"), Body=data)
    (spec := tmp_path / "spec.yaml").write_text('rules: [{stored: "{at}.a"}, {stored: "{at}.b", drop: true}]')
    all_eight, waited, read_into = threading.Barrier(8, timeout=60), [], S3Storage.read_into

    def in_step(storage, path, start, buffers):
        if sum(map(len, buffers)) == 4004:
            waited.append(all_eight.wait())
        read_into(storage, path, start, buffers)

    monkeypatch.setattr(S3Storage, "read_into", in_step)
    waypost.convert(f"{s3_root}/in", tmp_path / "out", to="safetensors", spec=spec, memory=ONE_THREAD)
    assert len(waited) == 8
    assert_same_bits(written(tmp_path / "out"), {name: one for name, one in weights.items() if name.endswith("a")})
