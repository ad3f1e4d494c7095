"""Commands for a user who reaches only Ray's dashboard, as for `ray job submit`.

A command is submitted as a short Ray job, which runs this module on the head and prints the answer. So it takes the
right to run code on the cluster, and the training job's secret never leaves the cluster.
"""

import json
import logging
import os
import re
import sys
import time
import uuid
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

import msgspec

from waypost.elastic.driver.cluster_registry import ClusterJobs
from waypost.elastic.protocol.questions import Question
from waypost.elastic.report import log_files
from waypost.elastic.report.log_files import Fetched, Source
from waypost.errors import NotFoundError, PeerError, WaypostError, decode_error, encode_error
from waypost.runtime.deadlines import BackgroundCall
from waypost.runtime.patching import environment

_MARK, _PREFIX = "waypost's answer: ", "waypost-command-"
# A job that is deleted as soon as it has ended is listed again, as failed.
_LISTED_SECONDS = 30.0
# How long Ray may take to start and end the job, beside the time that the question is given.
_LAUNCH_SECONDS = 90.0
_POLL_SECONDS = 0.2


class _Request(msgspec.Struct):
    """With neither a question nor `wants_log`, it asks for the names of the running jobs."""

    timeout: float
    job: str | None = None
    question: Question | None = None
    wants_log: bool = False


class DashboardJobs:
    """As `ClusterJobs`, through the dashboard at `url`."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout

    def running(self) -> list[str]:
        return list(self._relay(_Request(self._timeout)))

    def ask(self, job: str | None, question: Question, timeout: float) -> dict[str, Any]:
        return dict(self._relay(_Request(timeout, job, question)))

    def log_of(self, run: str | None) -> list[Source]:
        return [Fetched(*self._relay(_Request(self._timeout, run, wants_log=True)))]

    def _relay(self, request: _Request) -> Any:
        seconds = request.timeout + _LAUNCH_SECONDS
        call = BackgroundCall(lambda: self._submit(request, time.monotonic() + seconds)).start("waypost-dashboard")
        try:
            # Ray's client sets no timeout of its own.
            if not call.join(seconds + 10 * _POLL_SECONDS):
                raise TimeoutError(f"it has not answered in {seconds:g} s")
            output = call.result()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise PeerError(f"cannot ask Ray at {self._url} for its jobs: {reason}") from None
        if not (found := re.search(rf"^{_MARK}(\S+)$", output, re.MULTILINE)):
            last = (output.strip().splitlines() or ["it printed nothing"])[-1]
            raise PeerError(f"the command has failed on the head of {self._url}, which needs this waypost too: {last}")
        error_data, value = msgspec.msgpack.decode(b64decode(found[1]))
        if error_data:
            raise decode_error(error_data)
        return value

    def _submit(self, request: _Request, until: float) -> str:
        from ray.job_submission import JobStatus, JobSubmissionClient

        logging.getLogger("ray").setLevel(logging.ERROR)
        with environment({"RAY_API_SERVER_ADDRESS": self._url, "RAY_ADDRESS": self._url}):
            client = JobSubmissionClient(self._url, headers=json.loads(os.environ.get("RAY_JOB_HEADERS", "null")))
        encoded = b64encode(msgspec.msgpack.encode(request)).decode()
        entrypoint = f'"$(command -v python || command -v python3)" -m {__name__} {encoded}'
        output = _output_of(client, entrypoint, None, until)
        if _MARK not in output:
            # The cluster may have waypost only in the runtime environment of the job that is asked for.
            jobs = [job for job in client.list_jobs() if job.status == JobStatus.RUNNING and job.runtime_env]
            for job in sorted(jobs, key=lambda job: ("waypost" not in job.entrypoint, -(job.start_time or 0))):
                if "No module named" in output and _MARK not in output:
                    output = _output_of(client, entrypoint, job.runtime_env, until)
        return output


def _output_of(client: Any, entrypoint: str, runtime_env: dict[str, Any] | None, until: float) -> str:
    """Run a job to its end, and take earlier ones of its kind off `ray job list`."""
    name = _PREFIX + uuid.uuid4().hex
    client.submit_job(entrypoint=entrypoint, submission_id=name, runtime_env=runtime_env)
    while not client.get_job_status(name).is_terminal():
        if time.monotonic() > until:
            client.stop_job(name)
            raise TimeoutError("the job that carries the command has not ended in time")
        time.sleep(_POLL_SECONDS)
    output = str(client.get_job_logs(name))
    with suppress(RuntimeError):  # another command may be deleting them too
        ended = {job.submission_id or "": job.end_time for job in client.list_jobs() if job.end_time}
        for other, milliseconds in ended.items():
            if other.startswith(_PREFIX) and ended.get(name, 0) - milliseconds > 1000 * _LISTED_SECONDS:
                client.delete_job(other)
    return output


def _perform(request: _Request) -> Any:
    jobs = ClusterJobs(os.environ["RAY_ADDRESS"], request.timeout)
    if request.question is not None:
        return jobs.ask(request.job, request.question, request.timeout)
    if not request.wants_log:
        return jobs.running()
    try:
        # A root that only the cluster has holds all its runs, where a driver has only its own.
        sources = log_files.find_log(request.job) if os.sep in (request.job or "") else jobs.log_of(request.job)
    except NotFoundError:
        sources = jobs.log_of(request.job)
    return Fetched.of(sources)


if __name__ == "__main__":
    try:
        outcome = b"", _perform(msgspec.msgpack.decode(b64decode(sys.argv[1]), type=_Request))
    except WaypostError as failure:
        outcome = encode_error(failure), None
    print(f"\n{_MARK}{b64encode(msgspec.msgpack.encode(outcome)).decode()}")
