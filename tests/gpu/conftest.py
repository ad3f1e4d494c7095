"""Each check runs on the simulated device, and on the machine's GPUs if it has any. scripts/test-gpu chooses one.

That script runs this folder without tests/conftest.py, on machines that have only torch, pytest and what waypost needs.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.hardware import Hardware
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.storage import open_storage

if importlib.util.find_spec("ray") is None:
    sys.path.append(str(Path(__file__).with_name("without_ray")))


@pytest.fixture(params=os.environ.get("WAYPOST_TEST_DEVICE", "simulated cuda").split())
def hardware(request, monkeypatch):
    count = torch.cuda.device_count() if request.param == "cuda" else {"simulated": 4, "cpu": 0}[request.param]
    if request.param == "cuda" and not count:
        pytest.skip("needs a GPU")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or equal inputs may give different bits
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    return Hardware(request.param, count)


@pytest.fixture
def gpu(hardware):
    """`hardware`, for a check that means nothing on the CPU."""
    if not hardware.count:
        pytest.skip("needs a GPU")
    return hardware


@pytest.fixture
def root(tmp_path):
    yield str(tmp_path / "root")
    for node_store in node_stores_here(DEFAULT_FOLDER, None, open_storage(tmp_path / "root")):
        shutil.rmtree(node_store.path, ignore_errors=True)
