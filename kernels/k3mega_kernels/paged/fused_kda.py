"""`reference.kda_steps` in one Triton kernel: the convolution, the gates, the delta rule and the gated norm.

A program takes one head of one sequence. It updates the state a tile of value channels at a time, to fit in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.paged.reference import KdaConstants

_VALUE_CHANNELS_IN_A_TILE = 32


@triton.jit
def _convolved(
    x: tl.tensor, conv: tl.tensor, old_tail: tl.tensor, new_tail: tl.tensor, channels: tl.tensor, inside: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Convolves these channels of one token after the W - 1 before it, and stores the W - 1 that are now the last."""
    taps = tl.arange(0, TAPS).to(tl.int64)[:, None]
    window = tl.load(old_tail + taps * C + channels, mask=(taps < W - 1) & inside, other=0.0)
    window = tl.where(taps == W - 1, tl.load(x + channels, mask=inside, other=0.0).to(tl.float32), window)
    weight = tl.load(conv + channels * W + taps, mask=(taps < W) & inside, other=0.0).to(tl.float32)
    total = tl.sum(window * weight, 0)
    tl.debug_barrier()  # the new tail may overwrite the old one
    tl.store(new_tail + (taps - 1) * C + channels, window, mask=(taps > 0) & (taps < W) & inside)
    return total * tl.sigmoid(total)


@triton.jit
def _projected(
    x: tl.tensor, weight: tl.tensor, K: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Multiplies x, [K], by the transpose of weight, [K, K]. The result is rounded as a linear's would be."""
    outputs = tl.arange(0, CHANNELS).to(tl.int64)[:, None]
    total = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, K, TILE):
        inputs = start + tl.arange(0, TILE)
        tile = tl.load(weight + outputs * K + inputs, mask=(outputs < K) & (inputs < K), other=0.0).to(tl.float32)
        total += tl.sum(tile * tl.load(x + inputs, mask=inputs < K, other=0.0).to(tl.float32), 1)
    return total.to(x.dtype.element_ty).to(tl.float32)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Near zero 1 + small would lose its digits.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _delta_step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, kept: tl.tensor, strength: tl.tensor, old_state: tl.tensor,
    new_state: tl.tensor, K: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Moves one head's state, [keys, values], past one token, and returns what q reads from it."""
    keys = tl.arange(0, CHANNELS).to(tl.int64)[:, None]
    tiles = tl.arange(0, CHANNELS // TILE)[:, None]
    v = tl.reshape(v, [CHANNELS // TILE, TILE])
    read = tl.zeros([CHANNELS // TILE, TILE], tl.float32)
    for tile in range(CHANNELS // TILE):
        values = tile * TILE + tl.arange(0, TILE)
        inside = (keys < K) & (values < K)
        state = tl.load(old_state + keys * K + values, mask=inside, other=0.0) * kept[:, None]
        error = tl.sum(tl.where(tiles == tile, v, 0.0), 0) - tl.sum(state * k[:, None], 0)
        state += k[:, None] * (strength * error)
        tl.store(new_state + keys * K + values, state, mask=inside)
        read = tl.where(tiles == tile, tl.sum(state * q[:, None], 0), read)
    return tl.reshape(read, [CHANNELS])


@triton.jit
def _steps(
    qkv: tl.tensor, decay: tl.tensor, beta: tl.tensor, gate: tl.tensor, decay_up: tl.tensor, conv: tl.tensor,
    a_log: tl.tensor, dt_bias: tl.tensor, gain: tl.tensor, states: tl.tensor, tails: tl.tensor, blocks: tl.tensor,
    out: tl.tensor, QKV_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, L: tl.constexpr, H: tl.constexpr, K: tl.constexpr,
    W: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr, BOUND: tl.constexpr,
    L2_EPS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * L
    head = tl.program_id(1).to(tl.int64)
    within = tl.arange(0, CHANNELS).to(tl.int64)
    inside = within < K
    channels = head * K + within
    for step in range(L):
        token = first + step
        old = tl.load(blocks + tl.maximum(token - 1, first)) * BLOCK_STRIDE
        new = tl.load(blocks + token) * BLOCK_STRIDE
        old_tail, new_tail = tails + old, tails + new
        x = qkv + token * QKV_STRIDE
        q = _convolved(x, conv, old_tail, new_tail, channels, inside, 3 * H * K, W, TAPS)
        k = _convolved(x, conv, old_tail, new_tail, H * K + channels, inside, 3 * H * K, W, TAPS)
        v = _convolved(x, conv, old_tail, new_tail, 2 * H * K + channels, inside, 3 * H * K, W, TAPS)
        q *= tl.rsqrt(tl.sum(q * q, 0) + L2_EPS) * K**-0.5
        k *= tl.rsqrt(tl.sum(k * k, 0) + L2_EPS)

        if decay_up is None:
            shifted = tl.load(decay + token * DECAY_STRIDE + channels, mask=inside, other=0.0).to(tl.float32)
        else:
            shifted = _projected(decay + token * DECAY_STRIDE, decay_up + head * K * K, K, CHANNELS, TILE)
        shifted += tl.load(dt_bias + channels, mask=inside, other=0.0).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        log_decay = -rate * _softplus(shifted) if BOUND is None else BOUND * tl.sigmoid(shifted * rate)
        strength = tl.sigmoid(tl.load(beta + token * BETA_STRIDE + head).to(tl.float32))

        read = _delta_step(
            q, k, v, tl.exp(log_decay), strength, states + old + head * K * K, states + new + head * K * K, K, CHANNELS,
            TILE,
        )  # fmt: skip
        read *= tl.rsqrt(tl.sum(read * read, 0) / K + EPS)
        read *= tl.load(gain + within, mask=inside, other=0.0).to(tl.float32)
        read *= tl.sigmoid(tl.load(gate + token * GATE_STRIDE + channels, mask=inside, other=0.0).to(tl.float32))
        tl.store(out + token * H * K + channels, read, mask=inside)
        tl.debug_barrier()  # the next token reads this one's state and tail


def kda_steps(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, constants: KdaConstants, states: Tensor, tails: Tensor,
    blocks: Tensor,
) -> Tensor:  # fmt: skip
    """Takes and returns what `reference.kda_steps` does. The four inputs may be columns of wider tensors."""
    conv, a_log, dt_bias, gain, lower_bound, eps, l2_eps, decay_up = constants
    inputs = qkv, decay, beta, gate
    assert states.stride(0) == tails.stride(0) and all(x.stride(1) == 1 or x.shape[1] == 1 for x in inputs)
    sequences, length = blocks.shape
    heads = len(a_log)
    width = len(gain)
    channels = triton.next_power_of_2(width)
    out = gate.new_empty(gate.shape)
    _steps[sequences, heads](
        *inputs, decay_up, conv.contiguous(), a_log, dt_bias, gain, states, tails, blocks.contiguous(), out,
        *(x.stride(0) for x in inputs), BLOCK_STRIDE=states.stride(0), L=length, H=heads, K=width, W=conv.shape[1],
        CHANNELS=channels, TILE=min(channels, _VALUE_CHANNELS_IN_A_TILE), TAPS=triton.next_power_of_2(conv.shape[1]),
        BOUND=lower_bound, L2_EPS=l2_eps, EPS=eps, num_warps=8,
    )  # fmt: skip
    return out
