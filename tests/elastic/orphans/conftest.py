import contextlib

import pytest

from tests.elastic.orphans.killable import KillableJob
from tests.elastic.orphans.processes import FOR_EVER


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def killable(tmp_path, root):
    """Starts a job, and returns once its workers have called `reach` that often."""
    with contextlib.ExitStack() as stack:

        def start(train, reached=1, **options):
            defaults = {} if options.get("mode") else {"deterministic": True, "save_every": FOR_EVER}
            job = stack.enter_context(KillableJob(train, tmp_path, **{"checkpoint": root, **defaults, **options}))
            job.until(lambda: len(list(tmp_path.glob("reached *"))) >= reached)
            return job

        yield start
