"""Attention in Triton, for Hopper. PyTorch's flash kernel is Ampere's, and pads the values to the keys' width.

Backward sums in a fixed order, so it repeats bit for bit. Keys wider than 192 or values wider than 128 do not fit.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3mega_kernels.attention import fused_kernels
from k3mega_kernels.attention.spans import Spans


class Tiling(NamedTuple):
    """The tile sizes and launch options of one kernel."""

    own: int
    """Rows that a program keeps."""
    step: int
    """Rows that a program reads at a time from the other side: keys if it keeps queries, and the reverse."""
    num_warps: int
    num_stages: int


# The fastest of 17 on an H200, at K3's head size and 8,192 tokens.
_FORWARD = Tiling(128, 64, 8, 3)
_BY_QUERY = Tiling(128, 64, 8, 3)
_BY_KEY = Tiling(64, 32, 4, 2)
_DOT_ROWS = 32


@lru_cache(maxsize=16)
def _tiles(spans: Spans, size: int, of_keys: bool) -> Tensor:
    """Builds the kernels' table of tiles, int32 [tiles, 5]. The tiles with the most work come first."""
    lengths = np.array([spans.query_lengths, spans.key_lengths])
    counts = -(-lengths[int(of_keys)] // size)
    starts, ends = (np.repeat(each, counts, axis=1) for each in (lengths.cumsum(1) - lengths, lengths.cumsum(1)))
    first = starts[int(of_keys)] + size * (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
    end = np.minimum(first + size, ends[int(of_keys)])
    ahead = ends[1] - ends[0]
    others = (np.maximum(starts[0], first - ahead), ends[0]) if of_keys else (starts[1], end + ahead)
    table = np.stack([first, end, *others, ahead], 1)[np.argsort(others[0] - others[1], kind="stable")]
    return torch.from_numpy(table.astype(np.int32)).to(spans.device, non_blocking=True)


def _part_widths(width: int) -> tuple[int, int]:
    first = max(16, triton.next_power_of_2(width) // 2)
    return first, triton.next_power_of_2(max(16, width - first))


def _padded(x: Tensor, width: int) -> Tensor:
    """Pads x with zero channels to `width`, and makes it contiguous and aligned.

    Zero channels change no result. The copy engine reads from boundaries of 16 bytes.
    """
    x = (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2]))).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _whole(x: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x.flatten(1), [rows, x.shape[2]])


def _parts(x: Tensor, rows: int) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(x.flatten(1), [rows, width]) for width in _part_widths(x.shape[2])]


def _launch(kernel: Any, tiling: Tiling, inputs: list[Tensor], rest: list[Tensor], spans: Spans, scale: float) -> None:
    """Launches one attention kernel. `inputs` are q, k, v, and in backward the output's gradient."""
    q, k, v, *d_out = inputs
    of_keys = kernel is fused_kernels.key_and_value_gradients
    queries, keys = (tiling.step, tiling.own) if of_keys else (tiling.own, tiling.step)
    tiles = _tiles(spans, tiling.own, of_keys)
    widths = {"K": q.shape[2], "V": v.shape[2]}
    kernel[len(tiles), q.shape[1]](
        *_parts(q, queries), *_parts(k, keys), _whole(v, keys), *(_whole(x, queries) for x in d_out), *rest, tiles,
        scale, len(q), **{name: width for name, width in widths.items() if name in kernel.arg_names},
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip


def attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """Computes `reference.attention` on the Triton kernels."""
    key_width, value_width = sum(_part_widths(q.shape[2])), max(16, triton.next_power_of_2(v.shape[2]))
    out = Attention.apply(_padded(q, key_width), _padded(k, key_width), _padded(v, value_width), spans, scale)
    return out if value_width == v.shape[2] else out[..., : v.shape[2]]


class Attention(torch.autograd.Function):
    """The autograd function of the Triton kernels, for inputs that are already padded to their widths."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
        out, log_sums = v.new_empty(len(q), *v.shape[1:]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        _launch(fused_kernels.forward, _FORWARD, [q, k, v], [out, log_sums], spans, scale)
        ctx.arguments = spans, scale
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums = ctx.saved_tensors
        tokens, heads, width = out.shape
        means = torch.empty_like(log_sums)
        d_out = _padded(d_out, width)
        fused_kernels.row_dots[triton.cdiv(tokens, _DOT_ROWS), heads](out, d_out, means, tokens, V=width, OWN=_DOT_ROWS)
        inputs = [q, k, v, d_out]
        d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
        _launch(fused_kernels.query_gradients, _BY_QUERY, inputs, [log_sums, means, d_q], *ctx.arguments)
        _launch(fused_kernels.key_and_value_gradients, _BY_KEY, inputs, [log_sums, means, d_k, d_v], *ctx.arguments)
        return d_q, d_k, d_v, None, None
