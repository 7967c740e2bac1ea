"""The cases that check sparse attention's kernels against their references, for training and for decoding.

They choose few keys, so that the short documents of a check are longer than `top_k`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from k3mega.model.kernel_case import DOCUMENTS, ROWS, Case, CaseShapes
from k3mega.model.mixers.sparse_mla.cached import choose_cached
from k3mega.parallel.packing import one_rank_group
from k3mega.runtime.process import device
from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.paged.reference import Pages
from k3mega_kernels.sparse_attention import KEY_GROUP, reference
from k3mega_kernels.sparse_attention.attention import attention
from k3mega_kernels.sparse_attention.indexer_loss import dense_losses, sparse_losses
from k3mega_kernels.sparse_attention.selection import choose, top_columns

_TOP_K = 16
_PAGE, _PAGES = 48, 4


def _whole_numbers(shapes: CaseShapes, *shape: int) -> Tensor:
    """Draws from -1, 0 and 1. Index scores of these have no rounding in any precision, and many ties."""
    return shapes.random(*shape).round().clamp(-1, 1)


def _chosen_rows() -> Tensor:
    """Returns each query's rows, [ROWS, _TOP_K]: every third key of its document, back from itself."""
    starts = [sum(DOCUMENTS[:number]) for number, length in enumerate(DOCUMENTS) for _ in range(length)]
    rows = [sorted(range(row, start - 1, -3))[-_TOP_K:] for row, start in enumerate(starts)]
    return torch.tensor([own + [-1] * (_TOP_K - len(own)) for own in rows], dtype=torch.int32, device=device())


def training_cases(shapes: CaseShapes) -> Iterator[Case]:
    """Yields the cases of the indexer's choice, of attention to the chosen keys, and of the indexer's two losses."""
    mla, kernels = shapes.model.mla, shapes.ops.sparse_attention
    scale = mla.query_dim**-0.5
    spans = Spans(DOCUMENTS, DOCUMENTS, device())
    index_shapes = (mla.sparse.heads, mla.sparse.head_dim), (mla.sparse.heads,), (mla.sparse.head_dim,)

    yield Case(
        "the indexer's choice",
        lambda q, weights, keys: reference.as_mask(choose(kernels, q, weights, keys, spans, _TOP_K), ROWS).float(),
        lambda q, weights, keys: reference.as_mask(reference.choose(q, weights, keys, spans, _TOP_K), ROWS).float(),
        [_whole_numbers(shapes, ROWS, *shape) for shape in index_shapes],
        [],
    )
    length = 4 * _TOP_K * KEY_GROUP + 5
    yield Case(
        "top-k of long rows",
        lambda scores: reference.as_mask(top_columns(scores.detach().float(), _TOP_K), length).float(),
        lambda scores: reference.as_mask(scores.sort(stable=True).indices[:, -_TOP_K:], length).float(),
        [(4 * shapes.random(ROWS, length)).round()],
        [],
    )

    chosen = _chosen_rows()
    mask = reference.as_mask(chosen, ROWS)
    width = mla.kv_rank + mla.shared_key_dim
    q, latents = shapes.random(ROWS, mla.heads, width), shapes.random(ROWS, width)
    yield Case(
        "sparse attention",
        lambda q, latents: attention(kernels, q, latents, chosen, mla.kv_rank, scale).out,
        lambda q, latents: reference.attention(q, latents, mask, mla.kv_rank, scale),
        [q, latents],
        [],
    )

    def sparse(index_q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        target = attention(kernels, q, latents, chosen, mla.kv_rank, scale, with_probabilities=True).mean_probabilities
        assert target is not None
        return sparse_losses(kernels, index_q, weights, keys, chosen, target)

    def plain(mask: Tensor, *index: Tensor) -> Tensor:
        return reference.indexer_losses(reference.index_scores(*index), q.float(), latents.float(), mask, scale)

    index = [shapes.random(ROWS, *shape) for shape in index_shapes]
    index[1] *= (mla.sparse.heads * mla.sparse.head_dim) ** -0.5
    yield Case("the indexer's loss", sparse, lambda *index: plain(mask, *index), index, [])
    causal = torch.block_diag(*(torch.ones(length, length).tril() for length in DOCUMENTS)).bool().to(device())
    yield Case(
        "the indexer's loss in its warm-up",
        lambda index_q, weights, keys: dense_losses(index_q, weights, keys, q, latents, spans, scale),
        lambda *index: plain(causal, *index),
        index,
        [],
    )


def decoding_cases(shapes: CaseShapes) -> Iterator[Case]:
    """Yields the cases of choosing keys in the cache and attending to them, for several numbers of new tokens."""
    for length in (1, 19):
        yield _cached_case(shapes, length)


def _cached_case(shapes: CaseShapes, length: int) -> Case:
    """Checks one sequence that has just begun and one that spans pages, in a cache whose unused rows are NaN."""
    mla, sparse, kernels = shapes.model.mla, shapes.model.mla.sparse, shapes.ops.sparse_attention
    width = mla.kv_rank + mla.shared_key_dim
    scale = mla.query_dim**-0.5
    first_positions = 0, 2 * _PAGE + 7
    starts = torch.tensor(first_positions, device=device())
    first_rows = (torch.arange(2 * _PAGES, device=device()) * 3 % (2 * _PAGES) * _PAGE).view(2, _PAGES)
    pages = Pages(first_rows, starts, starts + length, _PAGE)
    cache = torch.full(
        (2 * _PAGES * _PAGE, width + sparse.head_dim), torch.nan, dtype=shapes.random.dtype, device=device()
    )
    latents, index_keys = cache.split([width, sparse.head_dim], dim=1)
    rows_by_sequence = []
    for own, start in zip(first_rows, first_positions, strict=True):
        positions = torch.arange(start + length, device=device())
        rows_by_sequence.append(rows := own[positions // _PAGE] + positions % _PAGE)
        latents[rows], index_keys[rows] = (
            shapes.random(len(rows), width),
            _whole_numbers(shapes, len(rows), sparse.head_dim),
        )
    index_q = _whole_numbers(shapes, 2, length, sparse.heads, sparse.head_dim)
    weights = _whole_numbers(shapes, 2, length, sparse.heads)

    @torch.no_grad()
    def fast(q: Tensor) -> Tensor:
        chosen = choose_cached(kernels, index_q, weights, index_keys, pages, _TOP_K, one_rank_group())
        return attention(kernels, q.flatten(0, 1), latents, chosen.flatten(0, 1), mla.kv_rank, scale).out

    @torch.no_grad()
    def plain(q: Tensor) -> Tensor:
        outputs = []
        for number, rows in enumerate(rows_by_sequence):
            index = index_q[number].float(), weights[number].float(), index_keys[rows].float()
            mask = reference.as_mask(
                reference.choose(*index, Spans((length,), (len(rows),), device()), _TOP_K), len(rows)
            )
            outputs.append(reference.attention(q[number], latents[rows].float(), mask, mla.kv_rank, scale))
        return torch.cat(outputs)

    return Case(
        "sparse attention to the cache", fast, plain, [shapes.random(2, length, mla.heads // shapes.tp, width)], []
    )
