"""Stable LatentMoE: many routed experts in a narrow latent space, beside shared experts at full width.

    u = sum over chosen experts of weight * FFN(Wdown x)
    y = Wup RMSNorm(u) + FFN_shared(x)

The router reads the full-width x, but only the latent crosses the all-to-all.
"""

from types import SimpleNamespace
from typing import Any

from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from k3mega.model.balance_loss import WithLoss, balance_loss
from k3mega.model.builder import Builder
from k3mega.model.cached.decode_batch import DecodeBatch
from k3mega.model.ffn import FeedForward
from k3mega.model.router import Router
from k3mega.model.saved import recompute, saved_tensors
from k3mega.model.split_linear import gather, scatter_sum
from k3mega.parallel.deepep import DeepEpDispatcher
from k3mega.parallel.dispatcher import Dispatcher
from k3mega.parallel.overlap import switch_pass_in_backward
from k3mega.parallel.packing import Packing
from k3mega.parallel.token_dispatch import DispatchKernels, UnpermutedRows
from k3mega_kernels.fp8_gemm.layout import Gather
from k3mega_kernels.routing.reference import Routes


def _dispatcher(make: Builder, own: range, experts: nn.Module) -> Dispatcher | DeepEpDispatcher:
    """Makes the token dispatcher of a layer whose experts `own` are on this rank."""
    config, groups, ops, layout = make.config, make.groups, make.ops, make.config.k3_layout
    fp8_rows = ops.fp8_rows if "dispatch" in config.k3_quantised else None
    arrives_in_fp8 = fp8_rows is not None and groups.ep.size() > 1 and layout.dispatcher == "alltoall"
    # Recomputed experts save their input. Unpermuted, it is saved as it arrives, so it must arrive in FP8.
    gathers_rows = getattr(experts, "gathers_rows", False) and (arrives_in_fp8 or not layout.recomputes("experts"))
    kernels = DispatchKernels(ops.permutation, ops.sum_rows, fp8_rows, gathers_rows, config.k3_experimental)
    row_multiple = ops.expert_row_multiple
    if layout.dispatcher == "alltoall":
        return Dispatcher(groups, config.k3.moe.experts, layout.dispatch_chunks, row_multiple, kernels)
    alone = SimpleNamespace(ep=groups.expt_tp, ep_across=groups.expt_tp, ep_within=groups.expt_tp)
    return DeepEpDispatcher(config, groups, own, Dispatcher(alone, len(own), 0, row_multiple, kernels))


