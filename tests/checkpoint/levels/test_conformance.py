"""What every level must do, asked of each in the same words."""

import contextlib
import itertools
import os
import random
import shutil
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch.distributed as dist

import waypost
from tests.checkpoint import faults
from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks
from waypost.checkpoint.levels.multi_level import (
    MultiLevelStorage,
    NodeIndex,
    NodeStoreLevel,
    ParityLevel,
    RootLevel,
    WantedRange,
)
from waypost.checkpoint.levels.parts import Extent, PartLocations, PartSummary, group_by_checkpoint
from waypost.checkpoint.levels.server import LocalNode, PeerServer, RemoteNode
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage
from waypost.universal_format.writer import copy_rank

JOB, SECRET = "abc", b"secret"
# The level's name in reports, and the redundancy that it needs.
LEVELS = {
    "memory": ("memory", None),
    "peer memory": ("peer", None),
    "peer replica": ("peer", (1, 1)),
    "peer parity": ("peer", (2, 1)),
    "disk": ("disk", None),
    "root": ("root", None),
}
# Each level is asked for the files of rank 0, whose node is "a".
DATA = "data-00000.safetensors"
FILES = (DATA, "own-00000.safetensors", "index-00000.json", "manifest.json", "tilings.bin")


def committed(folder):
    return folder / "run" / read_run(open_storage(folder / "run")).checkpoints[-1].path


def leave_only(folder, kind):
    """What the root was given is kept aside as the truth."""
    shutil.copytree(emptied := committed(folder), folder / "truth")
    gone = [] if kind == "root" else [committed(folder)]
    gone += [] if kind == "disk" else [folder / "disk"]
    gone += [folder / "memory"] if kind in ("disk", "root") else []
    gone += [nodes.node_store_of(folder, "a").path] if kind in ("peer replica", "peer parity") else []
    for path in gone:
        shutil.rmtree(path)
    # The folder itself stays, or the checkpoint would count as deleted on purpose.
    emptied.mkdir(exist_ok=True)


def stored_bytes(folder, kind):
    """The files that hold the level's copy of rank 0's tensors."""
    if kind == "root":
        return [(committed(folder) / DATA,)]
    if kind in ("peer replica", "peer parity"):
        return [(path,) for path in folder.glob("memory/**/parity")]
    ((path, held),) = nodes.parts_on(folder, "a", DISK if kind == "disk" else MEMORY)
    return [(path / held.part.files[DATA].file,)]


def fill_and_restore(rank, base):
    found = {}
    for kind, (_, redundancy) in LEVELS.items():
        folder, state = base / kind, nodes.state_at(0, rank, 3)
        options = {"redundancy": redundancy, "local_dir": folder / "disk"}
        with nodes.crashing(folder, rank, JOB, state, **options) as checkpointer:
            checkpointer.snapshot(0).wait()
            nodes.advance(state, 1, rank, 3)
            checkpointer.save(1).wait()
        if rank == 0:
            for node in JOB:
                node_store = nodes.node_store_of(folder, node)
                for held in node_store.held():
                    if held.part.label.step == 0:
                        shutil.rmtree(Path(node_store.path, held.folder))
            leave_only(folder, kind)
        dist.barrier()
        restore = partial(nodes.restore, folder, rank, "bca" if kind == "peer memory" else JOB, **options)
        whole = restore()
        with nodes.damaged(rank, partial(stored_bytes, folder, kind)):
            found[kind] = whole, faults.error_of(restore)
    return found


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    base = tmp_path_factory.mktemp("levels")
    return base, run_ranks(3, fill_and_restore, base)


@pytest.fixture(params=LEVELS)
def kind(request):
    return request.param


@pytest.fixture
def folder(filled, kind):
    return filled[0] / kind


@pytest.fixture
def cluster(folder, kind):
    """Node "a" reads its own stores, and reaches the others over TCP. For peer memory, node "b" does."""
    here, root = int(kind == "peer memory"), open_storage(folder / "run")
    own = [LocalNode([nodes.node_store_of(folder, node, level) for level in (MEMORY, DISK)]) for node in JOB]
    summaries = {node: [PartSummary.of(held) for held in host.all_held()] for node, host in enumerate(own)}
    identity = read_run(root).checkpoints[-1].identity
    copies = group_by_checkpoint(summaries, read_run(root)).get(identity)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(contextlib.closing(PeerServer(host, "127.0.0.1", SECRET, 60))) for host in own]
        hosts = [RemoteNode(f"node {n}", server.address, SECRET, 60) for n, server in zip(JOB, servers, strict=True)]
        for host in hosts:
            stack.callback(host.close)
        hosts[here] = own[here]
        yield NodeIndex(copies.where if copies else PartLocations(identity), here, hosts.__getitem__)


