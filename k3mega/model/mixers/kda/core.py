"""KDA between its projections, in PyTorch: convolution, gates, the delta rule and the gated norm.

Shapes: T tokens, H heads on this rank, K channels in a head, W convolution taps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega.config.model import L2_EPS
from k3mega.model.mixers.kda.forks import convolve_across_forks, scan_across_forks
from k3mega.model.saved.recompute import decide_once
from k3mega.parallel.packing import Packing
from k3mega.parallel.state_exchange import incoming_state, previous_rows
from k3mega_kernels.kda import reference as plain_kda
from k3mega_kernels.kda.chunked import Plan, delta_rule
from k3mega_kernels.rms_norm import reference as plain_norm
from k3mega_kernels.rms_norm.eager import l2_norm, rms_norm
from k3mega_kernels.short_conv import reference as plain_conv
from k3mega_kernels.short_conv.eager import short_conv

_MOST_PADDING = 128
"""The most pad tokens with which segments are scanned side by side. Another scan would cost as much."""


class KdaWeights(NamedTuple):
    """The weights and constants of KDA's core."""

    conv: Tensor  # [3 H K, W]
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H K]
    output_gain: Tensor  # [K]
    lower_bound: float | None
    eps: float


def log_decay(logits: Tensor, weights: KdaWeights) -> Tensor:
    """Turns logits into log decays: [T, H K] -> [T, H, K] in fp32.

    K3 bounds them, so that a 16-token chunk's decay stays within fp32.
    """
    shifted = (logits.float() + weights.dt_bias).unflatten(-1, (len(weights.a_log), -1))
    rate = weights.a_log.exp()[:, None]
    if weights.lower_bound is None:
        return F.softplus(shifted) * -rate
    return torch.sigmoid(shifted * rate) * weights.lower_bound


def reference_kda_core(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, weights: KdaWeights, packing: Packing
) -> Tensor:
    """Runs the core token by token, on one rank and from the kernels' references. Only checks use it."""
    heads, width = len(weights.a_log), len(weights.output_gain)
    q, k, v = plain_conv.short_conv(qkv, weights.conv, packing.positions).unflatten(-1, (3, heads, width)).unbind(1)
    q, k = plain_norm.l2_norm(q, L2_EPS, scale=width**-0.5), plain_norm.l2_norm(k, L2_EPS)
    inputs = (q, k, v, log_decay(decay, weights), beta.sigmoid(), packing.positions == 0)
    out, _ = plain_kda.delta_rule(*(x[None] for x in inputs), state=v.new_zeros(1, heads, width, width))  # type: ignore[misc]
    return plain_norm.rms_norm(out, weights.output_gain, weights.eps).view(gate.shape) * gate.sigmoid()


def torch_kda_core(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, weights: KdaWeights, packing: Packing
) -> Tensor:
    """Runs all of KDA between its projections, in PyTorch.

    qkv: [T, 3 H K]. decay, gate: [T, H K]. beta: [T, H]. All are raw projections. Returns [T, H K].
    """
    heads, width = len(weights.a_log), len(weights.output_gain)
    q, k, v = _convolve(qkv.float(), weights.conv, packing).unflatten(-1, (3, heads, width)).unbind(1)
    inputs = (
        l2_norm(q, L2_EPS, scale=width**-0.5),
        l2_norm(k, L2_EPS),
        v,
        log_decay(decay, weights),
        beta.float().sigmoid(),
    )
    out = scan_across_forks(_scan_segments, inputs, packing.forks) if packing.forks else _scan_rows(inputs, packing)
    out = rms_norm(out, weights.output_gain, weights.eps).reshape(gate.shape)
    return (out * gate.float().sigmoid()).to(gate.dtype)


