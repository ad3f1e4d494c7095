"""What a reader of the job's torch store learns."""

import base64
import secrets
from unittest import mock

import torch
import torch.distributed as dist

import waypost
from tests.ranks import run_ranks

WEIGHT = b"\x11\x22\x33\x41"


def trains_over_a_file_store(rank, folder):
    """A FileStore keeps everything that was ever set. Returns the random bytes drawn and the secret in use."""
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 3), rank=rank, world_size=2)
    drawn, draw = [], secrets.token_bytes

    def weights(count):
        return torch.frombuffer(bytearray(WEIGHT * count), dtype=torch.float32)

    state = {"scalar": weights(1)[0], "whole": weights(64), "own": waypost.PerRank(weights(64))}
    state["shard"] = waypost.sharded(weights(64), (128,), offset=(64 * rank,))
    with (
        mock.patch("secrets.token_bytes", lambda size: drawn.append(draw(size)) or drawn[-1]),
        waypost.Checkpointer(folder / "run", state, node=str(rank), staging_dir=folder) as checkpointer,
    ):
        assert checkpointer.snapshot(1).wait().levels == ("memory", "peer")
        assert checkpointer.restore().step == 1
        checkpointer.save(2).wait()
        return drawn, checkpointer._engine._session.cluster._secret


def test_neither_the_secret_nor_a_tensor_passes_through_the_store(tmp_path):
    (drawn, secret), (_, same) = run_ranks(2, trains_over_a_file_store, tmp_path)
    stored = (tmp_path / "store").read_bytes()
    assert drawn and secret == same and b"secret/reply" in stored
    for hidden in (*drawn, secret, WEIGHT):
        assert not any(form in stored for form in (hidden, hidden.hex().encode(), base64.b64encode(hidden)))
