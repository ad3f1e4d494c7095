"""Every kind of tensor and value comes back exactly, or is refused at the first save by its path."""

import json
import random
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import waypost
from tests.checkpoint.training import adamw_state, assert_same, bytes_of, train
from tests.universal_format.reference_reader import DTYPES, Newest
from waypost.checkpoint.state.values import decode_value, encode_value

pytestmark = pytest.mark.filterwarnings(
    "ignore:ComplexHalf support", "ignore:Sparse", "ignore:The PyTorch API of nested"
)

FORMS = {
    "matrix": lambda tensor: tensor,
    "scalar": lambda tensor: tensor[1, 1],
    "empty": lambda tensor: tensor[:0],
    "transposed": lambda tensor: tensor.T,
    "strided": lambda tensor: tensor[1::2, ::3],
    "conjugate": lambda tensor: tensor.conj(),
}
TEXT = st.text(st.characters(exclude_categories=()), max_size=4) | st.sampled_from(["$", "v", "a/b", ""])
KEYS = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=4) | st.floats(allow_nan=False)
LEAVES = (
    KEYS
    | st.floats()
    | st.complex_numbers()
    | st.sampled_from([1 << 63, -(1 << 63), 1 << 200, range(1, 9, 2), Path("a/é"), bytearray(b"\0"), torch.Size([2])])
    | st.sampled_from([torch.bfloat16, torch.device("cuda:1"), np.True_, np.uint64(2**64 - 1), np.float16("inf")])
    | st.floats(width=32).map(np.float32)
    | st.lists(st.floats(), min_size=17, max_size=18)
    | st.lists(st.integers(-(1 << 64), 1 << 64), min_size=17, max_size=18)
    | st.sets(KEYS, max_size=3)
    | st.frozensets(KEYS, max_size=3)
)


def containers(items, keys):
    lists, dicts = st.lists(items, max_size=3), st.dictionaries(keys, items, max_size=3)
    kinds = [lists.map(tuple), lists.map(lambda found: deque(found, 5)), dicts.map(OrderedDict)]
    return st.one_of(lists, dicts, *kinds, dicts.map(lambda found: defaultdict(list, found)))


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def every_tensor(rows=4):
    def random_bits(name):
        data = torch.randint(2 if name == "bool" else 256, (rows, 6 * DTYPES[name][0]), dtype=torch.uint8)
        return data.view(getattr(torch, name))

    return {name: {form: make(random_bits(name)) for form, make in FORMS.items()} for name in DTYPES}


@pytest.mark.parametrize("rows", [4, 3000])
def test_every_dtype_in_every_form_comes_back_by_every_path(tmp_path, rows):
    torch.manual_seed(0)
    saved, live = every_tensor(rows), every_tensor(rows)
    with waypost.Checkpointer(tmp_path, saved) as checkpointer:
        checkpointer.save(1)
    assert_same(waypost.load(tmp_path), saved)
    waypost.load(tmp_path, into={name: dict(forms) for name, forms in live.items()})
    assert_same(live, saved)
    opened = waypost.open(tmp_path)
    for name, forms in saved.items():
        assert_same(opened.read(f"{name}/strided", (slice(1, 2), slice(1, 2))), forms["strided"][1:2, 1:2])


def test_other_readers_see_the_same_bytes(tmp_path):
    state = adamw_state()
    train(state, 1)
    tensors = every_tensor()
    waypost.save(tmp_path, state | tensors)
    expected = {f"{name}/{form}": tensor for name, forms in tensors.items() for form, tensor in forms.items()}
    expected |= {f"model/{name}": tensor for name, tensor in state["model"].state_dict().items()}
    expected["optimizer/last.bias/exp_avg"] = state["optimizer"].state[state["model"].last.bias]["exp_avg"]
    stock = {}
    for file in tmp_path.rglob("*.safetensors"):
        stock |= safetensors.torch.load_file(file)
    reference = Newest(tmp_path)
    for name, tensor in expected.items():
        assert reference.tensor(name).tobytes() == bytes_of(tensor), name
        if tensor.numel() and name != "model/last.weight":
            assert bytes_of(stock[name]) == bytes_of(tensor), name
    assert reference.entries()["model/last.weight"]["alias_of"] == "model/first.weight"


