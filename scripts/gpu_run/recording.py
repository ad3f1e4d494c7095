"""A plugin for pytest, which records each check's result and keeps one that hangs from taking the others' time."""

import signal
from collections.abc import Iterator

import pytest

from scripts.gpu_run.parts import record

_SECONDS = 90


def _name(item: pytest.Item) -> str:
    words = item.originalname.removeprefix("test_").replace("_", " ")
    details = item.callspec.id.partition("-")[2]  # the first is the hardware
    return f"{words} ({details})" if details else words


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        record(check=_name(item), result=None, is_optional=item.get_closest_marker("xfail") is not None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"it took more than {_SECONDS} s"))
    signal.alarm(_SECONDS)
    try:
        return (yield)
    finally:
        signal.alarm(0)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Iterator[None]:
    report = yield
    if call.when == "call" or not report.passed:
        lines = str(call.excinfo.value).strip().splitlines() if call.excinfo else []
        # A rank's failure has its traceback first.
        detail = next((line for line in reversed(lines) if "Error: " in line), lines[0] if lines else "")
        is_optional = hasattr(report, "wasxfail")
        result = "failed" if is_optional and report.skipped else report.outcome
        record(check=_name(item), result=result, is_optional=is_optional, detail=detail[:200])
        if call.excinfo and result != "skipped":  # now, as the part may not live to print its summary
            item.config.get_terminal_writer().write(f"\n{report.longreprtext}\n{report.capstderr}\n", flush=True)
    return report
