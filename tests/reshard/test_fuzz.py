"""Damaged and hostile files give a result or one of waypost's errors, and run nothing.

WAYPOST_FUZZ_ROUNDS makes the seeded runs longer.
"""

import io
import json
import os
import pickle
import pickletools
import random
import shutil
import struct
import sys
import tracemalloc
import zipfile
from argparse import Namespace
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

import waypost
from tests.reshard.cases import FOREIGN, checkpoint_of, contents_of
from waypost.errors import CorruptError, UnsupportedError, WaypostError
from waypost.reshard.files import state_dict_reader, unpickling
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.safetensors import read_safetensors
from waypost.reshard.files.state_dict_reader import sanitize
from waypost.reshard.files.torch_reader import read_pickle, read_torch
from waypost.reshard.files.torch_writer import PersistentId, PickleCall, PickleGlobal, pickled, torch_segments
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import Contents
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.storage import open_storage
from waypost.universal_format.values import DTypeName

ROUNDS = int(os.environ.get("WAYPOST_FUZZ_ROUNDS", 100))
ODD = [
    -1,
    0,
    1,
    3,
    1 << 31,
    1 << 40,
    1 << 62,
    1 << 70,
    0.5,
    None,
    True,
    "",
    "a",
    "../x",
    "model",
    "\ud800",
    [],
    [0],
    {},
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other, count = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 40])
        start, stop, new = rng.choice(
            [
                (at, at + 1, rng.randbytes(1)),
                (at, at + 1, rng.randbytes(1)),
                (at, at + count, rng.choice([b"\0", b"\xff", b"9"]) * count),
                (at, at + count, data[other : other + count]),
                (at, at, data[other : other + count]),
                (at, at + count, b""),
            ]
        )
        data[start:stop] = new
    return bytes(data)


def opcodes_of(data):
    starts = [at for _, _, at in pickletools.genops(data)]
    return [data[start:stop] for start, stop in zip(starts, [*starts[1:], len(data)], strict=True)]


def mutated_pickle(opcodes, rng):
    """Whole opcodes are swapped, mostly for their like, so that the damage gets past the parser."""
    opcodes = list(opcodes)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(opcodes))
        alike = [one for one in opcodes if one[:1] == opcodes[at][:1]]
        odd = pickled(rng.choice(ODD))[2:-1]
        opcodes[at] = rng.choice([rng.choice(alike)] * 3 + [odd, opcodes[at] + b"0" + odd, rng.choice(opcodes)])
    return b"".join(opcodes) if rng.random() < 0.9 else mutated(b"".join(opcodes), rng)


def mutated_json(value, rng):
    places, left = [], [value := json.loads(json.dumps(value))]
    while left:
        if isinstance(holder := left.pop(), dict | list):
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += [(holder, key) for key in keys]
            left += [holder[key] for key in keys]
    holder, key = rng.choice(places)
    alike = [other[at] for other, at in places if type(other[at]) is type(holder[key])]
    holder[key] = json.loads(json.dumps(rng.choice(rng.choice([ODD, alike]))))
    if rng.random() < 0.1:
        del holder[key]
    return value


