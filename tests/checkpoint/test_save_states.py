"""The save path's state machine is the one that the docs draw, and a slot outlives all but its last lease."""

import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from waypost.checkpoint.save.slots.pool import SlotLeases
from waypost.checkpoint.save.states import TRANSITIONS, SaveState


def test_the_diagram_has_exactly_the_allowed_transitions():
    page = (Path(__file__).parents[2] / "docs" / "save-path.md").read_text()
    allowed = {(state.name, following.name) for state in SaveState for following in TRANSITIONS[state]}
    assert set(re.findall(r"(\w+) --> (\w+)", page)) == allowed


@pytest.mark.parametrize("is_reusable", [True, False])
def test_a_slot_is_freed_once_by_its_last_lease(is_reusable):
    reused, discarded = [], []
    leases = SlotLeases(SimpleNamespace(give_back=reused.append, discard=discarded.append), threading.Condition())
    first = leases.reserve()
    first.attach("slot")
    second = first.share()
    if not is_reusable:
        first.forbid_reuse()
    first.release()
    first.release()
    assert (second.slot, leases.slots_in_use, reused, discarded) == ("slot", 1, [], [])
    second.release()
    assert (reused, discarded) == ((["slot"], []) if is_reusable else ([], ["slot"]))
    assert leases.slots_in_use == 0
    assert first.share_if_leased() is None
