"""The cross-entropy kernels in Triton. A program takes one row, so its second pass reads from the L2 cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 8192
_WARPS = 16


@triton.jit
def _log_sum(row: tl.tensor, V: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    largest, total = -float("inf"), 0.0
    for first in range(0, V, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < V, other=-float("inf"), eviction_policy="evict_last").to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(x - new_largest))
        largest = new_largest
    return largest + tl.log(total)


@triton.jit
def _log_sums(logits: tl.tensor, out: tl.tensor, V: tl.constexpr, TILE: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    tl.store(out + token, _log_sum(logits + token * V, V, TILE))


@triton.jit(do_not_specialize_on_alignment=["columns", "weights"])
def _into_gradient(
    logits: tl.tensor, columns: tl.tensor, weights: tl.tensor, whole: tl.tensor, GIVEN: tl.constexpr, V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * V
    column = tl.load(columns + token).to(tl.int32)
    weight = tl.load(weights + token)
    if GIVEN:
        log_sum = tl.load(whole + token)
    else:
        log_sum = _log_sum(row, V, TILE)
        tl.store(whole + token, log_sum)
    for first in range(0, V, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, mask=ids < V, eviction_policy="evict_first").to(tl.float32)
        tl.store(row + ids, (tl.exp(x - log_sum) - (ids == column)) * weight, mask=ids < V)


def _shape(logits: Tensor) -> dict[str, int]:
    tile = min(_TILE, triton.next_power_of_2(logits.shape[1]))
    return {"V": logits.shape[1], "TILE": tile, "num_warps": max(1, _WARPS * tile // _TILE)}


def log_sums(logits: Tensor) -> Tensor:
    """Takes and returns what `reference.log_sums` does."""
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _log_sums[(len(logits),)](logits, out, **_shape(logits))
    return out


def into_gradient(logits: Tensor, columns: Tensor, weights: Tensor, whole: Tensor | None) -> Tensor:
    """Takes and returns what `reference.into_gradient` does."""
    sums = logits.new_empty(len(logits), dtype=torch.float32) if whole is None else whole
    _into_gradient[(len(logits),)](logits, columns, weights, sums, whole is not None, **_shape(logits))
    return sums
