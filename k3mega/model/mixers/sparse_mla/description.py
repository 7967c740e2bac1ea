"""Describes sparse MLA to the rest of k3mega, by what it adds to dense MLA. It imports no torch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from k3mega.config.model import ModelConfig
from k3mega.config.rates import FLASH_ATTENTION_EFFICIENCY
from k3mega.model.mixers.mla.description import Mla
from k3mega.model.mixers.sparse_mla.costs import SparseCosts, WarmUpCosts, chosen_pairs, scanned_pairs
from k3mega.model_description.costs import Calls, Footprint, Message, Moved, Work, gather_and_scatter, operations
from k3mega.model_description.mixer import CacheNeeds
from k3mega.model_description.weight import Weight, gain, matrix
from k3mega.model_description.workload import Workload

if TYPE_CHECKING:
    from torch import nn

    from k3mega.model.builder import Builder
    from k3mega.model.kernel_case import Case, CaseShapes

INDEXER_LOSS = "indexer_loss"
"""The metric under which the indexers' KL divergence is logged."""


class SparseMla(Mla):
    """MLA with an indexer that chooses each query's keys, with the settings in `model.mla.sparse`."""

    auxiliary_losses = (INDEXER_LOSS,)

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        yield from super().weights(model)
        hidden, sparse = model.hidden_size, model.mla.sparse
        indexer = (
            gain("k_norm", sparse.head_dim),
            Weight("k_norm.bias", (sparse.head_dim,), init="zeros"),
            matrix("wq_b", sparse.heads * sparse.head_dim, model.mla.q_rank or hidden, heads=(sparse.head_dim,)),
            matrix("wk", sparse.head_dim, hidden),
            matrix("weights_proj", sparse.heads, hidden),
        )
        yield from (replace(weight, name=f"indexer.{weight.name}") for weight in indexer)

    def module(self, make: "Builder") -> "nn.Module":
        from k3mega.model.mixers.sparse_mla.module import SparseLatentAttention

        return SparseLatentAttention(make)

    def multiply_adds(self, model: ModelConfig, tokens: float, attended_pairs: float) -> float:
        """Counts attention to the chosen keys, in its absorbed form."""
        mla = model.mla
        document = _mean_document(tokens, attended_pairs)
        pairs = tokens * chosen_pairs(document, mla.sparse.top_k or 0) / document
        return pairs * mla.heads * (2 * mla.kv_rank + mla.shared_key_dim)

    def forward_only_multiply_adds(self, model: ModelConfig, tokens: float, attended_pairs: float) -> float:
        """Counts the indexer's scan."""
        document = _mean_document(tokens, attended_pairs)
        pairs = tokens * scanned_pairs(document, model.mla.sparse.top_k or 0) / document
        return self.indexer_multiply_adds(model, pairs)

    def indexer_multiply_adds(self, model: ModelConfig, attended_pairs: float) -> float:
        return attended_pairs * model.mla.sparse.heads * model.mla.sparse.head_dim

    def fused_weights(self, model: ModelConfig, fp8: bool) -> list[tuple[str, ...]]:
        """Fuses nothing. The indexer is the last submodule."""
        return sorted(super().fused_weights(model, fp8), key=lambda names: names[0].startswith("indexer."))

    def mixing_time(self, model: ModelConfig, seq_len: int) -> float:
        counts = model, 1, (seq_len + 1) / 2
        return (
            3.5 * self.multiply_adds(*counts) + self.forward_only_multiply_adds(*counts)
        ) / FLASH_ATTENTION_EFFICIENCY

    def cache(self, model: ModelConfig, tp: int) -> CacheNeeds:
        """Keeps each token's latent and its index key, in one row."""
        return CacheNeeds(token_values=super().cache(model, tp).token_values + model.mla.sparse.head_dim)

    def key_projection_rows(self, workload: Workload) -> float:
        """Counts the queries, since in the absorbed form the weight meets those and not the keys."""
        return workload.keys + workload.tokens / 2 if workload.warms_up_indexers else workload.tokens

    def footprint(self, workload: Workload) -> Footprint:
        before, after = self.bytes_around_attention(workload, has_other_readers=workload.trains_indexers)
        own = _costs(workload).footprint()
        if workload.warms_up_indexers:  # dense attention saves nothing, but for a moment holds what it would
            dense = self.core_footprint(workload).kept
            return Footprint(before + after + own.kept, max(own.working, dense))
        return replace(own, kept=before + after + own.kept)

    def arithmetic(self, workload: Workload) -> Iterator[Work]:
        if workload.warms_up_indexers:
            (dense,) = Mla().arithmetic(workload)
            yield replace(dense, forwards=workload.forwards(), backward=0)
        yield from _costs(workload).arithmetic()

    def memory_traffic(self, workload: Workload) -> Iterator[Moved]:
        if workload.warms_up_indexers:
            yield from (Moved(each.forward, 0, workload.forwards()) for each in super().memory_traffic(workload))
        else:
            yield from self.gate_traffic(workload)
        yield from _costs(workload).memory_traffic()

    def host_calls(self, workload: Workload) -> Calls:
        if workload.warms_up_indexers:
            yield from super().host_calls(workload)
        else:
            yield workload.norm_calls(2 if workload.model.mla.q_rank else 1)
            yield operations(4, 8, workload.forwards())
        yield from _costs(workload).host_calls()

    def tp_messages(self, workload: Workload) -> Iterator[Message]:
        """Gathers the latent and the weight that expands it, and trades heads for tokens and back."""
        mla = workload.model.mla
        tp = workload.layout.tp
        repeats = workload.forwards()
        by_head = workload.own_tokens * mla.heads * workload.value_bytes
        up = _costs(workload).up_bytes / tp
        if workload.warms_up_indexers:
            yield from _forward_only(super().tp_messages(workload), workload)
            yield Message("tp", "gather", up, repeats)
            yield Message("tp", "all_to_all", by_head * mla.query_dim, repeats)
        else:
            yield from super().tp_messages(workload)
            yield from gather_and_scatter("tp", up, tp, repeats)
            yield from (Message("tp", "all_to_all", by_head * x, repeats + 1) for x in (mla.query_dim, mla.value_dim))
        yield from _scan_messages(workload)

    def cp_messages(self, workload: Workload) -> Iterator[Message]:
        """Gathers the whole row's latent. No attention queries move, unless attention is dense."""
        mla = workload.model.mla
        latent = workload.tokens * (mla.kv_rank + mla.shared_key_dim) * workload.value_bytes
        if workload.warms_up_indexers:
            yield from _forward_only(super().cp_messages(workload), workload)
            yield Message("cp", "gather", latent, workload.forwards())
        else:
            yield from gather_and_scatter("cp", latent, workload.layout.cp, workload.forwards())
        if workload.layout.tp == 1:
            yield from _scan_messages(workload)

    def untimed_kernels(self) -> Iterable[str]:
        yield (
            "sparse attention's scan and products in Triton, at the measured speed of PyTorch's flash attention, "
            "plus the time to move all their bytes; its top-k and softmax by their bytes"
        )

    def gpu_notices(self, experimental: bool) -> Iterable[str]:
        if not experimental:
            yield (
                "Sparse attention runs on PyTorch's operations, which write each tile of scores and of chosen keys to "
                "memory. Its Triton kernels have not run on a GPU, and kernels.experimental=true selects them."
            )

    def kernel_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        """Returns the checks of the sparse kernels, and of the dense ones, which the indexer's warm-up runs."""
        from k3mega.model.mixers.sparse_mla.checks import training_cases

        return chain(super().kernel_checks(shapes), training_cases(shapes))

    def decoding_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        from k3mega.model.mixers.sparse_mla.checks import decoding_cases

        return decoding_cases(shapes)


