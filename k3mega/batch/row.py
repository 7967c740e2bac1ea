"""Examples laid end to end make a row, which is one sequence of a batch.

    tokens         a  b  c | x  y      two examples
    targets        b  c  - | y  -      - is NO_TARGET
    MTP's targets  c  -  - | -  -

A weight of 0 leaves a target as it is, because the MTP layer also reads the next token.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from k3mega.batch.example import Example

NO_TARGET = -1
HASH_MODULUS = 1 << 48
# Attention over one long filler would cost as much as over real text.
_FILLER_DOCUMENT = 512


@dataclass(frozen=True)
class Row:
    """One sequence of T tokens, with its targets, loss weights and document boundaries."""

    tokens: np.ndarray
    """int64 [3, T]: each token, the next one and the one after."""
    weights: np.ndarray
    """float32 [2, T]: the loss weights of predicting those two. They are 0 at `NO_TARGET`."""
    lengths: np.ndarray
    """The lengths of the documents, or pieces of documents, that fill the row."""
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """[T, ...]: the next token's entries."""
    pads: int = 0
    """The number of padding tokens at the row's end. They are documents of their own, and count in nothing."""

    def __len__(self) -> int:
        return self.tokens.shape[1]


def row_hash(number: int, row: Row) -> int:
    """Hashes a row's tokens and its number. A batch's hash is the sum of its rows', so no layout changes it."""
    digest = hashlib.blake2b(row.tokens.data, digest_size=6, salt=number.to_bytes(8, "little"))
    return int.from_bytes(digest.digest(), "little")


def pack(examples: Sequence[Example]) -> Row:
    """Lays examples end to end in one row. They must all have the same kinds of extras."""
    lengths = np.array([example.inputs for example in examples])
    total = int(lengths.sum())
    tokens = np.full((3, total), NO_TARGET, dtype=np.int64)
    weights = np.zeros((2, total), dtype=np.float32)
    extras = {}
    for name, first in examples[0].extras.items():
        dtype = np.result_type(*{example.extras[name].dtype for example in examples})
        extras[name] = np.zeros((total, *first.shape[1:]), np.float32 if dtype.kind == "f" else dtype)
    start = 0
    for example in examples:
        tokens[0, start : start + example.inputs] = example.tokens[: example.inputs]
        for ahead in (1, 2):
            seen = slice(ahead, min(ahead + example.inputs, len(example.tokens)))
            place = slice(start, start + max(0, seen.stop - ahead))
            tokens[ahead, place] = example.tokens[seen]
            weights[ahead - 1, place] = 1 if example.weights is None else example.weights[seen]
            if ahead == 1:
                for name, values in extras.items():
                    values[place] = example.extras[name][seen]
        start += example.inputs
    return Row(tokens, weights, lengths, extras)


def pack_documents(documents: Iterable[ArrayLike]) -> Row:
    """Lays documents of token ids end to end in one row, with weight 1 for every target."""
    return pack([Example(tokens) for tokens in documents])


def without_last_mtp_targets(row: Row) -> Row:
    """Returns `row` with no weight on MTP's target of each document's last token. Only a cut document has one."""
    weights = row.weights.copy()
    weights[1, np.cumsum(row.lengths) - 1] = 0
    return replace(row, weights=weights)


def attended_pairs(lengths: Iterable[int]) -> int:
    """Returns the number of query-key pairs in causal attention over documents of these lengths."""
    return sum(length * (length + 1) // 2 for length in lengths)


def filler(length: int) -> Row:
    """Returns a row that holds only pads."""
    tokens = np.full((3, length), NO_TARGET, dtype=np.int64)
    tokens[0] = 0
    lengths = np.diff([*range(0, length, _FILLER_DOCUMENT), length])
    return Row(tokens, np.zeros((2, length), np.float32), lengths, pads=length)


def padded(row: Row, length: int) -> Row:
    """Returns `row` with pads added at its end, up to `length` tokens."""
    tail = filler(length - len(row))
    tokens = np.hstack([row.tokens, tail.tokens])
    weights = np.hstack([row.weights, tail.weights])
    extras = {name: np.pad(x, [(0, len(tail))] + [(0, 0)] * (x.ndim - 1)) for name, x in row.extras.items()}
    return Row(tokens, weights, np.hstack([row.lengths, tail.lengths]), extras, row.pads + tail.pads)


def filler_like(row: Row) -> Row:
    """Returns a row of pads with the length of `row`, and zeros for each of its extras."""
    return replace(filler(len(row)), extras={name: np.zeros_like(values) for name, values in row.extras.items()})
