"""What the indexer and attention to the chosen keys cost on one rank, for one micro-batch.

The counts follow `module` and `k3mega_kernels.sparse_attention` line by line. No GPU has timed either set of kernels.
The Triton ones are credited with the speed of the slowest attention kernel that has been timed, PyTorch's flash kernel,
and on top of that pay for all their bytes. A chosen row is charged each time that it is read, with no help from caches.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from k3mega.model_description.costs import FP32, SUM, Calls, Footprint, Moved, Work, operations
from k3mega.model_description.workload import Workload
from k3mega_kernels.sparse_attention import (
    DENSE_LOSS_KEYS,
    KEY_GROUP,
    LEAST_SCANNED_QUERIES,
    items_in_a_tile,
    radix_select_passes,
    ranks_by_groups,
)

_INDEX = 8
_UNIQUE_KEY_BYTES = 54
"""The bytes moved to turn one score into an integer that never ties."""
_POSITIONS = 64
"""How many evenly spaced queries of a document stand for all of them."""


def chosen_pairs(document: float, top_k: int) -> float:
    """Counts the pairs of a query and a chosen key in one document."""
    short = min(document, top_k)
    return short * (short + 1) / 2 + (document - short) * top_k


def scanned_pairs(document: float, top_k: int) -> float:
    """Counts the pairs that the indexer scores in one document. A query with no more than `top_k` keys needs none."""
    return document * (document + 1) / 2 - chosen_pairs(min(document, top_k), top_k)


@dataclass(frozen=True)
class _Rows:
    """The products of one set of heads with each query's chosen rows: those of attention, or of the indexer's loss."""

    workload: Workload
    heads: int
    width: int

    @property
    def slots(self) -> int:
        own = self.workload
        return min(own.model.mla.sparse.top_k or 0, own.row if own.gpu else own.document)

    @property
    def tile(self) -> int:
        """The queries in a tile."""
        width = max(4 * self.heads, 0 if self.workload.experimental_kernels else self.width)
        return min(self.workload.own_tokens, items_in_a_tile(self.slots * width, self.workload.gpu))

    @property
    def tiles(self) -> int:
        return -(-self.workload.own_tokens // self.tile)

    @property
    def logits(self) -> float:
        """The bytes of one fp32 value for each query, head and slot."""
        return self.workload.own_tokens * self.heads * self.slots * FP32

    @property
    def gathered(self) -> float:
        """The bytes of every query's chosen rows."""
        return self.workload.own_tokens * self.slots * self.width * self.workload.value_bytes

    @property
    def gathered_gradients(self) -> float:
        return self.workload.own_tokens * self.slots * self.width * FP32

    def work(self, forward: float, backward: float, products: int, forwards: int) -> Work:
        """Returns the arithmetic. `forward` sums the channels of its `products`, and `backward` of its own."""
        own = self.workload
        flops = 2 * own.own_tokens * self.heads * self.slots * forward
        if own.experimental_kernels:
            return Work("flash_attention", flops, forwards, backward / forward, own.dtype, own.document)
        moved = products * (self.gathered + self.logits)
        return Work("gemm", flops, forwards, backward / forward, own.dtype, bytes=moved)

    def traffic(self, row_reads: tuple[float, float], logit_passes: tuple[float, float], forwards: int) -> Moved:
        """Returns the bytes that are moved outside PyTorch's products, from counts for forward and backward.

        The Triton kernels read the rows `row_reads` times. PyTorch gathers them once in each pass.
        """
        own = self.workload
        table_gradient = own.row * self.width * (2 * FP32 + own.value_bytes)
        if own.experimental_kernels:
            rows = [reads * self.gathered for reads in row_reads]
            adding = 2 * self.gathered_gradients
        else:
            rows = [2 * self.gathered] * 2
            adding = SUM * self.gathered_gradients
        forward, backward = (each + passes * self.logits for each, passes in zip(rows, logit_passes, strict=True))
        return Moved(forward, backward + adding + table_gradient, forwards)

    @property
    def working(self) -> float:
        """The temporaries of backward: the gradient of the whole row's table, and those of one tile."""
        own = self.workload
        gathered = 0 if own.experimental_kernels else self.gathered + self.gathered_gradients
        return own.row * self.width * (FP32 + own.value_bytes) + (6 * self.logits + gathered) / self.tiles


