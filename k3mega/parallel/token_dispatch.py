"""Token dispatch and combine for one chunk of tokens: the permutations and all-to-alls. No token is dropped.

The all-to-all is hierarchical. A token is sent to each node once, to the rank there that has the sender's local rank.
That rank forwards it once to each rank of its node that holds one of its experts. The combine takes the same hops in
reverse, and sums the results after each.

Shapes: T tokens of width D, with K experts each; N rows for this rank's experts, sorted by expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from k3mega.config.limits import ROW_ALIGNMENT
from k3mega.runtime.process import has_gpu
from k3mega.runtime.side_stream import Steps
from k3mega_kernels.fp8_gemm.layout import Gather
from k3mega_kernels.permutation.reference import Padding, Permutation, Places


class Hop(NamedTuple):
    """One all-to-all of a dispatch: between nodes, or within a node."""

    group: ProcessGroup
    places: Places
    """Which experts lie behind each rank of the group."""
    sent: list[int]
    """How many tokens go to each rank of the group."""
    received: list[int]
    """How many tokens come from each rank of the group."""


@dataclass(frozen=True)
class DispatchKernels:
    """The kernels that move rows, and which of them a dispatch uses."""

    permutation: ModuleType
    """A module of `k3mega_kernels.permutation`."""
    sum_rows: Callable[..., Tensor]
    fp8: ModuleType | None
    """A module of `k3mega_kernels.fp8_rows`, if tokens are dispatched in FP8. The combine never is."""
    experts_gather_rows: bool = False
    """Whether the experts take `UnpermutedRows`."""
    counts_on_host: bool = False
    """Whether the host works out the all-to-alls' sizes from all ranks' counts, which saves kernel launches."""


class UnpermutedRows(NamedTuple):
    """The experts' input as it arrived. The kernel that quantises it also permutes it, so it is never copied."""

    placeholder: Tensor
    """[N, D]. It stands for the permuted rows in autograd's graph."""
    rows: Gather
    gather_gradient: Callable[[], Gather]
    """Gives the gradient of the experts' output as a `Gather`, like `rows`. Backward calls it once."""


def placeholder(like: Tensor, rows: int, width: int) -> Tensor:
    """Returns a [rows, width] tensor without memory or values, for autograd to link two functions by."""
    return like.new_empty_strided((rows, width), (0, 0))


def _all_to_all(
    tensors: tuple[Tensor, ...], group: ProcessGroup, sent: list[int], received: list[int]
) -> Steps[list[Tensor]]:
    outputs = [x.new_empty((sum(received), x.shape[1])) for x in tensors]
    # A blocking call of NCCL's does not block the host, and runs on the caller's stream.
    yield from [
        dist.all_to_all_single(out, x, received, sent, group, async_op=x.is_cpu)
        for out, x in zip(outputs, tensors, strict=True)
    ]
    return outputs


class _Field(NamedTuple):
    """Where one tensor's bytes lie in each packed row."""

    start: int
    end: int
    dtype: torch.dtype

    def of(self, packed: Tensor) -> Tensor:
        """Returns that tensor, as a view of the packed rows."""
        columns = packed[:, self.start : self.end]
        return columns if self.dtype == torch.uint8 else columns.view(self.dtype)


def _pack(*tensors: Tensor) -> tuple[Tensor, list[_Field]]:
    """Joins tensors into rows of bytes, so that one collective takes all that a token needs."""
    columns = []
    fields = []
    start = 0
    for tensor in tensors:
        as_bytes = tensor if tensor.dtype == torch.uint8 else tensor.contiguous().view(torch.uint8)
        rows, size = as_bytes.shape
        columns.append(as_bytes)
        fields.append(_Field(start, start + size, tensor.dtype))
        if gap := -size % ROW_ALIGNMENT:
            columns.append(as_bytes.new_zeros(rows, gap))
        start += size + gap
    return torch.cat(columns, dim=1) if len(columns) > 1 else columns[0], fields


