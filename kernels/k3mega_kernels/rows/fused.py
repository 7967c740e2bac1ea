"""Sums chosen rows in Triton, as `reference.sum_rows` does. PyTorch's own kernels read a row one value at a time."""

import triton
import triton.language as tl
from torch import Tensor

_VALUES_IN_A_PROGRAM = 4096
_WIDEST_TILE = 512


@triton.jit(do_not_specialize=["T"])
def _sum_rows(
    x: tl.tensor, rows: tl.tensor, out: tl.tensor, T: tl.tensor, K: tl.constexpr, D: tl.constexpr, STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tiles, program = tl.cdiv(D, TILE), tl.program_id(0)
    tokens = (program // tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channels = program % tiles * TILE + tl.arange(0, TILE)
    inside = (tokens < T)[:, None] & (channels < D)
    total = tl.zeros([TOKENS, TILE], tl.float32)
    for choice in tl.range(K, loop_unroll_factor=4):
        row = tl.load(rows + tokens * K + choice, mask=tokens < T, other=0).to(tl.int64)[:, None]
        total += tl.load(x + row * STRIDE + channels, mask=inside & (row >= 0), other=0.0).to(tl.float32)
    tl.store(out + tokens[:, None] * D + channels, total, mask=inside)


def sum_rows(x: Tensor, rows: Tensor, gaps: bool = True) -> Tensor:
    x = x if x.stride(1) == 1 else x.contiguous()
    tokens, choices = rows.shape
    width = x.shape[1]
    tile = min(_WIDEST_TILE, triton.next_power_of_2(width))
    together = _VALUES_IN_A_PROGRAM // tile
    out = x.new_empty(tokens, width)
    if tokens:
        _sum_rows[(triton.cdiv(tokens, together) * triton.cdiv(width, tile),)](
            x, rows.contiguous(), out, tokens, K=choices, D=width, STRIDE=x.stride(0), TOKENS=together, TILE=tile
        )
    return out
