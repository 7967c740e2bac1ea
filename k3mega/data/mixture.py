"""Global batches from weighted sources. Every rank plans the same batch, and reads only its own rows."""

import copy
import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from k3mega.batch.micro_batch import Row
from k3mega.config.curriculum import Phase
from k3mega.config.schema import Config
from k3mega.data.datasets import Dataset, cursor_identity
from k3mega.data.split import Span, open_split, read_sequence
from k3mega.data.stream import Cursor, Stream

HASH_MODULUS = 1 << 48


@dataclass(frozen=True)
class BatchPlan:
    rows: list[tuple[str, list[Span]]]
    """For each sequence, its source and what fills it."""

    def targets(self, ahead: int) -> int:
        """How many tokens have one `ahead` places on in their own document."""
        spans = (span for _, spans in self.rows for span in spans)
        return sum(max(0, min(span.stop, span.limit - ahead) - span.start) for span in spans)

    def attended_pairs(self) -> int:
        lengths = (span.stop - span.start for _, spans in self.rows for span in spans)
        return sum(length * (length + 1) // 2 for length in lengths)


def row_hash(row: int, sequence: Row) -> int:
    """A batch's hash is the sum of its rows', so that no layout changes it."""
    digest = hashlib.blake2b(sequence.tokens.data, digest_size=6, salt=row.to_bytes(8, "little"))
    return int.from_bytes(digest.digest(), "little")


class Mixture:
    def __init__(self, config: Config, datasets: list[Dataset], saved: dict[str, Any]) -> None:
        """`saved` is an earlier `state()`. Sources that have left the mixture keep their place in it."""
        self._state = copy.deepcopy(saved)
        self.streams = {}
        for dataset in datasets:
            fresh = {"identity": cursor_identity(config, dataset), "credit": 0.0, "cursor": {}}
            cursor = Cursor(**self._state.setdefault(dataset.name, fresh)["cursor"])
            split = open_split(config, dataset)
            self.streams[dataset.name] = Stream(split, config.seed, config.data.long_document_tokens, cursor)

    def state(self) -> dict[str, Any]:
        current = {name: self._state[name] | {"cursor": asdict(stream.cursor)} for name, stream in self.streams.items()}
        return self._state | current

    def plan(self, phase: Phase, batch_tokens: int) -> BatchPlan:
        """Advances the cursors by one batch. Each sequence goes to the source that is furthest behind."""
        active = {name: self._state[name] for name in sorted(phase.weights) if phase.weights[name]}
        rows = []
        for _ in range(batch_tokens // phase.seq_len):
            for name, state in active.items():
                state["credit"] += phase.weights[name]
            name = max(active, key=lambda name: active[name]["credit"])
            active[name]["credit"] -= 1
            rows.append((name, self.streams[name].next_sequence(phase.seq_len, phase.long_share)))
        return BatchPlan(rows)

    def read(self, dataset: str, spans: list[Span]) -> Row:
        return read_sequence(self.streams[dataset].split.corpus, spans)
