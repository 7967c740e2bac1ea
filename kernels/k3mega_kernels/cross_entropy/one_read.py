"""A cross-entropy gradient kernel that holds a row of logits in registers, and so reads it only once.

`fused` reads a row for its log-sum-exp and again for its gradient. The rows that an H100 works on at one time can take
more room than its L2 cache has, and then the second read comes from memory too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.cross_entropy import fused
from k3mega_kernels.cross_entropy.fused import log_sums

__all__ = ["into_gradient", "log_sums"]

_TILE = 4096
_WARPS = 16
MAX_VOCAB_SIZE = 13 * _TILE
"""The longest row that fits: each thread then keeps logits in 104 of its 128 registers."""


@triton.jit
def _by_thread(tile: tl.tensor) -> tl.tensor:
    """Gives each thread's eight values a row. A running result over those rows then takes one register, not eight."""
    return tl.reshape(tile, [tile.shape[0] // 8, 8])


@triton.jit(do_not_specialize_on_alignment=["columns", "weights"])
def _into_gradient(
    logits: tl.tensor, columns: tl.tensor, weights: tl.tensor, whole: tl.tensor, V: tl.constexpr, TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites one row with its gradient. It holds a tuple of tiles, since a tile's length must be a power of two."""
    token = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, TILE)
    row = logits + token * V + ids
    tiles = ()  # type: tuple[tl.tensor, ...]
    largest = -float("inf")
    for index in tl.static_range(TILES):
        tile = tl.load(row + index * TILE, mask=ids < V - index * TILE, other=-float("inf")).to(tl.float32)
        tiles = tiles + (tile,)  # noqa: RUF005 (Triton cannot unpack a tuple)
        largest = tl.maximum(largest, tl.max(_by_thread(tile), 1))
    row_largest = tl.max(largest)

    powers = ()  # type: tuple[tl.tensor, ...]
    totals = 0.0
    for index in tl.static_range(TILES):
        powers = powers + (tl.exp(tiles[index] - row_largest),)  # noqa: RUF005
        totals += tl.sum(_by_thread(powers[index]), 1)
    total = tl.sum(totals)
    tl.store(whole + token, row_largest + tl.log(total))

    column = tl.load(columns + token).to(tl.int32)
    weight = tl.load(weights + token)
    for index in tl.static_range(TILES):
        gradient = powers[index] * (weight / total) - tl.where(ids == column - index * TILE, weight, 0.0)
        tl.store(row + index * TILE, gradient, mask=ids < V - index * TILE)


def into_gradient(logits: Tensor, columns: Tensor, weights: Tensor, whole: Tensor | None) -> Tensor:
    """Takes and returns what `reference.into_gradient` does.

    Two cases stay with `fused`: a row longer than `MAX_VOCAB_SIZE`, and a given `whole`, with which it too reads once.
    """
    tokens, vocab_size = logits.shape
    if whole is not None or vocab_size > MAX_VOCAB_SIZE:
        return fused.into_gradient(logits, columns, weights, whole)
    sums = logits.new_empty(tokens, dtype=torch.float32)
    tile = min(_TILE, triton.next_power_of_2(max(8, vocab_size)))
    tiles = triton.cdiv(vocab_size, tile)
    warps = max(1, _WARPS * tile // _TILE)
    _into_gradient[(tokens,)](logits, columns, weights, sums, vocab_size, tile, tiles, num_warps=warps)
    return sums
