"""Routed experts under LoRA or quantisation-aware training (QAT).

    LoRA          y = W x + scale B A x                       W is frozen, and may be held in MXFP4
    QAT           y = MXFP4(W) MXFP8(x)
    both          y = MXFP4(W + scale B A) MXFP8(x)           so that an export in MXFP4 has the very same weights

Gradients pass straight through both roundings. An unpacked or rounded weight is made for a few experts at a time, and
made again in backward: one layer's could take 15 GB on a rank.

Shapes: N rows, sorted by expert; E experts on this rank.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from k3mega.model.builder import Builder
from k3mega.model.ffn import bind_glu
from k3mega.model_description.lora_qat import packed_form
from k3mega_kernels.decode_experts.reference import ExpertRows, Matrices
from k3mega_kernels.grouped_gemm import grouped_linear, grouped_weight_gradient
from k3mega_kernels.mxfp4 import VALUES_AT_ONCE
from k3mega_kernels.mxfp4.reference import LowRank

Piece = tuple[slice, slice, Tensor]
"""Experts that are multiplied together: their slice, their rows, and where each one's rows end among those."""


class TunedExperts(nn.Module):
    """This rank's routed experts under LoRA or QAT, with the interface of `local_ops.GroupedExperts`."""

    def __init__(self, make: Builder, numbers: range) -> None:
        super().__init__()
        self.gate, self.up, self.down = (Projection(make, numbers, name) for name in ("w1", "w3", "w2"))
        self.glu = bind_glu(make)
        self.rounds = make.config.k3_lora_qat.qat
        self.round_inputs = make.ops.mxfp4.round_inputs

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        pieces = list(self.gate.pieces(counts, ends))
        return self._feed_forward(lambda projection, x: projection(x, ends, pieces), tokens, weights)

    def decode(self, tokens: Tensor, rows: ExpertRows) -> Tensor:
        """Does what `forward` does, for the few rows of a decode batch. It unpacks only the experts that they chose."""
        return self._feed_forward(lambda projection, x: projection.decode(x, rows), tokens, rows.weights)

    def _feed_forward(
        self, project: Callable[["Projection", Tensor], Tensor], tokens: Tensor, weights: Tensor
    ) -> Tensor:
        if self.rounds:
            tokens = _StraightThrough.apply(self.round_inputs, tokens)
        gate_up = torch.cat([project(self.gate, tokens), project(self.up, tokens)], dim=1)
        if not self.rounds:
            return project(self.down, self.glu(gate_up, weights))
        # An inference engine rounds the inner values as they are, so the router's weight must come after.
        inner = _StraightThrough.apply(self.round_inputs, self.glu(gate_up, None))
        return project(self.down, inner) * weights[:, None].to(inner.dtype)


