"""Chooses each query's keys: those with the `top_k` highest index scores. Of equal scores, the later key wins.

Ties are common, since a ReLU makes many scores exactly 0. A library's top-k breaks them in no fixed way.
"""

from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.sparse_attention import KEY_GROUP, LEAST_SCANNED_QUERIES, ranks_by_groups
from k3mega_kernels.sparse_attention.tiles import tile_size, tiles

_GROUPS_FOR_EACH_CHOSEN = 4
"""How many groups of scores the CPU's top-k forms for each key that it chooses.

With so many, about 15% more scores reach its lower bound than are chosen.
"""


@torch.no_grad()
def choose(kernels: ModuleType, q: Tensor, weights: Tensor, keys: Tensor, spans: Spans, top_k: int) -> Tensor:
    """Computes `reference.choose`, in int32."""
    slots = torch.arange(top_k, dtype=torch.int32, device=q.device)
    chosen = slots.repeat(len(q), 1)  # right for the queries that see no more than `top_k` keys
    positions = np.empty(len(q), np.int32)
    for own_queries, own_keys in spans:
        length = own_keys.stop - own_keys.start
        to_position = length - own_queries.stop
        positions[own_queries] = np.arange(own_queries.start, own_queries.stop) + to_position
        first = max(own_queries.start, top_k - to_position)
        for tile in tiles(first, own_queries.stop, tile_size(q, length, LEAST_SCANNED_QUERIES)):
            visible = keys[own_keys][: tile.stop + to_position]
            scores = kernels.index_scores(q[None, tile], weights[None, tile], visible[None])[0]
            own_square = scores[:, -len(scores) :]
            own_square.masked_fill_(torch.ones_like(own_square, dtype=torch.bool).triu_(1), -torch.inf)
            chosen[tile] = top_columns(scores, top_k)
    is_later = chosen > torch.from_numpy(positions).to(q.device, non_blocking=True)[:, None]
    return chosen.masked_fill_(is_later, -1)


def top_columns(scores: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's `count` highest scores, in ascending order. Of equal scores the later wins.

    scores: [R, S], with S at least `count`. Returns int64 [R, count]. On a GPU the host does not wait.
    """
    if scores.is_cpu:
        return torch.from_numpy(_by_threshold(scores.float(), count))
    return by_groups(scores, count)


def _by_threshold(scores: Tensor, count: int) -> np.ndarray:
    """Finds `top_columns` of fp32 scores with NumPy's vectorised partition, several times faster than `torch.topk`.

    That has a single thread, so it gets only the scores that reach a lower bound: the `count`-th best of the maxima of
    some groups of columns.
    """
    rows, width = scores.shape
    groups = min(width, _GROUPS_FOR_EACH_CHOSEN * count)
    maxima = scores[:, : width - width % groups].unflatten(1, (-1, groups)).amax(1).numpy()
    bound = np.partition(maxima, -count, axis=1)[:, -count, None]
    values = scores.numpy()
    places = np.flatnonzero(~(values < bound))  # negated, so that a row with NaN still gets `count` columns
    row_starts = width * np.arange(rows)
    found = np.diff(places.searchsorted(row_starts), append=len(places))
    bits = (values.ravel()[places] + 0.0).view(np.int32)  # these become integers as in `_by_unique_keys`
    unique = (np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).astype(np.int64) << 32) + places
    # Rows are padded with distinct low numbers, since many equal ones would slow the partition.
    by_row = np.tile(np.iinfo(np.int64).min + np.arange(found.max(initial=count)), (rows, 1))
    by_row[np.arange(by_row.shape[1]) < found[:, None]] = unique
    by_row.partition(-count, axis=1)
    return places[unique >= by_row[:, -count].repeat(found)].reshape(rows, count) - row_starts[:, None]


def by_groups(scores: Tensor, count: int) -> Tensor:
    """Finds `top_columns` of fp32 scores in PyTorch alone, and reads most of a long row only once.

    The best `count` scores all lie in the `count` groups of neighbours whose maxima are the best.
    """
    width = scores.shape[1]
    if not ranks_by_groups(width, count):
        return _by_unique_keys(scores, count)
    whole = width - width % KEY_GROUP
    groups = _by_unique_keys(scores[:, :whole].unflatten(1, (-1, KEY_GROUP)).amax(2), count)
    columns = (groups[..., None] * KEY_GROUP + torch.arange(KEY_GROUP, device=scores.device)).flatten(1)
    if whole < width:
        columns = F.pad(columns, (0, width - whole))
        columns[:, whole - width :] = torch.arange(whole, width, device=scores.device)
    return columns.gather(1, _by_unique_keys(scores.gather(1, columns), count))


def _by_unique_keys(scores: Tensor, count: int) -> Tensor:
    """Finds `top_columns` by ranking integers that never tie: the score's bits above, and the column below."""
    bits = (scores + 0.0).view(torch.int32)  # the sum turns -0.0 into 0.0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # a negative float's bits count the wrong way
    unique = torch.arange(scores.shape[1], device=scores.device).add(ordered, alpha=1 << 32)
    return unique.topk(count, sorted=False).indices.sort().values