class SparseCosts:
    """The costs of a sparse layer's scan, top-k, attention and indexer's loss. Its linears are the planner's."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.mla = mla = workload.model.mla
        self.sparse = mla.sparse
        self.attention = _Rows(workload, mla.heads, mla.kv_rank + mla.shared_key_dim)
        self.loss = _Rows(workload, mla.sparse.heads, mla.sparse.head_dim)
        self.is_selective = workload.layout.recompute == "selective"
        self.forwards = workload.forwards() + self.is_selective
        self.top_k = self.attention.slots
        self.scan_tile = items_in_a_tile(workload.document, workload.gpu, LEAST_SCANNED_QUERIES)
        self.scanning_queries = workload.own_tokens * max(0, 1 - self.top_k / workload.document)
        self.scanned = workload.own_tokens * scanned_pairs(workload.document, self.top_k) / workload.document
        self.scanned += self.scanning_queries * self._masked_keys(min(self.scan_tile, workload.document - self.top_k))

    def _masked_keys(self, tile: float) -> float:
        """Returns how many later keys a query meets on average, since a tile of queries takes its last one's keys."""
        own = self.workload
        ranks = own.layout.tp * own.layout.cp
        piece = own.document / (2 * ranks) if ranks > 1 else own.document
        return max(0, min(tile, piece) - 1) / 2

    def _by_head(self, width: int) -> float:
        """Returns the bytes of `width` channels for every head of this rank's own tokens."""
        return self.workload.own_tokens * self.mla.heads * width * self.workload.value_bytes

    @property
    def index_query_bytes(self) -> float:
        """The bytes of the own tokens' index queries and weights."""
        own = self.workload
        return own.own_tokens * self.sparse.heads * (self.sparse.head_dim + 1) * own.value_bytes

    @property
    def index_key_bytes(self) -> float:
        """The bytes of the whole row's index keys."""
        return self.workload.row * self.sparse.head_dim * self.workload.value_bytes

    @property
    def choice_bytes(self) -> float:
        return self.workload.own_tokens * self.top_k * FP32

    @property
    def up_bytes(self) -> float:
        """The bytes of the whole weight that expands the latent."""
        mla = self.mla
        return mla.heads * (mla.key_dim + mla.value_dim) * mla.kv_rank * self.workload.value_bytes

    def arithmetic(self) -> Iterator[Work]:
        own, sparse = self.workload, self.sparse
        flops = 2 * self.scanned * sparse.heads * sparse.head_dim
        if own.experimental_kernels:
            yield Work("flash_attention", flops, 1, 0, own.dtype, own.document)
        else:  # one product writes every head's dots, and a second sums them
            moved = self.scanned * (2 * sparse.heads * own.value_bytes + FP32)
            yield Work("gemm", flops * (1 + 1 / sparse.head_dim), 1, 0, own.dtype, bytes=moved)
        width, rank = self.attention.width, self.mla.kv_rank
        yield self.attention.work(width + rank, 4 * width + rank, 2, self.forwards)
        if own.trains_indexers:
            yield self.loss.work(sparse.head_dim, 3 * sparse.head_dim, 1, own.forwards())

    def _top_k_bytes(self) -> float:
        """Returns what one query's top-k moves on average."""
        document, top_k = self.workload.document, self.top_k
        keys = top_k + (np.arange(_POSITIONS) + 0.5) * (document - top_k) / _POSITIONS
        ranking = _UNIQUE_KEY_BYTES + _INDEX * radix_select_passes(_INDEX)
        candidates = top_k * KEY_GROUP
        by_groups = keys * FP32 + (keys / KEY_GROUP + candidates) * ranking + candidates * (4 * _INDEX + 2 * FP32)
        return float(np.where([ranks_by_groups(each, top_k) for each in keys], by_groups, keys * ranking).mean())

    def memory_traffic(self) -> Iterator[Moved]:
        own = self.workload
        mla = self.mla
        is_fused = self.workload.experimental_kernels
        if is_fused:  # it writes the scores, and each tile of queries reads the keys
            scan = FP32 + self.sparse.head_dim * own.value_bytes / self.scan_tile
        else:  # joining the tiles of scores, and the ReLU, which on a GPU is part of the product
            scan = 2 * FP32 + (0 if own.gpu else 2 * self.sparse.heads * own.value_bytes)
        yield Moved(self.scanned * scan + self.scanning_queries * self._top_k_bytes() + 16 * self.choice_bytes, 0)

        values = mla.kv_rank / self.attention.width
        statistics = own.clips_logits + own.trains_indexers
        passes = (6 + statistics, 21) if is_fused else (5.5 + statistics, 20.5)
        yield self.attention.traffic((1 + values, 2 + values), passes, self.forwards)
        absorbed = self._by_head(self.attention.width)
        yield Moved(4 * absorbed, 10 * absorbed, self.forwards)  # joining channels, and reading and writing the heads
        if own.layout.tp > 1:
            trading = 2 * self._by_head(mla.query_dim + mla.value_dim)
            yield Moved(trading, trading, own.forwards())
        if own.trains_indexers:
            yield self.loss.traffic((1, 2), (3, 11), own.forwards())
            yield Moved(24 * self.choice_bytes, 6 * self.choice_bytes, own.forwards())

    def host_calls(self) -> Calls:
        own = self.workload
        is_fused = self.workload.experimental_kernels
        scan_tiles = self.scanning_queries / self.scan_tile
        dot_tiles = self.scanned / self.scan_tile / items_in_a_tile(2 * self.scan_tile * self.sparse.heads, own.gpu)
        ranking = 60 if ranks_by_groups(own.document / 2, self.top_k) else 28
        yield "operation", 15 + scan_tiles * ranking + (0 if is_fused else 3 * dot_tiles)
        tiles = self.attention.tiles
        yield operations(18 + tiles * (6 if is_fused else 10), 20 + tiles * (14 if is_fused else 20), self.forwards)
        if own.trains_indexers:
            yield operations(22 + 6 * self.loss.tiles, 18 + 12 * self.loss.tiles, own.forwards())

    def footprint(self) -> Footprint:
        """Returns the bytes of the indexer and of attention, without the queries, the latents and the result."""
        own = self.workload
        absorbed, mixed = self._by_head(self.attention.width), self._by_head(self.mla.kv_rank)
        kept_absorbed = 0 if own.layout.recomputes("keys") else absorbed
        core = 0 if self.is_selective else mixed + kept_absorbed
        kept = core + self.choice_bytes + (self.up_bytes if own.layout.tp > 1 else 0)
        if own.trains_indexers:
            kept += self.choice_bytes + self.index_query_bytes + self.index_key_bytes
            kept += own.own_tokens * self.sparse.head_dim * FP32
        backward = self.attention.working + 2 * (absorbed + mixed) - core
        scores = min(self.scan_tile, self.scanning_queries) * own.document * FP32
        ranked = min(self.scan_tile, self.scanning_queries) * min(own.document, 2 * self.top_k * KEY_GROUP)
        scan = scores * (2 if own.experimental_kernels else 3.5) + ranked * 4 * _INDEX + 3 * self.choice_bytes
        scan += 3 * (self.index_query_bytes + self.index_key_bytes)
        return Footprint(kept, max(backward, scan), indices=self.choice_bytes, decisions=self.choice_bytes)


