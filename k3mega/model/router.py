"""megatron-core's router, set up as K3's.

    s = sigmoid(Wr x);  chosen = top k of (s + bias);  weights = routed_scale * s / sum of the chosen s

Quantile Balancing sets each expert's bias, after every step, to the value that would have given it exactly
its share of that step's tokens. megatron-core keeps the histogram and makes the update.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from k3mega.model import recompute


class Router(TopKRouter):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Tokens that this rank has sent to each expert in the current step.
        self.load = torch.zeros(self.num_experts, dtype=torch.int64)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """x: [T, 1, hidden]. Returns the weights and the choices, both [T, experts]."""
        counted = recompute.is_counted(self)
        # megatron-core would count a recomputed pass a second time.
        self.frozen_expert_bias = not counted
        weights, chosen = super().forward(x, *args, **kwargs)
        self.frozen_expert_bias = False
        if counted:
            self.load += chosen.sum(0)
        return weights, chosen

    def gating(self, x: Tensor) -> Tensor:
        logits = super().gating(x)
        if self.config.k3.moe.balancing != "forced":
            return logits
        # Random logits with the real ones' gradient. The seed is fixed, so a recomputation routes alike.
        generator = torch.Generator(x.device).manual_seed(dist.get_rank())
        noise = torch.randn(logits.shape, generator=generator, device=x.device)
        return noise + (logits - logits.detach())

    def _apply_expert_bias(self, *args: Any, **kwargs: Any) -> None:
        """Counts tokens for the `sign_bias` rule."""
        if self.enable_expert_bias and not self.frozen_expert_bias:
            super()._apply_expert_bias(*args, **kwargs)

    def bias_was_loaded(self) -> None:
        """The histogram's range follows from the bias."""
        if self.qb_bin_bounds is not None:
            self.qb_bin_bounds.copy_(torch.stack([self.expert_bias.min() - 1, self.expert_bias.max() + 1]))
