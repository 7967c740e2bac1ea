"""The head and its loss in one step, a chunk of tokens at a time, over a vocabulary split between ranks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.config.limits import CHUNK_LOGITS

NO_TARGET = -1


def head_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, group: ProcessGroup) -> Tensor:
    """Each token's loss [T] in fp32; 0 where the target is `NO_TARGET`.

    hidden: [T, D], the same on every rank. weight: [V / ranks, D]. The gradient of `hidden` is this rank's
    share: the caller sums it over the group.
    """
    return _HeadCrossEntropy.apply(hidden, weight, targets, group)


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, CHUNK_LOGITS["cpu" if hidden.is_cpu else "cuda"] // len(weight))
    for first in range(0, len(hidden), size):
        rows = slice(first, first + size)
        yield rows, (hidden[rows] @ weight.T).float()


class _HeadCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, group: ProcessGroup) -> Tensor:
        columns = targets[:, None] - group.rank() * len(weight)
        is_local = (columns >= 0) & (columns < len(weight))
        columns = columns * is_local
        partial = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        for rows, logits in _chunks(hidden, weight):
            partial[0, rows] = logits.logsumexp(-1)
            partial[1, rows] = (logits.gather(1, columns[rows]) * is_local[rows])[:, 0]
        log_sum, target_logit = partial
        if group.size() > 1:
            gathered = partial.new_empty(2 * group.size(), len(hidden))
            dist.all_gather_into_tensor(gathered, partial, group=group)
            log_sum, target_logit = gathered[0::2].logsumexp(0), gathered[1::2].sum(0)
        counted = targets != NO_TARGET
        ctx.save_for_backward(hidden, weight, columns, is_local, counted, log_sum)
        return (log_sum - target_logit) * counted

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, columns, is_local, counted, log_sum = ctx.saved_tensors
        d_loss = (d_loss * counted)[:, None]
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _chunks(hidden, weight):
            d_logits = logits.sub_(log_sum[rows, None]).exp_()
            d_logits.scatter_add_(1, columns[rows], -is_local[rows].float())
            d_logits = d_logits.mul_(d_loss[rows]).to(hidden.dtype)
            torch.mm(d_logits, weight, out=d_hidden[rows])
            d_weight += d_logits.T @ hidden[rows]
        return d_hidden, d_weight.to(weight.dtype), None, None
