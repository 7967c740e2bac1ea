"""Gated multi-head latent attention, with no positional encoding: the KDA layers around it supply order.

    q = Wqb RMSNorm(Wqa x)
    [c | shared] = Wkva x            the latent, and key channels that all heads share
    [own | v] = Wkvb RMSNorm(c)      for each head
    y = Wo (softmax(q [own | shared]^T / sqrt(query_dim)) v * sigmoid(Wg x))

Shapes: T tokens, H heads on this rank.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather_sequence
from megatron.core.transformer import MegatronModule
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.model.builder import Builder
from k3mega.model.cached.decode_batch import DecodeBatch
from k3mega.model.mixers.mla.description import heads_in_a_group
from k3mega.model.mixers.mla.rope import rotate
from k3mega.model.saved import recompute, saved_tensors
from k3mega.parallel.packing import Packing
from k3mega_kernels.attention.spans import Spans

_FEW_KEYS = 1 << 18
"""The number of keys, summed over heads, that may always be expanded together. They take 170 MB for K3."""


def _split(x: Tensor, heads: int) -> Sequence[Tensor]:
    """Splits into groups of heads, unless there is only one: a split into one piece would still copy its gradient."""
    return x.split(heads, dim=1) if heads < x.shape[1] else [x]


class GatedLatentAttention(MegatronModule):
    """One MLA layer, which attends within a packed micro-batch in training, and to the cache in decoding."""

    def __init__(self, make: Builder) -> None:
        super().__init__(make.config)
        self.mla = mla = make.config.k3.mla
        self.heads = mla.heads // make.groups.tp.size()
        self.tp_group = make.groups.tp
        self.layer = make.layer
        self.attention = make.ops.attention
        self.pads_values = make.ops.pads_values
        self.max_logits = make.ops.max_logits
        self.paged = make.ops.paged_attention

        if mla.q_rank:
            self.query_down = make.linear("q_a_proj")
            self.query_norm = make.norm("q_a_layernorm", mla.norm_eps)
        self.query_up = make.linear("q_b_proj" if mla.q_rank else "q_proj")
        self.latent_down = make.linear("kv_a_proj_with_mqa")
        self.latent_norm = make.norm("kv_a_layernorm", mla.norm_eps)
        # A bare weight, since long sequences apply it a few heads at a time.
        self.latent_up = make.parameter("kv_b_proj.weight")  # [H (key_dim + value_dim), kv_rank]
        self.adapt_latent_up = make.weight_adapter("kv_b_proj.weight")
        if mla.output_gate:
            self.gate = make.linear("g_proj")
        self.project_out = make.linear("o_proj")

        # For QK-clip and diagnostics: with a floor set, a step records each head's largest logit above it.
        self.logit_floor: float | None = None
        self.largest_logits = torch.full((self.heads,), -torch.inf)

    def forward(self, x: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Mixes the tokens: [T / tp, hidden] -> [T / tp, hidden]. In decoding, `packing` is a `DecodeBatch`."""
        mla = self.mla
        queries = self.query_up(self.query_norm(self.query_down(x)) if mla.q_rank else x)
        queries = self._with_positions(queries.unflatten(-1, (self.heads, mla.query_dim)), packing)
        if isinstance(packing, DecodeBatch):
            out = self._attend_to_cache(queries, self._compress(x, packing), packing)
        else:
            out = self._attend_within_batch(
                packing.query_balancing.send_queries(queries), self._compress(x, packing), packing
            )
        return self.project_out(out * self.gate(x).sigmoid() if mla.output_gate else out)

    def _compress(self, x: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Returns the latent and the shared key, [T, kv_rank + shared_key_dim].

        Only this narrow form of the keys and values is cached or sent.
        """
        latent, shared_key = self.latent_down(x).split([self.mla.kv_rank, self.mla.shared_key_dim], dim=-1)
        compressed = torch.cat([self.latent_norm(latent), shared_key], dim=-1)
        return self._with_positions(gather_sequence(compressed, group=self.tp_group), packing)

    def _gather_row(self, compressed: Tensor, cp_group: ProcessGroup) -> Tensor:
        """Gathers the context-parallel ranks' latents: [T, width] -> [cp T, width].

        All tensor-parallel ranks need the same result. On the experimental path each fetches only its own share of it
        from the other nodes, and they then exchange the shares within their node.
        """
        tp, cp = self.tp_group.size(), cp_group.size()
        if not self.config.k3_experimental or tp == 1 or cp == 1:
            return gather_sequence(compressed, group=cp_group)
        share = gather_sequence(compressed.chunk(tp)[self.tp_group.rank()], group=cp_group)
        shares = gather_sequence(share, group=self.tp_group).unflatten(0, (tp, cp, -1))
        return shares.transpose(0, 1).flatten(0, 2)

    def _latent_up_weight(self) -> Tensor:
        """Returns the weight that expands the latent, with LoRA's change if the run adapts it."""
        return self.adapt_latent_up(self.latent_up) if self.adapt_latent_up else self.latent_up

    def _attend_within_batch(self, queries: Tensor, compressed: Tensor, packing: Packing) -> Tensor:
        """Attends to the micro-batch's own keys, which all context-parallel ranks hold between them."""
        mla = self.mla
        query_split = packing.query_balancing  # which context-parallel rank attends for which queries
        layout = self.config.k3_layout
        repeats = layout.repeats_attention
        # A rank has more keys than tokens. To bound memory it expands a few heads at a time, and again in backward.
        if packing.forks:
            # Each segment needs a copy of its ancestors' keys. `_expand` makes the copies, so that none is saved.
            keys = compressed
            copied = query_split.keys
            heads_at_once = max(1, max(_FEW_KEYS, self.heads * len(queries)) // sum(query_split.spans.key_lengths))
            repeats |= layout.recompute == "full" and heads_at_once < self.heads
            remakes_keys = not repeats and layout.recompute != "full"
        else:
            keys = query_split.select_keys(self._gather_row(compressed, packing.cp_group))
            copied = None
            heads_at_once = heads_in_a_group(self.heads, packing.cp_group.size(), self.config.k3_experimental)
            remakes_keys = layout.recomputes("keys")
        attend = partial(self._attend, query_split.spans, copied, remakes_keys)
        inputs = *keys.split([mla.kv_rank, mla.shared_key_dim], dim=-1), self._latent_up_weight()
        groups = zip(range(0, self.heads, heads_at_once), _split(queries, heads_at_once), strict=True)
        with saved_tensors.allowing_remakes() if remakes_keys else nullcontext():
            outputs = [
                recompute.run(attend, slice(first, first + heads_at_once), group, *inputs, recompute=repeats)
                for first, group in groups
            ]
        return query_split.return_outputs((torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).flatten(1))

    def _attend_to_cache(self, queries: Tensor, compressed: Tensor, batch: DecodeBatch) -> Tensor:
        """Attends to the cached latents without expanding them.

        q (Wk c) is (Wk^T q) c, and a mix of Wv c is Wv of the mix of c.
        """
        mla = self.mla
        latents = batch.store.latents[self.layer]
        latents.index_copy_(0, batch.latent_rows, compressed)
        by_head = self._latent_up_weight().unflatten(0, (self.heads, -1))
        to_keys, to_values = by_head.split([mla.key_dim, mla.value_dim], dim=1)
        own, shared = queries.split([mla.key_dim, mla.shared_key_dim], dim=-1)
        queries = torch.cat([torch.bmm(own.transpose(0, 1), to_keys).transpose(0, 1), shared], dim=-1)
        parts = [
            group.packed(self.paged(group.spread(queries), latents, group.pages, mla.kv_rank, mla.query_dim**-0.5))
            for group in batch.groups
        ]
        mixed = batch.joined(parts, self.heads * mla.kv_rank, queries.dtype).unflatten(1, (self.heads, -1))
        return torch.bmm(mixed.transpose(0, 1), to_values.mT).transpose(0, 1).flatten(1)

    def _with_positions(self, x: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        mla = self.mla
        return rotate(x, packing.positions, mla.shared_key_dim, mla.rope_base) if mla.rope_base else x

    def _expand(
        self, heads: slice, copied: Tensor | None, is_remade: bool, latent: Tensor, shared_key: Tensor, up: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of these heads, laid out so that the attention kernel need not copy them.

        `copied` lists the token of each key, if a token may have several.
        """
        mla = self.mla
        if copied is not None:  # in fp32, in which the copies' gradients are then summed
            latent, shared_key = (x.float().index_select(0, copied).to(x.dtype) for x in (latent, shared_key))
        weight = up.unflatten(0, (self.heads, -1))
        if heads.stop - heads.start < self.heads:  # a slice of all of them would still copy its gradient
            weight = weight[heads]
        expanded = F.linear(latent, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
        own_key, values = expanded.split([mla.key_dim, mla.value_dim], dim=-1)
        keys = torch.cat([own_key, shared_key[:, None].expand(-1, len(weight), -1)], dim=-1)
        if self.pads_values and is_remade:
            values = F.pad(values, (0, max(0, mla.query_dim - mla.value_dim)))
        return keys, values.contiguous()

    def _attend(
        self,
        spans: Spans,
        copied: Tensor | None,
        remakes_keys: bool,
        heads: slice,
        queries: Tensor,
        latent: Tensor,
        shared_key: Tensor,
        up: Tensor,
    ) -> Tensor:
        """Attends with one group of heads. If it `remakes_keys`, backward expands them again.

        queries: [Tq, h, query_dim]. latent: [Tk, kv_rank]. shared_key: [Tk, shared_key_dim]. `up` expands the latent.
        """
        mla = self.mla
        expand = partial(self._expand, heads, copied, remakes_keys)
        inputs = latent, shared_key, up
        keys, values = saved_tensors.remade(expand, *inputs) if remakes_keys else expand(*inputs)
        if not len(queries):
            # This rank received no queries, but its backward must still reach the collectives.
            return values[..., : mla.value_dim] + (queries * keys).sum(-1, keepdim=True)

        scale = mla.query_dim**-0.5
        if self.logit_floor is not None and recompute.counts_in_statistics(self):
            found = self.max_logits(queries, keys, spans, scale, self.logit_floor)
            self.largest_logits[heads].clamp_(min=found)
        out = self.attention(queries, keys, values, spans, scale)
        return out if out.shape[-1] == mla.value_dim else out[..., : mla.value_dim]
