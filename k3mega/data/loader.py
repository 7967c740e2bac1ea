"""Plans and reads batches ahead of the step that trains on them."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from k3mega.config.curriculum import Phase
from k3mega.data.mixture import HASH_MODULUS, Mixture, row_hash
from k3mega.model.micro_batch import MicroBatch
from k3mega.model.rank_model import RankModel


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


def _load(mixture: Mixture, phase: Phase, seen: int, model: RankModel) -> Iterator[LoadedBatch]:
    while seen < phase.end:
        tokens = phase.batch_tokens(seen)
        plan = mixture.plan(phase, tokens)
        share = len(plan.rows) // phase.layout.dp
        rows = range(model.groups.dp.rank() * share, (model.groups.dp.rank() + 1) * share)
        sequences = [mixture.read(*plan.rows[row]) for row in rows]
        digest = sum(map(row_hash, rows, sequences)) % HASH_MODULUS
        targets, micro_batches = (plan.targets(1), plan.targets(2)), model.micro_batches(sequences)
        yield LoadedBatch(tokens, targets, micro_batches, digest, mixture.state(), plan.attended_pairs())
        seen += tokens


def load_batches(mixture: Mixture, phase: Phase, seen: int, model: RankModel) -> Generator[LoadedBatch]:
    """The phase's batches from `seen` tokens on."""
    batches = _load(mixture, phase, seen, model)
    with ThreadPoolExecutor(1, "k3mega-loader") as thread:
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch
