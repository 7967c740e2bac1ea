"""megatron-core's router, set up as K3's.

    s = sigmoid(Wr x);  chosen = top k of (s + bias);  weights = routed_scale * s / sum of the chosen s

Quantile Balancing sets each expert's bias, after every step, to the value that would have given it exactly
its share of that step's tokens. megatron-core keeps the histogram and makes the update.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from k3mega.model import recompute

_route = partial(topk_routing_with_score_function, score_function="sigmoid")


class Router(TopKRouter):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Tokens that this rank has sent to each expert in the current step.
        self.load = torch.zeros(self.num_experts, dtype=torch.int64)

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """logits: [T, 1, experts]. Returns the weights and the choices, both [T, experts]."""
        logits = logits.view(-1, self.num_experts)
        routes = recompute.decide_once(lambda: self._choose(logits.detach()))
        scale = self.config.moe_router_topk_scaling_factor
        weights, chosen = _route(logits, self.topk, scaling_factor=scale, precomputed_indices=routes)
        if recompute.is_counted(self):
            counts = chosen.sum(0)
            self.load += counts
            if self.enable_expert_bias and torch.is_grad_enabled():
                self.local_tokens_per_expert += counts  # for the `sign_bias` rule
        return weights, chosen

    def _choose(self, logits: Tensor) -> Tensor:
        """Each token's experts, [T, top_k]. In training, Quantile Balancing's histogram counts the token too."""
        learning = self.training and torch.is_grad_enabled()
        histogram = {"qb_histogram": self.qb_histogram, "qb_bin_bounds": self.qb_bin_bounds} if learning else {}
        return _route(logits, self.topk, expert_bias=self.expert_bias, dense_output=True, **histogram)[1]

    def gating(self, x: Tensor) -> Tensor:
        logits = super().gating(x)
        if self.config.k3.moe.balancing != "forced":
            return logits
        # Random logits with the real ones' gradient. The seed is fixed, so a replay weighs them alike.
        generator = torch.Generator(x.device).manual_seed(dist.get_rank())
        noise = torch.randn(logits.shape, generator=generator, device=x.device)
        return noise + (logits - logits.detach())

    def bias_was_loaded(self) -> None:
        """The histogram's range follows from the bias."""
        if self.qb_bin_bounds is not None:
            self.qb_bin_bounds.copy_(torch.stack([self.expert_bias.min() - 1, self.expert_bias.max() + 1]))
