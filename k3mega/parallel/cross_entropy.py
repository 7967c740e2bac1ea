"""The head and its loss in one step, a chunk of tokens at a time, over a vocabulary split between ranks.

Each chunk's logits are made once. They give their gradients at once, in forward, and backward only scales those.
"""

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.config.limits import head_chunk_tokens
from k3mega_kernels.matmul import add_weight_gradient, product

NO_TARGET = -1


def head_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, loss_weights: Tensor, group: ProcessGroup, kernels: ModuleType
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses, and with no gradient each token's [T], which is 0 at `NO_TARGET`.

    hidden: [T, D], the same on every rank. weight: [V / ranks, D]. The gradient of `hidden` is this rank's
    share: the caller sums it over the group. `kernels` is a module of `k3mega_kernels.cross_entropy`.
    """
    learns = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _HeadCrossEntropy.apply(hidden, weight, targets, loss_weights, group, kernels, learns)


def _over_ranks(log_sums: Tensor, target_logits: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    gathered = log_sums.new_empty(2 * group.size(), len(log_sums))
    dist.all_gather_into_tensor(gathered, torch.stack([log_sums, target_logits.to(log_sums)]), group=group)
    return gathered[0::2].logsumexp(0), gathered[1::2].sum(0)


class _HeadCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss_weights: Tensor,
        group: ProcessGroup,
        kernels: Any,
        learns: bool,
    ) -> tuple[Tensor, Tensor]:
        counted, columns = targets != NO_TARGET, targets - group.rank() * len(weight)
        is_local, loss_weights = (columns >= 0) & (columns < len(weight)), loss_weights * counted
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        if learns:
            d_hidden, d_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        size = head_chunk_tokens(len(weight), gpu=not hidden.is_cpu)
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            logits, log_sums = product(hidden[rows], weight.T), None
            target_logits = logits.gather(1, (columns[rows] * is_local[rows])[:, None])[:, 0] * is_local[rows]
            if group.size() > 1:
                log_sums, target_logits = _over_ranks(kernels.log_sums(logits), target_logits, group)
            if learns:
                log_sums = kernels.into_gradient(logits, columns[rows], loss_weights[rows], log_sums)
                d_hidden[rows] = product(logits, weight)
                add_weight_gradient(d_weight, logits, hidden[rows])
            losses[rows] = (kernels.log_sums(logits) if log_sums is None else log_sums) - target_logits
            del logits  # before the next chunk's are made
        if learns:
            ctx.save_for_backward(d_hidden, d_weight.to(weight.dtype))
        losses *= counted
        ctx.mark_non_differentiable(losses)
        return (losses * loss_weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _d_losses: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_total for gradient in ctx.saved_tensors), *[None] * 5
