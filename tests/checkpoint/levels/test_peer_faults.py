"""Damage, deaths and silence among peers."""

import contextlib
import os
import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import waypost
from tests.checkpoint import faults
from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.levels import cluster
from waypost.checkpoint.levels.server import PeerServer

FILES = ("buffer", "parity", "index-*", "manifest.json", "tilings.bin", "part.json", "parity.json")


def files_on(folder, names, pattern):
    return lambda: [
        (file,) for node in names for path, _ in nodes.parts_on(folder, node) for file in path.glob(pattern)
    ]


def damage_each_file(rank, folder, redundancy):
    nodes.snapshot(folder, rank, "abcd", redundancy=redundancy)
    outcomes = {}
    for pattern in FILES:
        with nodes.damaged(rank, files_on(folder, "a", pattern)):
            outcomes[pattern] = [nodes.restore(folder, rank, job) for job in ("abcd", "aBcd", "abCd", "abcD")]
    with nodes.damaged(rank, files_on(folder, "bcd", "parity")):
        return outcomes, nodes.restore(folder, rank, "Abcd") if redundancy == (1, 2) else None


@pytest.mark.parametrize("redundancy", [(1, 2), (2, 2)])
def test_a_damaged_copy_is_passed_over_even_beside_a_lost_node(tmp_path, redundancy):
    ranks = run_ranks(4, damage_each_file, tmp_path, redundancy)
    for outcomes, hopeless in ranks:
        for pattern, restored in outcomes.items():
            assert [outcome.summary for outcome in restored] == [(1, True, True)] * 4, pattern
        assert hopeless is None or (not hopeless.report.found and hopeless.exact)
    for pattern in ("buffer", "index-*", "manifest.json", "tilings.bin"):
        assert "the copy in" in ranks[0][0][pattern][0].skipped, pattern


