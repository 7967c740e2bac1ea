"""Turns a hang into stack traces and an exit. It does not import torch."""

import faulthandler
import os
import socket
import sys
import threading
import time
from pathlib import Path

from k3mega.config.errors import HangError

STACKS = "stacks"
# A launcher kills every rank once one exits, and the others need a moment to write theirs.
GRACE_SECONDS = 10.0


class Watchdog:
    def __init__(self, run_dir: Path, rank: int, seconds: float) -> None:
        self._path, self._seconds = run_dir / STACKS / f"rank_{rank}.txt", seconds
        self._path.unlink(missing_ok=True)
        self._closed = threading.Event()
        self.feed()
        threading.Thread(target=self._watch, name="k3mega-watchdog", daemon=True).start()

    def feed(self) -> None:
        self._due = time.monotonic() + self._seconds
        # This one needs no Python, and so also ends a rank that hangs while it holds the interpreter.
        faulthandler.dump_traceback_later(self._seconds + 3 * GRACE_SECONDS, exit=True, file=2)

    def close(self) -> None:
        self._closed.set()
        faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        while (left := self._due - time.monotonic()) > 0:
            if self._closed.wait(left):
                return
        if left < -GRACE_SECONDS / 2:
            # This process was itself frozen. The missing file is how `slurm/pretrain.sh` finds its host.
            self._path = self._path.with_suffix(".late.txt")
        try:
            message = f"No progress for {self._seconds:g} s (train.hang_seconds) on {socket.gethostname()}."
            print(f"k3mega: error: {message} Stack traces: {self._path}", file=sys.stderr, flush=True)
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("w") as file:
                print(message, file=file, flush=True)
                faulthandler.dump_traceback(file)
            time.sleep(GRACE_SECONDS)
        finally:
            os._exit(HangError.exit_code)
