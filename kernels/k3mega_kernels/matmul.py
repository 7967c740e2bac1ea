"""Matrix products, on the fastest library that PyTorch ships for this processor.

PyTorch's default on x86 is MKL, which does not use AVX-512 on AMD's processors. oneDNN does, at twice the speed.
"""

import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# oneDNN costs more to call, and compiles a kernel for each new shape.
_LEAST_MULTIPLICATIONS = 1 << 23
# Decoding repeats a few small shapes, with weights that are not in the cache.
_FEW_ROWS = 11
_DECODING_ROWS = 64
_LEAST_DECODING_MULTIPLICATIONS = 3 << 18
_SMALL_WEIGHT = 1 << 14


@cache
def _is_amd() -> bool:
    return sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@cache
def _onednn_is_faster() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available() and _is_amd()


def takes_onednn(x: Tensor, multiplications: int) -> bool:
    """Returns whether a product of `x` with this many multiplications runs faster on oneDNN."""
    return x.is_cpu and x.dtype == torch.float32 and multiplications >= _LEAST_MULTIPLICATIONS and _onednn_is_faster()


def onednn_product(a: Tensor, b: Tensor, with_relu: bool = False) -> Tensor:
    """Returns a @ b from oneDNN, or the ReLU of that, with no gradient."""
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "relu" if with_relu else "none", [], "")


def onednn_weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Returns d_out.T @ x, as a convolution's weight gradient: only so does oneDNN transpose neither input."""
    if torch.get_num_threads() == 1:  # PyTorch then keeps such a convolution from oneDNN, at half the speed
        return onednn_product(d_out.T, x)
    d_out, x = (rows.contiguous()[None, None].permute(0, 3, 1, 2) for rows in (d_out, x))
    ones = [1, 1]
    zeros = [0, 0]
    wanted = [False, True, False]
    gradients = torch.ops.aten.convolution_backward(
        d_out, x, weight[..., None, None], None, ones, zeros, ones, False, zeros, 1, wanted
    )
    return gradients[1].reshape(weight.shape)


def takes_one_row(weight_size: int) -> bool:
    """Returns whether a product of one row on CPU is best left unpadded.

    On AMD's processors MKL gives it a single thread, and reads the weight from memory at half the speed that it has
    for two rows. That is enough only for a small weight.
    """
    return weight_size <= _SMALL_WEIGHT or not _is_amd()


def padded_rows(rows: int) -> int:
    """Returns the rows to give `times_columns`. On AMD's processors MKL is best at 2, 4, 8, 12 and so on."""
    if not _is_amd():
        return rows
    return 2 if rows <= 2 else rows + -rows % 4


def _decodes_on_onednn(rows: int, weight: Tensor) -> bool:
    is_large = rows > _FEW_ROWS and rows * weight.numel() >= _LEAST_DECODING_MULTIPLICATIONS
    return is_large and weight.dtype == torch.float32 and _onednn_is_faster()


def times_columns(weight: Tensor, columns: Tensor) -> Tensor:
    """Returns weight @ columns on CPU, where `columns` is the transpose of a few rows.

    In the usual order of the factors MKL would first repack the weight, which takes longer than the product.
    """
    return onednn_product(weight, columns) if _decodes_on_onednn(columns.shape[1], weight) else weight.mm(columns)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b from the fastest library for its size, with no gradient."""
    rows = a.shape[0]
    if rows <= _DECODING_ROWS and a.is_cpu and torch.is_inference_mode_enabled():
        if rows == 1 and not takes_one_row(b.numel()):
            return times_columns(b.T, a.expand(padded_rows(1), -1).contiguous().T).T[:1].contiguous()
        if rows <= _FEW_ROWS:
            return times_columns(b.T, a.T).T.contiguous()
        if _decodes_on_onednn(rows, b):
            return onednn_product(a, b)
    return onednn_product(a, b) if takes_onednn(a, rows * b.numel()) else a @ b


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """Returns a @ b in fp32, not rounded to the inputs' dtype, with no gradient."""
    if a.is_cpu or a.dtype == torch.float32:
        return product(a.float(), b.float())
    return torch.mm(a, b, out_dtype=torch.float32)


def add_weight_gradient(total: Tensor, d_out: Tensor, x: Tensor) -> None:
    """Adds d_out.T @ x to `total`, which is in fp32."""
    if takes_onednn(x, len(x) * total.numel()):
        total += onednn_weight_gradient(d_out, x, total)
    elif x.dtype == total.dtype:
        total.addmm_(d_out.T, x)
    elif x.is_cpu:
        total += d_out.T @ x
    else:
        torch.addmm(total, d_out.T, x, out_dtype=torch.float32, out=total)
