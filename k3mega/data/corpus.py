"""Reads the documents of a prepared dataset, through megatron-core's indexed datasets."""

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from k3mega.data.datasets import Dataset, beyond_vocabulary
from k3mega.data.index import Pair


class _Shard:
    def __init__(self, pair: Pair) -> None:
        self.dataset = IndexedDataset(str(pair.prefix))
        self.documents, self.tokens = pair.documents, pair.tokens

    def starts(self, documents: np.ndarray) -> np.ndarray:
        """In tokens. Megatron may store a document as several consecutive sequences."""
        index = self.dataset.index
        sequences = index.document_indices[documents]
        past_end = sequences == len(index.sequence_pointers)
        return np.where(past_end, self.tokens, index.sequence_pointers[sequences - past_end] // index.dtype_size)


class Corpus:
    """Documents are numbered from 0 across its shards. Nothing is read until it is asked for."""

    def __init__(self, dataset: Dataset, vocab_size: int) -> None:
        self.dataset = dataset
        self._vocab_size = vocab_size
        self._shards = list(map(_Shard, dataset.pairs))
        self._first_documents = np.cumsum([0, *(shard.documents for shard in self._shards)])
        self.documents = int(self._first_documents[-1])
        self.tokens = sum(shard.tokens for shard in self._shards)

    def lengths(self, documents: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(self._first_documents, documents, side="right") - 1
        lengths = np.empty(len(documents), dtype=np.int64)
        for owner in np.unique(owners):
            local = documents[owners == owner] - self._first_documents[owner]
            lengths[owners == owner] = self._shards[owner].starts(local + 1) - self._shards[owner].starts(local)
        return lengths

    def read(self, document: int, start: int, stop: int) -> np.ndarray:
        owner = int(np.searchsorted(self._first_documents, document, side="right")) - 1
        dataset = self._shards[owner].dataset
        sequence = int(dataset.index.document_indices[document - self._first_documents[owner]])
        tokens = dataset.get(sequence, offset=start, length=stop - start)
        # Only k3mega's own manifests vouch for their ids in advance.
        if not 0 <= tokens.min() <= tokens.max() < self._vocab_size:
            worst = int(tokens.min() if tokens.min() < 0 else tokens.max())
            raise beyond_vocabulary(self.dataset.folder, worst, self._vocab_size, max(worst, self._vocab_size) + 1)
        return tokens


class MockCorpus:
    """Documents of one length, whose tokens are random."""

    documents = 1 << 30

    def __init__(self, dataset: Dataset, vocab_size: int, length: int) -> None:
        self.dataset = dataset
        self._vocab_size, self._length = vocab_size, length
        self.tokens = self.documents * length

    def lengths(self, documents: np.ndarray) -> np.ndarray:
        return np.full(len(documents), self._length)

    def read(self, document: int, start: int, stop: int) -> np.ndarray:
        return np.random.default_rng([document, start]).integers(self._vocab_size, size=stop - start)
