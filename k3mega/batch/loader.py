"""Plans and reads batches ahead of the step that trains on them, and takes them to the device."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k3mega.batch.micro_batch import MicroBatch, lay_out
from k3mega.config.curriculum import Phase
from k3mega.data.mixture import HASH_MODULUS, Mixture, row_hash
from k3mega.model.rank_model import RankModel
from k3mega.parallel.packing import Packing


@dataclass(frozen=True)
class LoadedBatch:
    tokens: int
    targets: tuple[int, int]
    """How many of the global batch's tokens have a next token, and one after that."""
    micro_batches: list[MicroBatch]
    hash: int
    """This data-parallel rank's share of the batch's."""
    data_state: dict[str, Any]
    """The cursors just after this batch. The mixture's own have run ahead."""
    attended_pairs: int = 0
    """Of a query and a key that it sees, in the global batch."""


Label = tuple[LoadedBatch, list[Packing]]
"""What stays on the host while a batch's ids, int64 [micro-batches, 3, T], travel."""


def _read(mixture: Mixture, phase: Phase, seen: int, model: RankModel) -> Iterator[tuple[np.ndarray, Label]]:
    rank, size = model.groups.dp.rank(), phase.layout.micro_batch_size
    while seen < phase.end:
        tokens = phase.batch_tokens(seen)
        plan = mixture.plan(phase, tokens)
        share = len(plan.rows) // phase.layout.dp
        rows = range(rank * share, (rank + 1) * share)
        sequences = [mixture.read(*plan.rows[row]) for row in rows]
        digest = sum(map(row_hash, rows, sequences)) % HASH_MODULUS
        ids, packings = lay_out(sequences, size, model.groups.cp, model.device)
        targets = plan.targets(1), plan.targets(2)
        yield ids, (LoadedBatch(tokens, targets, [], digest, mixture.state(), plan.attended_pairs()), packings)
        seen += tokens


def _ahead[T](items: Iterator[T]) -> Generator[T]:
    """Makes each item on a thread, while the one before is in use."""
    with ThreadPoolExecutor(1, "k3mega-loader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def _with_torch[T](arrays: Iterator[tuple[np.ndarray, T]], device: torch.device) -> Iterator[tuple[Tensor, T]]:
    for array, label in arrays:
        ids = torch.from_numpy(array)
        yield (ids.pin_memory() if device.type == "cuda" else ids).to(device, non_blocking=True), label


def load_batches(
    mixture: Mixture, phase: Phase, seen: int, model: RankModel, loader: str = "torch"
) -> Generator[LoadedBatch]:
    """The phase's batches from `seen` tokens on."""
    to_device = _with_torch
    if loader == "dali":
        from k3mega.batch.dali import with_dali as to_device
    with closing(_ahead(_read(mixture, phase, seen, model))) as on_host:
        for ids, (batch, packings) in to_device(on_host, model.device):
            yield replace(batch, micro_batches=list(map(MicroBatch, *ids.unbind(1), packings)))
