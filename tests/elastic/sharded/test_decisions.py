"""What the controller decides for sharded replicas, with workers that follow a script."""

import pytest

from tests.calls import Calls
from tests.elastic.sharded.scripted import ShardedScript
from waypost.elastic.controller.events import Draining, Heard, Scale, Stop
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import Assemble, Commit, Form, RestoreState, Save, split_form


@pytest.mark.parametrize(
    ("nodes", "size", "expected"),
    [
        ("abab", 2, ["aa", "bb"]),
        ("abcaca", 2, ["aa", "cc", "ab"]),
        ("aaabbbcd", 4, ["aaac", "bbbd"]),
        ("abcdaacb", 4, ["aaad", "bbcc"]),
    ],
)
def test_a_replica_is_on_as_few_nodes_as_possible(nodes, size, expected):
    job = ShardedScript(nodes, len(nodes), size=size)
    assert ["".join(nodes[number] for number in replica) for replica in job.replicas] == expected
    for (number,), order in job.orders(Assemble):
        names = expected[order.replica - 1]
        rank, node = order.position.rank, nodes[number]
        assert (order.position.local_rank, order.position.local_size) == (names[:rank].count(node), names.count(node))


def test_the_first_workers_wait_for_their_nodes_others():
    job = ShardedScript("", 4)
    numbers = [job.start(1, node, ready=False)[0] for node in "abab"]
    for number in numbers:
        job.say(number, messages.Ready())
        job.wait(5)
    assert job.replicas == [[0, 2], [1, 3]]


def test_each_member_is_told_which_replicas_have_its_shard():
    form = Form(1, messages.TRAIN, [*range(6)], [0] * 6, sources=[0, 1, 3, 4], replica_size=2)
    assert [part.sources for _, part in split_form(form)] == [[0, 2], [0, 1]] * 3


def test_the_others_go_on_while_a_survivor_is_still_coming_out():
    job = ShardedScript("aabb", 2, 4)
    job.step(2)
    job.deaf.add(2)
    job.kill(3)
    assert job.worlds[-1] == [0, 1]
    job.wait(job.policy.unblock_timeout + 1)
    assert job.logged("blocked", "worker") == [2] and not job.logged("rolled back")


def test_survivors_of_different_replicas_make_one_with_the_state():
    job = ShardedScript("aabb", 2, 4)
    job.step(3)
    job.kill(1, 2)
    assert job.worlds[-1] == [0, 3] and job.orders(Form)[-1][1].sources == [0, 1]
    assert len(job.orders(RestoreState)) == 1 and job.controller.state.step == 3


def test_a_shard_that_is_lost_without_a_root_ends_the_job():
    job = ShardedScript("aabb", 2, 4)
    job.step(3)
    job.kill(1, 3)
    assert "all workers that had shard 1 of the job's state were lost at step 3" in job.end.error


def test_the_survivor_with_the_snapshot_restores_rather_than_a_spare_replica():
    job = ShardedScript("aabb", 2, spares=2, saves=True)
    job.step(3)
    job.unsaved[0] = job.in_memory = 3
    job.kill(1)
    assert 0 in job.orders(RestoreState)[-1][0] and job.controller.state.step == 3
    assert job.controller.status()["durable_step"] is None


def test_a_restore_waits_for_a_worker_on_the_node_with_the_snapshot():
    job = ShardedScript("aabb", 2, spares=2, saves=True)
    job.step(3)
    job.kill(0, 1)
    job.wait(1)
    (newcomer,) = job.start(1, "a", ready=False)
    job.wait(10)
    assert len(job.orders(RestoreState)) == 1
    job.say(newcomer, messages.Ready())
    job.wait(1)
    assert newcomer in job.orders(RestoreState)[-1][0]


def test_a_restore_that_parity_allows_is_not_begun_anew_for_the_lost_workers_replacement():
    job = ShardedScript("abc", 2, spares=1, saves=True)
    job.step(3)
    job.unsaved[0] = job.in_memory = 3
    job.deaf.add(2)
    job.kill(1)
    job.start(1, "b")
    job.wait(3)
    job.deaf.clear()
    job.tell(*job._answers([2], job.orders(Assemble)[-1][1]))
    assert job.orders(RestoreState)[-1][0] == [0, 2] and len(job.logged("replica formed")) == 2


