"""SiTU-GLU and the router's weight in one Triton kernel each way. Only the inputs are kept for backward.

Shapes: T rows, F channels in each branch. A program takes whole rows, so that it can sum the weight's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_IN_A_PROGRAM = 2048
_WIDEST_TILE = 1024


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr, ROUGH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns CAP * tanh(x / CAP), and its slope. The GPU's own tanh has 11 bits, which is enough for bf16."""
    if CAP is None:
        return x, 1.0
    else:
        z = x * (1 / CAP)
        if ROUGH:
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [z], tl.float32, True, 1)
        else:
            square = z * z
            # Near zero the exponential form cancels, and the series is exact to fp32.
            series = z * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
            tanh = tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * z) - 1)
        return CAP * tanh, 1 - tanh * tanh


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, ROUGH: tl.constexpr
) -> tl.tensor:
    """Computes SiTU-GLU of values in fp32."""
    return _capped(gate, GATE_CAP, ROUGH)[0] * tl.sigmoid(gate) * _capped(up, UP_CAP, ROUGH)[0]


@triton.jit
def gated_gradients(
    gate: tl.tensor, up: tl.tensor, weight: tl.tensor, d_out: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    ROUGH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the gradients of `weight * gated(gate, up)`: the gate's, the up branch's, and the weight's terms."""
    up, up_slope = _capped(up, UP_CAP, ROUGH)
    sigmoid = tl.sigmoid(gate)
    gate, gate_slope = _capped(gate, GATE_CAP, ROUGH)
    d_product = d_out * sigmoid
    d_weight = d_product * gate * up
    d_product *= weight
    return d_product * up * (gate_slope + gate * (1 - sigmoid)), d_product * gate * up_slope, d_weight


@triton.jit(do_not_specialize=["T"])
def _forward(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, T: tl.tensor, F: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr, ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for first in range(0, F, TILE):
        channels = first + tl.arange(0, TILE)
        inside, gates = (rows < T) & (channels < F), rows * 2 * F + channels
        gate = tl.load(x + gates, mask=inside).to(tl.float32)
        up = tl.load(x + gates + F, mask=inside).to(tl.float32)
        product = gated(gate, up, GATE_CAP, UP_CAP, ROUGH)
        if weight is not None:
            product *= tl.load(weight + rows, mask=rows < T).to(tl.float32)
        tl.store(out + rows * F + channels, product, mask=inside)


@triton.jit(do_not_specialize=["T"])
def _backward(
    x: tl.tensor, weight: tl.tensor, d_out: tl.tensor, d_x: tl.tensor, d_weight: tl.tensor, T: tl.tensor,
    F: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr,
    ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    along_out = tl.zeros([ROWS, TILE], tl.float32)
    for first in range(0, F, TILE):
        channels = first + tl.arange(0, TILE)
        inside, gates = (rows < T) & (channels < F), rows * 2 * F + channels
        gate = tl.load(x + gates, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(x + gates + F, mask=inside, other=0.0).to(tl.float32)
        d_result = tl.load(d_out + rows * F + channels, mask=inside, other=0.0).to(tl.float32)
        row_weight = 1.0
        if weight is not None:
            row_weight = tl.load(weight + rows, mask=rows < T).to(tl.float32)
        d_gate, d_up, terms = gated_gradients(gate, up, row_weight, d_result, GATE_CAP, UP_CAP, ROUGH)
        along_out += terms
        tl.store(d_x + gates, d_gate, mask=inside)
        tl.store(d_x + gates + F, d_up, mask=inside)
    if weight is not None:
        tl.store(d_weight + rows, tl.sum(along_out, 1, keep_dims=True), mask=rows < T)


def glu(x: Tensor, weight: Tensor | None, gate_cap: float | None, up_cap: float | None) -> Tensor:
    """Computes `reference.glu` in one Triton kernel."""
    return _Glu.apply(x.contiguous(), None if weight is None else weight.contiguous(), gate_cap, up_cap)


def takes_rough_tanh(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether values of this dtype, on the device of `x`, can use the GPU's approximate tanh."""
    return dtype == torch.bfloat16 and not x.is_cpu


def _grid_and_constants(x: Tensor, gate_cap: float | None, up_cap: float | None) -> tuple[tuple[int], dict[str, Any]]:
    width = x.shape[1] // 2
    tile = min(_WIDEST_TILE, triton.next_power_of_2(width))
    rows = _VALUES_IN_A_PROGRAM // tile
    rough = takes_rough_tanh(x, x.dtype)
    constants = {"F": width, "ROWS": rows, "TILE": tile, "GATE_CAP": gate_cap, "UP_CAP": up_cap, "ROUGH": rough}
    return (triton.cdiv(len(x), rows),), constants


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, gate_cap: float | None, up_cap: float | None) -> Tensor:
        ctx.caps = gate_cap, up_cap
        ctx.save_for_backward(x, weight)
        out = x.new_empty(len(x), x.shape[1] // 2)
        if len(x):  # a rank's experts may get no tokens
            grid, constants = _grid_and_constants(x, gate_cap, up_cap)
            _forward[grid](x, weight, out, len(x), **constants)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        d_x = torch.empty_like(x)
        d_weight = None if weight is None else torch.empty_like(weight)
        if len(x):
            grid, constants = _grid_and_constants(x, *ctx.caps)
            _backward[grid](x, weight, d_out.contiguous(), d_x, d_weight, len(x), **constants)
        return d_x, d_weight, None, None