class WarmUpCosts(SparseCosts):
    """The costs of the indexer's loss over all keys, which runs on PyTorch's operations on every device."""

    @property
    def _pairs(self) -> float:
        own = self.workload
        return own.attended_pairs / own.layout.tp + own.own_tokens * self._masked_keys(self._tile_queries)

    @property
    def _tile_keys(self) -> int:
        return min(self.workload.document, DENSE_LOSS_KEYS["cuda" if self.workload.gpu else "cpu"])

    @property
    def _tile_queries(self) -> int:
        own = self.workload
        heads = self.mla.heads + self.sparse.heads
        return min(own.own_tokens, items_in_a_tile(heads * self._tile_keys, own.gpu))

    @property
    def _tile_pairs(self) -> int:
        return self._tile_keys * self._tile_queries

    def arithmetic(self) -> Iterator[Work]:
        own = self.workload
        index = self.sparse.heads * self.sparse.head_dim
        channels = self.mla.heads * self.attention.width + index
        moved = 2 * self._pairs * FP32 * (self.mla.heads + 2 * self.sparse.heads)
        backward = (channels + 2 * index) / (2 * channels)
        yield Work("gemm", 4 * self._pairs * channels, own.forwards(), backward, own.dtype, bytes=moved)

    def memory_traffic(self) -> Iterator[Moved]:
        logits, dots = (self._pairs * FP32 * heads for heads in (self.mla.heads, self.sparse.heads))
        yield Moved(8 * logits + 4 * dots, 5 * logits + 9.5 * dots, self.workload.forwards())

    def host_calls(self) -> Calls:
        tiles = self._pairs / self._tile_pairs
        yield operations(30 + 30 * tiles, 15 + 25 * tiles, self.workload.forwards())

    def footprint(self) -> Footprint:
        own = self.workload
        keys = own.row * self.attention.width * own.value_bytes + self.index_key_bytes
        ranks = own.layout.tp * own.layout.cp
        copies = 1 + 1 / (2 * ranks) if ranks > 1 else 1  # a rank's two pieces of a document each have their keys
        kept = self._by_head(self.attention.width) + self.index_query_bytes + copies * keys
        tile = self._tile_pairs * FP32 * 3 * (self.mla.heads + self.sparse.heads)
        gradients = (self.index_query_bytes + 2 * self.index_key_bytes) * FP32 / own.value_bytes
        return Footprint(kept, tile + gradients + keys)
