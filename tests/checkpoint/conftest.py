import pytest

from tests.checkpoint.faults import LocalRoot


@pytest.fixture
def run_root(tmp_path):
    """A run's root that does not exist yet, with the means to list, damage and stall its files."""
    return LocalRoot(tmp_path)
