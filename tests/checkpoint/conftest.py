import pytest

from tests.checkpoint.faults import LocalRoot
from tests.checkpoint.s3_root import S3Root


@pytest.fixture
def run_root(request, tmp_path):
    """A run's root that does not exist yet, with the means to list, damage and stall its files."""
    if getattr(request, "param", "local") == "s3":
        fixture = request.getfixturevalue
        return S3Root(fixture("s3_root"), fixture("s3_server"), lambda: fixture("s3_proxy"))
    return LocalRoot(tmp_path)