def spoil_the_only_copy(rank, folder):
    def restore(here):
        ((path, held),) = nodes.parts_on(here, "a")
        with nodes.damaged(rank, lambda: [(path / "parity", held.shards[0].extent.nbytes // 2, 1)]):
            return nodes.restore(here, rank, "aB")

    nodes.snapshot(folder / "older", rank, "ab", (1, 2), memory_keep=2)
    nodes.snapshot(folder / "only", rank, "ab")
    return restore(folder / "older"), faults.error_of(restore, folder / "only")


def test_one_wrong_byte_of_parity_is_never_loaded(tmp_path):
    for older, error in run_ranks(2, spoil_the_only_copy, tmp_path):
        assert older.summary == (1, True, True)
        assert "does not match its checksum" in older.skipped
        assert isinstance(error, waypost.CorruptError)


@contextlib.contextmanager
def when_asked_for_bytes(action, active=True):
    """Call `action` whenever a peer asks this rank for part of a buffer."""
    real = PeerServer._answer

    def answer(server, connection, request):
        if active and hasattr(request, "extent") and request.extent.file in ("buffer", "parity"):
            action()
        real(server, connection, request)

    with mock.patch.object(PeerServer, "_answer", answer):
        yield


def hang_up():
    raise ConnectionResetError


def lose_a_server(rank, folder):
    outcomes = []
    for redundancy in ((1, 2), (2, 2)):
        here = folder / str(redundancy)
        nodes.snapshot(here, rank, "abcd", redundancy=redundancy)
        for faulty in (1, 2, 3):
            with when_asked_for_bytes(hang_up, rank == faulty):
                outcomes.append(nodes.restore(here, rank, "Abcd"))
    address = cluster._own_address
    with mock.patch.object(cluster, "_own_address", mock.Mock(side_effect=OSError) if rank == 1 else address):
        outcomes.append(nodes.restore(here, rank, "Abcd"))
    return outcomes


def test_a_peer_that_hangs_up_or_cannot_listen_is_passed_over(tmp_path):
    for outcomes in run_ranks(4, lose_a_server, tmp_path):
        assert [outcome.summary for outcome in outcomes] == [(1, True, True)] * 7


def meet_silence(rank, folder):
    nodes.snapshot(folder, rank, "abc", redundancy=(1, 2))
    with faults.Gate() as gate, when_asked_for_bytes(gate, rank == 1):
        state = nodes.state_at(0, rank, 3)
        with nodes.crashing(folder, rank, "Abc", state, timeout=8) as checkpointer:
            report = checkpointer.restore()
            gate.open()
    return nodes.Restored(report, nodes.plain(state) == nodes.plain(nodes.state_at(1, rank, 3)))


def test_a_silent_peer_is_passed_over_within_the_deadline(tmp_path):
    outcomes = run_ranks(3, meet_silence, tmp_path)
    assert [outcome.summary for outcome in outcomes] == [(1, True, True)] * 3
    assert "timed out" in outcomes[0].skipped


def strike(number):
    signal.pthread_kill(threading.get_ident(), number)


def lose_patience(checkpointer):
    """Only now, so that a busy machine cannot make what came before miss the deadline."""
    dist.barrier()
    checkpointer._engine._session.coordinator.timeout = 3


def struck_in_a_restore(rank, folder, number):
    nodes.snapshot(folder, rank, "ab")
    checkpointer = nodes.open_job(folder, rank, "Ab", nodes.state_at(0, rank, 2))
    lose_patience(checkpointer)
    with when_asked_for_bytes(lambda: strike(number), rank == 1):
        return faults.error_of(checkpointer.restore)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_peer_that_dies_or_freezes_in_a_restore_gives_an_error(tmp_path, number):
    with start_ranks(2, struck_in_a_restore, tmp_path, number) as ranks:
        (outcome,) = ranks.outcomes(ranks=[0])
    assert isinstance(outcome.value, waypost.DeadlineError), outcome.describe()
    assert "no word from rank 1" in str(outcome.value)


def struck_in_a_pull(rank, folder, number):
    state = nodes.state_at(0, rank, 3)
    checkpointer = nodes.open_job(folder, rank, "abc", state, redundancy=(2, 1))
    for step in (1, 2):
        nodes.advance(state, step, rank, 3)
        checkpointer.snapshot(step).wait()
    nodes.advance(state, 3, rank, 3)
    with when_asked_for_bytes(lambda: strike(number), rank == 1):
        lose_patience(checkpointer)
        return checkpointer.snapshot(3).wait().levels, checkpointer.stats.unprotected


def restore_each(rank, folder, jobs):
    return [nodes.restore(folder, rank, job) for job in jobs]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_death_during_protection_leaves_the_last_protected_snapshot(tmp_path, number):
    with start_ranks(3, struck_in_a_pull, tmp_path, number) as ranks:
        assert [outcome.value for outcome in ranks.outcomes(ranks=[0, 2])] == [(("memory",), 1)] * 2
    for outcomes in run_ranks(3, restore_each, tmp_path, ["abc", "aBc", "Abc", "abC"]):
        assert [outcome.summary for outcome in outcomes] == [(3, True, True)] + [(2, True, True)] * 3


def fail_to_protect(rank, folder):
    state, levels = nodes.state_at(0, rank, 2), []
    with nodes.logged_warnings() as warnings, nodes.crashing(folder, rank, "ab", state) as checkpointer:
        for step in (1, 2, 3, 4, 5):
            nodes.advance(state, step, rank, 2)
            with when_asked_for_bytes(hang_up, rank == 1 and step > 1):
                levels.append(checkpointer.snapshot(step).wait().levels)
    return levels, checkpointer.stats, warnings, nodes.restore(folder, rank, "aB")


def test_failing_parity_warns_once_is_counted_and_keeps_the_last_protected_snapshot(tmp_path):
    for levels, stats, warnings, restored in run_ranks(2, fail_to_protect, tmp_path):
        assert levels == [("memory", "peer")] + [("memory",)] * 4
        assert (stats.snapshots, stats.unprotected) == (5, 4)
        assert ["not protected on other nodes" in warning for warning in warnings] == [True]
        assert restored.summary == (1, True, True)


def use_secrets(rank, folder):
    found = []
    for name, secret in (("same", "sesame"), ("different", f"sesame {rank}")):
        os.environ["WAYPOST_SECRET"] = secret
        with nodes.logged_warnings() as warnings:
            levels, stats = nodes.snapshot(folder / name, rank, "ab")
        found.append((levels, stats.peer_bytes_sent > 0, "".join(warnings)))
    return found


def test_peers_must_share_the_secret_of_the_environment(tmp_path):
    for same, (levels, sent, warning) in run_ranks(2, use_secrets, tmp_path):
        assert same == (("memory", "peer"), True, "")
        assert (levels, sent) == (("memory",), False)
        assert "secret" in warning
        assert "sesame" not in warning


def choose_addresses(rank, folder):
    found = []
    for address in (f"127.0.0.{rank + 2}", "0.0.0.0"):
        os.environ["WAYPOST_PEER_ADDRESS"] = address
        with (
            nodes.logged_warnings() as warnings,
            nodes.crashing(folder / address[0], rank, "ab", nodes.state_at(1, rank, 2)) as checkpointer,
        ):
            server = checkpointer._engine._session.cluster.server
            found.append((server and server.address[0], checkpointer.snapshot(1).wait().levels, "".join(warnings)))
    return found


def test_a_rank_listens_on_the_address_that_it_is_given_but_never_on_all(tmp_path):
    for rank, (chosen, (address, levels, warning)) in enumerate(run_ranks(2, choose_addresses, tmp_path)):
        assert chosen == (f"127.0.0.{rank + 2}", ("memory", "peer"), "")
        assert (address, levels) == (None, ("memory",))
        assert "set WAYPOST_PEER_ADDRESS" in warning


def die_before_writing(rank, folder):
    state = nodes.state_at(0, rank, 3)
    checkpointer = nodes.open_job(folder, rank, "abc", state, redundancy=(2, 1))
    checkpointer.snapshot(0).wait()
    nodes.advance(state, 1, rank, 3)
    with faults.LocalRoot(folder).stalled("write", "checkpoints/"):
        handle = checkpointer.save(1)
        faults.wait_until(lambda: "peer" in handle.levels)
        dist.barrier()
        strike(signal.SIGKILL)


def test_a_staged_save_is_finished_after_the_loss_of_rank_0s_node(tmp_path):
    with start_ranks(3, die_before_writing, tmp_path) as ranks:
        ranks.outcomes()
    root = faults.LocalRoot(tmp_path)
    assert faults.steps_in(root) == []
    assert [found.summary for (found,) in run_ranks(3, restore_each, tmp_path, ["Abc"])] == [(1, True, True)] * 3
    assert faults.steps_in(root) == [1]
    with waypost.open(root.url) as checkpoint:
        assert checkpoint.read("weight").equal(nodes.truth(1))
