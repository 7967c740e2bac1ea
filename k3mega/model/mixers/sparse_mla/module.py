"""Sparse MLA: all the heads of a query attend only to the `top_k` keys of its document that the indexer scores highest.

    chosen = the top_k of score(t, s) over s <= t; of equal scores, the later key
    y      = gated MLA over the chosen keys
    loss   = KL(the heads' mean attention || softmax(score)), over the chosen keys

That loss trains only the indexer, and the language loss trains all the rest. In the indexer's warm-up, attention and
the loss are over all keys.

Attention runs in the absorbed form, in which every head's key and value is the latent itself. So that a chosen latent
is read once for all heads, tensor-parallel ranks trade their H / tp heads of all tokens for all heads of their own
tokens. Each query's keys are thus chosen and used on one rank, and ranks cannot disagree about them.

Shapes: T tokens on this context-parallel rank, t = T / tp of them its own, S in the whole row, K chosen keys.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather_sequence
from torch import Tensor

from k3mega.model.auxiliary_loss import AuxiliaryLoss
from k3mega.model.builder import Builder
from k3mega.model.cached.decode_batch import DecodeBatch
from k3mega.model.mixers.mla.module import GatedLatentAttention
from k3mega.model.mixers.sparse_mla.cached import choose_cached
from k3mega.model.mixers.sparse_mla.description import INDEXER_LOSS
from k3mega.model.mixers.sparse_mla.indexer import Index, Indexer
from k3mega.model.mixers.sparse_mla.scan_plan import ScanPlan, plan_scan
from k3mega.model.saved import recompute, saved_tensors
from k3mega.parallel.packing import Packing
from k3mega_kernels.paged.reference import Pages
from k3mega_kernels.recording import reads_values
from k3mega_kernels.sparse_attention.attention import Attended, attention
from k3mega_kernels.sparse_attention.indexer_loss import dense_losses, sparse_losses
from k3mega_kernels.sparse_attention.selection import choose


class SparseLatentAttention(GatedLatentAttention):
    """One MLA layer with an indexer. It has all the weights of a dense one, and QK-clip treats it as one."""

    def __init__(self, make: Builder) -> None:
        super().__init__(make)
        self.top_k = self.mla.sparse.top_k or 0
        self.scale = self.mla.query_dim**-0.5
        self.kernels = make.ops.sparse_attention
        self.tp_cp_group = make.groups.tp_cp
        self.is_warming_up = make.config.k3_lora_qat.indexer_warm_up
        self.indexer = Indexer(make.within("indexer"))
        self.indexer_loss = AuxiliaryLoss(INDEXER_LOSS, self.mla.sparse.loss_weight, self.tp_group)

    def forward(self, x: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Mixes the tokens: [t, hidden] -> [t, hidden]. In decoding, `packing` is a `DecodeBatch`."""
        mla = self.mla
        query_latent = self.query_norm(self.query_down(x)) if mla.q_rank else x
        queries = self._with_positions(self.query_up(query_latent).unflatten(-1, (self.heads, mla.query_dim)), packing)
        compressed = self._compress(x, packing)
        index = self.indexer(x, query_latent)
        if isinstance(packing, DecodeBatch):
            out = self._attend_to_chosen_in_cache(queries, compressed, index, packing)
        elif self.is_warming_up:
            out = self._attend_to_all(queries.detach(), compressed.detach(), index, packing)
        else:
            out = self._attend_to_chosen(queries, compressed, index, packing)
        return self.project_out(out * self.gate(x).sigmoid() if mla.output_gate else out)

    @property
    def _trains_indexer(self) -> bool:
        return self.indexer.is_trained and self.training and torch.is_grad_enabled()

    def _scan_plan(self, packing: Packing) -> ScanPlan:
        return plan_scan(packing, self.tp_group if packing.forks else self.tp_cp_group)

    def _attend_to_chosen(self, queries: Tensor, compressed: Tensor, index: Index, packing: Packing) -> Tensor:
        """Attends sparsely within the micro-batch. queries: [T, H / tp, query_dim]. Returns [T, H / tp x value_dim]."""
        plan = self._scan_plan(packing)
        index = index._replace(keys=gather_sequence(index.keys, group=plan.balancing.group))
        chosen = recompute.decide_once(partial(self._choose, index, plan))
        out, target, largest = recompute.run(
            self._attend_with_all_heads,
            self._to_own_tokens(queries),
            gather_sequence(compressed, group=packing.cp_group),
            gather_sequence(self._latent_up_weight(), group=self.tp_group),
            chosen,
            recompute=self.config.k3_layout.recompute == "selective",
        )
        if largest is not None:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.tp_group)
            self.largest_logits.clamp_(min=largest.view(-1, self.heads)[self.tp_group.rank()])
        out = self._to_own_heads(out)
        if target is None:
            return out
        return self.indexer_loss(out, sparse_losses(self.kernels, *index, chosen, target), packing)

    @torch.no_grad()
    def _choose(self, index: Index, plan: ScanPlan) -> Tensor:
        """Returns the rows of each own token's chosen keys among the S: int32 [t, K], with -1 in empty slots."""
        split = plan.balancing
        queries, weights = split.send_queries(index.queries), split.send_queries(index.weights)
        # A GPU's kernels are compiled for their shapes, so there the slots do not depend on the documents.
        most_keys = len(index.keys) if plan.key_rows is None else self.top_k  # shared micro-batches differ in length
        slots = min(self.top_k, plan.longest_document if queries.is_cpu else most_keys)
        positions = choose(self.kernels, queries, weights, split.select_keys(index.keys), split.spans, slots)
        return plan.rows_of(split.return_outputs(positions))

    def _attend_with_all_heads(self, queries: Tensor, latents: Tensor, up: Tensor, chosen: Tensor) -> Attended:
        """Attends for this rank's own tokens. queries: [t, H, query_dim]. The output is [t, H, value_dim]."""
        if self.config.k3_layout.recomputes("keys"):
            (queries,) = saved_tensors.remade(lambda *inputs: (self._absorb(*inputs),), queries, up)
        else:
            queries = self._absorb(queries, up)
        wanted = self._trains_indexer, self.logit_floor is not None and recompute.counts_in_statistics(self)
        attended = attention(self.kernels, queries, latents, chosen, self.mla.kv_rank, self.scale, *wanted)
        return attended._replace(out=self._to_values(attended.out, up))

    def _attend_to_all(self, queries: Tensor, compressed: Tensor, index: Index, packing: Packing) -> Tensor:
        """Attends as dense MLA does, and teaches the indexer that attention. Nothing else is trained meanwhile."""
        with torch.no_grad():
            out = self._attend_within_batch(packing.query_balancing.send_queries(queries), compressed, packing)
        if not self._trains_indexer:
            return out
        split = self._scan_plan(packing).balancing
        up = gather_sequence(self._latent_up_weight().detach(), group=self.tp_group)
        losses = dense_losses(
            split.send_queries(index.queries),
            split.send_queries(index.weights),
            split.select_keys(gather_sequence(index.keys, group=split.group)),
            self._absorb(split.send_queries(self._to_own_tokens(queries)), up),
            split.select_keys(gather_sequence(compressed, group=packing.cp_group)),
            split.spans,
            self.scale,
        )
        return self.indexer_loss(out, split.return_outputs(losses), packing)

    def _attend_to_chosen_in_cache(
        self, queries: Tensor, compressed: Tensor, index: Index, batch: DecodeBatch
    ) -> Tensor:
        """Attends sparsely to the cache, where a token's row holds its latent and then its index key.

        A decode batch may have a single token, so here each tensor-parallel rank keeps its own heads.
        """
        index = Index(*(gather_sequence(each, group=self.tp_group) for each in index))
        cache = batch.store.latents[self.layer]
        cache.index_copy_(0, batch.latent_rows, torch.cat([compressed, index.keys], dim=1))
        latents, index_keys = cache.split([compressed.shape[1], index.keys.shape[1]], dim=1)
        up = self._latent_up_weight()
        queries = self._absorb(queries, up)
        parts = []
        for group in batch.groups:
            own = Index(group.spread(index.queries), group.spread(index.weights), index_keys)
            parts.append(self._choose_and_attend(queries[group.rows], latents, own, group.pages, group.packed))
        mixed = batch.joined(parts, self.heads * self.mla.kv_rank, queries.dtype).unflatten(1, (self.heads, -1))
        return self._to_values(mixed, up).flatten(1)

    @reads_values
    def _choose_and_attend(
        self, queries: Tensor, latents: Tensor, index: Index, pages: Pages, packed: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns a group's mixes of latents, [rows, H / tp, kv_rank]. `index` has the whole cache's keys."""
        chosen = choose_cached(self.kernels, *index, pages, self.top_k, self.tp_group)
        return attention(self.kernels, queries, latents, packed(chosen), self.mla.kv_rank, self.scale).out

    def _by_head(self, up: Tensor) -> tuple[Tensor, ...]:
        """Splits the weight that expands the latent into [heads, key_dim, kv_rank] and [heads, value_dim, kv_rank]."""
        sizes = [self.mla.key_dim, self.mla.value_dim]
        return up.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)

    def _absorb(self, queries: Tensor, up: Tensor) -> Tensor:
        """Returns the queries that meet latents in place of keys, [tokens, heads, W]: q (Wk c) is (Wk^T q) c."""
        own, shared = queries.split([self.mla.key_dim, self.mla.shared_key_dim], dim=-1)
        return torch.cat([torch.bmm(own.transpose(0, 1), self._by_head(up)[0]).transpose(0, 1), shared], dim=-1)

    def _to_values(self, mixed: Tensor, up: Tensor) -> Tensor:
        """Turns each head's mix of latents into its mix of values: a mix of Wv c is Wv of the mix of c."""
        return torch.bmm(mixed.transpose(0, 1), self._by_head(up)[1].mT).transpose(0, 1)

    def _to_own_tokens(self, x: Tensor) -> Tensor:
        """Trades heads for tokens between the tensor-parallel ranks: [T, H / tp, C] -> [t, H, C]."""
        if (ranks := self.tp_group.size()) == 1:
            return x
        return all_to_all(self.tp_group, x).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)

    def _to_own_heads(self, x: Tensor) -> Tensor:
        """Undoes `_to_own_tokens`, and joins the heads: [t, H, C] -> [T, H / tp x C]."""
        if (ranks := self.tp_group.size()) == 1:
            return x.flatten(1)
        return all_to_all(self.tp_group, x.unflatten(1, (ranks, -1)).transpose(0, 1).reshape(ranks * len(x), -1))