def test_a_restore_does_not_wait_long_for_a_node_that_is_gone():
    job = ShardedScript("aabb", 2, spares=2, saves=True)
    job.step(3)
    job.kill(0, 1)
    job.wait(6)
    assert job.orders(RestoreState)[-1][0] == [2, 3] and job.logged("rolled back", "to") == [0]


def test_survivors_that_are_too_few_for_a_replica_save_their_snapshot():
    job = ShardedScript("abc", 3, size=3, saves=True)
    job.step(3)
    job.unsaved |= {0: 3, 1: 3}
    job.tell(Stop("SIGTERM"))
    job.kill(2)
    job.wait(1)
    assert [order.purpose for _, order in job.orders(Assemble)[-2:]] == [messages.SAVE_ONLY] * 2
    assert job.end.stopped and "step 3 is saved" in job.end.error


def test_the_snapshot_is_saved_even_if_the_set_up_no_longer_works():
    job = ShardedScript("aa", 2, saves=True, max_failures=0)
    job.step(3)
    job.unsaved |= {0: 3, 1: 3}
    job.deaf |= {0, 1}
    while job.orders(Assemble)[-1][1].purpose != messages.SAVE_ONLY and job.end is None:
        job.say(0, messages.Failed("OSError: the data is gone", ""))
        job.tell(*(Heard(number, messages.Ready(3, unsaved=3)) for number in (0, 1)))
    job.say(0, messages.Saved(3))
    assert "the data is gone" in job.end.error and "step 3 is saved" in job.end.error


def test_a_lone_replica_that_must_leave_gets_a_whole_one_to_hand_over_to():
    job = ShardedScript("ab", 2)
    job.step(2)
    job.tell(Draining("b"))
    job.step()
    job.wait(1)
    assert len(job.start(node="c")) == 2
    job.wait(1)
    assert job.logged("formed", "purpose")[-2:] == ["hand over", "train"] and job.worlds[-1] == [2, 3]
    assert sorted(job.holds) == [2, 3] and not job.pending and job.controller.state.step == 3


def test_scaling_down_breaks_no_more_replicas_than_it_must():
    job = ShardedScript("aabbccdd", 2, 8, spares=0)
    job.step()
    job.tell(Scale(2, 4))
    job.step()
    job.wait(3)
    assert job.replicas == [[0, 1], [2, 3]] and sorted(job.holds) == [0, 1, 2, 3]


def test_snapshots_follow_the_number_of_replicas_and_the_first_one():
    job = ShardedScript("aabb", 2, 4, saves=True, snapshot_every=3, save_every=1000)
    job.step(4)
    job.kill(0)
    job.step(2)
    commits = [(commit.step + 1, commit.term) for _, commit in job.orders(Commit) if commit.snapshot]
    assert commits == [(3, 1), (5, 2), (6, 2)]


def test_a_save_that_a_broken_replica_leaves_unanswered_is_asked_of_another():
    job = ShardedScript("aabb", 4, saves=True, save_every=2)
    job.step(2)
    job.kill(1)
    assert [(numbers, order.step, order.term) for numbers, order in job.orders(Save)] == [([2, 3], 2, 2)]


def test_digests_are_compared_shard_by_shard():
    job = ShardedScript("aabbcc", 6, compare_every=1)
    job.step(digests=dict(enumerate("xyxyxy")))
    job.step(digests=dict(enumerate("xyxxxy")))
    assert job.logged("replica differs", "worker") == [3] and job.controller.state.step == 1
    assert job.worlds[-1] == [0, 1, 4, 5, 2, 3] and job.orders(Form)[-1][1].sources == [0, 1, 2, 3, 4]


def test_a_straggler_is_a_whole_replica():
    job = ShardedScript("aabbcc", 6)
    job.step(15, paces={3: 0.4})
    assert job.orders(Commit)[-1][1].speeds == pytest.approx({1: 0.25})


def test_a_lasting_straggler_is_swapped_with_its_partner():
    job = ShardedScript("aabbccdd", 6, spares=2)
    job.step(25, paces={3: 0.4})
    job.wait(1)
    assert job.worlds[-1] == [0, 1, 4, 5, 6, 7] and not {2, 3} & set(job.holds)


