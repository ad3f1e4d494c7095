import pytest

from scripts.benchmarks.scale_workers import MODES, costs
from tests.calls import Calls
from waypost.elastic.protocol.messages import TRAIN, Form, MemberPosition, Share, ShareRelay, split_form


@pytest.mark.parametrize("mode", MODES)
def test_calls_and_bytes_for_each_worker_do_not_grow_with_their_number(mode, monkeypatch):
    for bound in ("watchdog.MAX_SLOWED", "pipeline.commit.MAX_SLOWED"):
        monkeypatch.setattr(f"waypost.elastic.controller.{bound}", 4)
    monkeypatch.setattr("waypost.elastic.protocol.messages.FAN_OUT", 4)
    monkeypatch.setattr("scripts.benchmarks.scale_workers._IN_A_POLL", 2)
    few, many = costs(80, mode, Calls()), costs(400, mode, Calls())
    for label in few:
        assert many[label].work < 5 * 1.25 * few[label].work, label
        assert many[label].nbytes < 5 * 1.15 * few[label].nbytes, label


def test_each_member_is_told_its_place_among_the_nodes():
    told = dict(split_form(Form(1, TRAIN, [7, 3, 9], [0, 0, 1], sources=[0, 1])))
    assert {worker: form.position for worker, form in told.items()} == {
        7: MemberPosition(rank=0, size=3, sources=2, local_rank=0, local_size=2, node=0, nodes=2),
        3: MemberPosition(rank=1, size=3, sources=2, local_rank=1, local_size=2, node=0, nodes=2),
        9: MemberPosition(rank=2, size=3, sources=2, local_rank=0, local_size=1, node=1, nodes=2),
    }


@pytest.mark.parametrize(("given", "passed"), [("aaaa", "a--a"), ("aaab", "a--b"), ("abca", "ab--")])
def test_a_value_from_all_is_repeated_only_once_all_agree(given, passed):
    relay = ShareRelay(Form(1, TRAIN, [0, 1, 2, 3], [0] * 4))
    relayed = [relay.relay(Share(1, "key", value.encode(), is_from_all=True)) for value in given]
    assert "".join("".join(share.value.decode() for share in shares) or "-" for shares in relayed) == passed
