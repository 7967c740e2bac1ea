"""Asks the source for each global batch, reads this rank's rows of it, and takes them to the device."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist

from k3mega.batch.global_batch import GlobalBatch
from k3mega.batch.micro_batch import LaidOut, RankBatch, SharedLaidOut
from k3mega.batch.prefix_sharing import PrefixSharing, Saved, SharedPart
from k3mega.batch.row import HASH_MODULUS, Row, row_hash, without_last_mtp_targets
from k3mega.batch.source import BatchSource
from k3mega.config.curriculum import Phase
from k3mega.config.schema import Config
from k3mega.parallel.groups import Groups
from k3mega.utils.errors import UserError
from k3mega.utils.files import plain_data

_THREAD = "k3mega-loader"
_OnHost = tuple[LaidOut | SharedLaidOut, RankBatch]


def is_reading_ahead() -> bool:
    """Returns whether the caller runs on the loader's prefetch thread."""
    return threading.current_thread().name.startswith(_THREAD)


def check_ids(row: Row, vocab_size: int, source: str) -> None:
    """Refuses a token id outside the vocabulary, which a vocabulary-parallel embedding would embed as zeros."""
    if (largest := int(np.max(row.tokens))) >= vocab_size:
        raise UserError(f"{source} gave token id {largest}, outside the model's vocabulary of {vocab_size}.")


class Loader:
    """Gives this rank its micro-batches for each step of one phase, and prefetches them if the source allows it."""

    def __init__(
        self,
        source: BatchSource,
        config: Config,
        phase: Phase,
        groups: Groups,
        device: torch.device,
        sharing: PrefixSharing | None = None,
    ) -> None:
        self._source = source
        self._sharing = sharing
        self._config = config
        self._phase = phase
        self._groups = groups
        self._device = device
        self._name = type(source).__name__
        if config.data.loader == "dali" and not source.may_read_ahead:
            raise UserError(f"data.loader=dali reads ahead, which {self._name} does not allow. Use data.loader=torch.")

    def batches(self, seen: int) -> Generator[RankBatch]:
        """Yields the phase's batches, from the point where the run has seen `seen` tokens."""
        on_host = self._read(seen)
        with closing(_prefetched(on_host) if self._source.may_read_ahead else on_host) as ready:
            if self._config.data.loader == "dali":
                from k3mega.batch.dali import with_dali

                for ids, (laid_out, batch) in with_dali(((each[0].ids, each) for each in ready), self._device):
                    self._check_ranks_agree(batch.checksum)
                    yield replace(batch, micro_batches=laid_out.micro_batches(ids))
            else:
                for laid_out, batch in ready:
                    self._check_ranks_agree(batch.checksum)
                    yield replace(batch, micro_batches=laid_out.micro_batches())

    def _check_ranks_agree(self, checksum: int) -> None:
        """Refuses a batch that differs between ranks, before a step's collectives could differ too, and hang."""
        if not checksum or self._phase.layout.ranks == 1:
            return
        extremes = torch.tensor([checksum, -checksum], device=self._device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.tolist() != [checksum, -checksum]:
            raise UserError("The source gave different batches on different ranks. Seed it alike on all of them.")

    def _read(self, seen: int) -> Generator[_OnHost]:
        phase = self._phase
        rank = self._groups.dp.rank()
        while seen < phase.end:
            count = phase.batch_tokens(seen) // phase.seq_len
            batch = self._source.next_batch(phase.name, count, phase.seq_len)
            seen += count * phase.seq_len
            count = batch.rows if self._source.sets_its_own_size else count
            if not isinstance(batch, GlobalBatch) or batch.rows != count:
                raise UserError(f"{self._name}.next_batch must return a GlobalBatch of {count} rows.")
            numbers = range(rank * count // phase.layout.dp, (rank + 1) * count // phase.layout.dp)
            read = cache(partial(self._row, batch))
            rows = list(map(read, numbers))
            digest = sum(map(row_hash, numbers, rows)) % HASH_MODULUS
            state = plain_data(self._source.state(), f"{self._name}'s state")
            own = RankBatch([], batch.totals, digest, batch.checksum, state, Saved() if self._sharing else None)
            if shared := self._shared_part(batch, read):
                yield SharedLaidOut(shared.rows[self._groups.cp.rank()], self._device), replace(own, saved=shared.saved)
            else:
                yield LaidOut(rows, phase.layout.micro_batch_size, self._groups.cp, self._device), own

    def _shared_part(self, batch: GlobalBatch, read: Callable[[int], Row]) -> SharedPart | None:
        """Returns this replica's micro-batches with shared prefixes, or None if the batch is to run as it is."""
        if batch.is_distributed or not self._sharing:
            return batch.shared
        repacked = self._sharing.repack(list(map(read, range(batch.rows))))
        return repacked.part(self._groups.dp.rank()) if repacked else None

    def _row(self, batch: GlobalBatch, number: int) -> Row:
        """Reads and checks one row of a batch."""
        row = batch.read(number)
        if len(row) != (seq_len := self._phase.seq_len):
            raise UserError(f"{self._name} gave a row of {len(row)} tokens. Training needs exactly {seq_len}.")
        check_ids(row, self._config.model.vocab_size, self._name)
        # A draft imitates the backbone at the next position, and after a cut that holds another document.
        return without_last_mtp_targets(row) if self._config.draft else row


def _prefetched[T](items: Iterator[T]) -> Generator[T]:
    """Makes each item on a thread, while the one before is in use."""
    with ThreadPoolExecutor(1, _THREAD) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