@examples(200)
@given(st.recursive(LEAVES, lambda items: containers(items, KEYS | st.tuples(KEYS)), max_leaves=8))
def test_plain_values_survive_json(value):
    assert_same(decode_value(json.loads(json.dumps(encode_value(value), allow_nan=False)), "x"), value)


ARRAYS = st.integers(0, 2).map(torch.arange) | st.integers(0, 2).map(np.ones)
PATH_KEYS = st.integers(-2, 2) | st.sampled_from(["", "$", "é", "a/b", "a.b", "param_groups", "#extra", "*"])


@examples(40)
@given(value=st.recursive(LEAVES | ARRAYS, lambda items: containers(items | ARRAYS, PATH_KEYS), max_leaves=8))
def test_values_mixed_with_tensors_survive_a_save(tmp_path_factory, value):
    root, fresh = tmp_path_factory.mktemp("root"), {"x": None}
    waypost.save(root, {"x": value})
    waypost.load(root, into=fresh)
    assert_same([waypost.load(root), fresh], [{"x": value}] * 2)


def nested(depth, wrap, value=1):
    return value if depth == 0 else wrap(nested(depth - 1, wrap, value))


def test_awkward_values_come_back(tmp_path):
    state = {
        7: {1: (1, [2.0, -0.0]), (1, "a"): float("-inf"), "$": {"$": "float", "v": "inf"}},
        "numbers": [1e308, 5e-324, 1e16, float("nan"), -(1 << 63), 1 << 63],
        "objects": [Counter("aab"), Namespace(a=(1,)), SimpleNamespace(b=None), "\ud800"],
        "arrays": [np.array(1.5), np.arange(6).reshape(2, 3).T, np.zeros((0, 2), bool), np.ones(2, np.complex128)],
        "sparse": [
            torch.eye(2).to_sparse(),
            torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)),
            torch.zeros(2).to_sparse(),
        ],
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
        "deep": [nested(60, lambda value: {1: value}), nested(60, lambda value: (value,), torch.ones(1))],
    }
    waypost.save(tmp_path, state)
    assert_same(waypost.load(tmp_path), state)


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


UNSTORABLE = {
    "object": object,
    "function": lambda: len,
    "subclass": lambda: type("Count", (int,), {})(1),
    "loop": holding_itself,
    "factory": lambda: defaultdict(lambda: 1),
    "tensor-in-set": lambda: {torch.ones(1)},
    "float-key": lambda: {0.5: torch.ones(1)},
    "same-name": lambda: {1: torch.ones(1), "1": torch.zeros(1)},
    "same-path": lambda: {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    "strings": lambda: np.array(["a"]),
    "masked": lambda: np.ma.masked_array([1], [True]),
    "meta": lambda: torch.empty(1, device="meta"),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "bits": lambda: torch.empty(1, dtype=torch.bits8),
    "lazy": lambda: torch.nn.LazyLinear(1),
    "entropy": random.SystemRandom,
}


@pytest.mark.parametrize("make", UNSTORABLE.values(), ids=UNSTORABLE)
def test_what_cannot_be_stored_is_refused_by_its_path(tmp_path, make):
    with pytest.raises(waypost.StateError, match="outer/inner/1"):
        waypost.save(tmp_path, {"outer": {"inner": [0, make()]}})
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.parametrize(
    ("tag", "payload"),
    [
        ("eval", "1"),
        (["tuple"], []),
        ("dtype", "load"),
        ("device", "nowhere"),
        ("numpy", ["object_", 1]),
        ("numpy", ["void", 1 << 40]),
        ("numpy", ["uint8", 300]),
        ("defaultdict", ["print", []]),
        ("bytearray", 1 << 40),
        ("dict", [[[], 1]]),
        ("range", [0, 1, 0]),
        ("deque", [-1, []]),
        ("sparse_coo", ["ab", 1]),
        ("object", ["class", "Popen", []]),
        ("object", ["dataclass", "Stats", [[1, 2]]]),
        ("tuple", nested(400, lambda value: [value])),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_hostile_value_is_refused_by_name(tag, payload):
    with pytest.raises(waypost.CorruptError, match="cannot decode some/name"):
        decode_value({"$": tag, "v": payload}, "some/name")
