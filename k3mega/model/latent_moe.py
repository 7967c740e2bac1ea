"""Stable LatentMoE: many routed experts in a narrow latent space, beside shared experts at full width.

    u = sum over chosen experts of weight * FFN(Wdown x)
    y = Wup RMSNorm(u) + FFN_shared(x)

The router reads the full-width x, but only the latent crosses the all-to-all.
"""

from functools import partial
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

from k3mega.model import recompute
from k3mega.model.balance_loss import WithLoss, balance_loss
from k3mega.model.builder import Builder, matrix
from k3mega.model.ffn import FeedForward
from k3mega.model.router import Router
from k3mega.model.shards import Weight
from k3mega.parallel.dispatch import through_experts, through_experts_overlapped
from k3mega.parallel.expert_order import ExpertOrder
from k3mega.parallel.gathering_dispatcher import GatheringDispatcher
from k3mega.parallel.packing import Packing


class LatentMoE(MoELayer):
    """megatron-core's own latent projections need Transformer Engine, so ours come from the back end."""

    def __init__(self, make: Builder) -> None:
        hidden, moe = make.config.hidden_size, make.config.k3.moe

        def experts(count: int, *_: Any, **__: Any) -> nn.Module:
            first = make.groups.ep.rank() * count
            return make.leaves.experts(make.within("experts"), range(first, first + count), moe.latent_size or hidden)

        router = partial(Router, make.leaves.choose_experts)
        super().__init__(make.config, MoESubmodules(experts=experts, router=router), pg_collection=make.groups)
        self.sum_rows = make.leaves.sum_rows
        if make.config.moe_token_dispatcher_type == "alltoall" and not make.config.moe_permute_fusion:
            self.token_dispatcher: Any = GatheringDispatcher(
                self.num_local_experts, self.local_expert_indices, make.config, make.groups
            )
        make.declare(self.router.weight, matrix("gate", moe.experts, hidden))
        make.declare(self.router.expert_bias, Weight("gate.e_score_correction_bias", (moe.experts,), init="zeros"))

        self.down: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        self.up: nn.Module = nn.Identity()
        if moe.latent_size:
            self.down = make.replicated(matrix("routed_expert_down_proj", moe.latent_size, hidden))
            if moe.latent_norm:
                self.norm = make.norm("routed_expert_norm", moe.latent_size)
            self.up = make.replicated(matrix("routed_expert_up_proj", hidden, moe.latent_size))
        self.shared = FeedForward(make.within("shared_experts"), moe.shared_width) if moe.shared_experts else None

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """[T, hidden] -> [T, hidden]."""
        weights, routes = self.router(x)
        if (moe := self.config.k3.moe).balancing == "aux_loss" and self.training:
            scores = self.router.gating(x).sigmoid()
            weights = WithLoss.apply(
                weights, balance_loss(scores, routes.experts, moe, packing, self.router.tp_cp_group)
            )
        experts = partial(recompute.run, self.experts, recompute=self.config.k3_recompute == "selective")
        shared = self.shared
        if self.token_dispatcher.ep_size == 1:
            order = ExpertOrder(routes.experts, self.sum_rows)
            latent = order.token_sums(experts(order.rows(self.down(x)), routes.counts, order.row_weights(weights)))
            out = self.up(self.norm(latent))
            return out + shared(x, packing) if shared else out
        dense = weights.new_zeros(len(x), moe.experts)
        routed = self.down(x), dense.scatter(1, routes.experts, weights), dense.bool().scatter(1, routes.experts, True)
        if chunks := self.config.k3_dispatch_chunks:
            latent, shared_out = through_experts_overlapped(
                self.token_dispatcher,
                experts,
                routed,
                chunks,
                before=lambda: shared and shared.widen(x),
                after=lambda inner: shared and shared.down(inner),
            )
        else:
            latent, shared_out = through_experts(self.token_dispatcher, experts, *routed), shared and shared(x, packing)
        # The norm needs the whole weighted sum, so it can only come after the combine.
        out = self.up(self.norm(latent))
        return out if shared_out is None else out + shared_out
