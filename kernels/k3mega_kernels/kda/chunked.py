"""The delta rule on CPU. It cuts the tokens into segments that stay in cache, and `segment` does the maths."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.kda.segment import CENTRE, LEAST_LOG_GAMMA, Documents, Saved, Segment
from k3mega_kernels.precision import widened

# A chunk's whole decay must stay within fp32. K3's bound of -5 a token always allows 16.
_CHUNKS = (32, 16, 8, 4)
_WIDE_HEAD = 64
# exp(-20) is invisible in fp32.
_STEEPEST_LOG_DECAY = -20.0
_SEGMENT_ELEMENTS = 1 << 18
# Rounding in the decay's gradient builds up along a segment.
_SEGMENT_TOKENS = 512


@dataclass
class Plan:
    """The choices that depend on the decay's values: whether to clamp it, and the chunk sizes.

    The first call fills it in, and a replay that is given it keeps its shapes.
    """

    clamps: bool | None = None
    chunk_sizes: dict[int, int] = field(default_factory=dict)
    """Each segment's chunk size, by the segment's first token."""


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor,
    plan: Plan | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Computes `reference.delta_rule` in chunks."""
    length = q.shape[1]
    plan = plan or Plan()
    tensors = [widened(x) for x in (q, k, v, log_decay, beta[..., None])]
    if plan.clamps is None:
        plan.clamps = bool(log_decay.detach().min() < _STEEPEST_LOG_DECAY)
    if plan.clamps:
        tensors[3] = tensors[3].clamp(min=_STEEPEST_LOG_DECAY)
    if padding := -length % _CHUNKS[0]:
        # Zero beta and zero log decay leave the state as it is.
        tensors = [F.pad(x, (0, 0, 0, 0, 0, padding)) for x in tensors]
        starts = F.pad(starts, (0, padding))
    outputs, state = _DeltaRule.apply(*tensors, starts, state, plan)
    return (outputs[:, :length] if padding else outputs).to(v.dtype), state


def _segments(q: Tensor) -> list[slice]:
    batch, length, heads, width = q.shape
    size = min(_SEGMENT_TOKENS, _CHUNKS[0] * max(2, _SEGMENT_ELEMENTS // (batch * heads * _CHUNKS[0] * width)))
    return [slice(first, first + size) for first in range(0, length, size)]


def _by_chunk(tokens: slice, size: int, *tensors: Tensor) -> list[Tensor]:
    """Views these tokens of each tensor [B, T, H, D] by chunk, as [N, B, H, C, D]."""
    return [x[:, tokens].unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4) for x in tensors]


def _documents(tokens: slice, size: int, starts: Tensor, like: Tensor) -> Documents:
    return Documents(starts[:, tokens].unflatten(1, (-1, size)).transpose(0, 1), like.shape[2], like.dtype)


def _cumulative_decay(tokens: slice, log_decay: Tensor, starts: Tensor, plan: Plan) -> tuple[Tensor, Documents]:
    """Returns a segment's cumulative decay times `CENTRE`, and its documents, in the longest chunks that are safe."""
    planned = plan.chunk_sizes.get(tokens.start)
    # Narrow heads have too small a state for the longest chunk to pay.
    for size in [planned] if planned else _CHUNKS[log_decay.shape[-1] < _WIDE_HEAD :]:
        documents = _documents(tokens, size, starts, log_decay)
        log_gamma = documents.log_gamma(*_by_chunk(tokens, size, log_decay))
        if not log_gamma.min() < LEAST_LOG_GAMMA:
            break
    plan.chunk_sizes[tokens.start] = size
    return log_gamma.exp_().mul_(CENTRE), documents


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, initial: Tensor,
        plan: Plan,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        outputs = v.new_empty(v.shape)
        state = (initial / CENTRE).flatten(0, 1).contiguous()
        kept: list[Tensor] = []
        for tokens in _segments(q):
            gamma, documents = _cumulative_decay(tokens, log_decay, starts, plan)
            queries, keys, betas, values, out = _by_chunk(tokens, gamma.shape[1], q, k, beta, v, outputs)
            kept += Segment(queries, keys, betas, gamma, documents).forward(values, state, out)
        ctx.save_for_backward(q, k, beta, starts, *kept)
        return outputs, state.mul_(CENTRE).view(initial.shape)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, beta, starts, *kept = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in (q, k, d_outputs, k, beta)]
        d_state = (d_final * CENTRE).flatten(0, 1).contiguous()
        for tokens in reversed(_segments(q)):
            saved = Saved(*kept[-len(Saved._fields) :])
            del kept[-len(saved) :]
            size = saved.gamma.shape[1]
            queries, keys, betas, d_out, *parts = _by_chunk(tokens, size, q, k, beta, d_outputs, *gradients)
            documents = _documents(tokens, size, starts, q)
            Segment(queries, keys, betas, saved.gamma, documents).backward(d_out, d_state, saved, parts)
        return *gradients, None, d_state.div_(CENTRE).view(d_final.shape), None
