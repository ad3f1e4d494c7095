"""The checkpoints that the real frameworks wrote, and their true values."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from waypost.reshard.files.inputs import read_options
from waypost.reshard.formats.source import read_source
from waypost.reshard.model.manifest_entries import flatten

FOREIGN = Path(__file__).parents[1] / "fixtures" / "foreign"
CASES = sorted(case.name for case in FOREIGN.iterdir() if case.is_dir())


def checkpoint_of(case):
    return FOREIGN / case / "checkpoint"


def facts_of(case):
    return json.loads((FOREIGN / case / "case.json").read_text())


def expected_of(case):
    return load_file(FOREIGN / case / "expected.safetensors")


def contents_of(url, **options):
    return read_source(url, read_options(**options)).contents


def as_torch(lazy):
    raw = torch.from_numpy(lazy.read().reshape(-1).view("u1"))
    dtype = getattr(torch, lazy.dtype)
    return raw.view(dtype).reshape(lazy.shape) if lazy.numel else torch.empty(lazy.shape, dtype=dtype)


def tensors_of(url, **options):
    """Every tensor of a checkpoint by its name, as waypost reads it."""
    return {name: as_torch(lazy) for name, lazy in flatten(contents_of(url, **options)).tensors.items()}


def assert_same_bits(found, expected):
    """Check the expected tensors. `found` may hold more names."""
    assert not expected.keys() - found.keys()
    for name, wanted in expected.items():
        assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), name
        assert torch.equal(_bytes(found[name]), _bytes(wanted)), name


def _bytes(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)
