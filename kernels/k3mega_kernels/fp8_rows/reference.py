"""Quantises rows to FP8 and back, in plain PyTorch.

Scales are powers of two, as Transformer Engine's blockwise ones are, so quantising a row again changes nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.fp8_rows import BLOCK, row_bytes

LARGEST = 448.0
LEAST_SCALE = 2.0**-100


def quantise(x: Tensor) -> Tensor:
    """Quantises rows: [T, D] -> uint8 [T, row_bytes(D)].

    D is a multiple of 4. A block with an infinity or a NaN becomes all NaN.
    """
    blocks = F.pad(x.float(), (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    needed = (blocks.abs().amax(-1) * (1 / LARGEST)).clamp(min=LEAST_SCALE)
    mantissa, exponent = torch.frexp(needed)
    scales = torch.where(needed.isfinite(), torch.exp2(exponent - (mantissa == 0.5).float()), torch.nan)
    values = (blocks / scales[..., None]).flatten(1)[:, : x.shape[1]].to(torch.float8_e4m3fn)
    return torch.cat([values.view(torch.uint8), scales.view(torch.uint8)], dim=1)


def dequantise(packed: Tensor, width: int, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Dequantises the rows that `rows` [T] names, with zeros for -1, or else all rows.

    Bytes past a row's own are ignored.
    """
    scales = packed[:, width : row_bytes(width)].view(torch.float32).repeat_interleave(BLOCK, dim=1)
    x = (packed[:, :width].view(torch.float8_e4m3fn).float() * scales[:, :width]).to(dtype)
    return x if rows is None else F.pad(x, (0, 0, 0, 1))[rows]
