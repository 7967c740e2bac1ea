"""Saves checkpoints in the background. Training waits only while the tensors are copied to host memory."""

import errno
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from k3mega.checkpoint.store import Checkpoint, CheckpointStore
from k3mega.checkpoint.writer import TableWriter, Written, save_blocks
from k3mega.model.shards import Box
from k3mega.runtime.blame import as_seen_here
from k3mega.runtime.ceilings import now
from k3mega.runtime.timeouts import LONGEST
from k3mega.utils.console import note
from k3mega.utils.errors import RankError, ReportedError, UserError

_LASTING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


class Saver:
    """Writes a run's checkpoints from a thread. Every rank makes one, and makes the same calls."""

    def __init__(
        self, store: CheckpointStore, keep: int, last_seconds: float, frozen: Sequence[tuple[str, Box]] = ()
    ) -> None:
        """Starts the thread. `frozen` are tensors on the host that never change, and go into every checkpoint."""
        self.store = store
        self._frozen = frozen
        self._keep = keep
        # Collectives from two threads must not share a group. A save may take many steps, each of which feeds the
        # watchdog, so only `wait` is timed.
        self._group: Any = dist.new_group(backend="gloo", timeout=LONGEST)
        self._thread = ThreadPoolExecutor(1, "k3mega-saver")
        self._tables = TableWriter()
        self._copies: list[tuple[str, Box]] = []
        self._pending: Future[None] | None = None
        self.whole_seconds = last_seconds

    def start(self, step: int, boxes: Iterable[tuple[str, Box]], checkpoint: Checkpoint) -> None:
        """Waits for the last save, copies the tensors to the host, and starts to write them.

        `boxes` must be the same blocks each time, since the host's copies are used again.
        """
        self.wait()
        started = now()
        own = [(kind, box) for kind, box in boxes if box.is_first_copy]
        if not self._copies:
            self._copies = [(kind, replace(box, data=_on_host(box.data))) for kind, box in own]
        for (_, copy), (_, box) in zip(self._copies, own, strict=True):
            copy.data.copy_(box.data, non_blocking=True)
        now()  # waits for the copies
        self._pending = self._thread.submit(self._write, step, checkpoint, started)

    def wait(self) -> None:
        """Waits until the save in progress is on disk, and raises if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """Ends the thread, and the process group, which holds a socket for every other rank.

        After a failure it does so only on a lone rank, since no other can safely wait for its save.
        """
        if kind is None or (issubclass(kind, Exception) and self._group.size() == 1):
            self._thread.shutdown()
            dist.destroy_process_group(self._group)

    def poll(self) -> None:
        """Raises if a save has failed, without waiting for one that is in progress."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def _write(self, step: int, checkpoint: Checkpoint, started: float) -> None:
        rank = self._group.rank()
        staging = self.store.staging(step)

        def commit(everyone: list[Written]) -> None:
            files = self._tables.write(staging, everyone)
            self.store.commit(step, replace(checkpoint, files=files, seconds=time.perf_counter() - started), self._keep)

        try:
            self._on_first_rank(lambda: self.store.begin(step))
            own = self._on_every_rank(lambda: save_blocks(staging, [*self._copies, *self._frozen], rank))
            everyone: Any = None if rank else [None] * self._group.size()
            dist.gather_object(own, everyone, 0, self._group)
            self._on_first_rank(lambda: commit(everyone))
        except ReportedError:
            if not rank:
                self.store.discard_partial()
            raise
        self.whole_seconds = time.perf_counter() - started
        note(f"Wrote {self.store.path(step)} in {self.whole_seconds:.1f} s.")

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        """Runs `work` on the first rank while the others wait. If the disk fails it, all ranks raise."""
        self._on_every_rank(lambda: work() if self._group.rank() == 0 else None)

    def _on_every_rank(self, work: Callable[[], Any]) -> Any:
        """Returns this rank's result of `work`. If the disk fails one rank, all ranks raise."""
        result = problem = None
        try:
            result = work()
        except OSError as error:
            problem = self._explained(error)
        problems: list[Any] = [None] * self._group.size()
        dist.all_gather_object(problems, problem, self._group)
        for rank, problem in enumerate(problems):
            if problem:
                raise as_seen_here(problem, rank)
        return result

    def _explained(self, error: BaseException) -> ReportedError:
        """Returns the error to report for a failed write.

        Only a lack of room or of rights is the user's to mend. Other faults may pass with a retry.
        """
        message = f"{socket.gethostname()} could not write a checkpoint to {self.store.folder}"
        if any(os.strerror(number) in str(error) for number in _LASTING_ERRORS):  # `copytree` keeps only the message
            return UserError(f"{message}: {error}. The earlier ones are whole. Make room, and run it again.")
        return RankError(f"{message}: {error}. The earlier ones are whole.")


def _on_host(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
