"""Saves in the background. Training waits only while the tensors are copied to host memory."""

import errno
import socket
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from k3mega.base.console import note
from k3mega.base.errors import RankError, ReportedError, UserError
from k3mega.checkpoint.store import Checkpoint, CheckpointStore, Checksums, checksums
from k3mega.checkpoint.writer import save_tensors
from k3mega.model.shards import Box
from k3mega.runtime.blame import as_seen_here
from k3mega.runtime.ceilings import now
from k3mega.runtime.timeouts import LONGEST

_NOT_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


class Saver:
    """Every rank makes one, and makes the same calls."""

    def __init__(self, store: CheckpointStore, keep: int, last_seconds: float) -> None:
        self.store, self._keep = store, keep
        # Collectives from two threads must not share a group. A save may take many steps, each of which feeds the
        # watchdog, so only `wait` is timed.
        self._group: Any = dist.new_group(backend="gloo", timeout=LONGEST)
        self._thread = ThreadPoolExecutor(1, "k3mega-saver")
        self._copies: list[tuple[str, Box]] = []
        self._pending: Future[None] | None = None
        self.whole_seconds = last_seconds

    def start(self, step: int, boxes: Iterable[tuple[str, Box]], checkpoint: Checkpoint) -> None:
        """It first waits for the save before. `boxes` must be the same blocks each time."""
        self.wait()
        started, own = now(), [(kind, box) for kind, box in boxes if box.is_first_copy]
        if not self._copies:
            self._copies = [(kind, replace(box, data=_on_host(box.data))) for kind, box in own]
        for (_, copy), (_, box) in zip(self._copies, own, strict=True):
            copy.data.copy_(box.data, non_blocking=True)
        now()  # waits for the copies
        self._pending = self._thread.submit(self._write, step, checkpoint, started)

    def wait(self) -> None:
        """Raises if the save failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """After a failure, only a lone rank can safely wait for its save. The group holds a socket for every other."""
        if kind is None or (issubclass(kind, Exception) and self._group.size() == 1):
            self._thread.shutdown()
            dist.destroy_process_group(self._group)

    def poll(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def _write(self, step: int, checkpoint: Checkpoint, started: float) -> None:
        rank, staging = self._group.rank(), self.store.staging(step)
        try:
            self._on_every_rank(lambda: None if rank else self.store.begin(step))
            self._on_every_rank(lambda: save_tensors(staging, self._copies, self._group))
            own = [*staging.glob(f"__{rank}_*"), *[staging / ".metadata"] * (rank == 0)]
            files: Checksums = {}
            for some in self._on_every_rank(lambda: checksums(own)):
                files |= some
            whole = replace(checkpoint, files=files, seconds=time.perf_counter() - started)
            self._on_every_rank(lambda: None if rank else self.store.commit(step, whole, self._keep))
        except ReportedError:
            self.store.discard_partial()
            raise
        self.whole_seconds = time.perf_counter() - started
        note(f"Wrote {self.store.path(step)} in {self.whole_seconds:.1f} s.")

    def _on_every_rank(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If the disk fails one rank, all raise."""
        result = problem = None
        try:
            result = work()
        except OSError as error:
            problem = self._explained(error)
        except CheckpointException as error:
            if self._group.rank() in error.failures:
                problem = self._explained(error.failures[self._group.rank()][0])
        everyone: list[Any] = [None] * self._group.size()
        dist.all_gather_object(everyone, (result, problem), self._group)
        for rank, (_, problem) in enumerate(everyone):
            if problem:
                raise as_seen_here(problem, rank)
        return [result for result, _ in everyone]

    def _explained(self, error: BaseException) -> ReportedError:
        """Only a lack of room or of rights is the user's to mend. Other faults may pass with a retry."""
        message = f"{socket.gethostname()} could not write a checkpoint to {self.store.folder}"
        if getattr(error, "errno", None) in _NOT_PASSING:
            return UserError(f"{message}: {error}. The earlier ones are whole. Make room, and run it again.")
        return RankError(f"{message}: {error}. The earlier ones are whole.")


def _on_host(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