@pytest.fixture
def level(folder, kind, cluster):
    peers = NodeStoreLevel("peer", cluster, MEMORY, here=False)
    return {
        "memory": NodeStoreLevel("memory", cluster, MEMORY, here=True),
        "peer memory": peers,
        "peer replica": ParityLevel(cluster, [peers]),
        "peer parity": ParityLevel(cluster, [peers]),
        "disk": NodeStoreLevel("disk", cluster, DISK, here=True),
        "root": RootLevel(open_storage(folder / "run"), f"checkpoints/{committed(folder).name}"),
    }[kind]


def files_in(folder):
    return {file: (folder / "truth" / file).read_bytes() for file in FILES if (folder / "truth" / file).exists()}


def read(level, file, start, sizes):
    """By each of the level's sources."""
    for source in level.sources(WantedRange(Extent(file, start, sum(sizes)))):
        buffers = [memoryview(bytearray(b"?" * size)) for size in sizes]
        source.fill(buffers)
        yield source.level, b"".join(buffers)


def test_its_files_are_those_of_the_root_byte_for_byte(level, folder, kind):
    files = files_in(folder)
    assert len(files) >= 4
    for file, contents in files.items():
        assert level.size(file) == len(contents)
        assert set(read(level, file, 0, [len(contents)])) == {(LEVELS[kind][0], contents)}


def test_stock_safetensors_opens_its_data(level):
    ((_, contents),) = set(read(level, DATA, 0, [level.size(DATA)]))
    rows = nodes.truth(1)[nodes.rows_of(0, 3)]
    assert [tensor.equal(rows) for tensor in safetensors.torch.load(contents).values() if tensor.ndim == 2] == [True]


def test_any_range_can_be_read_into_any_buffers(level, folder):
    chance = random.Random(0)
    for file, contents in files_in(folder).items():
        for _ in range(15):
            start, *cuts, last = sorted(chance.randrange(len(contents)) for _ in range(chance.randint(2, 6)))
            sizes = [stop - at for at, stop in itertools.pairwise([start, *cuts, last + 1])]
            assert {data for _, data in read(level, file, start, sizes)} == {contents[start : last + 1]}


@pytest.mark.parametrize("file", ["own-00000.bin", "data-00099.safetensors"])
def test_a_file_that_it_lacks_is_missing_and_never_zeros(level, cluster, file):
    assert level.size(file) is None
    with pytest.raises(waypost.CorruptError, match="is on no level"):
        MultiLevelStorage("here", cluster, [level], 1, 1 << 20).read(file, 1 << 20)


@pytest.mark.parametrize("harm", [nodes.invert, partial(os.truncate, length=9), os.unlink], ids=["bits", "cut", "gone"])
def test_damage_is_detected(level, cluster, folder, kind, harm, tmp_path):
    def copy(name):
        reader = ShardedReader(MultiLevelStorage("here", cluster, [level], 1, 1 << 20), "")
        copy_rank(reader, 0, open_storage(tmp_path), name)

    copy("sound")
    assert (tmp_path / "sound" / DATA).read_bytes() == files_in(folder)[DATA]
    with contextlib.ExitStack() as stack:
        for (path,) in stored_bytes(folder, kind):
            stack.callback(path.write_bytes, path.read_bytes())
            harm(path)
        with pytest.raises(waypost.CorruptError):
            copy("harmed")
    assert not (tmp_path / "harmed" / DATA).exists()


def test_it_alone_can_serve_a_restore(filled, kind):
    outcomes = [found[kind][0] for found in filled[1]]
    assert [(outcome.report.step, outcome.exact) for outcome in outcomes] == [(1, True)] * 3
    assert outcomes[0].report.bytes_by_level == {LEVELS[kind][0]: outcomes[0].report.bytes_read}


def test_a_restore_stops_if_its_only_copy_is_damaged(filled, kind):
    assert [type(found[kind][1]) for found in filled[1]] == [waypost.CorruptError] * 3
