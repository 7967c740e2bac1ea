"""Blockwise FP8 quantisation and products in plain PyTorch, on the same bytes as the kernels use."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.fp8_gemm.layout import (
    SCALES_MULTIPLE,
    Columns,
    Gather,
    Glu,
    Rows,
    Tiles,
    Weights,
    blocks_in,
    most_tiles,
)
from k3mega_kernels.fp8_rows import BLOCK
from k3mega_kernels.fp8_rows import reference as fp8_rows
from k3mega_kernels.fp8_rows.reference import dequantise
from k3mega_kernels.glu.reference import glu

FP8 = torch.float8_e4m3fn


def factor_to_fill(largest: Tensor, most: float, power_of_two: bool) -> Tensor:
    """Returns what a block is multiplied by, so that its `largest` magnitude comes as near as it can to `most`."""
    factor = torch.where(largest == 0, 1.0, torch.full_like(largest, most) / largest)
    factor = factor.clamp(max=torch.finfo(torch.float32).max)
    if power_of_two:
        return (factor.view(torch.int32) & 0x7F800000).view(torch.float32)  # drops the mantissa
    return factor


def _rounded(blocks: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Returns values and scales, with one scale along `axes`. A block with an infinity or a NaN gets a NaN scale."""
    largest = blocks.abs().amax(axes, keepdim=True)
    factor = factor_to_fill(largest, torch.finfo(torch.float8_e4m3fn).max, power_of_two=True)
    return (blocks * factor).to(FP8), torch.where(largest.isfinite(), 1 / factor, torch.nan).squeeze(axes)


def plan_tiles(counts: Tensor, rows: int) -> Tiles:
    """Cuts each expert's rows into tiles. counts: [E], which add up to `rows`."""
    table: list[list[int]] = []
    first_tiles = [0]
    start = 0
    for expert, count in enumerate(counts.tolist()):
        table += [[expert, start + done, min(BLOCK, count - done)] for done in range(0, count, BLOCK)]
        first_tiles.append(len(table))
        start += count
    table += [[0, 0, 0]] * (most_tiles(rows, len(counts)) - len(table))
    on_device = [torch.tensor(each, dtype=torch.int32, device=counts.device) for each in (table, first_tiles)]
    return Tiles(on_device[0].view(-1, 3), on_device[1], rows)


def _spans(tiles: Tiles | None, rows: int) -> list[list[int]]:
    """Returns the table of tiles. Without `tiles` all rows belong to one expert."""
    return (tiles or plan_tiles(torch.tensor([rows]), rows)).table.tolist()


def values_of(x: Tensor | Gather | Glu) -> Tensor:
    """Computes the tensor that `x` describes."""
    if isinstance(x, Glu):
        return glu(values_of(x.x), x.weight, x.gate_cap, x.up_cap)
    if isinstance(x, Gather):
        values = dequantise(x.source, x.width, x.dtype) if x.source.dtype == torch.uint8 else x.source
        return values if x.rows is None else F.pad(values, (0, 0, 0, 1))[x.rows.flatten()]
    return x


def quantise(
    x: Tensor | Gather | Glu, tiles: Tiles | None, by_rows: bool, by_columns: bool, as_matrix: bool = False
) -> tuple[Rows | None, Columns | None]:
    """Quantises x, [T, C], in the ways that are asked for. C is a multiple of 16. `Columns` explains `as_matrix`."""
    x = values_of(x).detach().float()
    rows = columns = None
    if by_rows:
        values, scales = _rounded(F.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)), (2,))
        rows = Rows(values.flatten(1), scales.T.contiguous())
    if by_columns:
        spans = _spans(tiles, len(x))
        transposed = x.new_zeros(len(spans), x.shape[1], BLOCK)
        for tile, (_, first, count) in zip(transposed, spans, strict=True):
            tile[:, :count] = x[first : first + count].T
        values, scales = _rounded(transposed, (2,))
        if as_matrix:
            values, scales = values.transpose(0, 1)[None], scales[None]
        columns = torch.cat([part.flatten(1).view(torch.uint8) for part in (values, scales)], dim=1)
    return rows, columns


