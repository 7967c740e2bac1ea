"""A whole AttnRes site in three launches, on the kernels of `fused`.

Forward also adds the last sublayer's output to the running sum, and multiplies the query by its gain. Backward also
adds the gradient that later readers give the running sum. A third kernel adds the gradients of the site's three
weights to their fp32 sums, `main_grad`, so every use of those weights must come through here.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.attn_res.fused import BlockGrads, FusedBank, aligned, launch_backward, launch_forward
from k3mega_kernels.attn_res.running_sum import DeferredSum, RunningSum
from k3mega_kernels.main_grad import mark_gradient_added

_ROWS, _CHANNELS = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def _add_to(total: tl.tensor, gradient: tl.tensor, mask: tl.tensor) -> None:
    tl.store(total, tl.load(total, mask=mask) + gradient, mask=mask)


@triton.jit(
    do_not_specialize=["programs", "trained"],
    do_not_specialize_on_alignment=["d_pseudo_query", "d_key_gain", "d_gain"],
)
def _add_weight_gradients(
    partial_sums: tl.tensor, pseudo_query: tl.tensor, key_gain: tl.tensor, d_pseudo_query: tl.tensor,
    d_key_gain: tl.tensor, d_gain: tl.tensor, programs: tl.tensor, trained: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    """Sums partial_sums [programs, 2, D] into the three gradients. Bit i of `trained` says that gradient i exists."""
    channels = tl.program_id(0).to(tl.int64) * _CHANNELS + tl.arange(0, _CHANNELS)
    inside = channels < D
    of_query, of_gain = tl.zeros([_ROWS, _CHANNELS], tl.float32), tl.zeros([_ROWS, _CHANNELS], tl.float32)
    for first in range(0, programs, _ROWS):
        rows = (first + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
        sums, mask = partial_sums + rows * 2 * D + channels, (rows < programs) & inside
        of_query += tl.load(sums, mask=mask, other=0.0)
        of_gain += tl.load(sums + D, mask=mask, other=0.0)
    d_query = tl.sum(of_query, 0)
    query_factor = tl.load(pseudo_query + channels, mask=inside).to(tl.float32)
    gain_factor = tl.load(key_gain + channels, mask=inside).to(tl.float32)
    _add_to(d_pseudo_query + channels, d_query * gain_factor, inside & ((trained & 1) != 0))
    _add_to(d_key_gain + channels, d_query * query_factor, inside & ((trained & 2) != 0))
    _add_to(d_gain + channels, tl.sum(of_gain, 0), inside & ((trained & 4) != 0))


class WholeSiteBank(FusedBank):
    """A `FusedBank` whose sites also add to the running sum, scale the query, and accumulate the weights' gradients."""

    takes_deferred_sums = True

    def read(self, running_sum: RunningSum, pseudo_query: Tensor, key_gain: Tensor, gain: Tensor, eps: float) -> Tensor:
        deferred = running_sum if isinstance(running_sum, DeferredSum) else DeferredSum(running_sum)
        total = aligned(deferred.total)
        addend = None if deferred.addend is None else aligned(deferred.addend)
        self.check_terms(total, *[] if addend is None else [addend])
        weights = pseudo_query, key_gain, gain
        out, deferred.total = _Site.apply(total, addend, *weights, eps, self.grads, *self.blocks)
        deferred.addend = None
        return out


class _Site(torch.autograd.Function):
    """Returns the normalised mix and the running sum. Later readers take that sum, so their gradient arrives here."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, addend: Tensor | None, pseudo_query: Tensor, key_gain: Tensor, gain: Tensor,
        eps: float, grads: BlockGrads, *blocks: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        adds = addend is not None
        running_sum = torch.empty_like(total) if adds else total.view_as(total)
        query = total.new_empty(total.shape[1], dtype=torch.float32)
        # A flag, and not a missing argument, turns the addition off: one compiled kernel then serves every site.
        operands = (total, addend) if adds else (total[:1],) * 2
        out, statistics = launch_forward(
            grads, len(blocks), running_sum, query, gain, eps, pseudo_query, key_gain, *operands, int(adds)
        )
        ctx.set_materialize_grads(False)
        ctx.grads = grads
        ctx.count = len(blocks)
        ctx.eps = eps
        ctx.adds = adds
        ctx.weights = pseudo_query, key_gain, gain  # a saved tensor can come back without its attributes
        ctx.save_for_backward(running_sum if adds else total, query, *statistics)
        return out, running_sum

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_later: Tensor | None) -> tuple[Tensor | None, ...]:
        running_sum, query, *statistics = ctx.saved_tensors
        weights = ctx.weights
        saved = running_sum, query, weights[2], *statistics
        later = (running_sum[:1], 0) if d_later is None else (aligned(d_later), 1)
        d_sum, partial_sums = launch_backward(ctx.grads, ctx.count, saved, d_out, ctx.eps, *later)

        totals = [query] * len(weights)
        trained = 0
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                totals[index] = weight.main_grad
                trained = trained | 1 << index
                mark_gradient_added(weight)
        if trained:
            _add_weight_gradients[(triton.cdiv(len(query), _CHANNELS.value),)](
                partial_sums, *weights[:2], *totals, len(partial_sums), trained, D=len(query)
            )
        return d_sum, d_sum if ctx.adds else None, None, None, None, None, None, *[None] * ctx.count