class TokenDispatch:
    """Moves one chunk of tokens: `dispatch` and `combine`, then `combine_backward` and `dispatch_backward`."""

    def __init__(
        self,
        chosen: Tensor,
        hops: list[Hop],
        local_experts: Places,
        rows: int,
        padding: Padding | None,
        kernels: DispatchKernels,
    ) -> None:
        """Prepares the dispatch for `chosen`, [T, K], each token's experts. `rows` is N, without the `padding`."""
        self._chosen = chosen
        self._hops = hops
        self._local_experts = local_experts
        self._rows = rows
        self._padding = padding
        self._fp8 = kernels.fp8 if hops else None
        self._sum = kernels.sum_rows
        self._permute = kernels.permutation
        self._experts_gather_rows = kernels.experts_gather_rows
        # One permutation for each hop, and then the one that sorts rows by expert. Backward uses them again.
        self._permutations: list[Permutation] = []
        self._unpermuted: list[Gather] = []

    def dispatch(self, tokens: Tensor, weights: Tensor) -> Steps[tuple[Tensor, Tensor]]:
        """Takes tokens, [T, D], and their router weights, [T, K], to the experts' rows, [N, D] and [N]."""
        received = self._fp8.quantise(tokens) if self._fp8 else tokens
        chosen = self._chosen
        if self._hops:
            packed, fields = _pack(received, weights, chosen.int())
            for hop in self._hops:
                self._permutations.append(self._permute.by_place(fields[2].of(packed), hop.places, sum(hop.sent)))
                (packed,) = yield from self._permute_and_send(packed, hop, self._permutations[-1])
            received, weights, chosen = (field.of(packed) for field in fields)
        by_expert = self._permute.by_expert(chosen, self._local_experts, not self._hops, self._rows, self._padding)
        self._permutations.append(by_expert)
        row_weights = self._sum(weights.reshape(-1, 1), by_expert.choice_of_row, self._padding is not None)
        return self._permute_by_expert(received, tokens), row_weights.view(-1)

    def expert_input(self, rows: Tensor) -> Tensor | UnpermutedRows:
        """Returns what the experts take, given the rows of a finished `dispatch`."""
        if not self._experts_gather_rows:
            return rows
        return UnpermutedRows(rows, self._take_unpermuted(), self._take_unpermuted)

    def combine(self, rows: Tensor) -> Steps[tuple[Tensor, ...]]:
        """Takes the experts' outputs, [N, D], to each token's sum, [T, D]."""
        sums = self._sum(rows, self._permutations[-1].rows_of_token, bool(self._hops))
        return (yield from self._send_back_and_sum(sums))

    def combine_backward(self, d_sums: Tensor) -> Steps[tuple[Tensor]]:
        """Takes the gradient of the sums, [T, D], to that of the experts' outputs, [N, D]."""
        received = self._fp8.quantise(d_sums) if self._fp8 else d_sums
        if self._hops:
            packed, (field,) = _pack(received)
            for hop, permutation in zip(self._hops, self._permutations, strict=False):
                (packed,) = yield from self._permute_and_send(packed, hop, permutation)
            received = field.of(packed)
        return (self._permute_by_expert(received, d_sums),)

    def dispatch_backward(self, d_rows: Tensor, d_row_weights: Tensor) -> Steps[tuple[Tensor, ...]]:
        """Takes the gradients of the rows, [N, D] and [N], to those of the tokens and weights, [T, D] and [T, K]."""
        rows = self._permutations[-1].rows_of_token
        has_gaps = bool(self._hops)  # some of a token's experts are then on other ranks
        d_weights = self._sum(d_row_weights[:, None], rows.view(-1, 1), has_gaps).view(rows.shape)
        return (yield from self._send_back_and_sum(self._sum(d_rows, rows, has_gaps), d_weights))

    @staticmethod
    def _permute_and_send(packed: Tensor, hop: Hop, permutation: Permutation) -> Steps[list[Tensor]]:
        copies = packed.view(torch.int64).index_select(0, permutation.token_of_row.view(-1)).view(torch.uint8)
        return _all_to_all((copies,), hop.group, hop.sent, hop.received)

    def _permute_by_expert(self, received: Tensor, like: Tensor) -> Tensor:
        """Copies the received tokens to their rows, in the dtype of `like`, unless the experts do that themselves."""
        tokens = self._permutations[-1].token_of_row
        width = like.shape[1]
        if self._experts_gather_rows:
            source = received if self._hops else received.contiguous()
            self._unpermuted.append(Gather(source, tokens, width, like.dtype))
            return placeholder(like, tokens.shape[0], width)
        if self._fp8:
            return self._fp8.dequantise(received, width, like.dtype, tokens[:, 0])
        return self._sum(received, tokens, self._padding is not None)

    def _take_unpermuted(self) -> Gather:
        unpermuted = self._unpermuted.pop()
        if self._hops and has_gpu():  # the side stream made these, and the compute stream is about to read them
            stream = torch.cuda.current_stream()
            unpermuted.source.record_stream(stream)
            self._permutations[-1].token_of_row.record_stream(stream)
        return unpermuted

    def _send_back_and_sum(self, *sums: Tensor) -> Steps[tuple[Tensor, ...]]:
        for hop, permutation in reversed(list(zip(self._hops, self._permutations, strict=False))):
            received = yield from _all_to_all(sums, hop.group, hop.received, hop.sent)
            sums = tuple(self._sum(x, permutation.rows_of_token) for x in received)
        return sums