def quantise_glu_gradient(
    of: Glu, d_out: Tensor, tiles: Tiles | None, by_columns: bool, as_matrix: bool = False
) -> tuple[Rows, Columns | None, Tensor | None]:
    """Quantises the gradient of a SiTU-GLU's input, [T, 2 C]. Also returns the gradient of its weight."""
    x = values_of(of.x).detach().requires_grad_()
    weight = None if of.weight is None else of.weight.detach().requires_grad_()
    with torch.enable_grad():
        glu(x, weight, of.gate_cap, of.up_cap).backward(d_out)
    assert x.grad is not None
    rows, columns = quantise(x.grad, tiles, True, by_columns, as_matrix)
    assert rows is not None
    return rows, columns, None if weight is None else weight.grad


def quantise_weights(weights: Tensor, plain: bool, transposed: bool) -> tuple[Weights | None, Weights | None]:
    """Quantises [E, O, I] or [O, I] for forward if `plain`, and its transpose for backward if `transposed`."""

    def quantised(matrices: Tensor) -> Weights:
        *experts, rows, columns = matrices.shape
        padded = F.pad(matrices.detach().float(), (0, -columns % BLOCK, 0, -rows % BLOCK)).contiguous()
        values, scales = _rounded(padded.view(*experts, -1, BLOCK, blocks_in(columns), BLOCK), (-3, -1))
        return Weights(values.view(padded.shape), F.pad(scales, (0, -scales.shape[-1] % SCALES_MULTIPLE), value=1.0))

    return quantised(weights) if plain else None, quantised(weights.mT) if transposed else None


def dequantise_rows(x: Rows) -> Tensor:
    """Returns the rounded values in fp32, [T, C']."""
    return x.values.float() * x.scales.T.repeat_interleave(BLOCK, 1)


def product(x: Rows, weights: Weights, tiles: Tiles | None, outputs: int, dtype: torch.dtype) -> Tensor:
    """Multiplies each row by the transpose of its expert's weight, and returns [T, outputs].

    Without `tiles` there is one weight, which has no axis E.
    """
    if tiles is None:
        weights = Weights(weights.values[None], weights.scales[None])
    rows = dequantise_rows(x)
    scales = weights.scales[..., : len(x.scales)].repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    matrices = (weights.values.float() * scales)[:, :outputs]
    out = rows.new_empty(len(rows), outputs, dtype=dtype)
    for expert, first, count in _spans(tiles, len(rows)):
        out[first : first + count] = rows[first : first + count] @ matrices[expert].T
    return out


def product_and_glu(
    x: Rows, weights: Weights, tiles: Tiles, dtype: torch.dtype, glu_weight: Tensor,
    caps: tuple[float | None, float | None], by_columns: bool, packs: bool,
) -> tuple[Tensor, tuple[Rows | None, Columns | None]]:  # fmt: skip
    """Returns the experts' `product`, [T, 2 C], and its SiTU-GLU's FP8 copies. C is a multiple of 128.

    If it `packs`, the product comes as the rows of `fp8_rows`, but SiTU-GLU still reads it in `dtype`. Only the columns
    of tiles that are in use have values.
    """
    out = product(x, weights, tiles, weights.values.shape[1], dtype)
    return fp8_rows.quantise(out) if packs else out, quantise(Glu(out, glu_weight, *caps), tiles, True, by_columns)


def _transposed_tiles(columns: Columns, channels: int) -> Tensor:
    """Dequantises `columns` into fp32 [tiles, C, 128]."""
    values, scales = columns.split([channels * BLOCK * FP8.itemsize, channels * 4], dim=1)
    return values.view(FP8).float().unflatten(1, (channels, BLOCK)) * scales.view(torch.float32)[..., None]


def add_weight_gradient(
    total: Tensor, d_out: Columns, x: Columns, tiles: Tiles | None, overwrites: bool = False
) -> None:
    """Adds each expert's d_out.T @ x to `total`, which is fp32 [E, O, I], or [O, I] for one weight.

    If it `overwrites`, `total` is not read, and an expert with no rows gets zeros.
    """
    if overwrites:
        total.zero_()
    total = total.view(-1, *total.shape[-2:])
    left, right = _transposed_tiles(d_out, total.shape[1]), _transposed_tiles(x, total.shape[2])
    first_tiles = tiles.first_tiles.tolist() if tiles else [0, len(x)]
    for own, (first, end) in zip(total, pairwise(first_tiles), strict=True):
        own += torch.einsum("tor,tir->oi", left[first:end], right[first:end])
