"""Chooses each token's experts and weighs them, in plain PyTorch.

Shapes: T tokens, E experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SUM_EPS = 1e-20


class Routes(NamedTuple):
    """Each token's chosen experts, and how many tokens chose each expert."""

    experts: Tensor  # [T, top_k], best first
    counts: Tensor  # [E], the tokens that chose each


class Histogram(NamedTuple):
    """A histogram, for each expert, of the biases at which tokens would have just chosen it."""

    bins: Tensor  # int32 [E, bins]
    bounds: Tensor  # [2]


def choose(logits: Tensor, bias: Tensor, top_k: int, histogram: Histogram | None) -> Routes:
    """Chooses each token's `top_k` experts by their sigmoid scores plus `bias`.

    logits: [T, E]. The tokens are added to the histogram, if there is one.
    """
    scores = logits.float().sigmoid()
    values, best = torch.topk(scores + bias, top_k + (histogram is not None))
    if histogram is not None:
        low, high = histogram.bounds
        size = histogram.bins.shape[1]
        bins = ((values[:, -1:] - scores - low) * (size / (high - low))).floor().long().clamp_(0, size - 1)
        histogram.bins.scatter_add_(1, bins.T, histogram.bins.new_ones(()).expand(bins.T.shape))
    experts = best[:, :top_k].contiguous()
    counts = experts.new_zeros(len(bias)).scatter_add_(0, experts.flatten(), torch.ones_like(experts).flatten())
    return Routes(experts, counts)


def weigh(logits: Tensor, chosen: Tensor, scale: float) -> Tensor:
    """Gives each chosen expert its share of a token's scores, times `scale`. A lone expert keeps its score.

    logits: fp32 [T, E]. chosen and the result: [T, top_k].
    """
    scores = logits.gather(1, chosen).sigmoid()
    shares = scores / (scores.sum(-1, keepdim=True) + SUM_EPS) if chosen.shape[1] > 1 else scores
    return shares * scale


def route(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    """Returns each token's weights and experts, both [T, top_k], for decoding, which needs no counts or gradients."""
    chosen = choose(logits, bias, top_k, None).experts
    return weigh(logits, chosen, scale), chosen
