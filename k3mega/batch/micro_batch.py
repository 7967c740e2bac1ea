"""What one forward pass takes."""

from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.parallel.cross_entropy import NO_TARGET
from k3mega.parallel.packing import Packing

# Attention over one long filler would cost as much as over real text.
_FILLER_DOCUMENT = 512


@dataclass(frozen=True)
class Row:
    """One row of a batch, on the host."""

    tokens: np.ndarray
    """int64 [3, seq_len]: each token, the next one and the one after, or `NO_TARGET` past its document."""
    lengths: np.ndarray
    """Of the documents, or pieces of documents, that fill it."""


def pack_documents(documents: list[np.ndarray], lengths: list[int] | None = None) -> Row:
    """Each document gives its first `length` tokens as inputs; any beyond those serve only as targets."""
    lengths = lengths or [len(document) for document in documents]
    tokens = np.full((3, sum(lengths)), NO_TARGET, dtype=np.int64)
    start = 0
    for document, length in zip(documents, lengths, strict=True):
        for ahead in range(3):
            visible = document[ahead : ahead + length]
            tokens[ahead, start : start + len(visible)] = visible
        start += length
    return Row(tokens, np.array(lengths))


def filler(length: int) -> Row:
    """A sequence with no targets. It evens out an evaluation; training never has one."""
    tokens = np.full((3, length), NO_TARGET, dtype=np.int64)
    tokens[0] = 0
    return Row(tokens, np.diff([*range(0, length, _FILLER_DOCUMENT), length]))


def padded(sequence: Row, length: int) -> Row:
    """The padding is in documents of its own, with no targets, so it changes no result."""
    if sequence.tokens.shape[1] == length:
        return sequence
    tail = filler(length - sequence.tokens.shape[1])
    return Row(np.hstack([sequence.tokens, tail.tokens]), np.hstack([sequence.lengths, tail.lengths]))


@dataclass(frozen=True)
class MicroBatch:
    """This context-parallel rank's slice of some sequences laid end to end. Each tensor is int64 [T]."""

    tokens: Tensor
    targets: Tensor
    mtp_targets: Tensor
    packing: Packing


def lay_out(
    sequences: list[Row], size: int, cp_group: ProcessGroup, device: torch.device
) -> tuple[np.ndarray, list[Packing]]:
    """Micro-batches of `size` sequences: this rank's ids, int64 [micro-batches, 3, T], and each one's documents."""
    ids, packings = [], []
    for rows in batched(sequences, size):
        packings.append(Packing(np.concatenate([row.lengths for row in rows]), len(rows), cp_group, device))
        ids.append(np.concatenate([row.tokens for row in rows], axis=1)[:, packings[-1].local])
    return np.stack(ids), packings
