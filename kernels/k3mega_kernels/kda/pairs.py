"""Decayed dot products between the tokens of one chunk.

score[i, j] = sum over channels of reader[i] * writer[j] * exp(G[i] - G[j]), where G is the running sum of
log decays. Only j <= i is meaningful; callers mask the rest.

Shapes: M matrices, C tokens, K channels. readers: [M, 2, C, K]. writers and G: [M, C, K].
"""

from torch import Tensor

CHUNK = 16
# K3's bound of -5 a token keeps a chunk above this.
_FACTORED_FLOOR = -81.0
# Centres exp(G) on 1, so that neither factor comes near the ends of fp32's range.
_CENTRE = 2.0**58


class FactoredPairs:
    """Splits exp(G[i] - G[j]) into two factors, which makes the scores one matrix product."""

    def __init__(self, readers: Tensor, writers: Tensor, fade: Tensor) -> None:
        self.factor = fade * _CENTRE
        self.readers = (readers * self.factor[:, None]).flatten(1, 2)
        self.writers = writers / self.factor

    def scores(self) -> Tensor:
        return self.readers @ self.writers.mT

    def backward(self, d_scores: Tensor) -> tuple[Tensor, Tensor]:
        d_readers = (d_scores @ self.writers).unflatten(1, (2, CHUNK)).mul_(self.factor[:, None])
        return d_readers, (d_scores.mT @ self.readers).div_(self.factor)


class ExactPairs:
    """Takes each difference before its exponential. It is C times the work, but safe for any decay."""

    def __init__(self, readers: Tensor, writers: Tensor, total_decay: Tensor) -> None:
        self.readers = readers.transpose(1, 2)  # [M, C, 2, K]
        self.writers = writers[:, None]
        # [M, i, j, K]. The clamp only touches pairs that callers mask.
        self.fade = (total_decay[:, :, None] - total_decay[:, None]).clamp_(max=0).exp_()

    def scores(self) -> Tensor:
        return (self.readers @ (self.fade * self.writers).mT).transpose(1, 2).flatten(1, 2)

    def backward(self, d_scores: Tensor) -> tuple[Tensor, Tensor]:
        d_scores = d_scores.unflatten(1, (2, CHUNK)).transpose(1, 2)  # [M, i, 2, j]
        d_readers = (d_scores @ (self.fade * self.writers)).transpose(1, 2).contiguous()
        return d_readers, (d_scores.mT @ self.readers).mul_(self.fade).sum(1)


def decayed_pairs(readers: Tensor, writers: Tensor, total_decay: Tensor, fade: Tensor) -> FactoredPairs | ExactPairs:
    """`fade` is exp(total_decay)."""
    if total_decay.min() >= _FACTORED_FLOOR:
        return FactoredPairs(readers, writers, fade)
    return ExactPairs(readers, writers, total_decay)
