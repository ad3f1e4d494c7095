"""Who else can hold or use a stage's connections."""

import errno
import os
import socket
from contextlib import closing, suppress
from time import monotonic
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from tests.elastic.pipeline.model import Setup, trainer
from tests.elastic.training import logged
from waypost import PeerError, elastic
from waypost.elastic.pipeline.connections import Inbox
from waypost.elastic.worker.group import connect_store
from waypost.runtime import sockets
from waypost.runtime.descriptors import connect


def open_inodes(_=None):
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.add(os.fstat(int(name)).st_ino)
    return found


def test_a_forked_loader_worker_holds_none_of_a_stages_sockets(forked):
    """If it held them, a stage's death would close none, and the stage's peers would go on sending."""

    def look(job, pipe, step, moment):
        if moment == "between":
            inbox, outboxes = job._context.loop._inbox, job._context.loop.stage.transport._outboxes.values()
            sockets = [inbox._listener._socket, *inbox.open(1).connections, *(box._connection for box in outboxes)]
            ours = {os.fstat(one.fileno()).st_ino for one in sockets if one}
            (theirs,) = DataLoader([0], num_workers=1, collate_fn=open_inodes, multiprocessing_context="fork")
            job.log("sockets", held=len(ours & open_inodes()), inherited=len(ours & theirs))

    result = elastic.run(trainer(2, Setup(2), look, stages=2), workers=2)
    assert [(seen["held"], seen["inherited"]) for seen in logged(result, "sockets")] == [(3, 0)] * 4


def test_the_jobs_torch_store_holds_neither_the_stages_secret_nor_weights(forked, tmp_path):
    def look(job, pipe, step, moment):
        if (step.number, moment) == (1, "start"):
            loop = job._context.loop
            loop._checkpoints._engine.wait()
            store, secret = connect_store(job._config, loop._form), job._config.secret
            # Unlike `get`, this does not wait for a key that has been deleted meanwhile.
            values = [store.compare_set(key, "gone", "gone") for key in store.list_keys()]
            weights = [p.detach().numpy().tobytes() for m in pipe.layers.values() for p in m.parameters()]
            wanted = [secret, secret.hex().encode(), *(data[:32] for data in weights if len(data) >= 32)]
            with connect(("127.0.0.1", loop._inbox.port), 60) as stranger, pytest.raises((PeerError, OSError)):
                sockets.handshake(stranger, bytes(32), serving=False)
            job.log("store", values=len(values), leaks=sum(part in value for value in values for part in wanted))

    result = elastic.run(trainer(2, Setup(2), look, stages=2), workers=2, checkpoint=tmp_path / "root", save_every=1)
    assert [(seen["values"] > 0, seen["leaks"]) for seen in logged(result, "store")] == [(True, 0)] * 2


def test_an_inbox_that_is_out_of_descriptors_pauses_and_then_accepts(monkeypatch):
    real, tries = socket.socket.accept, []

    def accept(listener):
        tries.append(monotonic())
        if len(tries) <= 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(listener)

    monkeypatch.setattr(socket.socket, "accept", accept)
    inbox = Inbox(SimpleNamespace(address="127.0.0.1"), b"secret", torch.device("cpu"))
    with closing(inbox._listener), sockets.open_connection(("127.0.0.1", inbox.port), b"secret", 60):
        assert tries[3] - tries[0] >= 2 * sockets._ACCEPT_RETRY_SECONDS
