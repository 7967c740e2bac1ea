"""Matrix products, on the fastest library that PyTorch ships for this processor.

PyTorch's default on x86 is MKL, which does not use AVX-512 on AMD's processors. oneDNN does, at twice the speed.
"""

import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN costs more to call, and compiles a kernel for each new shape.
_LEAST_MULTIPLICATIONS = 1 << 23


@cache
def _onednn_is_faster() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    return sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def takes_onednn(x: Tensor, multiplications: int) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and multiplications >= _LEAST_MULTIPLICATIONS and _onednn_is_faster()


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def onednn_weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """d_out.T @ x. Only as a convolution's does oneDNN take it without transposing either."""
    d_out, x = (rows.contiguous()[None, None].permute(0, 3, 1, 2) for rows in (d_out, x))
    ones, zeros, wanted = [1, 1], [0, 0], [False, True, False]
    gradients = torch.ops.aten.convolution_backward(
        d_out, x, weight[..., None, None], None, ones, zeros, ones, False, zeros, 1, wanted
    )
    return gradients[1].reshape(weight.shape)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x: [T, I]. weight: [O, I]."""
    return _OneDnnLinear.apply(x, weight) if takes_onednn(x, len(x) * weight.numel()) else F.linear(x, weight)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return onednn_product(d_out, weight), onednn_weight_gradient(d_out, x, weight)
