"""Blockwise FP8 quantisation and products for Hopper GPUs, with the functions of `reference`, in one kernel each.

The host never reads the experts' counts.

A product with one weight is cuBLAS's. The others are in Triton, because no kernel of PyTorch's has block scales
together with groups, or with a sum in fp32 to add to.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.fp8_gemm import fused_kernels as kernels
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
from k3mega_kernels.fp8_rows import BLOCK, row_bytes
from k3mega_kernels.glu import fused as glu

_FP8 = torch.float8_e4m3fn
_WARPS = 8
_COLUMN_BYTES = kernels.COLUMN_BYTES.value


def plan_tiles(counts: Tensor, rows: int) -> Tiles:
    experts = counts.shape[0]
    table = counts.new_empty(most_tiles(rows, experts), 3, dtype=torch.int32)
    first_tiles = counts.new_empty(experts + 1, dtype=torch.int32)
    kernels.plan_tiles[(experts + 1,)](counts, table, first_tiles, table.shape[0], experts)
    return Tiles(table, first_tiles, rows)


def _source(x: Tensor | Gather) -> tuple[Tensor, Tensor | None, int, int, torch.dtype]:
    """Returns what the kernels read `x` from, which rows of it, and the T, C and dtype of `x`."""
    if isinstance(x, Gather):
        source, rows, width, dtype = x
        return source, rows, (source if rows is None else rows).shape[0], width, dtype
    count, width = x.shape
    return x.contiguous(), None, count, width, x.dtype


def _empty_copies(
    like: Tensor, count: int, channels: int, tile_count: int, by_rows: bool, by_columns: bool, as_matrix: bool
) -> tuple[Rows, Columns]:
    """Allocates both FP8 copies. One that is not asked for is empty, so that the kernel needs no variant for that."""
    blocks = blocks_in(channels)
    count = count if by_rows else 0
    tile_bytes = channels * _COLUMN_BYTES if by_columns else 0
    values = like.new_empty((count, blocks * BLOCK), dtype=_FP8)
    scales = like.new_empty((blocks, count), dtype=torch.float32)
    columns = like.new_empty((1, tile_count * tile_bytes) if as_matrix else (tile_count, tile_bytes), dtype=torch.uint8)
    return Rows(values, scales), columns


def quantise(
    x: Tensor | Gather | Glu, tiles: Tiles | None, by_rows: bool, by_columns: bool, as_matrix: bool = False
) -> tuple[Rows | None, Columns | None]:
    is_glu = isinstance(x, Glu)
    x, glu_weight, gate_cap, up_cap = x if isinstance(x, Glu) else (x, None, None, None)
    source, source_rows, count, width, dtype = _source(x)
    channels = width // 2 if is_glu else width
    table, tile_count = (tiles.table, tiles.table.shape[0]) if tiles else (None, blocks_in(count))
    rows, columns = _empty_copies(source, count, channels, tile_count, by_rows, by_columns, as_matrix)
    in_bf16 = dtype == torch.bfloat16
    kernels.quantise[(tile_count * blocks_in(channels),)](
        source, source_rows, source.stride(0), table, *rows, columns, count, channels, int(by_rows), int(by_columns),
        tile_count if as_matrix else 1, glu_weight, is_glu, gate_cap, up_cap, in_bf16,
        glu.takes_rough_tanh(source, dtype), num_warps=_WARPS,
    )  # fmt: skip
    return rows if by_rows else None, columns if by_columns else None


def quantise_glu_gradient(
    of: Glu, d_out: Tensor, tiles: Tiles | None, by_columns: bool, as_matrix: bool = False
) -> tuple[Rows, Columns | None, Tensor | None]:
    source, source_rows, count, channels, dtype = _source(of.x)
    table, tile_count = (tiles.table, tiles.table.shape[0]) if tiles else (None, blocks_in(count))
    rows, columns = _empty_copies(source, count, channels, tile_count, True, by_columns, as_matrix)
    # Each block of channels gives a part of the weight's gradient. Atomic sums would differ from run to run.
    parts = None if of.weight is None else source.new_empty((blocks_in(channels // 2), count), dtype=torch.float32)
    kernels.quantise_glu_gradient[(tile_count * blocks_in(channels),)](
        source, source_rows, source.stride(0), d_out.contiguous(), table, *rows, columns, count, channels // 2,
        int(by_columns), tile_count if as_matrix else 1, of.weight, parts, of.gate_cap, of.up_cap,
        glu.takes_rough_tanh(source, dtype), num_warps=2 * _WARPS,
    )  # fmt: skip
    return rows, columns if by_columns else None, None if parts is None else parts.sum(0)


def quantise_weights(weights: Tensor, plain: bool, transposed: bool) -> tuple[Weights | None, Weights | None]:
    *experts, outputs, inputs = weights.shape

    def empty(bands: int, blocks: int) -> Weights:
        scales = weights.new_empty((*experts, bands, blocks + -blocks % SCALES_MULTIPLE), dtype=torch.float32)
        return Weights(weights.new_empty((*experts, bands * BLOCK, blocks * BLOCK), dtype=_FP8), scales)

    out_blocks, in_blocks = blocks_in(outputs), blocks_in(inputs)
    # The kernel does not touch a copy that is not asked for, so the other one takes its place among the arguments.
    first = empty(out_blocks, in_blocks) if plain else empty(in_blocks, out_blocks)
    second = empty(in_blocks, out_blocks) if plain and transposed else first
    kernels.quantise_weights[(math.prod(experts) * out_blocks * in_blocks,)](
        weights, *first, *second, outputs, inputs, int(plain), int(transposed), num_warps=_WARPS
    )
    return first if plain else None, second if transposed else None


def product(x: Rows, weights: Weights, tiles: Tiles | None, outputs: int, dtype: torch.dtype) -> Tensor:
    if tiles:
        return grouped_product(x, weights, tiles, outputs, dtype)
    by_rows, by_blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    out = F.scaled_mm(x.values, weights.values.T, x.scales.T, by_rows, weights.scales.T, by_blocks, output_dtype=dtype)
    return out if out.shape[1] == outputs else out[:, :outputs].contiguous()


def grouped_product(x: Rows, weights: Weights, tiles: Tiles, outputs: int, dtype: torch.dtype) -> Tensor:
    """Multiplies each row by the transpose of its expert's weight in Triton, and returns [T, outputs]."""
    out = x.values.new_empty(tiles.rows, outputs, dtype=dtype)
    kernels.grouped_product[(tiles.table.shape[0] * blocks_in(outputs),)](
        *x, *weights, tiles.table, out, tiles.rows, outputs, x.scales.shape[0], num_warps=_WARPS
    )
    return out


