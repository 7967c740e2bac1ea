"""Turns a hang into stack traces, the names of the ranks that fell silent, and an exit. It does not import torch.

Ranks are fed at different moments, so their clocks cannot show who is at fault. The first to run out raises an alarm
in the run's folder, every rank that still can answers with its stack traces, and the first names those that did not.
"""

import faulthandler
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from k3mega.base.console import note
from k3mega.base.errors import HangError
from k3mega.runtime.timeouts import bounded

STACKS = "stacks"
_ALARM = "alarm"
_SILENT = "silent.txt"  # a rank and its host on each line, for `slurm/pretrain.sh`
# For thousands of ranks to write a file each.
GRACE_SECONDS = 10.0


def clear_stacks(run_dir: Path) -> None:
    """One rank calls it, before any has a watchdog."""
    (run_dir / STACKS).mkdir(exist_ok=True)
    for pattern in (_ALARM, _SILENT, "rank_*.txt"):
        for path in (run_dir / STACKS).glob(pattern):
            path.unlink()


def _complain(message: str) -> None:
    print(f"k3mega: error: {message}", file=sys.stderr, flush=True)
    note(message, on_any_rank=True)


class Watchdog:
    def __init__(self, run_dir: Path, rank: int, hosts: list[str], seconds: float) -> None:
        self._folder, self._rank, self._hosts, self._seconds = run_dir / STACKS, rank, hosts, bounded(seconds)
        self._poll_seconds = min(30.0, self._seconds / 10)
        self._answer_seconds = 2 * self._poll_seconds + GRACE_SECONDS
        self._closed = threading.Event()
        self.feed()
        threading.Thread(target=self._watch, name="k3mega-watchdog", daemon=True).start()

    def feed(self) -> None:
        self._due = time.monotonic() + self._seconds
        # This one needs no Python, and so also ends a rank that hangs while it holds the interpreter.
        faulthandler.dump_traceback_later(self._seconds + self._answer_seconds + 3 * GRACE_SECONDS, exit=True, file=2)

    def close(self) -> None:
        self._closed.set()
        faulthandler.cancel_dump_traceback_later()

    def _files(self) -> set[str]:
        """A listing, since NFS may remember for a minute that one name is missing."""
        return {path.name for path in self._folder.iterdir()}

    def _watch(self) -> None:
        while (left := self._due - time.monotonic()) > 0:
            if self._closed.wait(min(left, self._poll_seconds)):
                return
            with suppress(OSError):  # a hiccup of the file system is no hang
                if _ALARM in self._files():
                    break
        is_stuck = True
        try:
            is_stuck = self._report()
        except OSError as error:
            _complain(f"{self._headline()} Its stack traces follow, since they cannot be saved: {error}")
            faulthandler.dump_traceback(2)
        finally:
            if is_stuck:
                os._exit(HangError.exit_code)

    def _headline(self) -> str:
        waited = time.monotonic() - self._due + self._seconds
        return f"No progress for {waited:.0f} s on rank {self._rank} on {self._hosts[self._rank]}."

    def _raise_alarm(self) -> bool:
        """Returns whether this rank is the first to."""
        try:
            (self._folder / _ALARM).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _report(self) -> bool:
        """Returns False if the work ends meanwhile: ranks that have moved on would pass for silent."""
        is_first = self._raise_alarm()
        with (self._folder / f"rank_{self._rank}.txt").open("w") as file:
            print(self._headline(), file=file, flush=True)
            faulthandler.dump_traceback(file)
        if not is_first:
            # A launcher kills every rank once one exits.
            return not self._closed.wait(self._answer_seconds + GRACE_SECONDS)
        _complain(f"{self._headline()} The limit is train.hang_seconds. Stack traces: {self._folder}")
        if self._closed.wait(self._answer_seconds):
            return False
        answers = self._files()
        silent = [(rank, host) for rank, host in enumerate(self._hosts) if f"rank_{rank}.txt" not in answers]
        (self._folder / _SILENT).write_text("".join(f"{rank} {host}\n" for rank, host in silent))
        names = ", ".join(f"rank {rank} on {host}" for rank, host in silent[:16])
        more = f" and {len(silent) - 16} more, listed in {_SILENT}" if len(silent) > 16 else ""
        _complain(f"Fell silent: {names}{more}." if silent else "No rank fell silent. Compare their stack traces.")
        return True
