"""All that KDA does to q, k, v and beta before the delta rule, in one Triton launch each way.

Forward is `reference.short_conv` of q, k and v, then `l2_norm` of each head of q and k, and the sigmoid of beta. It
reads the joined projection where it lies, and writes contiguous results. Backward makes the sums before SiLU again, and
the norms from them. It writes the joined gradient, so nothing is copied or concatenated.
Shapes: T tokens; H heads of K channels; C = H K channels in each of q, k and v; W taps.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = tl.constexpr(16)  # in a tile, which is one head wide
_BETA_VALUES = tl.constexpr(512)
_BACKWARD_WARPS = 8
_LEAST_TILES_IN_A_SPAN, _MOST_SPANS = 8, 256


@triton.jit
def _tap(weight: tl.tensor, channels: tl.tensor, lag: tl.constexpr, C: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Loads the weight of the token `lag` places back, as [1, channels]."""
    return tl.load(weight + channels * W + (W - 1 - lag), mask=channels < C, other=0.0).to(tl.float32)


@triton.jit
def _channels_of(head: tl.tensor, H: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns a head's channels, [1, WIDTH]. WIDTH is K, rounded up to a power of two. Those from C on are masked."""
    in_head = tl.arange(0, WIDTH)[None, :]
    channels = head * (C // H) + in_head
    if WIDTH > C // H:
        channels = tl.where(in_head < C // H, channels, C)
    return channels


@triton.jit
def _inverse_norm(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) + eps)


@triton.jit
def _earlier(
    x: tl.tensor, tokens: tl.tensor, positions: tl.tensor, channels: tl.tensor, lag: tl.constexpr, C: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the rows `lag` places before `tokens`, with zeros where they lie in another document."""
    inside = (positions >= lag) & (channels < C)
    return tl.load(x + (tokens - lag) * STRIDE + channels, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _convolved(
    x: tl.tensor, weight: tl.tensor, tokens: tl.tensor, positions: tl.tensor, channels: tl.tensor, C: tl.constexpr,
    W: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes a tile's sums before SiLU."""
    total = _earlier(x, tokens, positions, channels, 0, C, STRIDE) * _tap(weight, channels, 0, C, W)
    for lag in tl.static_range(1, W):
        total += _earlier(x, tokens, positions, channels, lag, C, STRIDE) * _tap(weight, channels, lag, C, W)
    return total


@triton.jit(do_not_specialize=["T", "beta_stride"], do_not_specialize_on_alignment=["beta_logits"])
def _forward(
    x: tl.tensor, beta_logits: tl.tensor, weight: tl.tensor, all_positions: tl.tensor, outputs: tl.tuple,
    beta: tl.tensor, eps: tl.tensor, T: tl.tensor, beta_stride: tl.tensor, H: tl.constexpr,
    C: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one head of a few tokens in each program."""
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    channels = _channels_of(head, H, C, WIDTH)
    positions = tl.load(all_positions + tokens, mask=tokens < T, other=-1)  # -1 reads no row
    for part in tl.static_range(3):
        total = _convolved(x + part * C, weight + part * C * W, tokens, positions, channels, C, W, STRIDE)
        result = total * tl.sigmoid(total)
        if part < 2:
            result *= _inverse_norm(result, eps)
        tl.store(outputs[part] + tokens * C + channels, result, mask=(tokens < T) & (channels < C))
    logits = tl.load(beta_logits + tokens * beta_stride + head, mask=tokens < T, other=0.0).to(tl.float32)
    tl.store(beta + tokens * H + head, tl.sigmoid(logits), mask=tokens < T)


@triton.jit
def _backward_of_a_part(
    x: tl.tensor, weight: tl.tensor, all_positions: tl.tensor, d_out: tl.tensor, d_x: tl.tensor, d_weight: tl.tensor,
    eps: tl.tensor, T: tl.tensor, span: tl.tensor, IS_NORMALISED: tl.constexpr, H: tl.constexpr, C: tl.constexpr,
    W: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one head's gradients of one of q, k and v, and of its taps.

    A token's gradient comes from its own result, and from those of the W - 1 tokens after it.
    """
    first = tl.program_id(0) * span
    channels = _channels_of(tl.program_id(1).to(tl.int64), H, C, WIDTH)
    lags, d_taps = tl.arange(0, TAPS)[:, None], tl.zeros([TAPS, WIDTH], tl.float32)
    for start in range(first, tl.minimum(T, first + span), _TOKENS):
        tokens = start + tl.arange(0, _TOKENS).to(tl.int64)[:, None]
        inside = (tokens < T) & (channels < C)
        own = tl.load(x + tokens * STRIDE + channels, mask=inside, other=0.0).to(tl.float32)
        gradient = tl.zeros([_TOKENS, WIDTH], tl.float32)
        for lag in range(W):
            readers = tokens + lag
            positions = tl.load(all_positions + readers, mask=readers < T, other=-1)
            total = _convolved(x, weight, readers, positions, channels, C, W, STRIDE)
            reads_own = (positions >= lag) & (channels < C)
            d_result = tl.load(d_out + readers * C + channels, mask=reads_own, other=0.0).to(tl.float32)
            gate = tl.sigmoid(total)
            if IS_NORMALISED:
                scale = _inverse_norm(total * gate, eps)
                unit = total * gate * scale
                d_result = scale * (d_result - unit * tl.sum(d_result * unit, 1, keep_dims=True))
            d_total = tl.where(reads_own, d_result * gate * (1 + total * (1 - gate)), 0.0)
            gradient += d_total * _tap(weight, channels, lag, C, W)
            d_taps += tl.where(lags == lag, tl.sum(d_total * own, 0, keep_dims=True), 0.0)
        tl.store(d_x + tokens * (3 * C) + channels, gradient, mask=inside)
    tl.store(d_weight + channels * W + (W - 1 - lags), d_taps, mask=(lags < W) & (channels < C))


@triton.jit(do_not_specialize=["T", "span"])
def _backward(
    x: tl.tensor, beta: tl.tensor, weight: tl.tensor, positions: tl.tensor, d_outputs: tl.tuple, d_beta: tl.tensor,
    d_x: tl.tensor, d_beta_logits: tl.tensor, d_weights: tl.tensor, eps: tl.tensor, T: tl.tensor, span: tl.tensor,
    H: tl.constexpr, C: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one head of a span of tokens in each program, with its own share of d_weights, [spans, 3 C, W]."""
    d_weight = d_weights + tl.program_id(0).to(tl.int64) * (3 * C * W)
    for part in tl.static_range(3):
        _backward_of_a_part(
            x + part * C, weight + part * C * W, positions, d_outputs[part], d_x + part * C, d_weight + part * C * W,
            eps, T, span, part < 2, H, C, W, STRIDE, WIDTH, TAPS,
        )  # fmt: skip
    if tl.program_id(1) == 0:  # beta is small, so one program takes all of a span's
        first = tl.program_id(0) * span
        end = tl.minimum(T, first + span) * H
        for start in range(first * H, end, _BETA_VALUES):
            places = start + tl.arange(0, _BETA_VALUES).to(tl.int64)
            value = tl.load(beta + places, mask=places < end)
            gradient = tl.load(d_beta + places, mask=places < end).to(tl.float32)
            tl.store(d_beta_logits + places, gradient * value * (1 - value), mask=places < end)


def _sizes(qkv: Tensor, beta: Tensor, weight: Tensor) -> dict[str, int]:
    tokens = qkv.shape[0]
    heads = beta.shape[-1]
    channels = qkv.shape[1] // 3
    width = 1 << (channels // heads - 1).bit_length()
    return {"T": tokens, "H": heads, "C": channels, "W": weight.shape[1], "STRIDE": qkv.stride(0), "WIDTH": width}


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def delta_rule_inputs(qkv: Tensor, beta: Tensor, weight: Tensor, positions: Tensor, eps: float) -> tuple[Tensor, ...]:
    """Computes the delta rule's inputs from the projections, outside autograd.

    qkv: [T, 3 C], whose first row begins a document. beta: [T, H] logits. weight: [3 C, W]. positions: [T].
    Returns q, k and v, each [1, T, H, K], and beta, [1, T, H] in fp32.
    """
    qkv, logits = _dense_rows(qkv), _dense_rows(beta)
    sizes = _sizes(qkv, logits, weight)
    tokens, heads = sizes["T"], sizes["H"]
    outputs = tuple(qkv.new_empty(1, tokens, heads, sizes["C"] // heads) for _ in range(3))
    beta = qkv.new_empty(1, tokens, heads, dtype=torch.float32)
    _forward[triton.cdiv(tokens, _TOKENS.value), heads](
        qkv, logits, weight.contiguous(), positions, outputs, beta, eps, beta_stride=logits.stride(0), **sizes
    )
    return *outputs, beta


def delta_rule_inputs_backward(
    d_outputs: Sequence[Tensor], qkv: Tensor, beta: Tensor, weight: Tensor, positions: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of qkv, of beta's logits and of the weight.

    `d_outputs` are the gradients of forward's four results, and `beta` is the last of those results.
    """
    qkv = _dense_rows(qkv)
    sizes = _sizes(qkv, beta, weight)
    tokens, heads = sizes["T"], sizes["H"]
    span = max(_LEAST_TILES_IN_A_SPAN, triton.cdiv(tokens, _TOKENS.value * _MOST_SPANS)) * _TOKENS.value
    spans = triton.cdiv(tokens, span)
    *d_heads, d_beta = (each.contiguous() for each in d_outputs)
    d_qkv, d_logits = qkv.new_empty(qkv.shape), qkv.new_empty(tokens, heads)
    d_weights = qkv.new_empty(spans, *weight.shape, dtype=torch.float32)
    _backward[spans, heads](
        qkv, beta, weight.contiguous(), positions, tuple(d_heads), d_beta, d_qkv, d_logits, d_weights, eps, span=span,
        TAPS=triton.next_power_of_2(sizes["W"]), num_warps=_BACKWARD_WARPS, **sizes,
    )  # fmt: skip
    return d_qkv, d_logits, d_weights.sum(0).to(weight.dtype)
