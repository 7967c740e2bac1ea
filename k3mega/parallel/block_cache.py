"""What crosses a pipeline boundary: the running sum, and the AttnRes blocks that the next rank lacks.

With interleaving a micro-batch visits each rank several times, and the rank keeps the blocks it has seen.
A block's gradient from later visits waits here, and joins the backward pass of the visit that brought it.
"""

from typing import Any

import torch
from torch import Tensor

from k3mega.config.stages import Stage


class BlockCache:
    """One for each rank, shared by its stages. Blocks and sums are [T, hidden]."""

    def __init__(self, stages: tuple[Stage, ...], pp: int) -> None:
        self._stages = stages
        self._pp = pp
        self._blocks: dict[int, list[Tensor]] = {}

    def __len__(self) -> int:
        """Micro-batches for which blocks are held."""
        return len(self._blocks)

    def unpack(self, stage: Stage, micro_batch: int, payload: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the whole bank and the running sum."""
        *received, running_sum = payload.chunk(len(stage.received_blocks) + 1)
        cached = self._blocks.pop(micro_batch) if stage.cached_blocks else []
        return [*cached, *received], running_sum

    def pack(self, stage: Stage, micro_batch: int, bank: list[Tensor], running_sum: Tensor) -> Tensor:
        outgoing = [bank[block] for block in self._stages[stage.index + 1].received_blocks]
        payload = torch.cat([*outgoing, running_sum])
        if bank and stage.index + self._pp < len(self._stages):
            held, new = bank[: len(stage.cached_blocks)], bank[len(stage.cached_blocks) :]
            # The schedule runs backward for one stage at a time, so a later stage may only see leaves.
            leaves = [block.detach().requires_grad_() for block in new]
            self._blocks[micro_batch] = [*held, *leaves]
            payload = _AddLaterGradients.apply(payload, leaves, *new)
        return payload


class _AddLaterGradients(torch.autograd.Function):
    """Passes the payload on. By the time of its backward, the later stages have filled the leaves' `grad`."""

    @staticmethod
    def forward(ctx: Any, payload: Tensor, leaves: list[Tensor], *_blocks: Tensor) -> Tensor:
        ctx.leaves = leaves
        ctx.mark_dirty(payload)
        return payload

    @staticmethod
    def backward(ctx: Any, d_payload: Tensor) -> tuple[Tensor | None, ...]:
        leaves, ctx.leaves = ctx.leaves, None
        return d_payload, None, *(leaf.grad for leaf in leaves)
