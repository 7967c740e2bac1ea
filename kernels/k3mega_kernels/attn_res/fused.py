"""The AttnRes mix and its norm in Triton, with the bank's gradient kept out of autograd.

Autograd would have each of a block's 24 sites write a gradient for every banked block, and then add it to a total. Here
a site only records its gradient's factors in a `BlockGrads`, which updates the totals once for every few sites. A
block's total rejoins autograd at the point where the block was added to the bank.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import torch
import triton
from torch import Tensor

from k3mega_kernels.attn_res import fused_kernels
from k3mega_kernels.attn_res.bank import Bank

_SITES = 4  # sites in one update of the totals; each one that waits holds a [T, D] tensor
_TILE = 1024
_LEAST_TOKENS_IN_A_PROGRAM = 32
_MOST_WARPS = 132 * 16  # as many as an H100 has the registers for
_FORWARD_CHANNELS, _BACKWARD_CHANNELS = 1024, 512  # in a warp


def aligned(x: Tensor) -> Tensor:
    """Returns x contiguous from a 16-byte boundary, as the kernels need every term to be. It copies only if it must."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _addresses(tensors: Sequence[Tensor]) -> Tensor:
    """Makes a table of the tensors' addresses, on their device."""
    addresses = [x.data_ptr() for x in tensors]
    first = tensors[0]
    if not (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        return torch.tensor(addresses, device="cpu").to(first.device, non_blocking=True)
    # A CUDA graph cannot hold a copy from pageable memory. It does hold the argument of each fill.
    table = first.new_empty(len(addresses), dtype=torch.int64)
    for entry, address in zip(table, addresses, strict=True):
        entry.fill_(address)
    return table


@cache
def _row_shape(width: int, channels_in_a_warp: int) -> dict[str, int]:
    padded = triton.next_power_of_2(width)
    return {"D": width, "WIDTH": padded, "num_warps": min(32, max(1, padded // channels_in_a_warp))}


class BlockGrads:
    """Accumulates the blocks' gradients outside autograd. A bank shares it with all banks that grow from it."""

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []
        self._totals: list[Tensor | None] = []
        self._tables: dict[int, Tensor] = {}
        self._queries: list[Tensor] = []
        self._pending: tuple[Tensor, Tensor] | None = None

    def enter(self, block: Tensor) -> int:
        """Adds a block, and returns its index."""
        self.blocks.append(block.detach())
        self._totals.append(None)
        return len(self.blocks) - 1

    def table(self, count: int, like: Tensor) -> Tensor:
        """Returns the first `count` blocks' addresses.

        The table is never empty, since Triton refuses a null pointer.
        """
        if count not in self._tables:
            self._tables[count] = _addresses(self.blocks[:count] or [like])
        return self._tables[count]

    def reserve(self, count: int, query: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the buffers for d_mixed [T, D] and the factors [T, count, 3] of a site that read `count` blocks."""
        if self._pending is not None and (len(self._queries) == _SITES or self._pending[1].shape[2] != count):
            self._add_pending()
        if self._pending is None:
            first = self.blocks[0]
            self._pending = first.new_empty(_SITES, *first.shape), query.new_empty(_SITES, len(first), count, 3)
        self._queries.append(query)
        return self._pending[0][len(self._queries) - 1], self._pending[1][len(self._queries) - 1]

    def take_total(self, index: int) -> Tensor | None:
        """Removes and returns a block's total gradient. Every site that read it must have run its backward."""
        self._add_pending()
        total, self._totals[index] = self._totals[index], None
        return total

    def _add_pending(self) -> None:
        """Adds the gradients of the sites that are waiting to the blocks' totals."""
        if self._pending is None:
            return
        d_mixes, factors = self._pending
        queries = torch.stack(self._queries)
        self._pending = None
        self._queries = []
        tokens, width = d_mixes.shape[1:]
        count = factors.shape[2]
        totals = [torch.zeros_like(d_mixes[0]) if total is None else total for total in self._totals[:count]]
        self._totals[:count] = totals
        tile = min(_TILE, triton.next_power_of_2(width))
        fused_kernels.add_pending[tokens, triton.cdiv(width, tile)](
            self.table(count, d_mixes), _addresses(totals), d_mixes, factors, queries, count, tokens, len(queries),
            D=width, SITES=_SITES, TILE=tile, num_warps=max(1, tile // 256),
        )  # fmt: skip


class FusedBank(Bank):
    """A `Bank` on the Triton kernels. It cannot branch: only the largest bank so far may call `plus`."""

    def __init__(self) -> None:
        super().__init__()
        self.grads = BlockGrads()

    def plus(self, *blocks: Tensor) -> Self:
        assert len(self.blocks) == len(self.grads.blocks), "this bank has already grown"
        return super().plus(*(_TrackBlock.apply(aligned(block), self.grads) for block in blocks))

    def check_terms(self, *others: Tensor) -> None:
        """Asserts that the blocks and `others` all have one shape and dtype."""
        assert len({(term.shape, term.dtype) for term in (*self.blocks, *others)}) == 1

    def mix_and_norm(self, running_sum: Tensor, query: Tensor, gain: Tensor, eps: float) -> Tensor:
        self.check_terms(running_sum)
        inputs = aligned(running_sum), query.float().contiguous(), gain.contiguous()
        # The blocks are passed so that autograd runs this site's backward before their deposits'.
        return _MixAndNorm.apply(*inputs, eps, self.grads, *self.blocks)


class _TrackBlock(torch.autograd.Function):
    """Adds a block to `BlockGrads`. In backward it hands the block's total gradient back to autograd."""

    @staticmethod
    def forward(ctx: Any, block: Tensor, grads: BlockGrads) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grads = grads
        ctx.index = grads.enter(block)
        return block.view_as(block)

    @staticmethod
    def backward(ctx: Any, d_block: Tensor | None) -> tuple[Tensor | None, None]:
        """Adds the block's total from `BlockGrads` to `d_block`.

        `d_block` comes from readers other than this bank's sites, such as a later pipeline stage.
        """
        total = ctx.grads.take_total(ctx.index)
        if total is None or d_block is None:
            return d_block if total is None else total, None
        return total.add_(d_block), None


def launch_forward(
    grads: BlockGrads, count: int, running_sum: Tensor, query: Tensor, gain: Tensor, eps: float,
    pseudo_query: Tensor | None = None, key_gain: Tensor | None = None, earlier_sum: Tensor | None = None,
    addend: Tensor | None = None, adds: int | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:  # fmt: skip
    """Mixes the first `count` blocks and the running sum. Returns the result, and the statistics for backward."""
    tokens, width = running_sum.shape
    out = torch.empty_like(running_sum)
    statistics = query.new_empty(tokens, count + 1), query.new_empty(tokens, count + 1), query.new_empty(tokens)
    fused_kernels.forward[(tokens,)](
        grads.table(count, out), running_sum, query, gain, out, *statistics, count, eps, pseudo_query=pseudo_query,
        key_gain=key_gain, earlier_sum=earlier_sum, addend=addend, adds=adds, **_row_shape(width, _FORWARD_CHANNELS),
    )  # fmt: skip
    return out, statistics


def launch_backward(
    grads: BlockGrads, count: int, saved: Sequence[Tensor], d_out: Tensor, eps: float, d_later: Tensor | None = None,
    has_later: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the running sum's gradient, and partial sums [programs, 2, D] of the query's and the gain's.

    `saved` has the running sum, the query, the gain and forward's statistics.
    """
    running_sum, query, *_ = saved
    tokens, width = running_sum.shape
    d_running_sum = torch.empty_like(running_sum)
    # With no blocks the kernel writes neither.
    pending = grads.reserve(count, query) if count else (d_running_sum, query)
    shape = _row_shape(width, _BACKWARD_CHANNELS)
    programs = min(_MOST_WARPS // shape["num_warps"], triton.cdiv(tokens, _LEAST_TOKENS_IN_A_PROGRAM))
    partial_sums = query.new_empty(programs, 2, width)
    fused_kernels.backward[(programs,)](
        grads.table(count, running_sum), *saved, d_out.contiguous(), d_running_sum, *pending, partial_sums,
        count, tokens, eps, d_later=d_later, has_later=has_later, **shape,
    )  # fmt: skip
    return d_running_sum, partial_sums


class _MixAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, running_sum: Tensor, query: Tensor, gain: Tensor, eps: float, grads: BlockGrads, *blocks: Tensor
    ) -> Tensor:
        out, statistics = launch_forward(grads, len(blocks), running_sum, query, gain, eps)
        ctx.grads = grads
        ctx.count = len(blocks)
        ctx.eps = eps
        ctx.save_for_backward(running_sum, query, gain, *statistics)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = _, _, gain, *_ = ctx.saved_tensors
        d_running_sum, partial_sums = launch_backward(ctx.grads, ctx.count, saved, d_out, ctx.eps)
        d_query, d_gain = partial_sums.sum(0)
        return d_running_sum, d_query, d_gain.to(gain.dtype), None, None, *[None] * ctx.count
