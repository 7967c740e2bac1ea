"""A linear that tensor parallelism splits, whose weight's gradient goes straight into its fp32 sum.

megatron-core's needs apex for that. `kernels.experimental` turns this one on. The FP8 linears share its collectives.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from k3mega.model.builder import LinearSpec
from k3mega_kernels import direct
from k3mega_kernels.main_grad import mark_gradient_added
from k3mega_kernels.matmul import add_weight_gradient, product


def own_weight(spec: LinearSpec, dtype: torch.dtype, group: ProcessGroup) -> nn.Parameter:
    """Makes this rank's part of the weight, with undefined values."""
    outputs = spec.outputs // (group.size() if spec.split == "column" else 1)
    inputs = spec.inputs // (group.size() if spec.split == "row" else 1)
    return nn.Parameter(torch.empty(outputs, inputs, dtype=dtype))


def gather(own: Tensor, group: ProcessGroup, async_op: bool = False) -> tuple[Tensor, Any]:
    """Joins the ranks' tensors along their first axis. Also returns what to wait for, if `async_op`."""
    whole = own.new_empty(group.size() * own.shape[0], *own.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, own.contiguous(), group, async_op=async_op)


def scatter_sum(whole: Tensor, group: ProcessGroup, async_op: bool = False) -> tuple[Tensor, Any]:
    """Sums the ranks' tensors, and leaves each rank its own tokens. Also returns what to wait for, if `async_op`."""
    own = whole.new_empty(whole.shape[0] // group.size(), *whole.shape[1:])
    return own, dist.reduce_scatter_tensor(own, whole, group=group, async_op=async_op)


class SplitLinear(nn.Module):
    """A column- or row-parallel linear with sequence parallelism."""

    def __init__(self, spec: LinearSpec, dtype: torch.dtype, group: ProcessGroup) -> None:
        super().__init__()
        self.weight = own_weight(spec, dtype, group)
        self.is_column = spec.split == "column"
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        """Maps [T / tp, I] to [T, O / tp] in a column linear, and [T, I / tp] to [T / tp, O] in a row linear."""
        return direct.apply(_ColumnProduct if self.is_column else _RowProduct, x, self.weight, self.group)


def _add_to_sum(weight: Any, d_out: Tensor, x: Tensor) -> None:
    add_weight_gradient(weight.main_grad, d_out, x)
    mark_gradient_added(weight)


class _ColumnProduct(torch.autograd.Function):
    """The autograd function of a column linear.

    Saves only this rank's tokens. In backward, each of the two collectives runs beside one of the two products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        ctx.weight = weight
        ctx.group = group
        ctx.save_for_backward(x if weight.requires_grad else None)
        return product(gather(x, group)[0], weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        d_out = d_out.contiguous()
        if x is None:
            return scatter_sum(product(d_out, weight), ctx.group)[0], None, None
        x, gathering = gather(x, ctx.group, async_op=True)
        d_x, scattering = scatter_sum(product(d_out, weight), ctx.group, async_op=True)
        gathering.wait()
        _add_to_sum(weight, d_out, x)
        scattering.wait()
        return d_x, None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: ProcessGroup) -> Tensor:
        ctx.weight = weight
        ctx.group = group
        ctx.save_for_backward(x if weight.requires_grad else None)
        return scatter_sum(product(x, weight.T), group)[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        d_out = gather(d_out, ctx.group)[0]
        if x is not None:
            _add_to_sum(ctx.weight, d_out, x)
        return product(d_out, ctx.weight), None, None