def _mean_document(tokens: float, attended_pairs: float) -> float:
    """Returns the one length of documents in which so many tokens would have so many pairs."""
    return max(1, 2 * attended_pairs / tokens - 1) if tokens else 1


def _costs(workload: Workload) -> SparseCosts:
    return WarmUpCosts(workload) if workload.warms_up_indexers else SparseCosts(workload)


def _forward_only(messages: Iterable[Message], workload: Workload) -> Iterator[Message]:
    """Leaves out what dense attention sends in backward, which it does not have in the indexer's warm-up."""
    return (replace(each, count=workload.forwards()) for each in messages if each.operation != "scatter")


def _scan_messages(workload: Workload) -> Iterator[Message]:
    """Yields what the tensor- and context-parallel ranks send each other to share the indexer's work."""
    costs = _costs(workload)
    repeats = workload.forwards()
    ranks = workload.layout.tp * workload.layout.cp
    yield Message("tp_cp", "gather", costs.index_key_bytes / ranks, repeats)
    yield Message("tp_cp", "scatter", costs.index_key_bytes, workload.trains_indexers)
    if workload.warms_up_indexers:
        mla = workload.model.mla
        queries = workload.own_tokens * mla.heads * mla.query_dim * workload.value_bytes
        yield Message("tp_cp", "all_to_all", queries, repeats)
        yield Message("tp_cp", "all_to_all", costs.index_query_bytes, repeats + 1)
    else:  # a replay chooses nothing anew
        yield Message("tp_cp", "all_to_all", costs.index_query_bytes)
        yield Message("tp_cp", "all_to_all", costs.choice_bytes)