def _scan_rows(inputs: Sequence[Tensor], packing: Packing) -> Tensor:
    """Runs the delta rule over packed documents. `inputs` are q, k, v, the log decay and beta, each [T, H, ...]."""
    q, k, v, decay, beta = inputs
    if packing.cp_group.size() > 1:
        state = _state_from_earlier_ranks(k, v, decay, beta, packing)[None]
    else:
        # Sequences never share a state, so they can be scanned side by side.
        heads, width = k.shape[1:]
        state = v.new_zeros(packing.sequences, heads, width, width)
    q, k, v, decay, beta, starts = (x.unflatten(0, (len(state), -1)) for x in (*inputs, packing.positions == 0))
    return delta_rule(q, k, v, decay, beta, starts, state, decide_once(Plan))[0]


def _scan_segments(inputs: Sequence[Tensor], packing: Packing, states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the delta rule over segments, each from its own state, and returns the outputs and the final states.

    The kernel has one state for each row, so each segment gets a row of its own.
    """
    batches = list(_of_similar_lengths(packing.lengths.tolist()))
    by_batch = zip(*(x.split(list(map(sum, batches))) for x in inputs), strict=True)
    outputs, finals = [], []
    for lengths, own, initial in zip(batches, by_batch, states.split(list(map(len, batches))), strict=True):
        shape = len(lengths), max(lengths)
        places = torch.from_numpy(np.flatnonzero(np.arange(shape[1]) < np.array(lengths)[:, None])).to(states.device)
        # Padding has zero beta and zero log decay, which leave the state as it is.
        padded = (x.new_zeros(shape[0] * shape[1], *x.shape[1:]).index_copy_(0, places, x) for x in own)
        q, k, v, decay, beta = (x.unflatten(0, shape) for x in padded)
        out, final = delta_rule(q, k, v, decay, beta, k.new_zeros(shape, dtype=torch.bool), initial, decide_once(Plan))
        outputs.append(out.flatten(0, 1).index_select(0, places))
        finals.append(final)
    return torch.cat(outputs), torch.cat(finals)


def _of_similar_lengths(lengths: list[int]) -> Iterator[list[int]]:
    """Cuts `lengths` into runs, each of which needs at most `_MOST_PADDING` tokens to make its lengths equal."""
    run: list[int] = []
    for length in lengths:
        longer = [*run, length]
        if len(longer) * max(longer) - sum(longer) > _MOST_PADDING:
            yield run
            longer = [length]
        run = longer
    yield run


def _convolve(qkv: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """Applies the short convolution. Under context parallelism it first fetches the previous rank's last tokens."""
    halo = weight.shape[1] - 1
    if packing.forks:
        return convolve_across_forks(lambda x, documents: _convolve(x, weight, documents), qkv, halo + 1, packing.forks)
    if packing.cp_group.size() == 1 or halo == 0:
        return short_conv(qkv, weight, packing.positions)
    extended = torch.cat([previous_rows(qkv, halo, packing.cp_group), qkv])
    return short_conv(extended, weight, F.pad(packing.positions, (halo, 0)))[halo:]


def _state_from_earlier_ranks(k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, packing: Packing) -> Tensor:
    """Returns the state with which this rank's slice begins.

    Scanning the state [I | 0] with values [0 | v] leaves this slice's summary [M | E].
    """
    heads, width = k.shape[1:]
    # Only the last document reaches the next rank. If it starts here, nothing passes through: M = 0.
    starts = np.flatnonzero(packing.host_positions == 0)
    k, v, decay, beta = (x[None, starts.max(initial=0) :] for x in (k, v, decay, beta))
    state = k.new_zeros(1, heads, width, 2 * width)
    state.diagonal(dim1=-2, dim2=-1).fill_(0 if len(starts) else 1)
    unbroken = torch.zeros_like(beta[..., 0], dtype=torch.bool)
    _, summary = delta_rule(k, k, F.pad(v, (width, 0)), decay, beta, unbroken, state, decide_once(Plan))
    transition, final = summary[0].chunk(2, dim=-1)
    return incoming_state(transition, final, packing.cp_group)
