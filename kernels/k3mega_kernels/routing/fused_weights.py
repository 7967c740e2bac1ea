"""Computes the router's weights in Triton, as `reference.weigh` does, in one kernel launch each way.

It saves only the chosen scores.

Shapes: T tokens, E experts, K chosen.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from k3mega_kernels import direct
from k3mega_kernels.routing.reference import SUM_EPS

_SUM_EPS = tl.constexpr(SUM_EPS)
_SCORES_IN_A_PROGRAM = 2048


@triton.jit(do_not_specialize=["T"])
def _weigh(
    logits: tl.tensor, chosen: tl.tensor, scores: tl.tensor, weights: tl.tensor, scale: tl.tensor, T: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    tokens, choices = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, CHOICES)
    pairs, inside = tokens * K + choices, (tokens < T) & (choices < K)
    experts = tl.load(chosen + pairs, mask=inside, other=0)
    own = tl.where(inside, tl.sigmoid(tl.load(logits + tokens * E + experts, mask=inside, other=0.0)), 0.0)
    shares = own / (tl.sum(own, 1, keep_dims=True) + _SUM_EPS) if K > 1 else own
    tl.store(scores + pairs, own, mask=inside)
    tl.store(weights + pairs, shares * scale, mask=inside)


@triton.jit(do_not_specialize=["T"])
def _weigh_backward(
    chosen: tl.tensor, scores: tl.tensor, d_weights: tl.tensor, d_logits: tl.tensor, scale: tl.tensor, T: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes all of d_logits, [T, E], with zeros for the experts that a token did not choose."""
    tokens, choices = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, CHOICES)
    pairs, inside = tokens * K + choices, (tokens < T) & (choices < K)
    own = tl.load(scores + pairs, mask=inside, other=0.0)
    d_scores = tl.load(d_weights + pairs, mask=inside, other=0.0) * scale
    if K > 1:
        total = tl.sum(own, 1, keep_dims=True) + _SUM_EPS
        d_scores = (d_scores - tl.sum(d_scores * own, 1, keep_dims=True) / total) / total
    d_chosen, experts = d_scores * own * (1 - own), tl.arange(0, WIDTH)
    gradient = tl.zeros([TOKENS, WIDTH], tl.float32)
    for choice in range(K):
        expert = tl.load(chosen + tokens * K + choice, mask=tokens < T, other=0)
        value = tl.sum(tl.where(choices == choice, d_chosen, 0.0), 1, keep_dims=True)
        gradient += tl.where(experts == expert, value, 0.0)
    tl.store(d_logits + tokens * E + experts, gradient, mask=(tokens < T) & (experts < E))


def _launch_shape(logits: Tensor, chosen: Tensor) -> tuple[tuple[int], dict[str, int]]:
    (tokens, experts), top_k = logits.shape, chosen.shape[1]
    together = max(1, _SCORES_IN_A_PROGRAM // triton.next_power_of_2(experts))
    arguments = {"T": tokens, "E": experts, "K": top_k, "TOKENS": together, "CHOICES": triton.next_power_of_2(top_k)}
    return (triton.cdiv(tokens, together),), arguments


class _Weigh(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, chosen: Tensor, scale: float) -> Tensor:
        scores, weights = logits.new_empty(chosen.shape), logits.new_empty(chosen.shape)
        grid, arguments = _launch_shape(logits, chosen)
        _weigh[grid](logits, chosen, scores, weights, scale, **arguments)
        ctx.save_for_backward(chosen, scores)
        ctx.scale = scale
        ctx.experts = logits.shape[1]
        return weights

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor, None, None]:
        chosen, scores = ctx.saved_tensors
        d_logits = scores.new_empty(len(scores), ctx.experts)
        grid, arguments = _launch_shape(d_logits, chosen)
        width = triton.next_power_of_2(ctx.experts)
        _weigh_backward[grid](chosen, scores, d_weights.contiguous(), d_logits, ctx.scale, **arguments, WIDTH=width)
        return d_logits, None, None


def weigh(logits: Tensor, chosen: Tensor, scale: float) -> Tensor:
    return direct.apply(_Weigh, logits.contiguous(), chosen.contiguous(), float(scale))
