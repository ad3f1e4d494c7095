"""Small sources, what each format's own library reads of a target, and conversions that stop at a chosen point."""

import contextlib
import functools
import os
import signal
import threading
import time
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import waypost
from tests.ranks import start_ranks
from waypost.reshard.execute import journal, tasks
from waypost.runtime.deadlines import raise_if_abandoned
from waypost.universal_format.storage import LocalStorage
from waypost.universal_format.storage.s3 import S3Storage

ONE_THREAD = "48MiB"
_CHANGES = (
    *("write", "publish", "begin_parts", "write_part", "complete_parts"),
    *("rename", "copy", "remove", "remove_file"),
)


def weights(seed=0, rows=37):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.randn(rows, 53, generator=generator), "b": torch.randn(53, generator=generator)}


def saved(path, model):
    """Save `model` with torch.save, and return its tensors under waypost's names."""
    torch.save({"model": model, "step": 7}, path)
    return {f"model/{name}": tensor for name, tensor in model.items()}


def read_all(url, **options):
    with waypost.open(url, **options) as opened:
        return {name: opened.read(name) for name in opened.names()}


def files_in(path):
    """Every file and empty folder, hidden ones too."""
    found = [path] if path.is_file() else path.rglob("*")
    return {
        str(one.relative_to(path)): one.read_bytes() if one.is_file() else None
        for one in found
        if one.is_file() or not any(one.iterdir())
    }


def assert_refused(folder, message, *arguments, **options):
    before = files_in(folder)
    for dry_run in (True, False):
        with pytest.raises(waypost.WaypostError, match=message):
            waypost.convert(*arguments, dry_run=dry_run, **options)
    assert files_in(folder) == before


def assert_tidy(folder):
    assert [path for path in folder.rglob("*") if "waypost-" in path.name or path.suffix == ".tmp"] == []


def small_parts(patch, nbytes=4096):
    patch.setattr(tasks, "part_bytes", lambda _: nbytes)


def read_by_its_library(path, to):
    """Read a target with its format's own library. The state must hold only a model, and at most a step."""
    if to == "safetensors":
        return safetensors.torch.load_file(path)
    if to == "torch":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None  # torch itself does not compare the CRCs
        return {f"model/{name}": tensor for name, tensor in torch.load(path, weights_only=True)["model"].items()}
    if to == "zarr":
        import zarr

        members = zarr.open_group(path, mode="r").members(max_depth=None)
        return {name: torch.from_numpy(node[...]) for name, node in members if isinstance(node, zarr.Array)}
    if to == "hf":
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(Path(path), dtype="auto", local_files_only=True)
        return {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    if to == "dcp":
        import torch.distributed.checkpoint as dcp

        described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {key: torch.empty(found.size) for key, found in described.items() if key.startswith("model.")}
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return {key.replace(".", "/", 1): tensor for key, tensor in state.items()}
    state = {"model": {name: torch.zeros_like(tensor) for name, tensor in weights().items()}, "step": 0}
    with waypost.Checkpointer(path, state, memory=False, signals=()) as checkpointer:
        if not checkpointer.restore().found:
            raise FileNotFoundError(path)
    return {f"model/{name}": tensor for name, tensor in state["model"].items()}


@contextlib.contextmanager
def watching_changes(before):
    """Call `before(method, path)` ahead of each change to a store. Every finished task is recorded at once."""
    inside = threading.local()

    def watched(method):
        @functools.wraps(method)
        def call(storage, path, *arguments):
            if getattr(inside, "call", False) or "/done-" in path:
                return method(storage, path, *arguments)
            before(method.__name__, path)
            inside.call = True
            try:
                return method(storage, path, *arguments)
            finally:
                inside.call = False

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_FLUSH_SECONDS", 0)
        for kind in (LocalStorage, S3Storage):
            for name in filter(functools.partial(hasattr, kind), _CHANGES):
                patch.setattr(kind, name, watched(getattr(kind, name)))
        yield


def changes_made(source, target, **options):
    changes = []
    with watching_changes(lambda *change: changes.append(change)):
        waypost.convert(source, target, memory=ONE_THREAD, **options)
    return changes


def fail_at(method, source, target, *, skipped=0, **options):
    """Convert in this process until a change of that kind fails."""
    seen = []

    def fail(name, path):
        seen.extend([path] * (name == method))
        if len(seen) > skipped:
            raise waypost.StorageError("the store is gone")

    with watching_changes(fail), pytest.raises(waypost.StorageError, match="the store is gone"):
        waypost.convert(source, target, memory=ONE_THREAD, **options)


def stop_at(point, number, source, target, *, part_bytes=None, **options):
    """Convert in a process that gets the signal `number` just before its change number `point`."""
    with start_ranks(0, _convert_until, point, number, source, target, part_bytes, options) as ranks:
        (outcome,) = ranks.outcomes()
    if number == signal.SIGKILL:
        assert outcome.exit_code == -number, outcome.describe()
    else:
        assert outcome.value == "interrupted", outcome.describe()


def _convert_until(_, point, number, source, target, part_bytes, options):
    left = iter(range(point, -1, -1))

    def count(*_):
        if next(left, None) == 0:
            signal.pthread_kill(threading.main_thread().ident, number)
            for _ in range(6000):  # until the signal has had its effect
                time.sleep(0.005)
                raise_if_abandoned()
            os._exit(3)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if part_bytes:
        small_parts(pytest.MonkeyPatch(), part_bytes)
    with watching_changes(count):
        try:
            waypost.convert(source, target, memory=ONE_THREAD, **options)
        except KeyboardInterrupt:
            return "interrupted"


def version_of(read, **versions):
    """Which of the versions a reader gives, or None if it refuses. Anything in between fails the test."""
    try:
        found = read()
    except AssertionError:
        raise
    except Exception:
        return None
    for label, tensors in versions.items():
        if found.keys() == tensors.keys() and all(torch.equal(found[name], tensors[name]) for name in found):
            return label
    pytest.fail(f"a reader took an unfinished target for a checkpoint of {sorted(found)}")
