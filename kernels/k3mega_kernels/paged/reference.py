"""The decoding kernels in plain PyTorch, one sequence at a time. They define the results; only checks run them.

Shapes: B sequences with L new tokens each, H heads, K channels in a KDA head, W in a latent.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.kda.reference import delta_rule
from k3mega_kernels.rms_norm.reference import l2_norm, rms_norm


class Pages(NamedTuple):
    """The page table of B sequences, which says where in the cache their latents are."""

    first_rows: Tensor  # int64 [B, pages]
    starts: Tensor  # int64 [B]: the position of each one's first new token
    ends: Tensor  # int64 [B]: just past its last. Any of the L after that is a pad.
    tokens: int
    """The tokens in one page."""


class KdaConstants(NamedTuple):
    """The weights and constants of a KDA layer's core."""

    conv: Tensor  # [3 H K, taps]
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H K]
    output_gain: Tensor  # [K]
    lower_bound: float | None
    eps: float
    l2_eps: float
    decay_up: Tensor | None = None
    """[H K, K], the last projection of the decay's logits, if it is still to be applied."""


def delta_steps(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, blocks: Tensor
) -> Tensor:
    """Runs the delta rule from `states[blocks[:, 0]]`. The state after token t goes to `blocks[:, t]`.

    q, k, v, log_decay and the result: [B, L, H, K]. beta: [B, L, H]. states: [blocks, H, K, K]. blocks: [B, L].
    """
    outputs = []
    state = states[blocks[:, 0]]
    unbroken = torch.zeros_like(blocks, dtype=torch.bool)
    for token in range(q.shape[1]):
        query, key, value, decay, strength, starts = (x[:, token, None] for x in (q, k, v, log_decay, beta, unbroken))
        out, state = delta_rule(query, key, value, decay, strength, starts, state)
        states[blocks[:, token]] = state
        outputs.append(out)
    return torch.cat(outputs, dim=1)


def kda_steps(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, constants: KdaConstants, states: Tensor, tails: Tensor,
    blocks: Tensor,
) -> Tensor:  # fmt: skip
    """Runs all of KDA between its projections, token by token. States and tails move on as in `delta_steps`.

    qkv: [B L, 3 H K]. decay, gate and the result: [B L, H K]. beta: [B L, H]. All are raw projections.
    With `constants.decay_up`, decay is [B L, K]. tails: [blocks, taps - 1, 3 H K], the convolution's last inputs.
    """
    conv, a_log, dt_bias, gain, lower_bound, eps, l2_eps, decay_up = constants
    if decay_up is not None:
        decay = F.linear(decay, decay_up)
    by_head = (*blocks.shape, len(a_log), len(gain))
    taps = conv.shape[1]
    inputs = torch.cat([tails[blocks[:, 0]], qkv.float().unflatten(0, blocks.shape)], dim=1)
    for token, own in enumerate(blocks.unbind(1), 1):
        tails[own] = inputs[:, token : token + taps - 1]
    q, k, v = (x.reshape(by_head) for x in F.silu((inputs.unfold(1, taps, 1) * conv).sum(-1)).chunk(3, dim=-1))
    q, k = l2_norm(q, l2_eps, scale=len(gain) ** -0.5), l2_norm(k, l2_eps)

    shifted = (decay.float() + dt_bias).view(by_head)
    rate = a_log.exp()[:, None]
    log_decay = -rate * F.softplus(shifted) if lower_bound is None else lower_bound * (shifted * rate).sigmoid()
    out = delta_steps(q, k, v, log_decay, beta.float().sigmoid().view(by_head[:3]), states, blocks)
    return (rms_norm(out, gain, eps).view(gate.shape) * gate.float().sigmoid()).to(gate.dtype)


def attention(q: Tensor, latents: Tensor, pages: Pages, rank: int, scale: float) -> Tensor:
    """Causal attention with latents as keys, and their first `rank` channels as values. A pad sees every key.

    q: [B, L, H, W]. latents: [rows, W]. Returns [B, L, H, rank].
    """
    outputs = []
    for queries, first_rows, start, end in zip(q.float(), *pages[:3], strict=True):
        positions = torch.arange(int(end), device=q.device)
        keys = latents[first_rows[positions // pages.tokens] + positions % pages.tokens].float()
        is_later = positions > start + torch.arange(len(queries), device=q.device)[:, None, None]
        outputs.append((queries @ keys.T * scale).masked_fill(is_later, -torch.inf).softmax(-1) @ keys[:, :rank])
    return torch.stack(outputs).to(q.dtype)
