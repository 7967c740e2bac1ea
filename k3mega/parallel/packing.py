"""Sequence packing: where the documents of a micro-batch begin and end."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.parallel.forks import Forks

if TYPE_CHECKING:
    from k3mega.parallel.query_balancing import QueryBalancing


@dataclass(frozen=True, eq=False)
class Packing:
    """Describes the documents of a micro-batch, whose sequences lie end to end in one row.

    Each sequence starts a new document. Context-parallel ranks hold equal, contiguous slices of the row, of T tokens
    each. Everything here is worked out on the host, so the host never waits for the device.
    """

    lengths: np.ndarray
    """The length of each document in the whole row."""
    sequences: int
    cp_group: ProcessGroup
    device: torch.device
    pads: tuple[int, ...] = ()
    """How many padding tokens each sequence ends with."""
    routes: Tensor | None = None
    """Routes to replay, [T, MoE layers, top_k], on the host: an expert's number plus one, or 0 for a free choice."""
    forks: Forks | None = None
    """The tree of segments, if documents share prefixes. `lengths` and `offsets` are then those of its segments."""

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each document begins in the whole row, and where the last ends: [documents + 1]."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def local(self) -> slice:
        """This rank's part of the row."""
        size = int(self.offsets[-1]) // self.cp_group.size()
        return slice(size * self.cp_group.rank(), size * (self.cp_group.rank() + 1))

    @cached_property
    def host_positions(self) -> np.ndarray:
        """Each local token's position in its document, [T]."""
        tokens = np.arange(self.local.start, self.local.stop)
        first_tokens = self.offsets[:-1] - self.forks.starts if self.forks else self.offsets
        return tokens - first_tokens[np.searchsorted(self.offsets, tokens, side="right") - 1]

    @cached_property
    def positions(self) -> Tensor:
        """Each local token's position in its document, [T], on the device."""
        return torch.from_numpy(self.host_positions).to(self.device, non_blocking=True)

    @cached_property
    def host_is_pad(self) -> np.ndarray:
        """Whether each local token is padding, [T]."""
        length = int(self.offsets[-1]) // self.sequences
        tokens = np.arange(self.local.start, self.local.stop)
        return tokens % length >= length - np.array(self.pads or [0] * self.sequences)[tokens // length]

    def real_tokens(self, tp_group: ProcessGroup | None = None) -> Tensor | None:
        """Returns the indices of the tokens that statistics count, or None if they count each token once.

        Padding is left out, and a shared token is listed once for each of its documents. With `tp_group` the indices
        count within this rank's part of the T tokens.
        """
        if not self.forks and not any(self.pads):
            return None
        copies = np.repeat(self.forks.copies, self.lengths) if self.forks else ~self.host_is_pad
        if tp_group:
            copies = np.split(copies, tp_group.size())[tp_group.rank()]
        return torch.from_numpy(np.repeat(np.arange(len(copies)), copies)).to(self.device, non_blocking=True)

    def replayed_routes(self, moe_layer: int, tp_group: ProcessGroup) -> Tensor | None:
        """Returns the experts that a layer's tokens must take, [T / tp, top_k], with -1 where the router chooses.

        It returns None if there are no routes, as for MTP's layer, which is numbered after all that have them.
        """
        if self.routes is None or moe_layer >= self.routes.shape[1]:
            return None
        own = self.routes[:, moe_layer].chunk(tp_group.size())[tp_group.rank()] - 1
        return own.to(self.device, non_blocking=True)

    @cached_property
    def query_balancing(self) -> "QueryBalancing":
        """Which keys each query attends to, and which context-parallel rank computes that."""
        # It imports megatron-core, and a mixer's trial uses this class before that may be imported.
        from k3mega.parallel.query_balancing import attend_to_ancestors, balance_queries

        if self.forks:
            return attend_to_ancestors(self.forks, self.cp_group, self.device)
        return balance_queries(self.lengths, self.cp_group, self.device)


class _OneRankGroup:
    """Stands for a process group of one rank."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def one_rank_group() -> ProcessGroup:
    """Returns a stand-in for a group of one rank, which can tell only its size and rank."""
    return cast(ProcessGroup, _OneRankGroup())


def unsplit_packing(lengths: np.ndarray, device: torch.device) -> Packing:
    """Describes one sequence that is whole on this rank. It needs no process group."""
    return Packing(lengths, 1, one_rank_group(), device)


def forked_packing(forks: Forks, device: torch.device, routes: Tensor | None = None) -> Packing:
    """Describes a micro-batch with shared prefixes, which is whole on this rank in any layout."""
    pads = int(forks.lengths[forks.copies == 0].sum())
    return Packing(forks.lengths, 1, one_rank_group(), device, (pads,), routes, forks)
