"""The loader's own work for a batch."""

from dataclasses import replace

from k3mega.batch.example import Example
from k3mega.batch.loader import Loader
from k3mega.batch.prefix_sharing import PrefixSharing
from k3mega.batch.source import ExampleSource
from k3mega.config.compose import compose
from k3mega.model_description.phases import resolve_phases
from tests.support.models import on_ranks, small_model


class Repeating(ExampleSource):
    may_read_ahead = False

    def __init__(self):
        self.rows_read = []

    def example(self, index):
        return Example(list(range(64)))

    def next_batch(self, phase, rows, seq_len):
        batch = super().next_batch(phase, rows, seq_len)
        return replace(batch, read=lambda number: self.rows_read.append(number) or batch.read(number))


def test_each_row_is_read_once_where_prefixes_are_shared():
    config = compose(["curriculum.seq_len=128", "curriculum.batch_tokens=384", "data.max_document_tokens=null"])
    (phase,) = resolve_phases(config)

    def rows_read(model):
        source = Repeating()
        loader = Loader(source, config, phase, model.groups, model.device, PrefixSharing(phase.layout, False))
        assert next(loader.batches(0)).saved.tokens
        return source.rows_read

    assert on_ranks(rows_read, small_model()) == [0, 1, 2]
