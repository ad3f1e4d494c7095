"""Local ranks that are fixed for life, and GPUs that hang or never work."""

import pytest

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Heard
from waypost.elastic.controller.membership import NODE_MEMORY_SECONDS, SETTLE_SECONDS
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import RESTART

BAD_GPU = messages.Failed("GPU fault: cuda:0 has failed", "", device_failed=True)


class GpuScript(Script):
    def __init__(self, *sizes, **options):
        self.gpus = {}
        super().__init__(*sizes, started=0, mode=RESTART, program_saves=True, **options)

    def arrive(self, *gpus, node="a"):
        numbers = self.start(len(gpus), node=node, ready=False)
        self.gpus |= dict(zip(numbers, gpus, strict=True))
        for number in numbers:
            self.say(number, messages.Ready(gpu=self.gpus[number]))

    def _answers(self, numbers, message):
        if isinstance(message, messages.Revoke | messages.Pause):
            return [Heard(n, messages.Ready(gpu=self.gpus[n])) for n in numbers if n in self.holds]
        return super()._answers(numbers, message)

    @property
    def local_ranks(self):
        return [[self.gpus[number] for number in world] for world in self.worlds]


def test_ranks_follow_the_gpus_and_a_new_node_waits_for_its_local_rank_zero():
    job = GpuScript(2, 4)
    job.arrive(1, 0)
    job.arrive(1, node="b")
    job.wait(SETTLE_SECONDS / 2)
    job.arrive(0, node="b")
    assert job.local_ranks == [[0, 1], [0, 1, 0, 1]]


def test_a_spare_that_arrives_early_leaves_no_gap_in_the_first_local_ranks():
    job = GpuScript(2, spares=1)
    first, second, spare = job.start(3, node="a", ready=False)
    for number, gpu in ((first, 0), (spare, 1), (second, 2)):
        job.gpus[number] = gpu
        job.say(number, messages.Ready(gpu=gpu))
    assert job.local_ranks == [[0, 1]]


def test_a_spare_stands_in_for_local_rank_zero_until_that_is_back():
    job = GpuScript(2, spares=1)
    job.arrive(0, 1, 2)
    job.kill(0)
    job.wait(1)
    job.arrive(0)
    assert job.local_ranks == [[0, 1], [1, 2], [0, 1]]


def test_a_program_that_ended_with_no_local_rank_zero_is_called_again():
    job = GpuScript(1, 2)
    job.arrive(0, 1)
    job.kill(0)
    job.say(1, messages.Returned(2))
    job.wait(1)
    assert job.end is None and job.local_ranks == [[0, 1], [1]]
    job.arrive(0)
    for number in job.members:
        job.say(number, messages.Returned(3))
    assert job.end.finishers == [2, 1]


def test_if_no_local_rank_zero_comes_one_worker_makes_way():
    job = GpuScript(2, 3)
    job.arrive(0, 1, 2)
    job.kill(0)
    job.arrive(0, node="b")
    job.wait(SETTLE_SECONDS + 1)
    assert job.logged("worker retired", "worker") == [2]
    job.arrive(0)
    job.wait(3 * SETTLE_SECONDS)
    assert job.local_ranks[-1] == [0, 1, 0] and len(job.logged("worker retired")) == 1


def test_packed_workers_are_waited_for_rather_than_a_spare_elsewhere_taken():
    job = Script(2, spares=1, started=0, packs=True)
    job.start(ready=False)
    for number in (2, 0, 1):
        job.say(number, messages.Ready())
    assert job.worlds == [[0, 1]]


def test_a_bad_gpu_is_held_for_a_while_and_costs_no_failure():
    job = Script(2, max_failures=1)
    job.say(1, BAD_GPU)
    for _ in range(3):
        job.say(*job.start(ready=False), BAD_GPU)
    job.start()
    assert job.worlds == [[0, 1], [0, 5]] and sorted(job.holds) == [0, 2, 3, 4, 5]
    job.wait(NODE_MEMORY_SECONDS + 1)
    assert job.end is None and sorted(job.holds) == [0, 5]


def test_a_job_none_of_whose_gpus_work_gives_up():
    job = Script(1, started=0)
    for _ in range(3):
        job.say(*job.start(ready=False), BAD_GPU)
    assert "GPU fault" in job.end.error


