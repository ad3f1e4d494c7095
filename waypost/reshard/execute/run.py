"""Running a conversion: execute the tasks that the journal does not list as done, then install the output."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import msgpack

from waypost.errors import CorruptError, FencedError, MismatchError, StorageError, UnsupportedError, WaypostError
from waypost.reshard.execute.destination import OutputDestination
from waypost.reshard.execute.journal import ConversionStage, Journal
from waypost.reshard.execute.tasks import PartTask, Task, TaskContext, TaskResult, digests_of, tasks_of
from waypost.reshard.files.output import Output
from waypost.reshard.formats.registry import is_marker
from waypost.runtime.deadlines import in_parallel, supervise
from waypost.universal_format.storage.base import PartStorage

_SMALL_FILE_THREADS = 8
_STOP_SECONDS = 2.0
_QUEUED_TASKS = 4096

# Runs the tasks of these numbers, each with `run.dependency_results`, and passes each result to `run.record_result`.
Executor = Callable[["ConversionRun", Sequence[int]], None]


def thread_executor(threads: int) -> Executor:
    def run_task(run: "ConversionRun", number: int) -> None:
        context = TaskContext(run.staging, run.tokens)
        run.record_result(number, run.tasks[number].run(context, run.dependency_results(number)))

    def execute(run: "ConversionRun", numbers: Sequence[int]) -> None:
        for at in range(0, len(numbers), _QUEUED_TASKS):
            in_parallel((partial(run_task, run, number) for number in numbers[at : at + _QUEUED_TASKS]), threads)

    return execute


class ConversionRun:
    """One execution of a plan, which resumes an interrupted one with the same fingerprint."""

    def __init__(self, output: Output, fingerprint: str, destination: OutputDestination, overwrite: bool) -> None:
        self.output, self.fingerprint, self.destination = output, fingerprint, destination
        self.tasks: list[Task] = tasks_of(output)
        self.nbytes = sum(task.nbytes for task in self.tasks)
        # The bytes written so far, and how many of them an earlier run wrote.
        self.bytes_done = self.bytes_resumed = 0
        self.tokens: dict[str, str] = {}
        # The results are kept encoded, which takes a fifth of the memory.
        self._done: dict[int, bytes] = {}
        # The sizes of the files that are written in parts and have yet to be completed.
        in_parts = set(map(_file_in_parts, self.tasks))
        self._in_parts = {file.path: file.nbytes for file in output.files if file.path in in_parts}
        self._overwrite, self._ended = overwrite, threading.Event()
        self.journal: Journal
        self.staging: PartStorage

    def dependency_results(self, number: int) -> list[TaskResult]:
        return list(map(self._result_of, self.tasks[number].depends_on))

    def _result_of(self, number: int) -> TaskResult:
        return msgpack.decode(self._done[number], type=TaskResult)

    def record_result(self, number: int, done: TaskResult) -> None:
        self._done[number] = msgpack.encode(done)
        self.bytes_done += self.tasks[number].nbytes
        path = _file_in_parts(self.tasks[number])
        self.journal.record(number, done, {path: self.tokens[path]} if path else {})

    def check_target(self) -> list[str]:
        """Raise unless the target may be written. Returns the files that the output will replace."""
        return self.destination.check(self._overwrite, self.output)

    def execute(self, executor: Executor, check_source: Callable[[], None]) -> None:
        try:
            while not self._attempt(executor, check_source):
                pass
        finally:
            self._ended.set()

    def save_progress(self) -> None:
        """After an interrupted `execute`, wait for it to release the target, and record its finished tasks."""
        self._ended.wait(_STOP_SECONDS)
        if self._done:
            with suppress(WaypostError):
                supervise(self.journal.flush, _STOP_SECONDS)

    def _attempt(self, executor: Executor, check_source: Callable[[], None]) -> bool:
        """Write the output and return True, or else finish or discard an earlier conversion and return False."""
        destination = self.destination
        with destination.locked():
            self.check_target()  # another conversion may have finished since the plan was made
            self.journal = journal = destination.journal()
            is_stale = journal.exists and destination.is_stale(journal.state)
            if not journal.exists or (journal.state.fingerprint == self.fingerprint and not is_stale):
                self._write(executor, check_source)
                return True
            if not (is_stale or self._overwrite):
                raise StorageError(
                    f"{destination.url} holds an unfinished conversion of other files or with other options; "
                    "run that one again, or pass --overwrite to start afresh"
                )
            journal.claim(self.fingerprint)
            if not is_stale and destination.is_installing(journal.state):
                destination.install(journal, self.output)
            else:
                destination.discard(journal)
            return False

    def _write(self, executor: Executor, check_source: Callable[[], None]) -> None:
        journal = self.journal
        journal.claim(self.fingerprint)
        try:
            if journal.state.stage >= ConversionStage.STAGED:
                self.bytes_done = self.bytes_resumed = self.nbytes
            else:
                self._begin()
                for wave in sorted({task.wave for task in self.tasks}):
                    left = [n for n, task in enumerate(self.tasks) if task.wave == wave and n not in self._done]
                    executor(self, left)
                check_source()
                self._complete()
        except (CorruptError, MismatchError, UnsupportedError):
            # A rerun would fail in the same way, so what was written is of no use.
            with suppress(WaypostError):
                journal.check_owner()
                self.destination.discard(journal)
            raise
        except StorageError:
            try:
                journal.flush()
                journal.check_owner()
            except FencedError:  # a takeover is the real cause of the error
                raise
            except WaypostError:
                pass
            raise
        self.destination.install(journal, self.output)

    def _begin(self) -> None:
        """Work out which of an earlier run's results still hold, and start the uploads that are missing."""
        journal = self.journal
        if journal.state.stage == ConversionStage.CLAIMED:
            self.destination.prepare(journal, self.output)
        self.staging = staging = self.destination.staging(journal.state)
        earlier = {path: token for path, token in journal.state.tokens.items() if path in self._in_parts}
        self._done = {
            number: msgpack.encode(done)
            for tokens, batch in journal.batches()
            for number, done in batch.items()
            if (path := _file_in_parts(self.tasks[number])) is None or tokens.get(path) == earlier.get(path, "")
        }
        lacking = {_file_in_parts(task) for number, task in enumerate(self.tasks) if number not in self._done}
        self.tokens = {path: token for path, token in earlier.items() if staging.takes_parts(path, token)}
        # A single file that is written in place may be the old one, even if it has the right size.
        may_be_old = journal.state.in_place and self.output.single_file
        for path in () if may_be_old else earlier.keys() - self.tokens.keys() - lacking:
            if self._is_there(path, self._in_parts[path]):
                self.tokens[path] = earlier[path]
                del self._in_parts[path]
        self._done = {number: done for number, done in self._done.items() if self._is_still_written(number)}
        self.bytes_done = self.bytes_resumed = sum(self.tasks[number].nbytes for number in self._done)
        fresh = [path for path in self._in_parts if path not in self.tokens]
        begin = (partial(staging.begin_parts, path, self._in_parts[path]) for path in fresh)
        self.tokens |= zip(fresh, in_parallel(begin, _SMALL_FILE_THREADS), strict=True)
        journal.update(stage=ConversionStage.WRITING, tokens=self.tokens)

    def _is_still_written(self, number: int) -> bool:
        """Whether what an earlier run wrote is still there."""
        if path := _file_in_parts(self.tasks[number]):
            return path in self.tokens
        return all(self._is_there(*file) for file in self._result_of(number).files.items())

    def _is_there(self, path: str, nbytes: int) -> bool:
        return self.staging.exists(path) and self.staging.size(path) == nbytes

    def _complete(self) -> None:
        """Complete the uploads and write the closing files, with the files that mark a whole checkpoint last."""
        staging = self.staging
        closing = self.output.closing(digests_of(self.tasks, map(self._result_of, range(len(self.tasks)))))
        receipts: dict[str, list[object]] = {path: [] for path in self.tokens}
        for number, task in enumerate(self.tasks):
            if path := _file_in_parts(task):
                receipts[path].append(self._result_of(number).receipt)
        self.journal.flush()
        self.journal.check_owner()
        self.check_target()  # files that have appeared there meanwhile must not be replaced
        last = closing[-1][0] if closing else ""
        markers = [(path, data) for path, data in closing if is_marker(path) or path == last]
        steps = [
            *(partial(staging.write, p, memoryview(data)) for p, data in closing if not is_marker(p) and p != last),
            *(partial(staging.complete_parts, p, self.tokens[p], receipts[p], n) for p, n in self._in_parts.items()),
        ]
        in_parallel(steps, _SMALL_FILE_THREADS)
        self.destination.remove_temp_files(staging, self.tokens)
        for path, data in markers:
            staging.write(path, memoryview(data))
        written = [
            *self.tokens,
            *(path for number in self._done for path in self._result_of(number).files),
            *dict(closing),
        ]
        self.destination.record_staged(self.journal, written, last)


def _file_in_parts(task: Task) -> str | None:
    return task.file.path if isinstance(task, PartTask) and not task.is_whole else None
