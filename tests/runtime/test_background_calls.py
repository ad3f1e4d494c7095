import threading
import weakref

import pytest

from waypost.runtime.deadlines import BackgroundCall


def test_a_blocked_call_can_be_left_behind_and_still_finishes():
    gate = threading.Event()
    call = BackgroundCall(gate.wait).start("test")
    assert not call.join(0.01) and not call.done()
    gate.set()
    assert call.join(60) and call.result() is True


def test_a_failed_call_keeps_nothing_of_its_work_alive():
    class Work:
        def __call__(self):
            raise KeyError

    work = Work()
    alive, call = weakref.ref(work), BackgroundCall(work)
    del work
    call.run()
    assert isinstance(call.exception(), KeyError) and alive() is None


def test_an_unexpected_error_is_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        BackgroundCall(lambda: 1 / 0, catch=RuntimeError).run()
