"""Context parallelism for softmax attention: it balances the causal work by moving queries between ranks.

A late token has more keys than an early one, so contiguous slices would leave the last rank the most work.
Each document is cut into 2 x cp pieces instead, and rank r takes the r-th from the front and the r-th from
the back. An all-to-all sends the queries to that rank, and another returns their outputs.
"""

from dataclasses import dataclass

import numpy as np
import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.parallel.forks import Forks
from k3mega_kernels.attention.spans import Spans

# A document shorter than a rank's slice divided by this has too little work to be worth cutting up.
_SHORT_DOCUMENT = 16


@dataclass(frozen=True)
class Route:
    """One rank's part in the all-to-all of queries."""

    order: Tensor
    """Local tokens, sorted by the rank that attends for them."""
    inverse: Tensor
    """The permutation that undoes `order`."""
    sent: list[int]
    """How many queries go to each rank."""
    received: list[int]
    """How many queries come from each rank."""


@dataclass(frozen=True)
class QueryBalancing:
    """The spans of queries for which this rank computes attention, and how they get here."""

    spans: Spans
    group: ProcessGroup
    route: Route | None
    """This rank's part in the all-to-all of queries, or None if nothing moves, as on a single rank."""
    keys: Tensor | None = None
    """Rows of the whole sequence that the spans use, span after span. None is all of them, in their order."""

    def send_queries(self, queries: Tensor) -> Tensor:
        """Sends this rank's queries, [T, ...], to the ranks that attend for them. Returns those of its own spans."""
        if self.route is None:
            return queries
        outgoing = queries.index_select(0, self.route.order)
        return all_to_all(self.group, outgoing, self.route.received, self.route.sent)

    def return_outputs(self, outputs: Tensor) -> Tensor:
        """Sends attention's outputs back to the ranks that hold their tokens, which undoes `send_queries`."""
        if self.route is None:
            return outputs
        returned = all_to_all(self.group, outputs, self.route.sent, self.route.received)
        return returned.index_select(0, self.route.inverse)

    def select_keys(self, whole_row: Tensor) -> Tensor:
        """Picks the keys that this rank's spans need from those of the whole row."""
        return whole_row if self.keys is None else whole_row.index_select(0, self.keys)


def assign_pieces(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """Cuts documents into pieces, and gives each to a rank.

    Returns [pieces, 4], in token order: the attending rank, the document's start, and the piece's start and end.
    """
    slice_length = int(lengths.sum()) // ranks
    zigzag = [*range(ranks), *reversed(range(ranks))]
    pieces = []
    start = 0
    for length in lengths.tolist():
        if length < max(2 * ranks, slice_length // _SHORT_DOCUMENT):
            pieces.append((start // slice_length, start, start, start + length))
        else:
            edges = [start + length * index // len(zigzag) for index in range(len(zigzag) + 1)]
            pieces += [(rank, start, edges[index], edges[index + 1]) for index, rank in enumerate(zigzag)]
        start += length
    return np.array(pieces)


def balance_queries(lengths: np.ndarray, group: ProcessGroup, device: torch.device) -> QueryBalancing:
    """Plans the exchange of queries for documents of these lengths."""
    ranks, rank = group.size(), group.rank()
    if ranks == 1:
        whole = tuple(lengths.tolist())
        return QueryBalancing(Spans(whole, whole, device), group, None)

    def on_device(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(device, non_blocking=True)

    attender, document, start, end = assign_pieces(lengths, ranks).T
    by_token = np.repeat(attender, end - start).reshape(ranks, -1)  # [holder, its tokens]
    order = np.argsort(by_token[rank], kind="stable")
    document, start, end = (column[attender == rank] for column in (document, start, end))
    route = Route(
        order=on_device(order),
        inverse=on_device(np.argsort(order)),
        sent=np.bincount(by_token[rank], minlength=ranks).tolist(),
        received=(by_token == rank).sum(1).tolist(),
    )
    spans = Spans(tuple((end - start).tolist()), tuple((end - document).tolist()), device)
    keys = on_device(np.concatenate([np.arange(0), *map(np.arange, document, end)]))
    return QueryBalancing(spans, group, route, keys)


def attend_to_ancestors(forks: Forks, group: ProcessGroup, device: torch.device) -> QueryBalancing:
    """Makes a span of each segment's part in this rank's slice, whose keys include the tokens of its ancestors.

    No query moves between the ranks of `group`.
    """
    ends = forks.lengths.cumsum()
    size = int(ends[-1]) // group.size()
    own_ends = ends.clip(size * group.rank(), size * (group.rank() + 1))
    queries = np.diff(own_ends, prepend=size * group.rank())
    key_lengths = forks.starts + forks.lengths - (ends - own_ends)
    own = np.flatnonzero(queries)
    spans = Spans(tuple(queries[own].tolist()), tuple(key_lengths[own].tolist()), device)
    keys = np.concatenate([forks.contexts[segment][: key_lengths[segment]] for segment in own])
    return QueryBalancing(spans, group, None, torch.from_numpy(keys).to(device, non_blocking=True))