def test_a_silent_gpu_counts_only_once_no_slow_peer_can_be_the_cause():
    job = GpuScript(2)
    job.arrive(0, 1)
    job.doing(1, messages.STEP, collectives={"all": 8}, device_busy=True, device_silent=9)
    job.doing(0, messages.STEP, collectives={"all": 7})
    job.wait(60)
    assert not job.logged("gpu hung")
    job.doing(0, messages.STEP, collectives={"all": 8}, device_busy=True)
    job.wait(job.policy.heartbeat_timeout / 2)
    assert job.logged("gpu hung", "worker") == [1]


def test_if_no_gpu_answers_the_group_is_aborted_unless_all_drivers_are_blocked():
    job = GpuScript(2)
    job.arrive(0, 1)
    for number in (0, 1):
        job.doing(number, messages.STEP, collectives={"all": 8}, device_busy=True, device_silent=9)
    job.wait(60)
    assert not job.logged("group stuck")
    job.doing(1, messages.STEP, collectives={"all": 8}, device_busy=True, device_silent=9, device_held_up=True)
    job.wait(1)
    assert job.logged("group stuck", "worker")[:1] == [1] and job.worlds[:2] == [[0, 1], [0, 1]]


def test_a_slow_peer_excuses_a_silent_gpu_however_much_it_has_done_in_other_groups():
    job = GpuScript(3)
    job.arrive(0, 1, 2)
    job.doing(0, messages.STEP, collectives={"all": 7, "pair": 50})
    job.doing(1, messages.STEP, collectives={"all": 8, "pair": 50}, device_busy=True)
    job.doing(2, messages.STEP, collectives={"all": 8}, device_busy=True, device_silent=9)
    job.wait(60)
    assert not job.logged("aborted")


def test_a_silent_gpu_is_found_by_a_peer_that_has_done_less_in_other_groups():
    job = GpuScript(3)
    job.arrive(0, 1, 2)
    job.doing(0, messages.STEP, collectives={"all": 7, "pair": 50}, device_busy=True, device_silent=9)
    job.doing(1, messages.STEP, collectives={"all": 8, "pair": 50})
    job.doing(2, messages.STEP, collectives={"all": 8})
    job.wait(job.policy.heartbeat_timeout / 2)
    assert job.logged("gpu hung", "worker") == [0]


def test_of_several_silent_gpus_none_is_blamed_before_an_abort():
    job = GpuScript(3)
    job.arrive(0, 1, 2)
    for number in range(3):
        job.doing(number, messages.STEP, collectives={"all": 8}, device_busy=True, device_silent=9 if number else 0)
    job.wait(job.policy.heartbeat_timeout / 2)
    assert job.logged("group stuck") and job.worlds[:2] == [[0, 1, 2], [0, 1, 2]]


def test_a_rank_whose_gpu_has_done_all_that_any_has_begun_is_not_taken_to_hang():
    job = GpuScript(2)
    job.arrive(0, 1)
    for number in (0, 1):
        job.doing(number, messages.STEP, collectives={"all": 8}, device_busy=number == 1)
    job.wait(310, beat=4)
    assert job.logged("group stuck") and not job.logged("hung")


@pytest.mark.parametrize(
    ("silent", "peer", "is_found"),
    [
        ({}, {}, True),
        ({"device_held_up": False}, {}, False),
        ({"waits_in": ""}, {}, False),
        ({"waits_in": ""}, {"waits_in": ""}, False),
        ({}, {"waits_in": "Checkpointer.save"}, False),
        ({}, {"collectives": {"all": 7}}, False),
    ],
)
def test_a_silent_gpu_is_found_by_a_peer_that_waits_in_the_same_call(silent, peer, is_found):
    job = GpuScript(2)
    job.arrive(0, 1)
    alike = {"collectives": {"all": 8}, "waits_in": "Checkpointer.close"}
    job.doing(0, messages.STEP, **alike | peer)
    job.doing(1, messages.STEP, **alike | {"device_busy": True, "device_silent": 9, "device_held_up": True} | silent)
    job.wait(job.policy.heartbeat_timeout / 2 if is_found else 60)
    assert job.logged("gpu hung", "worker") == ([1] if is_found else [])