@pytest.mark.parametrize("phase", [messages.STEP, messages.SETUP])
def test_the_rank_that_is_behind_in_its_replica_is_blamed_for_a_hang(phase):
    job = ShardedScript("aabb", 2, 4, hang_timeout=20, idle_timeout=20)
    job.step()
    for number, count in enumerate([9, 9, 6, 5]):
        job.doing(number, messages.REDUCE if number < 2 else phase, collectives={"mesh": count})
    job.wait(60)
    assert job.logged("hung", "worker")[:1] == [3]


def test_a_rank_may_wait_long_for_a_partner_that_gets_somewhere():
    job = ShardedScript("aa", 2, hang_timeout=20)
    job.step()
    job.doing(0, messages.STEP, collectives={"mesh": 6})
    for _ in range(10):
        job.doing(1, messages.STEP, collectives={"mesh": 5})
        job.wait(10)
    assert not job.logged("hung") and not job.logged("aborted")


@pytest.mark.parametrize(("count", "is_refused"), [(6, True), (5, False)])
def test_a_collective_of_only_some_ranks_ends_the_job_at_once(count, is_refused):
    job = ShardedScript("aa", 2)
    job.step()
    job.doing(0, messages.BETWEEN_STEPS, collectives={"mesh": count})
    job.doing(1, messages.RENDEZVOUS, collectives={"mesh": 5}, waits_in=messages.STEP)
    job.wait(10)
    assert (job.end is not None and "on only some ranks" in job.end.error) == is_refused


def test_a_failure_after_the_loop_counts_even_if_the_partner_noticed_it_first():
    job = ShardedScript("aabb", 4)
    job.step()
    job.deaf |= {0, 1, 2, 3}
    job.tell(*(job.ready(number, done=True) for number in range(4)))
    assert [(number, order.rank) for (number,), order in job.orders(messages.Release)] == [(n, n) for n in range(4)]
    job.tell(Heard(2, messages.Returned(0)), Heard(3, messages.Returned(0)))
    job.say(1, messages.Ready(fault="connection closed"))
    job.say(0, messages.Failed("OSError: the disk is full", ""))
    assert "the disk is full" in job.end.error


def test_replicas_that_keep_breaking_in_their_set_up_are_assembled_ever_more_slowly():
    job = ShardedScript("aa", 2, spares=2)
    job.deaf |= {2, 3}
    job.start(node="b")
    for _ in range(100):
        job.step(seconds=1)
        if job.controller.state.workers[2].replica:
            job.tell(*(Heard(number, messages.Ready(fault="cannot connect")) for number in (2, 3)))
    assert 5 < len(job.logged("replica broken")) < 12 and job.end is None


def test_a_set_up_that_keeps_killing_its_worker_ends_the_job():
    job = ShardedScript("", 2)
    job.deaf |= {*range(100)}
    for _ in range(30):
        job.start(node="a")
        job.wait(1)
        if job.end is None:
            job.kill(max(job.holds))
            job.say(0, messages.Ready())
    assert "the job was set back 21 times" in job.end.error


def test_status_tells_what_each_node_would_cost():
    def snapshot(step, *levels):
        job.say(0, messages.Note("snapshot", {"step": step, "levels": levels, "healthy": True}))
        return job.controller.status()["steps_lost_if_node_dies"]

    job = ShardedScript("abcd", 2, 4, saves=True)
    job.step(5)
    assert set(job.controller.status()["steps_lost_if_node_dies"].values()) == {0}
    job.kill(3)
    assert job.controller.status()["steps_lost_if_node_dies"] == {"a": 0, "b": 5, "c": 0}
    job.step()
    assert snapshot(5, "node") == {"a": 6, "b": 6, "c": 0}
    assert snapshot(5, "node", "peer") == {"a": 1, "b": 1, "c": 0}
    assert [worker["replica"] for worker in job.controller.status()["workers"]] == [1, 1, None, None]


def test_the_work_for_each_worker_does_not_grow_with_their_number():
    def calls_for(count):
        calls = Calls()
        with calls:
            job = ShardedScript("", 4, count, size=4, saves=True)
            numbers = [*job.pending]
            job.pending.clear()
            job.holds = dict.fromkeys(numbers)
            job.tell(*(Heard(n, messages.Hello(n, *[f"n{n // 3}"] * 3, n)) for n in numbers))
            job.tell(*(Heard(number, messages.Ready()) for number in numbers))
            job.step(2)
            job.kill(*numbers[::5])
            job.step()
            job.controller.status()
        return calls.total

    assert calls_for(400) < 5 * 1.25 * calls_for(80)
