"""A worker's event loop, which knows whose code it is running.

Many episodes share one worker. If the code of one hangs or ends the process, the parent must tell which it was. So the
loop writes the number of each running job into memory that both processes share.
"""

import asyncio
import mmap
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any

NO_JOB = -1
JOB: ContextVar[int] = ContextVar("job", default=NO_JOB)
"""The job to which the running code belongs. The tasks that a job starts inherit it."""
_THREADS = 256
_MAIN_THREAD = 0
_BLOCKING_SECONDS = 0.1


class RunningJobs:
    """The job that each thread of one worker is running. It can still be read once the worker has died."""

    def __init__(self, descriptor: int) -> None:
        numbers = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self.slots = numbers[1:]
        self.began = numbers[:1]
        """When the main thread began its latest step, by `time.monotonic_ns`."""

    @staticmethod
    @contextmanager
    def new_file() -> Iterator[int]:
        """Yields the descriptor of a nameless file, in which no thread has a job."""
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(NO_JOB.to_bytes(8, signed=True) * (2 + _THREADS))
            yield file.fileno()

    def main_thread_seconds(self) -> float:
        """Returns how long ago the main thread began its latest step. It tells a hang from an `os._exit(1)`."""
        return (time.monotonic_ns() - self.began[0]) / 1e9

    def culprit(self) -> int | None:
        """Returns the job on the main thread, or else the only one on other threads. None if there is no such job."""
        if self.slots[_MAIN_THREAD] != NO_JOB:
            return self.slots[_MAIN_THREAD]
        jobs = set(self.slots) - {NO_JOB}
        return jobs.pop() if len(jobs) == 1 else None


class WorkerLoop(asyncio.SelectorEventLoop):
    """Notes which job runs, and stops its clock while one blocks it, so that no other job times out for that."""

    def __init__(self, running: RunningJobs) -> None:
        self._running_jobs = running
        self._slots = running.slots
        self._blocked_seconds = 0.0
        self._free_slots = SimpleQueue[int]()
        for slot in range(1, 1 + _THREADS):
            self._free_slots.put(slot)
        self.after_blocking: Callable[[int, float], None] = lambda job, seconds: None
        """A callback that is told which job has blocked the loop, and for how long."""
        super().__init__()
        self.set_default_executor(ThreadPoolExecutor(_THREADS))

    def time(self) -> float:
        return time.monotonic() - self._blocked_seconds

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Schedules a callback, wrapped to record which job it runs for.

        Every step of every task comes through here.
        """
        return super().call_soon(self._run_on_main_thread, callback, arguments, context=context)

    def _run_on_main_thread(self, callback: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._slots[_MAIN_THREAD] = job = JOB.get()
        self._running_jobs.began[0] = time.monotonic_ns()
        callback(*arguments)
        self._slots[_MAIN_THREAD] = NO_JOB  # not in a `finally`: a `SystemExit` must leave its job there
        if (seconds := self._running_jobs.main_thread_seconds()) > _BLOCKING_SECONDS:
            self._blocked_seconds += seconds
            self.after_blocking(job, seconds)

    def run_in_executor(self, executor: Any, function: Any, *arguments: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is not None:  # the user's own may send the function to another process
            return super().run_in_executor(executor, function, *arguments)
        return super().run_in_executor(None, self._run_on_other_thread, JOB.get(), function, arguments)

    def _run_on_other_thread(self, job: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        slot = self._free_slots.get()
        self._slots[slot] = job
        try:
            return function(*arguments)
        finally:
            self._slots[slot] = NO_JOB
            self._free_slots.put(slot)
