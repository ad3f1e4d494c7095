"""A replica with a late worker is set aside as a whole, and rejoins without being built again."""

import os
import signal

import waypost
from tests.elastic.forked import set_patience
from tests.elastic.replicas.model import trainer
from tests.elastic.test_loop_late import OPTIONS, assert_none_was_lost, read
from tests.elastic.training import assert_identical, events_of, is_first, logged, wait_until
from waypost import elastic

STEPS = 17


def test_a_frozen_or_stalled_shard_holds_up_only_its_own_replica(forked, tmp_path, monkeypatch, memory_left, capfd):
    # By step and moment, the rank that is struck. Ranks 0 and 1 are the replica that saves.
    faults = {(1, "forward"): 3, (4, "committed"): 1, (8, "between"): 0, (12, "backward"): 2}

    def disturb(job, step, moment):
        if faults.get((step.number, moment)) == job.rank and is_first(tmp_path, step.number):
            if moment == "backward":
                wait_until((tmp_path / "read").exists)
            else:
                os.kill(os.getpid(), signal.SIGSTOP)
        if moment == "between" and job.world_size == 2:
            late = read(log, "worker late")
            for event in late[len(read(log, "worker back")) :]:
                os.kill(event["pid"], signal.SIGCONT)
            if (tmp_path / "once 12").exists():
                (tmp_path / "read").touch()
            wait_until(lambda: len(read(log, "worker back")) >= len(late))

    set_patience(monkeypatch, 3)
    monkeypatch.setattr("waypost.elastic.controller.membership._FREE_BRIEF_STAYS", 100)
    log, root, options = tmp_path / "events", tmp_path / "root", OPTIONS | {"replica_size": 2}
    train = trainer(STEPS, disturb=disturb)
    result = elastic.run(train, workers=4, events=log, checkpoint=root, save_every=7, snapshot_every=2, **options)
    assert len(events_of(result, "worker late")) >= 2 * len(faults)
    assert len(logged(result, "built")) == 4 and events_of(result, "step")[-1]["workers"] == 4
    assert_none_was_lost(result)
    assert not events_of(result, "save failed") and "save failed" not in capfd.readouterr().err
    assert not memory_left()
    assert_identical(result.value, expected := elastic.run(trainer(STEPS), workers=2, **options).value)
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, expected)
