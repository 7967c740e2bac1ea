"""Keeps MLflow up to date from a process of its own.

A thread would hold the interpreter's lock for 6 s in every 1,000 steps that it sends, and could not be ended.
"""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from k3mega.config.stored import stored_config
from k3mega.runtime.children import die_with_parent
from k3mega.runtime.signals import STOP_SIGNALS, stop_signal
from k3mega.tracking.mlflow_sync import MlflowSync, tracking_uri
from k3mega.utils.console import logging_to, say
from k3mega.utils.errors import first_line

INTERVAL_S = 10.0
_HURRIED_S = 1.0
_UNANSWERED_S = 5.0
_LATER = "They stay in metrics.jsonl, and follow later or at the next start."


class Follower:
    """Starts the process that sends a run's metrics to MLflow.

    The job's first process makes one, once the run's `config.yaml` and `metrics.jsonl` are ready.
    """

    def __init__(self, folder: Path, sweep: Path | None, log: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="k3mega-mlflow-", ignore_cleanup_errors=True)
        environment = os.environ | {"TMPDIR": self._scratch.name, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-m", __name__, str(folder), str(sweep or ""), str(log), str(INTERVAL_S)]
        # The signals that stop a job reach all its processes. This one inherits that they are blocked.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def end(self, status: str, in_a_hurry: bool) -> None:
        """Sends the run's final status, and ends the process.

        It waits for the process to catch up, unless the job is about to be started again (`in_a_hurry`), or is told to
        stop meanwhile.
        """
        process = self._process
        started = time.monotonic()
        signalled = stop_signal()
        assert process.stdin
        try:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(f"{status}\n".encode())
            while process.poll() is None and stop_signal() == signalled:
                if in_a_hurry and time.monotonic() > started + _HURRIED_S:
                    break
                time.sleep(0.01)
        finally:
            process.kill()
            process.wait()
            self._scratch.cleanup()


class _Sender(threading.Thread):
    """Sends the new metrics at intervals, and once more with the final status when `closing` is set."""

    def __init__(self, sync: MlflowSync, interval_s: float) -> None:
        super().__init__(daemon=True)
        self._sync = sync
        self._interval_s = interval_s
        self.closing = threading.Event()
        self.last_status = ""
        self.is_failing = False

    def run(self) -> None:
        self._send("RUNNING")
        while not self.closing.wait(self._interval_s):
            self._send("RUNNING")
        self._send(self.last_status)

    def _send(self, status: str) -> None:
        try:
            self._sync.send(status)
        except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of each HTTP library
            self.warn(first_line(error))
        else:
            if self.is_failing:
                say("MLflow has caught up.")
            self.is_failing = False

    def warn(self, reason: str) -> None:
        if not self.is_failing:
            say(f"Warning: MLflow is not taking metrics ({reason}). {_LATER}")
        self.is_failing = True


def _follow(folder: Path, sweep: Path | None, interval_s: float) -> None:
    """Sends metrics until the final status arrives on stdin, and then waits unless a server has stopped answering."""
    sync = MlflowSync(folder, stored_config(folder), sweep)
    sender = _Sender(sync, interval_s)
    sender.start()
    sender.last_status = sys.stdin.readline().strip()
    sender.closing.set()
    uri = tracking_uri(folder)
    is_a_server = ":" in uri and not uri.startswith(("sqlite:", "file:"))
    while sender.last_status and sender.is_alive():
        asked_at = sync.asked_at
        if is_a_server and asked_at and time.monotonic() > asked_at + _UNANSWERED_S:
            sender.warn(f"no answer in {_UNANSWERED_S:.0f} s")
            return
        sender.join(0.05)


if __name__ == "__main__":
    die_with_parent()
    os.nice(10)
    gc.set_threshold(50_000)  # by default, collecting takes a quarter of MLflow's start-up
    with logging_to(Path(sys.argv[3])):
        _follow(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2] else None, float(sys.argv[4]))
    os._exit(0)  # an orderly exit takes a second, and could wait for a request
