"""Attention to the keys that each query has chosen, in MLA's absorbed form.

All heads share one latent for each key, so a query's chosen rows are read once for all its heads.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels import direct
from k3mega_kernels.precision import wide_dtype
from k3mega_kernels.sparse_attention.tiles import tile_size, tiles


class Attended(NamedTuple):
    """Attention's output, and the statistics that were asked for, which have no gradient."""

    out: Tensor  # [T, H, rank]
    mean_probabilities: Tensor | None  # [T, K], the mean over the heads
    largest_logits: Tensor | None  # [H]


def attention(
    kernels: ModuleType,
    q: Tensor,
    latents: Tensor,
    chosen: Tensor,
    rank: int,
    scale: float,
    with_probabilities: bool = False,
    with_largest: bool = False,
) -> Attended:
    """Computes `reference.attention`. chosen: [T, K], rows of `latents`, with -1 in a query's last, empty slots."""
    return Attended(
        *direct.apply(_Attention, kernels, q, latents, chosen, rank, scale, with_probabilities, with_largest)
    )


def chosen_by_tile(kernels: ModuleType, table: Tensor, chosen: Tensor, heads: int) -> Iterator[tuple[slice, Any]]:
    """Yields tiles of the queries, each with its `ChosenRows` of the table.

    An empty slot repeats the query's first row, since other rows of a cache may hold anything, even NaN.
    """
    rows = torch.where(chosen < 0, chosen[:, :1].clamp(min=0), chosen)
    gathered_width = table.shape[1] if kernels.ChosenRows.is_gathered else 0
    width = max(4 * heads, gathered_width)
    for tile in tiles(0, len(chosen), tile_size(table, chosen.shape[1] * width)):
        yield tile, kernels.ChosenRows(table, rows[tile])


def _bias(chosen: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns what to add to the logits, [T, 1, K]: -inf in an empty slot, and otherwise 0."""
    return torch.zeros_like(chosen, dtype=dtype).masked_fill_(chosen < 0, -torch.inf)[:, None]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: ModuleType,
        q: Tensor,
        latents: Tensor,
        chosen: Tensor,
        rank: int,
        scale: float,
        with_probabilities: bool,
        with_largest: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        tokens, heads, _ = q.shape
        bias = _bias(chosen, wide_dtype(q))
        out = q.new_empty(tokens, heads, rank)
        means = bias.new_empty(chosen.shape) if with_probabilities else None
        largest = bias.new_empty(tokens, heads) if with_largest else None
        for tile, keys in chosen_by_tile(kernels, latents, chosen, heads):
            logits = bias[tile].add(keys.dots(q[tile]), alpha=scale)
            if largest is not None:
                torch.amax(logits, 2, out=largest[tile])
            probabilities = logits.softmax(2)
            if means is not None:
                torch.mean(probabilities, 1, out=means[tile])
            keys.mix(probabilities, out[tile])
        ctx.arguments = kernels, scale
        ctx.save_for_backward(q, latents, chosen)
        statistics = means, None if largest is None else largest.amax(0)
        if with_probabilities or with_largest:
            ctx.mark_non_differentiable(*(each for each in statistics if each is not None))
        return out, *statistics

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, *_statistics: Tensor) -> tuple[Tensor | None, ...]:
        q, latents, chosen = ctx.saved_tensors
        kernels, scale = ctx.arguments
        _, heads, width = q.shape
        bias = _bias(chosen, wide_dtype(q))
        d_q = q.new_empty(q.shape)
        d_latents = bias.new_zeros(latents.shape)
        for tile, keys in chosen_by_tile(kernels, latents, chosen, heads):
            probabilities = bias[tile].add(keys.dots(q[tile]), alpha=scale).softmax(2)
            d_dots = keys.dots(d_out[tile] * scale).mul_(probabilities)
            d_dots.addcmul_(probabilities, d_dots.sum(2, keepdim=True), value=-1)
            keys.mix(d_dots, d_q[tile])
            # A latent is a key and a value. One product gives the sum of both gradients.
            as_values = F.pad(d_out[tile], (0, width - d_out.shape[2]))
            keys.add_to_rows(d_latents, torch.cat([d_dots, probabilities], 1), torch.cat([q[tile], as_values], 1))
        return None, d_q, d_latents.to(latents.dtype), None, None, None, None, None
