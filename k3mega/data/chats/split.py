"""Divides conversations between training and validation, and reads them. None is ever cut."""

import numpy as np

from k3mega.base.errors import UserError
from k3mega.batch.example import Example
from k3mega.batch.row import Row, pack
from k3mega.config.schema import DataConfig
from k3mega.data.chats.files import read_facts, read_weights
from k3mega.data.chats.packing import fill_rows
from k3mega.data.corpus import Corpus
from k3mega.data.shuffle import shuffled
from k3mega.data.span import MOST_HELD_OUT, SPLIT_KEY, Span


class ChatSplit:
    def __init__(self, corpus: Corpus, data: DataConfig) -> None:
        self.corpus, dataset = corpus, corpus.dataset
        assert dataset.manifest is not None
        self._manifest = dataset.manifest
        self.facts = facts = np.concatenate(list(map(read_facts, dataset.pairs)))
        # A template may make several examples of one record. They stay on one side.
        records = np.cumsum((np.diff(facts["file"], prepend=-1) != 0) | (np.diff(facts["record"], prepend=-1) != 0)) - 1
        count = int(records[-1]) + 1
        chosen = shuffled(np.arange(min(int(count * data.validation_fraction), MOST_HELD_OUT)), count, SPLIT_KEY)
        is_held_out = np.isin(records, chosen)
        self.training, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        self._held_out = held_out[shuffled(np.arange(len(held_out)), len(held_out), SPLIT_KEY)]

    def fitting(self, documents: np.ndarray, seq_len: int) -> np.ndarray:
        return documents[self.facts["length"][documents] <= seq_len]

    def place_of(self, document: int) -> str:
        return self._manifest.place_of(*(int(self.facts[name][document]) for name in ("file", "record")))

    def describe(self, is_held_out: bool = True) -> str:
        whole = f"{len(self.facts):,} conversations, {self.corpus.tokens:,} tokens"
        whole += f", {self.facts['trained'].sum():,} with a loss"
        return f"{whole}; {len(self._held_out):,} {'held out' if is_held_out else 'scored'}"

    def left_out(self, seq_len: int) -> list[str]:
        """What the user must know. It refuses rows into which nothing fits."""
        name, lengths, notices = self.corpus.dataset.name, self.facts["length"], []
        if not len(self.fitting(self.training, seq_len)):
            raise UserError(
                f"Every conversation of the source {name} is longer than a sequence of {seq_len:,} tokens, and none is "
                f"cut. They have from {lengths.min():,} to {lengths.max():,}. Raise curriculum.seq_len."
            )
        if too_long := int((lengths > seq_len).sum()):
            notices.append(
                f"{too_long:,} of {len(lengths):,} conversations of the source {name} are too long for a sequence of "
                f"{seq_len:,} tokens, and are left out. The longest has {lengths.max():,}: "
                f"{self.place_of(int(lengths.argmax()))}."
            )
        if nothing := self._manifest.nothing_to_learn:
            notices.append(f"In the source {name}, {nothing}")
        return notices

    def spans(self, documents: list[int]) -> list[Span]:
        lengths = self.facts["length"][documents].tolist()
        return [Span(document, 0, length, length) for document, length in zip(documents, lengths, strict=True)]

    def read(self, spans: list[Span]) -> Row:
        tokens = self.corpus.read([span[:3] for span in spans])
        places = self.corpus.places([span.document for span in spans])
        weights = (read_weights(pair, first, span.stop) for (pair, first), span in zip(places, spans, strict=True))
        return pack(list(map(Example, tokens, weights)))

    def has_held_out(self, seq_len: int) -> bool:
        return bool(len(self.fitting(self._held_out, seq_len)))

    def held_out_rows(self, seq_len: int, tokens: int) -> list[Row]:
        documents = self.fitting(self._held_out, seq_len)
        lengths = self.facts["length"][documents]
        count = np.searchsorted(lengths.cumsum(), max(tokens, seq_len), side="right")
        return [self.read(self.spans(documents[row].tolist())) for row in fill_rows(lengths[:count].tolist(), seq_len)]