def archive_of(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def small_state(**options):
    weight = torch.arange(12.0).reshape(3, 4)
    state = {
        "model": {"a": weight, "b": torch.nn.Parameter(weight.T[1:]), "c": weight.to(torch.float8_e5m2)},
        "optimizer": {"state": {0: {"step": 1, "exp_avg": weight + 1}}, "param_groups": [{"params": [0], "lr": 0.1}]},
        "rest": [np.arange(3), np.float32(1), io.BytesIO(b"a"), Namespace(a={1}), torch.Size([1]), range(2), 1j],
        "more": {(1, 2): torch.device("cpu"), "sparse": torch.eye(2).to_sparse(), "dtype": torch.int8},
        "step": 3,
    }
    torch.save(state, data := io.BytesIO(), **options)
    return data.getvalue()


def survives(attempt):
    """True if `attempt` gave a result, and False if it raised one of waypost's specific errors."""
    try:
        attempt()
    except WaypostError as error:
        # The plain class stands for an exception that nobody foresaw.
        assert type(error) is not WaypostError
        assert len(str(error)) < 2000
        return False
    return True


def use(path, read=read_torch):
    """Do everything with the file that a conversion would do."""
    found = sanitize(read(Folder(open_storage(path.parent)), path.name), (), Contents("", path.name))
    for _, tensor in tensors_in(found):
        tensor.read()
    torch_segments(found)


def fuzz(path, make, attempt, rounds=ROUNDS):
    outcomes = set()
    for seed in range(rounds):
        path.write_bytes(make(random.Random(seed)))
        try:
            outcomes.add(survives(attempt))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes == {True, False}


def plan(path):
    for to in ("torch", "safetensors", "sharded", "zarr"):
        survives(partial(waypost.convert, path, path.parent / "out", to=to, dry_run=True))


@pytest.mark.parametrize(
    "source", ["protocol 2", "protocol 5", "lightning_ckpt", "ds_zero2_bf16", "megatron_tp_per_rank"]
)
def test_damaged_pickles_in_sound_archives(tmp_path, source):
    if source.startswith("protocol"):
        members = members_of(small_state(pickle_protocol=int(source[-1])))
    else:
        members = members_of(min(checkpoint_of(source).rglob("*.*pt")).read_bytes())
    name, path = next(name for name in members if name.endswith("data.pkl")), tmp_path / "saved.pt"
    opcodes = opcodes_of(members[name])

    def attempt():
        use(path)
        plan(path)

    rounds = ROUNDS if source.startswith("protocol") else ROUNDS // 5
    fuzz(path, lambda rng: archive_of(members | {name: mutated_pickle(opcodes, rng)}), attempt, rounds)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_damaged_archives(tmp_path, zipped):
    data, path = small_state(_use_new_zipfile_serialization=zipped), tmp_path / "saved.pt"
    fuzz(path, lambda rng: mutated(data, rng), lambda: use(path), 3 * ROUNDS)


def test_damaged_dcp_metadata(tmp_path):
    opcodes, path = opcodes_of((checkpoint_of("dcp_hsdp_bf16") / ".metadata").read_bytes()), tmp_path / "pickle"
    fuzz(path, lambda rng: mutated_pickle(opcodes, rng), lambda: use(path, read_pickle), ROUNDS // 10)


def test_damaged_safetensors(tmp_path):
    data, path = min(checkpoint_of("hf_safetensors_sharded").glob("*.safetensors")).read_bytes(), tmp_path / "tensors"
    end = 8 + int.from_bytes(data[:8], "little")

    def make(rng):
        if rng.random() < 0.3:
            return mutated(data[:end], rng) + data[end:]
        header = json.dumps(mutated_json(json.loads(data[8:end]), rng)).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]

    fuzz(path, make, lambda: use(path, read_safetensors), 2 * ROUNDS)


def sealed(record):
    body = json.dumps({key: value for key, value in record.items() if key != "checksum"}).encode()[1:]
    return b'{"checksum":"' + checksum_of(body).encode() + b'",' + body


@pytest.mark.parametrize("form", ["waypost-0.1.0-torch-2.13.0/checkpoints/*", "zarr-0.1.0"])
def test_damaged_manifests_that_are_sealed_again(tmp_path, form):
    root = shutil.copytree(next(FOREIGN.parent.glob(form)), tmp_path / "checkpoint")
    manifest, index = (json.loads((root / name).read_text()) for name in ("manifest.json", "index-00000.json"))

    def make(rng):
        in_index = rng.random() < 0.4
        (root / "index-00000.json").write_bytes(data := sealed(mutated_json(index, rng) if in_index else index))
        pointing = json.loads(json.dumps(manifest).replace(index["checksum"], json.loads(data)["checksum"]))
        return sealed(pointing if in_index else mutated_json(pointing, rng))

    def attempt():
        plan(root)
        survives(lambda: waypost.convert(root, tmp_path / "out.pt", to="torch", overwrite=True))
        waypost.open(root).load()

    fuzz(root / "manifest.json", make, attempt, ROUNDS // 3)


def calls(marker):
    touch = f"open({str(marker)!r}, 'w')"
    importer = pickled(PickleCall("builtins.__import__", ("os",)))[2:-1]
    return {
        "os.system": pickled(PickleCall("os.system", (f"touch {marker}",)))[2:-1],
        "eval": pickled(PickleCall("builtins.eval", (touch,)))[2:-1],
        "exec": pickled(PickleCall("__builtin__.exec", (touch,)))[2:-1],
        "Popen": pickled(PickleCall("subprocess.Popen", (["touch", str(marker)],)))[2:-1],
        "getattr": b"cbuiltins\ngetattr\n" + importer + b"\x8c\x05mkdir\x86R" + pickled((str(marker),))[2:-1] + b"R",
        "stack global": b"\x8c\x03_io\x8c\x06FileIO\x93" + pickled((str(marker), "w"))[2:-1] + b"R",
        "module": pickled(PickleCall("leaves_a_marker.Thing"))[2:-1],
        "name alone": pickled(PickleGlobal("leaves_a_marker.Thing"))[2:-1],
        "tensor type": pickled(
            PickleCall("torch._tensor._rebuild_from_type_v2", (PickleGlobal("os.mkdir"), 0, (str(marker),), {}))
        )[2:-1],
        "factory": pickled(PickleCall("collections.defaultdict", (PickleGlobal("leaves_a_marker.Thing"),)))[2:-1],
    }


@pytest.mark.parametrize("name", calls(""))
def test_a_pickle_runs_nothing_and_passes_no_call_on(tmp_path, monkeypatch, name):
    marker, source, target = tmp_path / "marker", tmp_path / "hostile.pt", tmp_path / "out.pt"
    (tmp_path / "leaves_a_marker.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    members = members_of(small_state())
    call = calls(marker)[name]
    members["archive/data.pkl"] = b"\x80\x02}\x8c\x05extra]" + call + b"as."
    source.write_bytes(archive_of(members))
    waypost.convert(source, target, to="torch")
    assert "extra" in torch.load(target, weights_only=True)
    written = next(data for member, data in members_of(target.read_bytes()).items() if member.endswith("data.pkl"))
    assert not [opcode for opcode, _, _ in pickletools.genops(written) if "GLOBAL" in opcode.name]
    assert not marker.exists()
    assert "leaves_a_marker" not in sys.modules
    # Check the test itself: the standard unpickler does create the marker.
    with suppress(Exception):
        made = pickle.loads(call + b".")
        getattr(made, "wait", getattr(made, "close", int))()
    sys.modules.pop("leaves_a_marker", None)
    assert marker.exists()


@pytest.mark.parametrize("name", ["load", "float32\n0cos\nsystem", "hub.load", ""])
def test_a_dtype_from_a_manifest_names_nothing_else_in_our_output(name):
    with pytest.raises(UnsupportedError, match="no dtype"):
        pickled(DTypeName(name))


def text(size):
    return b"X" + struct.pack("<I", size) + b"a" * size


def repeated(function, argument):
    return b"c" + function + b"\nq\x00" + argument + b"\x85q\x01(" + b"h\x00h\x01R" * 5000 + b"t"


def expanded(*shapes):
    storage = PersistentId(("storage", PickleGlobal("torch.FloatStorage"), "0", "cpu", 12))
    views = [PickleCall("torch._utils._rebuild_tensor_v2", (storage, 0, shape, (0,) * len(shape))) for shape in shapes]
    return pickled(views)[2:-1]


NUMBERS = b"](" + b"".join(b"M" + struct.pack("<H", number) for number in range(20_000)) + b"e"
DOUBLED = b")" + b"2\x86" * 200
BOMBS = {
    "memo index": b"Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f",
    "deep lists": b"]" * 50_000 + b"a" * 49_999,
    "deep tuples": b")" + b"\x85" * 50_000,
    "deep objects": b"ca\nb\nq\x00" + b"h\x00" * 20_000 + b")" + b"R\x85" * 20_000,
    "deep key": b"})" + b"\x85" * 50_000 + b"Ns",
    "shared references": DOUBLED,
    "shared references as a key": b"}" + DOUBLED + b"Ns",
    "shared references as a size": b"ctorch\nSize\n" + DOUBLED + b"\x85R",
    "shared references as a device": b"ctorch\ndevice\n" + DOUBLED + b"R",
    "shared text": b"(" + text(100_000) + b"2" * 10_000 + b"t",
    "long names": b"".join(b"}" + text(4000) for _ in range(40)) + b"(" + b"N" * 10_000 + b"t" + b"s" * 40,
    "doubled paths": b"cpathlib\nPosixPath\nq\x00" + b"h\x00" * 60 + text(1) + b"2\x86R" * 60,
    "repeated sets": repeated(b"builtins\nset", NUMBERS),
    "repeated bytes": repeated(b"builtins\nbytearray", b"B" + text(100_000)[1:]),
    "repeated state": b"cargparse\nNamespace\n)R"
    + pickled(dict.fromkeys(range(9999)))[2:-1]
    + b"q\x00b"
    + b"h\x00b" * 9999,
    "repeated names": text(100_000) + b"q\x00(" + b"h\x00h\x00\x93" * 5000 + b"t",
    "colliding keys": b"}(" + b"".join(pickled(n * (2**61 - 1))[2:-1] + b"N" for n in range(5000)) + b"u",
    "declared text": b"\x8d" + struct.pack("<Q", 1 << 60),
    "declared bytearray": b"\x96" + struct.pack("<Q", 1 << 40),
    "long integer": b"\x8b" + text(100_000)[1:],
    "declared storage": pickled(PersistentId(("storage", PickleGlobal("torch.FloatStorage"), "0", "cpu", 1 << 40)))[
        2:-1
    ],
    "expanded tensor": expanded((1 << 20, 1 << 20)),
    "many expanded tensors": expanded(*((size, 1 << 20) for size in range(1, 50))),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_in_little_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(state_dict_reader, "MAX_ITEMS", 20_000)
    path = tmp_path / "bomb.pt"
    path.write_bytes(archive_of({"a/data.pkl": b"\x80\x02" + BOMBS[name] + b".", "a/data/0": bytes(48)}))
    tracemalloc.start()
    try:
        with pytest.raises(CorruptError, match=r"bomb\.pt"):
            use(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20


def test_a_number_is_no_size_to_allocate_and_a_cycle_ends(tmp_path):
    (cycle := []).append(cycle)
    sized = pickled(PickleCall("builtins.bytearray", (1 << 50,)))
    for data, wanted in [
        (pickle.dumps(cycle), [{"class": "cycle"}]),
        (sized, {"class": "bytearray", "args": (1 << 50,)}),
    ]:
        (tmp_path / "pickle").write_bytes(data)
        assert sanitize(read_pickle(Folder(open_storage(tmp_path)), "pickle"), (), Contents("", "")) == wanted


def test_a_name_that_is_no_text_is_refused(tmp_path):
    torch.save({"\ud800": torch.ones(1)}, tmp_path / "saved.pt")
    with pytest.raises(UnsupportedError, match="no valid text"):
        waypost.convert(tmp_path / "saved.pt", tmp_path / "out", to="zarr")


def test_opcodes_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickling, "MAX_OPCODES", 100)
    (tmp_path / "pickle").write_bytes(pickle.dumps(list(range(100))))
    with pytest.raises(CorruptError, match="more than 100 opcodes"):
        read_pickle(Folder(open_storage(tmp_path)), "pickle")


@pytest.mark.parametrize(
    "header", [b"[" * 100_000, b'{"a":' * 100_000, b'{"a":{"dtype":"F4","shape":[3],"data_offsets":[0,1]}}']
)
@pytest.mark.parametrize("claimed", [None, 99_000_000, 1 << 62])
def test_a_hostile_safetensors_header_is_refused(tmp_path, header, claimed):
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", claimed or len(header)) + header + b"\0")
    with pytest.raises((CorruptError, UnsupportedError), match=r"a\.safetensors"):
        contents_of(tmp_path / "a.safetensors")


@pytest.mark.parametrize("name", ["../secret", "in/../../secret", "{secret}", "", "a\0", "\ud800", None, ["secret"]])
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    (tmp_path / "checkpoint" / "in").mkdir(parents=True)
    (tmp_path / "secret").write_text("secret")
    name = name.format(secret=tmp_path / "secret") if isinstance(name, str) else name
    with pytest.raises(CorruptError, match="no file in it"):
        Folder(open_storage(tmp_path / "checkpoint")).read(name)