class LatentMoE(MegatronModule):
    """One MoE layer: the router, this rank's routed experts, and the shared experts."""

    def __init__(self, make: Builder) -> None:
        super().__init__(make.config)
        moe = make.config.k3.moe
        group = make.groups.ep
        own = range(moe.experts * group.rank() // group.size(), moe.experts * (group.rank() + 1) // group.size())
        self.router = Router(
            make.ops.choose_experts, make.ops.weigh_experts, config=make.config, pg_collection=make.groups
        )
        self.router.frozen_expert_bias = make.config.k3_lora_qat.freezes_router(make.layer)  # megatron-core reads it
        self.moe_layers_before = sum(map(make.config.k3.is_moe, range(make.layer)))
        self.experts = make.ops.experts(make.within("experts"), own)
        self.own_experts = own
        self.ep_group = group
        self.expert_rows = make.ops.expert_rows
        self.route_kernel = make.ops.route
        self.dispatcher = _dispatcher(make, own, self.experts)
        make.declare(self.router.weight, "gate.weight")
        make.declare(self.router.expert_bias, "gate.e_score_correction_bias")

        self.down: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()
        self.up: nn.Module = nn.Identity()
        if moe.latent_size:
            self.down = make.linear("routed_expert_down_proj")
            if moe.latent_norm:
                self.norm = make.norm("routed_expert_norm")
            self.up = make.linear("routed_expert_up_proj")
        self.shared = FeedForward(make.within("shared_experts")) if moe.shared_experts else None
        self.balance_scale = 1.0  # keeps the balance loss a mean over tokens, whatever their loss weights

    def forward(self, x: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Maps [T, hidden] to [T, hidden]."""
        shared = self.shared
        if isinstance(packing, DecodeBatch) and packing.is_small:
            weights, chosen = self._route_small_batch(x)
            packing.routes.append(chosen)
            latent = self._decode_small_batch(self.down(x), weights, chosen)
            shared_out = shared and shared(x, packing)
        else:
            if isinstance(packing, DecodeBatch):
                weights, routes = self.router(x)
                packing.routes.append(routes.experts)
            else:
                weights, routes = self._route(x, packing)
            latent, shared_out = self.dispatcher(
                self._routed,
                self.down(x),
                weights,
                routes,
                before=lambda: shared and shared.widen(x),
                after=lambda inner: shared and shared.down(inner),
            )
        # The norm needs the whole weighted sum, so it can only come after the combine.
        out = self.up(self.norm(latent))
        return out if shared_out is None else out + shared_out

    def _route_small_batch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's weights and experts, both [T, top_k]. The dispatcher's counts are not needed."""
        router = self.router
        if self.route_kernel:
            scale = self.config.moe_router_topk_scaling_factor
            return self.route_kernel(router.gating(x), router.expert_bias, router.topk, scale)
        weights, routes = router(x)
        return weights, routes.experts

    def _decode_small_batch(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Returns each token's weighted sum over its experts, without the token dispatcher.

        Every rank gathers all tokens, so that no size depends on the routes and the host need not wait for them.
        """
        if self.ep_group.size() == 1:
            return self._own_experts_sums(tokens, weights, chosen)
        tokens, weights, chosen = (gather(x, self.ep_group)[0] for x in (tokens, weights, chosen))
        return scatter_sum(self._own_experts_sums(tokens, weights, chosen), self.ep_group)[0]

    def _own_experts_sums(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Returns each token's weighted sum over those of its experts that are on this rank."""
        assert self.expert_rows
        rows = self.expert_rows(chosen, weights, self.own_experts, self.ep_group.size() == 1)
        experts: Any = self.experts  # every kind that comes with `expert_rows` has `decode`
        return rows.sum(experts.decode(tokens, rows))

    def _route(self, x: Tensor, packing: Packing) -> tuple[Tensor, Routes]:
        """Chooses each token's experts, and returns their weights with the routes."""
        if self.config.k3_layout.pair_passes:
            switch_pass_in_backward(x)  # where forward waits for the counts of tokens
        real = packing.real_tokens(self.router.tp_group)
        weights, routes = self.router(x, real, packing.replayed_routes(self.moe_layers_before, self.router.tp_group))
        if (moe := self.config.k3.moe).balancing == "aux_loss" and self.training and not self.router.frozen_expert_bias:
            scores = self.router.gating(x).sigmoid()
            group = self.router.tp_cp_group
            loss = balance_loss(scores, routes.experts, moe, packing, group, real)
            weights = WithLoss.apply(weights, self.balance_scale * loss)
        return weights, routes

    def _routed(self, rows: Tensor | UnpermutedRows, counts: Tensor, weights: Tensor) -> Tensor:
        """Runs this rank's experts on the rows that the dispatcher brings."""
        with saved_tensors.kind("experts"):
            if not self.config.k3_layout.recomputes("experts"):
                return self.experts(rows, counts, weights)
            if isinstance(rows, Tensor):
                return recompute.run(self.experts, saved_tensors.quantisable(rows), counts, weights, recompute=True)
            # Only a tensor argument follows the policy for saved tensors, so the source must not be in the closure.
            placeholder, (source, order, width, dtype), gather_gradient = rows

            def experts(source: Tensor, weights: Tensor) -> Tensor:
                rows = UnpermutedRows(placeholder, Gather(source, order, width, dtype), gather_gradient)
                return self.experts(rows, counts, weights)

            return recompute.run(experts, source, weights, recompute=True)
