"""One node's workers. One that dies is replaced, and fails only the job at fault."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Protocol

from k3mega.config.schema import Config
from k3mega.rl import worker
from k3mega.rl.messages import Done, Failed, Link, Lost, Ready, RunEpisode, ScoreGroup
from k3mega.rl.worker_loop import RunningJobs

_MOST_BY_DEFAULT = 16
_CLOSING_SECONDS = 5


class Workers(Protocol):
    """Sends messages to the `count` workers, which are numbered from 0, and receives theirs."""

    count: int

    def send(self, number: int, message: Any) -> None: ...

    def receive(self, seconds: float) -> list[Any]:
        """Returns the messages that have arrived, waiting at most `seconds` for the first."""


def default_count(config: Config) -> int:
    """Returns how many workers a node runs: `rl.workers`, or else half its cores, up to a limit."""
    return config.rl.workers or max(1, min(_MOST_BY_DEFAULT, len(os.sched_getaffinity(0)) // 2))


class _Process:
    """One worker's process, with the link to it and the jobs that it has been given."""

    def __init__(self, config: Config) -> None:
        ours, theirs = socket.socketpair()
        with theirs, RunningJobs.new_file() as shared:
            self.running = RunningJobs(shared)
            # In a session of its child, since a terminal's Ctrl-C would also reach the programs that it starts.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno()), str(shared)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), shared],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        self.link = Link(ours.detach())
        self.jobs = set[int]()
        self.is_ready = False
        self.link.send((config.env.by_name, config.run.module_dirs))


class NodeWorkers:
    """The `Workers` of this node, each a child process."""

    def __init__(self, config: Config, count: int) -> None:
        self._config = config
        self.count = count
        self._longest_timeout = max(each.timeout for each in config.env.by_name.values())
        self._processes = [_Process(config) for _ in range(count)]

    def send(self, number: int, message: Any) -> None:
        child = self._processes[number]
        if isinstance(message, RunEpisode | ScoreGroup):
            child.jobs.add(message.job)
        if message.job in child.jobs:  # or else it is meant for one that has died
            child.link.send(message)

    def receive(self, seconds: float) -> list[Any]:
        found: list[Any] = []
        ready = wait([child.link.connection for child in self._processes], seconds)
        for number, child in enumerate(self._processes):
            try:
                while child.link.connection in ready and child.link.connection.poll():
                    message = child.link.connection.recv()
                    found.append(message)
                    child.is_ready |= isinstance(message, Ready)
                    if isinstance(message, Done | Failed):
                        child.jobs.discard(message.job)
            except (EOFError, OSError):
                found += self._replace(number)
        return found

    def _replace(self, number: int) -> list[Any]:
        """Replaces a worker that has died, and returns a message for each job that it had."""
        dead = self._processes[number]
        dead.link.close()
        self._end(dead)
        self._processes[number] = _Process(self._config)
        status = dead.process.returncode
        if not dead.is_ready:
            how = "took over env.timeout" if status == worker.STUCK else f"ended with status {status}"
            return [Ready(f"A worker {how} while it started the environments.")]

        def failed(job: int) -> Failed:
            if status == worker.STUCK and dead.running.main_thread_seconds() > self._longest_timeout:
                return Failed(job, "timed_out", "Code held its worker for over env.timeout.")
            return Failed(job, "crashed", f"Its worker ended with status {status}.")

        if (culprit := dead.running.culprit()) in dead.jobs:
            return [failed(job) if job == culprit else Lost(job, None) for job in sorted(dead.jobs)]
        return [Lost(job, failed(job)) for job in sorted(dead.jobs)]

    @staticmethod
    def _end(child: _Process) -> None:
        """Gives a worker a few seconds to exit, and then kills it."""
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(_CLOSING_SECONDS)
        child.process.kill()
        child.process.wait()

    def close(self) -> None:
        for child in self._processes:
            child.link.send(())
            child.link.close()
        while self._processes:
            self._end(self._processes.pop())
