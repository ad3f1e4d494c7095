from tests.elastic.conftest import forked, restart, start, waypost_home  # noqa: F401