class Projection(nn.Module):
    """One projection (gate, up or down) of all of this rank's experts, with its LoRA factors if it has any."""

    def __init__(self, make: Builder, numbers: range, name: str) -> None:
        super().__init__()
        lora_qat = make.config.k3_lora_qat
        weights = make.weights(*(f"{number}.{name}.weight" for number in numbers))
        self.count = len(numbers)
        self.size = weights[0].size
        self.lora_qat = lora_qat
        self.for_product = make.ops.mxfp4.for_product
        self.scales = self.a = self.b = None
        if lora_qat.lora.pack_experts:
            packed = zip(*map(packed_form, weights), strict=True)
            self.weight, self.scales = (make.stacked_experts(each, torch.uint8) for each in packed)
        else:
            self.weight = make.stacked_experts(weights)
        if factors := [pair for pair in map(lora_qat.factors, weights) if pair]:
            self.a, self.b = map(make.stacked_experts, zip(*factors, strict=True))

    def pieces(self, counts: Tensor, ends: Tensor) -> Iterator[Piece]:
        """Yields the experts in pieces whose unpacked or rounded weights are made at once."""
        together = max(1, VALUES_AT_ONCE // self.size)
        if together >= self.count or (self.scales is None and not self.lora_qat.qat):
            yield slice(None), slice(None), ends
            return
        starts = [0, *counts.cumsum(0).tolist()]
        for first in range(0, self.count, together):
            last = min(first + together, self.count)
            yield slice(first, last), slice(starts[first], starts[last]), ends[first:last] - starts[first]

    def by_expert(self, stacked: Tensor) -> Tensor:
        """Views a stacked parameter with a leading axis of E experts."""
        return stacked.unflatten(0, (self.count, -1))

    def matrices(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Returns the weights that the product uses for these experts, [experts, outputs, inputs], with no gradient."""
        return self.for_product(*self._stored(experts), dtype)

    def _stored(self, experts: slice) -> Matrices:
        """Returns what those weights are made from."""
        stored = self.by_expert(self.weight.detach())[experts]
        scales, a, b = (x if x is None else self.by_expert(x.detach())[experts] for x in (self.scales, self.a, self.b))
        low_rank = (
            LowRank(a, b, self.lora_qat.lora.scale) if self.lora_qat.qat and a is not None and b is not None else None
        )
        return Matrices(stored, scales, low_rank, self.lora_qat.qat)

    def decode(self, x: Tensor, rows: ExpertRows) -> Tensor:
        """Does what `forward` does, for the few rows of a decode batch."""
        out = rows.product(x, self._stored(slice(None)))
        if self.a is None or self.b is None or self.lora_qat.qat:
            return out
        narrow = rows.product(x, Matrices(self.by_expert(self.a))) * self.lora_qat.lora.scale
        return out + rows.product(narrow, Matrices(self.by_expert(self.b)))

    def forward(self, x: Tensor, ends: Tensor, pieces: list[Piece]) -> Tensor:
        """Multiplies each row by its expert's weight: [N, inputs] -> [N, outputs]."""
        rounds = self.lora_qat.qat
        if rounds or self.scales is not None:
            out = _ProductInPieces.apply(x, self.weight, self, pieces)
        else:
            out = grouped_linear(x, self.by_expert(self.weight), ends)
        if self.a is None or self.b is None or (rounds and not torch.is_grad_enabled()):
            return out
        narrow = grouped_linear(x.detach() if rounds else x, self.by_expert(self.a), ends) * self.lora_qat.lora.scale
        change = grouped_linear(narrow, self.by_expert(self.b), ends)
        # With QAT the product has the adapter in it already. Its gradients are still those of `change`.
        return _AsIfAdded.apply(out, change) if rounds else out + change


class _ProductInPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, projection: Projection, pieces: list[Piece]) -> Tensor:
        ctx.projection, ctx.pieces = projection, pieces
        ctx.save_for_backward(x if weight.requires_grad else None)
        return _joined([grouped_linear(x[rows], projection.matrices(own, x.dtype), ends) for own, rows, ends in pieces])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        projection = ctx.projection
        d_out = d_out.contiguous()
        weight = projection.weight
        d_x = []
        for own, rows, ends in ctx.pieces:
            d_x.append(grouped_linear(d_out[rows], projection.matrices(own, d_out.dtype).mT, ends))
            if x is not None:
                projection.by_expert(weight.main_grad)[own].add_(grouped_weight_gradient(d_out[rows], x[rows], ends))
        if x is None:
            return _joined(d_x), None, None, None
        weight.grad_added_to_main_grad = True  # as in `model.linear`
        return _joined(d_x), torch.empty_like(weight), None, None


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, rounding: Any, x: Tensor) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(_ctx: Any, d_x: Tensor) -> tuple[None, Tensor]:
        return None, d_x


class _AsIfAdded(torch.autograd.Function):
    """Has the value of its first argument, and the gradients of the sum of both."""

    @staticmethod
    def forward(_ctx: Any, value: Tensor, _other: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(_ctx: Any, d_sum: Tensor) -> tuple[Tensor, Tensor]:
        return d_sum, d_sum
