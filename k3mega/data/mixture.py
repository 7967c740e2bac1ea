"""Pre-training's source: weighted datasets. Every rank plans the same batch, and reads only its own rows."""

import copy
from dataclasses import asdict, dataclass
from typing import Any

from k3mega.batch.global_batch import GlobalBatch, Totals, attended_pairs
from k3mega.batch.source import BatchSource, HeldOut
from k3mega.config.curriculum import Phase
from k3mega.config.schema import Config
from k3mega.data.datasets import Dataset
from k3mega.data.places import first_place
from k3mega.data.split import Span, open_split
from k3mega.data.stream import Cursor, Stream


@dataclass(frozen=True)
class BatchPlan:
    rows: list[tuple[str, list[Span]]]
    """For each row, its dataset and what fills it."""

    def totals(self) -> Totals:
        """Every target has weight 1, so they follow from the spans, with no token read."""
        spans = [span for _, spans in self.rows for span in spans]
        lengths = [span.stop - span.start for span in spans]
        one_ahead, two_ahead = (sum(max(0, min(x.stop, x.limit - ahead) - x.start) for x in spans) for ahead in (1, 2))
        return Totals(sum(lengths), one_ahead, one_ahead, two_ahead, attended_pairs(lengths))


class Mixture(BatchSource):
    def __init__(self, config: Config, datasets: list[Dataset], phases: tuple[Phase, ...]) -> None:
        self._config, self._phases = config, {phase.name: phase for phase in phases}
        self.splits = {dataset.name: open_split(config, dataset) for dataset in datasets}
        self.restore({})

    def restore(self, state: dict[str, Any]) -> None:
        """Datasets that have left the mixture keep their place in the state."""
        config, self._state, self.streams = self._config, copy.deepcopy(state), {}
        for name, split in self.splits.items():
            place = self._state.setdefault(name, first_place(config, split.corpus.dataset))
            key = f"{config.seed}/{place.get('shuffled_as', name)}"  # a renamed source keeps its order
            self.streams[name] = Stream(split, key, config.data.long_document_tokens, Cursor(**place["cursor"]))

    def state(self) -> dict[str, Any]:
        current = {name: self._state[name] | {"cursor": asdict(stream.cursor)} for name, stream in self.streams.items()}
        return self._state | current

    def plan(self, phase: Phase, batch_tokens: int) -> BatchPlan:
        """Advances the cursors by one batch. Each row goes to the dataset that is furthest behind."""
        active = {name: self._state[name] for name in sorted(phase.weights) if phase.weights[name]}
        rows = []
        for _ in range(batch_tokens // phase.seq_len):
            for name, state in active.items():
                state["credit"] += phase.weights[name]
            name = max(active, key=lambda name: active[name]["credit"])
            active[name]["credit"] -= 1
            rows.append((name, self.streams[name].next_sequence(phase.seq_len, phase.long_share)))
        return BatchPlan(rows)

    def next_batch(self, phase: str, rows: int, seq_len: int) -> GlobalBatch:
        plan = self.plan(self._phases[phase], rows * seq_len)
        return GlobalBatch(rows, lambda row: self.splits[plan.rows[row][0]].read(plan.rows[row][1]), plan.totals())

    def held_out(self, phase: str) -> list[HeldOut]:
        return [HeldOut(name, self._phases[phase].weights[name], x.held_out_rows) for name, x in self.splits.items()]
