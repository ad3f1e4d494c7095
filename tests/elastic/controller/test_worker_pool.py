import pytest

from tests.elastic.controller.scripted import Script


@pytest.mark.parametrize(("joining", "last_wait"), [(0.5, 0.5), (10, 8)])
def test_growth_backs_off_only_from_stays_that_do_not_repay_the_joining(joining, last_wait):
    job = Script(1, 2, started=1)
    for _ in range(8):
        (newcomer,), came = job.start(), job.now
        while newcomer not in job.members:
            job.step()
        waited = job.now - came
        job.step(seconds=joining)
        job.step(20)
        job.kill(newcomer)
    assert waited == last_wait