def product_and_glu(
    x: Rows, weights: Weights, tiles: Tiles, dtype: torch.dtype, glu_weight: Tensor,
    caps: tuple[float | None, float | None], by_columns: bool, packs: bool,
) -> tuple[Tensor, tuple[Rows, Columns | None]]:  # fmt: skip
    channels = weights.values.shape[1] // 2
    tile_count = tiles.table.shape[0]
    stride = row_bytes(2 * channels) if packs else 2 * channels
    out = x.values.new_empty(tiles.rows, stride, dtype=torch.uint8 if packs else dtype)
    rows, columns = _empty_copies(out, tiles.rows, channels, tile_count, True, by_columns, as_matrix=False)
    kernels.grouped_product_and_glu[(tile_count * channels // BLOCK,)](
        *x, *weights, tiles.table, out, stride, *rows, columns, tiles.rows, channels, x.scales.shape[0],
        int(by_columns), 1, glu_weight, *caps, dtype == torch.bfloat16, glu.takes_rough_tanh(out, dtype),
        num_warps=_WARPS,
    )  # fmt: skip
    return out, (rows, columns if by_columns else None)


def add_weight_gradient(
    total: Tensor, d_out: Columns, x: Columns, tiles: Tiles | None, overwrites: bool = False
) -> None:
    *experts, outputs, inputs = total.shape
    first_tiles = tiles.first_tiles if tiles else None
    kernels.add_weight_gradient[(math.prod(experts) * blocks_in(outputs) * blocks_in(inputs),)](
        d_out, x, first_tiles, total, x.shape[0], outputs, inputs, int(overwrites), num_warps=_WARPS
    )
