"""The rows of one optimiser step, over all ranks."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from k3mega.batch.example import GROUP, MEMBER, Example
from k3mega.batch.prefix_sharing import SharedPart
from k3mega.batch.row import NO_TARGET, Row, attended_pairs, pack, padded
from k3mega.utils.errors import UserError


@dataclass(frozen=True)
class Totals:
    """Counts and loss weights, summed over a whole global batch.

    Every rank knows them before the step, so no layout can change how the loss is normalised.
    """

    tokens: int
    """All tokens, including the pads."""
    targets: int
    """Tokens that have a next one."""
    weight: float
    """The summed loss weight of all targets."""
    mtp_weight: float
    attended_pairs: int = 0
    """Pairs of a query and a key that it attends to."""
    pads: int = 0
    trained: int | None = None
    """The number of targets whose weight is above 0, if the source has counted them."""
    is_flat: bool = False
    """Whether the source knows the gradient to be zero. Muon would make a whole update of its rounding errors."""
    groups: int = 0
    """The number of groups of examples. They are numbered from 0, and each has a target with some weight."""
    members: int = 1
    """The number of places in the largest group."""
    splits_groups: bool = False
    """Whether some group lies in more than one row."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        weight, mtp_weight = np.sum([row.weights.sum(1, dtype=np.float64) for row in rows], axis=0).tolist()
        targets = sum(int((row.tokens[1] != NO_TARGET).sum()) for row in rows)
        pairs = attended_pairs(
            length for row in rows for length in row.lengths[row.lengths.cumsum() <= len(row) - row.pads].tolist()
        )
        totals = cls(sum(map(len, rows)), targets, weight, mtp_weight, pairs, sum(row.pads for row in rows))
        if GROUP not in rows[0].extras:
            return totals
        groups = _groups_of_each_row(rows)
        return replace(
            totals,
            groups=int(groups.max(initial=-1)) + 1,
            members=max(int(row.extras[MEMBER].max()) for row in rows) + 1,
            splits_groups=len(np.unique(groups)) < len(groups),
        )


def _groups_of_each_row(rows: Sequence[Row]) -> np.ndarray:
    """Lists the numbers of the groups that have some weight, once for each row in which they have it."""
    return np.concatenate([np.unique(row.extras[GROUP][row.weights[0] > 0]) for row in rows])


def _renumber_groups(rows: Sequence[Row]) -> None:
    """Numbers the rows' groups from 0, in the same order."""
    numbers = np.unique(_groups_of_each_row(rows))
    for row in rows:
        row.extras[GROUP] = np.searchsorted(numbers, row.extras[GROUP]) * (row.weights[0] > 0)


@dataclass(frozen=True)
class GlobalBatch:
    """The rows of one optimiser step over all ranks, with their totals."""

    rows: int
    read: Callable[[int], Row]
    """Returns the row with a given number. A rank asks only for its own rows."""
    totals: Totals
    checksum: int = 0
    """A checksum of the whole batch as this rank sees it. The loader compares it between ranks, unless it is 0."""
    is_distributed: bool = False
    """Whether each rank was sent only its own rows. Their sender then looks for shared prefixes, and not the loader."""
    shared: SharedPart | None = None
    """This replica's micro-batches, if that sender repacked the batch."""

    @classmethod
    def of(cls, examples: Sequence[Sequence[Example]], seq_len: int | None = None) -> Self:
        """Packs a batch from a list of rows, each a list of examples. Short rows are padded to `seq_len`."""
        if not examples or not all(examples):
            raise UserError("A GlobalBatch needs at least one row, and each row at least one Example.")
        kinds = {
            tuple(sorted((name, values.shape[1:]) for name, values in example.extras.items()))
            for row in examples
            for example in row
        }
        if len(kinds) > 1:
            one, other, *_ = (dict(kind) or "none" for kind in sorted(kinds))
            raise UserError(f"The Examples of a batch need the same extras, but some have {one} and some {other}.")
        rows = [pack(row) for row in examples]
        if seq_len:
            rows = [padded(row, seq_len) if len(row) < seq_len else row for row in rows]
        if GROUP in rows[0].extras:
            _renumber_groups(rows)
        checksum = 0
        for row in rows:
            for array in (row.tokens, row.weights, *(row.extras[name] for name in sorted(row.extras))):
                checksum = zlib.crc32(array.data, checksum)
        return cls(len(rows), rows.__getitem__, Totals.of(rows), checksum)
